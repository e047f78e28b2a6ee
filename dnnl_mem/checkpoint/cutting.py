"""Cutting the read of one tensor, of any layout in the file and in memory, into chunks for the pipeline.

Invariants:

- A chunk touches only its buffer and its own elements, and holds addresses but no lease.
- Elements bound for a device lie packed in the buffer, as an *image*, so no other byte crosses the link.
  The rest of the buffer is scratch. Elements bound for host memory are read in place where they can be.
- An uncached range is read in whole sectors, and travels on from where it then lies in the buffer.
- A range with gaps is read through the page cache: other processes are likely to want the gaps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from dnnl_mem.checkpoint import runs
from dnnl_mem.checkpoint.page_cache import SECTOR
from dnnl_mem.checkpoint.reader import Reader
from dnnl_mem.drivers.base import Direction, Driver, Walk
from dnnl_mem.layout import walks
from dnnl_mem.layout.dtypes import DType
from dnnl_mem.layout.geometry import Shape, ghost, in_memory_order, packed_strides, reach
from dnnl_mem.layout.host import Array, address_of, keeping_packing, move
from dnnl_mem.pool.pools import new_array
from dnnl_mem.transfer import strided
from dnnl_mem.transfer.chunks import Chunk
from dnnl_mem.transfer.pipeline import new_scratch

# Smaller tensors gain more from the page cache's reading ahead than they lose by its copy.
_SMALLEST_DIRECT = 256 << 10
# A sparse chunk reads about this many buffers' worth, so that workers share the job and Ctrl-C gets in.
_MOST_BUFFERS_READ = 4
# The thread that cuts sets the pace of a cached load, so it asks about only the ends of this many buffers.
_CACHED_RUN = 8
_SCRATCH_BYTES = 4 << 20
_UP = Direction.HOST_TO_DEVICE


class Source(NamedTuple):
    """Elements in a file. `offset` is element 0's."""

    reader: Reader
    offset: int
    itemsize: int
    shape: Shape
    strides: Shape | None
    """`None` if they lie end to end in C order."""
    nbytes: int

    def ghost(self) -> Array:
        """The geometry, with offsets for addresses."""
        return ghost(self.offset, self.itemsize, self.shape, self.strides)

    def like(self, part: Array) -> Source:
        """The elements of a view of our ghost."""
        strides = None if part.flags.c_contiguous else part.strides
        return Source(self.reader, address_of(part), self.itemsize, part.shape, strides, part.nbytes)

    def read_to(self, address: int, scratch_bytes: int) -> None:
        """Read them, packed, into host memory on this thread."""
        scratch = new_scratch(scratch_bytes)
        for chunk in cut(self, Target(address, None, None), scratch_bytes, False):
            chunk.on_host(address_of(scratch))

    def read(self, dtype: DType) -> Array:
        """Read them into a new array on this thread."""
        array = keeping_packing(new_array(self.shape, dtype))
        self.read_to(address_of(array), _SCRATCH_BYTES)
        return array

    def cost(self) -> int:
        """The time that reading them takes, in bytes."""
        return self.nbytes if self.strides is None else runs.cost(_to_image(self.ghost()))

    def is_uncached(self) -> bool:
        return self.strides is None and _is_uncached(self, self.offset, self.nbytes)

    def needs_order(self) -> bool:
        if not (self.reader.is_streamed and self.nbytes):
            return False
        low, high = reach(self.shape, self.ghost().strides, self.itemsize)
        return self.reader.needs_order(self.offset + low, high - low)


class Target(NamedTuple):
    """Where a source's elements go."""

    address: int
    strides: Shape | None
    driver: Driver | None
    """`None` for host memory."""


def cut(source: Source, target: Target, limit: int, pinned: bool) -> Iterator[Chunk]:
    """Chunks for buffers of `limit` bytes, which is several whole sectors."""
    if source.strides is None and target.strides is None:
        return _cut_bytes(source, target, limit)
    stored, placed = in_memory_order(
        source.ghost(), ghost(target.address, source.itemsize, source.shape, target.strides)
    )
    if target.driver is None:
        return (_to_host(source, *box, limit) for box in _boxes(stored, placed, limit, halved=False))
    return _cut_for_device(source, stored, placed, target.driver, limit, pinned)


def _cut_bytes(source: Source, target: Target, limit: int) -> Iterator[Chunk]:
    done = cached_end = 0
    while done < source.nbytes:
        offset, left = source.offset + done, source.nbytes - done
        uncached = False
        if done >= cached_end:
            uncached, ahead = _is_uncached(source, offset, min(limit, left)), min(_CACHED_RUN * limit, left)
            if not uncached and ahead > limit and not _is_uncached(source, offset, ahead):
                cached_end = done + ahead
        nbytes = min(limit - offset % SECTOR if uncached else limit, left)
        yield _bytes(source.reader, offset, target.address + done, nbytes, target.driver, uncached)
        done += nbytes


