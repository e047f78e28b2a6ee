"""Taking apart the tensor subclasses that wrap other tensors, and putting them together again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from dnnl_mem.interop._contents import is_wrapper


def inner_tensors(name: str, tensor: Any) -> dict[str, torch.Tensor]:
    """The tensors that hold a tensor's bytes, by their paths. For most, that is the tensor itself."""
    if not is_wrapper(tensor):
        return {name: tensor} if isinstance(tensor, torch.Tensor) else {}
    found: dict[str, torch.Tensor] = {}
    for attribute in tensor.__tensor_flatten__()[0]:
        found |= inner_tensors(f"{name}.{attribute}", getattr(tensor, attribute))
    return found


def wrappers_in(tensor: Any) -> Iterator[torch.Tensor]:
    """The tensor if it is a wrapper, and those within it."""
    if is_wrapper(tensor):
        yield tensor
        for attribute in tensor.__tensor_flatten__()[0]:
            yield from wrappers_in(getattr(tensor, attribute))


def rebuilt(tensor: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A tensor of the same class, around the replacements of its inner tensors, and on their device."""
    if not is_wrapper(tensor):
        return replace(tensor) if isinstance(tensor, torch.Tensor) else tensor
    attributes, context = tensor.__tensor_flatten__()
    inner = {attribute: rebuilt(getattr(tensor, attribute), replace) for attribute in attributes}
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
