"""Virtual memory for the simulated device.

A page is a range of one sparse file, and a reservation is a range of host addresses. Mapping a page maps
that part of the file, so neighbouring pages are contiguous to a kernel, and a page's bytes move with it.
"""

from __future__ import annotations

import heapq
import itertools
import os
from collections.abc import Sequence

from dnnl_mem.drivers import host_memory
from dnnl_mem.drivers.base import Kind
from dnnl_mem.drivers.groups import VirtualMemory
from dnnl_mem.drivers.sim.calls import Part, driver_call
from dnnl_mem.drivers.sim.memory import FRESH, HOST_BITS, PAGE_SIZE, Area, Page, Role
from dnnl_mem.drivers.sim.queues import MisuseError

_handles = itertools.count(1)


def _check_multiples(*values: int) -> None:
    for value in values:
        if value <= 0 or value % PAGE_SIZE:
            raise MisuseError(f"{value:#x} is not a positive multiple of the page size, {PAGE_SIZE:#x}")


class SimVirtualMemory(Part, VirtualMemory):
    page_size = PAGE_SIZE

    def _page(self, handle: int) -> Page:
        """A live page that is not mapped."""
        page = self._memory.pages.get(handle)
        if page is None:
            raise MisuseError(f"{handle:#x} is not a live page")
        if page.is_mapped:
            raise MisuseError(f"page {handle:#x} is still mapped at {page.address:#x}")
        return page

    def _reservation(self, address: int, nbytes: int) -> Area:
        area = self._memory.ranges.find(address)
        if area is None or area.role is not Role.RESERVATION or address + nbytes > area.end:
            raise MisuseError(f"{nbytes} bytes at {address:#x} are not inside one reservation")
        return area

    @driver_call("reserve")
    def reserve(self, nbytes: int) -> int:
        _check_multiples(nbytes)
        mapping, address = host_memory.map_anonymous(nbytes, PAGE_SIZE, overcommit=True, accessible=False)
        return self._memory.add(address, nbytes, mapping, Kind.DEVICE, Role.RESERVATION).base

    @driver_call("release", releases=True)
    def release(self, address: int, nbytes: int) -> None:
        area = self._memory.area_at(address, Role.RESERVATION)
        if nbytes != area.nbytes:
            raise MisuseError(f"the reservation at {address:#x} has {area.nbytes} bytes, not {nbytes}")
        if area.slots:
            raise MisuseError(f"the reservation at {address:#x} still has pages mapped")
        self._memory.remove(area)

    @driver_call("allocate")
    def create_page(self, nbytes: int) -> int:
        _check_multiples(nbytes)
        self._memory.check_room(Kind.DEVICE, nbytes)
        file, holes = self._memory.page_file, self._memory.holes[nbytes]
        if holes:
            offset = heapq.heappop(holes)
        else:
            offset = self._memory.page_file_end
            self._memory.page_file_end += nbytes
        if self._memory.poison:
            scribble = bytes([FRESH]) * (64 << 10)
            try:
                for start in range(offset, offset + nbytes, PAGE_SIZE):
                    os.pwritev(file.descriptor, [scribble] * (PAGE_SIZE // len(scribble)), start)
            except OSError as error:
                file.discard(offset, nbytes)
                raise host_memory.system_error("pwritev", error.errno, nbytes) from None
        handle = next(_handles)
        self._memory.pages[handle] = Page(offset, nbytes)
        self._memory.count(Kind.DEVICE, nbytes)
        return handle

    @driver_call("free", releases=True)
    def destroy_page(self, page: int) -> None:
        found = self._page(page)
        self._memory.page_file.discard(found.offset, found.nbytes)
        del self._memory.pages[page]
        self._memory.count(Kind.DEVICE, -found.nbytes)
        heapq.heappush(self._memory.holes[found.nbytes], found.offset)

    @driver_call("map")
    def map(self, address: int, pages: Sequence[int], nbytes: int) -> None:
        _check_multiples(address, nbytes, len(pages) * nbytes)
        area = self._reservation(address, len(pages) * nbytes)
        if len(set(pages)) != len(pages):
            raise MisuseError("a page cannot be mapped twice")
        found = [self._page(handle) for handle in pages]
        if any(page.nbytes != nbytes for page in found):
            raise MisuseError(f"not every page has {nbytes} bytes")
        span = range(address, address + len(found) * nbytes, PAGE_SIZE)
        slots = {slot: found[(slot - address) // nbytes] for slot in span}
        if taken := slots.keys() & area.slots.keys():
            raise MisuseError(f"a page is already mapped at {min(taken):#x}")
        descriptor = self._memory.page_file.descriptor
        for index, page in enumerate(found):
            page.address, page.slots = address + index * nbytes, area.slots
            host_memory.overlay_file(page.address & HOST_BITS, nbytes, descriptor, page.offset)
        self._memory.just_poisoned = None
        area.slots.update(slots)

    @driver_call("unmap", releases=True)
    def unmap(self, address: int, count: int, nbytes: int) -> None:
        _check_multiples(address, nbytes, count * nbytes)
        area = self._reservation(address, count * nbytes)
        end = address + count * nbytes
        for start in range(address, end, nbytes):
            page = area.slots.get(start)
            if page is None or page.address != start or page.nbytes != nbytes:
                raise MisuseError(f"no page of {nbytes} bytes is mapped at {start:#x}")
            page.uses.check_idle("page", start)
        list(map(area.slots.pop, range(address, end, PAGE_SIZE)))  # In C, so that no interrupt splits it.
        # The range stays readable: a traceback may yet print the arrays that a kernel was given.
        host_memory.overlay_zeros(address & HOST_BITS, end - address)
