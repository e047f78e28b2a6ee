"""All the pools of one engine: allocating, reclaiming before giving up, and finding an address."""

from __future__ import annotations

import contextlib
import gc
import itertools
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from dnnl_mem._interrupts import WeakList
from dnnl_mem.drivers.base import Kind
from dnnl_mem.errors import DeviceLostError, OutOfMemoryError
from dnnl_mem.pool import address_map, report
from dnnl_mem.pool.environment import read_environment
from dnnl_mem.pool.heap import Heap
from dnnl_mem.pool.ledger import Ledger, LimitError, NeverFitsError, ReclaimingError, ReclaimLock
from dnnl_mem.pool.pool_heap import PoolHeap
from dnnl_mem.pool.state import PoolState, Settings
from dnnl_mem.pool.tracing import Tracer
from dnnl_mem.runtime import access, backlog, cleanup
from dnnl_mem.runtime.lease import Lease
from dnnl_mem.runtime.queue import Queue, Queues

T = TypeVar("T")


class Observer(Protocol):
    def allocated(self, lease: Lease, pool: str, offset: int = 0) -> None:
        """Called when a lease begins. With an `offset`, the lease has grown from that size."""


_engines: WeakList[Pools] = WeakList()


class Pools:
    """The pools of one engine, which give up their caches for each other."""

    def __init__(self, queues: Queues, core: object) -> None:
        self._core = weakref.ref(core)
        self.queues = queues
        self.context = queues.context
        self.environment = read_environment(self.context.driver.traits.variable_prefixes)
        self.total = Ledger(reclaim_lock=ReclaimLock.of_device(self.context.driver.traits.identity))
        self._tracer = Tracer(self.environment.trace) if self.environment.trace else None
        self.observers: list[Observer] = [self._tracer] if self._tracer and self.environment.trace > 1 else []
        self.staging_heaps: WeakList[Heap] = WeakList()
        self.states: WeakList[PoolState] = WeakList()
        self._numbers = itertools.count(1)
        _engines.add(self)

    def create(self, settings: Settings, name: str | None = None) -> PoolState:
        name = name or f"pool {next(self._numbers)}"
        pool = PoolState(self.context, name, settings, self.environment, self.total, self._core)
        self.states.add(pool)
        return pool

    def heaps(self) -> list[PoolHeap]:
        return [heap for pool in self.states for heap in pool.heaps]

    def allocate(
        self,
        pool: PoolState,
        kind: Kind,
        queue: Queue,
        nbytes: int,
        alignment: int,
        shareable: bool,
        tag: str | None,
        max_nbytes: int | None,
    ) -> Lease:
        attempt = partial(pool.allocate, kind, queue, nbytes, alignment, shareable, max_nbytes)
        lease = self.insist(pool, kind, nbytes, partial(access.allocating, pool.sleep, queue, attempt))
        lease.block.tag = tag
        for observer in self.observers:
            observer.allocated(lease, pool.name)
        return lease

    def insist(
        self, pool: PoolState, kind: Kind, nbytes: int, attempt: Callable[[], T], locked: bool = False
    ) -> T:
        """Return `attempt()`, which takes `nbytes`. If memory is short, reclaim some and try again.

        Only a thread that is `locked`, inside `ReclaimLock.run`, reclaims. It starts with another attempt.
        """
        rounds, gained = 0, True
        while True:
            try:
                self._refuse_the_impossible(pool, kind, nbytes)
                return attempt()
            except OutOfMemoryError as error:
                reason, own_limit = str(error), isinstance(error, LimitError)
                hopeless = isinstance(error, NeverFitsError)
                contended = error.lock if isinstance(error, ReclaimingError) else None
            if contended or not locked:
                lock = contended or (pool.ledger if own_limit else self.total).reclaim_lock
                return lock.run(partial(self.insist, pool, kind, nbytes, attempt, locked=True))
            # Other threads may go on dropping blocks, but cannot take more, so the gains come to an end.
            if hopeless or (rounds >= 2 and not gained):
                heaps = pool.heaps if own_limit or hopeless else self.heaps()
                raise report.out_of_memory(pool, heaps, kind, nbytes, reason)
            if rounds == 1:
                gc.collect()
            engines = [self] if own_limit else [self, *self._rivals(kind)]
            before = sum(engine.total.reserved.total() for engine in engines)
            self.trim(pool.heaps if own_limit else None)
            for engine in engines[1:]:
                engine.trim_quietly()
            rounds, gained = rounds + 1, sum(engine.total.reserved.total() for engine in engines) < before

    def wait_for_kept(self) -> None:
        """Wait for the queues that keep something for their work in flight, such as a block's last lease."""
        for queue in self.queues.live():
            if queue.backlog.kept:
                queue.try_wait()

    def trim(self, heaps: Iterable[Heap] | None = None) -> None:
        """Give the idle memory of `heaps`, or of all, back to the driver, waiting for the work on it."""
        self.wait_for_kept()
        cleanup.finish(self.context)
        for heap in [*self.heaps(), *self.staging_heaps] if heaps is None else heaps:
            heap.trim()
        cleanup.finish(self.context)

    def trim_quietly(self, heaps: Iterable[Heap] | None = None) -> None:
        """Like `trim`, but ignore a lost device, so that closing always succeeds."""
        with contextlib.suppress(DeviceLostError):
            self.trim(heaps)

    def introduce(self, observer: Observer) -> None:
        """Tell a new observer of the allocations that are already live."""
        for heap in self.heaps():
            for block, _ in heap.blocks():
                if (lease := block.watch()) is not None:
                    observer.allocated(lease, heap.pool.name)

    def shut_down(self) -> None:
        for queue in self.queues.live():
            queue.let_go_later()
        self.retire()
        backlog.reap()
        if self._tracer is not None:
            self._tracer.summarize(self.total)

    def retire(self, queue: Queue | None = None) -> None:
        for pool in self.states:
            pool.retire(queue)

    def contains(self, address: int) -> bool:
        """Whether the address lies in a pool's memory, leased or free."""
        heap = address_map.heap_at(address)
        return heap is not None and heap.context is self.context and heap.contains(address)

    def _refuse_the_impossible(self, pool: PoolState, kind: Kind, nbytes: int) -> None:
        limit, total = pool.settings.limit, self.context.driver.info.total_memory
        if limit is not None and nbytes > limit:
            raise NeverFitsError(f"the pool's limit is {limit} bytes")
        if kind is Kind.DEVICE and total and nbytes > total:
            raise NeverFitsError(f"the device has {total} bytes in all")

    def _rivals(self, kind: Kind) -> list[Pools]:
        """The pools of the other engines that draw on the same memory."""
        identity = self.context.driver.traits.identity
        others = [each for each in _engines if each is not self and not each.context.forked]
        return [
            each for each in others if kind is Kind.HOST or each.context.driver.traits.identity == identity
        ]


def new_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return reclaiming(partial(np.empty, shape, dtype))


def reclaiming(make: Callable[[], T]) -> T:
    """Return `make()`. If ordinary memory runs out, collect garbage, trim every engine and try again."""
    with contextlib.suppress(MemoryError):
        return make()
    gc.collect()
    for engine in _engines:
        if not engine.context.forked:
            engine.trim_quietly()
    try:
        return make()
    except MemoryError as error:
        reason = str(error)
    raise OutOfMemoryError(f"out of ordinary host memory, with all caches given up: {reason}")
