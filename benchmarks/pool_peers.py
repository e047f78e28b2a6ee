"""The allocators that ours is compared with: PyTorch's, and UMF's disjoint pool.

PyTorch reads its allocator settings once, so each configuration replays in a process of its own.
"""

import ctypes
import importlib.metadata
import json
import os
import subprocess
import sys
from ctypes import byref, c_size_t, c_void_p

from benchmarks.replay import peak_requested, recorded, replay
from benchmarks.timing import KIB, MIB


def torch_waste(expandable, cap):
    """By trace, peak reserved over peak requested: with memory to spare, and under `cap` times the peak."""
    settings = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    command = [sys.executable, "-m", "benchmarks.pool_peers", str(cap)]
    return json.loads(
        subprocess.run(command, env=os.environ | settings, check=True, stdout=subprocess.PIPE).stdout
    )


def _replay_in_torch(cap):
    import torch

    total, results = torch.cuda.get_device_properties(0).total_memory, {}
    for name, trace in recorded().items():
        peak, results[name] = peak_requested(trace), []
        for fraction in (1.0, cap * peak / total):
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.set_per_process_memory_fraction(fraction)
            try:
                replay(trace, lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device="cuda"))
                results[name].append(torch.cuda.max_memory_reserved() / peak)
            except torch.OutOfMemoryError:
                results[name].append("out of memory")
    return results


class Umf:
    """A disjoint pool over host memory, with Unified Runtime's defaults for device memory."""

    def __init__(self):
        """Raises `ImportError` unless the `umf` package is installed."""
        path = next(file for file in importlib.metadata.files("umf") if file.name == "libumf.so.1").locate()
        self.lib = lib = ctypes.CDLL(str(path))
        lib.umfOsMemoryProviderOps.restype = lib.umfDisjointPoolOps.restype = lib.umfPoolMalloc.restype = (
            c_void_p
        )
        lib.umfPoolMalloc.argtypes, lib.umfPoolFree.argtypes = [c_void_p, c_size_t], [c_void_p, c_void_p]
        source, self.provider, settings, self.pool = (c_void_p() for _ in range(4))
        _check(lib.umfOsMemoryProviderParamsCreate(byref(source)))
        _check(
            lib.umfMemoryProviderCreate(c_void_p(lib.umfOsMemoryProviderOps()), source, byref(self.provider))
        )
        _check(lib.umfDisjointPoolParamsCreate(byref(settings)))
        defaults = {"MaxPoolableSize": 4 * MIB, "Capacity": 4, "SlabMinSize": 64 * KIB, "MinBucketSize": 512}
        for name, value in defaults.items():
            _check(getattr(lib, f"umfDisjointPoolParamsSet{name}")(settings, c_size_t(value)))
        _check(
            lib.umfPoolCreate(
                c_void_p(lib.umfDisjointPoolOps()), self.provider, settings, 0, byref(self.pool)
            )
        )

    def replay(self, trace):
        live, allocate, free, pool = {}, self.lib.umfPoolMalloc, self.lib.umfPoolFree, self.pool
        for key, nbytes in trace:
            if nbytes:
                live[key] = allocate(pool, nbytes)
            else:
                free(pool, live.pop(key))
        for address in live.values():
            free(pool, address)

    def peak_reserved(self):
        peak = c_size_t()
        name = b"umf.provider.by_handle.{}.stats.peak_memory"
        _check(self.lib.umfCtlGet(name, byref(peak), c_size_t(ctypes.sizeof(peak)), self.provider))
        return peak.value


def _check(status):
    if status:
        raise RuntimeError(f"UMF returned {status}")


if __name__ == "__main__":
    print(json.dumps(_replay_in_torch(float(sys.argv[1]))))
