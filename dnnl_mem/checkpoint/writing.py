"""Moving tensors into a file through buffers of a fixed size.

The file is cut at the multiples of that size, not at the ends of tensors. So small tensors share a write, and
a buffer's pages are the file's. Device memory comes down the pipeline, straight into its place in a buffer.

Invariants:

- Each tensor is aligned to its elements, so no cut falls inside one.
- A file that must be written in order goes through one buffer, on the calling thread.
- Filling and writing a window again does no harm, as the pipeline requires.
- Once `write` has ended, no worker touches the file or a tensor.
"""

from __future__ import annotations

import itertools
import operator
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Generic, NamedTuple, TypeVar

from dnnl_mem.checkpoint.output import Output
from dnnl_mem.checkpoint.tensors import FileTensor
from dnnl_mem.core.addresses import Addresses
from dnnl_mem.core.state import Core, core_of
from dnnl_mem.drivers.base import Direction, Driver
from dnnl_mem.layout import dtypes, host, walks
from dnnl_mem.layout.geometry import packed_strides
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.policy import MIB
from dnnl_mem.runtime import ordering
from dnnl_mem.transfer import strided
from dnnl_mem.transfer.chunks import Chunk
from dnnl_mem.transfer.pipeline import new_scratch
from dnnl_mem.transfer.workers import Workers

_OnHost = Array | FileTensor
Source = Region | _OnHost
Placed = tuple[int, Source]
"""An offset in the file, and the tensor that starts there."""
_Report = Callable[[int], object]
_Tensor = TypeVar("_Tensor", bound=Source)

# Either use of ordinary memory comes to 24 MiB, beside the pipeline's 120. Reading files adds the scratch.
_HOST_WORKERS, _HOST_BYTES, _SCRATCH_BYTES = 6, 4 * MIB, MIB
_DOWNLOAD_BYTES = 24 * MIB
_STRIP_COLUMNS, _STRIP_ROWS = 128, 16
_DOWN = Direction.DEVICE_TO_HOST


class _Window(NamedTuple, Generic[_Tensor]):
    """Adjacent bytes of the file that go through one buffer, from `shift` bytes into it."""

    offset: int
    shift: int
    parts: list[tuple[_Tensor, int, int]]
    """Tensors, each with the start and the end of its bytes in the window."""

    @property
    def nbytes(self) -> int:
        return sum(end - start for _, start, end in self.parts)

    def fill(self, copy: Callable[[int, _Tensor, int, int], object], buffer: int) -> None:
        address = buffer + self.shift
        for tensor, start, end in self.parts:
            copy(address, tensor, start, end)
            address += end - start

    def write(self, output: Output, buffer: int) -> None:
        output.write(buffer + self.shift, self.nbytes, self.offset)


def write(output: Output, tensors: list[Placed], report: _Report) -> None:
    """Write tensors after the work on them, and report the size of each part on this thread."""
    on_host: list[tuple[int, _OnHost]] = []
    on_devices: defaultdict[Core, list[tuple[int, Region]]] = defaultdict(list)
    ordering.wait_for_all([each.lease for _, each in tensors if isinstance(each, Region)], writing=False)
    for offset, tensor in tensors:
        if isinstance(tensor, FileTensor):
            on_host.append((offset, tensor))
        elif not isinstance(tensor, Region):
            Addresses.wait_for_array(tensor)
            on_host.append((offset, tensor))
        elif tensor.lease.origin.maps_directly:
            on_host.append((offset, tensor.host_array()))
        else:
            on_devices[core_of(tensor.lease)].append((offset, tensor))
    left: list[Placed] = []
    for core, regions in on_devices.items():
        left += regions if output.in_order else _through_pipeline(output, core, regions, report)
    if output.in_order or any(
        isinstance(each, FileTensor) and each._source.needs_order() for _, each in on_host
    ):
        left += on_host
    elif on_host:
        _on_workers(output, deque(_windows(on_host, _HOST_BYTES)), report)
    if left:
        left.sort(key=operator.itemgetter(0))
        _in_turn(output, deque(_windows(left, _DOWNLOAD_BYTES)), _DOWNLOAD_BYTES, report)
    check_files(tensor for _, tensor in tensors)


def check_files(tensors: Iterable[Source]) -> None:
    """Raise if any of them lies in a file that has been closed, or has changed since it was opened."""
    for reader in dict.fromkeys(each._source.reader for each in tensors if isinstance(each, FileTensor)):
        reader.check_unchanged()


def _windows(tensors: list[tuple[int, _Tensor]], size: int) -> Iterator[_Window[_Tensor]]:
    window: _Window[_Tensor] | None = None
    at = 0
    for offset, tensor in tensors:
        start, nbytes = 0, tensor.nbytes
        while start < nbytes:
            if window is None or at != offset + start or at % size == 0:
                if window is not None:
                    yield window
                at = offset + start
                window = _Window(at, at % size, [])
            end = min(nbytes, start + size - at % size)
            window.parts.append((tensor, start, end))
            at, start = offset + end, end
    if window is not None:
        yield window


