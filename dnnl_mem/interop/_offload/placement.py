"""Putting a module's tensors where a plan wants them: on the device, in pinned memory, or where they are.

Invariants:

- Whatever is refused is refused before a tensor moves. A first placement has all its device memory by then.
- A tensor is rebound to new memory, and its old bytes are never written. So it has its values at every step.
- What is in place already stays there, so each resident tensor is an allocation of its own. All else
  leaves the device before anything arrives, so the budget holds throughout.
"""

from __future__ import annotations

import contextlib
from bisect import bisect
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

import torch

import dnnl_mem as dm
from dnnl_mem.interop._contents import saved_ids, source_of, span
from dnnl_mem.interop._moving import (
    Packed,
    arranged_in,
    as_torch_storage,
    copy_bytes,
    on_device,
    over,
    rebind,
    unsaved,
)
from dnnl_mem.interop._offload import host_memory
from dnnl_mem.interop._offload.plan import Plan, least_room, plan
from dnnl_mem.interop._offload.schedule import Slot
from dnnl_mem.interop._offload.survey import Layer, Survey, Weight, sharing_bytes, tensors_in
from dnnl_mem.interop._offload.wrappers import rebuilt
from dnnl_mem.interop._packing import ALIGNMENT, pack, padded
from dnnl_mem.interop._tensors import bytes_in, layout_of, synchronize

_HOST = torch.device("cpu")
_INDEX_BYTES = 8

_Tensors = dict[str, torch.Tensor]
_Layouts = tuple[object, ...]
"""Of the tensors in one storage, which is known by them."""


class StreamedBlock(NamedTuple):
    module: torch.nn.Module
    weights: list[Weight]
    packed: Packed
    pinned: dm.MemoryStorage | None


class Placed(NamedTuple):
    resident: list[dm.MemoryStorage]
    resident_bytes: int
    streamed: list[StreamedBlock]
    slots: list[Slot]


