"""Every error and warning that dnnl_mem raises. A wrong type is a plain `TypeError`."""

from __future__ import annotations

import dnnl_mem as dm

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
    """The base of our errors.

    A wrong type is a plain `TypeError`, and what the operating system refuses is an `OSError`.
    """

    mapping: dm.Mapping | None = None
    """The `Mapping` that is still open, when this error interrupted its unmap."""

    def __reduce__(self) -> tuple[object, ...]:
        # Worker pools pickle their errors, and a mapping means nothing in another process.
        return type(self), self.args, {key: value for key, value in vars(self).items() if key != "mapping"}


class InvalidArgumentError(Error, ValueError):
    """A value, file or setting was refused, an object is closed, or a pool is asleep. Nothing has changed.

    It is a `ValueError`. For a bad index it is also an `IndexError`, and for DLPack a `BufferError`.
    """


class OutOfMemoryError(Error, MemoryError):
    """A `MemoryError`: the request does not fit, even after everything reclaimable was reclaimed.

    The figures are bytes, and describe the pool and kind that was asked. The message names the largest
    holders.
    """

    requested: int = 0
    """The size of the request that failed."""
    live: int = 0
    """What the live allocations hold."""
    cached: int = 0
    """What is reserved and free."""
    largest_free: int = 0
    """The largest free block."""


class MapError(Error):
    """An access conflicts with an open map, a map is not open, or the memory's kind is unknown."""


class UnsupportedError(Error):
    """This device, driver or process lacks the ability, or a graph capture forbids the call."""


class DeviceNotFoundError(Error):
    """A named device is missing. The message says why, and what to install."""


class DriverError(Error):
    """A call into the vendor's driver failed."""

    def __init__(self, message: str, call: str = "", code: int = 0) -> None:
        """Make an error with this message, for the native function `call` and its status `code`."""
        super().__init__(message)
        self.call: str = call
        """The name of the native function."""
        self.code: int = code
        """The status that it returned."""


class DeviceLostError(DriverError):
    """A `DriverError`: the device has stopped working. Closing and dropping objects still cleans up."""


class UnmappedWarning(RuntimeWarning):
    """A `RuntimeWarning`: a writing map was dropped while open, and written back only then."""
