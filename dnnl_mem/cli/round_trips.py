"""The round trips of `dnnl-mem check`. Each compares what came back with NumPy's answer.

A round trip keeps nothing, so any memory that the last one finds has leaked.
"""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

import dnnl_mem as dm
from dnnl_mem.cli import layout_trips
from dnnl_mem.cli.verdicts import MIB, SMALL, Array, CheckError, compare, noise, read, require

_CHILD_SECONDS = 60
_INTEL_QUEUE_BYTES = 4344
_PAUSE_SECONDS = 0.02


class RoundTrip(NamedTuple):
    name: str
    run: Callable[[dm.Engine], str | None]
    """It may return a remark for the report."""
    ability: str | None = None
    """The round trip is skipped on a device without this ability."""
    kernel: str | None = None
    """The ability that names its kernel. The report says whether that or the fallback did the work."""


def plan(device: dm.DeviceInfo) -> list[RoundTrip]:
    for_each_kind = {"map": _map, "copy": _copy, "fill": _fill, "pointers": _pointers}
    pages = None if device.backend == "cpu" else "virtual_memory"
    rows = "row kernel" if "row_kernel" in device.abilities else "rows"
    return [
        *(
            RoundTrip(f"{kind} memory: {name}", partial(run, kind=kind))
            for kind in device.kinds
            for name, run in for_each_kind.items()
        ),
        RoundTrip("large fills", layout_trips.large_fills),
        RoundTrip("streams and events", _streams),
        RoundTrip("priorities and after=", _after),
        RoundTrip("borrowed events", _borrowed_events),
        RoundTrip("timing", _timing),
        RoundTrip("closed streams", _closed_streams),
        RoundTrip("threads", _threads),
        RoundTrip("pool", _pool),
        RoundTrip("pipeline", _pipeline),
        RoundTrip("strided copies", layout_trips.strided_copies, kernel="strided_kernel"),
        RoundTrip("transposes", layout_trips.transposes, kernel="strided_kernel"),
        RoundTrip("strided fills", layout_trips.strided_fills, kernel="strided_kernel"),
        RoundTrip(rows, layout_trips.rows, kernel="row_kernel"),
        RoundTrip("two-dimensional copy", layout_trips.copy_2d, "copy_2d"),
        RoundTrip("DLPack", _dlpack),
        RoundTrip("virtual memory", _virtual_memory, "virtual_memory"),
        RoundTrip("sleep and wake", _sleep, pages),
        RoundTrip("growth", _growth, pages),
        RoundTrip("host registration", _host_registration, "host_registration"),
        RoundTrip("IPC", _ipc, "ipc"),
        # This comes late, because it is the most likely to hang a device.
        RoundTrip("past 4 GiB", layout_trips.huge_storage),
        RoundTrip("release", _release),
    ]


def _map(engine: dm.Engine, kind: dm.Kind) -> None:
    data, storage = noise(SMALL), engine.allocate(SMALL, kind)
    with storage.map(access="discard") as array:
        array[:] = data
    with storage.sub_storage(1001, 4099).map() as array:
        compare(array, data[1001:5100], "a map of part of the storage")
        array ^= 0x5A
    data[1001:5100] ^= 0x5A
    with storage.map(access="read") as array:
        compare(array, data, "a map after an edit")


def _copy(engine: dm.Engine, kind: dm.Kind) -> None:
    for other in engine.info.kinds:
        data, background = noise(SMALL), noise(SMALL)
        source, target = engine.upload(data, kind), engine.upload(background, other)
        engine.service_stream.copy(target[3:-4], source[7:])
        background[3:-4] = data[7:]
        compare(target.download(), background, f"an unaligned copy to {other} memory")


def _fill(engine: dm.Engine, kind: dm.Kind) -> None:
    for width in (1, 2, 3, 4, 8, 16):
        data, pattern = noise(SMALL), noise(width)
        view = engine.upload(data, kind)
        engine.service_stream.fill(view.storage.sub_storage(64, 1000 * width), pattern.tobytes())
        data[64 : 64 + 1000 * width] = np.tile(pattern, 1000)
        compare(view.download(), data, f"a fill with a {width}-byte pattern")


def _pointers(engine: dm.Engine, kind: dm.Kind) -> None:
    storage = engine.allocate(100, kind, alignment=SMALL)
    address = storage.data_handle
    require(address % SMALL == 0, f"{address:#x} is not aligned to {SMALL} bytes")
    # An engine answers for its own memory from its tables, so another one is needed to ask the driver.
    with dm.Engine(engine.info, share_context=engine) as other:
        found = other.pointer_info(address + 99).kind
    require(found is kind, f"the driver takes {address + 99:#x} for {found} memory")


