"""Pools of one's own, and the answer to `Engine.pointer_info`."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

import attrs

from dnnl_mem import _checks
from dnnl_mem._caller import warn
from dnnl_mem.core import sleeping
from dnnl_mem.core.handles import open_core
from dnnl_mem.drivers.base import Kind, Unique
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.pool import report
from dnnl_mem.pool.report import Stats
from dnnl_mem.pool.state import PoolState, Settings

if TYPE_CHECKING:
    from dnnl_mem.engine import Engine

__all__ = ["PointerInfo", "Pool"]


class Pool(Unique):
    """A cache of driver memory, for `engine.allocate(..., pool=pool)`. It lives while any of its blocks do.

    Sizes are bytes. A setting that is left out comes from `DNNL_MEM_POOL`, else from our defaults.

    - `max_poolable`: larger requests go straight to the driver and back; 0 turns pooling off.
    - `min_slab`: the least that is taken from the driver at a time.
    - `capacity`: how many empty segments are kept of each size.
    - `max_idle`: the most that is kept in empty segments and pages.
    - `limit`: the most that the pool ever holds, all kinds together; past it, `OutOfMemoryError`.
    - `zero_init`: each allocation is zeroed, in the order of its stream, and so is what a sleep discards.
    - `device_read_only`: tells the driver that kernels only read the pool's shared memory.
    - `virtual_memory`: grow device memory by movable pages where the driver can, or never do. The first
      three settings describe segments, and so rule it out.
    - `options`: for the driver, which checks them. Ascend takes `memory_type` and `module_id`.
    """

    __slots__ = ("__weakref__", "_engine", "_state")

    def __init__(
        self,
        engine: Engine,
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
    def engine(self) -> Engine:
        return self._engine

    @property
    def name(self) -> str:
        """What snapshots, logs and errors call this pool."""
        return self._state.name

    @property
    def asleep(self) -> bool:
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

        It blocks until the work on that memory has ended. Calling it again does nothing.

        `keep` saves the live blocks in ordinary host memory. Without it they wake undefined, or as zeros with
        `zero_init`; only what a torch module's `state_dict()` lacks is saved, if `flatten_module` or
        `mem_pool` put it here. While the pool sleeps, allocating from it, and every call of ours that touches
        its device memory, raise `InvalidArgumentError`; a foreign kernel that touches it faults. Its host and
        shared blocks stay usable.

        It is refused while the memory is mapped (`MapError`) or any is shareable (`InvalidArgumentError`),
        and without virtual memory (`UnsupportedError`). If it fails, the pool stays awake and whole.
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
    def _of(cls, engine: Engine, state: PoolState) -> Pool:
        """The user's handle to a pool: the one they have, or a new one if they have dropped it."""
        pool = state.handle()
        if not isinstance(pool, Pool):
            pool = cls.__new__(cls)
            pool._attach(engine, state)
        return pool

    def _attach(self, engine: Engine, state: PoolState) -> None:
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
    base: int | None
    nbytes: int | None
    device: str | None
    """The name of the device that owns device or shared memory."""
    pool: Pool | None
