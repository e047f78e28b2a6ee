"""Running a block on a slot: for that long, tensors over the slot stand in for its streamed parameters.

Invariants:

- The parameters themselves stay on the host. Only the entries in their modules change, and change back.
- A stand-in is made for one run. Nothing refers to the slot afterwards: autograd saves the host's bytes in
  its place, and any other view that is left, in the result for example, is given a copy.
- What a run writes to a stand-in is written back. A write through `.data` leaves no trace in torch, so a
  block's first run in each of its modes is checked by sums. After one such write, all its runs write back.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import dnnl_mem as dm
from dnnl_mem.interop._contents import has_bytes, held_by, instances_of, is_wrapper, no_modes
from dnnl_mem.interop._moving import arranged_in, over
from dnnl_mem.interop._offload import gradients
from dnnl_mem.interop._offload.placement import StreamedBlock
from dnnl_mem.interop._offload.schedule import Weights
from dnnl_mem.interop._offload.survey import Weight
from dnnl_mem.interop._offload.wrappers import rebuilt
from dnnl_mem.interop._packing import ALIGNMENT
from dnnl_mem.interop._tensors import bytes_in, is_capturing, layout_of

_version = operator.attrgetter("_version")


class Views:
    """One block's tensors in one slot. Each has a torch storage of its own, which counts its users."""

    def __init__(self, block: StreamedBlock, slot: torch.UntypedStorage) -> None:
        tensors, sources, arrangement = block.packed
        # Unlike a tensor that was made in inference mode, these count their writes.
        ordinary = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in tensors]
        self.device = slot.device
        self.tensors = arranged_in(slot, ordinary, sources, arrangement)
        self.storages = [each.untyped_storage() for each in self.tensors]
        self.indices = {storage._cdata: at for at, storage in enumerate(self.storages)}
        self._words = (
            bytes_in(slot, slot.data_ptr(), arrangement.nbytes).view(-1, ALIGNMENT).view(torch.int64)
        )

    def users(self) -> list[int]:
        return list(map(torch._C._storage_Use_Count, self.indices))

    def index_of(self, tensor: torch.Tensor) -> int | None:
        """Which of these the tensor is a view of, if any."""
        return self.indices.get(tensor.untyped_storage()._cdata) if has_bytes(tensor) else None

    def sums(self) -> torch.Tensor:
        with no_modes():
            return self._words.sum(0)


