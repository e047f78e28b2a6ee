"""Finding the tensors that torch modules hold, their addresses, and which a checkpoint would restore.

Invariants:

- It never calls `state_dict()`, whose hooks may change the module, or wait for other processes.
- So a tensor counts as saved only if torch's own rules make the state dict. If in doubt, it does not.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import inspect
import types
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, compress, repeat
from operator import call
from typing import Any, TypeVar

import torch

from dnnl_mem.interop._packing import Extent, Range, Source, subtract

# Following the references of these objects would reach the whole program.
_NOT_FOLLOWED = (type, types.ModuleType, types.FunctionType, types.FrameType, torch.nn.Module)
_ALL_ADDRESSES = (0, 1 << 64)

_Found = TypeVar("_Found")


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch.utils._python_dispatch._disable_current_modes(),
        torch.no_grad(),
    ):
        yield


def has_bytes(tensor: torch.Tensor) -> bool:
    """Whether this is an ordinary strided tensor, whose torch storage holds all its elements."""
    if (
        type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or torch.nn.parameter.is_lazy(tensor)
        or tensor.layout is not torch.strided
        or tensor.is_nested
        or tensor.is_meta
        or tensor._is_zerotensor()
    ):
        return False
    try:
        storage = tensor.untyped_storage()
        storage.data_ptr()
    except RuntimeError:  # The wrappers that torch.func passes have no storage.
        return False
    return not tensor.numel() or tensor.storage_offset() * tensor.itemsize + span(tensor) <= storage.nbytes()


def is_wrapper(tensor: object) -> bool:
    """Whether this is a subclass, such as torchao's, that keeps its bytes in other tensors and says which."""
    return bool(torch.utils._python_dispatch.is_traceable_wrapper_subclass(tensor))


def source_of(name: str, tensor: torch.Tensor) -> Source:
    storage, device = tensor.untyped_storage(), str(tensor.device)
    base = storage.data_ptr()
    start = base + tensor.storage_offset() * tensor.itemsize
    extent = Extent(device, start, start + span(tensor))
    return Source(
        name, extent, tensor.itemsize, Extent(device, base, base + storage.nbytes()), storage._cdata
    )


def span(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int((reach + 1) * tensor.itemsize) if tensor.numel() else 0


def held_by(
    owners: Iterable[tuple[str, object]], kind: type | tuple[type, ...]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each instance of `kind` that these modules or tensors hold, with the path of its attribute.

    It looks inside containers, tensors and other objects, but not inside modules.
    """
    seen: dict[int, object] = {}
    for path, owner in owners:
        for key, value in vars(owner).copy().items():
            queue = collections.deque([value])
            while queue:
                # `isinstance` would run the code of a proxy.
                cls = type(each := queue.popleft())
                if id(each) in seen or issubclass(cls, _NOT_FOLLOWED):
                    continue
                seen[id(each)] = each
                if issubclass(cls, kind):
                    yield f"{path}.{key}" if path else key, each
                queue += gc.get_referents(each)
                if issubclass(cls, torch.Tensor):
                    # torch hides a tensor's attributes from the collector while C++ refers to the tensor.
                    queue += vars(each).values()


def saved_tensors(modules: Collection[torch.nn.Module]) -> list[torch.Tensor]:
    """The parameters and buffers that a checkpoint restores in full. One with gaps does not count."""
    doubtful = {id(each) for module in modules if _chooses_what_to_save(module) for each in module.modules()}
    return [
        tensor
        for module in modules
        if id(module) not in doubtful
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]
        if tensor is not None
        and name not in module._non_persistent_buffers_set
        and has_bytes(tensor)
        and is_dense(tensor)
    ]


def saved_ids(module: torch.nn.Module) -> set[int]:
    """The ids of the `saved_tensors` of a module and its submodules."""
    return set(map(id, saved_tensors(list(module.modules()))))


def _chooses_what_to_save(module: torch.nn.Module) -> bool:
    own = {
        name: inspect.getattr_static(module, name, None)
        for name in ("state_dict", "_save_to_state_dict", "_state_dict_hooks", "_keys_to_ignore_on_save")
    }
    # The last is how transformers leaves tensors out of its files.
    return any(value and value is not getattr(torch.nn.Module, name, None) for name, value in own.items())


def is_dense(tensor: torch.Tensor) -> bool:
    reach = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step != reach:
            return False
        reach *= size
    return True


def unsaved_addresses() -> list[Range]:
    """The memory that any module of this process holds, and that no checkpoint can restore."""
    # The collector does not list objects that `gc.freeze()` has frozen. If torch's classes are among them,
    # modules may be too, so everything is kept.
    if gc.get_freeze_count() and not any(
        each is torch.nn.Linear for each in gc.get_referrers(torch.nn.Module)
    ):
        return [_ALL_ADDRESSES]
    modules = [module for module in instances_of(torch.nn.Module) if "_modules" in vars(module)]
    with no_modes():
        tensors = [tensor for _, tensor in held_by(zip(repeat(""), modules), torch.Tensor)]
        held = [source_of("", tensor).storage for tensor in tensors if has_bytes(tensor)]
        saved = [source_of("", tensor).extent for tensor in saved_tensors(modules)]
    return subtract([(each.start, each.end) for each in held], [(each.start, each.end) for each in saved])


def instances_of(kind: type[_Found]) -> list[_Found]:
    """All in this process that the collector lists."""
    # This runs wholly in C, so no other thread can run. One that was building a tuple would fail while the
    # list of all objects referred to that tuple.
    objects: list[Any] = []
    listed, cleared = map(objects.extend, map(call, [gc.get_objects])), map(call, [objects.clear])
    found = compress(objects, map(issubclass, map(type, objects), repeat(kind)))
    return list(chain(filter(None, listed), found, filter(None, cleared)))
