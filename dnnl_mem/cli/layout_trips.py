"""The round trips that need a kernel or its fallback, and fills that a driver may get wrong.

Each reads its whole destination back as plain bytes, so it also shows that no gap was written.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

import dnnl_mem as dm
from dnnl_mem.cli.verdicts import SMALL, Array, Skipped, compare, noise, read

HUGE = 4 << 30
"""The size at which a 32-bit count or offset overflows."""

_ITEMSIZES = (1, 2, 4, 8, 16)
_PRIME = 100_003

# A function that selects the same elements from a NumPy array and from a view.
_Pick = Callable[[Any], Any]


class _Twins:
    """A storage and a NumPy array that start with the same random bytes."""

    def __init__(self, engine: dm.Engine, nbytes: int, kind: str = "device") -> None:
        self.array = noise(nbytes)
        self.storage = engine.upload(self.array, kind).storage

    def pick(self, pick: _Pick, itemsize: int, shape: tuple[int, ...], offset: int = 0) -> tuple[Any, Array]:
        dtype = f"V{itemsize}"
        view = self.storage.view(dtype, shape, offset=offset)
        return pick(view), pick(np.ndarray(shape, dtype, self.array, offset))

    def compare(self, what: str) -> None:
        compare(read(self.storage), self.array, what)


def strided_copies(engine: dm.Engine) -> None:
    layouts: dict[str, tuple[_Pick, _Pick]] = {
        "every other column": (lambda to: to[:, 1::2], lambda source: source[:, :32]),
        "a reversed block": (lambda to: to[2:, 8:40], lambda source: source[:1:-1, :31:-1]),
        "half of each row": (lambda to: to[::-1, :32], lambda source: source[:, 32:]),
    }
    for (name, (to, source)), itemsize, offset in itertools.product(layouts.items(), (1, 3, 4, 16), (0, 1)):
        what = f"a copy of {name}, with {itemsize}-byte elements at offset {offset}"
        dst, src = _Twins(engine, SMALL), _Twins(engine, SMALL)
        _copy(engine, dst.pick(to, itemsize, (19, 64), offset), src.pick(source, itemsize, (19, 64)))
        dst.compare(what)
    to, source = layouts["every other column"]
    for dst_kind, src_kind in itertools.product(engine.info.kinds, repeat=2):
        dst, src = _Twins(engine, SMALL, dst_kind), _Twins(engine, SMALL, src_kind)
        _copy(engine, dst.pick(to, 4, (19, 64)), src.pick(source, 4, (19, 64)))
        dst.compare(f"a strided copy from {src_kind} to {dst_kind} memory")


def transposes(engine: dm.Engine) -> None:
    orders = {(67, 131): (1, 0), (3, 700): (1, 0), (700, 3): (1, 0), (2, 16, 5, 9): (0, 2, 3, 1)}
    orders[(2,) * 10] = tuple(range(10))[::-1]
    for (shape, order), itemsize in itertools.product(orders.items(), _ITEMSIZES):
        nbytes = itemsize * (int(np.prod(shape)) + 1)
        dst, src = _Twins(engine, nbytes), _Twins(engine, nbytes)
        view, array = src.pick(_whole, itemsize, shape)
        source = view.transpose(order), array.transpose(order)
        _copy(engine, dst.pick(_whole, itemsize, source[1].shape), source)
        dst.compare(f"a transpose of {shape}, with {itemsize}-byte elements")


def strided_fills(engine: dm.Engine) -> None:
    layouts: dict[tuple[int, ...], _Pick] = {
        (19, 64): lambda view: view[1:, ::3],
        (19, 65): lambda view: view[::-2, 5:50],
        (3,) * 7: lambda view: view[(slice(None, None, 2),) * 7],
    }
    for (shape, pick), itemsize, offset in itertools.product(layouts.items(), _ITEMSIZES, (0, 1)):
        dst, pattern = _Twins(engine, SMALL), noise(itemsize).tobytes()
        view, array = dst.pick(pick, itemsize, shape, offset)
        engine.service_stream.fill(view, pattern)
        array[...] = np.void(pattern)
        dst.compare(f"a fill of part of {shape}, with {itemsize}-byte elements at offset {offset}")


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
        dst, src = _Twins(engine, SMALL, dst_kind), _Twins(engine, SMALL, src_kind)
        columns = itemgetter(np.s_[:, :run])
        _copy(engine, dst.pick(columns, 1, dst_shape), src.pick(columns, 1, src_shape))
        dst.compare(f"runs of {run} bytes from {src_kind} to {dst_kind} memory")


def large_fills(engine: dm.Engine) -> None:
    for width, offset in ((1, 1), (2, 2), (2, 1), (4, 4), (8, 8), (16, 16)):
        dst, pattern = _Twins(engine, _PRIME * width + 32), noise(width)
        engine.service_stream.fill(dst.storage.sub_storage(offset, _PRIME * width), pattern.tobytes())
        dst.array[offset:][: _PRIME * width] = np.tile(pattern, _PRIME)
        dst.compare(f"a fill of {_PRIME} patterns of {width} bytes at offset {offset}")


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


def _whole(elements: Any) -> Any:
    return elements


def _copy(engine: dm.Engine, dst: tuple[Any, Array], src: tuple[Any, Array]) -> None:
    engine.service_stream.copy(dst[0], src[0])
    dst[1][...] = src[1]
