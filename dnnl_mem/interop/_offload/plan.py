"""Choosing which layers to stream, so that the rest and the slots fit a budget. This works on integers.

Invariants:

- The slots count against the budget, so the smallest slots that fit leave the fewest bytes to stream.
- Every block streams about a slotful, rather than some blocks all and others nothing. Each copy then has one
  block's compute to hide behind, and two slots keep both the link and the device busy.
"""

from __future__ import annotations

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

# The share of a block that is streamed is chosen in this many steps.
_STEPS = 64


class Part(NamedTuple):
    """Some of a block's layers, by their indices."""

    nbytes: int
    layers: frozenset[int]


class Plan(NamedTuple):
    """The part of each block that is streamed, and the number of slots, each as large as the largest part."""

    parts: list[Part]
    slots: int


_NOTHING = Part(0, frozenset())
_size = attrgetter("nbytes")


def least_room(blocks: Sequence[Sequence[int]]) -> int:
    """One slot that takes any block. Each block is given as the sizes of its layers."""
    return max(map(sum, blocks), default=0)


def plan(blocks: Sequence[Sequence[int]], room: int) -> Plan:
    """The quickest way to run the blocks in `room` bytes, which are at least `least_room`."""
    if (excess := sum(map(sum, blocks)) - room) <= 0:
        return Plan([_NOTHING] * len(blocks), 0)
    parts_of = functools.cache(_parts_of)
    # A first block that is resident hides the first copy.
    for resident, slots in ((1, 2), (0, 2), (0, 1)):
        choices = [[_NOTHING] if at < resident else parts_of(tuple(each)) for at, each in enumerate(blocks)]
        if (slot := _smallest_slot(choices, slots, excess)) is not None:
            fitting = [each[: bisect_right(each, slot, key=_size)] for each in choices]
            return Plan(_spread(fitting, excess + slots * slot), slots)
    raise ValueError(f"a block of {least_room(blocks)} bytes does not fit in {room}")


def _parts_of(layers: tuple[int, ...]) -> list[Part]:
    """The parts that a block may stream, from nothing to all."""
    largest_first = sorted(range(len(layers)), key=layers.__getitem__, reverse=True)
    parts = {}
    for step in range(_STEPS + 1):
        limit, nbytes, taken = sum(layers) * step // _STEPS, 0, []
        for at in largest_first:
            if nbytes + layers[at] <= limit:
                nbytes += layers[at]
                taken.append(at)
        parts[nbytes] = Part(nbytes, frozenset(taken))
    return sorted(parts.values())


def _smallest_slot(choices: list[list[Part]], slots: int, excess: int) -> int | None:
    """The least size at which the blocks can stream their excess, and as much again as the slots take."""
    gains = sorted(
        (more.nbytes, more.nbytes - less.nbytes) for each in choices for less, more in pairwise(each)
    )
    streamed = 0
    for slot, gain in gains:
        streamed += gain
        if streamed >= excess + slots * slot:
            return slot
    return None


def _spread(choices: list[list[Part]], needed: int) -> list[Part]:
    """A part for each block, `needed` bytes in all. What need not be streamed is taken evenly from them."""
    spare, saved, parts = sum(each[-1].nbytes for each in choices) - needed, 0, []
    for at, each in enumerate(choices):
        # The last block gets no share of its own, since the link would be idle while it ran.
        allowed = min(spare, spare * (at + 1) // max(1, len(choices) - 1)) - saved
        parts.append(each[bisect_left(each, each[-1].nbytes - allowed, key=_size)])
        saved += each[-1].nbytes - parts[-1].nbytes
    return parts
