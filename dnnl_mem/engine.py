"""The engine: one device in one context, and the source of all storages on it."""

from __future__ import annotations

import contextlib
import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dnnl_mem import _checks, _os
from dnnl_mem._checks import ShapeLike
from dnnl_mem.core.handles import EngineHandle, queue_of
from dnnl_mem.core.state import Core
from dnnl_mem.drivers import registry
from dnnl_mem.drivers.base import DeviceInfo, Driver, Kind, NativeHandles, Unique
from dnnl_mem.errors import DeviceLostError, InvalidArgumentError
from dnnl_mem.exchange import dlpack, frameworks
from dnnl_mem.layout import dtypes, host
from dnnl_mem.layout.host import Array, HostData
from dnnl_mem.layout.region import Region
from dnnl_mem.map_manager import MapManager
from dnnl_mem.memory_pool import PointerInfo, Pool
from dnnl_mem.pool import report
from dnnl_mem.pool.pools import Pools
from dnnl_mem.pool.report import BlockInfo, CallSites, Stats
from dnnl_mem.pool.state import PoolState, pool_of
from dnnl_mem.pool.tracing import Timeline
from dnnl_mem.runtime import access, backlog
from dnnl_mem.runtime.lease import Span
from dnnl_mem.storage import MemoryStorage, bind
from dnnl_mem.stream import Stream
from dnnl_mem.transfer.router import Router
from dnnl_mem.view import TensorView, view_of

if TYPE_CHECKING:
    from typing_extensions import CapsuleType

    from dnnl_mem.checkpoint.tensors import FileTensor
    from dnnl_mem.ipc.handle import IpcHandle
    from dnnl_mem.testing import SimulatedDevice

__all__ = ["Engine"]

_DEFAULT_STAGING_LIMIT = 1 << 30
_NATURAL = 0
_new = object.__new__


