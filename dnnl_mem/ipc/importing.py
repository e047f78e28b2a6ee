"""Opening handles.

Invariants:

- A native context has an exported allocation open at one address, under one lease. Its other engines borrow
  from that lease, so conflicts between maps of it are seen.
- The exporter's hold begins before the native open, and ends after the native close.
- The owner of an imported lease is the `Key` that it was opened with.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from weakref import WeakValueDictionary

from dnnl_mem import _checks, _os
from dnnl_mem.core.state import Core, core_of
from dnnl_mem.drivers import peers, registry
from dnnl_mem.drivers.base import Driver, Kind, NativeHandles
from dnnl_mem.drivers.groups import Ipc
from dnnl_mem.errors import InvalidArgumentError, UnsupportedError
from dnnl_mem.exchange.handover import Export
from dnnl_mem.ipc import link, server
from dnnl_mem.ipc.handle import IpcHandle, Key, unseal
from dnnl_mem.runtime import backlog
from dnnl_mem.runtime.context import release
from dnnl_mem.runtime.lease import Lease, Span

# A lease keeps its context alive, so the handles are not reused while the entry exists.
_imports: WeakValueDictionary[tuple[NativeHandles, Key], Lease] = WeakValueDictionary()
_lock = _os.new_lock()
# The parent's connections hold nothing for a forked child, which must open handles for itself.
_os.after_fork(_imports.clear)


def open_handle(core: Core, handle: IpcHandle) -> Span:
    _checks.instance(handle, IpcHandle, "handle")
    key, backend, kind, offset, nbytes, read_only = unseal(handle)
    info, ipc = core.driver.info, core.driver.ipc
    if backend != info.backend:
        raise InvalidArgumentError(
            f"this IPC handle is to {backend!r} memory, which {info.name} cannot open; "
            f"open it with Engine({backend!r})"
        )
    if not nbytes:
        return core.addresses.null(kind)[0], 0, 0, read_only
    if ipc is None or kind not in ipc.kinds:
        raise UnsupportedError(f"{info.name} cannot open another process's {kind} memory; send a copy")
    backlog.reap()
    lease = _lease(core, ipc, key)
    if lease.origin.core is not core:
        lease = core.addresses.borrow(lease.block.address, lease.block.nbytes, kind, base=lease)[0]
    if offset + nbytes > lease.block.nbytes:
        size = lease.block.nbytes
        del lease  # Or the traceback would keep the exporter's memory.
        raise InvalidArgumentError(
            f"this IPC handle is damaged: {nbytes} bytes at offset {offset} do not fit in its allocation of "
            f"{size}; export the storage again"
        )
    return lease, lease.block.address + offset, nbytes, read_only


def _lease(core: Core, ipc: Ipc, key: Key) -> Lease:
    """A lease on an exported allocation in the engine's context, where it is opened unless it already is."""
    deadline = time.monotonic() + link.TIMEOUT_SECONDS
    own, live = server.local(key), _imports.get((core.driver.native, key))
    let_go: Callable[[], object]
    if own is not None:
        if own.origin.context.driver.native == core.driver.native:
            return own
        if live is not None:
            return live
        # Another context of this process needs no socket, and so gives the memory back without delay.
        asking, let_go = server.grant(own, ipc.importer_id()), [Export(core_of(own), own)].clear
    else:
        exporter = link.link_to(key.server, deadline)
        exporter.check_exporter()
        if live is not None:
            return live
        number = next(exporter.numbers)
        asking = exporter.request(number, key, ipc.importer_id(), deadline)
        let_go = partial(exporter.release, number)

    with ExitStack() as undo:
        undo.callback(let_go)
        # We take the lock only after the reply, so that a stopped exporter cannot delay other imports.
        with asking as (granted, descriptor), _lock:
            if (live := _imports.get((core.driver.native, key))) is not None:
                return live
            if granted.kind is Kind.DEVICE:
                _check_link(core.driver, ipc.home(granted.payload))
            address = ipc.open(granted.kind, granted.mapped, granted.payload, descriptor)
            undo.callback(release, ipc.close, address)
            # From here an interrupt may leak the import, but cannot close it twice.
            close = undo.pop_all().close
            lease = core.addresses.borrow(
                address, granted.nbytes, granted.kind, key, give_back=lambda _: close()
            )[0]
            _imports[core.driver.native, key] = lease
            return lease


def _check_link(driver: Driver, home: str | None) -> None:
    """Where two devices are no peers, the system moves the memory or refuses it, and nothing is corrupted."""
    if home is not None and peers.is_on_another_device(driver, home):
        with closing(registry.open_peer(driver, home)) as owner:
            if peers.verdict(driver, owner) is False:
                raise UnsupportedError(
                    f"the memory is on {home}, and this board corrupts what {driver.info.name} reads or "
                    f"writes there; open it with Engine({home!r}), and copy between the engines"
                )
