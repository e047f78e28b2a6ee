"""A process's first load of a cached checkpoint, beside other loaders: `python -m benchmarks.first_load`."""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.timing import KIB, MIB
from benchmarks.transfers import noise

LAYER = [8 * KIB, 256, 256, 18 * MIB, 6 * MIB, 6 * MIB, 18 * MIB, 8 * KIB, 27 * MIB, 27 * MIB, 27 * MIB]
TENSORS = [480 * MIB, *LAYER * 28]


def write(path):
    from safetensors.numpy import save_file

    blocks = {nbytes: noise(nbytes) for nbytes in set(TENSORS)}
    save_file({f"tensor.{index:03}": blocks[nbytes] for index, nbytes in enumerate(TENSORS)}, path)
    os.sync()


# Each of these imports its library and opens the device, and returns the call to be timed.


def dnnl_mem():
    import dnnl_mem as dm

    # Our names load on first use.
    assert dm.open_safetensors
    return dm.Engine("cuda:0").load_safetensors


def safetensors():
    from safetensors.torch import load_file

    return lambda path: load_file(path, device="cuda")


def safetensors_prefetch():
    from safetensors import safe_open

    return lambda path: dict(iter(safe_open(path, "pt", device="cuda:0").prefetch()))


def fastsafetensors():
    os.environ["FASTSAFETENSORS_ODIRECT"] = "0"
    from fastsafetensors import fastsafe_open

    def load(path):
        with fastsafe_open(path, device="cuda:0", nogds=True) as file:
            return {name: file.get_tensor(name) for name in file.keys()}

    return load


def instanttensor():
    from instanttensor import Backend, safe_open

    def load(path):
        with safe_open(path, "pt", "cuda:0", backend=Backend.MMAP) as file:
            return dict(file.tensors())

    return load


def first_and_second(loader, path, folder):
    import torch

    sys.path[:0] = [folder] if folder else []
    torch.zeros(1, device="cuda").cpu()
    load, speeds = loader(), []
    for _ in range(2):
        start = time.perf_counter()
        loaded = load(path)
        torch.cuda.synchronize()
        speeds.append(sum(TENSORS) / (time.perf_counter() - start) / 1e9)
        assert len(loaded) == len(TENSORS)
        del loaded
    return speeds


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefetch-from", help="a folder that holds safetensors 0.9 or later")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    importlib.import_module("torch")
    peers = (safetensors, fastsafetensors, instanttensor)
    folders = dict.fromkeys([dnnl_mem, *(peer for peer in peers if importlib.util.find_spec(peer.__name__))])
    if arguments.prefetch_from:
        folders[safetensors_prefetch] = arguments.prefetch_from
    samples = {loader: [] for loader in folders}
    with tempfile.TemporaryDirectory() as scratch:
        path = str(Path(scratch) / "model.safetensors")
        in_new_process(write, path)
        for _ in range(arguments.rounds):
            for loader, folder in folders.items():
                samples[loader].append(in_new_process(first_and_second, loader, path, folder))
    print(f"| {len(TENSORS)} tensors, {sum(TENSORS) / 2**30:.1f} GiB, GB/s | first load | second |")
    print("|---|---|---|")
    for loader, speeds in samples.items():
        first, second = map(statistics.median, zip(*speeds, strict=True))
        print(f"| {loader.__name__} | {first:.1f} | {second:.1f} |")


if __name__ == "__main__":
    main()
