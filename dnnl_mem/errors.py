"""Every error and warning that dnnl_mem raises. A wrong type is a plain `TypeError`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dnnl_mem.map_manager import Mapping

__all__ = [
    "DeviceLostError",
    "DeviceNotFoundError",
    "DriverError",
    "Error",
    "InvalidArgumentError",
    "MapError",
    "OutOfMemoryError",
    "UnmappedWarning",
    "UnsupportedError",
]


class Error(Exception):
    """The base of our errors."""

    mapping: Mapping | None = None
    """The `Mapping` that is still open, when this error interrupted its unmap."""

    def __reduce__(self) -> tuple[object, ...]:
        # Worker pools pickle their errors, and a mapping means nothing in another process.
        return type(self), self.args, {key: value for key, value in vars(self).items() if key != "mapping"}


class InvalidArgumentError(Error, ValueError):
    """A value, file or setting was refused. Nothing has changed."""


class OutOfMemoryError(Error, MemoryError):
    """The request does not fit, even after everything reclaimable was reclaimed.

    The figures are bytes, and describe the pool and kind that was asked.
    """

    requested: int = 0
    live: int = 0
    cached: int = 0
    largest_free: int = 0


class MapError(Error):
    """An access conflicts with an open map, or the memory cannot be mapped that way."""


class UnsupportedError(Error):
    """This device, driver or process lacks the ability."""


class DeviceNotFoundError(Error):
    """The device is missing. The message says why, and what to install."""


class DriverError(Error):
    """The native function `call` returned the status `code`."""

    def __init__(self, message: str, call: str = "", code: int = 0) -> None:
        super().__init__(message)
        self.call = call
        self.code = code


class DeviceLostError(DriverError):
    """The device has stopped working. Closing and dropping objects still cleans up."""


class UnmappedWarning(RuntimeWarning):
    """A writing map was dropped while it was open, and its edits were written back only then."""
