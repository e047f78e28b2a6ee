"""Unified shared memory of the three kinds."""

from __future__ import annotations

import mmap
from ctypes import byref, c_size_t, c_uint32, c_void_p

from dnnl_mem.drivers.base import Allocation, Kind
from dnnl_mem.drivers.level_zero import api, settings
from dnnl_mem.drivers.level_zero.api import Result
from dnnl_mem.drivers.level_zero.budget import Budget
from dnnl_mem.drivers.level_zero.context import LevelZeroContext
from dnnl_mem.drivers.level_zero.discovery import Device
from dnnl_mem.drivers.level_zero.loader import failure
from dnnl_mem.drivers.native import removing
from dnnl_mem.drivers.ranges import AddressRange, RangeTable
from dnnl_mem.errors import DriverError, Error, InvalidArgumentError, OutOfMemoryError, UnsupportedError

_CALLS = {Kind.HOST: "zeMemAllocHost", Kind.DEVICE: "zeMemAllocDevice", Kind.SHARED: "zeMemAllocShared"}
_KINDS = {
    api.MEMORY_TYPE_HOST: Kind.HOST,
    api.MEMORY_TYPE_HOST_IMPORTED: Kind.HOST,
    api.MEMORY_TYPE_DEVICE: Kind.DEVICE,
    api.MEMORY_TYPE_SHARED: Kind.SHARED,
}