class Placement:
    """The storages that one module's tensors lie in."""

    def __init__(self, engine: dm.Engine, pool: dm.Pool | None, budget: int, host_limit: int | None) -> None:
        self._engine, self._budget, self._host_limit = engine, budget, host_limit
        self.device: torch.device = as_torch_storage(engine.allocate(1, pool=pool)).device
        self.pool = pool or engine.default_pool
        # With pooling off, a block is pinned at its exact size, and unpinned when it is dropped.
        self._pinning_pool = dm.Pool(engine, max_poolable=0)
        self._resident: dict[_Layouts, dm.MemoryStorage] = {}
        self._pinned: dict[_Layouts, dm.MemoryStorage] = {}

    @property
    def has_moved_any(self) -> bool:
        return bool(self._resident or self._pinned)

    def awake(self) -> contextlib.AbstractContextManager[object]:
        """A block that the pool's sleep waits for. It raises if the pool is asleep."""
        smallest = sorted(self._resident.values(), key=attrgetter("nbytes"))[:1]
        return self._engine.service_stream.using(*smallest)

    def choose(self, survey: Survey) -> Plan:
        """What to stream. Raises if the module cannot work."""
        survey.check(self.device)
        torchs = _bytes_left_to_torch(survey)
        fixed = _packed(survey.fixed).arrangement.nbytes + torchs
        blocks = [[_padded_size(layer) for layer in layers] for layers in survey.layers]
        # Padding is no weight, and must not make a budget stream that holds them all.
        everything = _packed(survey.ours()).nbytes + torchs
        if self._budget >= everything:
            return plan(blocks, sum(map(sum, blocks)))
        if self._budget < (least := min(everything, fixed + least_room(blocks))):
            since = " now that the module has changed" if self.has_moved_any else ""
            raise dm.InvalidArgumentError(
                f"a budget of {self._budget} bytes is too small{since}; the least that works "
                f"is {least}, of which the largest block takes about {least_room(blocks)}. Call offload "
                "with a larger budget, or with more or smaller submodules in `blocks`"
            )
        return plan(blocks, self._budget - fixed)

    def place(self, survey: Survey, chosen: Plan) -> Placed:
        """Blocks until all tensors have moved. The caller has dropped the slots of an earlier placement."""
        leaving = [
            (block, [layers[at] for at in sorted(part.layers)])
            for block, layers, part in zip(survey.blocks, survey.layers, chosen.parts, strict=True)
            if part.layers
        ]
        on_host = [tensors_in(layers) for _, layers in leaving]
        names = {name for each in on_host for name in each}
        staying = sharing_bytes({name: tensor for name, tensor in survey.ours().items() if name not in names})
        if self.has_moved_any:
            self._vacate(survey, staying, on_host)
            self.pool.trim()

        resident = list(map(_packed, staying))
        arriving = [each for each in resident if _layouts(each.tensors) not in self._resident]
        storages = [self._allocate(each, "device", self.pool) for each in arriving]
        slot_bytes = max((part.nbytes for part in chosen.parts), default=0)
        slots = [Slot(self._engine, slot_bytes, ALIGNMENT, self.pool) for _ in range(chosen.slots)]
        streamed = [self._keep_on_host(block, layers) for block, layers in leaving]
        saved = saved_ids(survey.module)
        for storage, packed in zip(storages, arriving, strict=True):
            storage.keep_during_sleep(unsaved(packed, saved, storage.data_handle).copy)
        self._move(arriving, storages, self._resident)
        _move_the_rest(survey, self.device)
        nbytes = sum(each.nbytes for each in resident) + _bytes_left_to_torch(survey)
        return Placed(list(self._resident.values()), nbytes, streamed, slots)

    def undo(self, survey: Survey) -> None:
        """Leave an ordinary CPU module."""
        self._vacate(survey, [], [])
        _to_ordinary_memory({name: tensor for name, tensor in survey.ours().items() if not tensor.is_cpu})
        _move_the_rest(survey, _HOST)

    def _vacate(self, survey: Survey, resident: list[_Tensors], pinned: list[_Tensors]) -> None:
        """Give up all storages but those of these groups, and move their tensors to ordinary memory."""
        outdated = [
            (storages, layouts)
            for storages, groups in ((self._resident, resident), (self._pinned, pinned))
            for layouts in storages.keys() - {_layouts(each.values()) for each in groups}
        ]
        # Between two of these edges, every other range of addresses is outdated.
        edges = sorted(edge for storages, layouts in outdated for edge in _edges(storages[layouts]))
        _to_ordinary_memory({name: t for name, t in survey.ours().items() if bisect(edges, t.data_ptr()) % 2})
        for storages, layouts in outdated:
            del storages[layouts]

    def _allocate(self, packed: Packed, kind: str, pool: dm.Pool) -> dm.MemoryStorage:
        nbytes, tag = packed.arrangement.nbytes, packed.sources[0].name
        return self._engine.allocate(nbytes, kind, alignment=ALIGNMENT, pool=pool, tag=tag)

    def _keep_on_host(self, block: torch.nn.Module, layers: list[Layer]) -> StreamedBlock:
        packed = _packed(tensors := tensors_in(layers))
        pinned = self._pinned.get(_layouts(packed.tensors))
        if pinned is None and (pinned := self._pin(packed)) is not None:
            self._move([packed], [pinned], self._pinned)
        elif pinned is None:
            _to_ordinary_memory({name: tensor for name, tensor in tensors.items() if not tensor.is_cpu})
        return StreamedBlock(block, [weight for layer in layers for weight in layer], packed, pinned)

    def _pin(self, packed: Packed) -> dm.MemoryStorage | None:
        """By default the host is asked before each block, since the last may have freed its old memory."""
        if self._host_limit is None:
            room = host_memory.spare_bytes()
        else:
            room = self._host_limit - sum(each.nbytes for each in self._pinned.values())
        # A driver may limit what can be pinned, whatever the host has.
        with contextlib.suppress(dm.OutOfMemoryError):
            if packed.arrangement.nbytes <= room:
                return self._allocate(packed, "host", self._pinning_pool)
        return None

    def _move(
        self, groups: list[Packed], storages: list[dm.MemoryStorage], placed: dict[_Layouts, dm.MemoryStorage]
    ) -> None:
        moves = list(zip(storages, map(as_torch_storage, storages), groups, strict=True))
        copy_bytes(self._engine, moves)
        # The old memory may belong to other streams, which reuse it as soon as it is dropped.
        synchronize(self.device)
        for storage, target, packed in moves:
            replacements = arranged_in(target, packed)
            placed[_layouts(replacements)] = storage
            rebind(dict(zip(packed.tensors, replacements, strict=True)))


