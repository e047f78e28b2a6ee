"""The bases of the public classes, through which the layers below, and the classes themselves, reach them."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from dnnl_mem.core.state import Core
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.layout.region import Region
from dnnl_mem.runtime.queue import Queue


class EngineHandle:
    """The base of `Engine`."""

    __slots__ = ()

    def _open_core(self) -> Core:
        raise NotImplementedError


class StreamHandle:
    """The base of `Stream`."""

    __slots__ = ()

    def _open_queue(self) -> Queue:
        raise NotImplementedError


class EventHandle:
    """The base of `Event`."""

    __slots__ = ()

    def wait(self) -> None:
        raise NotImplementedError


class Operand:
    """The base of `MemoryStorage` and `TensorView`."""

    __slots__ = ()

    _typed: ClassVar[bool]
    """Whether its dtype and shape are meant, or it is only bytes."""

    if TYPE_CHECKING:

        @property
        def _region(self) -> Region:
            """This object's elements. Raises if it is closed."""


def open_core(engine: object) -> Core:
    """The core of an open `Engine`."""
    if not isinstance(engine, EngineHandle):
        raise TypeError(f"engine must be an Engine, not {type(engine).__name__}")
    return engine._open_core()


def queue_of(core: Core, stream: object) -> Queue:
    """The queue behind an open `Stream` of this engine."""
    if not isinstance(stream, StreamHandle):
        raise TypeError(f"stream must be a Stream, not {type(stream).__name__}")
    queue = stream._open_queue()
    if queue.peers is not core.queues:
        raise InvalidArgumentError(f"{stream!r} belongs to another engine; use a stream of this one")
    return queue


def queue_after(core: Core, stream: object, after: object) -> Queue:
    """The queue for a map or download that is to wait for an `Event` alone."""
    if not isinstance(after, EventHandle):
        raise TypeError(f"after must be an Event, not {type(after).__name__}")
    core.context.check_process()
    return core.side_queue if stream is None else queue_of(core, stream)


def require_same_engine(of_stream: Core, of_memory: Core) -> None:
    if of_memory is not of_stream:
        raise InvalidArgumentError(
            f"the memory belongs to another engine (on {of_memory.driver.info.name}) than this stream "
            f"(on {of_stream.driver.info.name}); use a stream of the storage's own engine"
        )
