"""Keeping the user's `owner` of something borrowed, even if the owner refers to what was borrowed from it.

Invariants:

- Only the object that needs the owner refers to its keeper. So a cycle through the owner is garbage.
- The keeper's finalizer hands the owner on, which keeps the collector from freeing it or anything in it.
- The collector still runs every finalizer in the cycle, in no order, and one of them may destroy what was
  borrowed. So an owner that has any is either waited for before they run, or is kept from being garbage.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Protocol

from dnnl_mem.runtime.context import Context, release

# An owner that holds more objects than this is taken to have a finalizer among them.
_OBJECTS_SEARCHED = 200
_PERMANENT = (type, ModuleType, FunctionType, BuiltinFunctionType)

# By the id of each keeper, what it must find whole even when it is garbage: its context, `end`, and any
# owner that must not be garbage.
_roots: dict[int, list[Any]] = {}


class _Waitable(Protocol):
    def try_wait(self) -> object: ...


class Keeper:
    """Calls `end(owner)` once: when it dies, or in `end_now`. `end` must not refer to what holds the keeper.

    `users` gives the queues whose work is all that can still need the owner once the keeper is garbage.
    """

    __slots__ = ("__weakref__", "owner")

    def __init__(
        self,
        context: Context,
        owner: object,
        end: Callable[[object], object],
        users: Callable[[], Iterable[_Waitable]] | None = None,
    ) -> None:
        self.owner: object = None
        _roots[id(self)] = [context, end]
        self.keep(owner, users)

    def keep(self, owner: object, users: Callable[[], Iterable[_Waitable]] | None = None) -> None:
        """Take the owner, if it was not known at the start."""
        if (root := _roots.get(id(self))) is not None and owner is not None:
            self.owner = owner
            if not _has_finalizer(owner):
                pass
            elif users is None:
                root.append(owner)
            else:
                # The collector calls this before any finalizer of the cycle.
                root[0].finalize(self, _wait_if_garbage, id(self), users)

    def end_now(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing() and (root := _roots.pop(id(self), None)) is not None and not root[0].forked:
            owner, self.owner = self.owner, None
            root[1](owner)

    __del__ = end_now


def _wait_if_garbage(key: int, users: Callable[[], Iterable[_Waitable]]) -> None:
    if key in _roots:
        for queue in users():
            release(queue.try_wait)


def _has_finalizer(owner: object) -> bool:
    """Whether Python code runs when the owner, or an object that it holds, becomes garbage."""
    found, seen = [owner], {id(owner)}
    for each in found:
        if isinstance(each, _PERMANENT) or type(each).__module__.startswith("dnnl_mem."):
            continue
        if len(found) > _OBJECTS_SEARCHED or hasattr(type(each), "__del__"):
            return True
        if any(getattr(reference, "__callback__", None) for reference in weakref.getweakrefs(each)):
            return True
        for held in filter(gc.is_tracked, gc.get_referents(each)):
            if id(held) not in seen:
                seen.add(id(held))
                found.append(held)
    return False
