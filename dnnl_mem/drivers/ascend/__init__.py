"""Huawei Ascend NPUs, through the AscendCL runtime of the CANN toolkit."""

from __future__ import annotations

import ctypes

from dnnl_mem.drivers.ascend import devices, runtime
from dnnl_mem.drivers.ascend.driver import AscendDriver
from dnnl_mem.drivers.base import DeviceInfo, Driver
from dnnl_mem.errors import InvalidArgumentError, UnsupportedError

__all__ = ["adopt_device", "list_devices", "open_device"]


def list_devices() -> list[DeviceInfo]:
    """Describe each visible NPU without starting it, which would take seconds and device memory."""
    acl = runtime.load()
    return [devices.describe(acl, index) for index in range(devices.count(acl))]


def open_device(name: str, share: Driver | None) -> Driver:
    """Open a device in its default context, where a framework's memory and streams are valid too."""
    if share is not None and share.info.name != name:
        raise UnsupportedError(
            f"{name} cannot join the context of {share.info.name}, because an Ascend context has one "
            "device; leave share_context out"
        )
    context = runtime.AscendContext.retain_default(runtime.load(), int(name.removeprefix("ascend:")))
    try:
        if share is not None and share.native.context != context.handle:
            raise UnsupportedError(
                f"the context of {name} is borrowed; borrow it again with Engine.from_native"
            )
        return AscendDriver(context)
    except BaseException:
        context.close()
        raise


def adopt_device(context: int, device: int, driver: int | None) -> Driver:
    """Borrow an `aclrtContext`. `device` is the index of its device, and `driver` is not used."""
    borrowed = runtime.AscendContext(runtime.load(), context, device, owned=False)
    actual = ctypes.c_int32()
    if not context or not borrowed.attempt("aclrtGetDevice", actual):
        raise InvalidArgumentError(
            f"{context:#x} is not a live Ascend context; pass what aclrtGetCurrentContext gives"
        )
    if actual.value != device:
        raise InvalidArgumentError(
            f"context {context:#x} is on device {actual.value}, not {device}; pass device={actual.value}"
        )
    return AscendDriver(borrowed)