def _streams(engine: dm.Engine) -> None:
    data = noise(MIB)
    with dm.Stream(engine) as first, dm.Stream(engine) as second:
        source, middle, target = engine.upload(data), engine.upload(~data), engine.upload(~data)
        first.copy(middle, source)
        second.wait_for(first.record())
        second.copy(target, middle)
        event = second.record()
        event.wait()
        require(event.done(), "an event is not done after a wait for it")
        compare(target.download(), data, "a copy ordered after another stream's")


def _after(engine: dm.Engine) -> None:
    for priority in ("high", "low"):
        with dm.Stream(engine, priority=priority) as stream:
            data = noise(2 * MIB).reshape(2, MIB)
            source, target = engine.upload(data, stream=stream), engine.upload(~data, stream=stream)
            stream.copy(target[0], source[0])
            event = stream.record()
            stream.copy(target[1], source[1])
            compare(target[0].download(after=event), data[0], f"a download after a {priority} stream's event")
            with target[0].map(after=event) as array:
                array ^= 0x5A
            data[0] ^= 0x5A
            compare(target.download(), data, f"an edit after a {priority} stream's event")
            require(stream.done(), "a stream is not done after a wait for it")


def _borrowed_events(engine: dm.Engine) -> None:
    data = noise(MIB)
    with dm.Stream(engine) as first, dm.Stream(engine) as second:
        source, middle, target = engine.upload(data), engine.upload(~data), engine.upload(~data)
        first.copy(middle, source)
        event = first.record()
        borrowed = dm.Event.from_native(engine, event.native, owner=event)
        second.wait_for(borrowed)
        second.copy(target, middle)
        compare(target.download(), data, "a copy ordered after a borrowed event")
        require(borrowed.done(), "a borrowed event is not done after the work that followed it")


def _timing(engine: dm.Engine) -> str:
    """Each event happens between its `record` and the end of its wait, so the host's clock can check it."""

    def stamp() -> tuple[float, dm.Event, float]:
        before = time.perf_counter()
        event = engine.service_stream.record(timing=True)
        event.wait()
        return before, event, time.perf_counter()

    stamp()  # The first may be slow, which would widen the bounds.
    earliest_start, start, latest_start = stamp()
    time.sleep(_PAUSE_SECONDS)
    earliest_end, end, latest_end = stamp()
    seconds, least, most = end.seconds_since(start), earliest_end - latest_start, latest_end - earliest_start
    figures = f"{seconds * 1e3:.2f} ms on the device, {least * 1e3:.2f} to {most * 1e3:.2f} on the host"
    require(0.95 * least <= seconds <= 1.05 * most, f"the clocks disagree: {figures}")
    return figures


