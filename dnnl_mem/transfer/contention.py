"""Noticing that other Python threads keep the GIL, so that each return to Python can take milliseconds.

Asking for the GIL in order to time the answer would cost what it measures, so transfers only watch
themselves. Both signs are needed: a slow disk stalls them too, and a thread may be busy without the GIL.
"""

from __future__ import annotations

import contextlib
import threading
import time
from time import perf_counter

from dnnl_mem.transfer.workers import WORKER_NAME

# Several times what a chunk takes on any link.
_STALL_SECONDS = 0.0005
# A verdict in the middle of a transfer rests on this much stalling.
_EVIDENCE_SECONDS = 0.008
# Stalls as a share of the time. The second is lower because lanes leave the other threads less of it.
_ENTER_SHARE, _STAY_SHARE = 0.4, 0.3
# The other threads' processor time, likewise.
_BUSY_SHARE = 0.3

is_high = False
"""The last verdict. There is one GIL, so it holds for every engine."""
_blamed: set[int] = set()


class Watch:
    """Adds up one transfer's stalls, and what the other threads did meanwhile."""

    def __init__(self) -> None:
        self._last = self._since = perf_counter()
        self._stalled = 0.0
        # A transfer that never stalls need not look at the other threads.
        self._before = _processor_times() if is_high else None

    def step(self) -> None:
        """Note that the transfer has got on."""
        now = perf_counter()
        if now - self._last > _STALL_SECONDS:
            self._stalled += now - self._last
        self._last = now

    def finds_contention(self) -> bool:
        """Take a `step`, and say whether the transfer has stalled for long beside a busy thread."""
        self.step()
        if self._before is None:
            if self._stalled:
                self._begin_again(_processor_times())
            return False
        return self._stalled >= _EVIDENCE_SECONDS and self.judge()

    def judge(self) -> bool:
        """Give and remember a verdict on the time since the last one."""
        global is_high, _blamed
        before, after = self._before or {}, _processor_times()
        _blamed = threads = {thread for thread, used in before.items() if after.get(thread, 0) > used}
        busy = sum(after[thread] - before[thread] for thread in threads)
        share, elapsed = _STAY_SHARE if is_high else _ENTER_SHARE, self._last - self._since
        is_high = verdict = self._stalled > share * elapsed and busy > _BUSY_SHARE * elapsed
        self._begin_again(after)
        return verdict

    def _begin_again(self, times: dict[int, float]) -> None:
        self._before, self._since, self._stalled = times, self._last, 0.0


def expected() -> bool:
    """Whether a transfer that starts now should count on contention, which ends with its threads."""
    global is_high
    is_high = is_high and not _blamed.isdisjoint(_other_threads())
    return is_high


def _other_threads() -> list[int]:
    caller = threading.get_native_id()
    threads = (thread.native_id for thread in threading.enumerate() if thread.name != WORKER_NAME)
    return [thread for thread in threads if thread and thread != caller]


def _processor_times() -> dict[int, float]:
    times = {}
    for thread in _other_threads():
        with contextlib.suppress(OSError):
            # Linux's clock of a thread. `time.pthread_getcpuclockid` may crash on one that has ended.
            times[thread] = time.clock_gettime(~thread << 3 | 6)
    return times