class Engine(EngineHandle, Unique):
    """A device to allocate memory on.

    `device` is `"level_zero"`, `"cuda"`, `"ascend"`, `"cpu"` or `"sim"`, with an optional `:index`, or a
    `SimulatedDevice`. `None` takes `DNNL_MEM_DEVICE`, else the best device present, a discrete one first,
    with a warning if a better one cannot be used. A named device that is missing raises
    `DeviceNotFoundError`. `staging_limit` caps the pinned bytes held for maps and transfers.
    `share_context` puts this device in another engine's Level Zero context.
    """

    __slots__ = (
        "__weakref__",
        "_core",
        "_info",
        "_map_manager",
        "_open",
        "_service",
        "_shut_down",
        "_total",
    )

    _open: Core | None
    """The engine's own reference to its core, which `close` drops."""
    _core: Callable[[], Core | None]
    _service: Callable[[], Stream | None]
    _shut_down: Callable[[], object]

    def __init__(
        self,
        device: str | DeviceInfo | SimulatedDevice | None = None,
        *,
        staging_limit: int = _DEFAULT_STAGING_LIMIT,
        share_context: Engine | None = None,
    ) -> None:
        staging_limit = _checks.size(staging_limit, "staging_limit")
        share = None
        if share_context is not None:
            _checks.instance(share_context, Engine, "share_context")
            share = share_context._open_core().driver
        self._start(registry.open_device(device, share), staging_limit, None)

    @classmethod
    def from_native(
        cls, backend: str, *, context: int, device: int, driver: int | None = None, owner: object = None
    ) -> Engine:
        """Borrow a framework's context, which we never destroy.

        `owner` is kept alive while we need it. If it refers to the engine, only `close` frees the two.
        """
        _checks.instance(backend, str, "backend")
        context, device = _checks.handle(context, "context"), _checks.handle(device, "device")
        driver = None if driver is None else _checks.handle(driver, "driver")
        engine = cls.__new__(cls)
        module = registry.load(backend.strip().lower())
        engine._start(module.adopt_device(context, device, driver), _DEFAULT_STAGING_LIMIT, owner)
        return engine

    @classmethod
    def from_stream(cls, stream: object) -> Engine:
        """A new engine on the device of a framework's stream, which becomes its service stream.

        `stream` is PyTorch's, on CUDA or XPU, or CuPy's. The caller owns the engine, and the engine keeps the
        stream alive. Does not block. Where an XPU stream has no one command list to borrow, the service
        stream is our own, and the two wait for each other on the host.
        """
        driver, handle = frameworks.open_device_of(stream)
        engine = cls.__new__(cls)
        engine._start(driver, _DEFAULT_STAGING_LIMIT, stream)
        engine._serve_on(handle, stream)
        return engine

    @property
    def info(self) -> DeviceInfo:
        return self._info

    @property
    def native(self) -> NativeHandles:
        """The native `context`, `device` and `driver`, as integers. The engine keeps owning them."""
        return self._remaining_core().driver.native

    @property
    def service_stream(self) -> Stream:
        """The stream that orders work for which no other was named."""
        stream = self._service()
        if stream is None:
            # Held weakly, so that an engine is in no cycle and goes with its last reference.
            stream = Stream._over(self, self._remaining_core().service, False)
            self._service = weakref.ref(stream)
        return stream

    @property
    def map_manager(self) -> MapManager:
        return self._map_manager

    @property
    def default_pool(self) -> Pool:
        """The pool of every kind that `allocate` uses unless given another."""
        return Pool._of(self, self._remaining_core().default_pool)

    @property
    def device_read_only_pool(self) -> Pool:
        """The engine's pool for shared memory that kernels only read."""
        return Pool._of(self, self._remaining_core().read_only_pool)

    def allocate(
        self,
        nbytes: int,
        kind: str = "device",
        *,
        alignment: int = _NATURAL,
        stream: Stream | None = None,
        pool: Pool | None = None,
        shareable: bool = False,
        tag: str | None = None,
        max_nbytes: int | None = None,
    ) -> MemoryStorage:
        """A new storage with undefined contents, which the caller owns. Size 0 gives a null storage.

        The memory may be used at once in the order of `stream`, by default the service stream. `alignment`
        is 0 (at least 64) or a power of two up to 64 KiB. `shareable` allows `export_ipc`; `tag` labels it
        in snapshots and errors. With `max_nbytes` it can `grow` to that size, and has an address even while
        it is empty. Blocks only when the pool has to move or reclaim memory.
        """
        # Inlined for speed. Python compares integers fastest below this bound.
        if (
            type(nbytes) is int
            and 0 < nbytes < 0x3FFFFFFF
            and shareable is False
            and max_nbytes is None
            and (tag is None or type(tag) is str)
            and (alignment is _NATURAL or (type(alignment) is int and alignment in _checks.ALIGNMENTS))
            and (core := self._open) is not None
        ):
            try:
                state = core.default_pool if pool is None else pool._state
                queue = core.service if stream is None else stream._queue
                origin = state.origins[queue][kind]  # type: ignore[index]
                is_plain = origin.core is core and not (
                    state.sleep.asleep or core.pools.observers or core.context.forked
                )
                lease = origin.take(nbytes, alignment) if is_plain else None
            except (KeyError, MemoryError, AttributeError, TypeError):
                lease = None
            if lease is not None and queue is not None:
                storage = _new(MemoryStorage)
                storage._engine = self
                block = lease.block
                storage._span = (lease, block.address, nbytes, False)
                block.tag = tag
                if queue.is_captured():
                    queue.keep_in_graph(lease)
                return storage
        nbytes, alignment = _checks.size(nbytes, "nbytes"), _checks.alignment(alignment)
        asked, shareable = _checks.kind(kind), _checks.flag(shareable, "shareable")
        if tag is not None:
            _checks.instance(tag, str, "tag")
        max_nbytes = _checks.optional_size(max_nbytes, "max_nbytes")
        core = self._open_core()
        state = self._state_of(pool)
        queue = core.service if stream is None else queue_of(core, stream)
        return bind(self, core.allocate(nbytes, asked, state, queue, alignment, shareable, tag, max_nbytes))

    def empty(
        self,
        shape: ShapeLike,
        dtype: DTypeLike,
        kind: str = "device",
        *,
        alignment: int = _NATURAL,
        stream: Stream | None = None,
        pool: Pool | None = None,
        shareable: bool = False,
        tag: str | None = None,
        max_nbytes: int | None = None,
    ) -> TensorView:
        """A contiguous view of new memory with undefined contents. All else is as for `allocate`."""
        resolved = dtypes.resolve(dtype)
        extents = _checks.extents(shape, resolved.itemsize)
        nbytes = math.prod(extents) * resolved.itemsize
        storage = self.allocate(
            nbytes,
            kind,
            alignment=alignment,
            stream=stream,
            pool=pool,
            shareable=shareable,
            tag=tag,
            max_nbytes=max_nbytes,
        )
        span = storage._span
        assert span is not None
        return view_of(self, Region(span[0], span[1], False, resolved, extents), storage, span)

    def wrap(
        self,
        address: SupportsIndex | HostData,
        nbytes: int | None = None,
        *,
        owner: object = None,
        host_accessible: bool = False,
    ) -> MemoryStorage:
        """Borrow `nbytes` at an address, or a contiguous buffer, and detect the kind.

        The buffer, or `owner`, is kept alive for as long as the memory is in use. A raw address that the
        driver does not know is touched only if `host_accessible` vouches for it; but the CPU engine takes
        every address for host memory. An address inside an allocation of ours gives an alias of it. A range
        that overruns its allocation raises `InvalidArgumentError`. It blocks only to try a peer, once.
        """
        core = self._open_core()
        vouched = _checks.flag(host_accessible, "host_accessible")
        if nbytes is not None:
            start, nbytes = _checks.handle(address, "address"), _checks.size(nbytes, "nbytes")
            read_only = frameworks.is_immutable(owner)
            return bind(self, core.addresses.wrap(start, nbytes, owner, vouched, read_only, tensor=owner))
        if isinstance(address, int | np.integer):
            raise TypeError("wrapping an address needs its size: wrap(address, nbytes)")
        array = host.contiguous(address, "wrap")
        start = host.address_of(array) if array.nbytes else 0
        owners, read_only = (host.holder_of(address), owner), not array.flags.writeable
        return bind(self, core.addresses.wrap(start, array.nbytes, owners, True, read_only, tensor=array))

    def pin(self, buffer: HostData) -> MemoryStorage:
        """A host storage over a contiguous buffer, registered in place so that it moves at full speed.

        The storage keeps the buffer alive, and the registration ends with the last reference. Pins may
        overlap or repeat. A buffer that another library has pinned in part raises `UnsupportedError`.
        """
        core, array = self._open_core(), host.contiguous(buffer, "pin")
        return bind(self, core.addresses.pin(array, host.holder_of(buffer)))

    def upload(
        self,
        array: ArrayLike,
        kind: str = "device",
        *,
        stream: Stream | None = None,
        pool: Pool | None = None,
        tag: str | None = None,
    ) -> TensorView:
        """A view of new memory that holds the array's values, contiguous and in native byte order.

        The copy is ordered on `stream`. The array is free to reuse on return; a large one blocks.
        """
        source, _ = host.as_array(array if isinstance(array, bytes) else host.converted(array), "array")
        dtype = dtypes.native(dtypes.checked(source.dtype))
        core = self._open_core()
        queue = core.service if stream is None else queue_of(core, stream)
        access.check_can_wait(queue, "copy from a host array")
        view = self.empty(source.shape, dtype, kind, stream=stream, pool=pool, tag=tag)
        core.router.move(queue, view._region, source, True)
        return view

    def from_dlpack(self, x: dlpack.Producer | CapsuleType, *, stream: Stream | None = None) -> TensorView:
        """A view of a framework's tensor, with no copy, which keeps the tensor's memory alive.

        The producer's queued work is ordered before `stream`, by default the service stream. For a bare
        DLPack capsule of device memory, this blocks until the whole device is idle. What cannot be taken as
        the framework means it raises `BufferError`.
        """
        core = self._open_core()
        queue = core.service if stream is None else queue_of(core, stream)
        return view_of(self, dlpack.import_region(core, x, queue))

    def load_safetensors(
        self,
        path: str | os.PathLike[str] | Mapping[str, FileTensor | Array],
        *,
        kind: str = "device",
        pool: Pool | None = None,
        progress: Callable[[int, int], object] | None = None,
        into: Mapping[str, TensorView] | None = None,
        stream: Stream | None = None,
    ) -> dict[str, TensorView]:
        """Load what `open_safetensors` opens, or any mapping of names to its tensors and arrays. Blocks.

        Each tensor is an allocation of the caller's, made on `stream` and tagged with its name. With `into`,
        only those names are read, into those views, after the work on them and on `stream`.
        `progress(done, total)` gets bytes, on the calling thread. A faulty, unclear or changing checkpoint
        raises `InvalidArgumentError`; if that shows half-way, the views of `into` are left partly written.
        """
        with _os.import_lock:
            from dnnl_mem.checkpoint import loading

        core = self._open_core()
        self._state_of(pool).resolve(_checks.kind(kind))
        queue = None if stream is None else queue_of(core, stream)
        if into is not None:
            if pool is not None or kind != "device":
                raise InvalidArgumentError("a load with `into` allocates nothing; leave out kind and pool")
            return loading.load_into(core, queue, path, into, progress)

        def empty(name: str, nbytes: int, dtype: DTypeLike, shape: tuple[int, ...]) -> TensorView:
            return self.allocate(nbytes, kind, stream=stream, pool=pool, tag=name).view(dtype, shape)

        return loading.load(core, queue or core.service, path, empty, progress)

    def open_ipc(self, handle: IpcHandle) -> MemoryStorage:
        """A storage over the memory that another process exported, valid for as long as it is referenced."""
        with _os.import_lock:
            from dnnl_mem.ipc.importing import open_handle

        return bind(self, open_handle(self._open_core(), handle))

    def pointer_info(self, address: int) -> PointerInfo:
        """Describe an address: of the caller's own allocation, not the pool's segment, when it is ours."""
        address, core = _checks.handle(address, "address"), self._remaining_core()
        if (lease := core.addresses.find(address)) is not None:
            origin, block, state = lease.origin, lease.block, pool_of(lease.origin)
            pool = None if state is None else Pool._of(self, state)
            device = None if origin.kind is Kind.HOST else self.info.name
            return PointerInfo(
                kind=origin.kind, base=block.address, nbytes=block.nbytes, device=device, pool=pool
            )
        if not address or core.pools.contains(address):
            return PointerInfo(kind=Kind.UNKNOWN, base=None, nbytes=None, device=None, pool=None)
        kind, base, nbytes, device, _ = core.driver.query(address)
        return PointerInfo(kind=kind, base=base, nbytes=nbytes, device=device, pool=None)

    def stats(self, kind: str = "device") -> Stats:
        """The totals of one kind over all the engine's pools. Does not block."""
        asked, core = _checks.kind(kind), self._core()
        if core is None:
            return report.stats((), self._total, asked)
        core.context.check_process()
        backlog.reap()
        heaps, resolved = core.pools.heaps(), core.default_pool.resolve_for_stats(asked)
        if resolved is Kind.HOST:
            return report.stats(heaps, self._total, resolved, staging=core.router.staging.reserved)
        return report.stats(heaps, self._total, resolved, available=core.free_memory())

    def snapshot(self) -> list[BlockInfo]:
        """Every allocation that is not free, largest first, with what holds it. Does not block."""
        if (core := self._core()) is None:
            return []
        core.context.check_process()
        holders = [(each.lease, each.role) for each in (*self._map_manager._open(), *core.holders)]
        holders += [(lease, "graph") for lease in access.held_by_graphs()]
        return report.snapshot(core.pools.heaps(), holders)

    def track_call_sites(self, enabled: bool = True) -> None:
        """Start or stop noting the line that makes each allocation, for snapshots, timelines and errors."""
        pools = self._open_core().pools
        others = [observer for observer in pools.observers if not isinstance(observer, CallSites)]
        pools.observers = [CallSites(), *others] if _checks.flag(enabled, "enabled") else others

    @contextlib.contextmanager
    def record_timeline(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Record allocations and frees for the length of a `with` block, into a file that Perfetto opens."""
        pools, staging = self._open_core().pools, self._open_core().router.staging
        with open(os.path.expanduser(path), "w", encoding="utf-8", errors="backslashreplace") as file:
            timeline = Timeline(self.info.name, pools.total, staging.ledger)
            pools.introduce(timeline)
            pools.observers = [*pools.observers, timeline]
            try:
                yield
            finally:
                pools.observers = [observer for observer in pools.observers if observer is not timeline]
                timeline.stop()
                timeline.write(file)

    def trim(self) -> None:
        """Give all idle memory, staging too, back to the driver. Blocks until the work on it has ended."""
        if (core := self._core()) is not None:
            core.context.check_process()
            core.pools.trim()

    def close(self) -> None:
        """Wait for the engine's streams, free its caches, and refuse new storages, streams and pools.

        Those that exist keep working, as do open maps; their memory goes to the driver when they do.
        """
        core = self._open
        if core is None or core.context.forked:
            return
        for queue in core.queues.live():
            if not (queue.borrowed and queue.closed):
                with contextlib.suppress(DeviceLostError):
                    queue.try_wait()
        self._open = None
        self._shut_down()
        core.pools.trim_quietly()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Engine {self.info.name} ({self.info.product}){'' if self._open else ', closed'}>"

    def _start(self, driver: Driver, staging_limit: int, owner: object) -> None:
        backlog.reap()
        self._open = core = Core(driver, staging_limit, frameworks.known_on(driver), owner)
        self._core = weakref.ref(core)
        self._info = driver.info
        self._total = core.pools.total
        self._map_manager = MapManager._of(core)
        self._service = lambda: None
        self._shut_down = core.context.finalize(self, _shut_down, core.pools, core.router)

    def _bind(self, span: Span) -> MemoryStorage:
        return bind(self, span)

    def _serve_on(self, handle: int | None, theirs: object) -> None:
        """Keep the service queue in order with a framework's, on all memory. Only for an unused engine.

        With its native `handle`, the two are one. With none, they wait for each other on the host.
        """
        core = self._open_core()
        if handle is None:
            core.pools.observers = [*core.pools.observers, frameworks.Attached(core.frameworks, theirs)]
        else:
            core.service = core.addresses.service = queue = core.queues.borrow(handle, theirs)
            queue.is_service = True
            core.frameworks.seen.update({core.driver.dialect.stream_number(handle): queue, theirs: queue})

    def _open_core(self) -> Core:
        core = self._open
        return core if core is not None and not core.context.forked else self._usable(core)

    def _remaining_core(self) -> Core:
        return self._usable(self._core())

    def _usable(self, core: Core | None) -> Core:
        if core is None:
            raise InvalidArgumentError(f"this {self.info.name} engine is closed; create a new one")
        core.context.check_process()
        return core

    def _state_of(self, pool: Pool | None) -> PoolState:
        if pool is None:
            return self._open_core().default_pool
        _checks.instance(pool, Pool, "pool")
        if pool._engine is not self or pool._state.closed:
            raise InvalidArgumentError(
                f"{pool!r} is closed or belongs to another engine; use an open pool of this one"
            )
        return pool._state


def _shut_down(pools: Pools, router: Router) -> None:
    pools.context.engine_closed = True
    pools.shut_down()
    router.staging.retire()
    router.scheduler.stop()
