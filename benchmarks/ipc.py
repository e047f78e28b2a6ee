"""The cost of opening another process's memory: `python -m benchmarks.ipc`."""

import multiprocessing

import dnnl_mem as dm
from benchmarks.timing import GIB, MIB, compare, run, scaled, size_name

SIZES = (MIB, GIB)


def export(device, pipe):
    with dm.Engine(device) as engine:
        storages = [engine.allocate(nbytes, shareable=True) for nbytes in SIZES]
        for storage in storages:
            engine.service_stream.fill(storage, 1)
        pipe.send([storage.export_ipc() for storage in storages])
        pipe.recv()


def open_and_close(engine):
    """Opening and closing a handle to filled memory, µs"""
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    exporter = context.Process(target=export, args=(engine.info.name, theirs), daemon=True)
    exporter.start()
    theirs.close()
    handles = dict(zip(map(size_name, SIZES), pipe.recv(), strict=True))

    def row(case):
        rivals = {name: lambda handle=handle: engine.open_ipc(handle) for name, handle in handles.items()}
        times = compare(rivals, seconds=1, rounds=21)
        return {"case": case, **scaled(times, 1e6), "ratio": times["1 GiB"] / times["1 MiB"]}

    yield row("first open")
    live = [engine.open_ipc(handle) for handle in handles.values()]
    yield row("already open")
    live.clear()
    pipe.send(None)
    exporter.join()


if __name__ == "__main__":
    run(__doc__, [open_and_close])
