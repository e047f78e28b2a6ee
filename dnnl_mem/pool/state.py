"""One pool: its settings, a heap for each kind, and an origin in each heap for each queue."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from dnnl_mem import _os
from dnnl_mem._interrupts import WeakList
from dnnl_mem.drivers.base import Kind
from dnnl_mem.errors import InvalidArgumentError, UnsupportedError
from dnnl_mem.pool.environment import Environment
from dnnl_mem.pool.growth import GrowingHeap, Reservations
from dnnl_mem.pool.ledger import Ledger
from dnnl_mem.pool.origin import PoolOrigin, open_origin
from dnnl_mem.pool.policy import TIGHT_LIMIT, UNPOOLED, Policy, Provider
from dnnl_mem.pool.pool_heap import PoolHeap
from dnnl_mem.runtime import access
from dnnl_mem.runtime.context import Context
from dnnl_mem.runtime.lease import Lease, Origin, SleepState
from dnnl_mem.runtime.queue import Queue

T = TypeVar("T")

_SHAREABLE_ALIGNMENT = 64 << 10

_log = logging.getLogger("dnnl_mem.pool")


class Settings(NamedTuple):
    """The arguments of `Pool`, checked. `options` are as the driver parsed them."""

    max_poolable: int | None = None
    min_slab: int | None = None
    capacity: int | None = None
    max_idle: int | None = None
    limit: int | None = None
    zero_init: bool = False
    device_read_only: bool = False
    virtual_memory: bool | None = None
    options: object = None


_Use = tuple[Kind, bool, bool]
"""What a heap is for: a kind, and whether its blocks are shareable, and whether they grow."""


def pool_of(origin: Origin) -> PoolState | None:
    heap = origin.heap if isinstance(origin, PoolOrigin) else None
    return heap.pool if isinstance(heap, PoolHeap) else None


class PoolState:
    """What lies behind a `Pool`: it derives policies from settings, and finds a request's origin."""

    def __init__(
        self,
        context: Context,
        name: str,
        settings: Settings,
        defaults: Environment,
        total: Ledger,
        core: Callable[[], object],
    ) -> None:
        self.context = context
        self.name = name
        self.settings = settings
        self.ledger = Ledger(settings.limit, total)
        self.closed = False
        # The kind that sleeps and grows: what a request for device memory gives.
        self.device_kind = context.driver.resolve_kind(Kind.DEVICE, settings.options)
        self.sleep = SleepState(name)
        # The `keep` of the sleep that has given up the pool's memory; `None` while it has that memory.
        self.kept: bool | None = None
        self.heaps: WeakList[PoolHeap] = WeakList()
        # The user's `Pool`, while there is one.
        self.handle: Callable[[], object] = lambda: None
        self._defaults = defaults
        self._core = core
        # These heaps refer back to the pool, and `retire` breaks that cycle.
        self._active: dict[_Use, PoolHeap] = {}
        # For each queue, its origins by use. `name_origin` also files them under the name of a kind.
        self.origins: dict[Queue, dict[_Use | str, PoolOrigin]] = {}
        self._lock = _os.new_lock()
        self._changing = False
        _os.watch_forks(self)

    def resolve(self, kind: Kind, shareable: bool = False) -> Kind:
        """The kind of memory that such a request gets. Raise if the device cannot give it."""
        driver = self.context.driver
        kind = driver.resolve_kind(Kind.DEVICE if kind is Kind.UNKNOWN else kind, self.settings.options)
        if kind not in driver.info.kinds:
            raise UnsupportedError(
                f"{driver.info.name} has no {kind} memory; use {' or '.join(driver.info.kinds)}"
            )
        if shareable and (driver.ipc is None or kind not in driver.ipc.kinds):
            others = f"; use {' or '.join(driver.ipc.kinds)} memory" if driver.ipc else ""
            raise UnsupportedError(f"{driver.info.name} cannot share {kind} memory between processes{others}")
        if shareable and self.settings.options is not None:
            raise InvalidArgumentError("shareable memory takes no driver options; use a pool that has none")
        return kind

    def resolve_for_stats(self, kind: Kind) -> Kind:
        """Like `resolve`, but a kind that the device lacks simply has no memory."""
        try:
            return self.resolve(kind)
        except UnsupportedError:
            return kind

    def device_heaps(self) -> list[PoolHeap]:
        return [heap for heap in self.heaps if heap.kind is self.device_kind]

    def check_can_sleep(self) -> None:
        if not (self.context.driver.demand_paging or self._policy(self.device_kind).paged):
            raise self._no_pages("sleep")

    def check_can_grow(self, kind: Kind, shareable: bool) -> None:
        driver, settings = self.context.driver, self.settings
        if shareable or kind is not self.device_kind:
            raise UnsupportedError(
                f"{'shareable' if shareable else kind} memory cannot grow; leave out max_nbytes, or ask for "
                "device memory that is not shareable"
            )
        wanted = _first_given(settings.virtual_memory, driver.traits.prefers_virtual_memory)
        if not (driver.demand_paging or (wanted and driver.virtual_memory and settings.options is None)):
            raise self._no_pages("give memory that grows")

    def exclusively(self, action: Callable[[], T]) -> T:
        """Return `action()`, which sleeps, wakes or grows, while no other thread does any of those."""
        with self._lock:
            if self._changing:
                raise InvalidArgumentError(
                    f"{self.name} is already sleeping, waking or growing on this thread; "
                    "make the call once that has returned"
                )
            try:
                self._changing = True
                return action()
            finally:
                self._changing = False

    def origin(self, kind: Kind, queue: Queue, shareable: bool = False, growable: bool = False) -> PoolOrigin:
        use = (kind, shareable, growable)
        origin = self.origins.get(queue, {}).get(use)
        if origin is None:
            heap = self._active.get(use)
            if heap is None:
                policy = UNPOOLED if shareable or growable else self._policy(kind)
                heap = self._active.setdefault(use, self._new_heap(use, policy))
                _log.info("%s pools %s memory with %s", self.name, kind, policy)
            origin = self.origins.setdefault(queue, {}).setdefault(use, self._new_origin(heap, queue))
        return origin

    def name_origin(self, asked: Kind, origin: Origin) -> None:
        """Let later requests for this kind go straight to the origin, if its leases need no further step."""
        if isinstance(origin, PoolOrigin) and origin.home is not None and not self.settings.zero_init:
            origins = self.origins.get(origin.home, {})
            if origins.get((origin.kind, False, False)) is origin:
                origins[asked.value] = origin

    def allocate(
        self, kind: Kind, queue: Queue, nbytes: int, alignment: int, shareable: bool, max_nbytes: int | None
    ) -> Lease:
        growable, size = max_nbytes is not None, nbytes
        if max_nbytes is not None:
            # Addresses that the whole device could not fill are not worth reserving.
            size = max(1, min(max_nbytes, self.context.driver.info.total_memory or max_nbytes))
        origin = self.origin(kind, queue, shareable, growable)
        if (lease := origin.take(size, alignment)) is None:
            # A finalizer is allocating in the middle of the heap's own work, or the pool has just closed.
            origin = self._new_origin(self._new_heap((kind, shareable, growable), UNPOOLED), queue)
            lease = origin.take(size, alignment)
            assert lease is not None
        if max_nbytes is not None:
            assert isinstance(origin.heap, GrowingHeap)
            lease.block.nbytes, lease.block.max_nbytes = 0, max_nbytes
            origin.heap.back(lease.block, nbytes)
            lease.block.nbytes = nbytes
        if self.settings.zero_init and nbytes:
            access.zero(queue, lease, lease.block.address, nbytes)
        return lease

    def retire(self, queue: Queue | None = None) -> None:
        """Stop caching for one queue, or for all. Finalizers may call this."""
        if queue is not None:
            for origin in set(self.origins.pop(queue, {}).values()):
                origin.heap.retire(origin.cache)
            return
        self.origins.clear()
        for key in self._active.copy():
            if (heap := self._active.pop(key, None)) is not None:
                heap.retire()

    def _new_origin(self, heap: PoolHeap, queue: Queue) -> PoolOrigin:
        origin = open_origin(heap, queue)
        origin.core, origin.shareable = self._core(), heap.shareable
        if heap.kind is self.device_kind:
            origin.sleep = self.sleep
        return origin

    def _no_pages(self, action: str) -> UnsupportedError:
        driver = self.context.driver
        if driver.virtual_memory is None:
            why = f"{driver.info.name} has no virtual memory"
        else:
            why = "it does not use virtual memory; allocate from a Pool(engine, virtual_memory=True)"
        return UnsupportedError(f"{self.name} cannot {action}: {why}")

    def _policy(self, kind: Kind) -> Policy:
        settings, defaults, driver = self.settings, self._defaults, self.context.driver
        if not defaults.pooling:
            return UNPOOLED
        max_idle = _first_given(settings.max_idle, defaults.max_idle)
        pageable = kind is Kind.DEVICE and driver.virtual_memory is not None and settings.options is None
        if settings.virtual_memory and pageable:
            return Policy(max_idle=max_idle, paged=True)
        sizes = defaults.sizes[
            "read_only_shared" if kind is Kind.SHARED and settings.device_read_only else kind
        ]
        policy = Policy(
            max_poolable=_first_given(settings.max_poolable, sizes.max_poolable),
            min_slab=_first_given(settings.min_slab, sizes.min_slab),
            capacity=_first_given(settings.capacity, sizes.capacity),
        )
        if kind is Kind.SHARED and not driver.traits.shared_maps_directly and policy == Policy():
            # Such a driver migrates whole segments, so work on one block would take its neighbours along.
            policy = UNPOOLED
        roomy = settings.limit is None or settings.limit >= TIGHT_LIMIT
        wanted = roomy and settings.virtual_memory is None and driver.traits.prefers_virtual_memory
        return policy._replace(max_idle=max_idle, paged=pageable and wanted and policy == Policy())

    def _new_heap(self, use: _Use, policy: Policy) -> PoolHeap:
        kind, shareable, growable = use
        context, driver, settings = self.context, self.context.driver, self.settings
        if shareable:
            assert driver.ipc is not None
            allocate, free = partial(driver.ipc.allocate, kind), driver.ipc.free
            provider = Provider(
                context, kind, self.ledger, allocate, free, _SHAREABLE_ALIGNMENT, driver.ipc.granularity
            )
        else:
            read_only = settings.device_read_only and kind is Kind.SHARED
            allocate = partial(driver.allocate, kind, options=settings.options, device_read_only=read_only)
            provider = Provider(context, kind, self.ledger, allocate, partial(driver.free, kind))
        if growable and (memory := driver.demand_paging or driver.virtual_memory):
            heap: PoolHeap = GrowingHeap(provider, policy, self.heaps, Reservations(provider, memory))
        else:
            heap = PoolHeap(provider, policy, self.heaps)
        heap.pool, heap.shareable, provider.heap = self, shareable, weakref.ref(heap)
        self.heaps.add(heap)
        return heap

    def _after_fork(self) -> None:
        self._changing = False


def _first_given(setting: int | None, default: int | None) -> int | None:
    return default if setting is None else setting
