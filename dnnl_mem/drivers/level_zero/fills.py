"""Cutting a fill into pieces that Intel's driver does completely, and quickly.

- The driver counts a pattern fill's elements in 32 bits, and reports success for what it skipped.
- Its fast kernel needs an address that 4 divides, and a size that is a multiple of 16 times the largest
  work-group. Its other kernel needs a group size that divides the count, so a prime count gets groups of one.
- A pattern of one byte has neither problem.
"""

from __future__ import annotations

from collections.abc import Iterator

from dnnl_mem.drivers.level_zero.discovery import Device

_LONGEST_PATTERN = 128
_LARGEST_PIECE = 1 << 30
_BULK_ALIGNMENT = 4
_BULK_MULTIPLE = 64 << 10


def widths(device: Device) -> tuple[int, ...]:
    """The pattern lengths that our lists take on this device."""
    longest = min(max(device.fill_limits[device.ordinal], 1), _LONGEST_PATTERN)
    return tuple(1 << shift for shift in range(longest.bit_length()))


def pieces(address: int, width: int, nbytes: int) -> Iterator[tuple[int, int]]:
    """The address and size of a head, the parts of the bulk, and a tail. `width` divides them all."""
    if width == 1 or nbytes < 2 * _BULK_MULTIPLE:
        yield address, nbytes
        return
    end = address + nbytes
    start = address + -address % _BULK_ALIGNMENT
    stop = end - (end - start) % _BULK_MULTIPLE
    if address < start:
        yield address, start - address
    for part in range(start, stop, _LARGEST_PIECE):
        yield part, min(stop - part, _LARGEST_PIECE)
    if stop < end:
        yield stop, end - stop