class StandIns:
    """The stand-ins of one block. Every method but `run` is called with `__torch_function__` disabled."""

    def __init__(self, block: StreamedBlock) -> None:
        self._block, self._tensors = block, block.packed.tensors
        self._indices = {id(tensor): at for at, tensor in enumerate(self._tensors)}
        self._layouts = list(map(layout_of, self._tensors))
        self._versioned = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._versions: list[int] = []
        self._on_host = [
            tensor.untyped_storage()[
                (start := tensor.storage_offset() * tensor.itemsize) : start + each.extent.nbytes
            ]
            for tensor, each in zip(self._tensors, block.packed.sources, strict=True)
        ]
        self._bound: list[tuple[Weight, torch.Tensor]] = []
        self._checked_modes: set[bool] = set()
        self._writes_unseen = False

    def on_host(self) -> Weights:
        arrays = (np.from_dlpack(_whole(storage)).view(np.uint8) for storage in self._on_host)
        return self._block.pinned or list(zip(self._block.packed.arrangement.offsets, arrays, strict=True))

    def was_edited(self) -> bool:
        """Whether torch has written to the host's tensors since this was last asked."""
        before, self._versions = self._versions, list(map(_version, self._versioned))
        return before != self._versions

    def run(self, views: Views, call: Callable[[], Any]) -> Any:
        mode = self._block.module.training
        checks = not (self._writes_unseen or mode in self._checked_modes or is_capturing(views.device))
        sums = views.sums() if checks else None
        users, versions = views.users(), list(map(_version, views.tensors))
        try:
            with torch._C.DisableTorchFunction():
                self._bind(views)
            result = self._call(views, call)
        except BaseException:
            self._finish(views, versions, sums)
            if views.users() != users:
                _copy_out(views, self._held_with(None))
            raise
        self._finish(views, versions, sums)
        if checks:
            self._checked_modes.add(mode)
        if views.users() != users:
            self._take_back(views, users, (result, call))
        return result

    def unbind(self) -> None:
        """It may be repeated."""
        for weight, stand_in in self._bound:
            for module, name in weight.places:
                if module._parameters.get(name) is stand_in:
                    module._parameters[name] = weight.parameter
        self._bound = []

    def _call(self, views: Views, call: Callable[[], Any]) -> Any:
        is_caching = torch.is_autocast_cache_enabled()
        try:
            # Autocast would otherwise keep a copy of every streamed weight on the device.
            torch.set_autocast_cache_enabled(is_caching and not torch.is_autocast_enabled(views.device.type))
            if not torch.is_grad_enabled():
                return call()
            with gradients.saving(functools.partial(self._host_alias, views)):
                return call()
        finally:
            torch.set_autocast_cache_enabled(is_caching)

    def _bind(self, views: Views) -> None:
        """A parameter that the call has already replaced or rebound is left as it is."""

        def view_of(tensor: torch.Tensor) -> torch.Tensor:
            return views.tensors[self._indices[id(tensor)]]

        in_place = list(map(layout_of, self._tensors)) == self._layouts
        for weight in self._block.weights:
            if in_place or all(
                layout_of(t) == self._layouts[self._indices[id(t)]] for t in weight.tensors.values()
            ):
                self._bound.append((weight, stand_in := _stand_in(weight.parameter, view_of)))
                for module, name in weight.places:
                    if module._parameters.get(name) is weight.parameter:
                        module._parameters[name] = stand_in

    def _finish(self, views: Views, versions: list[int], sums: torch.Tensor | None) -> None:
        with torch._C.DisableTorchFunction():
            bound = self._bound
            self.unbind()
            for weight, stand_in in bound:
                at = self._indices.get(id(weight.parameter))
                if at is not None and stand_in.data_ptr() != views.storages[at].data_ptr():
                    _adopt(stand_in, views.tensors[at], weight.parameter)
            written = list(map(operator.ne, map(_version, views.tensors), versions))
            if sums is not None and not torch.equal(sums, views.sums()):
                self._writes_unseen = True
            if self._writes_unseen or any(written):
                self._write_back(views, written)

    def _write_back(self, views: Views, written: list[bool]) -> None:
        with no_modes():
            for tensor, host, slot, is_written in zip(
                self._tensors, self._on_host, views.storages, written, strict=True
            ):
                if is_written or self._writes_unseen:
                    _whole(host).copy_(_whole(slot), non_blocking=is_capturing(views.device))
                if is_written and not tensor.is_inference():
                    torch.autograd.graph.increment_version(tensor)
        self.was_edited()

    def _host_alias(self, views: Views, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """For a view of the slot: the same view of the host's bytes, and the tensor that owns those."""
        if (at := views.index_of(tensor)) is None:
            return None
        return over(self._on_host[at], tensor.storage_offset() * tensor.itemsize, tensor), self._tensors[at]

    def _take_back(self, views: Views, users: list[int], likely: object) -> None:
        _copy_out(views, self._held_with(likely))
        if views.users() != users:
            _copy_out(views, instances_of(torch.Tensor))
        if kept := [at for at, now in enumerate(views.users()) if now > users[at]]:
            name = self._block.packed.sources[kept[0]].name
            raise dm.UnsupportedError(
                f"something outside Python keeps a view of {name} beyond its block's call; leave that block "
                "out of `blocks`"
            )

    def _held_with(self, likely: object) -> Iterator[torch.Tensor]:
        owners = [("", SimpleNamespace(likely=likely)), *self._block.module.named_modules()]
        return (tensor for _, tensor in held_by(owners, torch.Tensor))


def _stand_in(parameter: torch.Tensor, view_of: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    kind, is_recorded = type(parameter), parameter.requires_grad and torch.is_grad_enabled()
    if is_wrapper(parameter):
        stand_in = rebuilt(parameter, lambda inner: view_of(inner).detach())
        vars(stand_in).update(vars(parameter) | vars(stand_in))
        return (
            gradients.joined(parameter, stand_in)
            if is_recorded
            else stand_in.requires_grad_(parameter.requires_grad)
        )
    if is_recorded:
        stand_in = gradients.joined(parameter, view_of(parameter).detach())
        stand_in = stand_in if kind is torch.nn.Parameter else stand_in.as_subclass(kind)
    else:
        stand_in = torch.Tensor._make_subclass(kind, view_of(parameter), parameter.requires_grad)
    stand_in.__dict__ = parameter.__dict__
    return stand_in


def _adopt(stand_in: torch.Tensor, view: torch.Tensor, parameter: torch.Tensor) -> None:
    """The run has assigned to the stand-in's `.data`."""
    with no_modes():
        if (stand_in.shape, stand_in.dtype) == (view.shape, view.dtype):
            view.copy_(stand_in)
        else:
            parameter.data = stand_in.detach()


def _copy_out(views: Views, tensors: Iterable[torch.Tensor]) -> None:
    """Rebind those of the tensors that view the slot to a copy."""
    own, copy_of = set(map(id, views.tensors)), functools.cache(lambda at: views.storages[at].clone())
    with no_modes():
        for found in list(tensors):
            for tensor in (found, found._base):
                if (
                    tensor is not None
                    and id(tensor) not in own
                    and (at := views.index_of(tensor)) is not None
                ):
                    tensor.data = over(copy_of(at), tensor.storage_offset() * tensor.itemsize, tensor)


def _whole(storage: torch.UntypedStorage) -> torch.Tensor:
    return bytes_in(storage, storage.data_ptr(), storage.nbytes())
