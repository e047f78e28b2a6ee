"""Moving one transfer's chunks. Each lane is a worker and a buffer, and takes a chunk through both halves.

A thread that runs Python gives the GIL up once a switch interval, and then all who wait for it get it in
turn. Beside such a thread there is a lane for every buffer, and each keeps the GIL through the device's half,
so that it needs the GIL once a chunk. Where the driver can copy the host memory as it is, the calling thread
meanwhile has it do so for large shares.

Invariants:

- A chunk belongs to whoever takes it off the list: lanes from the front, the caller from the back.
- A lane holds its lock for as long as it has a chunk, and waits for its own device work.
- A worker's task is one chunk, so transfers that share the workers all move on.
- Once `run` has ended, no worker touches a buffer, a queue or a chunk's memory.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

import attrs

from dnnl_mem._interrupts import to_the_end
from dnnl_mem.pool.policy import MIB
from dnnl_mem.runtime.queue import Queue
from dnnl_mem.transfer import contention
from dnnl_mem.transfer.cutter import Chunk
from dnnl_mem.transfer.workers import Sender

T = TypeVar("T")

DirectCopy = Callable[[int, int, int], object]
"""Queues part of a transfer with no buffer: called with a stream, a host address and a size."""

# The driver alone is about as fast as all the lanes, so a share of less than half lets both end together.
_SHARE = 0.4
# Less than the first, the driver has copied before lanes could start and end. More than the second keeps
# Ctrl-C waiting, and the lanes too if the GIL comes free.
_ALONE_BYTES, _LARGEST_SHARE = 128 * MIB, 256 * MIB
# Cutting holds the GIL, which the lanes need, so it stays only this many chunks ahead of them.
_CHUNKS_AHEAD = 64


@attrs.define(eq=False)
class _Lane:
    send: Sender
    buffer: int
    queue: Queue | None
    lock: threading.Lock


class Lanes:
    """One transfer. It has `queues` if an end is on a device, and `width` lanes while the GIL is free."""

    def __init__(
        self,
        queues: Sequence[Queue],
        downwards: bool,
        senders: Iterator[Sender],
        buffers: Iterator[int],
        width: int,
        contended: bool,
        report: Callable[[int], object],
    ) -> None:
        self._queues, self._downwards, self._report = queues, downwards, report
        self._senders, self._buffers, self._width = senders, buffers, width
        self._contended = contended
        self._todo: deque[Chunk] = deque()
        self._left = 0
        self._lanes: list[_Lane] = []
        self._idle: list[_Lane] = []
        # From the lanes: the size of a chunk that has moved, an error, or a lane that has found no chunk.
        self._results: SimpleQueue[int | Exception | _Lane] = SimpleQueue()
        self._watch = contention.Watch()

    def run(self, chunks: Iterator[Chunk], direct: DirectCopy | None) -> None:
        try:
            while self._advance(chunks, direct):
                pass
            if self._contended:
                self._watch.judge()
        finally:
            to_the_end(self._call_off)

    def _advance(self, chunks: Iterator[Chunk], direct: DirectCopy | None) -> bool:
        """Take the calling thread's next step, and return whether there was one."""
        if self._contended and direct is not None:
            for chunk in chunks:
                self._add(chunk)
            if share := self._take_share():
                self._copy_directly(share, direct)
                return True
        # Cutting a chunk may allocate the memory that it goes to.
        if len(self._todo) < _CHUNKS_AHEAD and self._results.empty():
            if (cut := self._keeping_gil(partial(next, chunks, None))) is not None:
                self._add(cut)
                self._wake_lane()
                return True
        if not self._left and self._results.empty():
            return False
        self._collect()
        return True

    def _add(self, chunk: Chunk) -> None:
        self._left += chunk.nbytes
        self._todo.append(chunk)

    def _collect(self) -> None:
        result = self._results.get()
        if isinstance(result, Exception):
            try:
                raise result
            finally:
                del result
        if isinstance(result, _Lane):
            self._idle.append(result)
            if self._todo:
                self._wake_lane()
            return
        self._note_done(result)
        if not self._contended and self._watch.finds_contention():
            self._contended = True
            self._wake_all()

    def _note_done(self, nbytes: int) -> None:
        self._left -= nbytes
        self._report(nbytes)

    def _take_share(self) -> list[Chunk]:
        waiting = [chunk.nbytes for chunk in self._todo.copy()]
        if (total := sum(waiting)) > _ALONE_BYTES:
            waiting = waiting[: min(int(total * _SHARE), _LARGEST_SHARE) // waiting[0]]
        share = list(itertools.islice(iter(partial(_take, self._todo.pop), None), len(waiting)))
        self._wake_all()
        return share

    def _copy_directly(self, share: list[Chunk], direct: DirectCopy) -> None:
        nbytes, queue = sum(chunk.nbytes for chunk in share), self._queues[0]
        direct(queue.handle, share[-1].address, nbytes)
        self._keeping_gil(queue.wait)
        if not self._lanes:
            self._watch.step()
        self._note_done(nbytes)

    def _wake_all(self) -> None:
        for _ in range(len(self._todo)):
            if not self._wake_lane():
                return

    def _wake_lane(self) -> bool:
        if not self._idle and (self._contended or len(self._lanes) < self._width or not self._lanes):
            self._add_lane()
        if woken := bool(self._idle):
            lane = self._idle.pop()
            lane.send(partial(self._step, lane))
        return woken

    def _add_lane(self) -> None:
        send = next(self._senders, None) if self._width else None
        if (send or not self._lanes) and (buffer := next(self._buffers, None)) is not None:
            # The first queue is the caller's.
            queues = self._queues[1:]
            queue = queues[len(self._lanes) % len(queues)] if queues else None
            self._lanes.append(lane := _Lane(send or _on_this_thread, buffer, queue, threading.Lock()))
            self._idle.append(lane)

    def _step(self, lane: _Lane) -> None:
        with lane.lock:
            try:
                if (chunk := _take(self._todo.popleft)) is not None:
                    self._move(chunk, lane)
                    self._watch.step()
                    self._results.put(chunk.nbytes)
            except Exception as error:
                self._todo.clear()
                self._results.put(error)
                return
        if self._todo and lane.send is not _on_this_thread:
            lane.send(partial(self._step, lane))
        else:
            self._results.put(lane)

    def _move(self, chunk: Chunk, lane: _Lane) -> None:
        if not self._downwards:
            chunk.on_host(lane.buffer)
        if chunk.on_device is not None:
            self._keeping_gil(partial(_move_on_device, chunk, lane))
        if self._downwards:
            chunk.on_host(lane.buffer)

    def _keeping_gil(self, calls: Callable[[], T]) -> T:
        if self._contended and self._queues:
            return self._queues[0].context.driver.keep_gil(calls)
        return calls()

    def _call_off(self) -> None:
        """Stop the lanes, each at most a chunk from its end."""
        self._todo.clear()
        for lane in self._lanes:
            with lane.lock:
                lane.queue = None
        # A traceback, or a lane that has yet to start, keeps this object, and must not keep memory with it.
        self._queues, self._lanes, self._idle, self._results = (), [], [], SimpleQueue()
        self._buffers = self._senders = iter(())
        self._report = bool


def _move_on_device(chunk: Chunk, lane: _Lane) -> None:
    assert chunk.on_device is not None and lane.queue is not None
    chunk.on_device(lane.queue.handle, lane.buffer)
    # The queue holds only a few short copies, so the wait need not be interruptible.
    lane.queue.is_idle(None)


def _on_this_thread(task: Callable[[], object]) -> None:
    task()


def _take(pop: Callable[[], Chunk]) -> Chunk | None:
    try:
        return pop()
    except IndexError:
        return None