class Memory:
    """The allocations of one driver. Each fits the budget, is aligned, and is resident if settings ask."""

    def __init__(self, context: LevelZeroContext, device: Device) -> None:
        self._ze = context.ze
        self._context = context
        self._device = device
        self._charges: dict[int, tuple[Budget, int, AddressRange]] = {}
        self.allocations: RangeTable[AddressRange] = RangeTable()

    def allocate(self, kind: Kind, nbytes: int, alignment: int, extension: api.Tagged | None = None) -> int:
        """Allocate, with `extension` chained to the descriptor. An import is not charged to the budget."""
        info = self._device.info
        if kind not in info.kinds:
            raise UnsupportedError(f"{info.name} has no {kind} memory; use one of {', '.join(info.kinds)}")
        imported = isinstance(extension, api.ImportFd)
        if not imported:
            extension = self._relax(kind, nbytes, extension)
        budget = self._device.platform.host_budget if kind is Kind.HOST else self._device.budget
        charge = 0 if imported else nbytes
        address = budget.spend(charge, lambda: self._allocate(kind, nbytes, alignment, extension))
        allocation = AddressRange(address, nbytes)
        self.allocations.add(allocation)
        self._charges[address] = (budget, charge, allocation)
        try:
            if alignment and address % alignment:
                raise DriverError(
                    f"{_CALLS[kind]} returned {address:#x}, which is not aligned to {alignment} bytes; "
                    "update the GPU driver",
                    _CALLS[kind],
                )
            # An import ignores the size that it is given, and maps whatever the descriptor holds.
            if imported and (actual := self.query(address).nbytes or nbytes) < nbytes:
                raise InvalidArgumentError(f"the shared memory has {actual} bytes, not the {nbytes} claimed")
            self._context.add_memory(kind, self._device, address, nbytes)
        except BaseException:
            self.free(address)
            raise
        return address

    def free(self, address: int) -> None:
        with removing(self._charges, address) as entry:
            # The driver would take an interior pointer, and free the whole allocation.
            if entry is None:
                raise InvalidArgumentError(f"{address:#x} is not an allocation of {self._device.info.name}")
            budget, charge, allocation = entry
            self.allocations.remove(allocation)
            try:
                with self._context.removing_memory(address):
                    self._ze.release("zeMemFree", self._context.handle, address)
            except Error:
                self.allocations.add(allocation)
                raise
        budget.refund(charge)

    def query(self, address: int) -> Allocation:
        """Memory that this device cannot use counts as unknown."""
        if not address:
            return Allocation(Kind.UNKNOWN)
        context, platform = self._context.handle, self._device.platform
        properties, source = api.AllocationProperties(), c_void_p()
        self._ze.call("zeMemGetAllocProperties", context, address, byref(properties), byref(source))
        kind = _KINDS.get(properties.type)
        if kind is None:
            # Intel's driver leaves imported host memory out of this query.
            imports = platform.host_import
            if imports is not None and (found := imports.registration(address)) is not None:
                return Allocation(Kind.HOST, *found)
            return Allocation(Kind.UNKNOWN)
        device = None if kind is Kind.HOST else platform.devices.get(source.value or 0)
        if device is not None and not self._context.reaches(self._device, device):
            return Allocation(Kind.UNKNOWN)
        name = device.info.name if device else None
        if (bounds := self._bounds(address)) is None:
            return Allocation(kind, device=name)
        base, size = bounds
        if self._context.belongs_elsewhere(base):
            return Allocation(Kind.UNKNOWN)
        if paged := kind is Kind.DEVICE and self._is_reserved(base, size):
            self._context.has_pages = True
        return Allocation(kind, base, size, name, paged)

    def offset(self, address: int) -> int:
        """How far `address` lies into its allocation, mapping or import; 0 in pageable memory."""
        if (bounds := self._bounds(address)) is not None:
            return address - bounds[0]
        imports = self._device.platform.host_import
        return (imports and imports.offset(address)) or 0

    def _bounds(self, address: int) -> tuple[int, int] | None:
        base, size = c_void_p(), c_size_t()
        status = self._ze.zeMemGetAddressRange(self._context.handle, address, byref(base), byref(size))
        if status in (Result.ERROR_ADDRESS_NOT_FOUND, Result.ERROR_UNKNOWN):
            return None
        if status:
            raise failure("zeMemGetAddressRange", status, f"{address:#x}")
        return base.value or 0, size.value

    def _is_reserved(self, base: int, nbytes: int) -> bool:
        """Whether the range lies in anyone's reservation. Only there does it have an access attribute."""
        answers = byref(c_uint32()), byref(c_size_t())
        return nbytes % mmap.PAGESIZE == 0 and not self._ze.zeVirtualMemGetAccessAttribute(
            self._context.handle, base, nbytes, *answers
        )

    def _relax(self, kind: Kind, nbytes: int, extension: api.Tagged | None) -> api.Tagged | None:
        """Chain the relaxed-limits descriptor if need be. Intel's host allocator sees it only in front."""
        info = self._device.info
        # Host memory has no device, so the driver may hold it to the limit of any.
        limiting = self._device.platform.devices.values() if kind is Kind.HOST else [self._device]
        if not any(_exceeds(nbytes, device) for device in limiting):
            return extension
        if _exceeds(nbytes, self._device) and not self._context.relaxed_limits and kind is not Kind.SHARED:
            raise OutOfMemoryError(
                f"{nbytes} bytes is above the limit of {info.max_allocation} for one allocation on "
                f"{info.name}, and {settings.RELAXED_LIMITS} is 0; unset it, or allocate in pieces"
            )
        return api.RelaxedLimitsDesc(extension, flags=api.RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE)

    def _allocate(self, kind: Kind, nbytes: int, alignment: int, extension: api.Tagged | None) -> int:
        if kind is Kind.HOST:
            descs, device = [api.HostAllocDesc(extension)], []
        else:
            descs, device = [api.DeviceAllocDesc(extension)], [self._device.handle]
        if kind is Kind.SHARED:
            descs.append(api.HostAllocDesc())
        name, address = _CALLS[kind], c_void_p()
        allocate = getattr(self._ze, name)
        status = allocate(
            self._context.handle, *map(byref, descs), nbytes, alignment, *device, byref(address)
        )
        if status == Result.SUCCESS and address.value:
            return address.value
        info = self._device.info
        error = failure(name, status or Result.ERROR_UNKNOWN, f"{nbytes} bytes on {info.name}")
        if status == Result.ERROR_UNSUPPORTED_SIZE:
            raise OutOfMemoryError(f"{error}, whose limit for one allocation is {info.max_allocation}")
        raise error


def _exceeds(nbytes: int, device: Device) -> bool:
    return device.info.max_allocation is not None and nbytes > device.info.max_allocation
