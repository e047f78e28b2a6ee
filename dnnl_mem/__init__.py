"""Accelerator memory for Python DNN frameworks: engines, streams, storages, and maps into NumPy.

The names here, `dnnl_mem.testing` and the framework modules of `dnnl_mem.interop` are the public API.
"""

from dnnl_mem.drivers.base import DeviceInfo, Kind
from dnnl_mem.drivers.registry import devices
from dnnl_mem.engine import Engine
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
from dnnl_mem.ipc.handle import IpcHandle
from dnnl_mem.map_manager import MapManager, Mapping
from dnnl_mem.memory_pool import PointerInfo, Pool
from dnnl_mem.pool.report import BlockInfo, Stats
from dnnl_mem.storage import MemoryStorage
from dnnl_mem.stream import Event, Stream
from dnnl_mem.view import TensorView

__version__ = "0.1.0"

__all__ = [
    "BlockInfo",
    "DeviceInfo",
    "DeviceLostError",
    "DeviceNotFoundError",
    "DriverError",
    "Engine",
    "Error",
    "Event",
    "InvalidArgumentError",
    "IpcHandle",
    "Kind",
    "MapError",
    "MapManager",
    "Mapping",
    "MemoryStorage",
    "OutOfMemoryError",
    "PointerInfo",
    "Pool",
    "Stats",
    "Stream",
    "TensorView",
    "UnmappedWarning",
    "UnsupportedError",
    "devices",
]
