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
from functools import partial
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
            if not (finalized := _with_finalizers(owner)):
                pass
            elif users is None:
                root.append(owner)
            else:
                # Callbacks run before any `__del__`, and of those on one object, the newest runs first.
                wait = partial(_wait_if_garbage, id(self), users)
                root += [weakref.ref(each, wait) for each in (self, *filter(_has_callbacks, finalized))]

    def end_now(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing() and (root := _roots.pop(id(self), None)) is not None and not root[0].forked:
            owner, self.owner = self.owner, None
            root[1](owner)

    __del__ = end_now


def _wait_if_garbage(key: int, users: Callable[[], Iterable[_Waitable]], _: object) -> None:
    if (root := _roots.get(key)) is not None and not root[0].forked:
        for queue in users():
            release(queue.try_wait)


def _with_finalizers(owner: object) -> list[object]:
    """Of the owner and the objects that it holds, those for which Python code runs when they are garbage."""
    found, seen = [owner], {id(owner)}
    for each in found:
        for held in filter(_may_be_garbage, gc.get_referents(each)):
            if id(held) not in seen and len(found) < _OBJECTS_SEARCHED:
                seen.add(id(held))
                found.append(held)
    finalized = [each for each in found if hasattr(type(each), "__del__") or _has_callbacks(each)]
    return finalized if len(found) < _OBJECTS_SEARCHED else [owner, *finalized]


def _may_be_garbage(held: object) -> bool:
    """Our own objects do not count, since they look after themselves."""
    is_ours = str(type(held).__module__).startswith("dnnl_mem.")
    return gc.is_tracked(held) and not (is_ours or isinstance(held, _PERMANENT))


def _has_callbacks(target: object) -> bool:
    references = weakref.getweakrefs(target)
    return any(isinstance(each, weakref.ReferenceType) and each.__callback__ for each in references)
