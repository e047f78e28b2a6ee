"""An offloaded module's life: placing it, placing it again, and letting its calls take turns.

Invariants:

- The outermost call holds the lock, and first places the module again if it has changed.
- `_snapshot` is set last and cleared first. So a placement that is cut short is made again by the next call.
- No tracer sees a copy. The compiler may trace a block that has its stand-ins, and runs all else eagerly.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import dnnl_mem as dm
from dnnl_mem.interop._contents import no_modes
from dnnl_mem.interop._offload import interception
from dnnl_mem.interop._offload.changes import Snapshot
from dnnl_mem.interop._offload.interception import Call
from dnnl_mem.interop._offload.placement import Placement
from dnnl_mem.interop._offload.streaming import Streaming
from dnnl_mem.interop._offload.survey import Survey
from dnnl_mem.interop._tensors import outside_compilation, refuse_capture

# The ids of the modules that are offloaded. A module may define equality, so it cannot be in a `WeakSet`.
_offloaded: weakref.WeakValueDictionary[int, OffloadedModule] = weakref.WeakValueDictionary()


class OffloadedModule:
    """The module's own calls refer to it, so it lives as long as the module."""

    def __init__(
        self, module: torch.nn.Module, engine: dm.Engine, paths: set[str] | None, placement: Placement
    ) -> None:
        self._module, self._engine, self._paths, self._placement = module, engine, paths, placement
        self._lock = threading.RLock()
        self._is_closed = False
        # The thread that has the turn.
        self._caller: int | None = None
        self._snapshot: Snapshot | None = None
        self._streaming: Streaming | None = None
        # This keeps the ids in `_offloaded` from being used again.
        self._modules: list[torch.nn.Module] = []
        # By a module's id: the streamed blocks that it holds, and the one that it needs for itself.
        self._blocks_in: dict[int, list[int]] = {}
        self._block_of: dict[int, int] = {}
        self.resident_bytes = self.streamed_bytes = 0
        self._summary = "not placed"
        self._take_over()
        try:
            self._place()
        except BaseException:
            if placement.has_moved_any:
                self.close()
            raise

    def close(self) -> None:
        with self._lock, undisturbed():
            if self._caller is not None:
                raise dm.InvalidArgumentError("cannot close an offload within a call of its module")
            if not self._is_closed:
                refuse_capture(self._placement.device)
                with self._placement.awake():
                    self._snapshot = self._streaming = None
                    self._placement.undo(Survey(self._module, self._paths))
                self._claim([], [])
                interception.restore_conversions(self._module)
                self._is_closed, self._summary = True, "closed"
                self.resident_bytes = self.streamed_bytes = 0
                self._placement.pool.trim()

    def __repr__(self) -> str:
        return f"<Offload of {type(self._module).__name__} on {self._engine.info.name}, {self._summary}>"

    def _take_over(self) -> None:
        """Close an earlier offload of the module, unless this one is to be refused."""
        earlier = _offloaded.get(id(self._module))
        for path, each in self._module.named_modules():
            if (other := _offloaded.get(id(each))) is not None and other._module is not self._module:
                name = f"the submodule {path!r}" if path else "the module"
                raise dm.InvalidArgumentError(f"{name} belongs to {other!r}; close() that first")
        if earlier is not None:
            self._placement.choose(Survey(self._module, self._paths))
            earlier.close()

    def _refresh(self) -> Streaming:
        with torch._C.DisableTorchFunction():
            is_current = self._snapshot is not None and self._snapshot.is_current()
        if not is_current or self._streaming is None or self._streaming.is_outdated:
            with undisturbed():
                self._place()
        assert self._streaming is not None
        return self._streaming

    def _place(self) -> None:
        refuse_capture(self._placement.device)
        with self._placement.awake():
            survey = Survey(self._module, self._paths)
            chosen = self._placement.choose(survey)
            self._snapshot = self._streaming = None
            placed = self._placement.place(survey, chosen)
            self._streaming = Streaming(self._engine, self._placement.device, placed, survey.blocks)
        self.resident_bytes = placed.resident_bytes
        self.streamed_bytes = sum(block.packed.nbytes for block in placed.streamed)
        pinned = sum(block.packed.nbytes for block in placed.streamed if block.pinned is not None)
        self._summary = (
            f"{self.resident_bytes:,} bytes resident, {self.streamed_bytes:,} streamed from "
            f"{len(placed.streamed)} of {len(survey.blocks)} blocks, {pinned:,} pinned, "
            f"{sum(slot.storage.nbytes for slot in placed.slots):,} in slots"
        )
        inside = [
            (each, at) for at, block in enumerate(placed.streamed) for each in interception.inside(block)
        ]
        intercepted = [*interception.outside(self._module, survey.blocks), *(each for each, _ in inside)]
        self._block_of = {id(each): at for each, at in inside}
        self._blocks_in = {
            id(module): sorted(
                {self._block_of[id(each)] for each in module.modules() if id(each) in self._block_of}
            )
            for module in intercepted
        }
        # Models may share a submodule that has no tensors, as some releases of diffusers share activations.
        holders = [each for each in self._module.modules() if [*each.parameters(), *each.buffers()]]
        self._claim([self._module, *holders], intercepted)
        interception.intercept_conversions(self._module, self._convert)
        self._snapshot = Snapshot(survey, placed, intercepted, self._placement.device)

    def _claim(self, modules: list[torch.nn.Module], intercepted: list[torch.nn.Module]) -> None:
        """Let go of the modules that we had before, and take these."""
        staying, before = set(map(id, intercepted)), self._modules
        self._modules = [*before, *modules]
        for module in before:
            _offloaded.pop(id(module), None)
            if id(module) not in staying:
                interception.restore(module)
        _offloaded.update(dict.fromkeys(map(id, modules), self))
        for module in intercepted:
            interception.intercept(module, partial(self._new_call, module))
        self._modules = modules

    def _convert(
        self, convert: interception.Convert, apply: Callable[[interception.Convert], object]
    ) -> None:
        """Pipelines and trainers move a model to its device. Here that means placing it."""
        device = self._placement.device
        if device.type == "cpu" or convert(torch.empty(0, device="cpu")).device != device:
            apply(convert)
            return
        with self._lock:
            apply(partial(interception.convert_in_place, convert))
            if self._caller is None:
                self._refresh()

    def _new_call(self, module: torch.nn.Module, compiled: Call | None) -> Call:
        key = id(module)

        def call(*args: Any, **kwargs: Any) -> Any:
            is_traced = torch.compiler.is_dynamo_compiling()
            if self._may_be_traced() if is_traced else self._needs_nothing(key):
                return (compiled or module._call_impl)(*args, **kwargs)
            return self._take_turn(module, compiled, args, kwargs)

        return call

    def _needs_nothing(self, key: int) -> bool:
        """Whether this thread has the turn, and the module with this id has its weights on the device."""
        if self._caller != threading.get_ident() or self._streaming is None:
            return False
        return key not in self._block_of or self._block_of[key] in self._streaming.running

    def _may_be_traced(self) -> bool:
        if self._streaming is None or self._placement.pool.asleep:
            return False
        return len(self._streaming.running) > 0 or not self.streamed_bytes

    @outside_compilation
    def _take_turn(self, module: Any, compiled: Call | None, args: Any, kwargs: Any) -> Any:
        work = partial(compiled or module._call_impl, *args, **kwargs)
        with self._lock:
            if self._caller is not None:
                return work() if self._needs_nothing(id(module)) else self._run(module, work)
            is_traced = torch.jit.is_tracing() or torch.compiler.is_exporting()
            if self._is_closed or (is_traced and not self.streamed_bytes):
                return work()
            if is_traced:
                raise dm.UnsupportedError("a trace cannot hold streamed weights; close() the offload first")
            streaming = self._refresh()
            try:
                self._caller = threading.get_ident()
                usual = self._blocks_in.get(id(module), [])
                return streaming.call(id(module), usual, partial(self._run, module, work))
            finally:
                self._caller = None

    def _run(self, module: torch.nn.Module, work: Callable[[], Any]) -> Any:
        block = self._block_of.get(id(module))
        assert self._streaming is not None
        return work() if block is None else self._streaming.run(block, work)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """None of the caller's modes applies to moving the weights."""
    with torch.inference_mode(False), no_modes():
        yield
