"""Keeping the commands on a reservation apart from the mapping and unmapping of its pages.

For each such command, Intel's driver walks the table of all the reservation's pages, without the lock under
which it changes that table.

- Any number of threads may append, or any number may change pages, but never both at once.
- Each side announces itself, looks for the other, and withdraws if it has to wait for long. Neither blocks
  while it is announced, so a finalizer may come here between any two lines.
- A thread does not count against itself, since it is in no native call while it runs this code.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from functools import partial
from threading import get_ident
from typing import TypeVar

from dnnl_mem.drivers.native import poll
from dnnl_mem.drivers.ranges import AddressRange, RangeTable

# A change holds new appends up for this long while it waits for the old ones, and then for twice as long.
_FIRST_TURN_SECONDS = 0.05
_PAUSE_SECONDS = 0.0001

_T = TypeVar("_T")


class Reservation(AddressRange):
    """Reserved addresses, and the threads that are using or changing their pages."""

    __slots__ = ("_appending", "_changing")

    def __init__(self, base: int, nbytes: int) -> None:
        super().__init__(base, nbytes)
        self._appending: list[int] = []
        self._changing: list[int] = []

    def try_to_append(self, append: Callable[[], list[_T]]) -> list[_T]:
        """Return `append()`, or after a pause an empty list, if another thread is changing the pages."""
        thread = get_ident()
        try:
            self._appending.append(thread)
            if _has_only(self._changing, thread):
                return append()
        finally:
            self._appending.remove(thread)
        time.sleep(_PAUSE_SECONDS)
        return []

    def change(self, change: Callable[[], object]) -> None:
        """Call `change` while no other thread appends."""
        thread, turn = get_ident(), _FIRST_TURN_SECONDS
        while True:
            try:
                self._changing.append(thread)
                if poll(partial(_has_only, self._appending, thread), turn):
                    change()
                    return
            finally:
                self._changing.remove(thread)
            time.sleep(10 * _PAUSE_SECONDS)
            turn *= 2


reservations: RangeTable[Reservation] = RangeTable()


def guarded(append: Callable[[], list[_T]], addresses: Iterable[int]) -> Callable[[], list[_T]]:
    """`append`, made through `try_to_append` of each reservation that holds one of the addresses."""
    for reservation in set(map(reservations.find, addresses)):
        if reservation is not None:
            append = partial(reservation.try_to_append, append)
    return append


def _has_only(threads: list[int], thread: int) -> bool:
    return set(threads.copy()) <= {thread}
