"""`dnnl-mem bench`: each job through dnnl_mem, beside the bare driver calls that it stands for.

It never uses shared memory, whose migrations can stall a whole machine.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from dnnl_mem.cli import info
from dnnl_mem.cli.console import Console, size_text
from dnnl_mem.drivers.base import Direction, Kind
from dnnl_mem.engine import Engine
from dnnl_mem.layout.host import address_of
from dnnl_mem.pool.policy import MIB

SIZES = (4 << 10, MIB, 16 * MIB, 256 * MIB)
_DEVICE_SHARE = 8
_ROUNDS = 5
_ROUND_SECONDS = 0.01

_Job = Callable[[], object]


class _Buffers:
    """Device, pinned and pageable memory of one size. Each job returns our way and the driver's."""

    def __init__(self, engine: Engine, nbytes: int) -> None:
        self._engine = engine
        self._driver = engine._open_core().driver
        self._nbytes = nbytes
        self._array = np.ones(nbytes, np.uint8)
        self._view = engine.upload(self._array)
        self.maps_in_place = self._view._region.lease.origin.maps_directly
        self._pinned = engine.allocate(nbytes, Kind.HOST)
        engine.service_stream.wait()

    def map(self) -> tuple[_Job, _Job]:
        storage, pinned = self._view.storage, self._pinned.data_handle
        down, up = self._raw_copy(pinned, up=False), self._raw_copy(pinned, up=True)
        return lambda: storage.map().unmap(), lambda: (down(), up())

    def upload(self) -> tuple[_Job, _Job]:
        stream, view, array = self._engine.service_stream, self._view, self._array

        def upload_and_wait() -> None:
            stream.copy(view, array)
            stream.wait()

        return upload_and_wait, self._raw_copy(address_of(array), up=True)

    def download(self) -> tuple[_Job, _Job]:
        return partial(self._view.download, self._array), self._raw_copy(address_of(self._array), up=False)

    def allocate(self) -> tuple[_Job, _Job]:
        engine, driver, kind, nbytes = self._engine, self._driver, self._view.storage.kind, self._nbytes
        return lambda: engine.allocate(nbytes), lambda: driver.free(kind, driver.allocate(kind, nbytes))

    def _raw_copy(self, host: int, up: bool) -> _Job:
        driver, stream, nbytes = self._driver, self._engine.service_stream.native, self._nbytes
        storage = self._view.storage
        dst, src = (storage.data_handle, host) if up else (host, storage.data_handle)
        direction = Direction.HOST_TO_DEVICE if up else Direction.DEVICE_TO_HOST
        if storage.kind is Kind.HOST:
            direction = Direction.HOST_TO_HOST

        def copy_and_wait() -> None:
            driver.copy(stream, dst, src, nbytes, direction)
            driver.synchronize(stream, None)

        return copy_and_wait


_JOBS = {
    "map": (_Buffers.map, "a read-write map and unmap, beside two pinned copies with their waits"),
    "upload": (_Buffers.upload, "from a NumPy array, beside one copy from the same array and its wait"),
    "download": (_Buffers.download, "into an existing NumPy array, beside one copy and its wait"),
    "allocate": (_Buffers.allocate, "allocate and drop, beside the driver's allocate and free"),
}


def run(engine: Engine, console: Console) -> None:
    software = info.introduce_software(console, engine._open_core().driver.traits.variable_prefixes)
    device = info.introduce_device(console, engine.info)
    total = engine.info.total_memory
    sizes = [nbytes for nbytes in SIZES if total is None or nbytes <= total // _DEVICE_SHARE]
    console.line()
    for name, (_, meaning) in _JOBS.items():
        console.line(f"{name:<10}{meaning}")
    console.line()
    console.line(f"{'job':<10}{'size':>8}{'dnnl_mem':>12}{'driver':>12}{'ratio':>10}{'GB/s':>8}")
    results: list[dict[str, object]] = []
    for nbytes in sizes:
        buffers, size = _Buffers(engine, nbytes), size_text(nbytes)
        for name, (prepare, _) in _JOBS.items():
            console.progress(len(results) + 1, len(sizes) * len(_JOBS), f"{name} {size}")
            ours, raw = _race(*prepare(buffers))
            # Such a map copies nothing, so the driver's copies are no measure for it.
            ratio = None if name == "map" and buffers.maps_in_place else ours / raw
            results.append(
                {"job": name, "nbytes": nbytes, "seconds": ours, "driver_seconds": raw, "ratio": ratio}
            )
            rate = f"{nbytes / ours / 1e9:8.2f}" if name in ("upload", "download") else ""
            times = f"{_time_text(ours):>12}{_time_text(raw):>12}"
            console.line(f"{name:<10}{size:>8}{times}{_ratio_text(ratio):>10}{rate}")
        del buffers
        engine.trim()
    console.document({**software, "device": device, "results": results})


def _race(*jobs: _Job) -> list[float]:
    """The median seconds a call of each, warm. They take turns, so that noise falls on all alike."""
    for job in jobs:
        job()
    counts = [max(1, int(_ROUND_SECONDS / _time(job, 1))) for job in jobs]
    rounds = [list(map(_time, jobs, counts)) for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _time(job: _Job, count: int) -> float:
    start = time.perf_counter_ns()
    for _ in range(count):
        job()
    return max(1, time.perf_counter_ns() - start) / count / 1e9


def _ratio_text(ratio: float | None) -> str:
    return "-" if ratio is None else np.format_float_positional(ratio, 3, fractional=False, trim="-")


def _time_text(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.2f} us"
