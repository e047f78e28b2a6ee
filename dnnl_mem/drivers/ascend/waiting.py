"""Events, and waiting for them and for streams.

- A native wait cannot be interrupted, and one that times out is a failure to the runtime: it logs errors,
  takes a snapshot of the device and leaves a task behind. So we poll, and wait natively only for work that
  has ended, which is the one way to learn whether it failed.
- A stream's status may stay "not ready" after its work: some chips report a copy only with the next
  event, and other threads may keep the stream fed. A marker event settles it.
- A long wait arrives in many slices, and a full stream blocks whoever submits to it. So a stream keeps
  its pending marker from one slice to the next. Whoever removes a marker from the table owns it.
- An event is recorded once. That is the only use that every kind of Ascend event allows.
"""

from __future__ import annotations

import ctypes
import math
import time

from dnnl_mem.drivers.ascend import bindings
from dnnl_mem.drivers.ascend.runtime import Context
from dnnl_mem.drivers.native import poll
from dnnl_mem.errors import UnsupportedError

# Most waits are over by then, and need no event.
_UNMARKED_SECONDS = 0.0002
# Spent only if another thread has queued more work in the meantime.
_OUTCOME_MILLISECONDS = 100


class Waiter:
    """The events and waits of one context."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._has_ex_events = True
        self._markers: dict[int, int] = {}

    def record(self, stream: int) -> int:
        event = self._create_event()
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
        """Let go of a stream, without touching it."""
        if marker := self._markers.pop(stream, None):
            self.release(marker)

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
                self.release(marker)
        return passed

    def _raise_for_failed_work(self, stream: int) -> None:
        call = "aclrtSynchronizeStreamWithTimeout"
        if not self._context.acl.has(call):
            self._context.call("aclrtSynchronizeStream", stream)
            return
        status = self._context.status(call, stream, _OUTCOME_MILLISECONDS)
        if status == bindings.Status.RT_STREAM_SYNC_TIMEOUT:
            self._context.discard_message()
        elif status:
            raise self._context.error(call, status)

    def _create_event(self) -> int:
        if self._has_ex_events:
            try:
                # These hold one of the few hardware events only while they are pending.
                return self._context.create("aclrtCreateEventExWithFlag", bindings.EVENT_SYNC)
            except UnsupportedError:
                self._has_ex_events = False
        return self._context.create("aclrtCreateEvent")

    def _is_complete(self, event: int) -> bool:
        state = ctypes.c_int32()
        self._context.call("aclrtQueryEventStatus", event, state)
        return state.value == bindings.EVENT_RECORDED_STATUS_COMPLETE

    def _is_idle(self, stream: int) -> bool:
        state = ctypes.c_int32()
        self._context.call("aclrtStreamQuery", stream, state)
        return state.value == bindings.STREAM_STATUS_COMPLETE
