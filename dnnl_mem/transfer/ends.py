"""The two ends of a transfer that passes through buffers: memory on the host, memory on a device, or a file.

An end has addresses but no lease, so whoever starts the transfer keeps its memory alive. The cutter gives
each end some contiguous bytes, or a `Box` of its elements and their `Image` in a buffer, and gets back the
call that moves them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from dnnl_mem.drivers.base import Driver, Walk
from dnnl_mem.layout import geometry, host, walks
from dnnl_mem.layout.dtypes import DType
from dnnl_mem.layout.geometry import Shape, packed_strides
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.region import Region
from dnnl_mem.pool import address_map
from dnnl_mem.runtime.access import HostArray
from dnnl_mem.transfer import strided
from dnnl_mem.transfer.strided import DOWN, UP

_STRIP_COLUMNS, _STRIP_ROWS = 128, 16

Half = Callable[..., object]
"""Moves a box into or out of the buffer whose address it is given. A device's is given a stream first."""


class Box(NamedTuple):
    """Some of an end's elements."""

    address: int
    itemsize: int
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, elements: Array) -> Box:
        return cls(host.address_of(elements), elements.itemsize, elements.shape, elements.strides)


class Image(NamedTuple):
    """Where a box's elements lie in a buffer of `limit` bytes: in `nbytes`, from `shift` bytes into it."""

    shift: int
    nbytes: int
    strides: Shape
    limit: int
    pinned: bool
    dtype: DType


class End:
    """Elements at an address, or at an offset in a file. `strides` is `None` if they are contiguous."""

    rank: ClassVar[int]
    """The end of higher rank is the dearer to move in scattered pieces, and decides how the two are cut."""

    reads_in_place: ClassVar[bool] = False
    """It can fill host memory directly, and then needs a buffer only for scratch."""

    def __init__(self, address: int, dtype: DType, shape: Shape, strides: Shape | None = None) -> None:
        self.address, self.dtype, self.shape, self.strides = address, dtype, shape, strides
        self.nbytes = math.prod(shape) * dtype.itemsize

    def ghost(self) -> Array:
        return geometry.ghost(self.address, self.dtype.itemsize, self.shape, self.strides)

    def cut_bytes(self, limit: int, filling: bool, into: int | None) -> Iterator[tuple[int, int, int, Half]]:
        """Cut contiguous bytes: each piece's address, its size, its shift in the buffer, and its move.

        An end that `reads_in_place` is given the host address that they go `into`, if there is one.
        """
        end = self.address + self.nbytes
        for address in range(self.address, end, limit):
            nbytes = min(limit, end - address)
            yield address, nbytes, 0, self.move_bytes(address, nbytes, 0, filling)

    def move_bytes(self, address: int, nbytes: int, shift: int, filling: bool) -> Half:
        raise NotImplementedError

    def most_bytes(self, elements: Array, limit: int, permuted: bool) -> int:
        """The size of the boxes into which strided elements are cut."""
        return limit

    def shift(self, box: Box, nbytes: int, limit: int) -> int:
        """Where in a buffer the box's image is best placed."""
        return 0

    def cost(self, elements: Array) -> int:
        """The time that moving the elements takes, in bytes, where their order makes a difference."""
        return 0

    def fill(self, box: Box, image: Image) -> Half:
        raise NotImplementedError

    def drain(self, box: Box, image: Image) -> Half:
        raise NotImplementedError

    def fill_in_place(self, box: Box, target: Box, image: Image) -> Half:
        raise NotImplementedError