def _boxes(array: Array, start: int, end: int) -> Iterator[Array]:
    """The fewest slices that hold, in turn, these bytes of the array's packed image."""
    if end - start == array.nbytes:
        yield array
        return
    row = array.nbytes // len(array)
    while start < end:
        index, within = divmod(start, row)
        if not within and (rows := (end - start) // row):
            yield array[index : index + rows]
            start += rows * row
        else:
            count = min(end - start, row - within)
            yield from _boxes(array[index, ...], within, within + count)
            start += count


def _through_pipeline(
    output: Output, core: Core, regions: list[tuple[int, Region]], report: _Report
) -> list[tuple[int, Region]]:
    """Write what the device can pack by itself, and return the rest."""
    driver, reported = core.driver, 0
    left: list[tuple[int, Region]] = []

    def on_device(window: _Window[Region], stream: int, buffer: int) -> None:
        window.fill(partial(_queue_copy, driver, stream), buffer)

    def cut(size: int, pinned: bool) -> Iterator[Chunk]:
        packable: list[tuple[int, Region]] = []
        for offset, region in regions:
            packs = region.dtype.isnative and (region.dense or strided.kernel_of(driver, pinned) is not None)
            (packable if packs else left).append((offset, region))
        for window in _windows(packable, size):
            yield Chunk(window.nbytes, partial(window.write, output), partial(on_device, window))

    def progress(done: int) -> None:
        nonlocal reported
        more, reported = done - reported, done
        report(more)

    total, leases = sum(region.nbytes for _, region in regions), [region.lease for _, region in regions]
    core.mover.pipeline.run_chunks(cut, total, _DOWN, leases, progress)
    return left


def _queue_copy(driver: Driver, stream: int, address: int, region: Region, start: int, end: int) -> None:
    if region.dense:
        driver.copy(stream, address, region.address + start, end - start, _DOWN)
        return
    for box in _boxes(region.ghost(), start, end):
        packed = packed_strides(box.shape, box.itemsize)
        walk, dst_shift, src_shift = walks.plan(box.shape, box.itemsize, packed, box.strides)
        strided.copy(stream, driver, address + dst_shift, host.address_of(box) + src_shift, walk, _DOWN, True)
        address += box.nbytes


def _download(buffer: Array, address: int, region: Region, start: int, end: int) -> None:
    core, dtype = core_of(region.lease), dtypes.native(region.dtype)
    for box in _boxes(region.ghost(), start, end):
        # If the download is interrupted, its queue keeps this array, and so the buffer.
        image = host.array_at(address, dtype, box.shape, owner=buffer)
        core.mover.download(core.service, image, region.like(box))
        address += box.nbytes


def _copy(buffer: Array, address: int, tensor: Source, start: int, end: int) -> None:
    if isinstance(tensor, Region):
        _download(buffer, address, tensor, start, end)
    elif isinstance(tensor, FileTensor):
        for box in _boxes(tensor._source.ghost(), start, end):
            tensor._source.like(box).read_to(address, _SCRATCH_BYTES)
            address += box.nbytes
    else:
        _copy_array(buffer, address, tensor, start, end)


def _copy_array(buffer: Array, address: int, array: Array, start: int, end: int) -> None:
    if array.flags.c_contiguous and array.dtype.isnative:
        host.move(address, host.address_of(array) + start, end - start)
        return
    for box in _boxes(array, start, end):
        image = host.array_at(address, dtypes.native(array.dtype), box.shape, owner=buffer)
        if box.ndim > 1 and abs(box.strides[-1]) > abs(box.strides[-2]) and box.shape[-2] >= _STRIP_ROWS:
            # NumPy would read a cache line for each element of a long row, and lose it before the next row.
            for first in range(0, box.shape[-1], _STRIP_COLUMNS):
                image[..., first : first + _STRIP_COLUMNS] = box[..., first : first + _STRIP_COLUMNS]
        else:
            image[...] = box
        address += box.nbytes


def _in_turn(output: Output, todo: deque[_Window[_Tensor]], size: int, report: _Report) -> None:
    """Take windows through one buffer until none is left. Other threads may take some too."""
    buffer = new_scratch(size)
    while True:
        try:
            window = todo.popleft()
        except IndexError:
            return
        window.fill(partial(_copy, buffer), host.address_of(buffer))
        window.write(output, host.address_of(buffer))
        report(window.nbytes)


def _on_workers(output: Output, todo: deque[_Window[_OnHost]], report: _Report) -> None:
    """Arrays and files have no engine, and so no pipeline."""
    left, results = len(todo), SimpleQueue[int | Exception]()
    workers = Workers()
    locks: list[threading.Lock] = []

    def work(lock: threading.Lock) -> None:
        with lock:
            try:
                _in_turn(output, todo, _HOST_BYTES, results.put)
            except Exception as error:
                results.put(error)

    def call_off() -> None:
        try:
            todo.clear()
            for lock in locks:
                with lock:
                    pass
        except BaseException:
            call_off()
            raise

    try:
        for send in itertools.islice(workers.senders(), min(_HOST_WORKERS, left // 2)):
            locks.append(threading.Lock())
            send(partial(work, locks[-1]))
        if not locks:
            _in_turn(output, todo, _HOST_BYTES, report)
        for _ in range(left if locks else 0):
            if isinstance(result := results.get(), Exception):
                raise result
            report(result)
    finally:
        call_off()
        # An exception's traceback keeps this frame, and must not keep threads with it.
        del workers
