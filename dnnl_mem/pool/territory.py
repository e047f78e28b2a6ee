"""A quick "certainly not ours" for addresses, which spares foreign pointers a search of every heap."""

from __future__ import annotations

_CELL_BITS = 21


class Territory:
    """The 2 MiB cells of the address space in which an engine's pools have ever had memory."""

    __slots__ = ("_cells",)

    def __init__(self) -> None:
        self._cells: set[int] = set()

    def add(self, address: int, nbytes: int) -> None:
        self._cells.update(range(address >> _CELL_BITS, ((address + nbytes - 1) >> _CELL_BITS) + 1))

    def may_hold(self, address: int) -> bool:
        return address >> _CELL_BITS in self._cells
