"""Saves that go on after their calls have returned.

Invariants:

- Each has a thread, which waits for the saves that were pending at its start. So they run one at a time.
- The threads are not daemons, so the interpreter waits for them before it exits.
- A save's snapshot is dropped before its future is done, however it ends.
- Nothing here takes a lock, so a signal handler or a future's callback may start a save too.
"""

from __future__ import annotations

import concurrent.futures
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeAlias

from dnnl_mem import _os
from dnnl_mem._caller import warning_from_here

_THREAD_NAME = "dnnl_mem-save"
_MOST_PENDING = 4
# Room for two of the largest, or for a model's weights, its optimizer's state and a few small things.
_MOST_BYTES_OVER_LARGEST = 2.5
# A signal that comes just as a wait begins does not end it.
_WAIT_SECONDS = 0.05

_Report: TypeAlias = "weakref.finalize[[str], _Save]"

_pending: dict[Any, int] = {}
_os.after_fork(_pending.clear)


class _Save(Future[None]):
    """A future that warns of its error when it is dropped, or at exit, unless someone has asked for that."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path, self._warn = path, warning_from_here()
        self._report: _Report | None = None
        self.set_running_or_notify_cancel()

    def fail(self, error: BaseException) -> _Report:
        cause = f"{type(error).__name__}: {error}"
        self._report = weakref.finalize(
            self, self._warn, f"the background save to {self._path!r} failed: {cause}"
        )
        self.set_exception(error)
        return self._report

    def result(self, timeout: float | None = None) -> None:
        try:
            self.exception(timeout)
            super().result()
        finally:
            # The error's traceback keeps this frame, and we keep the error.
            del self

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if self._report is not None:
            self._report.detach()
        return error


def make_room(nbytes: int) -> None:
    """Block until a snapshot of this size may join the pending ones."""
    # A save's `progress` would wait for that very save.
    while threading.current_thread().name != _THREAD_NAME:
        pending = {save: size for save, size in _pending.copy().items() if not save.done()}
        sizes = [*pending.values(), nbytes]
        if len(sizes) <= _MOST_PENDING and sum(sizes) <= _MOST_BYTES_OVER_LARGEST * max(sizes):
            return
        concurrent.futures.wait([next(iter(pending))], _WAIT_SECONDS)


def start(work: list[Callable[[], object]], nbytes: int, path: str) -> Future[None]:
    """Take the function out of `work`, which alone refers to the snapshot, and call it after the others."""
    save = _Save(path)
    # The thread empties both lists, so that it keeps no future from being dropped.
    saves = [*_pending.copy(), save]
    thread = threading.Thread(target=_run_and_report, args=(work, saves), name=_THREAD_NAME, daemon=False)
    # Once the main thread has ended, as in an exit handler, nothing may be left to wait for a new thread.
    if not (threading.main_thread().is_alive() and _starts(thread)):
        _run(work, saves)
    _pending[save] = nbytes
    save.add_done_callback(lambda done: _pending.pop(done, None))
    return save


def _starts(thread: threading.Thread) -> bool:
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


def _run_and_report(work: list[Callable[[], object]], saves: list[_Save]) -> None:
    """A worker of `multiprocessing` runs no exit handlers, so the thread stays to report an error itself."""
    if (report := _run(work, saves)) is not None:
        while report.alive and threading.main_thread().is_alive():
            time.sleep(_WAIT_SECONDS)
        report()


def _run(work: list[Callable[[], object]], saves: list[_Save]) -> _Report | None:
    while len(saves) > 1:
        concurrent.futures.wait([saves.pop(0)])
    try:
        work.pop()()
    except BaseException as error:
        _clear_frames(error)
        return saves.pop().fail(error)
    saves.pop().set_result(None)
    return None


def _clear_frames(error: BaseException | None) -> None:
    """The future keeps the error, whose frames would keep the snapshot."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
