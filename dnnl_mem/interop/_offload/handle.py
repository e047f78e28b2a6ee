"""`offload`, and what it gives: an offloaded module's life, and the turns of its calls.

Invariants:

- The outermost call holds the lock, and first places the module again if it has changed.
- `_snapshot` is set last and cleared first. So a placement that is cut short is made again by the next call.
- No tracer sees a copy. The compiler may trace a block that has its stand-ins, and runs all else eagerly.
"""

from __future__ import annotations

import contextlib
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self

import torch

import dnnl_mem as dm
from dnnl_mem.interop._contents import no_modes
from dnnl_mem.interop._offload import interception
from dnnl_mem.interop._offload.changes import Snapshot
from dnnl_mem.interop._offload.interception import Call
from dnnl_mem.interop._offload.placement import Placement
from dnnl_mem.interop._offload.streaming import Streaming
from dnnl_mem.interop._offload.survey import Survey
from dnnl_mem.interop._requirements import require_engine, require_module, require_torch
from dnnl_mem.interop._tensors import outside_compilation, refuse_capture

# The ids of the modules that are offloaded. A module may define equality, so it cannot be in a `WeakSet`.
_offloaded: weakref.WeakValueDictionary[int, Offload] = weakref.WeakValueDictionary()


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

    What does not fit stays on the host, and is copied to the device just before each use. `blocks` are
    the submodules that may be streamed; by default, the members of the module's outermost repeated lists.
    `pool` supplies the device memory. `host_limit` caps the bytes that are pinned; by default that is what
    the host or its container can spare. Other streamed weights stay where they are, and move more slowly.

    The module owns the memory, and dropping the result changes nothing. This call blocks until the weights
    have moved. The module's calls are ordered on torch's current stream, and block until their last copy has
    ended. A budget that is too small raises `InvalidArgumentError`, which names the least that works; so
    does a module that cannot be moved. A module that is refused is unchanged.
    """
    require_module(module)
    require_engine(engine)
    require_torch("2.8", "offload")
    budget, paths = _size(budget, "budget"), None if blocks is None else _paths(module, blocks)
    host_limit = None if host_limit is None else _size(host_limit, "host_limit")
    for path, each in module.named_modules():
        if id(each) in _offloaded:
            raise dm.InvalidArgumentError(
                f"{path or 'the module'} is offloaded already; close() what that call gave first"
            )
    with _undisturbed():
        return Offload(module, engine, paths, Placement(engine, pool, budget, host_limit))


class Offload:
    """What `offload` gives. Its `repr` tells what is resident, what is streamed and what is pinned."""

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
        self._resident_bytes = self._streamed_bytes = 0
        self._summary = "not placed"
        try:
            self._place()
        except BaseException:
            if placement.has_moved_any:
                self.close()
            raise

    @property
    def resident_bytes(self) -> int:
        """The weights that stay on the device. The slots take more of the budget."""
        return self._resident_bytes

    @property
    def streamed_bytes(self) -> int:
        """The weights that stay on the host, and cross the link in each call that uses them."""
        return self._streamed_bytes

    def close(self) -> None:
        """Leave an ordinary CPU module with its present values, and give the memory back to the driver.

        It blocks until another thread's call, and the work on torch's current stream, have ended. Calling it
        again does nothing. While the pool sleeps it raises `InvalidArgumentError`, and changes nothing.
        """
        with self._lock, _undisturbed():
            if self._caller is not None:
                raise dm.InvalidArgumentError("cannot close an offload within a call of its module")
            if not self._is_closed:
                refuse_capture(self._placement.device)
                with self._placement.awake():
                    self._snapshot = self._streaming = None
                    self._placement.undo(Survey(self._module, self._paths))
                self._claim([], [])
                self._is_closed, self._summary = True, "closed"
                self._resident_bytes = self._streamed_bytes = 0
                self._placement.pool.trim()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Offload of {type(self._module).__name__} on {self._engine.info.name}, {self._summary}>"

    def _place(self) -> None:
        refuse_capture(self._placement.device)
        with self._placement.awake():
            survey = Survey(self._module, self._paths)
            chosen = self._placement.choose(survey)
            self._snapshot = self._streaming = None
            placed = self._placement.place(survey, chosen)
            self._streaming = Streaming(self._engine, self._placement.device, placed, survey.blocks)
        self._resident_bytes = placed.resident_bytes
        self._streamed_bytes = sum(block.packed.nbytes for block in placed.streamed)
        pinned = sum(block.packed.nbytes for block in placed.streamed if block.pinned is not None)
        self._summary = (
            f"{self._resident_bytes:,} bytes resident, {self._streamed_bytes:,} streamed from "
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
        self._claim(list(self._module.modules()), intercepted)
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

    def _new_call(self, module: torch.nn.Module, compiled: Call | None) -> Call:
        key = id(module)

        def call(*args: Any, **kwargs: Any) -> Any:
            if self._may_be_traced() if torch.compiler.is_dynamo_compiling() else self._needs_nothing(key):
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
        return len(self._streaming.running) > 0 or not self._streamed_bytes

    @outside_compilation
    def _take_turn(self, module: Any, compiled: Call | None, args: Any, kwargs: Any) -> Any:
        work = partial(compiled or module._call_impl, *args, **kwargs)
        with self._lock:
            if self._caller is not None:
                return self._run(module, work)
            is_traced = torch.jit.is_tracing() or torch.compiler.is_exporting()
            if self._is_closed or (is_traced and not self._streamed_bytes):
                return work()
            if is_traced:
                raise dm.UnsupportedError("a trace cannot hold streamed weights; close() the offload first")
            with torch._C.DisableTorchFunction():
                is_current = self._snapshot is not None and self._snapshot.is_current()
            if not is_current or (self._streaming is not None and self._streaming.is_outdated):
                with _undisturbed():
                    self._place()
            assert self._streaming is not None
            try:
                self._caller = threading.get_ident()
                usual = self._blocks_in.get(id(module), [])
                return self._streaming.call(id(module), usual, partial(self._run, module, work))
            finally:
                self._caller = None

    def _run(self, module: torch.nn.Module, work: Callable[[], Any]) -> Any:
        block = self._block_of.get(id(module))
        assert self._streaming is not None
        return (
            work() if block is None or block in self._streaming.running else self._streaming.run(block, work)
        )


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """None of the caller's modes applies to moving the weights."""
    with torch.inference_mode(False), no_modes():
        yield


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
