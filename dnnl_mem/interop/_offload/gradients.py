"""A backward pass through a block whose slot has long since been given to others."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from dnnl_mem.interop._contents import no_modes

HostAlias = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor] | None]
"""For a view of a slot, gives the same view of the host's bytes, and the tensor that owns those."""


class _Joined(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, parameter: torch.Tensor, stand_in: list[torch.Tensor]) -> torch.Tensor:
        return stand_in.pop()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.cpu(), None


def joined(parameter: torch.Tensor, stand_in: torch.Tensor) -> torch.Tensor:
    """The stand-in, whose gradient now goes to the parameter on the host."""
    # In a list, autograd does not take it for an input.
    return _Joined.apply(parameter, [stand_in])


@contextlib.contextmanager
def saving(host_alias: HostAlias) -> Iterator[None]:
    """Within this, autograd saves a streamed weight as the host's bytes, and all else as it would have."""
    # Only the innermost hooks run. Those of a checkpoint must see every tensor, so they get a weight's copy.
    outer = torch._C._autograd._top_saved_tensors_default_hooks(False)
    # The graph keeps the hooks, and must not keep the slot through them.
    finders = [host_alias]

    def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        with no_modes():
            found = finders[0](tensor)
        if outer is not None:
            return partial(outer[1], outer[0](tensor if found is None else tensor.detach().clone()))
        if found is not None:
            alias, owner = found
            return _unless_modified(owner, partial(alias.to, tensor.device, copy=True))
        # A saved output would otherwise keep its own graph alive.
        detached = tensor.detach()
        return _unless_modified(detached, lambda: detached)

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, operator.call):
            yield
    finally:
        finders.clear()


def _unless_modified(owner: torch.Tensor, unpack: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Autograd leaves this check to the hooks, where there are any."""
    version = owner._version

    def checked() -> torch.Tensor:
        if owner._version != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a {owner.dtype} tensor of shape {tuple(owner.shape)}"
            )
        return unpack()

    return checked
