"""Moving tensors into a file, which is an end of the transfer.

The file is cut at the multiples of the buffers' size, not at the ends of tensors. So small tensors share a
write, and a buffer's pages are the file's. Device memory comes straight into its place in a buffer.

Invariants:

- The caller has passed the gate with every tensor.
- A file that must be written in order goes through one buffer, on the calling thread.
- Once `write` has ended, no worker touches the file or a tensor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from mmap import PAGESIZE
from operator import itemgetter

from dnnl_mem.checkpoint.output import Output
from dnnl_mem.checkpoint.source import Source, check_files
from dnnl_mem.core.state import Core, core_of
from dnnl_mem.drivers.base import Direction
from dnnl_mem.layout import dtypes, geometry, host
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.policy import MIB
from dnnl_mem.transfer import strided
from dnnl_mem.transfer.cutter import Chunk, cut
from dnnl_mem.transfer.ends import Box, End, Half, HostEnd, Image, end_of
from dnnl_mem.transfer.scheduler import Scheduler

Tensor = Region | Array | Source
Placed = tuple[int, Tensor]
"""An offset in the file, and the tensor that starts there."""

_SCRATCH_BYTES = MIB


class _FilePart(End):
    """A tensor's place in the file. It moves nothing itself: `_writes` joins its chunks and writes them."""

    rank = 3

    def cut_bytes(self, limit: int, filling: bool, into: int | None) -> Iterator[tuple[int, int, int, Half]]:
        end = self.address + self.nbytes
        for start in range(self.address // limit * limit, end, limit):
            offset = max(start, self.address)
            yield offset, min(start + limit, end) - offset, offset - start, bool

    def most_bytes(self, elements: Array, limit: int, permuted: bool) -> int:
        return max(limit - PAGESIZE, limit // 2)

    def shift(self, box: Box, nbytes: int, limit: int) -> int:
        return next(
            box.address % unit for unit in (limit, PAGESIZE, 1) if box.address % unit + nbytes <= limit
        )

    def drain(self, box: Box, image: Image) -> Half:
        return bool


class _Indirect(End):
    """A tensor that cannot go straight to a buffer. The host packs each part by a separate transfer."""

    rank = 1

    def __init__(self, tensor: Region | Source) -> None:
        layout = tensor.ghost()
        # Giving strides even to packed elements makes the cutter cut between elements, as `_pack` needs.
        super().__init__(host.address_of(layout), dtypes.native(tensor.dtype), layout.shape, layout.strides)
        self._tensor = tensor

    def fill(self, box: Box, image: Image) -> Half:
        return lambda buffer: self._pack(geometry.ghost(*box), buffer, image.shift)

    def _pack(self, part: Array, buffer: int, shift: int) -> None:
        if isinstance(tensor := self._tensor, Source):
            tensor.like(part).read_to(buffer + shift, _SCRATCH_BYTES)
            return
        # If the download is interrupted, its queue keeps this array, and so the buffer.
        image = host.array_at(buffer + shift, self.dtype, part.shape, owner=buffer)
        core = core_of(tensor.lease)
        core.router.move(core.service, tensor.like(part), image, False)


def write(output: Output, tensors: list[Placed], report: Callable[[int], object]) -> None:
    """Write the tensors, and report the size of each part on this thread."""
    files = [each for _, each in tensors if isinstance(each, Source)]
    reads_in_order = any(each.needs_order() for each in files)
    on_devices: defaultdict[Core, list[tuple[int, Region]]] = defaultdict(list)
    on_host: list[tuple[int, End]] = []
    in_order: list[tuple[int, End]] = []
    for offset, tensor in tensors:
        if isinstance(tensor, Region) and not tensor.lease.origin.maps_directly:
            on_devices[core_of(tensor.lease)].append((offset, tensor))
        else:
            (in_order if output.in_order or reads_in_order else on_host).append((offset, _on_host(tensor)))

    def from_device(core: Core, limit: int, pinned: bool) -> Iterator[Chunk]:
        ends: list[tuple[int, End]] = []
        for offset, region in on_devices[core]:
            if region.dtype.isnative and (region.dense or strided.kernel_of(core.driver, pinned)):
                ends.append((offset, end_of(region)))
            else:
                in_order.append((offset, _Indirect(region)))
        return _writes(output, ends, limit, pinned)

    for core, regions in on_devices.items():
        if output.in_order:
            in_order += [(offset, _Indirect(region)) for offset, region in regions]
        else:
            total, cutter = sum(region.nbytes for _, region in regions), partial(from_device, core)
            core.router.scheduler.run(cutter, total, Direction.DEVICE_TO_HOST, regions, report)
    for ends in filter(None, (on_host, in_order)):
        total, cutter = sum(end.nbytes for _, end in ends), partial(_writes, output, ends)
        Scheduler().run(cutter, total, None, (), report, from_disk=lambda: True, in_order=ends is in_order)
    check_files(files)


def _on_host(tensor: Tensor) -> End:
    if isinstance(tensor, Source):
        return _Indirect(tensor)
    return end_of(tensor, on_host=True) if isinstance(tensor, Region) else HostEnd.of(tensor)


def _writes(output: Output, ends: list[tuple[int, End]], limit: int, pinned: bool) -> Iterator[Chunk]:
    """A chunk for each run of chunks that lie end to end, both in the file and in a buffer."""
    ends.sort(key=itemgetter(0))
    pairs = ((_FilePart(offset, dtypes.native(end.dtype), end.shape), end) for offset, end in ends)
    run: list[Chunk] = []
    for chunk in cut(pairs, limit, pinned):
        last = run[-1] if run else chunk
        if run and not chunk.address - last.address == chunk.shift - last.shift == last.nbytes:
            yield _joined(output, run)
            run = []
        run.append(chunk)
    if run:
        yield _joined(output, run)


def _joined(output: Output, run: list[Chunk]) -> Chunk:
    first, nbytes = run[0], sum(chunk.nbytes for chunk in run)

    def on_host(buffer: int) -> None:
        for chunk in run:
            chunk.on_host(buffer)
        output.write(buffer + first.shift, nbytes, first.address)

    def on_device(stream: int, buffer: int) -> None:
        for half in filter(None, (chunk.on_device for chunk in run)):
            half(stream, buffer)

    return first._replace(nbytes=nbytes, on_host=on_host, on_device=first.on_device and on_device)
