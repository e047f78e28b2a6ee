"""What a framework's undeclared work costs us: `python -m benchmarks.frameworks`. It needs CUDA and torch."""

import threading
import time

import numpy as np

import dnnl_mem as dm
from benchmarks.timing import KIB, MIB, compare, cuda_peers, run, scaled

DATA = np.ones(KIB, np.float32)
BUSY_CYCLES = 800_000_000


def _calls(engine, view):
    stream, other, out = engine.service_stream, engine.upload(DATA), DATA.copy()

    def map_and_unmap():
        with view.map():
            pass

    return {
        "map": map_and_unmap,
        "download": lambda: view.download(out),
        "upload": lambda: stream.copy(view, DATA),
        "copy": lambda: stream.copy(view, other),
        "fill": lambda: stream.fill(view, 1.0),
    }


def idle(engine):
    """Calls on 4 KiB while torch's stream is idle, µs"""
    torch, _ = cuda_peers(engine)
    if torch:
        exported = engine.upload(DATA)
        torch.from_dlpack(exported)
        imported = engine.from_dlpack(torch.ones(KIB, device="cuda"))
        views = {"private": engine.upload(DATA), "exported": exported, "imported": imported}
        calls = {name: _calls(engine, view) for name, view in views.items()}
        for call in calls["private"]:
            yield {"call": call} | scaled(compare({name: each[call] for name, each in calls.items()}), 1e6)


def busy(engine):
    """The same on memory that no framework has, while torch's stream is idle and during a long kernel, µs"""
    torch, _ = cuda_peers(engine)
    if torch:
        for name, call in _calls(engine, engine.upload(DATA)).items():
            torch.cuda.synchronize()
            row = {"call": name} | scaled(compare({"idle": call}, seconds=0.05), 1e6)
            torch.cuda._sleep(2 * BUSY_CYCLES)
            row |= scaled(compare({"busy": call}, seconds=0.05), 1e6)
            assert not torch.cuda.current_stream().query(), "the call waited for torch"
            yield row
        torch.cuda.synchronize()


def loader(engine):
    """A thread uploads 64 MiB batches into torch's tensor on its own stream, while torch multiplies, ms"""
    torch, _ = cuda_peers(engine)
    if not torch:
        return
    stream, matrix = dm.Stream(engine), torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    batch = engine.from_dlpack(torch.empty(64 * MIB, dtype=torch.uint8, device="cuda"), stream=stream)
    sources = {"pinned": engine.empty(64 * MIB, np.uint8, "host", stream=stream)}
    sources["ordinary"] = np.ones(64 * MIB, np.uint8)

    def compute():
        torch.cuda.set_device(matrix.device)
        for _ in range(200):
            matrix @ matrix
        torch.cuda.current_stream().synchronize()

    def seconds(*jobs):
        threads, start = [threading.Thread(target=job) for job in jobs], time.perf_counter()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return time.perf_counter() - start

    for name, source in sources.items():

        def upload(source=source):
            for _ in range(100):
                stream.copy(batch, source)
                stream.wait()

        jobs = {"compute": [compute], "uploads": [upload], "both": [compute, upload]}
        yield {"source": name} | scaled(
            {key: min(seconds(*each) for _ in range(3)) for key, each in jobs.items()}, 1e3
        )


if __name__ == "__main__":
    run(__doc__, [idle, busy, loader])
