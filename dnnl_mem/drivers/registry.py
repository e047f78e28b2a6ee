"""The table of backends, and finding a device by its name."""

from __future__ import annotations

import importlib
import os
import re
import weakref
from typing import NamedTuple, cast

from dnnl_mem import _os
from dnnl_mem._caller import warn
from dnnl_mem.drivers.base import Backend, DeviceInfo, Driver, ForkedError
from dnnl_mem.errors import DeviceNotFoundError, Error, InvalidArgumentError, UnsupportedError


class _Entry(NamedTuple):
    discovered: bool
    """Whether `devices()` lists it, and the default engine may use it."""
    vendor: bool
    """Whether it starts a library that a forked child must not call."""


# In order of preference. Each name is also a module of this package.
BACKENDS = {
    "level_zero": _Entry(discovered=True, vendor=True),
    "cuda": _Entry(discovered=True, vendor=True),
    "ascend": _Entry(discovered=True, vendor=True),
    "cpu": _Entry(discovered=True, vendor=False),
    "sim": _Entry(discovered=False, vendor=False),
}

_NAME = re.compile(r"([a-z_]+)(?:\s*:\s*([0-9]{1,6}(?:\.[0-9]{1,6}){0,3}))?")
_started_by: dict[str, int] = {}
_with_devices: set[str] = set()
_in_default_context: weakref.WeakKeyDictionary[Driver, bool] = weakref.WeakKeyDictionary()


def load(backend: str) -> Backend:
    """Import a backend, unless it was started by the process that this one was forked from."""
    if backend not in BACKENDS:
        raise InvalidArgumentError(f"unknown backend {backend[:80]!r}; use one of {', '.join(BACKENDS)}")
    if BACKENDS[backend].vendor and _started_by.setdefault(backend, os.getpid()) != os.getpid():
        raise UnsupportedError(
            f"{backend} was started before this process was forked and cannot be used in it; "
            "start workers with multiprocessing's 'spawn' method"
        )
    with _os.import_lock:
        return cast(Backend, importlib.import_module(f"dnnl_mem.drivers.{backend}"))


def _list(backend: str) -> list[DeviceInfo]:
    found = load(backend).list_devices()
    if found and BACKENDS[backend].vendor:
        _with_devices.add(backend)
    return found


def _list_or_nothing(backend: str) -> list[DeviceInfo]:
    try:
        return _list(backend) if BACKENDS[backend].discovered else []
    except Error as error:
        inherited = backend in _with_devices and _started_by[backend] != os.getpid()
        if inherited or isinstance(error, ForkedError):
            warn(f"leaving out the {backend} devices: {error}")
        return []


def devices() -> list[DeviceInfo]:
    """List the devices found, best first; the CPU is always the last. This loads the vendors' drivers."""
    return [info for backend in BACKENDS for info in _list_or_nothing(backend)]


def parse_name(text: str, source: str = "device") -> tuple[str, str]:
    """Return the backend and the full name: `" CUDA"` gives `("cuda", "cuda:0")`."""
    match = _NAME.fullmatch(text.strip().strip("'\"").lower().replace("-zero", "_zero"))
    if match is None or match[1] not in BACKENDS:
        raise InvalidArgumentError(
            f"{source} {text[:80]!r} names no device; use one of {', '.join(BACKENDS)}, "
            "with an optional index as in 'cuda:1'"
        )
    index = ".".join(str(int(part)) for part in (match[2] or "0").split("."))
    return match[1], f"{match[1]}:{index}"


def open_device(device: object, share: Driver | None) -> Driver:
    """Open the given device. With none, open the one that `DNNL_MEM_DEVICE` names, or else the best one."""
    if not (device is None or isinstance(device, str | DeviceInfo)):
        with _os.import_lock:
            from dnnl_mem.drivers import sim

        if not isinstance(device, sim.SimulatedDevice):
            raise TypeError(
                f"device must be a name such as 'cuda:0' or a SimulatedDevice, not {type(device).__name__}"
            )
        return sim.connect(device)
    if isinstance(device, DeviceInfo):
        backend, name = parse_name(device.name)
    elif device is not None:
        backend, name = parse_name(device)
    elif setting := os.environ.get("DNNL_MEM_DEVICE", "").strip():
        backend, name = parse_name(setting, "DNNL_MEM_DEVICE")
    else:
        best = next(info for backend in BACKENDS for info in _list_or_nothing(backend))
        backend, name = best.backend, best.name
    if share is not None and share.info.backend != backend:
        raise InvalidArgumentError(
            f"{name} cannot share the context of {share.info.name}; both must be of one backend"
        )
    names = [info.name for info in _list(backend)]
    if name not in names:
        raise DeviceNotFoundError(f"there is no {name}; the {backend} devices are {', '.join(names)}")
    return load(backend).open_device(name, share)


def shares_streams(driver: Driver) -> bool:
    """Whether the driver takes frameworks' stream handles, and is in the default context, as they are."""
    if driver.dialect.default_stream is None:
        return False
    if driver not in _in_default_context:
        default = open_device(driver.info.name, None)
        try:
            _in_default_context[driver] = default.native == driver.native
        finally:
            default.close()
    return _in_default_context[driver]
