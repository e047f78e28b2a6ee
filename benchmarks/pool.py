"""What the pool wastes and what it costs: `python -m benchmarks.pool`."""

from functools import partial

import numpy as np

import dnnl_mem as dm
from benchmarks.pool_peers import Umf, torch_waste
from benchmarks.replay import log_uniform, peak_requested, recorded, replay
from benchmarks.timing import GIB, KIB, MIB, compare, cuda_peers, run, scaled, size_name
from dnnl_mem.testing import SimulatedDevice

CAP = 1.02


def roomy(engine):
    """The engine, unless it has no device memory of its own: then a large simulated device."""
    if engine.info.backend in ("cpu", "sim"):
        return dm.Engine(SimulatedDevice(80 * GIB, poison=False))
    return engine


def waste_of(engine, trace, **settings):
    with dm.Pool(engine, **settings) as pool:
        try:
            replay(trace, partial(engine.allocate, pool=pool))
        except dm.OutOfMemoryError:
            return "out of memory"
        return pool.stats().peak_reserved / peak_requested(trace)


def waste(engine):
    """Peak reserved over peak requested; "capped" allows 1.02 times the trace's peak"""
    theirs = {}
    if cuda_peers(engine)[0]:
        theirs = {"torch": torch_waste(False, CAP), "torch expandable": torch_waste(True, CAP)}
    engine = roomy(engine)
    for name, trace in recorded().items():
        row = {
            "trace": name,
            "dnnl_mem": waste_of(engine, trace),
            "dnnl_mem segments": waste_of(engine, trace, virtual_memory=False),
            "dnnl_mem capped": waste_of(engine, trace, limit=int(CAP * peak_requested(trace))),
        }
        for peer, results in theirs.items():
            row[peer], row[f"{peer} capped"] = results[name]
        yield row


def warm_replay(engine):
    """A warm replay, ms"""
    torch, engine = cuda_peers(engine)[0], roomy(engine)
    for name, trace in recorded().items():
        rivals = {"dnnl_mem": partial(replay, trace, engine.allocate)}
        if torch:
            rivals["torch"] = partial(
                replay, trace, partial(torch.empty, dtype=torch.uint8, device=torch.device("cuda"))
            )
        times = compare(rivals, seconds=0, rounds=5)
        yield {
            "trace": name,
            **scaled(times, 1e3),
            **({"ratio": times["dnnl_mem"] / times["torch"]} if torch else {}),
        }
        engine.trim()
        if torch:
            torch.cuda.empty_cache()


def cold(engine):
    """From an empty pool and back, ms"""
    torch, engine = cuda_peers(engine)[0], roomy(engine)
    jobs = {
        "1 GiB": [GIB],
        "16 GiB": [16 * GIB],
        "300 x 32 MiB": [32 * MIB] * 300,
        "300 x 33 MiB": [33 * MIB] * 300,
        "300 x 33.3 MB": [33_333_333] * 300,
    }
    for name, sizes in jobs.items():

        def cycle(allocate, trim, sizes=sizes):
            [allocate(nbytes) for nbytes in sizes]
            trim()

        rivals = {"dnnl_mem": partial(cycle, engine.allocate, engine.trim)}
        if torch:
            empty = partial(torch.empty, dtype=torch.uint8, device=torch.device("cuda"))
            rivals["torch"] = partial(cycle, empty, torch.cuda.empty_cache)
        times = compare(rivals, seconds=0, rounds=7)
        yield {
            "job": name,
            **scaled(times, 1e3),
            **({"ratio": times["dnnl_mem"] / times["torch"]} if torch else {}),
        }


def allocate_and_drop(engine):
    """Allocating and dropping a cached 1 MiB block, µs"""
    torch, cupy = cuda_peers(engine)
    simulated = dm.Engine("sim")
    rivals = {
        "dnnl_mem": lambda: engine.allocate(MIB),
        "dnnl_mem on sim": lambda: simulated.allocate(MIB),
        "np.empty(4096)": lambda: np.empty(4096),
    }
    if torch:
        device = torch.device("cuda")
        rivals["torch.empty"] = lambda: torch.empty(MIB, dtype=torch.uint8, device=device)
    if cupy:
        rivals["cupy.empty"] = lambda: cupy.empty(MIB, np.uint8)
    for count in (100, 100_000):
        live = [owner.allocate(512) for owner in (engine, simulated) for _ in range(count)]
        yield {"live blocks": count, **scaled(compare(rivals, rounds=41), 1e6)}
        del live


def small_blocks(engine):
    """Log-uniform sizes beside UMF: peak reserved over peak requested, and µs for each allocate and free"""
    engine = roomy(engine)
    for smallest, largest in ((64, 64 * KIB), (64, 4 * MIB), (4 * KIB, 16 * MIB)):
        trace = log_uniform(smallest, largest)
        row = {"sizes": f"{size_name(smallest)} to {size_name(largest)}", "dnnl_mem": waste_of(engine, trace)}
        row["dnnl_mem segments"] = waste_of(engine, trace, virtual_memory=False)
        rivals = {"dnnl_mem µs": partial(replay, trace, engine.allocate)}
        try:
            umf = Umf()
        except ImportError:
            row["UMF"] = "not installed"
        else:
            umf.replay(trace)
            row["UMF"] = umf.peak_reserved() / peak_requested(trace)
            rivals["UMF µs"] = partial(umf.replay, trace)
        yield row | scaled(compare(rivals, seconds=0, rounds=5), 1e6 / sum(nbytes > 0 for _, nbytes in trace))


def pinned(engine):
    """Pinned bytes reserved beyond the request, MiB"""
    for nbytes in (129 * MIB + 512 * KIB, GIB + 1):
        with dm.Pool(engine) as pool, engine.allocate(nbytes, "host", pool=pool):
            yield {"request": size_name(nbytes), "excess": (pool.stats("host").reserved - nbytes) / MIB}


if __name__ == "__main__":
    run(__doc__, [waste, warm_replay, cold, allocate_and_drop, small_blocks, pinned])
