"""Deciding where a module's tensors go in one storage. This works on integers, and never uses torch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import dnnl_mem as dm

# The alignment that torch's own allocator gives a tensor.
ALIGNMENT = 512
# This many unused bytes are always worth moving, to keep a shared torch storage whole.
_SLACK = 4096

Range = tuple[int, int]
"""A start and an end."""


class Extent(NamedTuple):
    """A range of addresses on one device."""

    device: str
    start: int
    end: int

    @property
    def nbytes(self) -> int:
        return self.end - self.start


class Source(NamedTuple):
    """Where a tensor lies now: the bytes from its first element to its last, and its torch storage."""

    name: str
    extent: Extent
    itemsize: int
    storage: Extent
    storage_id: int


class _Move(NamedTuple):
    """Bytes to copy from the torch storage of the source with this index."""

    source: int
    extent: Extent
    offset: int


class Arrangement(NamedTuple):
    """Offsets in a new storage of `nbytes`: of each source, and of each torch storage by its id."""

    nbytes: int
    offsets: list[int]
    storages: dict[int, slice]
    moves: list[_Move]


def pack(sources: Sequence[Source]) -> Arrangement:
    """Lay out tensors that are not empty, in the order given."""
    sharers: dict[int, list[int]] = {}
    for index, source in enumerate(sources):
        sharers.setdefault(source.storage_id, []).append(index)
    # The bytes that move for each source, with those of one torch storage next to each other.
    extents: dict[int, Extent] = {}
    for indices in sharers.values():
        whole = _moves_whole([sources[index] for index in indices])
        extents |= {index: sources[index].storage if whole else sources[index].extent for index in indices}

    shifts: dict[int, int] = {}
    nbytes = 0
    for group in overlap_groups(extents):
        start = min(extents[index].start for index in group)
        shift = nbytes - start + _padding(start, [sources[index] for index in group])
        shifts |= dict.fromkeys(group, shift)
        nbytes = padded(max(extents[index].end for index in group) + shift)

    storages, moves = {}, []
    for storage_id, indices in sharers.items():
        distinct = {extents[index]: index for index in indices}
        own = [_Move(index, extent, extent.start + shifts[index]) for extent, index in distinct.items()]
        # torch counts a tensor's offset in elements from the start of its storage.
        start = min(move.offset for move in own) & -max(sources[index].itemsize for index in indices)
        storages[storage_id] = slice(start, max(move.offset + move.extent.nbytes for move in own))
        moves += own
    offsets = [source.extent.start + shifts[index] for index, source in enumerate(sources)]
    return Arrangement(nbytes, offsets, storages, moves)


def padded(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _moves_whole(sharers: list[Source]) -> bool:
    """Whether to move the unused bytes of a torch storage too.

    cuDNN finds an RNN's weights by their offsets in it, and reads absent biases from its end. But a few
    small slices must not bring a large storage along.
    """
    extents = {source.extent for source in sharers}
    used = sum(extent.nbytes for extent in extents)
    return len(extents) > 1 and sharers[0].storage.nbytes <= 2 * used + _SLACK


def overlap_groups(extents: dict[int, Extent]) -> list[list[int]]:
    """Group the keys by chains of overlap, in the order of each group's first key. No extent is empty."""
    groups: list[list[int]] = []
    device, end = "", 0
    for key, extent in sorted(extents.items(), key=lambda item: item[1]):
        if extent.device != device or extent.start >= end:
            groups.append([])
            device, end = extent.device, extent.end
        groups[-1].append(key)
        end = max(end, extent.end)
    position = {key: position for position, key in enumerate(extents)}
    return sorted(groups, key=lambda group: min(map(position.__getitem__, group)))


def subtract(ranges: Iterable[Range], others: Iterable[Range]) -> list[Range]:
    """What `ranges` cover and `others` do not, in order and with no overlap."""
    edges = [(at, step, 0) for each in ranges for at, step in zip(each, (1, -1), strict=True)]
    edges += [(at, 0, step) for each in others for at, step in zip(each, (1, -1), strict=True)]
    result: list[Range] = []
    start = inside = excluded = 0
    for end, step, other_step in sorted(edges):
        if inside and not excluded and start < end:
            result.append((result.pop()[0] if result and result[-1][1] == start else start, end))
        start, inside, excluded = end, inside + step, excluded + other_step
    return result


def _padding(start: int, group: list[Source]) -> int:
    """The bytes to put before a group that began at `start`, so that each of its tensors is aligned."""
    widest = max(group, key=lambda source: source.itemsize)
    for source in group:
        if (source.extent.start - widest.extent.start) % source.itemsize:
            raise dm.InvalidArgumentError(
                f"{source.name} and {widest.name} share memory at offsets that cannot both be aligned; "
                "clone one of them first"
            )
    return (start - widest.extent.start) % widest.itemsize
