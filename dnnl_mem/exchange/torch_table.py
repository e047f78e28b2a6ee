"""PyTorch's tensors through DLPack's C exchange API, which spares the Python in `Tensor.__dlpack__`.

Invariants:

- The API's table checks nothing and orders nothing. So it serves only a producer whose `__dlpack__` we know,
  and only where that would simply agree. In every other case `__dlpack__` decides, and raises its own errors.
- The table lends a description and no ownership. The caller holds the tensor's storage.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from struct import Struct
from typing import Any

from dnnl_mem.core.state import Core
from dnnl_mem.drivers import registry
from dnnl_mem.drivers.base import CapturedError, Driver
from dnnl_mem.drivers.dialect import HOST, Device
from dnnl_mem.errors import Error
from dnnl_mem.exchange import capsule
from dnnl_mem.exchange.capsule import Description
from dnnl_mem.layout.host import MEMORY
from dnnl_mem.runtime.queue import Queue, order_native

# A subclass can change what a tensor means in too many ways to test for.
_TYPES = {("torch", "Tensor"), ("torch.nn.parameter", "Parameter")}

# The structures of dlpack.h. Only the header is the same in every major version.
_HEADER = Struct("IIP")
"""major, minor, the table of an older version"""
_FUNCTIONS = Struct("PPPPP")
"""After the header: allocate, export, import, describe (may be null), current stream"""
# It keeps the GIL, and raises what the function has set. Declaring the arguments would only slow the call.
_Function = ctypes.PYFUNCTYPE(ctypes.c_int)
_Result = ctypes.c_uint64 * (capsule.TENSOR_BYTES // 8)


class Table:
    """The functions that PyTorch publishes as `__dlpack_c_exchange_api__`."""

    def __init__(self, torch: Any, describe: int, current_stream: int) -> None:
        self._describe, self._current_stream = _Function(describe), _Function(current_stream)
        self._torch = torch
        self._is_intercepted = torch.overrides.has_torch_function_unary
        self._torch_globals = vars(torch._tensor)

    def take(self, core: Core, x: Any, queue: Queue) -> Description | None:
        """Describe `x`, with its current stream ordered before `queue`. `None` leaves it to `__dlpack__`."""
        try:
            export = x.__dlpack__
            replaced = export.__self__ is not x or export.__globals__ is not self._torch_globals
            if replaced or self._is_intercepted(x) or x.requires_grad or x.is_conj() or x.is_neg():
                return None
            result = _Result()
            if self._describe(ctypes.py_object(x), result):
                return None
            described = capsule.describe(result, 0)
            device = described[0]
            if device == HOST or self._order(core.driver, device, queue.handle, result):
                return described
        except (AttributeError, BufferError, RuntimeError, Error):
            pass
        return None

    def _order(self, driver: Driver, device: Device, follower: int, result: Any) -> bool:
        """Order `follower` after PyTorch's current stream, if that is one that the driver can use."""
        dialect = driver.dialect
        if dialect.default_stream is None or device != dialect.device:
            return False
        # PyTorch exports only from its current device.
        if self._has_several_devices and device[1] != self._torch.accelerator.current_device_index():
            return False
        if not registry.shares_streams(driver):
            return False
        if self._current_stream(device[0], device[1], result):
            return False
        leader = result[0]
        if leader != follower and dialect.stream_number(leader) != dialect.stream_number(follower):
            # A captured stream's work runs only in replays, and following it would make us join the capture.
            with contextlib.suppress(CapturedError):
                order_native(driver, leader, driver, follower)
        return True

    @functools.cached_property
    def _has_several_devices(self) -> bool:
        return bool(self._torch.accelerator.device_count() > 1)


@functools.lru_cache(64)
def table_for(kind: type) -> Table | None:
    """The table of a PyTorch tensor's type, if it has one of a version that we can read."""
    if (kind.__module__, kind.__qualname__) not in _TYPES:
        return None
    # A draft of the API had another name and a bare address, which cannot be checked.
    address = capsule.pointer_in(getattr(kind, "__dlpack_c_exchange_api__", None), b"dlpack_exchange_api")
    while address:
        major, _, older = _HEADER.unpack_from(MEMORY, address)
        if major == capsule.VERSION[0]:
            *_, describe, current_stream = _FUNCTIONS.unpack_from(MEMORY, address + _HEADER.size)
            return Table(sys.modules["torch"], describe, current_stream) if describe else None
        address = older
    return None
