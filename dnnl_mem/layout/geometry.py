"""The arithmetic of shapes and strides. NumPy does most of it, on arrays that are never read."""

from __future__ import annotations

from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np

from dnnl_mem.drivers.ghosts import Ghost
from dnnl_mem.layout import host

Shape = tuple[int, ...]


def ghost(address: int, itemsize: int, shape: Shape, strides: Shape | None) -> Ghost:
    return host.array_at(address, opaque(itemsize), shape, strides, read_only=True).view(Ghost)


@lru_cache(64)
def opaque(itemsize: int) -> np.dtype[np.void]:
    return np.dtype((np.void, itemsize))


@lru_cache(1024)
def packed_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= extent or 1
    return tuple(reversed(strides))


def packed_like(shape: Shape, strides: Shape, itemsize: int, fixed: int) -> Shape:
    """Strides with no gaps, and the order and signs of `strides`. The first `fixed` axes stay first."""
    packed = [0] * len(shape)
    for axis in sorted(
        range(len(shape)), key=lambda axis: (axis < fixed, not strides[axis], abs(strides[axis]))
    ):
        packed[axis] = -itemsize if strides[axis] < 0 else itemsize
        itemsize *= shape[axis]
    return tuple(packed)


def is_packed(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether the elements lie end to end in C order."""
    axes = zip(shape, strides, packed_strides(shape, itemsize), strict=True)
    return 0 in shape or all(extent == 1 or stride == packed for extent, stride, packed in axes)


@lru_cache(1024)
def reach(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """From element 0, the offset of the lowest byte and the end of the highest. No extent is 0."""
    lengths = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(each for each in lengths if each < 0), sum(each for each in lengths if each > 0) + itemsize


def offsets(shape: Shape, strides: Shape, starts: Any = 0) -> host.Array:
    """The offset of each index from each of the `starts`, in C order."""
    found = np.asarray(starts, np.int64).ravel()
    for extent, stride in zip(shape, strides, strict=True):
        found = np.add.outer(found, np.arange(extent) * stride).ravel()
    return found


def broadcasts(source: Shape, shape: Shape) -> bool:
    """Whether NumPy assigns a source of one shape to a destination of the other."""
    pairs = zip_longest(reversed(source), reversed(shape), fillvalue=1)
    return all(extent in (1, wanted) for extent, wanted in pairs)


def broadcast(array: host.Array, shape: Shape) -> host.Array:
    """A view of the array as the source of an assignment to `shape`, which drops its leading axes of one."""
    key: Any = (0,) * (array.ndim - len(shape)) + (...,)
    return np.broadcast_to(array[key], shape, subok=True)


def in_memory_order(
    leader: host.Array, follower: host.Array, fixed: int = 0
) -> tuple[host.Array, host.Array]:
    """Two arrays, flipped and permuted alike so that C order walks the leader upwards.

    The first `fixed` axes stay as they are, and only those may differ in length.
    """
    strides = leader.strides
    steps = [-1 if stride < 0 and axis >= fixed else 1 for axis, stride in enumerate(strides)]
    flips: Any = (*(slice(None, None, step) for step in steps), ...)
    axes = [*range(fixed), *sorted(range(fixed, leader.ndim), key=lambda axis: -abs(strides[axis]))]
    return leader[flips].transpose(axes), follower[flips].transpose(axes)
