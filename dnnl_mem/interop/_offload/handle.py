"""`offload`: its arguments, and what it gives."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, Self

import torch

import dnnl_mem as dm
from dnnl_mem.interop._offload.offloaded import OffloadedModule, undisturbed
from dnnl_mem.interop._offload.placement import Placement
from dnnl_mem.interop._requirements import require_engine, require_module, require_torch
from dnnl_mem.interop._tensors import outside_compilation


@outside_compilation
def offload(
    module: torch.nn.Module,
    engine: dm.Engine,
    *,
    budget: int,
    blocks: Iterable[torch.nn.Module] | None = None,
    pool: dm.Pool | None = None,
    host_limit: int | None = None,
) -> Offload:
    """Make the module run on the engine's device, with at most `budget` bytes of its weights there.

    What does not fit stays on the host, and is copied to the device just before each use. `blocks` are the
    submodules that may be streamed; by default, the members of the module's outermost repeated lists, except
    tiny ones. `pool` supplies the device memory. `host_limit` caps the bytes that are pinned. By default
    pinning stops while a fifth of the host's or the container's memory, or 8 GiB if that is less, is still
    available. Other streamed weights stay where they are, and move more slowly.

    The module owns the memory, until `Offload.close` or until Python's collector frees the module. This call
    blocks until the weights have moved. The module's calls are ordered on torch's current stream, and block
    until their last copy has ended. Offloading a module again closes its earlier offload.

    A budget that is too small raises `InvalidArgumentError`, which names the least that works. So does a
    module with meta or lazy tensors, or one that needs code of its own to move, as bitsandbytes' do. A module
    that is refused is unchanged.

    Examples:
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(16)))
        >>> with offload(model, attach()[0], budget=1 << 20) as offloaded:
        ...     y = model(torch.ones(256, device=model[0].weight.device))
        ...     offloaded.streamed_bytes > 3 << 20
        True
    """
    require_module(module)
    require_engine(engine)
    require_torch("2.8", "offload")
    budget, paths = _size(budget, "budget"), None if blocks is None else _paths(module, blocks)
    host_limit = None if host_limit is None else _size(host_limit, "host_limit")
    with undisturbed():
        return Offload(OffloadedModule(module, engine, paths, Placement(engine, pool, budget, host_limit)))


class Offload:
    """What `offload` gives. It is a context manager, and dropping it changes nothing.

    Its `repr` tells what is resident, what is streamed and what is pinned.
    """

    def __init__(self, offloaded: OffloadedModule) -> None:
        self._offloaded = offloaded

    @property
    def resident_bytes(self) -> int:
        """The weights that stay on the device. The slots take more of the budget."""
        return self._offloaded.resident_bytes

    @property
    def streamed_bytes(self) -> int:
        """The weights that stay on the host, and cross the link in each call that uses them."""
        return self._offloaded.streamed_bytes

    def close(self) -> None:
        """Leave an ordinary CPU module with its present values, and give the memory back to the driver.

        It blocks until another thread's call, and the work on torch's current stream, have ended. Calling it
        again does nothing. While the pool sleeps it raises `InvalidArgumentError`, and changes nothing.
        """
        self._offloaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._offloaded)


def _size(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number of bytes, such as 6 << 30, not {value!r:.80}")
    if (size := operator.index(value)) < 0:
        raise dm.InvalidArgumentError(f"{name} must not be negative, and is {size}")
    return size


def _paths(module: torch.nn.Module, blocks: Any) -> set[str]:
    if isinstance(blocks, torch.nn.ModuleDict):
        blocks = blocks.values()
    if isinstance(blocks, str) or not isinstance(blocks, Iterable):
        raise TypeError(f"blocks must be a list of submodules, not {type(blocks).__name__}")
    known, paths = {id(each): path for path, each in module.named_modules()}, set()
    for block in blocks:
        if not isinstance(block, torch.nn.Module):
            raise TypeError(f"blocks must hold submodules, not {block!r:.80}; see module.get_submodule")
        if id(block) not in known:
            raise dm.InvalidArgumentError(f"a {type(block).__name__} in blocks is no submodule of the module")
        paths.add(known[id(block)])
    return paths
