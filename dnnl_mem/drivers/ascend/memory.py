"""Allocating memory, and telling what lies at an address.

Our own tables answer first. The runtime is asked only about other people's memory, and an answer that
is missing or impossible counts as "cannot tell". Older drivers refuse, and log, every question about
ordinary host memory. So after one refusal, copies go by our tables alone; `query` still asks.
"""

from __future__ import annotations

import ctypes
import mmap

from dnnl_mem.drivers.ascend import bindings
from dnnl_mem.drivers.ascend.options import DEVICE_ALLOCATOR, HOST_ALLOCATOR, Options
from dnnl_mem.drivers.ascend.runtime import AscendContext
from dnnl_mem.drivers.base import Allocation, Direction, Kind
from dnnl_mem.drivers.host_memory import map_anonymous
from dnnl_mem.drivers.ranges import AddressRange, RangeTable
from dnnl_mem.errors import UnsupportedError

ALIGNMENT = 64

_UNKNOWN = Allocation(Kind.UNKNOWN)
_KINDS = {
    bindings.MEM_LOCATION_TYPE_HOST: Kind.HOST,
    bindings.MEM_LOCATION_TYPE_HOST_NUMA: Kind.HOST,
    bindings.MEM_LOCATION_TYPE_DEVICE: Kind.DEVICE,
    bindings.MEM_LOCATION_TYPE_MANAGED: Kind.SHARED,
}
# What plain aclrtMalloc takes for the same memory. It cannot be asked for DDR.
_PLAIN_POLICIES = {
    (DEVICE_ALLOCATOR, bindings.MEM_TYPE_HIGH_BAND_WIDTH): bindings.MEM_MALLOC_HUGE_FIRST,
    (DEVICE_ALLOCATOR, bindings.MEM_MALLOC_HUGE_FIRST_P2P): bindings.MEM_MALLOC_HUGE_FIRST_P2P,
}


class Range(AddressRange):
    """Memory as our caller sees it. The runtime's own address lies `skipped` bytes lower."""

    __slots__ = ("device", "kind", "skipped")

    def __init__(self, kind: Kind, base: int, nbytes: int, device: str | None, skipped: int = 0) -> None:
        super().__init__(base, nbytes)
        self.kind = kind
        self.device = device
        self.skipped = skipped


# One address space serves every Ascend device in the process.
allocations: RangeTable[Range] = RangeTable()
registrations: RangeTable[Range] = RangeTable()


def _look_up(address: int) -> Allocation | None:
    entry = allocations.find(address) or registrations.find(address)
    return None if entry is None else Allocation(entry.kind, entry.base, entry.nbytes, entry.device)


def is_capacity(nbytes: int) -> bool:
    """Whether a device could have this much memory. Some drivers report success and fill nothing in."""
    return 1 << 20 <= nbytes <= 1 << 42 and nbytes % 1024 == 0


