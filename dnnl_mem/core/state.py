"""The state of an engine, which outlives `Engine.close` for as long as any memory or stream does."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cached_property
from operator import attrgetter

from dnnl_mem._interrupts import WeakList
from dnnl_mem.core.addresses import Addresses
from dnnl_mem.drivers.base import Driver, Kind, Priority
from dnnl_mem.errors import DeviceLostError, InvalidArgumentError
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.pools import Pools
from dnnl_mem.pool.state import PoolState, Settings
from dnnl_mem.runtime import access
from dnnl_mem.runtime.context import Context
from dnnl_mem.runtime.frameworks import Framework, Frameworks
from dnnl_mem.runtime.lease import Holder, Lease, Span
from dnnl_mem.runtime.queue import Queue, Queues, UnknownQueues
from dnnl_mem.transfer import private
from dnnl_mem.transfer.router import Router
from dnnl_mem.transfer.staging import Staging


class Core:
    """One engine's driver, queues, pools and router."""

    def __init__(
        self, driver: Driver, staging_limit: int, known: Collection[Framework] = (), owner: object = None
    ) -> None:
        self.driver = driver
        self.context = Context(driver, owner)
        self.queues = Queues(self.context)
        self.pools = Pools(self.queues, self)
        self.service = self.queues.create()
        self.service.is_service = True
        self.frameworks = Frameworks(self.queues, known)
        self.unknown_queues = UnknownQueues(self.queues, self.frameworks.any_captured)
        self.default_pool = self.pools.create(Settings(), "default pool")
        self.read_only_pool = self.pools.create(Settings(device_read_only=True), "device-read-only pool")
        self.router = Router(self.queues, Staging(self.context, staging_limit, self.pools.staging_heaps))
        self.holders: WeakList[Holder] = WeakList()
        self.addresses = Addresses(self.pools, self.service, self)

    @cached_property
    def side_queue(self) -> Queue:
        """For the copies of `after=`, which must not stand behind anyone's later work."""
        return self.queues.create(Priority.HIGH)

    @cached_property
    def snapshot_pool(self) -> PoolState:
        """For background saves, whose large blocks no other allocation should cut into."""
        return self.pools.create(Settings(), "snapshot pool")

    def queue_for(self, lease: Lease) -> Queue:
        """The queue that the lease was allocated on, if that can still be used."""
        home = lease.origin.home
        return self.service if home is None or home.backlog.handed_back else home

    def allocate(
        self,
        nbytes: int,
        kind: Kind,
        pool: PoolState,
        queue: Queue,
        alignment: int = 0,
        shareable: bool = False,
        tag: str | None = None,
        max_nbytes: int | None = None,
    ) -> Span:
        asked, kind = kind, pool.resolve(kind, shareable)
        access.check_awake(pool.sleep)
        if max_nbytes is not None:
            if max_nbytes < nbytes:
                raise InvalidArgumentError(f"max_nbytes must be at least nbytes, {nbytes}, not {max_nbytes}")
            pool.check_can_grow(kind, shareable)
        elif nbytes == 0:
            return self.addresses.null(kind)
        lease = self.pools.allocate(pool, kind, queue, nbytes, alignment, shareable, tag, max_nbytes)
        pool.name_origin(asked, lease.origin)
        return lease, lease.block.address, nbytes, False

    def duplicate(self, source: Region, kind: Kind, pool: PoolState, queue: Queue) -> Region:
        """New memory with the region's elements, packed, copied on `queue` after the work on them so far."""
        origin, nbytes = pool.origins.get(queue, {}).get(kind), source.nbytes
        lease = None
        if origin is not None and nbytes and not (pool.sleep.asleep or self.pools.observers):
            # The copy gives the lease to a graph, if the queue is being captured.
            try:
                lease = origin.take(nbytes)
            except MemoryError:
                pass
        if lease is None:
            lease = self.allocate(nbytes, kind, pool, queue)[0]
        lease.block.tag = None
        target = Region(lease, lease.block.address, False, source.dtype, source.shape)
        if nbytes and not private.copy(queue, target, source):
            access.order_after_users(queue, source.lease)
            self.router.copy(queue, target, source)
        return target

    def free_memory(self) -> int | None:
        try:
            return self.driver.free_memory()
        except DeviceLostError:
            return None


core_of: Callable[[Lease], Core] = attrgetter("origin.core")
"""The core that made a lease. The layers below hold it without knowing its type."""