def _packed(tensors: _Tensors) -> Packed:
    """As with `module.to`, they go on to share a torch storage only if they share bytes."""
    numbers = {name: number for number, group in enumerate(sharing_bytes(tensors)) for name in group}
    sources = [source_of(name, tensor) for name, tensor in tensors.items()]
    sources = [each._replace(storage=each.extent, storage_id=numbers[each.name]) for each in sources]
    return Packed(list(tensors.values()), sources, pack(sources))


def _layouts(tensors: Iterable[torch.Tensor]) -> _Layouts:
    return tuple(map(layout_of, tensors))


def _edges(storage: dm.MemoryStorage) -> tuple[int, int]:
    return storage.data_handle, storage.data_handle + storage.nbytes


def _padded_size(layer: Layer) -> int:
    return sum(padded(span(tensor)) for tensor in tensors_in([layer]).values())


def _bytes_left_to_torch(survey: Survey) -> int:
    return sum(
        each.numel() * each.itemsize
        if each.layout is torch.strided
        else each._nnz() * (each.itemsize + each.ndim * _INDEX_BYTES)
        for each in survey.left_to_torch.values()
    )


def _to_ordinary_memory(tensors: dict[str, torch.Tensor]) -> None:
    """One torch storage at a time, so that the host never holds all of them twice."""
    for moving, sources, arrangement in map(_packed, sharing_bytes(tensors)):
        target, replacements = torch.UntypedStorage(arrangement.storages[0].stop, device=_HOST), {}
        for tensor, (_, extent, *_), offset in zip(moving, sources, arrangement.offsets, strict=True):
            old = bytes_in(tensor.untyped_storage(), extent.start, extent.nbytes)
            bytes_in(target, target.data_ptr() + offset, extent.nbytes).copy_(old)
            replacements[tensor] = over(target, offset, tensor)
        rebind(replacements)


def _move_the_rest(survey: Survey, device: torch.device) -> None:
    """Have torch move what is left to it. Wrappers and gradients follow their tensors."""
    theirs = {id(tensor) for tensor in survey.left_to_torch.values() if tensor.device != device}
    for module in survey.module.modules():
        if theirs.intersection(map(id, [*module._parameters.values(), *module._buffers.values()])):
            torch.nn.Module._apply(
                module, lambda each: each.to(device) if id(each) in theirs else each, False
            )
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()
    for tensor in survey.left_to_torch.values():
        # A wrapper's inner tensor is registered with no module.
        if tensor.device != device and not tensor.numel():
            tensor.data = on_device(device, tensor)
    for wrapper in survey.wrappers.values():
        with torch.inference_mode(wrapper.is_inference()):
            if (moved := rebuilt(wrapper, lambda inner: inner)).device != wrapper.device:
                with torch._C._DisableTorchDispatch():
                    wrapper.data = moved
    for parameter in survey.module.parameters():
        if parameter.is_leaf and parameter.grad is not None and parameter.grad.device != parameter.device:
            parameter.grad.data = on_device(parameter.device, parameter.grad)
