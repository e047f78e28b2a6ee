"""The device's time between two complete events.

- The first chips report an event complete before the runtime has fetched its time. A native wait fetches it.
- Given events in the wrong order, the runtime answers with a negative time, with a refusal, or on the
  Ascend 950 with an unsigned difference. That chip also computes with a time that is missing.
"""

from __future__ import annotations

import ctypes

from dnnl_mem.drivers.ascend.bindings import Status
from dnnl_mem.drivers.ascend.runtime import AscendContext
from dnnl_mem.errors import InvalidArgumentError

# Thirty years. An unsigned difference is centuries, even with a tick of one nanosecond.
_IMPOSSIBLE_MILLISECONDS = 1e12
# An event that was never recorded gives INTERNAL_ERROR, and one shared between processes NOT_SUPPORT.
_NO_TIME = {Status.RT_EVENT_TIMESTAMP_INVALID, Status.RT_INTERNAL_ERROR, Status.RT_FEATURE_NOT_SUPPORT}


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