def _bytes(
    reader: Reader, offset: int, address: int, nbytes: int, driver: Driver | None, uncached: bool
) -> Chunk:
    shift = offset % SECTOR if uncached else 0

    def on_host(buffer: int) -> None:
        if not uncached:
            reader.read_to(address if driver is None else buffer, offset, nbytes)
            return
        reader.read_sectors(buffer, offset, nbytes)
        if driver is None:
            move(address, buffer + shift, nbytes)

    def on_device(stream: int, buffer: int) -> None:
        if driver is not None:
            driver.copy(stream, address, buffer + shift, nbytes, _UP)

    return Chunk(nbytes, on_host, on_device)


def _to_host(source: Source, stored: Array, placed: Array, limit: int) -> Chunk:
    fill = _filler(source, stored, placed.strides)
    return Chunk(stored.nbytes, lambda buffer: fill(address_of(placed), buffer, limit), lambda *_: None)


def _cut_for_device(
    source: Source, stored: Array, placed: Array, driver: Driver, limit: int, pinned: bool
) -> Iterator[Chunk]:
    """With a kernel, an image is in the order of the file. Without one, the host permutes it."""
    in_order = _is_ascending(placed) or strided.kernel_of(driver, pinned) is not None
    boxes = partial(_boxes, limit=limit, halved=not in_order or runs.needs_scratch(_to_image(stored)))
    if not in_order:
        # A part of the file may be scattered all over the device, or the other way round.
        cuts = (stored, placed), in_memory_order(placed, stored)[::-1]
        stored, placed = min(cuts, key=lambda pair: _cost_per_byte(driver, *next(boxes(*pair))))
    for part, place in boxes(stored, placed):
        if not in_order:
            place, part = in_memory_order(place, part)
        yield _to_device(source, part, place, driver, limit, pinned)


def _to_device(
    source: Source, stored: Array, placed: Array, driver: Driver, limit: int, pinned: bool
) -> Chunk:
    offset, nbytes, packed = address_of(stored), stored.nbytes, packed_strides(stored.shape, stored.itemsize)
    walk, dst_shift, src_shift = walks.plan(stored.shape, stored.itemsize, placed.strides, packed)
    on_host: Callable[[int], object]
    if stored.flags.c_contiguous and _is_uncached(source, offset, nbytes):
        src_shift += offset % SECTOR
        on_host = partial(source.reader.read_sectors, offset=offset, nbytes=nbytes)
    else:
        fill, used = _filler(source, stored, packed), nbytes + -nbytes % SECTOR

        def on_host(buffer: int) -> None:
            fill(buffer, buffer + used, limit - used)

    def on_device(stream: int, buffer: int) -> None:
        strided.copy(stream, driver, address_of(placed) + dst_shift, buffer + src_shift, walk, _UP, pinned)

    return Chunk(nbytes, on_host, on_device)


def _filler(source: Source, stored: Array, strides: Shape) -> Callable[[int, int, int], None]:
    """Reads the elements into host memory of these strides, given its address and scratch with its size."""
    walk, file_shift, shift = walks.plan(stored.shape, stored.itemsize, stored.strides, strides)
    reader, offset, nbytes = source.reader, address_of(stored) + file_shift, stored.nbytes
    has_gaps = runs.cost(walk) > nbytes
    uncached = not has_gaps and _is_uncached(source, offset, nbytes)

    def fill(address: int, scratch: int, room: int) -> None:
        if uncached and offset % SECTOR + nbytes <= room:
            reader.read_sectors(scratch, offset, nbytes)
            runs.gather(scratch + offset % SECTOR, address + shift, walk)
        else:
            runs.read(reader, offset, address + shift, walk, scratch, room)

    return fill


def _boxes(stored: Array, placed: Array, limit: int, halved: bool) -> Iterator[tuple[Array, Array]]:
    """Parts that leave a sector of the buffer free; or if `halved`, more than their own size."""
    itemsize, cost = stored.itemsize, runs.cost(_to_image(stored))
    most = min((limit // 2 if halved else limit) - SECTOR, stored.nbytes * limit * _MOST_BUFFERS_READ // cost)
    for key in walks.boxes(stored.shape, packed_strides(stored.shape, itemsize), itemsize, most or 1):
        yield stored[key], placed[key]


def _is_uncached(source: Source, offset: int, nbytes: int) -> bool:
    return source.nbytes >= _SMALLEST_DIRECT and source.reader.is_uncached(offset, nbytes)


def _is_ascending(elements: Array) -> bool:
    """Whether C order walks upwards through memory."""
    strides = [stride for extent, stride in zip(elements.shape, elements.strides, strict=True) if extent > 1]
    return [*strides, 0] == sorted([*strides, 0], reverse=True)


def _to_image(elements: Array) -> Walk:
    """The walk, led by the elements, between them and their image."""
    shape, itemsize = elements.shape, elements.itemsize
    return walks.plan(shape, itemsize, elements.strides, packed_strides(shape, itemsize))[0]


def _cost_per_byte(driver: Driver, stored: Array, placed: Array) -> float:
    placed, stored = in_memory_order(placed, stored)
    return (runs.cost(_to_image(stored)) + strided.cost(driver, _to_image(placed), _UP)) / stored.nbytes
