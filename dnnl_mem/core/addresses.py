"""Which lease an address belongs to, or else on what terms it may be borrowed."""

from __future__ import annotations

import contextlib
import weakref

from dnnl_mem.core import owners, pins
from dnnl_mem.drivers import peers, registry
from dnnl_mem.drivers.base import Allocation, Kind
from dnnl_mem.errors import InvalidArgumentError, UnsupportedError
from dnnl_mem.layout import host
from dnnl_mem.layout.host import Array
from dnnl_mem.pool import address_map
from dnnl_mem.pool.pools import Pools
from dnnl_mem.runtime import access, ordering, undeclared
from dnnl_mem.runtime.block_index import BlockIndex
from dnnl_mem.runtime.lease import Lease, Origin, SleepState, Span, lend
from dnnl_mem.runtime.queue import Queue

# Every engine's pins and IPC imports: borrowed memory whose end is our own doing.
_managed = BlockIndex()


class Addresses:
    """Turns an address into a lease of one engine: an alias if the memory is ours, else a loan."""

    def __init__(self, engine_pools: Pools, service: Queue, core: object) -> None:
        # The home of what is borrowed.
        self.service = service
        self._pools = engine_pools
        self._context = engine_pools.context
        self._core = weakref.ref(core)

    def live_leases(self) -> list[Lease]:
        blocks = [*(block for heap in self._pools.heaps() for block, _ in heap.blocks()), *_managed]
        leases = [lease for block in blocks if (lease := block.watch()) is not None]
        return [lease for lease in leases if lease.origin.context is self._context]

    def find(self, address: int) -> Lease | None:
        """The live lease of this engine that holds `address`."""
        heap = address_map.heap_at(address)
        lease = (heap and heap.find(address)) or self._find_managed(address, 1)
        return lease if lease is not None and lease.origin.context is self._context else None

    def null(self, kind: Kind = Kind.UNKNOWN) -> Span:
        return self.borrow(0, 0, kind)

    def borrow(
        self,
        address: int,
        nbytes: int,
        kind: Kind,
        owner: object = None,
        *,
        vouched: bool = False,
        read_only: bool = False,
        give_back: ordering.GiveBack | None = None,
        tensor: object = None,
        lender: object = None,
        base: Lease | None = None,
    ) -> Span:
        """Lease someone else's memory. `give_back` is called once the lease and all work on it have ended.

        `tensor` is what the user gave for the memory, and `lender` what its framework did. `base` is a lease
        of ours that it is known to lie in. If a framework divides that, only the owner prevents its reuse.
        """
        origin = Origin(self._context, kind, self.service, False, vouched)
        origin.core, origin.owner, origin.lender = self._core(), owner, lender
        lease = lend(origin, address, nbytes)
        if base is not None:
            origin.sleep, origin.owner = base.origin.sleep, (owner, base)
            origin.base = base = None if base.block.suballocated else base
        if (held := None if tensor is None else owners.hold(tensor, address, nbytes, kind)) is not None:
            # That is enough. A capsule would hide its tensor from the collector, and the tensor may keep us.
            origin.lender = held
            if held.on_host:
                undeclared.share_on_host(lease, lease)
        if (movable := held or (None if base is None else base.origin.movable)) is not None:
            origin.movable, origin.needs_check = movable, True
        if give_back is not None:
            ordering.guard(lease, [give_back])
            _managed.add(lease.block)
        return lease, address, nbytes, read_only

    def wrap(
        self,
        address: int,
        nbytes: int,
        owner: object,
        vouched: bool,
        read_only: bool = False,
        kind: Kind | None = None,
        tensor: object = None,
        lender: object = None,
    ) -> Span:
        """Alias the range if it is ours, else borrow it as `kind`, or as what the driver says it is."""
        if address == 0:
            if nbytes:
                raise InvalidArgumentError(f"the null address cannot hold {nbytes} bytes; give a size of 0")
            return self.null()
        if address + nbytes > 1 << 64:
            raise InvalidArgumentError(
                f"{nbytes} bytes at {address:#x} run past the end of the address space"
            )
        if (lease := self._holder_of(address, nbytes)) is not None and self._may_alias(lease):
            return lease, address, nbytes, read_only
        kind = kind or self._detect(address, nbytes)
        span = self.borrow(
            address,
            nbytes,
            kind,
            owner,
            vouched=vouched,
            read_only=read_only,
            tensor=tensor,
            lender=lender,
            base=lease,
        )
        # Whoever has the memory may give it to a framework. If it is another engine's, that knows.
        if span[0].origin.base is None:
            undeclared.share(span[0])
        return span

    def pin(self, array: Array, buffer: object) -> Span:
        address, nbytes, read_only = host.address_of(array), array.nbytes, not array.flags.writeable
        if not nbytes:
            return self.null(Kind.HOST)
        if (lease := self._holder_of(address, nbytes)) is not None and self._may_alias(lease):
            return lease, address, nbytes, read_only
        kind, unpin = self._pinned_by_others(address, nbytes), None
        if kind is None:
            protected = host.is_write_protected(array)
            kind, unpin = Kind.HOST, pins.pin(self._context, address, nbytes, protected, buffer)
        span = self.borrow(
            address, nbytes, kind, buffer, read_only=read_only, give_back=unpin, tensor=array, base=lease
        )
        undeclared.share(span[0])
        return span

    def _may_alias(self, lease: Lease) -> bool:
        return lease.origin.context is self._context and not lease.block.suballocated

    def _holder_of(self, address: int, nbytes: int) -> Lease | None:
        """The lease, of any engine, that the range belongs to. Raises if ours in part, freed or asleep."""
        if (heap := address_map.heap_at(address)) is not None:
            if (lease := heap.find(address)) is not None:
                block = lease.block
                if lease.origin.context is self._context and not block.contains(address, nbytes):
                    raise _overrun(address, nbytes, block.address, block.nbytes)
                access.check_awake(lease.origin.sleep)
                return lease
            if nbytes and self._pools.contains(address):
                raise InvalidArgumentError(
                    f"address {address:#x} lies in this engine's pool but in no live allocation; "
                    "keep the storage that it came from alive"
                )
        return self._find_managed(address, nbytes) if _managed.members else None

    def _pinned_by_others(self, address: int, nbytes: int) -> Kind | None:
        """The kind of a buffer that the driver knows without us. Raises if it knows only a part."""
        context = self._context
        first, last = (
            Kind.UNKNOWN if pins.is_pinned(context, at) else context.driver.query(at).kind
            for at in (address, address + nbytes - 1)
        )
        if first is not last:
            raise UnsupportedError(
                f"cannot pin the {nbytes} bytes at {address:#x}: another library has pinned a part of them; "
                "pin the rest alone, or upload() the buffer"
            )
        return None if first is Kind.UNKNOWN else first

    def _find_managed(self, address: int, nbytes: int) -> Lease | None:
        """This engine's if it has one, else any other's."""
        found = None
        for block in _managed.overlapping(address, 1):
            lease = block.watch()
            if lease is not None and block.contains(address, nbytes) and not lease.origin.context.forked:
                if lease.origin.context is self._context:
                    return lease
                found = lease
        return found

    def _detect(self, address: int, nbytes: int) -> Kind:
        context = self._context
        first = found = context.driver.query(address)
        if first.kind is Kind.HOST and pins.is_pinned(context, address):
            return Kind.UNKNOWN if not pins.is_pinned(context, address + nbytes - 1) else Kind.HOST
        # Virtual memory may be reported page by page, so follow the mappings until the range is covered.
        while (
            found.base is not None and found.nbytes and (end := found.base + found.nbytes) < address + nbytes
        ):
            found = context.driver.query(end)
            if not (first.paged and found.paged and found.base == end):
                assert first.base is not None
                raise _overrun(address, nbytes, first.base, end - first.base)
        return first.kind if self._may_touch(first, address) else Kind.UNKNOWN

    def _may_touch(self, found: Allocation, address: int) -> bool:
        driver = self._context.driver
        migrates = found.kind is Kind.SHARED and driver.traits.shared_maps_directly
        is_safe = migrates or driver.traits.stages_peer_memory
        if found.device is None or is_safe or not peers.is_on_another_device(driver, found.device):
            return True
        with contextlib.closing(registry.open_peer(driver, found.device)) as owner:
            return peers.may_touch(driver, owner, address)


def pinned_in(pool: SleepState) -> int | None:
    """The address of a pin in the memory that sleeps with this pool, if there is one."""
    leases = (block.watch() for block in _managed)
    return next((lease.block.address for lease in leases if lease and lease.origin.sleep is pool), None)


def _overrun(address: int, nbytes: int, base: int, size: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{nbytes} bytes at {address:#x} run past the end of the {size}-byte allocation at {base:#x}; "
        f"at most {base + size - address} fit"
    )
