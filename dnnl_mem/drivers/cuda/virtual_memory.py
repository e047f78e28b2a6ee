"""Device memory as pages in reserved addresses.

Peer access between two contexts does not cover such memory: each mapping lists the devices that may touch it.
`map` notes its pages before it reads the list of devices, and `admit` extends that list before it reads the
pages, so whichever way the two race, every page is opened to every admitted device.
"""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import byref, c_uint64

from dnnl_mem.drivers.base import VirtualMemory
from dnnl_mem.drivers.cuda import bindings
from dnnl_mem.drivers.cuda.bindings import CUmemAccessDesc, CUmemAllocationProp, CUmemLocation
from dnnl_mem.drivers.cuda.context import Context
from dnnl_mem.errors import DriverError


def page_properties(device: int, handle_types: int = bindings.CU_MEM_HANDLE_TYPE_NONE) -> CUmemAllocationProp:
    return CUmemAllocationProp(bindings.CU_MEM_ALLOCATION_TYPE_PINNED, handle_types, _location(device))


def _location(device: int) -> CUmemLocation:
    return CUmemLocation(bindings.CU_MEM_LOCATION_TYPE_DEVICE, device)


class CudaVirtualMemory(VirtualMemory):
    def __init__(self, context: Context, page_size: int) -> None:
        self.page_size = page_size
        self._context = context
        self._cuda = context.cuda
        self._properties = page_properties(context.device)
        self._devices = {context.device}
        self._mapped: dict[int, int] = {}

    def reserve(self, nbytes: int) -> int:
        return self._context.ask(c_uint64, self._cuda.cuMemAddressReserve, nbytes, self.page_size, 0, 0)

    def release(self, address: int, nbytes: int) -> None:
        self._context.release(self._cuda.cuMemAddressFree, address, nbytes)

    def create_page(self, nbytes: int) -> int:
        return self._context.ask(c_uint64, self._cuda.cuMemCreate, nbytes, byref(self._properties), 0)

    def destroy_page(self, page: int) -> None:
        self._context.release(self._cuda.cuMemRelease, page)

    def map(self, address: int, pages: Sequence[int], nbytes: int) -> None:
        end = address
        try:
            for page in pages:
                self._context.call(self._cuda.cuMemMap, end, nbytes, 0, page, 0)
                self._mapped[end] = nbytes
                end += nbytes
            self._open_to(list(self._devices), address, end - address)
        except BaseException:
            if end > address:
                self.unmap(address, (end - address) // nbytes, nbytes)
            raise

    def unmap(self, address: int, count: int, nbytes: int) -> None:
        starts = range(address, address + count * nbytes, nbytes)
        for start in starts:
            self._mapped.pop(start, None)
        self._context.release(self._cuda.cuMemUnmap, address, count * nbytes)

    def admit(self, peer: int) -> None:
        """Let another device read and write everything that is, or ever will be, mapped here."""
        self._devices.add(peer)
        for address, nbytes in self._mapped.copy().items():
            try:
                self._open_to([peer], address, nbytes)
            except DriverError:
                # Another thread, or a finalizer, may have unmapped it since the copy was taken.
                if address in self._mapped:
                    raise

    def _open_to(self, devices: Sequence[int], address: int, nbytes: int) -> None:
        flags = bindings.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        access = [CUmemAccessDesc(_location(device), flags) for device in devices]
        array = (CUmemAccessDesc * len(access))(*access)
        self._context.call(self._cuda.cuMemSetAccess, address, nbytes, array, len(access))
