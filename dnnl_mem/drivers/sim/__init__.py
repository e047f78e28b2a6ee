"""The simulated backend: a strict discrete device, made of host memory."""

from __future__ import annotations

from dnnl_mem.drivers.base import DeviceInfo, Driver
from dnnl_mem.drivers.sim.device import SimulatedDevice, live_devices
from dnnl_mem.drivers.sim.driver import SimDriver
from dnnl_mem.errors import InvalidArgumentError

__all__ = ["SimulatedDevice", "adopt_device", "connect", "list_devices", "open_device"]


def connect(device: SimulatedDevice) -> Driver:
    """A new driver for `device`. All drivers of one device share its memory, streams and events."""
    return SimDriver(device)


def list_devices() -> list[DeviceInfo]:
    """The device that `open_device` makes."""
    return [connect(SimulatedDevice()).info]


def open_device(name: str, share: Driver | None) -> Driver:
    """Open a fresh device with the default settings, or the device of `share`."""
    return connect(share.device if isinstance(share, SimDriver) else SimulatedDevice())


def adopt_device(context: int, device: int, driver: int | None) -> Driver:
    """Open the live device that has these native handles."""
    found = live_devices.get(context)
    if found is None or found._native.device != device:
        raise InvalidArgumentError(
            f"no live simulated device has context {context:#x} and device {device:#x}; "
            "pass the handles in `engine.native`"
        )
    return connect(found)
