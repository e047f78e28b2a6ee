"""A heap that belongs to a pool, and so can sleep. `core/sleeping.py` takes it through the steps.

From `begin_sleep` to `end_sleep` it leases nothing, and frees each block as that is dropped. Its pages have
no free ranges meanwhile, whatever is mapped, so that only sleep and wake map or unmap them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.pool.heap import Heap
from dnnl_mem.runtime import ordering
from dnnl_mem.runtime.lease import Lease
from dnnl_mem.runtime.queue import Queue

if TYPE_CHECKING:
    from dnnl_mem.pool.state import PoolState


class PoolHeap(Heap):
    """A heap that keeps its pool alive, so that a live block can always name it."""

    pool: PoolState
    shareable = False

    def leases(self) -> list[Lease]:
        return [lease for block, _ in self.all_blocks() if (lease := block.watch()) is not None]

    def users(self) -> list[Queue]:
        """The queues that may have work on any of its memory, leased or free."""
        with self._lock:
            self._refuse_reentry()
            reuse, blocks = self._reuse, [block for block, _ in self.all_blocks()]
            found = [*reuse.release_after, *reuse.reuse_after]
            for cache in reuse.caches.copy():
                if cache.queue and (
                    self._dirty or cache.blocks or cache.has_ranges() or cache is reuse.primary
                ):
                    found.append(cache.queue)
        for block in blocks:
            found += ordering.busy_guests(block)
            if block.suballocated:
                found += ordering.borrowers(block.address, block.nbytes)
        return found

    def begin_sleep(self) -> None:
        """Stop leasing and caching. The caller has waited for all of the `users`."""

        def begin() -> None:
            self.placement.asleep = True
            # The origin leases a dropped block again without asking the heap, unless the block is noted.
            for block, _ in self._blocks.values():
                block.mark_noted()
            self._collect_when_dropped(None)
            self._settle_all()
            self._rebuild_idle()

        self.change(begin)

    def end_sleep(self) -> None:
        """Undo `begin_sleep`, if that was called. The caller has put memory under every block."""

        def end() -> None:
            for block, _ in self._blocks.values():
                block.saved = ()
            self.placement.asleep = False
            self._rebuild_idle()
            self._settle_all()

        if self.placement.asleep:
            self.change(end)

    def change(self, action: Callable[[], object]) -> None:
        """Under the heap's lock, free the blocks that have been dropped, and then call `action`."""
        with self._lock:
            self._refuse_reentry()
            self._locked(self._settle_all)
            self._locked(action)

    def _rebuild_idle(self) -> None:
        """Derive the free ranges anew. No queue has work on them, so none need be waited for."""
        self._rebuild()
        self._reuse.reuse_after.clear()
        self._reuse.release_after.clear()

    def _refuse_reentry(self) -> None:
        if self._busy:
            raise InvalidArgumentError(
                f"{self.pool.name} cannot sleep, wake or grow from a finalizer that has interrupted it; "
                "make the call from ordinary code"
            )
