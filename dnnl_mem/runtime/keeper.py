"""Keeping the user's `owner` of a loan, even if the owner refers to that loan.

Invariants:

- Only the loan refers to its keeper. So a cycle through the owner is garbage.
- The keeper's finalizer hands the owner on, which keeps the collector from freeing it or anything in it.
- The collector still runs every finalizer in the cycle, and one of them may free the memory. So if the owner
  has any, the work on the memory is waited for before they run, or else the owner is kept from being garbage.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import NamedTuple, Protocol

from dnnl_mem._caller import finalizer
from dnnl_mem.runtime.context import Context, release

# An owner that holds more objects than this is taken to have a finalizer among them.
_OBJECTS_SEARCHED = 200
_PERMANENT = (type, ModuleType, FunctionType, BuiltinFunctionType)


class _Waitable(Protocol):
    def try_wait(self) -> object: ...


class _Root(NamedTuple):
    """What a keeper must find whole even when it is garbage."""

    context: Context
    end: Callable[[object], object]
    users: Callable[[], Iterable[_Waitable]]
    held: list[object]


_roots: dict[int, _Root] = {}


class Keeper:
    """Calls `end(owner)` when it dies. `users` gives the queues that may have work on the memory.

    Neither may refer to the loan.
    """

    __slots__ = ("__weakref__", "_owner")

    def __init__(
        self,
        context: Context,
        owner: object,
        end: Callable[[object], object],
        users: Callable[[], Iterable[_Waitable]],
    ) -> None:
        self._owner = owner
        _roots[id(self)] = root = _Root(context, end, users, [])
        if owner is not None and (finalized := _with_finalizers(owner)):
            # Callbacks run before any `__del__`, and of those on one object, the newest runs first.
            wait = partial(_wait_if_garbage, id(self))
            root.held.extend(weakref.ref(each, wait) for each in (self, *filter(_has_callbacks, finalized)))

    def forbid_waiting(self) -> None:
        """The memory has a user that no finalizer may wait for."""
        if (root := _roots.get(id(self))) is not None and root.held:
            root.held[:] = [self._owner]

    @finalizer
    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing() and (root := _roots.pop(id(self), None)) is not None and not root.context.forked:
            owner, self._owner = self._owner, None
            root.end(owner)


@finalizer
def _wait_if_garbage(key: int, _: object) -> None:
    if (root := _roots.get(key)) is not None and not root.context.forked:
        for queue in root.users():
            release(queue.try_wait)


def _with_finalizers(owner: object) -> list[object]:
    """Of the owner and the objects that it holds, those for which Python code runs when they are garbage."""
    found, seen = [owner], {id(owner)}
    for each in found:
        for held in islice(filter(gc.is_tracked, gc.get_referents(each)), _OBJECTS_SEARCHED):
            if len(found) < _OBJECTS_SEARCHED and id(held) not in seen and _may_be_garbage(held):
                seen.add(id(held))
                found.append(held)
    finalized = [each for each in found if hasattr(type(each), "__del__") or _has_callbacks(each)]
    return finalized if len(found) < _OBJECTS_SEARCHED else [owner, *finalized]


def _may_be_garbage(held: object) -> bool:
    """Our own objects do not count, since they look after themselves."""
    is_ours = str(type(held).__module__).startswith("dnnl_mem.")
    return not (is_ours or isinstance(held, _PERMANENT))


def _has_callbacks(target: object) -> bool:
    references = weakref.getweakrefs(target)
    return any(isinstance(each, weakref.ReferenceType) and each.__callback__ for each in references)
