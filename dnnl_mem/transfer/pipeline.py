"""Moving pageable memory and files at the speed of the link.

One thread copies about a fifth as fast as the link moves, so the work is cut into chunks and spread over
lanes. A lane is a thread, a queue and two pinned buffers: while the device reads or writes one buffer, the
thread fills or empties the other.

Invariants:

- The caller has waited for all other work on the memory, and runs a lane itself. A run therefore ends even
  if no worker ever turns up, which is what makes nested and concurrent runs safe.
- However a run ends, each lane's queue keeps its buffers and the run's memory until its work has ended.
- Workers are daemon threads that hold nothing between runs.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue

from dnnl_mem.drivers.base import Direction
from dnnl_mem.pool.arena import round_up
from dnnl_mem.pool.policy import MIB
from dnnl_mem.runtime import fork
from dnnl_mem.runtime.context import release
from dnnl_mem.runtime.lease import Lease
from dnnl_mem.runtime.queue import Queue, Queues
from dnnl_mem.transfer.staging import Staging

HostCopy = Callable[[int, int, int], object]
"""Moves bytes between a buffer and the host side: called with the buffer's address, an offset and a size."""
Stretch = tuple[int, int, HostCopy]
"""A device address, a size, and the host side that goes with them."""
_Chunk = tuple[int, int, int, HostCopy]

MEMORY_LANES = 8
FILE_LANES = 12
_BUFFER_BYTES = 4 * MIB
_SMALLEST_CHUNK = MIB
_SMALLEST_BUFFER = 64 << 10
_PAGE = 4096


def from_memory(address: int) -> HostCopy:
    return lambda buffer, offset, nbytes: ctypes.memmove(buffer, address + offset, nbytes)


def into_memory(address: int) -> HostCopy:
    return lambda buffer, offset, nbytes: ctypes.memmove(address + offset, buffer, nbytes)


