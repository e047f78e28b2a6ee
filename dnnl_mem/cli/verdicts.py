"""What the round trips of `dnnl-mem check` share: test data, comparisons, and the exceptions that end one."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

import dnnl_mem as dm

Array = NDArray[Any]

MIB = 1 << 20
SMALL = 64 << 10
"""The largest block of shared memory that a check uses. Migrating much more can stall a whole machine."""


class CheckError(Exception):
    """The device gave a wrong answer."""


class Skipped(Exception):
    """The round trip does not apply to this device. The message says why."""


def noise(nbytes: int) -> Array:
    """Random bytes that differ on each call, so that stale bytes in reused memory never pass a check."""
    return np.random.default_rng().integers(0, 256, nbytes, np.uint8)


def read(storage: dm.MemoryStorage) -> Array:
    with storage.map(access="read") as array:
        return array.copy()


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise CheckError(complaint)


def compare(actual: Array, expected: Array, what: str) -> None:
    require(actual.shape == expected.shape, f"{what} has shape {actual.shape}, not {expected.shape}")
    wrong = actual != expected
    if wrong.any():
        first = int(wrong.argmax())
        raise CheckError(
            f"{what}: {np.count_nonzero(wrong)} of {wrong.size} values are wrong; the first, at {first}, "
            f"is {actual.flat[first]:#x} instead of {expected.flat[first]:#x}"
        )
