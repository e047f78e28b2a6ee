"""Sum a storage across processes with `torch.distributed`, in place.

Usage: python examples/all_reduce.py

This starts two gloo processes on the loopback interface. Across machines only `init_process_group` differs.
Needs torch.
"""

import os
import tempfile

import numpy as np
import torch
import torch.distributed as dist

import dnnl_mem as dm

PROCESSES, COUNT = 2, 1 << 16


def gradients_of(rank):
    return np.arange(COUNT, dtype=np.float32) * (rank + 1)


def worker(rank, rendezvous):
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=PROCESSES)
    with dm.Engine("cpu") as engine:
        gradients = engine.upload(gradients_of(rank))
        tensor = torch.from_dlpack(gradients)
        assert tensor.data_ptr() == gradients.storage.data_handle
        dist.all_reduce(tensor)
        with gradients.map(access="read") as summed:
            np.testing.assert_array_equal(summed, sum(map(gradients_of, range(PROCESSES))))
    print(f"rank {rank}: the storage holds the sum of {PROCESSES} ranks")
    dist.destroy_process_group()


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (f"file://{folder}/rendezvous",), PROCESSES)


if __name__ == "__main__":
    main()
