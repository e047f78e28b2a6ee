"""The sockets and messages between an importing process and an exporting one.

An importer keeps one connection to each exporter, and sends two messages on it, both of one fixed size:

- `OPEN` asks for an allocation to be held under a number of the importer's choosing. It brings along a
  socket for the reply. So threads share the connection with no lock, and a reply that comes too late is
  discarded by the kernel, descriptor and all.
- `RELEASE` ends the hold with that number, if there is one. The connection's end ends them all.

Packets keep their boundaries, so nobody ever waits for the rest of a message.
"""

from __future__ import annotations

import errno
import os
import socket
import struct
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from dnnl_mem import _os
from dnnl_mem.drivers.base import Kind
from dnnl_mem.errors import DriverError, Error, InvalidArgumentError, UnsupportedError
from dnnl_mem.ipc.handle import ID_BYTES

OPEN, RELEASE = 1, 2
REQUEST = struct.Struct(f"<BQq{ID_BYTES}s{ID_BYTES}s")
"""The verb, the hold's number, the driver's name for the importer, and the key's allocation and token."""

_MAX_MESSAGE = 2048
_GRANTED, _REFUSED, _UNSUPPORTED, _FAILED = range(4)
_GRANT = struct.Struct("<B8pQQ")
_REFUSAL = struct.Struct("<B64pq")
_CREDENTIALS = struct.Struct("iII")


class Grant(NamedTuple):
    """What an importer's driver needs, besides a descriptor. `mapped` is `nbytes`, rounded up."""

    kind: Kind
    nbytes: int
    mapped: int
    payload: bytes


class Socket(socket.socket):
    """A non-blocking packet socket that closes when it is dropped, and in a forked child."""

    def __init__(self, descriptor: int | None = None) -> None:
        super().__init__(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, descriptor)
        _os.watch_forks(self)
        self.setblocking(False)

    def peer_is_us(self) -> bool:
        """Whether the other end belongs to the same user."""
        credentials = self.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        user: int = _CREDENTIALS.unpack(credentials)[1]
        return user == os.geteuid()

    def post(self, message: bytes, descriptor: int | None = None) -> None:
        attached = [] if descriptor is None else [array("i", [descriptor])]
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, data) for data in attached]
        self.sendmsg([message], rights, socket.MSG_NOSIGNAL)

    @contextmanager
    def collect(self) -> Iterator[tuple[bytes, int | None]]:
        """The next message (empty if the peer has gone) and its descriptor, which closes with the block."""
        message, extras, flags, _ = self.recvmsg(_MAX_MESSAGE, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
        descriptors = [fd for _, sort, data in extras if sort == socket.SCM_RIGHTS for fd in array("i", data)]
        try:
            if flags & socket.MSG_CTRUNC and not descriptors:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            yield message, descriptors[0] if descriptors else None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _after_fork(self) -> None:
        self.close()

    # Unlike `close`, this needs nothing from `__init__`, which may have failed.
    __del__ = socket.SocketType.close


def socket_pair() -> tuple[Socket, Socket]:
    first, second = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return Socket(first.detach()), Socket(second.detach())


def address_of(server: bytes) -> str:
    """An abstract socket name, which leaves no file. Its prefix keeps handles from naming other sockets."""
    return f"\0dnnl_mem-ipc-{server.hex()}"


def encode(reply: Grant | Error) -> bytes:
    if isinstance(reply, Grant):
        return _GRANT.pack(_GRANTED, reply.kind.encode(), reply.nbytes, reply.mapped) + reply.payload
    status = {InvalidArgumentError: _REFUSED, UnsupportedError: _UNSUPPORTED}.get(type(reply), _FAILED)
    call, code = (reply.call, reply.code) if isinstance(reply, DriverError) else ("", 0)
    return (_REFUSAL.pack(status, call.encode(), code) + str(reply).encode(errors="replace"))[:_MAX_MESSAGE]


def decode(message: bytes) -> Grant:
    """The grant in a reply. A refusal is raised as the error that the exporter met."""
    try:
        if message[0] == _GRANTED:
            _, kind, nbytes, mapped = _GRANT.unpack_from(message)
            return Grant(Kind(kind.decode()), nbytes, mapped, message[_GRANT.size :])
        status, call, code = _REFUSAL.unpack_from(message)
    except (struct.error, ValueError):
        raise system_error("recvmsg", OSError(errno.EBADMSG, "the exporter's reply is malformed")) from None
    text = message[_REFUSAL.size :].decode(errors="replace")
    if status == _REFUSED:
        raise InvalidArgumentError(text)
    if status == _UNSUPPORTED:
        raise UnsupportedError(text)
    raise DriverError(f"in the exporting process: {text}", call.decode(errors="replace"), code)


def stale(reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"this IPC handle is stale: {reason}. A handle keeps nothing alive, so the exporter must keep "
        "running, and hold its storage, until the handle has been opened"
    )


def system_error(call: str, error: OSError) -> DriverError:
    remedy = "; raise the limit with `ulimit -n`" if error.errno == errno.EMFILE else ""
    message = f"cannot share memory between processes: {call} failed: {error.strerror}{remedy}"
    return DriverError(message, call, error.errno or 0)
