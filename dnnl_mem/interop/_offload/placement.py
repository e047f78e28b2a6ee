"""Putting a module's tensors where a plan wants them: on the device, in pinned memory, or where they are.

Invariants:

- Whatever is refused is refused before a tensor moves. A first placement has all its device memory by then.
- A tensor is rebound to new memory, and its old bytes are never written. So it has its values at every step.
- What is in place already stays there. What is not leaves the device before anything else arrives, so the
  budget holds throughout.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import NamedTuple

import torch

import dnnl_mem as dm
from dnnl_mem.interop._contents import saved_tensors, source_of, span
from dnnl_mem.interop._moving import (
    arranged_in,
    as_torch_storage,
    copy_into,
    on_device,
    over,
    rebind,
    unsaved,
)
from dnnl_mem.interop._offload import host_memory
from dnnl_mem.interop._offload.plan import Plan, least_room, plan
from dnnl_mem.interop._offload.schedule import Slot
from dnnl_mem.interop._offload.survey import Layer, Survey, Weight, tensors_in
from dnnl_mem.interop._offload.wrappers import rebuilt
from dnnl_mem.interop._packing import ALIGNMENT, Arrangement, Source, overlap_groups, pack, padded
from dnnl_mem.interop._tensors import bytes_in, layout_of, refuse_capture, synchronize

_HOST = torch.device("cpu")
_INDEX_BYTES = 8

_Key = tuple[bool, tuple[object, ...]]
"""Whether a storage is resident, and the layouts of the tensors in it."""


class Packed(NamedTuple):
    """Tensors as they lie now, and the places that they would take in one storage."""

    tensors: list[torch.Tensor]
    sources: list[Source]
    arrangement: Arrangement

    @classmethod
    def of(cls, tensors: dict[str, torch.Tensor]) -> Packed:
        """As with `module.to`, they go on to share a torch storage only if they share bytes."""
        sources = [source_of(name, tensor) for name, tensor in tensors.items()]
        for group in overlap_groups({at: source.extent for at, source in enumerate(sources)}):
            for at in group:
                sources[at] = sources[at]._replace(storage=sources[at].extent, storage_id=group[0])
        return cls(list(tensors.values()), sources, pack(sources))

    @property
    def nbytes(self) -> int:
        """Without the padding."""
        return sum(part.stop - part.start for part in self.arrangement.storages.values())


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
        self._pool = pool or engine.default_pool
        # With pooling off, a block is pinned at its exact size, and unpinned when it is dropped.
        self._pinning_pool = dm.Pool(engine, max_poolable=0)
        self._storages: dict[_Key, dm.MemoryStorage] = {}

    def choose(self, survey: Survey) -> Plan:
        """What to stream. Raises if the module cannot work."""
        refuse_capture(self.device)
        survey.check(self.device)
        fixed = Packed.of(survey.fixed).arrangement.nbytes + _bytes_left_to_torch(survey)
        blocks = [[_padded_size(layer) for layer in layers] for layers in survey.layers]
        # Padding is no weight, and must not make a budget stream that holds them all.
        everything = Packed.of(survey.ours()).nbytes + _bytes_left_to_torch(survey)
        if self._budget >= everything:
            return plan(blocks, sum(map(sum, blocks)))
        if self._budget < (least := min(everything, fixed + least_room(blocks))):
            raise dm.InvalidArgumentError(
                f"a budget of {self._budget} bytes is too small; the least that works is {least}, for "
                f"{fixed} bytes that stay resident and {least_room(blocks)} for the largest block. Raise it, "
                "or name more or smaller submodules in `blocks`"
            )
        return plan(blocks, self._budget - fixed)

    def place(self, survey: Survey, chosen: Plan) -> Placed:
        """Blocks until all tensors have moved. The caller has dropped the slots of an earlier placement."""
        staying, leaving = [survey.fixed], []
        for block, layers, part in zip(survey.blocks, survey.layers, chosen.parts, strict=True):
            staying.append(tensors_in([layer for at, layer in enumerate(layers) if at not in part.layers]))
            if part.layers:
                leaving.append((block, [layers[at] for at in sorted(part.layers)]))
        staying = [each for each in staying if each]
        wanted = {_key(True, each.values()) for each in staying}
        wanted |= {_key(False, tensors_in(layers).values()) for _, layers in leaving}
        if self._storages:
            self.vacate(survey, wanted)

        packs = list(map(Packed.of, staying))
        resident = [self._storages.get(_key(True, each.tensors)) or self._allocate(each) for each in packs]
        slot_bytes = max((part.nbytes for part in chosen.parts), default=0)
        slots = [Slot(self._engine, slot_bytes, ALIGNMENT, self._pool) for _ in range(chosen.slots)]
        streamed = [self._keep_on_host(block, layers) for block, layers in leaving]
        saved = set(map(id, saved_tensors(list(survey.module.modules()))))
        for storage, packed in zip(resident, packs, strict=True):
            if _key(True, packed.tensors) not in self._storages:
                storage.keep_during_sleep(unsaved(*packed, saved, storage.data_handle).copy)
                self._move(packed, storage, True)
        _move_the_rest(survey, self.device)
        nbytes = sum(each.nbytes for each in packs) + _bytes_left_to_torch(survey)
        return Placed(resident, nbytes, streamed, slots)

    def vacate(self, survey: Survey, kept: Collection[_Key] = ()) -> None:
        """Give up all storages but the `kept` ones, and leave their tensors in ordinary host memory."""
        ranges = [
            range(storage.data_handle, storage.data_handle + storage.nbytes)
            for key, storage in self._storages.items()
            if key not in kept
        ]
        _to_ordinary_memory(
            {name: t for name, t in survey.ours().items() if any(t.data_ptr() in each for each in ranges)}
        )
        self._storages = {key: storage for key, storage in self._storages.items() if key in kept}
        self._pool.trim()

    def undo(self, survey: Survey) -> None:
        """Leave an ordinary CPU module."""
        self.vacate(survey)
        _to_ordinary_memory({name: tensor for name, tensor in survey.ours().items() if not tensor.is_cpu})
        _move_the_rest(survey, _HOST)

    @property
    def has_moved_any(self) -> bool:
        return bool(self._storages)

    def check_awake(self) -> None:
        if self._pool.asleep:
            raise dm.InvalidArgumentError(f"{self._pool.name} is asleep; wake() it before using its module")

    def _allocate(self, packed: Packed) -> dm.MemoryStorage:
        nbytes, tag = packed.arrangement.nbytes, packed.sources[0].name
        return self._engine.allocate(nbytes, alignment=ALIGNMENT, pool=self._pool, tag=tag)

    def _keep_on_host(self, block: torch.nn.Module, layers: list[Layer]) -> StreamedBlock:
        tensors = tensors_in(layers)
        packed = Packed.of(tensors)
        pinned = self._storages.get(_key(False, packed.tensors))
        if pinned is None and (pinned := self._pin(packed)) is not None:
            self._move(packed, pinned, False)
        elif pinned is None:
            _to_ordinary_memory({name: tensor for name, tensor in tensors.items() if not tensor.is_cpu})
        return StreamedBlock(block, [weight for layer in layers for weight in layer], packed, pinned)

    def _pin(self, packed: Packed) -> dm.MemoryStorage | None:
        """By default the host is asked before each block, since the last may have freed its old memory."""
        nbytes, tag = packed.arrangement.nbytes, packed.sources[0].name
        if self._host_limit is None:
            room = host_memory.spare_bytes()
        else:
            room = self._host_limit - sum(each.nbytes for key, each in self._storages.items() if not key[0])
        # A driver may limit what can be pinned, whatever the host has.
        with contextlib.suppress(dm.OutOfMemoryError):
            if nbytes <= room:
                return self._engine.allocate(
                    nbytes, "host", alignment=ALIGNMENT, pool=self._pinning_pool, tag=tag
                )
        return None

    def _move(self, packed: Packed, storage: dm.MemoryStorage, is_resident: bool) -> None:
        target = as_torch_storage(storage)
        copy_into(storage, target, *packed)
        replacements = arranged_in(target, *packed)
        # The old memory may belong to other streams, which reuse it as soon as it is dropped.
        synchronize(self.device)
        self._storages[_key(is_resident, replacements)] = storage
        rebind(dict(zip(packed.tensors, replacements, strict=True)))


def _key(is_resident: bool, tensors: Collection[torch.Tensor]) -> _Key:
    return is_resident, tuple(map(layout_of, tensors))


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
    moving, sources, arrangement = Packed.of(tensors)
    sharers: dict[int, list[int]] = {}
    for at, source in enumerate(sources):
        sharers.setdefault(source.storage_id, []).append(at)
    for key, indices in sharers.items():
        part = arrangement.storages[key]
        target, replacements = torch.UntypedStorage(part.stop - part.start, device=_HOST), {}
        for at in indices:
            tensor, extent, offset = moving[at], sources[at].extent, arrangement.offsets[at] - part.start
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
