"""`dnnl-mem bench`: times each job beside a baseline, which is a pinned copy or an unpooled allocation.

It never uses shared memory, whose migrations can stall a whole machine.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import dnnl_mem as dm
from dnnl_mem.cli import info
from dnnl_mem.cli.console import Console, size_text
from dnnl_mem.cli.verdicts import MIB, Array

SIZES = (4 << 10, MIB, 16 * MIB, 256 * MIB)
_DEVICE_SHARE = 8
_ROUNDS = 5
_ROUND_SECONDS = 0.01

_Job = Callable[[], object]

_MEANINGS = {
    "map": "a read-write map and unmap, beside a pinned copy each way",
    "upload": "from a NumPy array, beside a copy from pinned memory",
    "download": "into an existing NumPy array, beside a copy into pinned memory",
    "allocate": "allocate and drop, beside the same with pooling off",
}


def _jobs(engine: dm.Engine, nbytes: int) -> dict[str, tuple[_Job, _Job]]:
    """Each job and its baseline, on new memory of this size."""
    stream, unpooled = engine.service_stream, dm.Pool(engine, max_poolable=0)
    array = np.ones(nbytes, np.uint8)
    view, pinned = engine.upload(array), engine.upload(array, "host")
    storage = view.storage

    def copy(dst: dm.TensorView, src: dm.TensorView | Array) -> None:
        stream.copy(dst, src)
        stream.wait()

    up, down = partial(copy, view, pinned), partial(copy, pinned, view)
    return {
        "map": (lambda: storage.map().unmap(), lambda: (down(), up())),
        "upload": (partial(copy, view, array), up),
        "download": (partial(view.download, array), down),
        "allocate": (partial(engine.allocate, nbytes), partial(engine.allocate, nbytes, pool=unpooled)),
    }


def run(device_name: str | None, console: Console) -> None:
    # There is no `with` block, because closing after Ctrl-C would wait for a device that may have hung.
    engine = dm.Engine(device_name)
    software = info.introduce_software(console, engine.info.backend)
    device = info.introduce_device(console, engine.info)
    maps_in_place = engine.allocate(1).is_host_accessible
    total = engine.info.total_memory
    sizes = [nbytes for nbytes in SIZES if total is None or nbytes <= total // _DEVICE_SHARE]
    console.line()
    for name, meaning in _MEANINGS.items():
        console.line(f"{name:<10}{meaning}")
    console.line()
    console.line(f"{'job':<10}{'size':>8}{'dnnl_mem':>12}{'baseline':>12}{'ratio':>10}{'GB/s':>8}")
    results: list[dict[str, object]] = []
    for nbytes in sizes:
        jobs, size = _jobs(engine, nbytes), size_text(nbytes)
        for name in jobs:
            console.progress(len(results) + 1, len(sizes) * len(jobs), f"{name} {size}")
            ours, base = _race(*jobs[name])
            # A map of host memory copies nothing, so it cannot be compared with copies.
            ratio = None if name == "map" and maps_in_place else ours / base
            results.append(
                {"job": name, "nbytes": nbytes, "seconds": ours, "driver_seconds": base, "ratio": ratio}
            )
            rate = f"{nbytes / ours / 1e9:8.2f}" if name in ("upload", "download") else ""
            times = f"{_time_text(ours):>12}{_time_text(base):>12}"
            console.line(f"{name:<10}{size:>8}{times}{_ratio_text(ratio):>10}{rate}")
        del jobs
        engine.trim()
    console.document({**software, "device": device, "results": results})
    engine.close()


def _race(*jobs: _Job) -> list[float]:
    """The median seconds for a warm call of each job. They alternate, so that noise affects all alike."""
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
