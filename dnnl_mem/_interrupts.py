"""The ways in which we keep Ctrl-C from parting two steps that belong together.

CPython runs a signal handler, and so raises `KeyboardInterrupt`, at three kinds of place: as a Python
function starts, after a call returns, and at the end of a pass through a loop. It runs none inside a call
into C, and none between a `for` taking an item and the first call of its body. These idioms follow, and the
package uses no others:

1. Statements with no call among them all happen, or none does.
2. A step that is the first line of a `try` is undone by the first line of its `finally`. A `with` block
   whose manager is written in Python gives no such promise, so the helpers here take functions.
3. `for item in results_of(take)` gives the item a name before Ctrl-C can lose it. `acquiring` does the
   same for a lock.
4. `all_at_once`, `pipe` and `calls_under` make several calls into C as one, with no Python code among them.
5. A weak reference's callback that is written in C cannot be interrupted, and cannot swallow a Ctrl-C.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, compress
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_is_alive: Any = partial(operator.is_not, None)


def results_of(take: Callable[[], T]) -> Iterator[T]:
    """What a function written in C returns, call after call, until it raises."""
    return iter(take, None)


def all_at_once(calls: Iterable[Callable[[], object]]) -> None:
    """Make calls that are written in C, with no signal handler between them."""
    list(map(operator.call, calls))


def pipe(value: object, first: Callable[[Any], T], second: Callable[[T], object]) -> None:
    """Call `second(first(value))`, both written in C, with no signal handler between them."""
    next(map(second, map(first, (value,))))


def acquiring(lock: threading.RLock, timeout: float) -> Iterator[bool]:
    """Takes the lock and gives one item; gives none if another thread holds it for `timeout` seconds."""
    return filter(None, map(lock.acquire, (True,), (timeout,)))


def calls_under(lock: threading.RLock, calls: Iterable[Callable[[], T]], timeout: float = -1) -> Iterator[T]:
    """The results of calls into C that do not raise, and then `None`; or nothing, as from `acquiring`.

    Consume it in one call into C, such as `extend`, which then both takes the lock and releases it.
    """
    steps: Iterator[Any] = chain(calls, (lock.release,))
    return map(operator.call, chain.from_iterable(compress((steps,), acquiring(lock, timeout))))


def if_free(lock: threading.RLock, action: Callable[[], T], timeout: float = 0) -> T | None:
    """Run `action` under the lock, or return `None` if another thread holds it for `timeout` seconds."""
    for _ in acquiring(lock, timeout):
        try:
            return action()
        finally:
            lock.release()
    return None


def to_the_end(step: Callable[[], object]) -> None:
    """Start a short step again until it has run whole, and only then raise the interrupt."""
    try:
        step()
    except BaseException:
        to_the_end(step)
        raise


class WeakList(Generic[T]):
    """Live objects in the order in which they were added.

    Unlike `WeakSet`, it may be iterated while other threads add to it, and it forgets a member in C.
    """

    __slots__ = ("_members",)

    def __init__(self) -> None:
        self._members: dict[weakref.ref[T], None] = {}

    def add(self, member: T) -> None:
        self._members[weakref.ref(member, self._members.pop)] = None

    def __iter__(self) -> Iterator[T]:
        return filter(_is_alive, map(operator.call, self._members.copy()))

    def __len__(self) -> int:
        return len(self._members)