def _closed_streams(engine: dm.Engine) -> None:
    data, service = noise(MIB), engine.service_stream
    source, target = engine.upload(data), engine.upload(~data)
    streams, events = [dm.Stream(engine) for _ in range(8)], []
    for stream, start in zip(streams, range(0, MIB, MIB // 8), strict=True):
        stream.wait_for(service)
        events.append(stream.record())
        service.wait_for(events[-1])
        service.copy(target[start : start + MIB // 8], source[start : start + MIB // 8])
    while streams:
        streams.pop().close()
    # These arrays reuse the heap memory of the freed queues, so they change if the driver still writes there.
    bystanders = [np.full(_INTEL_QUEUE_BYTES, 0xFF, np.uint8) for _ in range(3000)]
    compare(target.download(), data, "a copy ordered after streams that have closed")
    while events:
        service.wait_for(events[-1])
        require(events.pop().done(), "an event of a closed stream is not done")
        service.record().wait()
    require(
        all(array.min() == 0xFF for array in bystanders), "an event of a closed stream corrupted the heap"
    )


def _threads(engine: dm.Engine) -> None:
    def travel(data: Array) -> None:
        with dm.Stream(engine) as stream:
            compare(engine.upload(data, stream=stream).download(), data, "a transfer on another thread")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(travel, [noise(SMALL) for _ in range(8)]))


def _pool(engine: dm.Engine) -> None:
    with dm.Pool(engine, zero_init=True, limit=4 * MIB) as pool:
        engine.upload(noise(MIB), pool=pool)
        reused = engine.allocate(MIB, pool=pool)
        compare(read(reused), np.zeros(MIB, np.uint8), "a reused block of a zero_init pool")
        try:
            engine.allocate(4 * MIB, pool=pool)
        except dm.OutOfMemoryError:
            return
    raise CheckError("a pool went past its limit")


def _pipeline(engine: dm.Engine) -> None:
    data = noise(16 * MIB + 12345)
    view = engine.upload(data)
    # Read it with a map first, because a download could undo a fault that the upload has too.
    compare(read(view.storage), data, "a large upload")
    compare(view.download(), data, "a large download")


def _dlpack(engine: dm.Engine) -> None:
    data = noise(SMALL).view(np.int32).reshape(-1, 64)
    view = engine.upload(data)
    imported = engine.from_dlpack(view)
    require(imported.storage.data_handle == view.storage.data_handle, "an import is not at the same address")
    del view
    engine.upload(~data)
    compare(imported.download(), data, "an import that outlived its source")
    compare(np.from_dlpack(engine.upload(data, dm.Kind.HOST), device="cpu"), data, "host memory in NumPy")


def _virtual_memory(engine: dm.Engine) -> None:
    page = max(engine.info.page_size or 0, 2 * MIB)
    # Within this limit, the last block fits only if the pages freed on both sides of `kept` are moved.
    with dm.Pool(engine, virtual_memory=True, limit=5 * page) as pool:
        parts = [noise(2 * page), noise(page), noise(2 * page)]
        before, kept, after = (engine.upload(part, pool=pool) for part in parts)
        del before, after
        data = noise(4 * page)
        compare(engine.upload(data, pool=pool).download(), data, "a block made of moved pages")
        compare(kept.download(), parts[1], "a block whose neighbours were moved")


def _sleep(engine: dm.Engine) -> None:
    with dm.Pool(engine, virtual_memory=True) as pool:
        parts = [noise(5 * MIB + 3), noise(SMALL)]
        views = [engine.upload(part, pool=pool) for part in parts]
        pool.sleep()
        require(not pool.stats().reserved, f"a sleeping pool holds {pool.stats().reserved} bytes")
        # Overwrite the pages that the pool gave up, or it might get them back with their bytes intact.
        engine.upload(noise(8 * MIB))
        pool.wake()
        for view, part in zip(views, parts, strict=True):
            compare(view.download(), part, "a block that has slept")
        pool.sleep(keep=False)
        pool.wake()
        engine.service_stream.copy(views[0], ~parts[0])
        compare(views[0].download(), ~parts[0], "a block that was written after a sleep")


def _growth(engine: dm.Engine) -> None:
    with dm.Pool(engine, virtual_memory=True) as pool:
        data, storage = noise(5 * MIB + 3), engine.allocate(0, pool=pool, max_nbytes=64 * MIB)
        for nbytes in (SMALL, 3 * MIB, data.size):
            old = storage.nbytes
            storage.grow(nbytes)
            engine.service_stream.copy(storage.sub_storage(old, nbytes - old), data[old:nbytes])
        compare(read(storage), data, "a storage that has grown")


def _host_registration(engine: dm.Engine) -> None:
    buffer = np.frombuffer(mmap.mmap(-1, MIB), np.uint8)
    buffer[:] = data = noise(MIB)
    pinned, target = engine.pin(buffer), engine.allocate(MIB)
    require(pinned.data_handle == buffer.ctypes.data, "a pin is not at its buffer's address")
    stream = engine.service_stream
    stream.copy(target, pinned)
    compare(read(target), data, "a copy from a pinned buffer")
    stream.copy(pinned, engine.upload(~data).storage)
    stream.wait()
    compare(buffer, ~data, "a copy into a pinned buffer")


def _ipc(engine: dm.Engine) -> None:
    shared = {}
    for kind in engine.info.kinds:
        with contextlib.suppress(dm.UnsupportedError):
            shared[kind] = engine.allocate(SMALL, kind, shareable=True), noise(SMALL)
    require(bool(shared), "no kind of memory can be shared")
    for storage, data in shared.values():
        engine.service_stream.copy(storage, data)
    handles = [storage.sub_storage(256, 4096).export_ipc() for storage, _ in shared.values()]
    child = subprocess.run(
        [sys.executable, "-P", "-m", "dnnl_mem.cli.importer", engine.info.name],
        input=pickle.dumps(handles),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        capture_output=True,
        timeout=_CHILD_SECONDS,
    )
    last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    require(child.returncode == 0, f"the importing process ended with {child.returncode}: {last_words}")
    for kind, (storage, data) in shared.items():
        data[256 : 256 + 4096] ^= 0xFF
        compare(read(storage), data, f"{kind} memory that another process inverted")


def _release(engine: dm.Engine) -> None:
    gc.collect()
    engine.trim()
    held = {kind.value: nbytes for kind in engine.info.kinds if (nbytes := engine.stats(kind).reserved)}
    engine.close()
    require(not held, f"bytes still held after a trim: {held}")
