"""Views of one load that share memory, as tied weights do. Their tensors must agree on every shared byte.

The tensors are compared where they lie, a piece at a time, so nothing has moved when they are refused.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dnnl_mem.checkpoint.faults import show
from dnnl_mem.checkpoint.source import ArraySource, Source, check_files
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.layout import host, walks
from dnnl_mem.layout.geometry import in_memory_order, opaque
from dnnl_mem.layout.host import Array, address_of
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.policy import MIB
from dnnl_mem.pool.pools import new_array

# Reading from two places in turn costs a seek for each piece, so they are large.
_PIECE_BYTES = 16 * MIB


class Part(NamedTuple):
    """A tensor, or a piece of one, and where it goes."""

    name: str
    source: Source | ArraySource
    region: Region

    def origin(self) -> object:
        return self.source.reader, self.source.address, self.source.strides

    def place(self) -> object:
        return self.region.address, self.region.dtype.itemsize, self.region.shape, self.region.strides


def reconcile(parts: list[Part]) -> list[list[Part]]:
    """One part for each distinct view, in passes whose views do not overlap, so that no two copies race.

    Raises if two parts would give some byte different values.
    """
    distinct: dict[object, Part] = {}
    for part in parts:
        if (first := distinct.setdefault(part.place(), part)) is not part:
            _require_agreement(first, part)
    numbers = {part.name: 0 for part in distinct.values()}
    for lower, higher in _overlapping(list(distinct.values())):
        _require_agreement(lower, higher)
        numbers[higher.name] = max(numbers[higher.name], numbers[lower.name] + 1)
    passes: list[list[Part]] = [[] for _ in range(max(numbers.values(), default=0) + 1)]
    for part in distinct.values():
        passes[numbers[part.name]].append(part)
    return passes


def _require_agreement(first: Part, second: Part) -> None:
    if not first.region.nbytes or (first.origin() == second.origin() and first.place() == second.place()):
        return
    if all(_agree(*pair) for pair in _overlapping([*_pieces(first), *_pieces(second)])):
        return
    # If a file has changed, that is the likelier cause of the difference, so report it first.
    check_files([first.source, second.source])
    raise InvalidArgumentError(
        f"cannot load both {show(first.name)} and {show(second.name)}: their views share memory, but the "
        "checkpoint gives them different values; untie them, or leave one of them out"
    )


def _overlapping(parts: list[Part]) -> Iterator[tuple[Part, Part]]:
    """The pairs whose views share a byte, in the order of the second one's address."""
    # Each view as rows: the address of the first, the end of the last, their stride and their width.
    unfinished: list[tuple[int, int, int, int, Part]] = []
    for part in sorted((each for each in parts if each.region.nbytes), key=lambda each: each.region.extent()):
        region = part.region
        start, end = region.extent()
        axes = [
            (abs(step), count) for step, count in zip(region.strides, region.shape, strict=True) if count > 1
        ]
        stride, rows = max(axes, default=(1, 1))
        width = end - start - (rows - 1) * stride
        unfinished = [each for each in unfinished if each[1] > start]
        for other_start, _, other_stride, other_width, other in unfinished:
            # The columns of a fused weight are many, and the exact test is slow.
            apart = stride == other_stride and other_width <= (start - other_start) % stride <= stride - width
            if not apart and other.region.overlaps(region):
                yield other, part
        unfinished.append((start, end, stride, width, part))


def _pieces(part: Part) -> Iterator[Part]:
    placed, stored = in_memory_order(part.region.ghost(), part.source.ghost())
    for key in walks.boxes(placed.shape, placed.strides, placed.itemsize, _PIECE_BYTES):
        yield Part(part.name, part.source.like(stored[key]), part.region.like(placed[key]))


def _agree(first: Part, second: Part) -> bool:
    """Whether the first part's values are still there after the second has been written over them."""
    before, after = (part.source.read(opaque(part.source.dtype.itemsize)) for part in (first, second))
    if first.place() != second.place():
        starts, ends = zip(first.region.extent(), second.region.extent(), strict=True)
        memory = new_array((max(ends) - min(starts),), opaque(1))

        def within(region: Region) -> Array:
            address = address_of(memory) + region.address - min(starts)
            return host.array_at(address, opaque(region.dtype.itemsize), region.shape, region.strides, memory)

        within(first.region)[...] = before
        within(second.region)[...] = after
        after = new_array(before.shape, before.dtype)
        after[...] = within(first.region)
    return np.array_equal(before.reshape(-1).view(np.uint8), after.reshape(-1).view(np.uint8))
