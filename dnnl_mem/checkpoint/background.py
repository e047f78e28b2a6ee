"""Saves that go on after their calls have returned.

Invariants:

- Each has a thread, which waits for the saves that were pending at its start. So they run one at a time.
- The threads are not daemons, so the interpreter waits for them before it exits.
- A save's snapshot is dropped before its future is done, however it ends.
- Nobody here waits on a future, whose lock Ctrl-C or a signal handler could find held. So a handler, or a
  future's callback, may start a save and wait for it.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future

from dnnl_mem import _os
from dnnl_mem._caller import warning_from_here

_THREAD_NAME = "dnnl_mem-save"
_MOST_PENDING = 4
# Room for two of the largest, or for a model's weights, its optimizer's state and a few small things.
_MOST_BYTES_OVER_LARGEST = 2.5
_SMALL_BYTES = 1 << 20
_POLL_SECONDS = 0.005


class _Job:
    """A save as the others see it. It refers to no future, so that dropping one reports its error at once."""

    def __init__(self, path: str, nbytes: int) -> None:
        self.nbytes = nbytes
        self.finished = False
        self.unreported: str | None = "was still pending when the program ended"
        self._path, self._warn, self._process = path, warning_from_here(), os.getpid()

    def report(self) -> None:
        news, self.unreported = self.unreported, None
        if news is not None and os.getpid() == self._process:
            self._warn(f"the background save to {self._path!r} {news}")


class _Save(Future[None]):
    """A future that warns of its error when it is dropped, or at exit, unless someone has asked for that."""

    def __init__(self, job: _Job) -> None:
        super().__init__()
        self._job = job
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        try:
            self.exception(timeout)
            super().result()
        finally:
            # The error's traceback keeps this frame, and we keep the error.
            del self

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._job.unreported = None
        return error


_jobs: list[_Job] = []
_os.after_fork(_jobs.clear)


def make_room(nbytes: int) -> None:
    """Block until a snapshot of this size may join the pending ones."""
    # A save's `progress` would wait for that very save.
    while threading.current_thread().name != _THREAD_NAME:
        sizes = [*(job.nbytes for job in _pending()), nbytes]
        if len(sizes) <= _MOST_PENDING and sum(sizes) <= _MOST_BYTES_OVER_LARGEST * max(*sizes, _SMALL_BYTES):
            return
        time.sleep(_POLL_SECONDS)


def start(work: list[Callable[[], object]], nbytes: int, path: str) -> Future[None]:
    """Take the function out of `work`, which alone refers to the snapshot, and call it after the others."""
    save = _Save(job := _Job(path, nbytes))
    # The thread empties both lists, so that it keeps neither the snapshot nor the future.
    arguments = job, _pending(), work, [save]
    thread = threading.Thread(target=_run_and_report, args=arguments, name=_THREAD_NAME, daemon=False)
    if _is_exiting() or not _starts(thread):
        _run(*arguments, Exception)
    _jobs.append(job)
    weakref.finalize(save, job.report)
    return save


def _pending() -> list[_Job]:
    for job in _jobs.copy():
        if job.finished:
            with contextlib.suppress(ValueError):
                _jobs.remove(job)
    return _jobs.copy()


def _is_exiting() -> bool:
    """From then on, nothing may wait for a new thread. Ctrl-C would corrupt the main thread's `is_alive`."""
    return bool(vars(threading).get("_SHUTTING_DOWN"))


def _starts(thread: threading.Thread) -> bool:
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


def _run_and_report(
    job: _Job, earlier: list[_Job], work: list[Callable[[], object]], saves: list[_Save]
) -> None:
    _run(job, earlier, work, saves, BaseException)
    # A worker of multiprocessing runs no exit handlers, so there the thread stays to report an error itself.
    if "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process() is not None:
        while job.unreported is not None and not _is_exiting():
            time.sleep(10 * _POLL_SECONDS)
        job.report()


def _run(
    job: _Job,
    earlier: list[_Job],
    work: list[Callable[[], object]],
    saves: list[_Save],
    caught: type[BaseException],
) -> None:
    while not all(each.finished for each in earlier):
        time.sleep(_POLL_SECONDS)
    try:
        work.pop()()
    except caught as error:
        _clear_frames(error)
        job.unreported, job.finished = f"failed: {type(error).__name__}: {error}", True
        saves.pop().set_exception(error)
    else:
        job.unreported, job.finished = None, True
        saves.pop().set_result(None)


def _clear_frames(error: BaseException | None) -> None:
    """The future keeps the error, whose frames would keep the snapshot."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
