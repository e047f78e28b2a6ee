"""Making every write to a tensor show in its version, which is how we learn of those that a call makes."""

from __future__ import annotations

import functools
from typing import Any

import torch

from dnnl_mem.interop._moving import over


@functools.cache
def counting(kind: Any) -> Any:
    """This class of parameter, with a `.data` that shares its version. peft merges through `.data`."""
    data = property(torch.Tensor.detach, torch.Tensor.data.__set__)
    return type(kind.__name__, (kind,), {"data": data, "__module__": kind.__module__, "__slots__": ()})


def give_version(tensor: torch.Tensor) -> None:
    """A tensor that was made in inference mode has none. This makes it an ordinary one, in place."""
    if tensor.is_inference():
        like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        ordinary = over(tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize, like)
        torch._C._swap_tensor_impl(tensor, ordinary.requires_grad_(tensor.requires_grad))
