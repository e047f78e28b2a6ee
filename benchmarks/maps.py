"""The cost of mapping: `python -m benchmarks.maps`."""

import ctypes

import numpy as np

from benchmarks.timing import KIB, MIB, compare, cuda_peers, run, scaled, size_name
from dnnl_mem.drivers.base import Direction


def raw_copies(engine, device, pinned, nbytes):
    """The floor: a copy down, a wait, a copy up and a wait, with nothing around them."""
    stream = engine.service_stream.native
    if engine.info.backend == "cuda":
        cuda = ctypes.CDLL("libcuda.so.1")
        copy, wait = cuda.cuMemcpyAsync, cuda.cuStreamSynchronize
        copy.argtypes, wait.argtypes = [ctypes.c_uint64] * 4, [ctypes.c_uint64]
        cuda.cuCtxSetCurrent(ctypes.c_void_p(engine.native.context))

        def bare():
            if (
                copy(pinned, device, nbytes, stream)
                or wait(stream)
                or copy(device, pinned, nbytes, stream)
                or wait(stream)
            ):
                raise RuntimeError("a raw CUDA call failed")

        return bare
    driver = engine._open_core().driver

    def through_driver():
        driver.copy(stream, pinned, device, nbytes, Direction.DEVICE_TO_HOST)
        driver.synchronize(stream, None)
        driver.copy(stream, device, pinned, nbytes, Direction.HOST_TO_DEVICE)
        driver.synchronize(stream, None)

    return through_driver


def map_and_unmap(storage, shape=None):
    def call():
        with storage.map(np.float32, shape):
            pass

    return call


def round_trip(engine):
    """A warm read-write map and unmap of device memory, µs"""
    torch, cupy = cuda_peers(engine)
    for nbytes in (4 * KIB, MIB, 16 * MIB, 256 * MIB):
        storage, pinned = engine.allocate(nbytes), engine.allocate(nbytes, "host")
        rivals = {
            "dnnl_mem": map_and_unmap(storage, (nbytes // 128, 32)),
            "raw copies": raw_copies(engine, storage.data_handle, pinned.data_handle, nbytes),
        }
        if torch:
            tensor = torch.ones(nbytes // 4, device="cuda")
            rivals["torch"] = lambda tensor=tensor: tensor.copy_(tensor.cpu())
        if cupy:
            array = cupy.ones(nbytes // 4, np.float32)
            rivals["CuPy"] = lambda array=array: array.set(array.get())
        times = compare(rivals)
        yield {
            "size": size_name(nbytes),
            **scaled(times, 1e6),
            "over raw": times["dnnl_mem"] / times["raw copies"],
        }


def host_memory(engine):
    """A map and unmap of host memory, µs"""
    sizes = (4 * KIB, MIB, 256 * MIB)
    yield scaled(
        compare({size_name(size): map_and_unmap(engine.allocate(size, "host")) for size in sizes}), 1e6
    )


def among_open_maps(engine):
    """A map and unmap of 64 host bytes in the middle of other open maps of the same storage, µs"""
    times = {}
    for count in (10, 10_000):
        storage = engine.allocate(64 * (count + 1), "host")
        parts = [storage.sub_storage(64 * index, 64) for index in range(count + 1)]
        middle = parts.pop(count // 2)
        others = [part.map(access="read" if index % 2 else "read_write") for index, part in enumerate(parts)]
        times |= compare({f"among {count:,}": map_and_unmap(middle)})
        for mapping in others:
            mapping.unmap()
    yield {**scaled(times, 1e6), "ratio": times["among 10,000"] / times["among 10"]}


if __name__ == "__main__":
    run(__doc__, [round_trip, host_memory, among_open_maps])
