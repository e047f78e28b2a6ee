"""The exporter's side: the allocations on offer, and the thread that hands them out.

Invariants:

- An offer refers to its lease weakly. Only an `Export` keeps memory alive, and each is one importer's hold.
- The thread never waits on a client, so one that stalls holds up no other.
- Nothing stops the thread at exit: workers that an `atexit` hook waits for may still be opening handles.
- A forked child has no server until it exports something itself, and then under a new name.
"""

from __future__ import annotations

import contextlib
import errno
import hmac
import logging
import os
import select
import stat
import threading
import time
from collections.abc import Iterator
from weakref import WeakKeyDictionary, WeakValueDictionary

from dnnl_mem import _os
from dnnl_mem.core.state import core_of
from dnnl_mem.errors import Error, UnsupportedError
from dnnl_mem.exchange.handover import Export
from dnnl_mem.ipc import wire
from dnnl_mem.ipc.handle import ID_BYTES, Key
from dnnl_mem.pool.arena import round_up
from dnnl_mem.runtime.lease import Lease

_RETRY_SECONDS = 0.05

_log = logging.getLogger("dnnl_mem")


@contextlib.contextmanager
def grant(lease: Lease, importer: int) -> Iterator[tuple[wire.Grant, int | None]]:
    """What `importer` needs to open a shareable lease, and a descriptor that the block's end closes."""
    block, ipc = lease.block, lease.origin.context.driver.ipc
    assert ipc is not None
    payload, descriptor = ipc.export(block.address, importer)
    try:
        mapped = round_up(block.size, ipc.granularity)
        yield wire.Grant(lease.origin.kind, block.nbytes, mapped, payload), descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


class Server:
    """A process's offers, and the socket and thread through which importers open and release them."""

    def __init__(self) -> None:
        self.name = os.urandom(ID_BYTES)
        self._keys: WeakKeyDictionary[Lease, Key] = WeakKeyDictionary()
        self._leases: WeakValueDictionary[bytes, Lease] = WeakValueDictionary()
        self._clients: dict[int, tuple[wire.Socket, dict[int, Export]]] = {}
        self._listener = wire.Socket()
        self._listener.bind(wire.address_of(self.name))
        self._listener.listen(1024)
        self._poll = select.poll()
        self._poll.register(self._listener, select.POLLIN)
        threading.Thread(target=self._serve, name="dnnl_mem-ipc", daemon=True).start()

    def offer(self, lease: Lease) -> Key:
        """The key to a shareable lease: the same one each time, and never that of another."""
        key = self._keys.setdefault(lease, Key(self.name, os.urandom(ID_BYTES), os.urandom(ID_BYTES)))
        self._leases[key.allocation] = lease
        return key

    def find(self, key: Key) -> Lease:
        lease = self._leases.get(key.allocation)
        if lease is None or not hmac.compare_digest(self._keys[lease].token, key.token):
            raise wire.stale("its memory has been freed")
        return lease

    def _serve(self) -> None:
        while True:
            for descriptor, _ in self._poll.poll():
                try:
                    if descriptor == self._listener.fileno():
                        self._accept()
                    else:
                        self._attend(descriptor)
                except Exception as error:
                    # The thread must go on, since only it lets go of the holds. The log gets text alone,
                    # because a traceback would keep a lease.
                    _log.debug("could not serve an importer: %s", str(error))

    def _accept(self) -> None:
        try:
            client = wire.Socket(self._listener.accept()[0].detach())
        except OSError:
            # Out of descriptors, most likely. The client stays queued, so polling would spin.
            time.sleep(_RETRY_SECONDS)
            raise
        if client.peer_is_us():
            self._clients[client.fileno()] = client, {}
            self._poll.register(client, select.POLLIN)

    def _attend(self, descriptor: int) -> None:
        """Act on one message. A client that has gone, or does not speak our protocol, loses its holds."""
        client, holds = self._clients[descriptor]
        with contextlib.suppress(ConnectionError), client.collect() as (message, reply_to):
            if len(message) == wire.REQUEST.size:
                verb, number, importer, allocation, token = wire.REQUEST.unpack(message)
                if verb == wire.RELEASE:
                    holds.pop(number, None)
                    return
                if verb == wire.OPEN and reply_to is not None and stat.S_ISSOCK(os.fstat(reply_to).st_mode):
                    # An importer that has stopped waiting for the reply may still have other imports.
                    with contextlib.suppress(ConnectionError), wire.Socket(os.dup(reply_to)) as reply:
                        self._answer(reply, Key(self.name, allocation, token), importer, holds, number)
                    return
        self._poll.unregister(descriptor)
        del self._clients[descriptor]
        client.close()

    def _answer(
        self, reply: wire.Socket, key: Key, importer: int, holds: dict[int, Export], number: int
    ) -> None:
        try:
            lease = self.find(key)
            with grant(lease, importer) as (granted, descriptor):
                holds[number] = Export(core_of(lease), lease)
                reply.post(wire.encode(granted), descriptor)
        except Error as error:
            reply.post(wire.encode(error))


_server: Server | None = None
_lock = _os.new_lock()


def start() -> Server:
    """This process's server, which the first call starts."""
    global _server
    with _lock:
        if _server is None:
            try:
                _server = Server()
            except OSError as error:
                if error.errno in (errno.EPERM, errno.EACCES, errno.EAFNOSUPPORT):
                    raise UnsupportedError(
                        f"sharing memory needs a Unix socket, which this process may not open ({error}); "
                        "allow that in its sandbox, or send a copy"
                    ) from None
                raise wire.system_error("socket", error) from None
            except RuntimeError as error:
                raise UnsupportedError(f"sharing memory needs a thread: {error}") from None
        return _server


def local(key: Key) -> Lease | None:
    """The lease behind a key, if it was this process that offered it."""
    server = _server
    return server.find(key) if server is not None and server.name == key.server else None


def _forget_in_child() -> None:
    """By now every context knows of the fork, so dropping the holds makes no driver call."""
    global _server
    inherited, _server = _server, None
    if inherited is not None:
        inherited._clients.clear()


_os.after_fork(_forget_in_child)
