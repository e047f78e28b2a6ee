"""The engine: one device in one context, and the source of all storages on it."""

from __future__ import annotations

import contextlib
import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

import dnnl_mem as dm
from dnnl_mem import _checks, _os
from dnnl_mem._checks import ShapeLike
from dnnl_mem.core.handles import EngineHandle, queue_of
from dnnl_mem.core.state import Core
from dnnl_mem.drivers import registry
from dnnl_mem.drivers.base import DeviceInfo, Driver, Kind, NativeHandles, Unique
from dnnl_mem.errors import DeviceLostError, InvalidArgumentError
from dnnl_mem.exchange import dlpack, frameworks
from dnnl_mem.exchange.capsule import CapsuleType
from dnnl_mem.exchange.dlpack import SupportsDLPack
from dnnl_mem.layout import dtypes, host
from dnnl_mem.layout.dtypes import DTypeLike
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

__all__ = ["Engine"]

_DEFAULT_STAGING_LIMIT = 1 << 30
_NATURAL = 0
_new = object.__new__


class Engine(EngineHandle, Unique):
    """One device in one context, and the source of all memory on it. There is no global engine."""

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
        device: str | DeviceInfo | dm.testing.SimulatedDevice | None = None,
        *,
        staging_limit: int = _DEFAULT_STAGING_LIMIT,
        share_context: Engine | None = None,
    ) -> None:
        """Open a device.

        `device` is `"level_zero"`, `"cuda"`, `"ascend"`, `"cpu"` or `"sim"`, with an optional `:index`; or a
        `DeviceInfo` or a `SimulatedDevice`. A named device that is missing raises `DeviceNotFoundError`.
        `None` takes `DNNL_MEM_DEVICE`, or else the first of `devices()`, with a warning if a better one
        cannot be used. `staging_limit` caps the pinned bytes held for maps and transfers; past it they use
        ordinary memory. `share_context` puts this device in another engine's Level Zero context.

        Examples:
            >>> with dm.Engine("cpu") as cpu:
            ...     cpu.info.backend
            'cpu'
        """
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
        """A new engine, which the caller owns, in a framework's context, which we never destroy.

        The handles are those of `NativeHandles`. `owner` is kept alive while we need it. If it refers to the
        engine, only `close` frees the two.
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
        """What the device is, and what it can do."""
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
        """The list of this engine's open maps."""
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

        The memory may be used at once in the order of `stream`, by default the service stream. `kind` is a
        `Kind` or its name. `alignment` is 0, which gives at least 64, or a power of two up to 64 KiB.
        `shareable` allows `export_ipc`, and `tag` labels the memory in snapshots and errors. With
        `max_nbytes` it can `grow` to that size, and has an address even while it is empty. Blocks only when
        the pool has to move or reclaim memory.

        Examples:
            >>> storage = engine.allocate(4096, alignment=256, tag="scratch")
            >>> storage.nbytes, storage.data_handle % 256
            (4096, 0)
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
        """A contiguous view of new memory with undefined contents. All else is as for `allocate`.

        Examples:
            >>> engine.empty((2, 3), np.float32).strides
            (12, 4)
        """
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
        """A storage that borrows `nbytes` at an address, or a contiguous buffer. Its kind is detected.

        The buffer, or `owner`, is kept alive for as long as the memory is in use. A raw address that the
        driver does not know is touched only if `host_accessible` vouches for it; but the CPU engine takes
        every address for host memory. An address inside an allocation of ours gives an alias of it. A range
        that overruns its allocation raises `InvalidArgumentError`. It blocks only for the first use of
        another device's memory.

        An owner may keep the storage or a view in turn, and is still collected. Its finalizer then runs after
        the work on the memory, if it had the finalizer when the memory was first declared or exported. Where
        that would take a wait for the whole device, or for a borrowed Level Zero list, only `close` frees it.
        Python's collector cannot look into an array or a tensor, so an owner that keeps one of those over its
        own memory lives until you remove it.

        Examples:
            >>> array = np.zeros(4, np.uint8)
            >>> with engine.wrap(array).map() as mapped:
            ...     mapped[0] = 7
            >>> array.tolist()
            [7, 0, 0, 0]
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

        The caller owns the storage, which keeps the buffer alive. The registration ends with the last
        reference. Pins may overlap or repeat. A buffer that another library has pinned in part raises
        `UnsupportedError`. Does not block.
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

        `array` may also be a torch tensor on the CPU. The caller owns the view. The copy is ordered on
        `stream`, and blocks when `Stream.copy` would. The array is free to reuse on return.

        Examples:
            >>> engine.upload(np.arange(4)[::-1]).download()
            array([3, 2, 1, 0])
        """
        source, _ = host.as_array(array if isinstance(array, bytes) else host.converted(array), "array")
        dtype = dtypes.native(dtypes.checked(source.dtype))
        core = self._open_core()
        queue = core.service if stream is None else queue_of(core, stream)
        access.check_can_wait(queue, "copy from a host array")
        view = self.empty(source.shape, dtype, kind, stream=stream, pool=pool, tag=tag)
        core.router.move(queue, view._region, source, True)
        return view

    def from_dlpack(self, x: SupportsDLPack | CapsuleType, *, stream: Stream | None = None) -> TensorView:
        """A view of a framework's tensor, with no copy, which keeps the tensor's memory alive.

        The producer's queued work is ordered before `stream`, by default the service stream. A bare DLPack
        capsule names no stream, so for one of device memory this blocks until the whole device is idle. The
        arrays of JAX and TensorFlow are immutable, so their views are read-only, as is an address that is
        wrapped with one as its `owner`. Any other legacy capsule is writable.

        These raise `BufferError`:

        - a tensor that is on neither the engine's device nor the host, or of a type narrower than a byte;
        - a torch tensor with a lazy conjugate or negative flag: call `resolve_conj()` or `resolve_neg()`
          first;
        - one whose storage has been freed or shrunk;
        - a wrapper with no bytes of its own, such as a `DTensor`: import its `to_local()`.

        Examples:
            >>> engine.from_dlpack(np.ones((2, 3), np.float32).T).strides
            (4, 12)
        """
        core = self._open_core()
        queue = core.service if stream is None else queue_of(core, stream)
        return view_of(self, dlpack.import_region(core, x, queue))

    def load_safetensors(
        self,
        path: str | os.PathLike[str] | Mapping[str, dm.FileTensor | Array],
        *,
        kind: str = "device",
        pool: Pool | None = None,
        progress: Callable[[int, int], object] | None = None,
        into: Mapping[str, TensorView] | None = None,
        stream: Stream | None = None,
    ) -> dict[str, TensorView]:
        """Load what `open_safetensors` opens, or any mapping of names to its tensors and to arrays. Blocks.

        Each tensor is a writable allocation of the caller's, made on `stream`, tagged with its name and
        independent of the file. The load waits for that stream alone. `progress(done, total)` gets bytes, on
        the calling thread. Every header is checked before any memory is taken, and a load that fails leaves
        nothing allocated. Errors are as for `open_safetensors`.

        With `into`, only those names are read, into those views, after the work on them and on `stream`. They
        may be of any kind and strides. Nothing is allocated, so `kind` and `pool` are refused. So are, before
        anything moves:

        - a missing name; another shape, dtype or byte order; a file that is closed or has changed;
        - a view that is read-only, asleep or another engine's, or is mapped (`MapError`);
        - views that share memory, if their tensors differ in a shared byte. Comparing them reads both, on one
          thread.

        If a file fails half-way, `progress` raises or Ctrl-C comes, the views are left partly written, and
        nothing is still writing to them.

        Examples:
            >>> dm.save_safetensors("model.safetensors", {"bias": np.arange(3)})
            >>> weights = engine.load_safetensors("model.safetensors")
            >>> weights["bias"].download()
            array([0, 1, 2])
            >>> engine.load_safetensors({"bias": np.full(3, 7)}, into=weights)["bias"].download()
            array([7, 7, 7])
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

    def open_ipc(self, handle: dm.IpcHandle) -> MemoryStorage:
        """A storage over the memory that another process exported, valid for as long as it is referenced.

        The caller owns the storage. Opening a handle again, or in the exporting engine, gives an alias.
        Blocks until the exporter has answered, which takes the same time at any size. It raises:

        - `InvalidArgumentError` if the handle is stale, damaged or from another backend;
        - `UnsupportedError` if the exporter is another user, or the device cannot open that memory. Another
          device's memory opens only if both devices are visible, and can copy directly;
        - `DriverError` if the exporter does not answer in 5 seconds, descriptors run out, or a driver call
          fails.
        """
        with _os.import_lock:
            from dnnl_mem.ipc.importing import open_handle

        return bind(self, open_handle(self._open_core(), handle))

    def pointer_info(self, address: int) -> PointerInfo:
        """Describe an address. Does not block.

        For our own memory it describes the caller's allocation, not the pool's segment.

        Examples:
            >>> storage = engine.allocate(1000)
            >>> engine.pointer_info(storage.data_handle + 10).nbytes
            1000
        """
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
        """The totals of one kind over all the engine's pools. Does not block.

        Examples:
            >>> storage = engine.allocate(1000)
            >>> engine.stats().requested
            1000
        """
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
        """Every allocation that is not free, largest first, with what holds it. Does not block.

        Examples:
            >>> storage = engine.allocate(1000, tag="weights")
            >>> [(block.tag, block.held_by) for block in engine.snapshot()]
            [('weights', ('storage',))]
        """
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
        """Record allocations and frees for the length of a `with` block, into a file that Perfetto opens.

        Each allocation is a span named by its tag, beside the requested and reserved bytes of each kind and
        the bytes of staging. The file, in the Trace Event format, is written when the block ends, even by an
        error.

        Examples:
            >>> with engine.record_timeline("memory.json"):
            ...     layers = [engine.allocate(1 << 20, tag=f"layer {n}") for n in range(8)]
        """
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
