"""In-order queues of work, and events that mark a point in one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Protocol, Self

import numpy as np

import dnnl_mem as dm
from dnnl_mem import _checks
from dnnl_mem.core import copying
from dnnl_mem.core.handles import EventHandle, Operand, StreamHandle, open_core, require_same_engine
from dnnl_mem.core.state import Core, core_of
from dnnl_mem.drivers.base import CapturedError, Unique
from dnnl_mem.errors import DeviceLostError, InvalidArgumentError
from dnnl_mem.layout.host import HostData, Indices
from dnnl_mem.pool.pools import Pools
from dnnl_mem.runtime import access, backlog
from dnnl_mem.runtime.backlog import WAIT_SLICE_SECONDS, Backlog
from dnnl_mem.runtime.context import Context, release
from dnnl_mem.runtime.queue import Queue
from dnnl_mem.storage import MemoryStorage
from dnnl_mem.transfer import private
from dnnl_mem.transfer.staging import Staging
from dnnl_mem.view import TensorView

__all__ = ["Event", "Stream"]

_new = object.__new__


class FrameworkStream(Protocol):
    """A framework's stream that has `__cuda_stream__`."""

    def __cuda_stream__(self) -> tuple[int, int]:
        """The protocol's version, and the native handle."""


class Event(EventHandle, Unique):
    """A point in a stream's work, from `Stream.record` or `Event.from_native`."""

    __slots__ = ("__weakref__", "_backlog", "_context", "_handle", "_owner", "_ticket", "_timed")

    _context: Context
    _handle: int
    _backlog: Backlog | None
    """`None` for a borrowed event, which has no ticket either."""
    _ticket: int
    _owner: object
    _timed: bool
    """Whether it may have a time. Of a borrowed event, only the driver knows."""

    def __init__(self, *_: object) -> None:
        raise TypeError("an Event is made by stream.record() or Event.from_native()")

    @classmethod
    def from_native(cls, engine: dm.Engine, handle: int, *, owner: object = None) -> Event:
        """Borrow a framework's event, which we never record, reset or destroy. Does not block.

        It must outlive this object and the streams' waits for it: pass what keeps it alive as `owner`. It
        must have been recorded, and not during a graph capture.
        """
        handle, context = _checks.handle(handle, "handle"), open_core(engine).context
        if not handle:
            raise InvalidArgumentError("the event's handle is null; record it before asking for its handle")
        event = cls.__new__(cls)
        event._context, event._handle = context, context.driver.adopt_event(handle)
        event._backlog, event._timed = None, True
        event._owner = owner
        context.finalize(event, release, context.driver.disown_event, event._handle)
        return event

    @property
    def native(self) -> int:
        """The native handle: a `CUevent`, a `ze_event_handle_t` or an `aclrtEvent`.

        This object owns it, so keep the object until the work that waits for it has ended. Do not record,
        signal or reset it.
        """
        self._context.check_process()
        return self._context.driver.native_event(self._handle)

    def done(self) -> bool:
        """Whether the work before the event has ended. Does not block."""
        return self._reached(0.0)

    def wait(self) -> None:
        """Block until the work before the event has ended."""
        while not self._reached(WAIT_SLICE_SECONDS):
            pass

    def seconds_since(self, start: Event) -> float:
        """The device's time from `start` to this event, negative if this came first. Blocks for both.

        Both must belong to one engine, and have been recorded with `timing=True`.
        """
        _checks.instance(start, Event, "start")
        if start._context is not self._context:
            raise InvalidArgumentError(f"{start!r} belongs to another engine; time two events of one")
        if not (start._timed and self._timed):
            raise InvalidArgumentError("an event has no time; record both with timing=True")
        self.wait()
        start.wait()
        return self._context.driver.seconds_between(start._handle, self._handle)

    def __repr__(self) -> str:
        where = "borrowed" if self._backlog is None else f"on stream {self._backlog.stream:#x}"
        return f"<Event {where} of {self._context.driver.info.name}>"

    def _reached(self, timeout: float) -> bool:
        self._context.check_process()
        if not self._context.driver.synchronize_event(self._handle, timeout):
            return False
        if self._backlog is not None:
            self._backlog.advance(self._ticket)
        return True


