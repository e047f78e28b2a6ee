"""Copying blocks from the host into slots, ahead of the stream that uses them. This never uses torch.

A call is `begin`, any number of `acquire` and `release`, and `end`. One thread at a time makes them.

Invariants:

- Each slot has a stream of its own, which waits for the compute at each release. So a copy never overtakes
  the work on the slot's last block, and waits for no later work.
- Copies follow one another, so that the one that is needed first has the whole link.
- A block's copy has ended when `release` returns, and no slot is trusted from one call to the next. So the
  host may edit a block at any time outside a call: no edit could be detected, and none need be.
- What is expected decides only the speed. A block that was not is copied when it is acquired.
- During a graph capture the host waits for nothing, and the slots' streams must be in the capture.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

import dnnl_mem as dm

Weights = dm.MemoryStorage | Sequence[tuple[int, NDArray[np.uint8]]]
"""A block on the host: a pinned image of its slot, or ordinary arrays, each with its offset in the slot."""


class Slot:
    """Device memory for one block at a time, and the stream that fills it."""

    def __init__(self, engine: dm.Engine, nbytes: int, alignment: int, pool: dm.Pool | None) -> None:
        self.stream = dm.Stream(engine)
        self.storage = engine.allocate(nbytes, alignment=alignment, stream=self.stream, pool=pool, tag="slot")
        self.block: int | None = None
        self.in_use = False
        self.filled: dm.Event | dm.Stream = self.stream


class Schedule:
    """Blocks are known by their indices in `blocks`, which is also the order that they usually come in."""

    def __init__(self, blocks: Sequence[Weights], slots: Sequence[Slot]) -> None:
        self._blocks = blocks
        # The one that was released longest ago comes first.
        self._slots = list(slots)
        self._last_uses: dict[Hashable, Sequence[int]] = {}
        self._caller: Hashable = None
        self._usual: Sequence[int] = ()
        self._expected: deque[int] = deque()
        self._uses: list[int] = []
        self._last_filled: dm.Event | dm.Stream | None = None
        self._captured = False

    def begin(
        self, stream: dm.Stream, caller: Hashable, usual: Sequence[int], captured: bool = False
    ) -> None:
        """Start on the blocks that this caller used last time, or at first on the `usual` ones."""
        self._caller, self._usual, self._captured = caller, usual, captured
        self._uses, self._last_filled = [], None
        self._expected = deque(self._last_uses.get(caller, usual))
        for slot in self._slots:
            slot.block, slot.in_use = None, False
            # The stream may be replaying a graph that uses the slot, or writing to a block on the host.
            slot.stream.wait_for(stream)
        self._prefetch()

    def acquire(self, block: int, stream: dm.Stream) -> Slot:
        """A slot that holds the block for the stream's work from now until `release`."""
        self._uses.append(block)
        if block in self._expected:
            while self._expected.popleft() != block:
                pass
        else:
            self._expected = deque(each for each in self._usual if each > block)
        slot = self._holder(block) or self._fill(self._free_slot(self._wanted()), block)
        slot.in_use = True
        stream.wait_for(slot.filled)
        self._prefetch()
        return slot

    def release(self, slot: Slot, stream: dm.Stream) -> None:
        """The stream has been given all its work on the slot. Blocks until the slot has been filled."""
        filled = slot.filled
        slot.stream.wait_for(stream)
        slot.in_use = False
        self._slots = [*(each for each in self._slots if each is not slot), slot]
        self._prefetch()
        if not self._captured:
            filled.wait()

    def forget(self, block: int) -> None:
        """The host has edited a block during the call."""
        if (slot := self._holder(block)) is not None:
            slot.block = None

    def end(self, stream: dm.Stream) -> None:
        """Order the stream after all copies, those that were expected in vain too. It may be repeated."""
        self._last_uses[self._caller] = self._uses
        for slot in self._slots:
            stream.wait_for(slot.stream)

    def _holder(self, block: int) -> Slot | None:
        return next((slot for slot in self._slots if slot.block == block), None)

    def _wanted(self) -> list[int]:
        """The next blocks, as many as there are slots that are not in use."""
        in_use = [slot.block for slot in self._slots if slot.in_use]
        wanted: list[int] = []
        for block in self._expected:
            if len(wanted) + len(in_use) == len(self._slots):
                break
            if block not in wanted and block not in in_use:
                wanted.append(block)
        return wanted

    def _free_slot(self, wanted: list[int]) -> Slot:
        if not (free := [slot for slot in self._slots if not slot.in_use]):
            raise dm.UnsupportedError(
                "streamed blocks call one another, and need more slots at once than there are; raise the "
                "budget, or leave the inner ones out of `blocks`"
            )
        return max(free, key=lambda slot: wanted.index(slot.block) if slot.block in wanted else len(wanted))

    def _prefetch(self) -> None:
        for block in (wanted := self._wanted()):
            if self._holder(block) is None:
                # Such a copy blocks, so it is left until the compute before it has been queued.
                if not isinstance(self._blocks[block], dm.MemoryStorage):
                    return
                self._fill(self._free_slot(wanted), block)

    def _fill(self, slot: Slot, block: int) -> Slot:
        weights, slot.block = self._blocks[block], None
        if self._last_filled is not None:
            slot.stream.wait_for(self._last_filled)
        for offset, source in [(0, weights)] if isinstance(weights, dm.MemoryStorage) else weights:
            slot.stream.copy(slot.storage.sub_storage(offset, source.nbytes), source)
        # A stream that is being captured records no events, but can be waited for itself.
        slot.filled = self._last_filled = slot.stream if self._captured else slot.stream.record()
        slot.block = block
        return slot
