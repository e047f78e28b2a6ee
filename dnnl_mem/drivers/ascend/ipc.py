"""Device memory shared by key, with each importer named on the key's allow-list.

The runtime closes by key, not by address, and knows nothing of engines. So the process holds one native
export or import of a key, counts its users, and closes it after the last.
"""

from __future__ import annotations

import ctypes
import os
import re
import threading

import attrs

from dnnl_mem.drivers.ascend import bindings
from dnnl_mem.drivers.ascend.memory import Memory, Range, allocations
from dnnl_mem.drivers.ascend.options import Options
from dnnl_mem.drivers.ascend.runtime import AscendContext
from dnnl_mem.drivers.base import Kind
from dnnl_mem.drivers.groups import Ipc
from dnnl_mem.errors import InvalidArgumentError, UnsupportedError

_KEY_BYTES = 65
_PAYLOAD = re.compile(rb"(\d{1,4}):([^\0]{1,64})")


@attrs.define
class _Share:
    """A key that this process has open, or is opening."""

    key: bytes
    users: int = 0
    address: int = 0
    imported: Range | None = None
    """`None` for memory of our own, which the last user frees."""


# Re-entrant, because a finalizer may close a share while this thread holds the lock.
_lock = threading.RLock()
_by_key: dict[bytes, _Share] = {}
_by_address: dict[int, _Share] = {}


def _machine_index(index: int) -> int:
    """The number that a device has in every process, whichever devices each can see."""
    visible = re.findall(r"\d+", os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ""))
    return int(visible[index]) if index < len(visible) else index


class AscendIpc(Ipc):
    """Exports and imports the device memory of one context."""

    kinds = (Kind.DEVICE,)
    # This is a huge page, since anything smaller may be carved from a page that holds other allocations.
    granularity = 2 << 20

    def __init__(self, context: AscendContext, memory: Memory) -> None:
        self._context = context
        self._memory = memory
        self._device = _machine_index(context.index)

    def works(self) -> bool:
        """Export some memory for a moment, which raises if the device or the driver cannot."""
        address = self.allocate(Kind.DEVICE, self.granularity)
        try:
            self._export(address)
        finally:
            self.free(address)
        return True

    def allocate(self, kind: Kind, nbytes: int) -> int:
        return self._memory.allocate(kind, nbytes, Options(), alignment=64 << 10)

    def importer_id(self) -> int:
        # Inside a container this is not os.getpid().
        process = ctypes.c_int32()
        self._context.call("aclrtDeviceGetBareTgid", process)
        return process.value

    def export(self, address: int, importer: int) -> tuple[bytes, int | None]:
        key = self._export(address)
        if importer != self.importer_id():
            self._context.call("aclrtIpcMemSetImportPid", key, ctypes.c_int32(importer), 1)
        return b"%d:%s" % (self._device, key), None

    def _export(self, address: int) -> bytes:
        with _lock:
            if share := _by_address.get(address):
                return share.key
            buffer = ctypes.create_string_buffer(_KEY_BYTES)
            nbytes = self._memory.query(address).nbytes
            flags = bindings.RT_IPC_MEM_EXPORT_FLAG_DEFAULT
            self._context.call("aclrtIpcMemGetExportKey", address, nbytes, buffer, _KEY_BYTES, flags)
            key = buffer.value
            if not key:
                self._context.attempt("aclrtIpcMemClose", key)
                raise UnsupportedError(f"the driver of {self._context.device_name} gives no IPC keys")
            _by_key[key] = _by_address[address] = _Share(key, 1, address)
            return key

    def open(self, kind: Kind, nbytes: int, payload: bytes, descriptor: int | None) -> int:
        if not (match := _PAYLOAD.fullmatch(payload)):
            raise InvalidArgumentError("this is not an Ascend IPC handle, or it is damaged; export it again")
        device, key = int(match[1]), match[2]
        if device != self._device:
            raise UnsupportedError(
                f"the memory is on NPU {device} and {self._context.device_name} is NPU {self._device}, from "
                f"which it could not be copied to or from the host; open it with an engine on NPU {device}"
            )
        with _lock:
            share = _by_key.setdefault(key, _Share(key))
            share.users += 1
            # A finalizer may have closed the share just before it was counted.
            _by_key[key] = share
            if not share.address:
                try:
                    self._import(share, nbytes)
                except BaseException:
                    del _by_key[key]
                    raise
            return share.address

    def _import(self, share: _Share, nbytes: int) -> None:
        flags = bindings.RT_IPC_MEM_IMPORT_FLAG_DEFAULT
        address = share.address = self._context.create("aclrtIpcMemImportByKey", share.key, flags)
        share.imported = Range(Kind.DEVICE, address, nbytes, self._context.device_name)
        allocations.add(share.imported)
        _by_address[address] = share

    def free(self, address: int) -> None:
        with _lock:
            if share := _by_address.get(address):
                users = share.users = share.users - 1
                if users:
                    return
                self._close_key(share)
                if share.imported:
                    return
        # If this is refused, a second call finds no share and comes straight here.
        self._memory.free(address)

    def _close_key(self, share: _Share) -> None:
        if share.imported:
            allocations.remove(share.imported)
        try:
            self._context.release("aclrtIpcMemClose", share.key)
        except Exception:
            share.users += 1
            if share.imported:
                allocations.add(share.imported)
            raise
        del _by_address[share.address], _by_key[share.key]
        share.address = 0
