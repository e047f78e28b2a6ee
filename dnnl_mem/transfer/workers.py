"""The threads that large transfers share.

They are daemon threads, their tasks never wait for a caller, and they hold nothing between tasks. So
transfers may nest and overlap.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Generator
from queue import SimpleQueue

from dnnl_mem import _os

WORKER_NAME = "dnnl_mem-pipeline"

Task = Callable[[], object]
Sender = Callable[[Task], object]
"""Has one worker run a task, after those that it was sent before."""


class Workers:
    """Threads that start on first need and end with this object. With an inbox each, they wake together."""

    def __init__(self) -> None:
        self._threads: list[tuple[int, SimpleQueue[Task | None]]] = []
        self._cpus: set[int] = set()
        weakref.finalize(self, _stop, self._threads).atexit = False
        _os.watch_forks(self)

    def senders(self) -> Generator[Sender, None, None]:
        """One worker after another, for as long as there are any to be had."""
        # At exit the workers no longer run, and one that runs a finalizer cannot also serve it.
        if sys.is_finalizing() or threading.current_thread().name == WORKER_NAME:
            return
        if (cpus := os.sched_getaffinity(0)) != self._cpus:
            self._cpus = cpus
            for thread_id, _ in self._threads:
                os.sched_setaffinity(thread_id, cpus)
        index = 0
        while index < len(self._threads) or self._start_one():
            yield self._threads[index][1].put
            index += 1

    def _start_one(self) -> bool:
        inbox: SimpleQueue[Task | None] = SimpleQueue()
        thread = threading.Thread(target=_work, args=(inbox,), name=WORKER_NAME, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            return False
        except BaseException:
            inbox.put(None)
            raise
        self._threads.append((thread.native_id or 0, inbox))
        return True

    def _after_fork(self) -> None:
        self._threads.clear()


def _stop(threads: list[tuple[int, SimpleQueue[Task | None]]]) -> None:
    for _, inbox in threads:
        inbox.put(None)


def _work(inbox: SimpleQueue[Task | None]) -> None:
    while (task := inbox.get()) is not None:
        task()
        del task
