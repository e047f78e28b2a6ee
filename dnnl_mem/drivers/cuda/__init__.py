"""NVIDIA GPUs, through `libcuda.so.1` alone. This package is a `Backend`."""

from __future__ import annotations

from ctypes import c_int

from dnnl_mem.drivers.base import DeviceInfo, Driver
from dnnl_mem.drivers.cuda.context import CudaContext
from dnnl_mem.drivers.cuda.devices import count_devices, describe_device
from dnnl_mem.drivers.cuda.driver import CudaDriver
from dnnl_mem.errors import InvalidArgumentError, UnsupportedError

__all__ = ["adopt_device", "list_devices", "open_device"]


def list_devices() -> list[DeviceInfo]:
    """Describe each visible GPU, without creating a context."""
    return [describe_device(device) for device in range(count_devices())]


def open_device(name: str, share: Driver | None) -> Driver:
    """Open a GPU in its primary context, which is the one that frameworks use."""
    count_devices()  # This starts CUDA.
    device = int(name.removeprefix("cuda:"))
    if share is None:
        return _open(CudaContext(device))
    if not isinstance(share, CudaDriver) or share.context.device != device:
        raise UnsupportedError(
            f"{name} cannot join the context of {share.info.name}, because a CUDA context holds one device; "
            "leave out share_context, which copies between the two do not need"
        )
    return _open(share.context.share())


def adopt_device(context: int, device: int, driver: int | None) -> Driver:
    """Borrow a `CUcontext` on the device with this ordinal."""
    if driver:
        raise InvalidArgumentError(f"CUDA has no driver handle, but got {driver:#x}; leave it out")
    if not context:
        raise InvalidArgumentError("the CUDA context is null; pass the one that cuCtxGetCurrent gives")
    count_devices()
    borrowed = CudaContext(device, borrowed=context)
    actual = borrowed.ask(c_int, borrowed.cuda.cuCtxGetDevice)
    if actual != device:
        raise InvalidArgumentError(
            f"CUDA context {context:#x} is on device {actual}, not {device}; pass device={actual}"
        )
    return _open(borrowed)


def _open(context: CudaContext) -> Driver:
    try:
        return CudaDriver(context)
    except BaseException:
        context.close()
        raise
