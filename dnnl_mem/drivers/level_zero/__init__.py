"""The Level Zero backend, through ctypes on the loader. Importing it loads no library."""

from __future__ import annotations

from dnnl_mem.drivers.base import DeviceInfo, Driver
from dnnl_mem.drivers.level_zero import discovery
from dnnl_mem.drivers.level_zero.driver import LevelZeroDriver
from dnnl_mem.errors import InvalidArgumentError

__all__ = ["adopt_device", "list_devices", "open_device"]


def list_devices() -> list[DeviceInfo]:
    """Describe the GPUs of every driver, each followed by its sub-devices."""
    return [device.info for device in discovery.devices()]


def open_device(name: str, share: Driver | None) -> Driver:
    """Open a device in the context of `share`, else in its driver's default context, else in a new one."""
    device = next(each for each in discovery.devices() if each.info.name == name)
    return LevelZeroDriver(device, device.platform.default_context if share is None else share.native.context)


def adopt_device(context: int, device: int, driver: int | None) -> Driver:
    """Borrow a `ze_context_handle_t`. The driver's handle follows from the device's, so it is optional."""
    if not context:
        raise InvalidArgumentError("0 is no Level Zero context; pass a ze_context_handle_t")
    devices = {known.handle: known for known in discovery.devices()}
    if device not in devices:
        listed = ", ".join(f"{handle:#x} ({known.info.name})" for handle, known in devices.items())
        raise InvalidArgumentError(f"{device:#x} is not a Level Zero GPU's handle; those are {listed}")
    found = devices[device]
    if driver and driver != found.platform.handle:
        raise InvalidArgumentError(
            f"{found.info.name} belongs to driver {found.platform.handle:#x}, not {driver:#x}; leave it out"
        )
    return LevelZeroDriver(found, context)
