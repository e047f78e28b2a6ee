"""A tensor's elements in a file or an array, as the end from which a transfer reads.

Invariants:

- Elements bound for host memory are read in place where they can be, and the buffer is then only scratch.
  Otherwise the scratch is what their image leaves of the buffer.
- An uncached range is read in whole sectors, and travels on from where it then lies in the buffer.
- A range with gaps is read through the page cache: other processes are likely to want the gaps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from dnnl_mem.checkpoint import runs
from dnnl_mem.checkpoint.page_cache import SECTOR
from dnnl_mem.checkpoint.reader import Reader
from dnnl_mem.layout import dtypes, walks
from dnnl_mem.layout.dtypes import DType
from dnnl_mem.layout.geometry import Shape, in_memory_order, is_packed, reach
from dnnl_mem.layout.host import Array, address_of, array_at, keeping_packing, move
from dnnl_mem.pool.pools import new_array
from dnnl_mem.transfer.cutter import cut
from dnnl_mem.transfer.ends import Box, End, Half, HostEnd, Image, to_image
from dnnl_mem.transfer.scheduler import new_scratch

# Smaller tensors gain more from the page cache's reading ahead than they lose by its copy.
_SMALLEST_DIRECT = 256 << 10
# A sparse chunk reads about this many buffers' worth, so that workers share the job and Ctrl-C gets in.
_MOST_BUFFERS_READ = 4
# The thread that cuts limits a cached load's speed, so it asks the page cache once for this many buffers.
_CACHED_RUN = 8
_SCRATCH_BYTES = 4 << 20


class Source(End):
    """Elements in a file. `address` is the offset of element 0. A transfer's buffers hold whole sectors."""

    rank = 2
    reads_in_place = True

    def __init__(
        self, reader: Reader, offset: int, dtype: DType, shape: Shape, strides: Shape | None = None
    ) -> None:
        super().__init__(offset, dtype, shape, strides)
        self.reader = reader

    def like(self, part: Array) -> Source:
        """The elements of a view of our ghost."""
        offset, strides = address_of(part), None if part.flags.c_contiguous else part.strides
        dtype = dtypes.of_part(self.dtype, offset - self.address, part.shape, part.strides)
        return Source(self.reader, offset, dtype, part.shape, strides)

    def read_to(self, address: int, scratch_bytes: int) -> None:
        """Read the elements, packed, into host memory on this thread."""
        scratch = new_scratch(scratch_bytes)
        for chunk in cut([(HostEnd(address, self.dtype, self.shape), self)], scratch_bytes, False):
            chunk.on_host(address_of(scratch))

    def read(self, dtype: DType) -> Array:
        """Read the elements into a new array on this thread."""
        array = keeping_packing(new_array(self.shape, dtype))
        self.read_to(address_of(array), _SCRATCH_BYTES)
        return array

    def total_cost(self) -> int:
        return self.nbytes if self.strides is None else self.cost(self.ghost())

    def is_uncached(self) -> bool:
        return self.strides is None and self._is_uncached(self.address, self.nbytes)

    def needs_order(self) -> bool:
        if not (self.reader.is_streamed and self.nbytes):
            return False
        low, high = reach(self.shape, self.ghost().strides, self.dtype.itemsize)
        return self.reader.needs_order(self.address + low, high - low)

    def cut_bytes(self, limit: int, filling: bool, into: int | None) -> Iterator[tuple[int, int, int, Half]]:
        offset, end, cached_end = self.address, self.address + self.nbytes, 0
        while left := end - offset:
            uncached = False
            if offset >= cached_end:
                uncached, ahead = self._is_uncached(offset, min(limit, left)), min(_CACHED_RUN * limit, left)
                if not uncached and ahead > limit and not self._is_uncached(offset, ahead):
                    cached_end = offset + ahead
            shift = offset % SECTOR if uncached else 0
            nbytes, target = min(limit - shift, left), into and into + offset - self.address
            yield offset, nbytes, shift, partial(self._read_bytes, offset, nbytes, uncached, target)
            offset += nbytes

    def most_bytes(self, elements: Array, limit: int, permuted: bool) -> int:
        """Leave a sector of the buffer free, and also half of the buffer if the read needs scratch."""
        walk = to_image(elements)
        room = (limit // 2 if permuted or runs.needs_scratch(walk) else limit) - SECTOR
        return min(room, elements.nbytes * limit * _MOST_BUFFERS_READ // runs.cost(walk))

    def shift(self, box: Box, nbytes: int, limit: int) -> int:
        in_sectors = is_packed(box.shape, box.strides, box.itemsize) and self._is_uncached(
            box.address, nbytes
        )
        return box.address % SECTOR if in_sectors else 0

    def cost(self, elements: Array) -> int:
        return runs.cost(to_image(in_memory_order(elements, elements)[0]))

    def fill(self, box: Box, image: Image) -> Half:
        read, shift = self._reading(box, image.strides, image.nbytes), image.shift
        used = 0 if is_packed(box.shape, box.strides, box.itemsize) else image.nbytes + -image.nbytes % SECTOR
        return lambda buffer: read(buffer + shift, buffer + used, image.limit - used)

    def fill_in_place(self, box: Box, target: Box, image: Image) -> Half:
        read = self._reading(box, target.strides, image.nbytes)
        return lambda buffer: read(target.address, buffer, image.limit)

    def _read_bytes(self, offset: int, nbytes: int, uncached: bool, target: int | None, buffer: int) -> None:
        if not uncached:
            self.reader.read_to(target or buffer, offset, nbytes)
            return
        self.reader.read_sectors(buffer, offset, nbytes)
        if target is not None:
            move(target, buffer + offset % SECTOR, nbytes)

    def _reading(self, box: Box, strides: Shape, nbytes: int) -> Callable[[int, int, int], None]:
        """A function that reads the box into memory with these strides, given its address and scratch."""
        walk, file_shift, shift = walks.plan(box.shape, box.itemsize, box.strides, strides)
        reader, offset = self.reader, box.address + file_shift
        uncached = (not walk.shape or runs.cost(walk) <= nbytes) and self._is_uncached(offset, nbytes)

        def read(address: int, scratch: int, room: int) -> None:
            if not (uncached and offset % SECTOR + nbytes <= room):
                runs.read(reader, offset, address + shift, walk, scratch, room)
                return
            reader.read_sectors(scratch, offset, nbytes)
            if walk.shape or scratch + offset % SECTOR != address:
                runs.gather(scratch + offset % SECTOR, address + shift, walk)

        return read

    def _is_uncached(self, offset: int, nbytes: int) -> bool:
        return self.nbytes >= _SMALLEST_DIRECT and self.reader.is_uncached(offset, nbytes)


class ArraySource(HostEnd):
    """An array, with the calls of a `Source`. It fills host memory, of native byte order, in one copy."""

    reads_in_place = True
    reader = None

    def __init__(self, array: Array) -> None:
        strides = None if array.flags.c_contiguous else array.strides
        super().__init__(address_of(array), array.dtype, array.shape, strides)
        self.array = array

    def like(self, part: Array) -> ArraySource:
        return ArraySource(array_at(address_of(part), self.dtype, part.shape, part.strides, self.array))

    def read(self, dtype: DType) -> Array:
        array = new_array(self.shape, dtypes.native(self.dtype))
        array[...] = self.array
        return array.view(dtype)

    def total_cost(self) -> int:
        return self.nbytes

    def is_uncached(self) -> bool:
        return False

    def needs_order(self) -> bool:
        return False

    def cut_bytes(self, limit: int, filling: bool, into: int | None) -> Iterator[tuple[int, int, int, Half]]:
        for address, nbytes, shift, half in super().cut_bytes(limit, filling, into):
            if into is not None:
                half = partial(_move_past_buffer, into + address - self.address, address, nbytes)
            yield address, nbytes, shift, half

    def fill_in_place(self, box: Box, target: Box, image: Image) -> Half:
        placed = image._replace(shift=0, strides=target.strides, dtype=dtypes.native(self.dtype))
        fill = self.fill(box, placed)
        return lambda _: fill(target.address)


def _move_past_buffer(dst: int, src: int, nbytes: int, buffer: int) -> None:
    move(dst, src, nbytes)


def check_files(tensors: Iterable[object]) -> None:
    """Raise if a source among them is in a file that has been closed, or has changed since it was opened."""
    for reader in dict.fromkeys(each.reader for each in tensors if isinstance(each, Source)):
        reader.check_unchanged()
