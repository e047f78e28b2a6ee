"""Finding out whether a stream is being captured, and when the graph has died.

Invariants:

- CUDA invalidates a capture at any query of its stream, and cannot be asked atomically. So a stream that
  others can name is looked at just before each query.
- An event that is recorded in a capture is never done. Another thread may end or begin one while we record,
  so the stream is looked at both before and after.
- A graph's death is told by `sem_post` as a user object's destructor, so no Python runs on CUDA's thread.
  The semaphores are `calloc`'s, since a graph may outlive the interpreter.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from dnnl_mem import _os
from dnnl_mem.drivers.base import CapturedError
from dnnl_mem.drivers.cuda import bindings
from dnnl_mem.drivers.cuda.bindings import Status
from dnnl_mem.drivers.cuda.context import RELAXED, CudaContext, bind_exchange_mode
from dnnl_mem.drivers.cuda.status import error_for
from dnnl_mem.drivers.groups import Capture

_SEMAPHORE_BYTES = 32
_TESTS_KEPT = 256

_libc = _os.libc_keeping_gil


class _Semaphore:
    """Counts how often CUDA has posted it."""

    def __init__(self) -> None:
        self.address = c_void_p(_os.calloc(1, _SEMAPHORE_BYTES))
        _libc.sem_init(self.address, 0, 0)

    def count(self) -> int:
        value = c_int()
        _libc.sem_getvalue(self.address, byref(value))
        return value.value

    def take(self) -> bool:
        return not _libc.sem_trywait(self.address)


class CudaCapture(Capture):
    def __init__(self, context: CudaContext, idle_events: list[int]) -> None:
        self._context = context
        self._events = idle_events
        self._cuda = context.cuda
        self._is_capturing = is_capturing = context.cuda.unchecked("cuStreamIsCapturing", keeps_gil=True)
        # Our streams that nobody else can name, and so nobody can capture.
        self.private: set[int] = set()
        self.test_for = functools.lru_cache(_TESTS_KEPT)(functools.partial(_new_test, context, is_capturing))
        self._watched: dict[int, _Semaphore] = {}
        # A semaphore that has been taken from is ready for another graph.
        self._spare: list[_Semaphore] = []
        # Every graph also posts this one, so that we look at the watched ones only after a death.
        self._deaths = _Semaphore()
        self._found: list[None] = []

    def expose(self, stream: int) -> Callable[[], bool]:
        self.private.discard(stream)
        return self.test_for(stream)

    def idle_test(self, stream: int) -> Callable[[], bool]:
        is_capturing, exchange_mode, context = self._is_capturing, bind_exchange_mode(), self._context
        query, handle, state = self._cuda.unchecked("cuStreamQuery"), c_void_p(stream), c_int()
        answer, knows_context = byref(state), stream > bindings.CU_STREAM_PER_THREAD

        def is_idle() -> bool:
            bare = knows_context or context.is_current() or context.stay_current()
            if not bare or is_capturing(handle, answer) or state.value:
                return False
            # `relaxed`, inlined for speed: every map asks.
            mode = c_int(RELAXED)
            try:
                exchange_mode(pointer := byref(mode))
                return not query(handle)
            finally:
                if mode.value != RELAXED:
                    exchange_mode(pointer)

        return is_idle

    def is_captured(self, stream: int) -> bool:
        return stream not in self.private and self.test_for(stream)()

    def identify(self, stream: int) -> int:
        return self._describe(stream)[0] if self.is_captured(stream) else 0

    def watch(self, stream: int) -> None:
        number, graph = self._describe(stream)
        try:
            semaphore = self._spare.pop()
        except IndexError:
            semaphore = _Semaphore()
        # If this is cut short, the graph is never seen to die, which leaks and does not dangle.
        for each in (semaphore, self._deaths):
            post, flags = ctypes.cast(_libc.sem_post, c_void_p), bindings.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
            handle = self._context.ask(c_void_p, self._cuda.cuUserObjectCreate, each.address, post, 1, flags)
            self._context.call(
                self._cuda.cuGraphRetainUserObject, graph, handle, 1, bindings.CU_GRAPH_USER_OBJECT_MOVE
            )
        self._watched[number] = semaphore

    def take_dead(self) -> list[int]:
        if self._deaths.count() == len(self._found):
            return []
        dead = [number for number, semaphore in self._watched.copy().items() if semaphore.take()]
        for number in dead:
            self._found.append(None)
            self._spare.append(self._watched.pop(number))
        return dead

    def order(self, follower: int, leader: int) -> bool:
        context, cuda, private = self._context, self._cuda, self.private
        if not context.is_current():
            return context.within(self.order, follower, leader)
        if follower not in private and self.test_for(follower)():
            return False
        is_captured = bool if leader in private else self.test_for(leader)
        if is_captured():
            return False
        try:
            event = self._events.pop()
        except IndexError:
            event = context.ask(c_void_p, cuda.cuEventCreate, bindings.CU_EVENT_DISABLE_TIMING)
        try:
            if status := cuda.cuEventRecord(event, leader):
                raise error_for(cuda.cuEventRecord, status)
            # A capture can block a default stream, but never include it.
            if leader > bindings.CU_STREAM_LEGACY and is_captured():
                return False
            if status := cuda.cuStreamWaitEvent(follower, event, 0):
                raise error_for(cuda.cuStreamWaitEvent, status)
            return True
        finally:
            self._events.append(event)

    def join(self, follower: int, leader: int) -> None:
        context, cuda = self._context, self._cuda
        event = context.ask(c_void_p, cuda.cuEventCreate, bindings.CU_EVENT_DISABLE_TIMING)
        try:
            context.call(cuda.cuEventRecord, event, leader)
            context.call(cuda.cuStreamWaitEvent, follower, event, 0)
        finally:
            context.release(cuda.cuEventDestroy_v2, event)

    def _describe(self, stream: int) -> tuple[int, int]:
        """The id and the graph of the stream's capture."""
        state, number, graph = c_int(), c_uint64(), c_void_p()
        answers = map(byref, (state, number, graph))
        status = self._context.attempt(self._cuda.cuStreamGetCaptureInfo_v2, stream, *answers, None, None)
        if status == Status.STREAM_CAPTURE_IMPLICIT:
            raise CapturedError(
                "CUDA's default stream cannot be used while a blocking stream is being captured into a "
                "graph; capture a non-blocking stream, or use another"
            )
        if status or state.value != bindings.CU_STREAM_CAPTURE_STATUS_ACTIVE or not graph.value:
            raise CapturedError(f"the capture of stream {stream:#x} has failed; end it, and start again")
        # CUDA does not promise that an id is not 0.
        return number.value + 1, graph.value


def _new_test(context: CudaContext, ask: Any, stream: int) -> Callable[[], bool]:
    handle, state = c_void_p(stream), c_int()
    answer = byref(state)

    def is_captured() -> bool:
        if not ask(handle, answer):
            return state.value != 0
        status = context.attempt(ask, handle, answer)
        return status == Status.STREAM_CAPTURE_IMPLICIT or (not status and state.value != 0)

    return is_captured