class Workers:
    """Threads that start on first need and end with `stop`."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        fork.watch(self)

    def offer(self, task: Callable[[], None], count: int) -> None:
        """Let up to `count` threads run `task`."""
        while len(self._threads) < count:
            thread = threading.Thread(
                target=_work, args=(self._tasks,), name="dnnl_mem-pipeline", daemon=True
            )
            try:
                thread.start()
            except RuntimeError:
                break
            self._threads.append(thread)
        for _ in range(min(count, len(self._threads))):
            self._tasks.put(task)

    def stop(self) -> None:
        if self._threads:
            tasks, self._tasks, self._threads = self._tasks, SimpleQueue(), []
            tasks.put(None)

    def _after_fork(self) -> None:
        self._tasks, self._threads = SimpleQueue(), []


def _work(tasks: SimpleQueue[Callable[[], None] | None]) -> None:
    while (task := tasks.get()) is not None:
        task()
        del task
    tasks.put(None)


class Run:
    """Chunks shared out among threads, until they are used up or one thread fails."""

    def __init__(
        self, lane: Callable[[Iterator[_Chunk]], None], progress: Callable[[int], object] | None
    ) -> None:
        self._chunks: SimpleQueue[_Chunk | None] = SimpleQueue()
        self._progress = progress
        self._done = 0
        self._lane: Callable[[Iterator[_Chunk]], None] | None = lane
        self._cpus = os.sched_getaffinity(0)
        self._errors: list[BaseException] = []
        self._busy: list[threading.Lock] = []
        self._sizes_done: list[int] = []

    def execute(self, chunks: Iterable[_Chunk], workers: Workers, helpers: int) -> None:
        """Feed the helpers, then run a lane. `chunks` and `progress` run on this thread only."""
        assert self._lane is not None
        try:
            workers.offer(self._help, helpers)
            for chunk in chunks:
                self._chunks.put(chunk)
                self._report()
            self._chunks.put(None)
            self._lane(self._share(reporting=True))
        finally:
            # A helper that starts later finds no lane, so those in `_busy` are all there is to wait for.
            self._lane = None
            self._chunks.put(None)
            self._progress = None
            self._join()
        if self._errors:
            raise self._errors.pop(0)

    def _join(self) -> None:
        try:
            for busy in self._busy.copy():
                with busy:
                    pass
        except BaseException:
            # A helper is at most a chunk from its end, and the caller is about to let go of the memory.
            self._join()
            raise

    def _help(self) -> None:
        busy = threading.Lock()
        with busy:
            self._busy.append(busy)
            if (lane := self._lane) is None:
                return
            try:
                if os.sched_getaffinity(0) != self._cpus:
                    os.sched_setaffinity(0, self._cpus)
                lane(self._share(reporting=False))
            except BaseException as error:
                if not self._errors:
                    self._errors.append(error)
            del lane

    def _share(self, reporting: bool) -> Iterator[_Chunk]:
        while self._lane is not None and not self._errors:
            if (chunk := self._chunks.get()) is None:
                self._chunks.put(None)
                return
            yield chunk
            self._sizes_done.append(chunk[2])
            if reporting:
                self._report()

    def _report(self) -> None:
        if self._progress is not None and self._sizes_done:
            while self._sizes_done:
                self._done += self._sizes_done.pop()
            self._progress(self._done)


class Pipeline:
    def __init__(self, queues: Queues, staging: Staging) -> None:
        self._queues = queues
        self._staging = staging
        self._workers = Workers()
        self._idle_queues: list[Queue] = []

    def run(
        self,
        stretches: Iterable[Stretch],
        total: int,
        direction: Direction | None,
        keepsakes: Sequence[object],
        lanes: int = MEMORY_LANES,
        progress: Callable[[int], object] | None = None,
    ) -> None:
        """Move the stretches, `total` bytes in all, which `keepsakes` keep alive, and block until done.

        The first are under way while later ones are produced.
        With no direction their addresses are host-accessible, and stand in for the buffers.
        """
        lanes = max(1, min(lanes, len(os.sched_getaffinity(0)), total // _SMALLEST_CHUNK))
        lane: Callable[[Iterator[_Chunk]], None] = partial(_direct_lane, keepsakes)
        step = _BUFFER_BYTES
        if direction is not None:
            budget = self._staging.pipeline_limit // 2
            lanes = max(1, min(lanes, budget // _SMALLEST_CHUNK))
            size = max(_SMALLEST_BUFFER, min(_BUFFER_BYTES, budget // lanes // _PAGE * _PAGE))
            step = min(size, max(_SMALLEST_CHUNK, round_up(total // (2 * lanes), _PAGE)))
            lane = partial(self._staged_lane, direction, size, keepsakes)
        chunks = (
            (address + offset, offset, min(step, nbytes - offset), host_copy)
            for address, nbytes, host_copy in stretches
            for offset in range(0, nbytes, step)
        )
        try:
            Run(lane, progress).execute(chunks, self._workers, lanes - 1)
        finally:
            if self._queues.context.unattended:
                self.stop()

    def stop(self) -> None:
        self._workers.stop()
        self._idle_queues.clear()

    def _staged_lane(
        self, direction: Direction, size: int, keepsakes: Sequence[object], chunks: Iterator[_Chunk]
    ) -> None:
        try:
            queue = self._idle_queues.pop()
        except IndexError:
            queue = self._queues.create()
        buffers: list[object] = []
        try:
            addresses = [self._buffer(size, buffers) for _ in range(2)]
            (_upload if direction is Direction.HOST_TO_DEVICE else _download)(queue, addresses, chunks)
        except BaseException:
            queue.keep((*keepsakes, *buffers))
            release(queue.is_idle, None)
            raise
        finally:
            # An exception's traceback keeps this frame, and must not keep pinned memory with it.
            buffers.clear()
            self._idle_queues.append(queue)

    def _buffer(self, size: int, buffers: list[object]) -> int:
        lease: Lease | None = self._staging.take_for_pipeline(size)
        if lease is not None:
            buffers.append(lease)
            return lease.block.address
        pageable = ctypes.create_string_buffer(size)
        buffers.append(pageable)
        return ctypes.addressof(pageable)


def _direct_lane(keepsakes: Sequence[object], chunks: Iterator[_Chunk]) -> None:
    for address, offset, nbytes, host_copy in chunks:
        host_copy(address, offset, nbytes)


# A lane's queue holds only its own short copies, so these waits need not be interruptible.


def _upload(queue: Queue, buffers: list[int], chunks: Iterator[_Chunk]) -> None:
    driver, in_flight = queue.context.driver, False
    for address, offset, nbytes, host_copy in chunks:
        host_copy(buffers[0], offset, nbytes)
        if in_flight:
            driver.synchronize(queue.handle, None)
        driver.copy(queue.handle, address, buffers[0], nbytes, Direction.HOST_TO_DEVICE)
        in_flight = True
        buffers.reverse()
    queue.is_idle(None)


def _download(queue: Queue, buffers: list[int], chunks: Iterator[_Chunk]) -> None:
    driver = queue.context.driver
    empty_previous = None
    for address, offset, nbytes, host_copy in chunks:
        driver.copy(queue.handle, buffers[0], address, nbytes, Direction.DEVICE_TO_HOST)
        if empty_previous is not None:
            empty_previous()
        queue.is_idle(None)
        empty_previous = partial(host_copy, buffers[0], offset, nbytes)
        buffers.reverse()
    if empty_previous is not None:
        empty_previous()
