"""The round trips that need a kernel or its fallback, and fills that a driver may get wrong.

Each reads its whole destination back as plain bytes, so it also shows that no gap was written.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

import dnnl_mem as dm
from dnnl_mem.cli.verdicts import SMALL, Array, Skipped, compare, noise, read

HUGE = 4 << 30
"""The size at which a 32-bit count or offset overflows."""

_ITEMSIZES = (1, 2, 4, 8, 16)
_PRIME = 100_003


class _Twins:
    """The same elements of a storage and of a NumPy array, which start with the same random bytes."""

    def __init__(
        self,
        engine: dm.Engine,
        itemsize: int,
        shape: tuple[int, ...],
        key: Any = ...,
        offset: int = 0,
        kind: str = "device",
    ) -> None:
        self._stream = engine.service_stream
        # There is always room after the last element, to show a write that runs past it.
        self._bytes = noise(max(SMALL, offset + itemsize * (math.prod(shape) + 1)))
        self._storage = engine.upload(self._bytes, kind).storage
        self.view = self._storage.view(f"V{itemsize}", shape, offset=offset)[key]
        self.array: Array = np.ndarray(shape, f"V{itemsize}", self._bytes, offset)[key]

    def check_copy(self, source: _Twins, what: str) -> None:
        self._stream.copy(self.view, source.view)
        self.array[...] = source.array
        compare(read(self._storage), self._bytes, what)

    def check_fill(self, what: str) -> None:
        pattern = noise(self.array.itemsize).tobytes()
        self._stream.fill(self.view, pattern)
        self.array[...] = np.void(pattern)
        compare(read(self._storage), self._bytes, what)


def strided_copies(engine: dm.Engine) -> None:
    layouts = {
        "every other column": (np.s_[:, 1::2], np.s_[:, :32]),
        "a reversed block": (np.s_[2:, 8:40], np.s_[:1:-1, :31:-1]),
        "half of each row": (np.s_[::-1, :32], np.s_[:, 32:]),
    }
    for (name, (to, source)), itemsize, offset in itertools.product(layouts.items(), (1, 3, 4, 16), (0, 1)):
        dst, src = _Twins(engine, itemsize, (19, 64), to, offset), _Twins(engine, itemsize, (19, 64), source)
        dst.check_copy(src, f"a copy of {name}, with {itemsize}-byte elements at offset {offset}")
    to, source = layouts["every other column"]
    for dst_kind, src_kind in itertools.product(engine.info.kinds, repeat=2):
        dst = _Twins(engine, 4, (19, 64), to, kind=dst_kind)
        src = _Twins(engine, 4, (19, 64), source, kind=src_kind)
        dst.check_copy(src, f"a strided copy from {src_kind} to {dst_kind} memory")


def transposes(engine: dm.Engine) -> None:
    orders = {(67, 131): (1, 0), (3, 700): (1, 0), (700, 3): (1, 0), (2, 16, 5, 9): (0, 2, 3, 1)}
    orders[(2,) * 10] = tuple(range(10))[::-1]
    for (shape, order), itemsize in itertools.product(orders.items(), _ITEMSIZES):
        src = _Twins(engine, itemsize, shape)
        src.view, src.array = src.view.transpose(order), src.array.transpose(order)
        dst = _Twins(engine, itemsize, src.array.shape)
        dst.check_copy(src, f"a transpose of {shape}, with {itemsize}-byte elements")


def strided_fills(engine: dm.Engine) -> None:
    layouts = {(19, 64): np.s_[1:, ::3], (19, 65): np.s_[::-2, 5:50], (3,) * 7: (np.s_[::2],) * 7}
    for (shape, key), itemsize, offset in itertools.product(layouts.items(), _ITEMSIZES, (0, 1)):
        dst = _Twins(engine, itemsize, shape, key, offset)
        dst.check_fill(f"a fill of part of {shape}, with {itemsize}-byte elements at offset {offset}")


def rows(engine: dm.Engine) -> None:
    # A kernel moves 16 bytes at a time where it can, and fewer where it must. It cuts long rows up.
    for count, width in ((512, 512), (512, 24), (512, 12), (512, 6), (512, 7), (64, 3001)):
        data = noise(count * width).reshape(count, width)
        table, picked = engine.upload(data), np.random.default_rng(width).permutation(count)[: count // 2]
        with table.map_rows(picked) as array:
            compare(array, data[picked], f"gathered rows of {width} bytes")
            array ^= 0x5A
        data[picked] ^= 0x5A
        compare(table.download(), data, f"scattered rows of {width} bytes")


def copy_2d(engine: dm.Engine) -> None:
    """Copy rows that have gaps between them. A device with no kernel for that uses its pitched copy."""
    directions = ("device", "host"), ("host", "device"), ("device", "device")
    for (dst_kind, src_kind), run, gap in itertools.product(directions, (5, 64), (False, True)):
        # Some drivers make a pitched copy only if the host's side has no gaps.
        dst_shape = 300, 128 if gap or dst_kind == "device" else run
        src_shape = 300, 192 if gap or src_kind == "device" else run
        dst = _Twins(engine, 1, dst_shape, np.s_[:, :run], kind=dst_kind)
        src = _Twins(engine, 1, src_shape, np.s_[:, :run], kind=src_kind)
        dst.check_copy(src, f"runs of {run} bytes from {src_kind} to {dst_kind} memory")


def large_fills(engine: dm.Engine) -> None:
    for width, offset in ((1, 1), (2, 2), (2, 1), (4, 4), (8, 8), (16, 16)):
        data, pattern = noise(_PRIME * width + 32), noise(width)
        storage = engine.upload(data).storage
        engine.service_stream.fill(storage.sub_storage(offset, _PRIME * width), pattern.tobytes())
        data[offset:][: _PRIME * width] = np.tile(pattern, _PRIME)
        compare(read(storage), data, f"a fill of {_PRIME} patterns of {width} bytes at offset {offset}")


def huge_storage(engine: dm.Engine) -> None:
    """Fill and copy more than 4 GiB, but read back only 17 small windows, spread evenly over it."""
    if engine.info.backend == "cpu" or (engine.info.total_memory or 0) < HUGE * 7 // 4:
        raise Skipped("it needs an accelerator with 7 GiB")
    stream, step, window = engine.service_stream, HUGE // 16, 4096
    with dm.Pool(engine) as pool:
        try:
            storage = engine.allocate(HUGE + 2 * window, pool=pool)
        except dm.OutOfMemoryError as error:
            raise Skipped(str(error)) from None
        windows = storage.view(np.uint8, (17, window), strides=(step, 1), offset=window // 2)

        def check(expected: Array, what: str) -> None:
            found = [read(storage.sub_storage(window // 2 + row * step, window)) for row in range(17)]
            compare(np.stack(found), expected, what)

        for width in (2, 8):
            pattern = noise(width)
            stream.fill(storage.sub_storage(width, storage.nbytes - width), pattern.tobytes())
            check(np.tile(pattern, (17, window // width)), f"a fill with a {width}-byte pattern")
        data = noise(17 * window).reshape(17, window)
        stream.copy(windows[::-1], engine.upload(data))
        check(data[::-1], "a copy to distant rows")
        compare(windows[::-1].copy().download(), data, "a copy from distant rows")
