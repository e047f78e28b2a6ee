"""Cutting a transfer between two ends, of any layouts, into chunks that each pass through one buffer.

Invariants:

- A chunk touches only its buffer and its own elements, so chunks may move in any order, and at once.
- The buffer holds the elements packed, so no other byte crosses the link. The exception is a download that is
  quicker with its gaps.
- They are packed in the order of the leading end, which then moves whole runs, and the other end permutes
  them. A device with no kernel cannot, so it gets them in its own order.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from dnnl_mem.layout import dtypes, walks
from dnnl_mem.layout.geometry import in_memory_order, packed_strides, reach
from dnnl_mem.layout.host import Array
from dnnl_mem.transfer import strided
from dnnl_mem.transfer.ends import Box, DeviceEnd, End, Half, HostEnd, Image


class Chunk(NamedTuple):
    """The move of `nbytes` through a buffer: the host's half, and the device's if an end is there."""

    nbytes: int
    on_host: Half
    on_device: Half | None
    address: int
    """Where it starts at the leading end."""
    shift: int
    size: int
    """It uses this much of the buffer, from `shift` bytes into it."""


def cut(pairs: Iterable[tuple[End, End]], limit: int, pinned: bool) -> Iterator[Chunk]:
    """The chunks for each destination and source. A buffer has `limit` bytes, at least one element."""
    return chain.from_iterable(_Transfer(dst, src, limit, pinned).chunks() for dst, src in pairs)


class _Transfer:
    def __init__(self, dst: End, src: End, limit: int, pinned: bool) -> None:
        self._dst, self._src, self._limit, self._pinned = dst, src, limit, pinned
        self._leader, self._follower = (dst, src) if dst.rank > src.rank else (src, dst)
        self._in_place = src.reads_in_place and isinstance(dst, HostEnd)

    def chunks(self) -> Iterator[Chunk]:
        leader, follower = self._leader, self._follower
        if not leader.nbytes:
            return iter(())
        # Only NumPy can swap bytes, or leave the holes of a record alone.
        converts = leader.dtype != follower.dtype or dtypes.has_holes(leader.dtype)
        if leader.strides is None and follower.strides is None and not converts:
            return self._contiguous()
        led, followed = in_memory_order(leader.ghost(), follower.ghost())
        if not isinstance(follower, DeviceEnd) or strided.kernel_of(follower.driver, self._pinned):
            return (self._packed(*pair) for pair in self._boxes(led, followed, False))
        return self._without_kernel(follower, led, followed)

    def _contiguous(self) -> Iterator[Chunk]:
        leader, follower, filling = self._leader, self._follower, self._leader is self._src
        into, apart = follower.address if self._in_place else None, follower.address - leader.address
        for address, nbytes, shift, led in leader.cut_bytes(self._limit, filling, into):
            followed = (
                None if self._in_place else follower.move_bytes(address + apart, nbytes, shift, not filling)
            )
            yield self._chunk(nbytes, led, followed, address, shift, nbytes)

    def _without_kernel(self, device: DeviceEnd, led: Array, placed: Array) -> Iterator[Chunk]:
        in_its_order, led_by_it = in_memory_order(placed, led)
        orders = [(led_by_it, in_its_order), (led, placed)]
        permuted = led_by_it.strides != led.strides
        if permuted and self._leader.cost(led):
            # A part of a file may be scattered all over the device, or the other way round.
            orders.sort(key=lambda order: self._cost_per_byte(*next(self._boxes(order[0], order[1], True))))
        led, placed = orders[0]
        if device is self._src and isinstance(self._dst, HostEnd) and device.reads_through(placed):
            for key in walks.boxes(placed.shape, placed.strides, placed.itemsize, self._limit):
                yield self._with_gaps(led[key], placed[key])
        else:
            for part, place in self._boxes(led, placed, permuted):
                yield self._packed(*in_memory_order(place, part)[::-1])

    def _boxes(self, led: Array, followed: Array, permuted: bool) -> Iterator[tuple[Array, Array]]:
        most, itemsize = self._leader.most_bytes(led, self._limit, permuted), led.itemsize
        for key in walks.boxes(led.shape, packed_strides(led.shape, itemsize), itemsize, max(1, most)):
            yield led[key], followed[key]

    def _cost_per_byte(self, led: Array, followed: Array) -> float:
        return (self._leader.cost(led) + self._follower.cost(followed)) / led.nbytes

    def _packed(self, led: Array, followed: Array) -> Chunk:
        leader, follower, ours, theirs = self._leader, self._follower, Box.of(led), Box.of(followed)
        image = self._image(ours, led.nbytes, packed_strides(led.shape, led.itemsize))
        halves: tuple[Half, Half | None]
        if self._in_place:
            halves = leader.fill_in_place(ours, theirs, image), None
        elif leader is self._src:
            halves = leader.fill(ours, image), follower.drain(theirs, image)
        else:
            halves = leader.drain(ours, image), follower.fill(theirs, image)
        return self._chunk(led.nbytes, *halves, ours.address, image.shift, led.nbytes)

    def _with_gaps(self, led: Array, placed: Array) -> Chunk:
        box, (_, spanned) = Box.of(led), reach(placed.shape, placed.strides, placed.itemsize)
        drain = self._dst.drain(box, self._image(box, spanned, placed.strides))
        fill = self._src.move_bytes(Box.of(placed).address, spanned, 0, True)
        return Chunk(led.nbytes, drain, fill, box.address, 0, spanned)

    def _image(self, led: Box, nbytes: int, strides: tuple[int, ...]) -> Image:
        # An image has the byte order of the end that is not the user's array.
        dtype = (self._src if isinstance(self._dst, HostEnd) else self._dst).dtype
        return Image(
            self._leader.shift(led, nbytes, self._limit), nbytes, strides, self._limit, self._pinned, dtype
        )

    def _chunk(self, nbytes: int, led: Half, followed: Half | None, *place: int) -> Chunk:
        """A device never leads. With both ends on the host, both halves are the host's."""
        if followed is None or isinstance(self._follower, DeviceEnd):
            return Chunk(nbytes, led, followed, *place)
        fill, drain = (led, followed) if self._leader is self._src else (followed, led)
        return Chunk(nbytes, lambda buffer: (fill(buffer), drain(buffer)), None, *place)
