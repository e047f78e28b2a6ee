"""PyTorch: running on its stream, allocating for it, and moving, offloading and saving a module's weights.

The examples also assume `import torch` and `from dnnl_mem.interop.torch import *`.
"""

from __future__ import annotations

import torch

import dnnl_mem as dm
from dnnl_mem.interop._flatten import flatten_module
from dnnl_mem.interop._loading import load_module
from dnnl_mem.interop._matching import IncompatibleKeys
from dnnl_mem.interop._mem_pool import mem_pool
from dnnl_mem.interop._offload.handle import Offload, offload
from dnnl_mem.interop._requirements import require_torch
from dnnl_mem.interop._saving import save_module

__all__ = [
    "IncompatibleKeys",
    "Offload",
    "attach",
    "flatten_module",
    "load_module",
    "mem_pool",
    "offload",
    "save_module",
]


def attach(device: torch.device | str | int | None = None) -> tuple[dm.Engine, dm.Stream]:
    """A new engine in torch's context, and its service stream, which is torch's current stream.

    So by default the engine's work is in order with torch's on that stream, at no cost. `device` is a CPU,
    CUDA or XPU device; by default torch's current accelerator, else the CPU. Where an XPU stream has no
    single command list to borrow, the service stream is our own, and the two wait for each other on the host.
    The caller owns the engine. Does not block. Raises `UnsupportedError` for another device, or for a SYCL
    library that we cannot call.

    Examples:
        >>> engine, stream = attach()
        >>> view = engine.empty(3, torch.float32)
        >>> stream.fill(view, 2)
        >>> torch.from_dlpack(view).sum().item()
        6.0
    """
    if device is None:
        require_torch("2.7", "attach with no device")
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    chosen = torch.device(device)
    if chosen.type == "cpu":
        engine = dm.Engine("cpu")
    elif chosen.type == "cuda" and torch.version.cuda:
        engine = dm.Engine.from_stream(torch.cuda.current_stream(chosen))
    elif chosen.type == "xpu" and getattr(torch.version, "xpu", None):
        engine = dm.Engine.from_stream(torch.xpu.current_stream(chosen))
    else:
        raise dm.UnsupportedError(
            f"cannot attach to {chosen} in torch {torch.__version__}: that takes the CPU, or a build for "
            "CUDA or XPU; create an Engine, exchange tensors by DLPack, and synchronize torch before each map"
        )
    return engine, engine.service_stream
