"""Worker processes that serve one copy of a model's weights, and see it updated in place.

Usage: python examples/shared_weights.py [DEVICE]
"""

import multiprocessing
import sys

import numpy as np

import dnnl_mem as dm

WORKERS = 2
SHAPES = {"hidden": (256, 1024), "output": (1024, 10)}


def forward(weights, batch):
    return np.maximum(batch @ weights["hidden"], 0) @ weights["output"]


def serve(device, handles, pipe):
    """A worker. A framework would take each view through DLPack; NumPy reads it through a map."""
    with dm.Engine(device) as engine:
        views = {name: engine.open_ipc(handles[name]).view(np.float32, SHAPES[name]) for name in SHAPES}
        while (batch := pipe.recv()) is not None:
            with views["hidden"].map(access="read") as hidden, views["output"].map(access="read") as output:
                logits = forward({"hidden": hidden, "output": output}, batch)
            pipe.send((logits, engine.stats().requested))


def ask(pipes, weights, batch):
    for index, pipe in enumerate(pipes):
        pipe.send(batch)
        logits, allocated = pipe.recv()
        np.testing.assert_allclose(logits, forward(weights, batch), rtol=1e-4)
        print(f"  worker {index}: equal to NumPy's, with {allocated} bytes of its own")


def main(device=None):
    rng = np.random.default_rng(0)
    weights = {name: rng.random(shape, np.float32) for name, shape in SHAPES.items()}
    batch = rng.random((4, 256), np.float32)

    with dm.Engine(device) as engine:
        # One shareable allocation for the whole model, and a sub-storage for each tensor.
        model = engine.allocate(sum(array.nbytes for array in weights.values()), shareable=True, tag="model")
        views, handles, offset = {}, {}, 0
        for name, array in weights.items():
            part = model.sub_storage(offset, array.nbytes)
            views[name] = part.view(array.dtype, array.shape)
            engine.service_stream.copy(views[name], array)
            handles[name] = part.export_ipc()
            offset += array.nbytes

        # A forked child could not use a device, so workers are spawned.
        context, pipes, workers = multiprocessing.get_context("spawn"), [], []
        for _ in range(WORKERS):
            ours, theirs = context.Pipe()
            workers.append(
                context.Process(target=serve, args=(engine.info.name, handles, theirs), daemon=True)
            )
            workers[-1].start()
            theirs.close()
            pipes.append(ours)

        print(f"{engine.info.name}: {WORKERS} workers share {model.nbytes:,} bytes")
        ask(pipes, weights, batch)

        # Nothing orders work between processes, so update while the workers wait for a batch.
        with views["output"].map() as output:
            output *= 0.5
        weights["output"] *= 0.5
        print("after halving the output layer in place")
        ask(pipes, weights, batch)

        for pipe, worker in zip(pipes, workers, strict=True):
            pipe.send(None)
            worker.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
