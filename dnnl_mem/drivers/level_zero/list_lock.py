"""The lock of a command list, which two threads must never use at once.

Invariants:

- A thread holds the lock either for native calls, or for an *exclusive section*, in which the user appends
  to the list and may call us.
- No Python code runs while it is held for native calls. A finalizer could start there and want another
  list's lock, and two threads doing that would deadlock.
- A finalizer never waits for another thread's exclusive section, which may be waiting for the finalizer. All
  that finalizers append is an event's signal, so that is *postponed*, and follows more work than it had to.
- A postponed call is made once, by the first thread to get the lock, at the latest as the section ends. A
  thread that waits for a lock makes those that it can, so two sections may wait for each other's lists.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from dnnl_mem._interrupts import acquiring, calls_under
from dnnl_mem.drivers.level_zero import page_lock

# How often a thread that waits for the lock looks for an exclusive section, and for postponed calls.
_SLICE_SECONDS = 0.001

_T = TypeVar("_T")

_due: dict[Postponed, None] = {}


class ListLock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._sections = 0

    def call(self, function: Callable[[], _T], addresses: Iterable[int] = ()) -> _T:
        """Call a native or built-in function on this memory, after another thread's exclusive section."""
        attempt = page_lock.guarded(
            lambda: [*calls_under(self._lock, (function,), _SLICE_SECONDS)], addresses
        )
        while not (results := attempt()):
            _make_postponed_calls()
        return results[0]

    def call_unless_held(self, function: Callable[[], int]) -> int | None:
        """Make a native call, or return `None` if another thread is in an exclusive section."""
        results: deque[int] = deque()
        self.run_unless_held((function,), results)
        return results[0] if results else None

    def run_unless_held(self, calls: Iterable[Callable[[], int]], results: deque[int]) -> None:
        """Add the calls' results to `results`, unless it has some or another thread is in a section."""
        held = False
        while not (results or held):
            held = self._sections > 0
            results.extend(calls_under(self._lock, calls, 0 if held else _SLICE_SECONDS))

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        while True:
            for _ in acquiring(self._lock, _SLICE_SECONDS):
                self._sections += 1
                try:
                    yield
                    return
                finally:
                    self._sections -= 1
                    self._lock.release()
                    _make_postponed_calls()
            _make_postponed_calls()


class Postponed:
    """A native call that waits for an exclusive section to end, and for any `earlier` one to succeed."""

    def __init__(self, lock: ListLock, function: Callable[[], int], earlier: Postponed | None = None) -> None:
        self._lock = lock
        self._once = iter((function,))
        self._earlier = earlier
        self._results: deque[int] = deque()

    @property
    def status(self) -> int | None:
        """What the call returned, or `None` until it has been made."""
        return self._results[0] if self._results else (self._earlier and self._earlier.status) or None

    def schedule(self) -> None:
        _due[self] = None
        # The section may have ended meanwhile.
        self.attempt()

    def is_made(self) -> bool:
        """Make the postponed calls that can be made, and return whether this one has been."""
        _make_postponed_calls()
        return self.status is not None

    def attempt(self) -> None:
        if self._earlier is not None:
            self._earlier.attempt()
        if self._earlier is None or self._earlier.status == 0:
            self._lock.run_unless_held(self._once, self._results)
        if self.status is not None:
            _due.pop(self, None)


def _make_postponed_calls() -> None:
    for postponed in _due.copy():
        postponed.attempt()
