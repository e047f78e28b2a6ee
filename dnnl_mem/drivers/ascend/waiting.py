"""Events, the time between them, and waiting for them and for streams.

- A native wait cannot be interrupted, and the runtime treats one that times out as a failure: it logs errors,
  takes a snapshot of the device and leaves a task behind. So we poll. Once the work has ended we make one
  native wait, because only that reports whether the work failed.
- A stream's status may stay "not ready" after our work has ended: some chips report a copy only with the
  next event, and other threads may keep adding work. So we then record an event, the marker, and poll that.
- Callers make a long wait as many short ones, and a marker for each would fill the stream and block it. So
  a pending marker is kept in a table for the next wait. Whoever takes it from the table must release it or
  put it back.
- An event is recorded only once, because not every kind of Ascend event can be recorded again.
- The first chips report an event complete before the runtime has fetched its time. A native wait fetches it.
- Given events in the wrong order, the runtime answers with a negative time, with a refusal, or on the
  Ascend 950 with an unsigned difference. That chip also computes with a time that is missing.
"""

from __future__ import annotations

import ctypes
import math
import time

from dnnl_mem.drivers.ascend import bindings
from dnnl_mem.drivers.ascend.bindings import Status
from dnnl_mem.drivers.ascend.runtime import AscendContext
from dnnl_mem.drivers.native import poll
from dnnl_mem.errors import InvalidArgumentError, UnsupportedError

# How long we poll the stream itself. Most waits end within this, and need no marker.
_UNMARKED_SECONDS = 0.0002
# The limit of the native wait, which takes time only if another thread has just queued more work.
_OUTCOME_MILLISECONDS = 100
# Thirty years. An unsigned difference is centuries, even with a tick of one nanosecond.
_IMPOSSIBLE_MILLISECONDS = 1e12
# An event that was never recorded gives INTERNAL_ERROR, and one shared between processes NOT_SUPPORT.
_NO_TIME = {Status.RT_EVENT_TIMESTAMP_INVALID, Status.RT_INTERNAL_ERROR, Status.RT_FEATURE_NOT_SUPPORT}


class Waiter:
    """The events and waits of one context."""

    def __init__(self, context: AscendContext) -> None:
        self._context = context
        self._has_ex_events = True
        self._markers: dict[int, int] = {}

    def record(self, stream: int, timing: bool = False) -> int:
        event = self._create_event(timing)
        try:
            self._context.call("aclrtRecordEvent", event, stream)
        except BaseException:
            self._context.attempt("aclrtDestroyEvent", event)
            raise
        return event

    def release(self, event: int) -> None:
        self._context.release("aclrtDestroyEvent", event)

    def wait_for_event(self, event: int, timeout: float | None) -> bool:
        return poll(lambda: self._is_complete(event), timeout)

    def wait_for_stream(self, stream: int, timeout: float | None) -> bool:
        seconds = math.inf if timeout is None else timeout
        deadline = time.monotonic() + seconds
        if stream in self._markers and not self._pass_marker(stream, deadline):
            return False
        idle = poll(lambda: self._is_idle(stream), min(seconds, _UNMARKED_SECONDS))
        if not (idle or self._pass_marker(stream, deadline, renew=True)):
            return False
        self._raise_for_failed_work(stream)
        return True

    def forget(self, stream: int) -> None:
        """Release a stream's marker, without touching the stream."""
        if marker := self._markers.pop(stream, None):
            self._release_marker(stream, marker)

    def _release_marker(self, stream: int, marker: int) -> None:
        try:
            self.release(marker)
        except Exception:
            self._markers.setdefault(stream, marker)
            raise

    def _pass_marker(self, stream: int, deadline: float, renew: bool = False) -> bool:
        """Wait for the stream's marker; with `renew`, for one that follows all the work so far."""
        marker = self.record(stream) if renew else self._markers.pop(stream, None)
        if marker is None:
            return True
        passed = None
        try:
            passed = self.wait_for_event(marker, deadline - time.monotonic())
        finally:
            if passed is not False or self._markers.setdefault(stream, marker) != marker:
                self._release_marker(stream, marker)
        return passed

    def _raise_for_failed_work(self, stream: int) -> None:
        call = "aclrtSynchronizeStreamWithTimeout"
        if not self._context.acl.has(call):
            self._context.call("aclrtSynchronizeStream", stream)
            return
        status = self._context.status(call, stream, _OUTCOME_MILLISECONDS)
        if status and status != Status.RT_STREAM_SYNC_TIMEOUT:
            raise self._context.error(call, status)

    def _create_event(self, timing: bool) -> int:
        if self._has_ex_events:
            flags = bindings.EVENT_SYNC | (bindings.EVENT_TIME_LINE if timing else 0)
            try:
                # Such an event holds one of the few hardware events only while it is pending.
                return self._context.create("aclrtCreateEventExWithFlag", flags)
            except UnsupportedError:
                self._has_ex_events = False
        # An event of this older kind always notes the time.
        return self._context.create("aclrtCreateEvent")

    def _is_complete(self, event: int) -> bool:
        state = ctypes.c_int32()
        self._context.call("aclrtQueryEventStatus", event, state)
        return state.value == bindings.EVENT_RECORDED_STATUS_COMPLETE

    def _is_idle(self, stream: int) -> bool:
        state = ctypes.c_int32()
        self._context.call("aclrtStreamQuery", stream, state)
        return state.value == bindings.STREAM_STATUS_COMPLETE


def seconds_between(context: AscendContext, start: int, end: int) -> float:
    for event in (start, end):
        context.call("aclrtSynchronizeEvent", event)
        # Releases that lack this call are older than the Ascend 950.
        if context.acl.has(call := "aclrtEventGetTimestamp"):
            status = context.status(call, event, ctypes.c_uint64())
            if status == Status.RT_EVENT_TIMESTAMP_INVALID:
                raise _no_time(call, status)
    call, milliseconds = "aclrtEventElapsedTime", ctypes.c_float()
    status, sign = context.status(call, milliseconds, start, end), 1
    if status == Status.RT_EVENT_TIMESTAMP_REVERSAL or milliseconds.value > _IMPOSSIBLE_MILLISECONDS:
        status, sign = context.status(call, milliseconds, end, start), -1
    if status:
        raise _no_time(call, status) if status in _NO_TIME else context.error(call, status)
    return sign * milliseconds.value / 1000


def _no_time(call: str, status: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"one of these events has no time ({call} returned {status}); use events that were created with "
        "ACL_EVENT_TIME_LINE and have been recorded"
    )
