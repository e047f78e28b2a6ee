"""Moving ordinary arrays, scattered rows and checkpoints: `python -m benchmarks.transfers`."""

import contextlib
import gc
import itertools
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import GIB, KIB, MIB, compare, cuda_peers, run, scaled, size_name

SIZES = [4 * KIB << 2 * step for step in range(10)]


def noise(nbytes):
    return np.resize(np.random.default_rng(0).random(min(nbytes, MIB) // 4, np.float32), nbytes // 4)


def waited_copy(stream, dst, src):
    def call():
        stream.copy(dst, src)
        stream.wait()

    return call


def rivals_for(engine, array, view, up, with_cupy=True):
    """Each moves between the same ordinary array and existing device memory, and waits for the end."""
    (torch, cupy), stream = cuda_peers(engine), engine.service_stream
    rivals = {"dnnl_mem": waited_copy(stream, view, array) if up else lambda: view.download(array)}
    if torch:
        host = torch.from_numpy(array)
        tensor = host.cuda().contiguous()
        rivals["torch"] = (lambda: tensor.copy_(host)) if up else lambda: host.copy_(tensor)
    if cupy and with_cupy:
        theirs, wait = cupy.asarray(array), cupy.cuda.get_current_stream().synchronize
        rivals["CuPy"] = (lambda: theirs.set(array) or wait()) if up else lambda: theirs.get(out=array)
    return rivals


def sweep(engine, up):
    for nbytes in SIZES:
        array = noise(nbytes)
        view, pinned = engine.upload(array), engine.upload(array, "host")
        rivals = rivals_for(engine, array, view, up)
        rivals["pinned"] = waited_copy(engine.service_stream, *((view, pinned) if up else (pinned, view)))
        times = compare(rivals, seconds=0.15, rounds=7)
        row = {"size": size_name(nbytes), **{name: nbytes / seconds / 1e9 for name, seconds in times.items()}}
        if peers := [times[name] for name in ("torch", "CuPy") if name in times]:
            row["time over best peer"] = times["dnnl_mem"] / min(peers)
        yield row | {"staging MiB": engine.stats("host").staging // MIB}


def up(engine):
    """An ordinary array to the device, GB/s"""
    return sweep(engine, True)


def down(engine):
    """The device to an existing ordinary array, GB/s"""
    return sweep(engine, False)


@contextlib.contextmanager
def busy_thread(share=1.0, period=0.02):
    """Another thread runs Python for this share of each period."""
    stop = threading.Event()

    def spin():
        while not stop.is_set():
            end = time.perf_counter() + share * period
            while time.perf_counter() < end:
                pass
            if share < 1:
                stop.wait((1 - share) * period)

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def busy(engine):
    """An ordinary array beside a thread that runs Python, GB/s"""
    cases = [(nbytes * MIB, 1.0, 1) for nbytes in (16, 64, 128, 256, 1024)]
    cases += [(GIB, share, 1) for share in (0.25, 0.5, 0.8)] + [(16 * MIB, 1.0, 2), (256 * MIB, 1.0, 2)]
    data = noise(GIB)
    for nbytes, share, step in cases:
        array = data[: nbytes * step // 4].reshape(-1, 4096)[:, : 4096 // step]
        view = engine.upload(array)
        row = {"array": size_name(nbytes) + ", strided" * (step > 1), "busy": f"{share:.0%}"}
        for way in ("up", "down"):
            rivals = rivals_for(engine, array, view, way == "up", with_cupy=False)
            with busy_thread(share):
                times = compare(rivals, seconds=0, rounds=5 if share == 1 else 3)
            row |= {f"{way}: {name}": nbytes / seconds / 1e9 for name, seconds in times.items()}
        yield row


def pinning(engine):
    """Taking pinned memory from an empty pool, ms"""
    torch = cuda_peers(engine)[0]
    for nbytes in (4 * MIB, 256 * MIB, 4 * GIB):
        held = []
        rivals = {"dnnl_mem": lambda n=nbytes, held=held: held.append(engine.allocate(n, "host"))}
        if torch:
            rivals["torch"] = lambda n=nbytes, held=held: held.append(
                torch.empty(n, dtype=torch.uint8, pin_memory=True)
            )
        yield {"size": size_name(nbytes), **scaled(compare(rivals, seconds=0, rounds=3), 1e3)}


def down_into_new(engine):
    """1 GiB from the device into a new array, GB/s"""
    (torch, cupy), array = cuda_peers(engine), noise(GIB)
    rivals = {"dnnl_mem": engine.upload(array).download}
    if torch:
        rivals["torch"] = torch.from_numpy(array).cuda().cpu
    if cupy:
        rivals["CuPy"] = cupy.asarray(array).get
    yield {name: GIB / seconds / 1e9 for name, seconds in compare(rivals, seconds=0, rounds=5).items()}


def read_rows(view, indices):
    with view.map_rows(indices, access="read"):
        pass


def rows(engine):
    """Reading scattered rows of a 1 GiB table, µs; torch's indices are already on the device"""
    torch, table = cuda_peers(engine)[0], noise(GIB)
    storage, tensor = engine.upload(table).storage, torch and torch.from_numpy(table).cuda()
    for count, nbytes in ((1000, 4 * KIB), (10_000, 512), (1000, 32 * KIB)):
        shape = (GIB // nbytes, nbytes // 4)
        view, indices = (
            storage.view(np.float32, shape),
            np.random.default_rng(0).choice(shape[0], count, False),
        )
        rivals = {"dnnl_mem": lambda view=view, indices=indices: read_rows(view, indices)}
        if torch:
            x, i = tensor.view(shape), torch.from_numpy(indices).cuda()
            rivals["torch"] = lambda x=x, i=i: x[i].cpu()
        times = compare(rivals)
        row = {"rows": f"{count:,} x {size_name(nbytes)}", **scaled(times, 1e6)}
        yield row | ({"speed-up": times["torch"] / times["dnnl_mem"]} if torch else {})


def checkpoint(engine):
    """Loading a 4 GiB safetensors file of 128 tensors from the page cache, GB/s"""
    from safetensors.numpy import save_file

    torch, block = cuda_peers(engine)[0], noise(32 * MIB).reshape(2048, -1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        save_file({f"layer.{index}.weight": block for index in range(128)}, path)
        rivals = {"dnnl_mem": (lambda: engine.load_safetensors(path), engine.trim)}
        if torch:
            from safetensors.torch import load_file

            rivals["safetensors"] = (
                lambda: (load_file(path, device="cuda"), torch.cuda.synchronize()),
                torch.cuda.empty_cache,
            )
        for beside, cold in itertools.product((False, True), repeat=2):
            with busy_thread() if beside else contextlib.nullcontext():
                row = {
                    name: _load_speed(load, empty if cold else gc.collect, 1 if beside else 3)
                    for name, (load, empty) in rivals.items()
                }
            ratio = {"speed-up": row["dnnl_mem"] / row["safetensors"]} if torch else {}
            case = {"pool": "emptied before each load" if cold else "warm", "busy thread": beside}
            yield case | row | ratio


def _load_speed(load, prepare, rounds):
    seconds = []
    for _ in range(1 + rounds):
        prepare()
        start = time.perf_counter()
        loaded = load()
        seconds.append(time.perf_counter() - start)
        del loaded
    return 4 * GIB / statistics.median(seconds[1:]) / 1e9


if __name__ == "__main__":
    run(__doc__, [up, down, busy, pinning, down_into_new, rows, checkpoint])
