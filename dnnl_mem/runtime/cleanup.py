"""Giving things back once the work on them has ended, in a way that Ctrl-C and refusals only delay.

Invariants:

- A cleanup is in `_pending` from the moment that it takes its resources over until it has finished. What it
  refers to stays alive that long, so a refused wait or release never lets memory go early.
- A driver call is made until it succeeds, and never again: it leaves the list before it is made, and goes
  back only if the driver refuses it.
- The last step is Python's, and is repeated if it was interrupted, so it must bear that.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from dnnl_mem._interrupts import all_at_once, if_free, results_of
from dnnl_mem.drivers.base import CapturedError
from dnnl_mem.errors import DeviceLostError, Error
from dnnl_mem.runtime import backlog
from dnnl_mem.runtime.backlog import Job
from dnnl_mem.runtime.context import Context, release

Call = Callable[[], object]

# How long `finish` waits for a cleanup that another thread is running, which may itself be waiting for us.
_LOCK_SECONDS = 1.0

_pending: dict[_Cleanup, None] = {}


class Waitable(Protocol):
    """A queue, which is then not destroyed meanwhile; or the backlog of one that is to be destroyed."""

    def wait(self) -> None: ...

    def notify(self, job: Job) -> None: ...


class _Cleanup:
    """Driver calls and a last step, which are due when the `queues` have passed and `subject` is dead."""

    __slots__ = ("calls", "context", "last", "lock", "queues", "running", "subject")

    def __init__(
        self, context: Context, queues: Iterable[Waitable], calls: Iterable[Call], last: Call
    ) -> None:
        self.context = context
        self.queues = list(dict.fromkeys(queues))
        self.calls = deque(calls)
        self.last = last
        self.subject: Call = _nothing
        self.lock = threading.RLock()
        self.running = False

    def try_to_run(self) -> None:
        if_free(self.lock, self.run)

    def wait_and_run(self) -> None:
        for queue in self.queues:
            try:
                with contextlib.suppress(DeviceLostError):
                    queue.wait()
            except CapturedError:
                return
        self.run()

    def run(self) -> None:
        if self.running or self not in _pending:
            return
        try:
            self.running, self.queues = True, []
            while self.calls:
                if not release(self._call_next):
                    return
            if release(self.last):
                self.last = _nothing
                del _pending[self]
        finally:
            self.running = False

    def _call_next(self) -> None:
        for call in results_of(self.calls.popleft):
            try:
                call()
            except DeviceLostError:
                # Now that the driver knows, it gives things back quietly.
                release(call)
            except Error:
                self.calls.appendleft(call)
                raise
            return


def after(
    context: Context,
    queues: Iterable[Waitable],
    last: Call,
    calls: Iterable[Call] = (),
    take_over: Iterable[Call] = (),
) -> None:
    """Make the driver `calls`, then call `last`, once the work so far on `queues` has ended.

    That is now if it has, else in a later call. `take_over` are built-in calls that strike the resources from
    the caller's tables; Ctrl-C cannot land between them and the cleanup's being pending.
    """
    cleanup = _Cleanup(context, queues, calls, last)
    waited, job = cleanup.queues, Job(cleanup.try_to_run, len(cleanup.queues) + 1)
    steps: list[Call] = [*take_over, partial(_pending.__setitem__, cleanup, None)]
    # Once it is pending, another thread's `finish` could run it, and destroy a queue that we have yet to ask.
    with cleanup.lock:
        all_at_once(steps)
        for each in waited:
            each.notify(job)
    job.passed()


def when_dead(context: Context, subject: object, last: Call) -> None:
    """Call `last` when `subject` dies. It must not refer to `subject`."""
    cleanup = _Cleanup(context, (), (), last)
    cleanup.subject = weakref.ref(subject)
    _pending[cleanup] = None
    context.finalize(subject, cleanup.try_to_run)


def retry_later(context: Context, call: Call) -> None:
    """Leave a call for the next `finish`."""
    _pending[_Cleanup(context, (), [call], _nothing)] = None


def finish(context: Context) -> None:
    """Wait for the context's cleanups and run them; and any of a closed engine that need no wait."""
    backlog.drain(context)
    for cleanup in _pending.copy():
        orphaned = cleanup.context.engine_closed and not (cleanup.queues or cleanup.context.forked)
        if (cleanup.context is context or orphaned) and cleanup.subject() is None:
            if_free(cleanup.lock, cleanup.wait_and_run, _LOCK_SECONDS)
    backlog.drain(context)


def _nothing() -> None:
    pass
