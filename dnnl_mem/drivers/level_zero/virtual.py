"""Reserved addresses and physical pages."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import byref
from functools import partial

from dnnl_mem.drivers.base import Kind
from dnnl_mem.drivers.groups import VirtualMemory
from dnnl_mem.drivers.level_zero import api
from dnnl_mem.drivers.level_zero.context import LevelZeroContext
from dnnl_mem.drivers.level_zero.discovery import Device
from dnnl_mem.drivers.level_zero.page_lock import Reservation, reservations
from dnnl_mem.drivers.native import removing
from dnnl_mem.errors import DriverError, Error


class LevelZeroVirtualMemory(VirtualMemory):
    """Each page is unmapped by a call of its own, since Level Zero does not say that one can do several."""

    def __init__(self, context: LevelZeroContext, device: Device, page_size: int) -> None:
        self.page_size = page_size
        self._ze = context.ze
        self._context = context
        self._device = device
        self._sizes: dict[int, int] = {}
        self._page_at: dict[int, int] = {}

    def reserve(self, nbytes: int) -> int:
        try:
            address = self._ze.create("zeVirtualMemReserve", self._context.handle, None, nbytes)
        except DriverError as error:
            if error.code != api.Result.ERROR_INVALID_NULL_POINTER:
                raise
            # Old validation layers insist on a start address. The driver picks another if it cannot have it.
            address = self._ze.create("zeVirtualMemReserve", self._context.handle, self.page_size, nbytes)
        reservations.add(Reservation(address, nbytes))
        return address

    def release(self, address: int, nbytes: int) -> None:
        # Another thread may be given the addresses as soon as they are free.
        reservations.remove(reservation := _reservation_at(address))
        try:
            self._ze.release("zeVirtualMemFree", self._context.handle, address, nbytes)
        except Error:
            reservations.add(reservation)
            raise

    def create_page(self, nbytes: int) -> int:
        arguments = self._context.handle, self._device.handle, byref(api.PhysicalMemDesc(size=nbytes))
        page = self._device.budget.spend(nbytes, lambda: self._ze.create("zePhysicalMemCreate", *arguments))
        self._sizes[page] = nbytes
        return page

    def destroy_page(self, page: int) -> None:
        nbytes = self._sizes[page]
        with removing(self._sizes, page):
            self._ze.release("zePhysicalMemDestroy", self._context.handle, page)
        self._device.budget.refund(nbytes)

    def map(self, address: int, pages: Sequence[int], nbytes: int) -> None:
        _reservation_at(address).change(partial(self._map, address, pages, nbytes))

    def unmap(self, address: int, count: int, nbytes: int) -> None:
        _reservation_at(address).change(partial(self._unmap, address, count, nbytes))

    def _map(self, address: int, pages: Sequence[int], nbytes: int) -> None:
        mapped = 0
        try:
            for page in pages:
                start = address + mapped * nbytes
                self._map_page(start, page, nbytes)
                mapped += 1
                self._context.add_memory(Kind.DEVICE, self._device, start, nbytes, paged=True)
        except BaseException:
            self._unmap(address, mapped, nbytes)
            raise

    def _unmap(self, address: int, count: int, nbytes: int) -> None:
        starts = range(address, address + count * nbytes, nbytes)
        for done, start in enumerate(starts):
            try:
                with self._context.removing_memory(start):
                    self._ze.release("zeVirtualMemUnmap", self._context.handle, start, nbytes)
            except Error:
                # The caller takes an error to mean that every page is still in place.
                for earlier in starts[:done]:
                    self._map_page(earlier, self._page_at[earlier], nbytes)
                    self._context.add_memory(Kind.DEVICE, self._device, earlier, nbytes, paged=True)
                raise
        for start in starts:
            self._page_at.pop(start, None)

    def _map_page(self, address: int, page: int, nbytes: int) -> None:
        self._page_at[address] = page
        access = api.MEMORY_ACCESS_ATTRIBUTE_READWRITE
        self._ze.call("zeVirtualMemMap", self._context.handle, address, nbytes, page, 0, access)


def _reservation_at(address: int) -> Reservation:
    reservation = reservations.find(address)
    assert reservation is not None
    return reservation
