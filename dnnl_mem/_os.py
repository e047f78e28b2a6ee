"""The operating system's calls that Python does not offer, and what a forked child must put right."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Protocol

from dnnl_mem._interrupts import WeakList


class Inherited(Protocol):
    def _after_fork(self) -> None: ...


_locks: WeakList[Any] = WeakList()
_objects: WeakList[Inherited] = WeakList()
_handlers: list[Callable[[], object]] = []

watch_forks = _objects.add
"""Have a forked child call the object's `_after_fork`, for as long as the object lives."""
after_fork = _handlers.append
"""Have a forked child call a function."""


def new_lock() -> threading.RLock:
    """A re-entrant lock that a forked child finds free, unless the thread that forked holds it."""
    _locks.add(lock := threading.RLock())
    return lock


def _in_child() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()
    for handler in _handlers:
        handler()
    for each in _objects:
        each._after_fork()


os.register_at_fork(after_in_child=_in_child)
