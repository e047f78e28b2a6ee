"""The calls that are at work on memory right now, so that none has it taken away by another thread.

Invariants:

- A call is in `under_way` before it looks at its memory's doors, and until it has queued its work or finished
  it. A door is shut before `wait_for` looks there. So either the call is refused, or it is waited for.
- `append` is the first line of a `try`, and `remove` the first of its `finally`, so Ctrl-C cannot part them.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from dnnl_mem import _os
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.runtime.lease import Door, Lease, check_awake

_POLL_SECONDS = 0.001

Brief = tuple[int, Sequence[Lease]]
"""The thread and the leases of a call that only queues work or copies, and runs no callback."""

under_way: list[Visit | Brief] = []


class Visit:
    """A call that may last, and run the user's callbacks, and take more leases as it goes."""

    __slots__ = ("_leases", "door", "thread")

    def __init__(self, leases: Callable[[], Iterable[Lease]] = tuple, door: Door | None = None) -> None:
        self._leases = leases
        # That of the pool which it allocates from.
        self.door = door
        self.thread = threading.get_ident()

    def __iter__(self) -> Iterator[Lease]:
        return iter(self._leases())

    def check(self) -> None:
        for lease in self:
            check_awake(lease)


def let_finish(door: Door) -> None:
    """Block until the lasting calls that have begun have ended. A shut door would refuse their next step."""
    begun = [call for call in under_way.copy() if isinstance(call, Visit)]
    _wait(door, lambda: [call for call in begun if call in under_way])


def wait_for(door: Door) -> None:
    """Block until the calls that came in before the door was shut have ended."""
    _wait(door, under_way.copy)


def _wait(door: Door, calls: Callable[[], Iterable[Visit | Brief]]) -> None:
    while inside := [call for call in calls() if _is_behind(call, door)]:
        if any(map(_is_this_threads, inside)):
            raise InvalidArgumentError(
                f"{door.name} cannot sleep in the middle of a call that uses it; sleep once that has returned"
            )
        inside.clear()
        time.sleep(_POLL_SECONDS)


def _is_behind(call: Visit | Brief, door: Door) -> bool:
    if isinstance(call, Visit) and call.door is door:
        return True
    return any(lease.origin.door is door for lease in (call if isinstance(call, Visit) else call[1]))


def _is_this_threads(call: Visit | Brief) -> bool:
    return (call.thread if isinstance(call, Visit) else call[0]) == threading.get_ident()


def _forget_other_threads() -> None:
    under_way[:] = filter(_is_this_threads, under_way)


_os.after_fork(_forget_other_threads)
