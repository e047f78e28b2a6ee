"""A weak collection that needs no lock."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_is_alive: Any = partial(operator.is_not, None)


class Roster(Generic[T]):
    """Live objects in the order they were added.

    Unlike `WeakSet`, it may be iterated while other threads add to it, and forgetting a member runs no
    Python code, so it cannot swallow a Ctrl-C.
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
