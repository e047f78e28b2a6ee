"""Accelerator memory for Python DNN frameworks: engines, streams, storages, and maps into NumPy.

The public API is the names of this module, `dnnl_mem.typing`, `dnnl_mem.testing`, `dnnl_mem.interop.torch`
and `dnnl_mem.interop.cupy`. Start from `Engine`.

Sizes, offsets and strides are bytes, and may be any kind of integer. An omitted `stream` is the one that the
memory was allocated on, and for new memory it is the engine's service stream. Engines, streams, pools,
storages, mappings and checkpoints are context managers.

A dtype is any of NumPy's that holds no objects, an `ml_dtypes` type, a `torch.dtype`, or a name such as
`"bfloat16"` or `"float8_e4m3fn"`. Without `ml_dtypes`, arrays of such types hold the bits as unsigned
integers, so a writing map of one is refused, although `Stream.fill` still takes the number. Types narrower
than a byte travel as `uint8`.

Every example assumes `import numpy as np`, `import dnnl_mem as dm` and `engine = dm.Engine()`.
"""

import sys as _sys
import typing as _typing

from dnnl_mem.errors import (
    DeviceLostError,
    DeviceNotFoundError,
    DriverError,
    Error,
    InvalidArgumentError,
    MapError,
    OutOfMemoryError,
    UnmappedWarning,
    UnsupportedError,
)

if _typing.TYPE_CHECKING:
    from dnnl_mem import testing as testing
    from dnnl_mem import typing as typing
    from dnnl_mem.checkpoint.saving import save_safetensors
    from dnnl_mem.checkpoint.tensors import Checkpoint, FileTensor, open_safetensors
    from dnnl_mem.drivers.base import DeviceInfo, Kind, NativeHandles
    from dnnl_mem.drivers.registry import devices
    from dnnl_mem.engine import Engine
    from dnnl_mem.ipc.handle import IpcHandle
    from dnnl_mem.map_manager import MapManager, Mapping
    from dnnl_mem.memory_pool import PointerInfo, Pool
    from dnnl_mem.pool.report import BlockInfo, Stats
    from dnnl_mem.storage import MemoryStorage
    from dnnl_mem.stream import Event, Stream
    from dnnl_mem.view import TensorView

__version__ = "0.2.0"

__all__ = [
    "BlockInfo",
    "Checkpoint",
    "DeviceInfo",
    "DeviceLostError",
    "DeviceNotFoundError",
    "DriverError",
    "Engine",
    "Error",
    "Event",
    "FileTensor",
    "InvalidArgumentError",
    "IpcHandle",
    "Kind",
    "MapError",
    "MapManager",
    "Mapping",
    "MemoryStorage",
    "NativeHandles",
    "OutOfMemoryError",
    "PointerInfo",
    "Pool",
    "Stats",
    "Stream",
    "TensorView",
    "UnmappedWarning",
    "UnsupportedError",
    "devices",
    "open_safetensors",
    "save_safetensors",
]

# Each name's module is imported on first use, so that importing the package costs almost nothing.
_MODULES = {
    "BlockInfo": "pool.report",
    "Checkpoint": "checkpoint.tensors",
    "DeviceInfo": "drivers.base",
    "Engine": "engine",
    "Event": "stream",
    "FileTensor": "checkpoint.tensors",
    "IpcHandle": "ipc.handle",
    "Kind": "drivers.base",
    "MapManager": "map_manager",
    "Mapping": "map_manager",
    "MemoryStorage": "storage",
    "NativeHandles": "drivers.base",
    "PointerInfo": "memory_pool",
    "Pool": "memory_pool",
    "Stats": "pool.report",
    "Stream": "stream",
    "TensorView": "view",
    "devices": "drivers.registry",
    "open_safetensors": "checkpoint.tensors",
    "save_safetensors": "checkpoint.saving",
}


def _require_linux() -> None:
    """Raise on any other system. This waits for the first use, so that a portable program can import us."""
    if _sys.platform != "linux":
        raise UnsupportedError(
            f"dnnl_mem runs only on Linux, and this is {_sys.platform}; use WSL2 or a Linux container"
        )


if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in (*_MODULES, "testing", "typing"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        from dnnl_mem import _os

        with _os.import_lock:
            module = importlib.import_module(f"{__name__}.{_MODULES.get(name, name)}")
        value = globals()[name] = getattr(module, name) if name in _MODULES else module
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
