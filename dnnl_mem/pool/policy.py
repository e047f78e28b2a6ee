"""How one kind of memory is pooled, and where it comes from."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import NoneType
from typing import NamedTuple

import attrs

from dnnl_mem.drivers.base import Kind
from dnnl_mem.pool.address_map import HeapRef
from dnnl_mem.pool.ledger import Ledger
from dnnl_mem.runtime.cleanup import Call
from dnnl_mem.runtime.context import Context

MIB = 1 << 20
TIGHT_LIMIT = 32 * MIB
"""Under a smaller limit than this, whole pages and slabs are too coarse."""
MIN_ALIGNMENT = 64
GRANULE = 256
"""Blocks are multiples of it, which gives CUDA libraries the alignment that `cudaMalloc` would."""


Defer = Callable[[Call, Iterable[Call], Iterable[Call]], object]
"""`cleanup.after` for the work on a heap's free memory. It takes `last`, `calls` and `take_over`."""
IsIdle = Callable[[float], bool]
"""Waits at most so many seconds for the work on a heap's free memory, and says whether it has ended."""


class Policy(NamedTuple):
    """The settings of `Pool` as they apply to one kind. `None` leaves the choice to us."""

    max_poolable: int | None = None
    min_slab: int | None = None
    capacity: int | None = None
    max_idle: int | None = None
    paged: bool = False

    @property
    def acts_on_free(self) -> bool:
        """Whether memory may have to go back to the driver as soon as a block is dropped."""
        return (self.max_poolable, self.capacity, self.max_idle) != (None, None, None)


UNPOOLED = Policy(max_poolable=0)


@attrs.define(eq=False)
class Provider:
    """The driver calls that a heap takes segments from, and the ledger that they are charged to."""

    context: Context
    kind: Kind
    ledger: Ledger
    allocate: Callable[[int], int]
    free: Callable[[int], object]
    alignment: int = MIN_ALIGNMENT
    granularity: int = 1
    heap: HeapRef = NoneType
    """The pool's heap that it serves, held weakly."""
