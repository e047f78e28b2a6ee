"""Sharing memory between processes as dma-buf descriptors.

This uses external memory rather than `zeMemGetIpcHandle`. That function's handle is opaque, and the driver
that opens it takes the descriptor out of the exporter, which needs ptrace rights. Exportable memory is also
kept out of the driver's own pools, so a descriptor shows one allocation and nothing else.

The specification does not say who closes a descriptor that has passed through the driver, and Intel's
releases differ. So the driver only ever has descriptors that nothing else uses, and after the memory is
freed we close those that it has left open.
"""

from __future__ import annotations

import fcntl
import os
import resource
import threading
from ctypes import byref

from dnnl_mem.drivers.base import Kind
from dnnl_mem.drivers.groups import Ipc
from dnnl_mem.drivers.level_zero import api
from dnnl_mem.drivers.level_zero.context import LevelZeroContext
from dnnl_mem.drivers.level_zero.discovery import Device
from dnnl_mem.drivers.level_zero.memory import Memory
from dnnl_mem.errors import InvalidArgumentError, UnsupportedError

_DMA_BUF = api.EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF

_lock = threading.RLock()


class _Lent:
    """A descriptor that the driver may close at any time."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._file = os.fstat(number)

    def close_if_open(self) -> None:
        try:
            still_ours = os.path.samestat(os.fstat(self.number), self._file)
        except OSError:
            return
        if still_ours:
            os.close(self.number)


def _duplicate(descriptor: int) -> int:
    """Duplicate to a high number, which `open` and `recvmsg` will not reuse if the driver closes it."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, min(limit // 2, 512))


def _label(device: Device) -> bytes:
    return device.uuid + device.info.name.encode()


class DmaBufIpc(Ipc):
    granularity = 64 << 10

    def __init__(self, context: LevelZeroContext, memory: Memory, device: Device) -> None:
        self.kinds = tuple(kind for kind in device.info.kinds if kind is not Kind.SHARED)
        self._context = context
        self._memory = memory
        self._device = device
        self._lent: dict[int, _Lent] = {}

    def allocate(self, kind: Kind, nbytes: int) -> int:
        return self._memory.allocate(kind, nbytes, self.granularity, api.ExportDesc(flags=_DMA_BUF))

    def free(self, address: int) -> None:
        with _lock:
            self._memory.free(address)
            if (lent := self._lent.pop(address, None)) is not None:
                lent.close_if_open()

    def export(self, address: int, importer: int) -> tuple[bytes, int | None]:
        with _lock:
            # Some drivers open a new descriptor for each request, so ask once.
            if address not in self._lent:
                self._lent[address] = _Lent(self._descriptor(address))
            return _label(self._device), os.dup(self._lent[address].number)

    def home(self, payload: bytes) -> str | None:
        # A mask renumbers the devices; and without sysfs, Intel's driver gives equal cards one UUID.
        alike = [each for each in self._device.platform.devices.values() if payload.startswith(each.uuid)]
        alike.sort(key=lambda device: _label(device) != payload)
        return alike[0].info.name if alike else None

    def open(self, kind: Kind, nbytes: int, payload: bytes, descriptor: int | None) -> int:
        if descriptor is None:
            raise InvalidArgumentError("Level Zero memory is shared by a descriptor, and none arrived")
        with _lock:
            lent = _Lent(_duplicate(descriptor))
            try:
                address = self._memory.allocate(kind, nbytes, 0, api.ImportFd(flags=_DMA_BUF, fd=lent.number))
            except BaseException:
                lent.close_if_open()
                raise
            self._lent[address] = lent
        return address

    def _descriptor(self, address: int) -> int:
        exported = api.ExportFd(flags=_DMA_BUF, fd=-1)
        properties = api.AllocationProperties(exported)
        self._context.ze.call(
            "zeMemGetAllocProperties", self._context.handle, address, byref(properties), None
        )
        number: int = exported.fd
        # With no kernel driver under it, Intel's driver reports success and gives 0, the standard input.
        if number <= 0:
            raise UnsupportedError("the Level Zero driver gave no descriptor for this memory; send a copy")
        os.set_inheritable(number, False)
        return number
