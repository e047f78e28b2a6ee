"""Device memory as pages in reserved addresses.

Peer access between two contexts does not cover such memory: each mapping lists the devices that may touch it.
We cannot learn when a framework enables peer access, so a mapping is offered to every peer from the start. A
peer that CUDA refuses is left out from then on, unless `admit` has been told that a copy needs it.

`map` notes its pages before it reads the list of devices, and `admit` extends that list before it reads the
pages, so whichever way the two race, every page is opened to every admitted device.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import byref, c_uint64

from dnnl_mem.drivers.cuda import bindings
from dnnl_mem.drivers.cuda.bindings import CUmemAccessDesc, CUmemAllocationProp
from dnnl_mem.drivers.cuda.context import CudaContext
from dnnl_mem.drivers.cuda.devices import location, page_properties, peers_of
from dnnl_mem.drivers.groups import VirtualMemory
from dnnl_mem.errors import DeviceLostError, DriverError, Error, OutOfMemoryError

_UNKNOWN_ERROR = 999


class CudaVirtualMemory(VirtualMemory):
    def __init__(self, context: CudaContext, page_size: int) -> None:
        self.page_size = page_size
        self._context = context
        self._cuda = context.cuda
        # The properties of new pages, for each type of handle that has been asked for.
        self._properties: dict[int, CUmemAllocationProp] = {}
        self._devices = {context.device}
        self._peers = set(peers_of(context.device))
        self._mapped: dict[int, int] = {}

    def reserve(self, nbytes: int) -> int:
        return self._context.ask(c_uint64, self._cuda.cuMemAddressReserve, nbytes, self.page_size, 0, 0)

    def release(self, address: int, nbytes: int) -> None:
        self._context.release(self._cuda.cuMemAddressFree, address, nbytes)

    def create_page(self, nbytes: int, handle_types: int = bindings.CU_MEM_HANDLE_TYPE_NONE) -> int:
        if (properties := self._properties.get(handle_types)) is None:
            properties = page_properties(self._context.device, handle_types)
            if properties.allocFlags.gpuDirectRDMACapable and not self._can_open(properties):
                properties.allocFlags.gpuDirectRDMACapable = False
            self._properties[handle_types] = properties
        return self._create(nbytes, properties)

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
            self._offer(list(self._peers - self._devices), address, end - address)
        except BaseException:
            if end > address:
                self.unmap(address, (end - address) // nbytes, nbytes)
            raise

    def unmap(self, address: int, count: int, nbytes: int) -> None:
        starts = range(address, address + count * nbytes, nbytes)
        # The pages are forgotten first, so that `admit` does not mistake their unmapping for a failure.
        forgotten = [start for start in starts if self._mapped.pop(start, None)]
        try:
            self._context.release(self._cuda.cuMemUnmap, address, count * nbytes)
        except Error:
            self._mapped.update(dict.fromkeys(forgotten, nbytes))
            raise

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

    def dismiss(self, peer: int) -> None:
        """Let `map` succeed without this device again. Pages stay open, since a framework may use them."""
        self._devices.discard(peer)

    def _create(self, nbytes: int, properties: CUmemAllocationProp) -> int:
        return self._context.ask(c_uint64, self._cuda.cuMemCreate, nbytes, byref(properties), 0)

    def _can_open(self, properties: CUmemAllocationProp) -> bool:
        """Try one such page. WSL2's drivers before R615 advertise RDMA, but cannot open pages for it."""
        size = self.page_size
        with ExitStack() as undo:
            undo.callback(self.destroy_page, page := self._create(size, properties))
            undo.callback(self.release, address := self.reserve(size), size)
            self._context.call(self._cuda.cuMemMap, address, size, 0, page, 0)
            undo.callback(self._context.release, self._cuda.cuMemUnmap, address, size)
            try:
                self._open_to([self._context.device], address, size)
            except DriverError as error:
                if error.code != _UNKNOWN_ERROR:
                    raise
                return False
        return True

    def _offer(self, peers: Sequence[int], address: int, nbytes: int) -> None:
        if not peers:
            return
        try:
            self._open_to(peers, address, nbytes)
        except DeviceLostError:
            raise
        except Error as error:
            if len(peers) > 1:
                for peer in peers:
                    self._offer([peer], address, nbytes)
            elif not isinstance(error, OutOfMemoryError):
                self._peers.discard(peers[0])

    def _open_to(self, devices: Sequence[int], address: int, nbytes: int) -> None:
        self._context.call(self._cuda.cuMemSetAccess, address, nbytes, _access_for(*devices), len(devices))


@functools.cache
def _access_for(*devices: int) -> object:
    flags = bindings.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return (CUmemAccessDesc * len(devices))(*(CUmemAccessDesc(location(each), flags) for each in devices))
