"""Cutting imports and copies so that the offsets that Intel's driver derives from them fit in 32 bits.

- Its copy and fill kernels address imported host memory from the start of the import, and a copy's last bytes
  from its first. Unless the command itself has 4 GiB, they cut those offsets to 32 bits, and report nothing.
- So no import of ours and no plain copy crosses a *boundary*, which is any multiple of 2 GiB.
- Both are cut at the same addresses, because the driver treats a copy that leaves an import as pageable.
"""

from __future__ import annotations

from collections.abc import Iterator

SPACING = 2 << 30
MAX_OFFSET = 1 << 32
"""How far into an import a command may end, and a region copy into any allocation."""


def room(address: int) -> int:
    """The bytes from `address` to the next boundary."""
    return SPACING - address % SPACING


def pieces(nbytes: int, *addresses: int) -> Iterator[tuple[int, int]]:
    """The offset and size of each part of `nbytes` that crosses no boundary, from any of the addresses."""
    offset = 0
    while offset < nbytes:
        size = min(nbytes - offset, *(room(address + offset) for address in addresses))
        yield offset, size
        offset += size
