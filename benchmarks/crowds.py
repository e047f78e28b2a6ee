"""The pool and the maps among many streams, blocks and maps: `python -m benchmarks.crowds`.

It runs on the simulated device, where what is timed is our own work. If the chosen device is CUDA's, the
calls that take a native stream run there instead.
"""

import collections
import gc
import heapq
import random
import statistics
import time
from functools import partial

import numpy as np

import dnnl_mem as dm
from benchmarks.timing import GIB, KIB, MIB, compare, run, scaled
from dnnl_mem.testing import SimulatedDevice


def simulated():
    return dm.Engine(SimulatedDevice(80 * GIB, poison=False))


def log_uniform(rng, steps):
    """Sizes from 256 B to 64 MiB, with heavy-tailed lifetimes."""
    ends = []
    for step in range(steps):
        yield step, int(256 * (64 * MIB / 256) ** rng.random())
        heapq.heappush(ends, (step + 20 * rng.paretovariate(1.1), step))
        while ends and ends[0][0] <= step:
            yield heapq.heappop(ends)[1], 0


def growing_caches(rng, steps):
    """32 caches, each replaced by a slightly larger one."""
    caches = [(-1 - index, rng.randrange(MIB, 32 * MIB)) for index in range(32)]
    yield from caches
    for step in range(steps):
        old, nbytes = caches[index := rng.randrange(32)]
        caches[index] = (step, nbytes + rng.randrange(256 * KIB))
        yield from (caches[index], (old, 0))


def transients(rng, steps):
    """Four transients of 1 to 64 MiB a step, and a small result that stays."""
    for step in range(0, steps, 5):
        yield from ((step + index, rng.randrange(MIB, 64 * MIB)) for index in range(4))
        yield step + 4, rng.randrange(256, 64 * KIB)
        yield from ((step + index, 0) for index in range(4))


WORKLOADS = (log_uniform, growing_caches, transients)


def waste_on_streams(workload, count, steps=4000, lag=0, **settings):
    """Peak reserved over peak live. With a `lag`, no stream is ever idle: each is that many steps behind."""
    device, rng = SimulatedDevice(80 * GIB, poison=False), random.Random(0)
    engine = dm.Engine(device)
    pool, streams = dm.Pool(engine, **settings), [dm.Stream(engine) for _ in range(count)]
    live, total, peak = {}, 0, 0
    gates = collections.deque()
    for key, nbytes in workload(rng, steps):
        if not nbytes:
            total -= live.pop(key).nbytes
            continue
        if lag:
            gates.append(hold_all(device, engine, streams))
            if len(gates) > lag:
                gates.popleft()()
        live[key] = engine.allocate(nbytes, stream=rng.choice(streams), pool=pool)
        total += nbytes
        peak = max(peak, total)
    for release in gates:
        release()
    return pool.stats().peak_reserved / peak


def hold_all(device, engine, streams):
    """Put work on the streams that cannot end before the result is called."""
    gate = dm.Stream(engine)
    held = device.hold(gate)
    held.__enter__()
    device.launch(gate, tuple)
    for stream in streams:
        stream.wait_for(gate)
    return lambda: (held.__exit__(None, None, None), gate.close())


def waste(_):
    """Peak reserved over peak live"""
    for workload in WORKLOADS:
        yield {
            "workload": workload.__doc__,
            "1 stream": waste_on_streams(workload, 1),
            "8 streams": waste_on_streams(workload, 8),
            "8, never idle": waste_on_streams(workload, 8, lag=4),
            "8, segments": waste_on_streams(workload, 8, virtual_memory=False),
        }


def dropped_streams(_):
    """What 1,000 dropped streams hold, each with a 256-byte survivor, MiB"""
    engine = simulated()
    _survivors = [engine.allocate(256, stream=dm.Stream(engine)) for _ in range(1000)]
    yield {"reserved": engine.stats().reserved / MIB}


def keywords(_):
    """A cached allocation and its drop, over the time without keywords"""
    engine = simulated()
    stream, pool = dm.Stream(engine), dm.Pool(engine)
    rivals = {
        "none": lambda: engine.allocate(MIB),
        "stream": lambda: engine.allocate(MIB, stream=stream),
        "pool": lambda: engine.allocate(MIB, pool=pool),
        "tag": lambda: engine.allocate(MIB, tag="weights"),
        "alignment=256": lambda: engine.allocate(MIB, alignment=256),
        "alignment=512": lambda: engine.allocate(MIB, alignment=512),
    }
    times = compare(rivals, rounds=41)
    yield scaled(times, 1 / times["none"])


def on_streams(engine, count, **keywords):
    streams = [dm.Stream(engine) for _ in range(count)]
    return streams, [engine.allocate(KIB, stream=stream, **keywords) for stream in streams]


def from_a_max_idle_pool(engine, count):
    pool = dm.Pool(engine, max_idle=GIB)
    streams, kept = on_streams(engine, count, pool=pool)
    return lambda: engine.allocate(KIB, stream=streams[0], pool=pool), kept


def pointer_info_and_wrap(engine, count):
    kept = on_streams(engine, count)
    address = kept[1][-1].data_handle
    return lambda: (engine.pointer_info(address), engine.wrap(address, KIB)), kept


