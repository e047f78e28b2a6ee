"""Moving one transfer's chunks through lanes, each of which is a buffer that carries a chunk at a time.

Workers take the host's half of each chunk. The calling thread takes the device's, since handing the GIL from
worker to worker for those calls costs more than the calls do.

That changes beside a thread that runs Python. It gives the GIL up once a switch interval, and then all who
wait for it get it in turn. So each lane gets a worker of its own, which takes both halves and needs the GIL
once a chunk. Where the driver can copy the host memory as it is, the caller also has it copy large shares.

Invariants:

- A chunk belongs to whoever takes it off the list: lanes from the front, the caller from the back.
- A lane is in one place at a time: idle, with a worker, on a queue, or among the results.
- Once `run` has ended, no worker touches a buffer, a queue or a chunk's memory.
"""

from __future__ import annotations

import itertools
import operator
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
# Workers that take chunks for themselves must not run out while the caller waits for the GIL.
_CHUNKS_AHEAD = 64
_LANES_PER_WORKER = 2


@attrs.define(eq=False)
class _Lane:
    number: int
    buffer: int
    chunk: Chunk | None = None
    lock: threading.Lock = attrs.Factory(threading.Lock)
    """Held by a worker while it touches the chunk."""


class Lanes:
    """One transfer. It has `queues` if an end is on a device, and `width` workers while the GIL is free."""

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
        self._workers: list[Sender] = []
        self._todo: deque[Chunk] = deque()
        self._left = 0
        self._lanes: list[_Lane] = []
        self._idle: list[_Lane] = []
        # Each queue has one copy at most, so that while the caller waits for one, the next is running.
        self._in_flight: deque[tuple[Queue, _Lane]] = deque()
        self._next_queue: Iterator[Queue] = itertools.cycle(queues)
        # From the workers: a lane that they have finished with, the size of a whole chunk, or an error.
        self._results: SimpleQueue[_Lane | int | Exception] = SimpleQueue()
        self._watch = contention.Watch()

    def run(self, chunks: Iterator[Chunk], direct: DirectCopy | None) -> None:
        expected = self._contended
        try:
            while self._advance(chunks, direct):
                pass
            if expected:
                self._watch.judge()
        finally:
            to_the_end(self._call_off)

    def _advance(self, chunks: Iterator[Chunk], direct: DirectCopy | None) -> bool:
        """Take the calling thread's next step, and return whether there was one."""
        if self._contended and self._results.empty() and self._run_ahead(chunks, direct):
            pass
        elif (self._todo or self._cut(chunks)) and (lane := self._free_lane()) is not None:
            self._start(lane)
        elif self._in_flight and self._results.empty():
            self._after_device(self._land())
        elif self._left or not self._results.empty():
            self._collect()
        else:
            return False
        return True

    def _cut(self, chunks: Iterator[Chunk]) -> bool:
        if (chunk := next(chunks, None)) is not None:
            self._left += chunk.nbytes
            self._todo.append(chunk)
        return chunk is not None

    def _free_lane(self) -> _Lane | None:
        most = len(self._todo) if self._contended else _LANES_PER_WORKER * (self._width or 1)
        if len(self._lanes) - len(self._idle) >= most:
            return None
        if self._idle:
            return self._idle.pop()
        if (buffer := next(self._buffers, None)) is None:
            return None
        self._lanes.append(lane := _Lane(len(self._lanes), buffer))
        return lane

    def _start(self, lane: _Lane) -> None:
        if self._contended:
            self._send(lane, self._move_whole)
        elif self._downwards:
            lane.chunk = self._todo.popleft()
            self._launch(lane)
        else:
            lane.chunk = self._todo.popleft()
            self._send(lane, self._move_on_host)

    def _collect(self) -> None:
        result = self._results.get()
        if isinstance(result, Exception):
            try:
                raise result
            finally:
                del result
        if isinstance(result, int):
            self._note_done(result)
        elif result.chunk is None or result.chunk.on_device is None or self._downwards:
            self._free(result)
        else:
            self._launch(result)

    def _launch(self, lane: _Lane) -> None:
        assert lane.chunk is not None and lane.chunk.on_device is not None
        landed = self._land() if len(self._in_flight) == len(self._queues) else None
        queue = next(self._next_queue)
        self._keeping_gil(lane.chunk.on_device, queue.handle, lane.buffer)
        self._in_flight.append((queue, lane))
        if landed is not None:
            self._after_device(landed)

    def _land(self) -> _Lane:
        # The queue holds only a short copy, so the wait need not be interruptible.
        queue, lane = self._in_flight.popleft()
        self._keeping_gil(queue.is_idle, None)
        return lane

    def _after_device(self, lane: _Lane) -> None:
        self._send(lane, self._move_on_host) if self._downwards else self._free(lane)

    def _free(self, lane: _Lane) -> None:
        chunk, lane.chunk = lane.chunk, None
        self._idle.append(lane)
        if chunk is not None:
            self._note_done(chunk.nbytes)
            self._contended = self._contended or self._watch.finds_contention()

    def _note_done(self, nbytes: int) -> None:
        self._left -= nbytes
        self._report(nbytes)

    def _run_ahead(self, chunks: Iterator[Chunk], direct: DirectCopy | None) -> bool:
        """Beside a busy thread, cut chunks for the workers, or copy a share. Say if there was any to do."""
        if direct is None or self._in_flight:
            return len(self._todo) < _CHUNKS_AHEAD and self._cut(chunks)
        while self._cut(chunks):
            pass
        waiting = [chunk.nbytes for chunk in self._todo.copy()]
        if (total := sum(waiting)) > _ALONE_BYTES:
            waiting = waiting[: min(int(total * _SHARE), _LARGEST_SHARE) // waiting[0]]
        share = list(itertools.islice(iter(partial(_take, self._todo.pop), None), len(waiting)))
        for _ in range(len(self._todo)):
            if (lane := self._free_lane()) is not None:
                self._start(lane)
        if nbytes := sum(chunk.nbytes for chunk in share):
            direct(self._queues[0].handle, share[-1].address, nbytes)
            self._keeping_gil(self._queues[0].wait)
            if not self._lanes:
                self._watch.step()
            self._note_done(nbytes)
        return bool(share)

    def _send(self, lane: _Lane, move: Callable[[_Lane], bool]) -> None:
        number = lane.number if self._contended else lane.number % (self._width or 1)
        if self._width and number >= len(self._workers):
            self._workers += itertools.islice(self._senders, 1)
        send = self._workers[number % len(self._workers)] if self._workers else operator.call
        send(partial(self._on_worker, lane, move, send))

    def _on_worker(self, lane: _Lane, move: Callable[[_Lane], bool], send: Sender) -> None:
        with lane.lock:
            try:
                goes_on = move(lane) and send is not operator.call
            except Exception as error:
                self._results.put(error)
                return
        # A task is one chunk, so that all the transfers which share a worker move on.
        send(partial(self._on_worker, lane, move, send)) if goes_on else self._results.put(lane)

    def _move_on_host(self, lane: _Lane) -> bool:
        if (chunk := lane.chunk) is not None:
            chunk.on_host(lane.buffer)
        return False

    def _move_whole(self, lane: _Lane) -> bool:
        """Move the next chunk, and return whether more are waiting."""
        if (chunk := _take(self._todo.popleft)) is None:
            return False
        if not self._downwards:
            chunk.on_host(lane.buffer)
        if chunk.on_device is not None:
            # The first queue is for the caller's shares.
            queue = self._queues[1 + lane.number % (len(self._queues) - 1)]
            self._keeping_gil(chunk.on_device, queue.handle, lane.buffer)
            self._keeping_gil(queue.is_idle, None)
        if self._downwards:
            chunk.on_host(lane.buffer)
        self._watch.step()
        self._results.put(chunk.nbytes)
        return bool(self._todo)

    def _keeping_gil(self, call: Callable[..., T], *args: object) -> T:
        if self._contended and self._queues:
            return self._queues[0].context.driver.keep_gil(partial(call, *args))
        return call(*args)

    def _call_off(self) -> None:
        """Stop the workers, each at most a chunk from its end."""
        self._todo.clear()
        for lane in self._lanes:
            lane.chunk = None
        for lane in self._lanes:
            with lane.lock:
                pass
        # A traceback, or a task that has yet to start, keeps this object, and must not keep memory with it.
        self._queues, self._results, self._report = (), SimpleQueue(), bool
        self._buffers = self._senders = self._next_queue = iter(())
        self._in_flight.clear()
        self._lanes, self._idle = [], []


def _take(pop: Callable[[], Chunk]) -> Chunk | None:
    try:
        return pop()
    except IndexError:
        return None
