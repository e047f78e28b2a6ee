"""Contiguous copies and fills, cut so that Intel's 32-bit offsets can address them.

- The driver is given no command that crosses a 2 GiB boundary, or that ends more than 4 GiB into an import.
- Our own imports cross no boundary. Another library's may be larger, and the driver refuses to import a part
  of it again. So the host moves the bytes that lie too far in, after it has waited for the stream.
- Whether the driver would use a kernel or the copy engine cannot be asked, so this holds on every GPU.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from dnnl_mem.drivers import host_walks
from dnnl_mem.drivers.base import Direction, Walk
from dnnl_mem.drivers.level_zero import boundaries
from dnnl_mem.drivers.level_zero.host_import import HostImport
from dnnl_mem.drivers.level_zero.lists import CommandList

TO_HOST = (Direction.HOST_TO_HOST, Direction.DEVICE_TO_HOST)
FROM_HOST = (Direction.HOST_TO_HOST, Direction.HOST_TO_DEVICE)

_BUFFER_BYTES = 16 << 20


class Copies:
    """The copies and fills of one driver. `is_ours` says whether it allocated an address."""

    def __init__(self, imports: HostImport | None, is_ours: Callable[[int], object]) -> None:
        self._imports = imports
        self._is_ours = is_ours
        # After an interrupted wait the device may still use a buffer, which then stays here.
        self._buffers: dict[int, object] = {}

    def copy(self, commands: CommandList, dst: int, src: int, nbytes: int, direction: Direction) -> None:
        if nbytes > boundaries.room(dst) or nbytes > boundaries.room(src):
            for offset, size in boundaries.pieces(nbytes, dst, src):
                self.copy(commands, dst + offset, src + offset, size, direction)
            return
        far_dst = direction in TO_HOST and self._is_too_far(dst, nbytes)
        far_src = direction in FROM_HOST and self._is_too_far(src, nbytes)
        if far_dst or far_src:
            self._copy_through_buffer(commands, dst, src, nbytes, far_dst, far_src)
        else:
            commands.copy(dst, src, nbytes)

    def fill(self, commands: CommandList, address: int, pattern: bytes, nbytes: int) -> None:
        if self._imports is None or self._is_ours(address):
            commands.fill(address, pattern, nbytes)
            return
        # Unlike a copy, a fill must lie within memory that the driver knows as one piece.
        for start, size in self._imports.split(address, nbytes):
            if self._is_too_far(start, size):
                commands.synchronize(None)
                host_walks.fill(start, pattern, Walk(size, (), (), ()))
            else:
                commands.fill(start, pattern, size)

    def _is_too_far(self, address: int, nbytes: int) -> bool:
        if self._imports is None or self._is_ours(address):
            return False
        offset = self._imports.offset(address)
        return offset is not None and offset + nbytes > boundaries.MAX_OFFSET

    def _copy_through_buffer(
        self, commands: CommandList, dst: int, src: int, nbytes: int, far_dst: bool, far_src: bool
    ) -> None:
        buffer = ctypes.create_string_buffer(min(nbytes, _BUFFER_BYTES))
        middle = ctypes.addressof(buffer)
        commands.synchronize(None)
        self._buffers[middle] = buffer
        for offset in range(0, nbytes, len(buffer)):
            size = min(len(buffer), nbytes - offset)
            # The side that is not too far may be shared memory, which the host must not touch.
            for to, source, by_host in ((middle, src + offset, far_src), (dst + offset, middle, far_dst)):
                if by_host:
                    ctypes.memmove(to, source, size)
                else:
                    commands.copy(to, source, size)
                    commands.synchronize(None)
        del self._buffers[middle]
