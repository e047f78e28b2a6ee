"""Small calls beside torch's, on torch's own stream: `python -m benchmarks.calls`."""

import numpy as np

import dnnl_mem as dm
from benchmarks.timing import compare, cuda_peers, run, scaled

SHAPE = (32, 32)


def our_calls(engine):
    stream, other, array = engine.service_stream, dm.Stream(engine), np.ones(SHAPE, np.float32)
    a, b, pinned = engine.upload(array), engine.upload(array), engine.upload(array, "host")
    turned = b.T

    def upload():
        stream.copy(a, array)
        stream.wait()

    def map_and_unmap(view):
        with view.map():
            pass

    def using():
        with stream.using(a, b):
            pass

    yield "empty", lambda: engine.empty(SHAPE, np.float32)
    yield "queue a copy", lambda: stream.copy(a, b)
    yield "queue a pinned upload", lambda: stream.copy(a, pinned)
    yield "queue a fill", lambda: stream.fill(a, 1.0)
    yield "queue a transposed copy", lambda: stream.copy(a, turned)
    yield "upload, and wait", upload
    yield "download", lambda: a.download(array)
    yield "download into a new array", lambda: a.download()
    yield "map and unmap", lambda: map_and_unmap(a)
    yield "view.copy()", lambda: a.copy()
    yield "record", lambda: stream.record()
    yield "wait_for", lambda: other.wait_for(stream)
    yield "reshape", lambda: a.reshape(16, 64)
    yield "view(dtype)", lambda: a.view(np.int32)
    yield "map and unmap host memory", lambda: map_and_unmap(pinned)
    yield "using", using


def their_calls(torch):
    device, host = torch.device("cuda"), torch.ones(SHAPE)
    stream, other = torch.cuda.current_stream(), torch.cuda.Stream()
    a, b, pinned = host.cuda(), host.cuda(), host.pin_memory()
    turned = b.T
    return {
        "empty": lambda: torch.empty(SHAPE, dtype=torch.float32, device=device),
        "queue a copy": lambda: a.copy_(b),
        "queue a pinned upload": lambda: a.copy_(pinned, non_blocking=True),
        "queue a fill": lambda: a.fill_(1.0),
        "queue a transposed copy": lambda: a.copy_(turned),
        "upload, and wait": lambda: a.copy_(host),
        "download": lambda: host.copy_(a),
        "download into a new array": lambda: a.cpu(),
        "map and unmap": lambda: a.copy_(a.cpu()),
        "view.copy()": lambda: a.clone(),
        "record": lambda: stream.record_event(),
        "wait_for": lambda: other.wait_stream(stream),
        "reshape": lambda: a.reshape(16, 64),
        "view(dtype)": lambda: a.view(torch.int32),
        "using": lambda: (a.record_stream(stream), b.record_stream(stream)),
    }


def small_calls(engine):
    """A call on 4 KiB, after `attach` if torch has the device, µs"""
    theirs = {}
    if torch := cuda_peers(engine)[0]:
        from dnnl_mem.interop.torch import attach

        engine, theirs = attach("cuda:0")[0], their_calls(torch)
    for name, call in our_calls(engine):
        engine.service_stream.wait()
        times = compare({"dnnl_mem": call} | ({"torch": theirs[name]} if name in theirs else {}), rounds=21)
        ratio = {"ratio": times["dnnl_mem"] / times["torch"]} if name in theirs else {}
        yield {"call": name, **scaled(times, 1e6), **ratio}


if __name__ == "__main__":
    run(__doc__, [small_calls])
