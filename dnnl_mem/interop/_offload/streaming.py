"""The calls of a module that has been placed: the schedule, in order with torch's current stream.

Invariants:

- The schedule's stream is the service stream. Within `using`, that follows torch's current stream and is
  followed by it, on any backend. In a graph capture it is the captured stream itself.
- A call uses the pool's memory from its first step to its last, so a sleep either waits for it or refuses it.
- During a call, the blocks' parameters have a class that counts writes through `.data`. However it ends,
  each has its own class again, and is back in its module.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import dnnl_mem as dm
from dnnl_mem.interop._contents import is_wrapper
from dnnl_mem.interop._moving import as_torch_storage
from dnnl_mem.interop._offload.placement import Placed
from dnnl_mem.interop._offload.schedule import Schedule
from dnnl_mem.interop._offload.stand_ins import StandIns
from dnnl_mem.interop._offload.views import Views
from dnnl_mem.interop._offload.writes import counting
from dnnl_mem.interop._tensors import is_capturing, refuse_capture


class Streaming:
    """One thread at a time uses it. Blocks are known by their indices among the streamed ones."""

    def __init__(
        self, engine: dm.Engine, device: torch.device, placed: Placed, blocks: list[torch.nn.Module]
    ) -> None:
        self._engine, self._device, self._placed = engine, device, placed
        self._service = engine.service_stream
        self._blocks = [StandIns(block) for block in placed.streamed]
        self._schedule = Schedule([block.on_host() for block in self._blocks], placed.slots)
        # Exported on torch's stream, a slot would make each copy that blocks wait for all the compute so far.
        targets = {slot: as_torch_storage(slot.storage, slot.stream) for slot in placed.slots}
        self._views = [
            {slot: Views(block.packed, each) for slot, each in targets.items()} for block in placed.streamed
        ]
        # Any one storage that torch has is enough to keep the two streams in order.
        self._shared = [*placed.resident, *(slot.storage for slot in placed.slots)][:1]
        self._captured: dict[int, dm.Stream] = {}
        # The resident ones too, so that the compiler finds all blocks alike.
        parameters = [each for block in blocks for each in block.parameters()] if placed.streamed else []
        self._classes = [
            (each, each.__class__, counting(each.__class__)) for each in parameters if not is_wrapper(each)
        ]
        self.running: list[int] = []
        self.is_outdated = False

    def call(self, caller: object, usual: list[int], work: Callable[[], Any]) -> Any:
        """An outermost call, of a module that holds the `usual` blocks."""
        stream = self._stream()
        captured = stream is not self._service
        with stream.using(*(self._placed.resident if captured else self._shared)):
            if captured:
                self._fork()
            try:
                self._schedule.begin(stream, caller, usual, captured)
                with torch._C.DisableTorchFunction():
                    for block in self._blocks:
                        block.note_versions()
                for parameter, _, kind in self._classes:
                    parameter.__class__ = kind
                # A backward pass within the call may run blocks again, so it must not wait for its turn.
                with torch.autograd.set_multithreading_enabled(False):
                    return work()
            finally:
                try:
                    self._end(stream)
                except BaseException:
                    # Ctrl-C may have cut it short.
                    self._end(stream)
                    raise

    def run(self, block: int, work: Callable[[], Any]) -> Any:
        """Within a call, a call of a block or of one of its submodules, while the block is not running."""
        stand_ins, stream = self._blocks[block], self._stream()
        with torch._C.DisableTorchFunction():
            if stand_ins.is_edited():
                self._schedule.forget(block)
                stand_ins.note_versions()
        with stream.using(*self._shared):
            slot = self._schedule.acquire(block, stream)
        try:
            self.running.append(block)
            return stand_ins.run(self._views[block][slot], work)
        finally:
            self.running = [each for each in self.running if each != block]
            with stream.using(*self._shared):
                self._schedule.release(slot, stream)

    def _end(self, stream: dm.Stream) -> None:
        self.running = []
        for parameter, kind, _ in self._classes:
            parameter.__class__ = kind
        for block in self._blocks:
            self.is_outdated |= block.end_call()
        with stream.using(*self._shared):
            self._schedule.end(stream)

    def _stream(self) -> dm.Stream:
        if not is_capturing(self._device):
            return self._service
        if self._device.type != "cuda":
            refuse_capture(self._device)
        current = torch.cuda.current_stream(self._device)
        if (handle := current.cuda_stream) not in self._captured:
            self._captured[handle] = dm.Stream.from_native(self._engine, handle, owner=current)
        return self._captured[handle]

    def _fork(self) -> None:
        """Draw the slots' streams into torch's capture. The end of the call joins them again."""
        if any(block.pinned is None for block in self._placed.streamed):
            raise dm.UnsupportedError("a graph can stream only blocks that are pinned; raise host_limit")
        for slot in self._placed.slots:
            theirs = torch.cuda.ExternalStream(slot.stream.native, self._device)
            theirs.wait_stream(torch.cuda.current_stream(self._device))
