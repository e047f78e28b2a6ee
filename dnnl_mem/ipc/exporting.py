"""Making handles."""

from __future__ import annotations

from dnnl_mem.core.state import core_of
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.ipc import server
from dnnl_mem.ipc.handle import Contents, IpcHandle, Key, seal
from dnnl_mem.runtime import access
from dnnl_mem.runtime.lease import Lease, Span


def export(span: Span) -> IpcHandle:
    lease, address, nbytes, read_only = span
    core = core_of(lease)
    core.context.check_process()
    key, offset = Key(), 0
    if nbytes:
        key, offset = _locate(lease, address)
        # No stream of another process can be ordered after ours.
        access.wait_for_users(lease, core.queue_for(lease))
    return seal(Contents(key, core.driver.info.backend, lease.origin.kind, offset, nbytes, read_only))


def _locate(lease: Lease, address: int) -> tuple[Key, int]:
    """The key of the exported allocation, and the offset of an address in it."""
    origin, offset = lease.origin, address - lease.block.address
    if origin.shareable:
        return server.start().offer(lease), offset
    if isinstance(origin.owner, Key):
        # We imported this memory. Only its exporter can grant it, and does so while our import lives.
        return origin.owner, offset
    if origin.base is not None:
        return _locate(origin.base, address)
    why = "may lie beside other allocations of its pool" if origin.pooled else "is borrowed"
    raise InvalidArgumentError(
        f"this storage is not shareable: its memory {why}; allocate it with "
        "engine.allocate(nbytes, shareable=True), or copy it into such a storage"
    )
