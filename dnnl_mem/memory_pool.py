"""Pools of one's own, and the answer to `Engine.pointer_info`."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Self

import attrs

import dnnl_mem as dm
from dnnl_mem import _checks
from dnnl_mem._caller import warn
from dnnl_mem.core import sleeping
from dnnl_mem.core.handles import open_core
from dnnl_mem.drivers.base import Kind, Unique
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.pool import report
from dnnl_mem.pool.report import Stats
from dnnl_mem.pool.state import PoolState, Settings

__all__ = ["PointerInfo", "Pool"]


class Pool(Unique):
    """A cache of driver memory, for `engine.allocate(..., pool=pool)`. Its blocks keep it alive."""

    __slots__ = ("__weakref__", "_engine", "_state")

    def __init__(
        self,
        engine: dm.Engine,
        *,
        max_poolable: int | None = None,
        min_slab: int | None = None,
        capacity: int | None = None,
        max_idle: int | None = None,
        limit: int | None = None,
        zero_init: bool = False,
        device_read_only: bool = False,
        virtual_memory: bool | None = None,
        options: Mapping[str, object] | None = None,
    ) -> None:
        """Make a pool. A setting that is left out comes from `DNNL_MEM_POOL`, or else from our defaults.

        - `limit`: the most that the pool ever holds, all kinds together. Past it comes `OutOfMemoryError`.
        - `max_idle`: the most that is kept in empty segments and pages, all kinds together. By default there
          is no cap.
        - `zero_init`: each allocation is zeroed, in the order of its stream, and so is what a sleep discards.
        - `virtual_memory`: whether device memory grows by movable pages, where the driver has them. By
          default it does on CUDA and the simulated device, unless `limit` is under 32 MiB.
        - `max_poolable`: larger requests go straight to the driver and back, so 0 turns pooling off. By
          default there is no maximum, except that it is 0 for shared memory that the host may not touch while
          the device runs.
        - `min_slab`: the least that is taken from the driver at a time. By default it is 2 MiB, and for
          device memory more as the pool grows.
        - `capacity`: how many empty segments are kept of each size and kind. By default all are, until
          growing would take the pool past 1.18 times its peak in use.
        - `device_read_only`: tells the driver that kernels only read the pool's shared memory.
        - `options`: for the driver, which checks them. Ascend takes `memory_type` and `module_id`.

        `max_poolable`, `min_slab` and `capacity` select segments, and so are refused with
        `virtual_memory=True`.

        Examples:
            >>> pool = dm.Pool(engine, limit=64 << 20, zero_init=True)
            >>> engine.empty(3, np.int64, pool=pool).download()
            array([0, 0, 0])
        """
        core = open_core(engine)
        if options is not None:
            _checks.instance(options, Mapping, "options")
        settings = Settings(
            max_poolable=_checks.optional_size(max_poolable, "max_poolable"),
            min_slab=_checks.optional_size(min_slab, "min_slab"),
            capacity=_checks.optional_size(capacity, "capacity"),
            max_idle=_checks.optional_size(max_idle, "max_idle"),
            limit=_checks.optional_size(limit, "limit"),
            zero_init=_checks.flag(zero_init, "zero_init"),
            device_read_only=_checks.flag(device_read_only, "device_read_only"),
            virtual_memory=None if virtual_memory is None else _checks.flag(virtual_memory, "virtual_memory"),
            options=core.driver.parse_options(options) if options else None,
        )
        if virtual_memory and (max_poolable, min_slab, capacity) != (None, None, None):
            raise InvalidArgumentError(
                "max_poolable, min_slab and capacity describe segments, which virtual_memory=True does not "
                "use; leave out one or the other"
            )
        self._attach(engine, core.pools.create(settings))

    @property
    def engine(self) -> dm.Engine:
        """The engine that it belongs to."""
        return self._engine

    @property
    def name(self) -> str:
        """What snapshots, logs and errors call this pool."""
        return self._state.name

    @property
    def asleep(self) -> bool:
        """Whether it sleeps. After Ctrl-C in `sleep` or `wake`, this tells how that call ended."""
        return self._state.sleep.asleep

    def stats(self, kind: str = "device") -> Stats:
        """The totals of this pool alone. Does not block."""
        state = self._state
        state.context.check_process()
        return report.stats(state.heaps, state.ledger, state.resolve_for_stats(_checks.kind(kind)))

    def trim(self) -> None:
        """Give this pool's idle memory back to the driver. Blocks until the work on that memory has ended."""
        self._state.context.check_process()
        if (core := self._engine._core()) is not None:
            core.pools.trim(self._state.heaps)

    def sleep(self, *, keep: bool = True) -> None:
        """Give the pool's device memory back and keep its addresses, until `wake`.

        It blocks until the work on that memory has ended. Another thread's call on the memory either finishes
        first or is refused. Calling it again does nothing.

        `keep` saves the live blocks in ordinary host memory. Without it they wake undefined, or as zeros with
        `zero_init`. Even then it saves the ranges given to `keep_during_sleep`, and what a torch module's
        `state_dict()` lacks, if `flatten_module`, `offload` or `mem_pool` put that here.

        While the pool sleeps, allocating from it, and every call of ours that touches its device memory,
        raise `InvalidArgumentError`. Its host and shared blocks stay usable, and so do addresses, slicing,
        `pointer_info`, `snapshot`, `trim` and `close`. Dropping a block frees its saved bytes. `stats` counts
        the live blocks as `requested`, and not as `reserved`. On the CPU engine, blocks of every kind sleep,
        whatever the settings.

        A sleep that fails leaves the pool awake and whole, unless the driver also refuses to undo it. It is
        refused with:

        - `MapError` while its device memory is mapped;
        - `InvalidArgumentError` if any of that is shareable, or pinned by another engine; and in a finalizer,
          signal handler or `progress` callback that has interrupted a call on the memory;
        - `UnsupportedError` if an accelerator's pool grows by segments.
        """
        keep, state = _checks.flag(keep, "keep"), self._state
        state.context.check_process()
        if held := sleeping.sleep(self._engine._core(), state, keep):
            warn(
                f"{state.name} is asleep but still holds {held} bytes, which it took as segments when the "
                "device or its limit was too short for pages; they go back when their blocks are dropped"
            )

    def wake(self) -> None:
        """Put memory under the live blocks again, and restore the bytes that were kept.

        It blocks until that is done, and does nothing if the pool is awake. It reclaims memory as an
        allocation does. If it fails, as with `OutOfMemoryError`, the pool stays asleep with nothing lost.
        """
        self._state.context.check_process()
        sleeping.wake(self._engine._core(), self._state)

    def close(self) -> None:
        """Trim, and refuse new allocations. Live blocks stay valid, and are freed when they are dropped.

        The engine's own pools only trim, and stay open.
        """
        state = self._state
        if state.closed or state.context.forked:
            return
        if not self._is_the_engines():
            state.closed = True
            state.retire()
        if (core := self._engine._core()) is not None:
            core.pools.trim_quietly(state.heaps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = self._state
        given = state.settings._asdict().items()
        settings = "".join(
            f", {name}={value}" for name, value in given if value is not Settings._field_defaults[name]
        )
        status = "closed" if state.closed else f"{state.ledger.reserved.total()} bytes reserved"
        status += ", asleep" if self.asleep else ""
        return f"<Pool {state.name!r} on {self._engine.info.name}{settings}, {status}>"

    @classmethod
    def _of(cls, engine: dm.Engine, state: PoolState) -> Pool:
        """The user's handle to a pool: the one they have, or a new one if they have dropped it."""
        pool = state.handle()
        if not isinstance(pool, Pool):
            pool = cls.__new__(cls)
            pool._attach(engine, state)
        return pool

    def _attach(self, engine: dm.Engine, state: PoolState) -> None:
        self._engine = engine
        self._state = state
        state.handle = weakref.ref(self)
        if not self._is_the_engines():
            state.context.finalize(self, state.retire)

    def _is_the_engines(self) -> bool:
        core = self._engine._core()
        return core is not None and self._state in (core.default_pool, core.read_only_pool)


@attrs.frozen(kw_only=True)
class PointerInfo:
    """What an address belongs to. A field that does not apply, or that the driver cannot tell, is `None`."""

    kind: Kind
    """Where the memory lives."""
    base: int | None
    """Where its allocation starts."""
    nbytes: int | None
    """The size of its allocation."""
    device: str | None
    """The name of the device that owns device or shared memory."""
    pool: Pool | None
    """The pool that it came from."""
