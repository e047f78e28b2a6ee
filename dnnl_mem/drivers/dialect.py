"""How frameworks name a device, its streams and its memory, in DLPack and the array interfaces."""

from __future__ import annotations

from typing import NamedTuple

Device = tuple[int, int]
"""A DLPack device type, and an index among devices of that type."""

CPU, CUDA, CUDA_HOST, EXTENSION, CUDA_MANAGED, ONEAPI = 1, 2, 3, 12, 13, 14
HOST: Device = (CPU, 0)
HOST_TYPES = (CPU, CUDA_HOST)
"""The device types whose memory is the host's, whichever engine receives it."""
UNORDERED = -1
"""DLPack's stream number for a consumer that does its own ordering."""


class Elements(NamedTuple):
    """What an array interface describes. `strides` are bytes, and `None` for packed elements."""

    address: int
    lowest_address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    itemsize: int
    typestr: str
    read_only: bool


class Dialect:
    """The default dialect, for a device whose frameworks share no stream numbers or array interface."""

    default_stream: int | None = None
    """A handle that is always valid, which DLPack's `stream=None` means. `None` if DLPack's stream
    numbers are not this driver's handles, so that exports wait on the host instead."""
    stream_advice = "pass a native handle, None, or -1 for no ordering"
    exact_index = True
    """Whether a producer's device index can be trusted. If not, the pointer decides."""
    empty_is_null = True
    """Whether an empty tensor may have the null pointer that DLPack asks for."""
    array_interface: str | None = None
    """The attribute through which frameworks read `describe`."""
    stream_protocol: str | None = None
    """The method through which frameworks' streams give a version, 0, and their native handle."""

    def __init__(self, device: Device = HOST) -> None:
        self._device = device

    @property
    def device(self) -> Device:
        """The label of this device's memory."""
        return self._device

    def accepts(self, device: Device) -> bool:
        """Whether memory with this label may be this device's."""
        return device == self.device

    def is_stream(self, number: int) -> bool:
        return 0 <= number < 1 << 64

    def stream_number(self, handle: int) -> int:
        """What DLPack calls a native queue."""
        return handle

    def describes(self, kind: str, registered: bool) -> bool:
        """Whether the array interface can describe such memory. `registered` means pinned in place."""
        return False

    def describe(self, elements: Elements) -> dict[str, object]:
        raise NotImplementedError
