"""Device memory shared through file descriptors.

An allocation is a single page of virtual memory. CUDA counts its handles, mappings and descriptors in all
processes, so it outlives an exporter that dies. Memory from `cuIpcGetMemHandle` would not.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import c_int, c_uint64
from functools import partial

from dnnl_mem.drivers.base import Kind
from dnnl_mem.drivers.cuda.bindings import CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR as _DESCRIPTOR
from dnnl_mem.drivers.cuda.context import CudaContext
from dnnl_mem.drivers.cuda.devices import count_devices, device_name, uuid_of
from dnnl_mem.drivers.cuda.virtual_memory import CudaVirtualMemory
from dnnl_mem.drivers.groups import Ipc
from dnnl_mem.drivers.native import removing
from dnnl_mem.errors import InvalidArgumentError


class CudaIpc(Ipc):
    kinds = (Kind.DEVICE,)

    def __init__(self, context: CudaContext, memory: CudaVirtualMemory) -> None:
        self.granularity = memory.page_size
        self._context = context
        self._cuda = context.cuda
        self._memory = memory
        # For each address: its page, and the steps that are left of freeing it.
        self._pages: dict[int, tuple[int, list[Callable[[], None]]]] = {}

    def allocate(self, kind: Kind, nbytes: int) -> int:
        return self._place(self._memory.create_page(nbytes, _DESCRIPTOR), nbytes)

    def free(self, address: int) -> None:
        _, steps = self._pages[address]
        # After an error the caller may try again. The address is given back last, so it is still ours.
        with removing(self._pages, address):
            while steps:
                steps[0]()
                del steps[0]

    def export(self, address: int, importer: int) -> tuple[bytes, int | None]:
        page, _ = self._pages[address]
        uuid = uuid_of(self._context.device)
        descriptor = self._context.ask(c_int, self._cuda.cuMemExportToShareableHandle, page, _DESCRIPTOR, 0)
        # A program that this process runs must not keep the memory alive.
        os.set_inheritable(descriptor, False)
        return uuid, descriptor

    def home(self, payload: bytes) -> str | None:
        devices = (self._context.device, *range(count_devices()))
        return next((device_name(device) for device in devices if uuid_of(device) == payload), None)

    def open(self, kind: Kind, nbytes: int, payload: bytes, descriptor: int | None) -> int:
        if descriptor is None:
            raise InvalidArgumentError("CUDA memory arrived without its file descriptor; export it again")
        page = self._context.ask(c_uint64, self._cuda.cuMemImportFromShareableHandle, descriptor, _DESCRIPTOR)
        return self._place(page, nbytes)

    def _place(self, page: int, nbytes: int) -> int:
        """Take over `page` and map it in a reservation of its own."""
        with ExitStack() as undo:
            undo.callback(self._memory.destroy_page, page)
            address = self._memory.reserve(nbytes)
            undo.callback(self._memory.release, address, nbytes)
            self._memory.map(address, [page], nbytes)
            undo.pop_all()
        steps: list[Callable[[], None]] = [
            partial(self._memory.unmap, address, 1, nbytes),
            partial(self._memory.destroy_page, page),
            partial(self._memory.release, address, nbytes),
        ]
        self._pages[address] = page, steps
        return address