class Stream(StreamHandle, Unique):
    """An in-order queue of work on an engine.

    Queued work keeps its memory alive. The order of *data* between two streams is the caller's to set, with
    `wait_for`.

    While a framework captures the stream into a graph, copies and fills between storages join that graph,
    which keeps their memory alive. What would wait, or involve a host array, raises `UnsupportedError`.
    """

    __slots__ = ("__weakref__", "_core", "_engine", "_let_go", "_queue")

    _engine: dm.Engine
    _core: Core
    _queue: Queue | None
    _let_go: Callable[[], object] | None

    def __init__(self, engine: dm.Engine, *, priority: str = "normal") -> None:
        """Make a new queue. A `priority` of `"high"` or `"low"` is a hint, which a driver may ignore."""
        core = open_core(engine)
        self._attach(engine, core.queues.create(_checks.priority(priority)), True)

    @classmethod
    def from_native(cls, engine: dm.Engine, handle: int | FrameworkStream, *, owner: object = None) -> Stream:
        """Borrow a framework's in-order queue, which we never destroy.

        We may use it even after its memory is dropped: pass what keeps it alive as `owner`, or `close` this
        stream before destroying it. If `owner` refers to this stream, only `close` frees the two.
        On CUDA, `handle` may be a framework's stream that has `__cuda_stream__`, which is then an owner too.
        """
        core = open_core(engine)
        if (protocol := core.driver.dialect.stream_protocol) and (ask := getattr(handle, protocol, None)):
            owner, (_, handle) = (owner, handle), ask()
        queue = core.queues.borrow(_checks.handle(handle, "handle"), owner)
        return cls._over(engine, queue, queue.borrowed)

    @property
    def engine(self) -> dm.Engine:
        """The engine that it belongs to."""
        return self._engine

    @property
    def native(self) -> int:
        """The native handle: a `CUstream`, an immediate command list or an `aclrtStream`."""
        return self._open_queue().expose()

    @property
    def __cuda_stream__(self) -> Callable[[], tuple[int, int]]:
        """Only on CUDA: the method through which other libraries take this stream, which we go on owning."""
        if self._open_queue().context.driver.dialect.stream_protocol != "__cuda_stream__":
            raise AttributeError("__cuda_stream__")
        return lambda: (0, self.native)

    def copy(
        self, dst: MemoryStorage | TensorView | HostData, src: MemoryStorage | TensorView | HostData
    ) -> None:
        """Do `dst[...] = src` between storages, views, arrays and buffers. It never casts or broadcasts.

        Sizes must be equal, and so must dtypes and shapes where both sides have them. A buffer of numbers
        wider than a byte counts as an array, and any other is just bytes. Byte order is converted. The gaps
        of a strided `dst` are never touched, and the padding of a structured dtype is written in a view but
        not in a host array.

        The two sides may overlap, and `src` is then read as it was before the call. It goes through scratch
        memory of its own size, which a captured graph keeps. That comes from the default pool, or from the
        source's while the default one sleeps. Overlap is found by address, so two mappings of one file count
        as separate memory.

        Between storages and views of this engine the copy is queued, and blocks only if it is strided and no
        kernel serves. An array of up to 1 MiB on its way to the device is copied to staging, while
        `staging_limit` has room, and that does not block either. All other copies block: those with a host
        array, with another engine, or between byte orders. So a host array is always filled, or free to
        reuse, on return. An array is never checked against open maps, but the copy waits for our work on one
        that is also pinned or wrapped.

        Examples:
            >>> stream, row = engine.service_stream, engine.empty(4, np.int64)
            >>> stream.copy(row, np.arange(4))
            >>> stream.copy(row[1:], row[:-1])
            >>> row.download()
            array([0, 0, 1, 2])
        """
        queue = self._queue or self._open_queue()
        if type(dst) is TensorView:
            if type(src) is TensorView:
                if private.copy(queue, dst._region, src._region):
                    return
            elif type(src) is np.ndarray and private.move(queue, self._core.router, dst._region, src, True):
                return
        copying.copy(self._core, self._open_queue(), dst, src)

    def copy_rows(
        self,
        dst: TensorView | HostData,
        src: TensorView | HostData,
        *,
        dst_rows: Indices | None = None,
        src_rows: Indices | None = None,
    ) -> None:
        """Do `dst[dst_rows] = src[src_rows]` between views or NumPy arrays, moving only those rows.

        `None` means all rows. Indices follow NumPy's rules, so they may have any shape, the source is
        broadcast, and the last wins where `dst_rows` repeats a row. Overlap and blocking are as for `copy`.

        Examples:
            >>> table = engine.upload(np.arange(6).reshape(3, 2))
            >>> engine.service_stream.copy_rows(table, table, dst_rows=[0, 2], src_rows=[2, 0])
            >>> table.download().tolist()
            [[4, 5], [2, 3], [0, 1]]
        """
        queue = self._open_queue()
        copying.copy_rows(self._core, queue, dst, src, dst_rows, src_rows)

    def fill(self, dst: MemoryStorage | TensorView, pattern: object) -> None:
        """Queue a fill, which blocks only for strided host memory that no kernel reaches.

        A storage takes an int from 0 to 255, bytes whose length divides its size, or a NumPy scalar. A view
        takes a value that its dtype can hold, and its gaps are left alone.

        Examples:
            >>> row = engine.upload(np.zeros(4, np.int64))
            >>> engine.service_stream.fill(row[::2], 7)
            >>> row.download()
            array([7, 0, 7, 0])
        """
        queue = self._open_queue()
        copying.fill(self._core, queue, dst, pattern)

    def using(self, *memory: MemoryStorage | TensorView) -> contextlib.AbstractContextManager[int]:
        """A `with` block in which to launch one's own kernels on this memory. It yields the native queue.

        It does `use_on(self)` for each, and keeps them alive and awake to the end of the block. Where the
        driver's queues take one thread at a time, our other threads stay off this one. It blocks for another
        thread's block on such a queue, and may block on memory that a framework or a host array has.

        Examples:
            >>> stream, x = dm.Stream(engine), engine.empty(1024, np.float32)
            >>> with stream.using(x) as queue:
            ...     queue == stream.native  # launch here, with queue and x.data_handle
            True
        """
        queue, leases = self._open_queue(), []
        for each in memory:
            if not isinstance(each, Operand):
                raise TypeError(f"using takes storages and views, not {type(each).__name__}")
            lease = each._region.lease
            if lease.origin.core is not self._core:
                require_same_engine(self._core, core_of(lease))
            lease.check_alive()
            leases.append(lease)
        return access.using(queue, leases)

    def use_all_allocations(self) -> None:
        """Do `use_on(self)` for every live allocation of the engine. Does not block.

        For a foreign kernel that reaches memory through pointers we cannot see: Unified Runtime's
        indirect-access tracking. Later allocations are not affected.
        """
        queue = self._open_queue()
        access.declare_all(queue, self._core.addresses.live_leases())

    def record(self, *, timing: bool = False) -> Event:
        """An event, which the caller owns, that is done when the work so far has ended. Does not block.

        With `timing` it notes the device's time, for `Event.seconds_since`.

        Examples:
            >>> stream, storage = engine.service_stream, engine.allocate(1 << 20)
            >>> start = stream.record(timing=True)
            >>> stream.fill(storage, 0)
            >>> stream.record(timing=True).seconds_since(start) >= 0
            True
        """
        queue, event = self._open_queue(), _new(Event)
        event._timed = timing is not False and _checks.flag(timing, "timing")
        event._context = context = queue.context
        event._backlog, event._ticket = queue.backlog, next(queue.backlog.tickets)
        try:
            event._handle = context.driver.record(queue.handle, event._timed)
        except CapturedError:
            raise CapturedError.of(queue.handle, "record an event on it") from None
        context.finalize(event, release, context.driver.release_event, event._handle)
        return event

    def wait_for(self, other: Event | Stream) -> None:
        """Order this stream's later work after an event, or after another stream's work so far.

        Does not block, unless `other` belongs to another engine, or only this stream is being captured.

        Examples:
            >>> producer, consumer = dm.Stream(engine), dm.Stream(engine)
            >>> a, b = engine.empty(2, np.int64), engine.empty(2, np.int64)
            >>> producer.fill(a, 3)
            >>> consumer.wait_for(producer)
            >>> consumer.copy(b, a)
            >>> b.download()
            array([3, 3])
        """
        queue = self._open_queue()
        if not isinstance(other, Event | Stream):
            raise TypeError(f"wait_for takes an Event or a Stream, not {type(other).__name__}")
        if isinstance(other, Stream) and other._engine is self._engine:
            queue.wait_for(other._open_queue())
        elif isinstance(other, Event) and other._context is queue.context:
            access.wait_for_event(queue, other, other._handle, is_borrowed=other._backlog is None)
        else:
            other.wait()

    def done(self) -> bool:
        """Whether the work queued so far has ended. Does not block."""
        return self._open_queue().backlog.synchronize(0.0)

    def wait(self) -> None:
        """Block until the work queued so far has ended. Ctrl-C interrupts it."""
        self._open_queue().wait()
        backlog.reap()

    def close(self) -> None:
        """Wait for the stream, then drop this reference to it. Storages allocated on it stay usable.

        After this a borrowed queue is never touched again. The service stream only waits, and stays open.
        During a capture it raises `UnsupportedError`, unless the stream was borrowed within that capture.
        """
        queue = self._queue
        if queue is None or queue.context.forked:
            return
        with contextlib.suppress(DeviceLostError):
            queue.wait_to_close()
        if self._let_go is not None:
            if queue.borrowed:
                queue.leave()
            self._let_go()
            queue.hand_back()
        if self is not self._engine._service():
            self._queue = None
            with contextlib.suppress(AttributeError):
                del self._core

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        queue, device = self._queue, self._engine.info.name
        if queue is None:
            return f"<Stream on {device}, closed>"
        role = ", service" if queue is self._core.service else ", borrowed" if queue.borrowed else ""
        return f"<Stream {queue.handle:#x} on {device}{role}>"

    @classmethod
    def _over(cls, engine: dm.Engine, queue: Queue, responsible: bool) -> Stream:
        stream = cls.__new__(cls)
        stream._attach(engine, queue, responsible)
        return stream

    def _attach(self, engine: dm.Engine, queue: Queue, responsible: bool) -> None:
        """`responsible`: no other `Stream` stands for this queue, so its caches end with this one."""
        self._engine = engine
        self._core = core = engine._remaining_core()
        self._queue = queue
        self._let_go = (
            core.context.finalize(self, _let_go, core.pools, core.router.staging, queue)
            if responsible
            else None
        )

    def _open_queue(self) -> Queue:
        queue = self._queue
        if queue is None:
            raise InvalidArgumentError("this stream is closed; create a new one")
        if queue.context.forked:
            queue.context.check_process()
        return queue


def _let_go(pools: Pools, staging: Staging, queue: Queue) -> None:
    queue.closed = True
    queue.let_go_later()
    if queue.borrowed:
        staging.forget(queue)
    pools.retire(queue)
