"""SYCL's names for a Level Zero device and context, in DLPack and `__sycl_usm_array_interface__`.

Only SYCL knows them. We ask it once, when a framework has loaded it and an export needs the names. If it
cannot be asked, we use Level Zero's number for the GPU.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_char_p, c_void_p

from dnnl_mem._caller import warn
from dnnl_mem.drivers.base import Kind
from dnnl_mem.drivers.dialect import ONEAPI, Device, Dialect, Elements
from dnnl_mem.drivers.level_zero import discovery, sycl, sycl_library
from dnnl_mem.drivers.level_zero.context import LevelZeroContext
from dnnl_mem.errors import UnsupportedError

_HIDDEN = "is not in SYCL's device list, so SYCL cannot use its memory; check ONEAPI_DEVICE_SELECTOR"
_QUEUE_CAPSULE = b"SyclQueueRef"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
# Engines share these queues, which are never destroyed.
# The key holds the context itself (`None` for the default one), because a context's handle may be reused.
_queues: dict[tuple[discovery.Device, LevelZeroContext | None], sycl_library.Object] = {}


class SyclDialect(Dialect):
    # PyTorch announces a tensor with its own number for the GPU.
    exact_index = False
    # PyTorch finds the GPU of a tensor from its pointer.
    empty_is_null = False
    array_interface = "__sycl_usm_array_interface__"

    def __init__(self, gpu: discovery.Device, context: LevelZeroContext) -> None:
        super().__init__((ONEAPI, gpu.index))
        self._gpu = gpu
        self._context = context
        self._sycl_device: sycl.SyclDevice | None = None
        self._filter: str | None = None
        self._asked = False
        self._modules_seen = 0

    @property
    def device(self) -> Device:
        self._ask()
        return self._device

    def accepts(self, device: Device) -> bool:
        return device[0] == ONEAPI

    def describes(self, kind: str, registered: bool) -> bool:
        # SYCL knows only what the driver allocated.
        return kind != Kind.UNKNOWN and not registered

    def describe(self, elements: Elements) -> dict[str, object]:
        address, lowest, shape, strides, itemsize, typestr, read_only = elements
        self._ask()
        return {
            "version": 1,
            "data": (lowest, read_only),
            "offset": (address - lowest) // itemsize,
            "shape": shape,
            "strides": None if strides is None else tuple(stride // itemsize for stride in strides),
            "typestr": typestr,
            "syclobj": self._filter or self,
        }

    def _get_capsule(self) -> object:
        """A `sycl::queue` on our device and in our context, as the consumer of a `syclobj` asks for it."""
        self._ask()
        device, context = self._sycl_device, self._context
        if device is None:
            raise UnsupportedError(f"{self._gpu.info.name} {_HIDDEN}")
        key = self._gpu, None if context.is_default else context
        if key not in _queues:
            theirs = device.default_context(context.handle)
            if theirs is None:
                if context._owned:
                    # The consumer may keep the queue, and allocate on it, long after our memory has gone.
                    LevelZeroContext.join(self._gpu, context.handle)
                theirs = device.borrow_context(context.handle)
            _queues.setdefault(key, device.create_queue(theirs))
        return _new_capsule(ctypes.addressof(_queues[key]), _QUEUE_CAPSULE, None)

    def _ask(self) -> None:
        """Take SYCL's names for the device, the first time that SYCL is found loaded."""
        # Looking for SYCL takes milliseconds, and only an import can load it, so look again only after one.
        if self._asked or (modules := len(sys.modules)) == self._modules_seen:
            return
        discovery.devices()  # This raises in a forked child.
        gpu, problem = self._gpu, None
        try:
            if (runtime := sycl_library.loaded()) is None:
                self._modules_seen = modules
                return
            self._sycl_device = sycl.SyclDevice.find(runtime, gpu.handle, (gpu.parent or gpu).handle)
        except UnsupportedError as error:
            self._filter = f"level_zero:gpu:{gpu.index}"
            problem = f"is exported under Level Zero's number, which may not be SYCL's: {error}"
        else:
            if self._sycl_device is not None:
                self._device = ONEAPI, self._sycl_device.index
            else:
                # Use a number that names no device. Raising would also stop exports to the host and to us.
                self._device, problem = (ONEAPI, sycl.device_count(runtime)), _HIDDEN
        self._asked = True
        if problem:
            warn(f"{gpu.info.name} {problem}")
