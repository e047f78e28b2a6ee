"""Running a block on a slot: for that long, tensors over the slot stand in for its streamed parameters.

Invariants:

- The parameters themselves stay on the host. Only the entries in their modules change, and change back.
- What a run writes to a stand-in is written back to the host.
- A stand-in is made for one run, and nothing refers to the slot afterwards. Autograd saves the host's bytes
  in its place. Any other view that is left, in the result for example, is given a copy.
- A view that the block itself keeps must go on following its weight. So once the call has ended it views
  the host's bytes, and the module is placed again, with that weight resident.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import dnnl_mem as dm
from dnnl_mem.interop._contents import held_by, instances_of, is_wrapper, no_modes
from dnnl_mem.interop._offload import gradients
from dnnl_mem.interop._offload.placement import StreamedBlock
from dnnl_mem.interop._offload.schedule import Weights
from dnnl_mem.interop._offload.survey import Weight
from dnnl_mem.interop._offload.views import Views, own_bytes, same_view
from dnnl_mem.interop._offload.wrappers import rebuilt
from dnnl_mem.interop._offload.writes import give_version
from dnnl_mem.interop._tensors import bytes_in, is_capturing, layout_of

_version = attrgetter("_version")


class StandIns:
    """The stand-ins of one block."""

    def __init__(self, block: StreamedBlock) -> None:
        self._block, self._tensors = block, block.packed.tensors
        for tensor in self._tensors:
            give_version(tensor)
        self._layouts = list(map(layout_of, self._tensors))
        self.note_versions()
        sizes = [source.extent.nbytes for source in block.packed.sources]
        self._on_host = list(map(own_bytes, self._tensors, sizes))
        self._indices = {id(tensor): at for at, tensor in enumerate(self._tensors)}
        # Each weight with the indices of its tensors, which for all but a wrapper is the parameter's own.
        self._weights = [
            (each, [self._indices[id(t)] for t in each.tensors.values()]) for each in block.weights
        ]
        self._bound: list[tuple[Weight, list[int], torch.Tensor, int]] = []
        self._kept: list[tuple[torch.Tensor, int]] = []

    def on_host(self) -> Weights:
        arrays = (np.from_dlpack(_whole(storage)).view(np.uint8) for storage in self._on_host)
        return self._block.pinned or list(zip(self._block.packed.arrangement.offsets, arrays, strict=True))

    def note_versions(self) -> None:
        self._versions = list(map(_version, self._tensors))

    def is_edited(self) -> bool:
        """Whether the host's tensors have been written since `note_versions`."""
        return self._versions != list(map(_version, self._tensors))

    def run(self, views: Views, call: Callable[[], Any]) -> Any:
        users = views.users()
        try:
            with torch._C.DisableTorchFunction():
                self._bind(views)
            result = self._call(views, call)
        except BaseException:
            self._finish(views, users, None)
            raise
        if kept := self._finish(views, users, (result, call)):
            raise dm.UnsupportedError(
                f"something outside Python keeps a view of {self._name(kept[0])} beyond its block's call; "
                "leave that block out of `blocks`"
            )
        return result

    def end_call(self) -> bool:
        """Say whether the block keeps a view of a weight. It may be repeated."""
        self._unbind()
        for tensor, at in self._kept:
            with no_modes():
                tensor.data = same_view(self._on_host[at], tensor)
        return bool(self._kept)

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
        layouts = list(map(layout_of, self._tensors))
        in_place = layouts == self._layouts
        for weight, indices in self._weights:
            if in_place or all(layouts[at] == self._layouts[at] for at in indices):
                stand_in = self._stand_in(weight.parameter, views)
                self._bound.append((weight, indices, stand_in, _writes_to(stand_in, views, indices)))
                _replace(weight, weight.parameter, stand_in)

    def _stand_in(self, parameter: torch.Tensor, views: Views) -> torch.Tensor:
        is_recorded = parameter.requires_grad and torch.is_grad_enabled()
        if (at := self._indices.get(id(parameter))) is None:
            stand_in = rebuilt(parameter, lambda inner: views.tensors[self._indices[id(inner)]].detach())
            vars(stand_in).update(vars(parameter) | vars(stand_in))
            if is_recorded:
                return gradients.joined(parameter, stand_in)
            return stand_in.requires_grad_(parameter.requires_grad)
        if is_recorded:
            stand_in = gradients.joined(parameter, views.tensors[at].detach())
            stand_in.__class__ = type(parameter)
        else:
            stand_in = torch.Tensor._make_subclass(
                type(parameter), views.tensors[at], parameter.requires_grad
            )
        stand_in.__dict__ = parameter.__dict__
        return stand_in

    def _unbind(self) -> None:
        for weight, _, stand_in, _ in self._bound:
            _replace(weight, stand_in, weight.parameter)
        self._bound = []

    def _finish(self, views: Views, users: list[int], outcome: object) -> list[int]:
        """The `outcome` is `None` if the run has raised. Gives the indices of the tensors still in use."""
        with torch._C.DisableTorchFunction():
            is_edited = self.is_edited()
            self._keep_changes(views)
        kept = [] if views.users() == users else self._take_back(views, users, outcome)
        if is_edited:
            raise dm.UnsupportedError(
                f"the block of {self._name(0)} has edited a parameter that it did not get from its module, "
                "and so missed the edit; get it from there, or leave that block out of `blocks`"
            )
        return kept

    def _take_back(self, views: Views, users: list[int], outcome: object) -> list[int]:
        """Give other storages to the views that are left. All objects are searched only as a last resort."""
        # After an error the device may be full, so what the traceback holds is not copied.
        copy_of = functools.cache(lambda at: views.storages[at].clone())
        storage_for = self._on_host.__getitem__ if outcome is None else copy_of
        self._kept += views.move_out(_held_by(self._block.module.named_modules()), storage_for)
        views.move_out(_held_by([("", SimpleNamespace(outcome=outcome))]), storage_for)
        if views.users() != users:
            views.move_out(instances_of(torch.Tensor), storage_for)
        return [at for at, now in enumerate(views.users()) if now > users[at]]

    def _keep_changes(self, views: Views) -> None:
        """Unbind, and pass on to each parameter what the run has done to its stand-in."""
        bound = self._bound
        self._unbind()
        for (parameter, _, _), indices, stand_in, writes in bound:
            if not is_wrapper(parameter) and stand_in.data_ptr() != views.storages[indices[0]].data_ptr():
                _adopt(stand_in, views.tensors[indices[0]], parameter)
            if _writes_to(stand_in, views, indices) != writes:
                self._write_back(views, indices)
            # The block has made a backward pass of its own, under a caller that records none.
            if stand_in.is_leaf and (gradient := stand_in.grad) is not None:
                parameter.grad = gradient.cpu() if parameter.grad is None else parameter.grad + gradient.cpu()

    def _write_back(self, views: Views, indices: list[int]) -> None:
        with no_modes():
            for at in indices:
                _whole(self._on_host[at]).copy_(_whole(views.storages[at]), is_capturing(views.device))
                torch.autograd.graph.increment_version(self._tensors[at])
        self.note_versions()

    def _host_alias(self, views: Views, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        at = views.index_of(tensor)
        return None if at is None else (same_view(self._on_host[at], tensor), self._tensors[at])

    def _name(self, at: int) -> str:
        return self._block.packed.sources[at].name


def _replace(weight: Weight, old: torch.Tensor, new: torch.Tensor) -> None:
    """In each of the weight's places, unless the call has put something else there."""
    for module, name in weight.places:
        if module._parameters.get(name) is old:
            module._parameters[name] = new


def _writes_to(stand_in: torch.Tensor, views: Views, indices: list[int]) -> int:
    """A count that grows with each write. One to a wrapper need not show in its inner tensors."""
    count: int = 0 if stand_in.is_inference() else stand_in._version
    for at in indices:
        count += views.tensors[at]._version
    return count


def _adopt(stand_in: torch.Tensor, view: torch.Tensor, parameter: torch.Tensor) -> None:
    """The run has assigned to the stand-in's `.data`."""
    with no_modes():
        if (stand_in.shape, stand_in.dtype) == (view.shape, view.dtype):
            view.copy_(stand_in)
        else:
            parameter.data = stand_in.detach()


def _held_by(owners: Iterable[tuple[str, object]]) -> Iterator[torch.Tensor]:
    return (tensor for _, tensor in held_by(owners, torch.Tensor))


def _whole(storage: torch.UntypedStorage) -> torch.Tensor:
    return bytes_in(storage, storage.data_ptr(), storage.nbytes())
