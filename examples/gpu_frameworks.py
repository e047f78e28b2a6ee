"""One pool for torch and CuPy, and tensors passed among them, JAX and us with no copy.

Usage: python examples/gpu_frameworks.py

Needs an NVIDIA GPU, torch, CuPy and JAX.
"""

import os

import cupy
import jax.numpy as jnp
import numpy as np
import torch

from dnnl_mem.interop.cupy import allocator
from dnnl_mem.interop.torch import attach, mem_pool


def main():
    # JAX would otherwise take most of the card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    engine, _ = attach("cuda")
    data = np.arange(1024, dtype=np.float32)
    view = engine.upload(data)

    cupy.cuda.set_allocator(allocator(engine))
    with torch.cuda.use_mem_pool(mem_pool(engine)):
        results = {
            "torch": torch.from_dlpack(view) * 2,
            "CuPy": cupy.from_dlpack(view) * 2,
            "JAX": jnp.from_dlpack(view) * 2,
        }
    for name, result in results.items():
        imported = engine.from_dlpack(result)
        np.testing.assert_array_equal(imported.download(), data * 2)
        pool = engine.pointer_info(imported.storage.data_handle).pool
        print(f"{name} doubled our tensor into {'its own memory' if pool is None else 'our pool'}")


if __name__ == "__main__":
    main()
