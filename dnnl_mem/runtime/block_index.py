"""Finding which of many blocks, which may overlap, meet a range of addresses."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from functools import partial

from dnnl_mem.runtime.lease import Block

_Cells = dict[int, set[weakref.ref[Block]]]


class BlockIndex:
    """Blocks are filed by the power of two above their size, under the cell of that size in which they start.

    So one that holds an address starts in that address's cell or the one before. Members are held weakly,
    and nothing takes a lock.
    """

    __slots__ = ("_by_bits", "members")

    def __init__(self) -> None:
        self._by_bits: dict[int, _Cells] = {}
        self.members: set[weakref.ref[Block]] = set()

    def add(self, block: Block) -> None:
        bits = block.nbytes.bit_length()
        cells, key = self._by_bits.setdefault(bits, {}), block.address >> bits
        watch = weakref.ref(block, partial(_forget, self.members, cells, key))
        self.members.add(watch)
        # The cell may be dropped as empty, by another thread, just as it is found.
        while watch not in cells.get(key, ()):
            cells.setdefault(key, set()).add(watch)

    def overlapping(self, address: int, nbytes: int) -> Iterator[Block]:
        end = address + nbytes
        for bits, cells in self._by_bits.copy().items():
            if cells:
                keys = range((address >> bits) - 1, (end - 1 >> bits) + 1)
                for key in keys if len(keys) <= len(cells) else cells.copy():
                    for watch in tuple(cells.get(key, ())):
                        block = watch()
                        if block is not None and address - block.nbytes < block.address < end:
                            yield block

    def __iter__(self) -> Iterator[Block]:
        return filter(None, (watch() for watch in self.members.copy()))


def _forget(members: set[weakref.ref[Block]], cells: _Cells, key: int, watch: weakref.ref[Block]) -> None:
    members.discard(watch)
    cell = cells.get(key, set())
    cell.discard(watch)
    if not cell and (late := cells.pop(key, None)):
        cells.setdefault(key, set()).update(late)
