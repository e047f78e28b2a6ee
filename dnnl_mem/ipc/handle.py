"""The handle that travels between processes."""

from __future__ import annotations

import struct
from binascii import crc32
from typing import NamedTuple

import attrs

from dnnl_mem.drivers.base import Kind
from dnnl_mem.errors import InvalidArgumentError

__all__ = ["IpcHandle"]

ID_BYTES = 16

_MAGIC = b"dm01"
"""Changes whenever the handle or the messages do."""
_BODY = struct.Struct(f"<4s{ID_BYTES}s{ID_BYTES}s{ID_BYTES}s16p8pQQ?")


class Key(NamedTuple):
    """Where to ask for an allocation, which one, and the secret that lets the asker in."""

    server: bytes = bytes(ID_BYTES)
    allocation: bytes = bytes(ID_BYTES)
    token: bytes = bytes(ID_BYTES)


class Contents(NamedTuple):
    """What a handle says. An empty storage's handle has a key of zeros."""

    key: Key
    backend: str
    kind: Kind
    offset: int
    nbytes: int
    read_only: bool


@attrs.frozen(repr=False)
class IpcHandle:
    """A token that lets another process open a storage's memory, with `Engine.open_ipc`.

    Made by `MemoryStorage.export_ipc`.

    Pickle it to any process of the same user on this machine, and open it any number of times. It keeps
    nothing alive and lives no longer than its exporter, so it is not a storage format. It holds a secret,
    which its repr leaves out.
    """

    _data: bytes = attrs.field(validator=attrs.validators.instance_of(bytes))

    def __reduce__(self) -> tuple[type[IpcHandle], tuple[bytes]]:
        return IpcHandle, (self._data,)

    def __repr__(self) -> str:
        try:
            contents = unseal(self)
        except InvalidArgumentError:
            return "<IpcHandle, damaged>"
        state = ", read-only" if contents.read_only else ""
        return f"<IpcHandle to {contents.nbytes} {contents.kind} bytes on {contents.backend}{state}>"


def seal(contents: Contents) -> IpcHandle:
    key, backend, kind, *extent = contents
    body = _BODY.pack(_MAGIC, *key, backend.encode(), kind.encode(), *extent)
    return IpcHandle(body + _checksum(body))


def unseal(handle: IpcHandle) -> Contents:
    """Read a handle. The checksum stops a damaged offset from quietly giving other bytes."""
    body, checksum = handle._data[: _BODY.size], handle._data[_BODY.size :]
    if body.startswith(_MAGIC) and checksum == _checksum(body):
        _, server, allocation, token, backend, kind, *extent = _BODY.unpack(body)
        try:
            return Contents(Key(server, allocation, token), backend.decode(), Kind(kind.decode()), *extent)
        except ValueError:
            pass
    raise InvalidArgumentError(
        "this IPC handle is damaged, or comes from another version of dnnl_mem; export the storage again"
    )


def _checksum(body: bytes) -> bytes:
    return crc32(body).to_bytes(4, "little")