class Memory:
    """Allocates the memory of one context, and describes addresses."""

    def __init__(self, context: AscendContext) -> None:
        self._context = context
        self._refused = False
        self._has_ranges = context.acl.has("aclrtMemGetAddressRange")
        page, address = map_anonymous(mmap.PAGESIZE)
        with page:
            # Some drivers report every address outside the device as pinned, even an unmapped one.
            self._knows_pinned = self._locate(address).kind is Kind.UNKNOWN

    def allocate(self, kind: Kind, nbytes: int, options: Options, alignment: int = ALIGNMENT) -> int:
        native_base = self._allocate(kind, nbytes, options)
        if native_base % alignment:
            # Some drivers do not align to 64 bytes, nor is host memory aligned when we run on the board.
            self._free(kind, native_base)
            native_base = self._allocate(kind, nbytes + alignment, options)
        skipped = -native_base % alignment
        device = None if kind is Kind.HOST else self._context.device_name
        allocations.add(Range(kind, native_base + skipped, nbytes, device, skipped))
        return native_base + skipped

    def free(self, address: int) -> None:
        entry = allocations.find(address)
        assert entry is not None and entry.base == address
        # Another thread may be given these addresses as soon as the runtime has them back.
        allocations.remove(entry)
        try:
            self._free(entry.kind, address - entry.skipped)
        except Exception:
            allocations.add(entry)
            raise

    def _allocate(self, kind: Kind, nbytes: int, options: Options) -> int:
        create = self._context.create
        if kind is Kind.SHARED:
            return create("aclrtMemAllocManaged", nbytes, bindings.RT_MEM_ATTACH_GLOBAL)
        label = bindings.MallocAttribute(bindings.RT_MEM_ATTR_MODULE_ID)
        label.value.moduleId = options.module_id
        config = bindings.MallocConfig(ctypes.pointer(label), 1)
        allocator, policy = options.route
        try:
            if kind is Kind.HOST:
                return create(HOST_ALLOCATOR, nbytes, config)
            return create(allocator, nbytes, policy, config)
        except UnsupportedError as error:
            # The older allocators lose only the module id, which is only a label for diagnostics.
            if kind is Kind.HOST:
                return create("aclrtMallocHost", nbytes)
            if options.route in _PLAIN_POLICIES:
                return create("aclrtMalloc", nbytes, _PLAIN_POLICIES[options.route])
            raise UnsupportedError(
                f"{self._context.device_name} cannot allocate memory_type {options.memory_type.name} "
                f"({error}); use CANN 8.1 or later, or leave memory_type out"
            ) from None

    def _free(self, kind: Kind, native_base: int) -> None:
        self._context.release("aclrtFreeHost" if kind is Kind.HOST else "aclrtFree", native_base)

    def has_managed(self) -> bool:
        """Whether managed memory works here. The symbol exists on chips that lack it."""
        try:
            address = self._allocate(Kind.SHARED, 1 << 21, Options())
        except UnsupportedError:
            return False
        try:
            # A driver that ignores the request gives plain device memory, which the host cannot touch.
            return self._locate(address).kind is not Kind.DEVICE
        finally:
            self._free(Kind.SHARED, address)

    def free_and_total(self) -> tuple[int, int] | None:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        answered = self._context.attempt("aclrtGetMemInfo", bindings.HBM_MEM, free, total)
        if answered and is_capacity(total.value) and free.value <= total.value:
            return free.value, total.value
        return None

    def query(self, address: int) -> Allocation:
        if ours := _look_up(address):
            return ours
        found = self._locate(address)
        if found.kind is Kind.UNKNOWN or (found.kind is Kind.HOST and not self._knows_pinned):
            return _UNKNOWN
        if not self._has_ranges:
            return found
        base, size = ctypes.c_void_p(), ctypes.c_size_t()
        status = self._context.status("aclrtMemGetAddressRange", address, base, size)
        if status == bindings.Status.RT_FEATURE_NOT_SUPPORT:
            self._has_ranges = False
        if not status and base.value and base.value <= address < base.value + size.value:
            return found._replace(base=base.value, nbytes=size.value)
        return found

    def is_pinned(self, address: int, nbytes: int) -> bool:
        """Whether these host bytes are known to lie in one pinned range."""
        found = self._query_for_copy(address)
        return bool(found.base and found.nbytes and address + nbytes <= found.base + found.nbytes)

    def is_managed(self, address: int) -> bool:
        """Whether this address is known to lie in managed memory."""
        return self._query_for_copy(address).kind is Kind.SHARED

    def other_device(self, address: int) -> str | None:
        """The name of the device that has this device address, if that is known not to be ours."""
        device = (allocations.find(address) or self._locate(address)).device
        return None if device == self._context.device_name else device

    def other_devices(self, dst: int, src: int, direction: Direction) -> list[str]:
        """`other_device` of each side of a copy that has one."""
        sides = [dst] if direction is Direction.HOST_TO_DEVICE else [src]
        if direction is Direction.DEVICE_TO_DEVICE:
            sides.append(dst)
        return list(filter(None, map(self.other_device, sides)))

    def _query_for_copy(self, address: int) -> Allocation:
        return (_look_up(address) or _UNKNOWN) if self._refused else self.query(address)

    def _locate(self, address: int) -> Allocation:
        attributes = bindings.PtrAttributes()
        if not address:
            return _UNKNOWN
        if not self._context.attempt("aclrtPointerGetAttributes", address, attributes):
            self._refused = True
            return _UNKNOWN
        kind = _KINDS.get(attributes.location.type, Kind.UNKNOWN)
        on_device = kind in (Kind.DEVICE, Kind.SHARED)
        return Allocation(kind, device=f"ascend:{attributes.location.id}" if on_device else None)