def pointer_info_among_pools(engine, count):
    kept = [engine.allocate(KIB, pool=dm.Pool(engine)) for _ in range(count)]
    # A search may start at either end, so the address is in the middle.
    address = kept[count // 2].data_handle
    return lambda: (engine.pointer_info(address), engine.wrap(address, KIB)), kept


def among_streams(engine, count):
    streams = [dm.Stream(engine) for _ in range(count)]
    return [stream.native for stream in streams][count // 2], streams


def dlpack_to_a_stream(engine, count):
    view, (handle, kept) = engine.empty(KIB, np.uint8), among_streams(engine, count)
    return lambda: view.__dlpack__(stream=handle), kept


def from_native(engine, count):
    handle, kept = among_streams(engine, count)
    return lambda: dm.Stream.from_native(engine, handle), kept


def among_columns(engine, count, kind):
    kv = engine.empty((8, count + 1, 64), np.float16, kind)
    columns = [kv[:, index] for index in range(count + 1)]
    return columns.pop(count // 2), [column.map(access="read") for column in columns]


def map_a_column(engine, count, kind):
    column, kept = among_columns(engine, count, kind)
    return lambda: column.map().unmap(), kept


def fill_a_column(engine, count, kind):
    (column, kept), stream = among_columns(engine, count, kind), engine.service_stream
    return lambda: (stream.fill(column, 0), stream.wait()), kept


def map_rows(engine, count):
    table = engine.empty((2000 * (count + 1), 4), np.float32, "host")
    *others, ours = np.random.default_rng(0).permutation(len(table)).reshape(-1, 2000)
    return lambda: table.map_rows(ours).unmap(), [table.map_rows(rows, access="read") for rows in others]


def among_maps(engine, count):
    storage = engine.allocate(64 * (count + 1), "host")
    parts = [storage.sub_storage(64 * index, 64) for index in range(count + 1)]
    return parts.pop(count // 2), [part.map(access="read") for part in parts]


def map_and_drop(engine, count):
    part, kept = among_maps(engine, count)
    return lambda: part.map(access="read"), kept


def set_data_handle(engine, count):
    part, kept = among_maps(engine, count)
    return lambda: part.set_data_handle(part.data_handle), kept


def small_upload(engine, count):
    stream, array = dm.Stream(engine), np.zeros(64, np.uint8)
    view, wrapped = engine.upload(array), [engine.wrap(np.zeros(64, np.uint8)) for _ in range(count)]
    target = engine.allocate(64, stream=stream)
    for each in wrapped:
        stream.copy(target, each)
    return lambda: (engine.service_stream.copy(view, array), engine.service_stream.wait()), (
        wrapped,
        stream,
        target,
    )


def replace_a_block(engine, count):
    rng = random.Random(0)
    live = [engine.allocate(rng.randrange(MIB, 8 * MIB)) for _ in range(count)]

    def replace():
        live[rng.randrange(count)] = engine.allocate(rng.randrange(MIB, 8 * MIB))

    for _ in range(count):
        replace()
    return replace, live


CROWDS = {
    "allocate from a max_idle pool": (from_a_max_idle_pool, 10, "streams"),
    "pointer_info and wrap": (pointer_info_and_wrap, 10, "streams"),
    "pointer_info and wrap, among pools": (pointer_info_among_pools, 10, "pools"),
    "__dlpack__(stream=h)": (dlpack_to_a_stream, 10, "streams"),
    "Stream.from_native": (from_native, 10, "streams"),
    "kv[:, i].map(), device": (partial(map_a_column, kind="device"), 10, "such maps"),
    "kv[:, i].map(), host": (partial(map_a_column, kind="host"), 10, "such maps"),
    "fill kv[:, i], device": (partial(fill_a_column, kind="device"), 10, "such maps"),
    "fill kv[:, i], host": (partial(fill_a_column, kind="host"), 10, "such maps"),
    "map_rows of 2,000 rows": (map_rows, 10, "such maps"),
    "map for reading and drop": (map_and_drop, 100, "maps"),
    "a small upload, after any wrap": (small_upload, 100, "queued"),
    "set_data_handle": (set_data_handle, 100, "maps"),
    "replace one of many blocks": (replace_a_block, 100, "live"),
}


def time_scene(scene, engine, count):
    on_cuda = engine.info.backend == "cuda" and scene in (dlpack_to_a_stream, from_native)
    gc.collect()  # Or what is left of the last crowd would count in this one.
    call, _kept = scene(engine if on_cuda else simulated(), count)
    return compare({"call": call})["call"]


def time_first_use(count):
    """A stream is new to a block only once, so each sample needs a new one, whose making is not timed."""
    engine, guests, samples = simulated(), [], []
    storage = engine.allocate(KIB)
    for _ in range(count + 200):
        stream = dm.Stream(engine)
        start = time.perf_counter()
        stream.fill(storage, 0)
        samples.append(time.perf_counter() - start)
        stream.wait()
        guests.append(stream) if len(guests) < count else stream.close()
    return statistics.median(samples[count:])


def growth(name, measure, count, unit):
    times = {f"{factor} N": measure(factor * count) for factor in (1, 10, 100)}
    return {
        "call": name,
        "N": f"{count} {unit}",
        **scaled(times, 1e6),
        "ratio": times["100 N"] / times["1 N"],
    }


def growing_costs(engine):
    """A call among N of something else, µs. No ratio should be above 3"""
    for name, (scene, count, unit) in CROWDS.items():
        yield growth(name, partial(time_scene, scene, engine), count, unit)
    yield growth("a stream's first use of a block", time_first_use, 10, "open guests")


if __name__ == "__main__":
    run(__doc__, [waste, dropped_streams, keywords, growing_costs])