class HostEnd(End):
    """Memory that the host can touch."""

    rank = 1

    @classmethod
    def of(cls, array: Array) -> HostEnd:
        strides = None if array.flags.c_contiguous else array.strides
        return cls(host.address_of(array), array.dtype, array.shape, strides)

    def move_bytes(self, address: int, nbytes: int, shift: int, filling: bool) -> Half:
        if filling:
            return lambda buffer: host.move(buffer + shift, address, nbytes)
        return lambda buffer: host.move(address, buffer + shift, nbytes)

    def fill(self, box: Box, image: Image) -> Half:
        return partial(self._copy, box, image, True)

    def drain(self, box: Box, image: Image) -> Half:
        return partial(self._copy, box, image, False)

    def _copy(self, box: Box, image: Image, filling: bool, buffer: int) -> None:
        ours = host.elements_at(box.address, self.dtype, box.shape, box.strides)
        theirs = host.elements_at(buffer + image.shift, image.dtype, box.shape, image.strides)
        if not filling:
            np.copyto(ours, theirs)
        elif ours.ndim > 1 and abs(box.strides[-1]) > abs(box.strides[-2]) and box.shape[-2] >= _STRIP_ROWS:
            # NumPy would read a cache line for each element of a long row, and lose it before the next row.
            for first in range(0, box.shape[-1], _STRIP_COLUMNS):
                theirs[..., first : first + _STRIP_COLUMNS] = ours[..., first : first + _STRIP_COLUMNS]
        else:
            np.copyto(theirs, ours)


class DeviceEnd(End):
    """Memory that a driver's copies reach, and its kernel too if the buffers are pinned."""

    rank = 0

    def __init__(
        self, driver: Driver, address: int, dtype: DType, shape: Shape, strides: Shape | None = None
    ) -> None:
        super().__init__(address, dtype, shape, strides)
        self.driver = driver

    def cost(self, elements: Array) -> int:
        return strided.cost(self.driver, to_image(geometry.in_memory_order(elements, elements)[0]), UP)

    def reads_through(self, elements: Array) -> bool:
        """Whether downloading the gaps too is quicker, with no kernel, than leaving them behind."""
        shape, itemsize = elements.shape, elements.itemsize
        walk, _, _ = walks.plan(shape, itemsize, packed_strides(shape, itemsize), elements.strides)
        return geometry.reach(shape, elements.strides, itemsize)[1] < strided.cost(self.driver, walk, DOWN)

    def move_bytes(self, address: int, nbytes: int, shift: int, filling: bool) -> Half:
        copy = self.driver.copy
        if filling:
            return lambda stream, buffer: copy(stream, buffer + shift, address, nbytes, DOWN)
        return lambda stream, buffer: copy(stream, address, buffer + shift, nbytes, UP)

    def fill(self, box: Box, image: Image) -> Half:
        walk, to, source = walks.plan(box.shape, box.itemsize, image.strides, box.strides)
        to, source, driver, pinned = to + image.shift, source + box.address, self.driver, image.pinned
        return lambda stream, buffer: strided.copy(stream, driver, buffer + to, source, walk, DOWN, pinned)

    def drain(self, box: Box, image: Image) -> Half:
        walk, to, source = walks.plan(box.shape, box.itemsize, box.strides, image.strides)
        to, source, driver, pinned = to + box.address, source + image.shift, self.driver, image.pinned
        return lambda stream, buffer: strided.copy(stream, driver, to, buffer + source, walk, UP, pinned)


def host_array(array: Array) -> HostArray:
    """An array as a side of a copy."""
    side = HostArray()
    side.array, side.address = array, host.address_of(array)
    heap = address_map.heap_at(side.address)
    side.lease = None if heap is None else heap.find(side.address)
    return side


def end_of(region: Region, on_host: bool = False) -> HostEnd | DeviceEnd:
    layout = region.address, region.dtype, region.shape, None if region.dense else region.strides
    return HostEnd(*layout) if on_host else DeviceEnd(region.lease.origin.context.driver, *layout)


def to_image(elements: Array) -> Walk:
    """The walk, led by the elements, between them and their packed image."""
    shape, itemsize = elements.shape, elements.itemsize
    return walks.plan(shape, itemsize, elements.strides, packed_strides(shape, itemsize))[0]
