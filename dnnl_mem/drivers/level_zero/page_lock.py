"""Keeping appends apart from the mapping and unmapping of pages.

For each command on a reservation, Intel's driver walks the table of all its pages, without the lock under
which it changes that table.

- Any number of threads may append, or any number may change pages, but never both at once.
- Each side announces itself, looks for the other, and withdraws if it has to wait for long. Neither blocks
  while it is announced, so a finalizer may come here between any two lines.
- A thread does not count against itself, since it is in no native call while it runs this code.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import TypeVar

from dnnl_mem.drivers.native import poll

# How long a change holds up new appends while it waits for old ones, and then how long it lets them pass.
_TURN_SECONDS = 0.001
_PAUSE_SECONDS = 0.00005

_T = TypeVar("_T")

_appending: list[int] = []
_changing: list[int] = []


def try_to_append(append: Callable[[], list[_T]]) -> list[_T]:
    """Return `append()`, or after a pause an empty list, if another thread is changing pages."""
    thread = get_ident()
    try:
        _appending.append(thread)
        if not _changing or _has_only(_changing, thread):
            return append()
    finally:
        _appending.remove(thread)
    time.sleep(_PAUSE_SECONDS)
    return []


def change_pages(change: Callable[..., object], *args: object) -> None:
    """Call `change(*args)` while no other thread appends."""
    thread = get_ident()
    while True:
        try:
            _changing.append(thread)
            if poll(partial(_has_only, _appending, thread), _TURN_SECONDS):
                change(*args)
                return
        finally:
            _changing.remove(thread)
        time.sleep(_TURN_SECONDS)


def _has_only(threads: list[int], thread: int) -> bool:
    return set(threads.copy()) <= {thread}
