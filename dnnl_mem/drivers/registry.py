"""The table of backends, and finding a device by its name."""

from __future__ import annotations

import importlib
import logging
import os
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, cast

from dnnl_mem import _os
from dnnl_mem._caller import warn
from dnnl_mem.drivers import nodes
from dnnl_mem.drivers.base import Backend, DeviceInfo, Driver, ForkedError
from dnnl_mem.errors import DeviceNotFoundError, Error, InvalidArgumentError, UnsupportedError


class _Entry(NamedTuple):
    discovered: bool = True
    """Whether `devices()` lists it, and the default engine may use it."""
    find_nodes: Callable[[], list[nodes.Node]] | None = None
    """Set for a vendor's backend, which starts a library that a forked child must not call."""
    mask: str = ""
    """The variable with which a user hides its devices."""


class _Survey(NamedTuple):
    listed: list[DeviceInfo]
    reason: str | None
    """Why any other device of the backend is missing; `None` if that has been warned of."""


# In order of preference. Each name is also a module of this package.
BACKENDS = {
    "level_zero": _Entry(find_nodes=nodes.intel, mask="ZE_AFFINITY_MASK"),
    "cuda": _Entry(find_nodes=partial(nodes.numbered, "nvidia"), mask="CUDA_VISIBLE_DEVICES"),
    "ascend": _Entry(find_nodes=partial(nodes.numbered, "davinci"), mask="ASCEND_RT_VISIBLE_DEVICES"),
    "cpu": _Entry(),
    "sim": _Entry(discovered=False),
}

_log = logging.getLogger("dnnl_mem")
_NAME = re.compile(r"([a-z_]+)(?:\s*:\s*([0-9]{1,6}(?:\.[0-9]{1,6}){0,3}))?")
_started_by: dict[str, int] = {}
_with_devices: set[str] = set()
_in_default_context: weakref.WeakKeyDictionary[Driver, bool] = weakref.WeakKeyDictionary()


def load(backend: str) -> Backend:
    """Import a backend, unless it was started by the process that this one was forked from."""
    if backend not in BACKENDS:
        raise InvalidArgumentError(f"unknown backend {backend[:80]!r}; use one of {', '.join(BACKENDS)}")
    if BACKENDS[backend].find_nodes and _started_by.setdefault(backend, os.getpid()) != os.getpid():
        raise UnsupportedError(
            f"{backend} was started before this process was forked and cannot be used in it; "
            "start workers with multiprocessing's 'spawn' method"
        )
    with _os.import_lock:
        return cast(Backend, importlib.import_module(f"dnnl_mem.drivers.{backend}"))


def _list(backend: str) -> list[DeviceInfo]:
    try:
        found = load(backend).list_devices()
    except DeviceNotFoundError as error:
        # A vendor's library seldom says that it lacked permission.
        if isinstance(error, ForkedError) or not (denial := _denial(_nodes_of(backend))):
            raise
        raise DeviceNotFoundError(f"{backend} has no device that it can use: {denial}") from error
    if found and BACKENDS[backend].find_nodes:
        _with_devices.add(backend)
    return found


def _survey(backend: str) -> _Survey:
    try:
        return _Survey(_list(backend), "its driver does not list it, and may be too old for it")
    except Error as error:
        inherited = backend in _with_devices and _started_by[backend] != os.getpid()
        if not (inherited or isinstance(error, ForkedError)):
            return _Survey([], str(error))
        warn(f"leaving out the {backend} devices: {error}")
        return _Survey([], None)


def _nodes_of(backend: str) -> list[nodes.Node]:
    find = BACKENDS[backend].find_nodes
    return [] if find is None else find()


def _denial(present: list[nodes.Node]) -> str | None:
    return next(filter(None, map(nodes.Node.denial, present)), None)


def _rank(backend: str, integrated: bool) -> tuple[bool, int]:
    """Less is better. The CPU counts as integrated, and is the last backend."""
    return integrated, list(BACKENDS).index(backend)


def _best_first(found: Iterable[DeviceInfo]) -> list[DeviceInfo]:
    return sorted(found, key=lambda info: _rank(info.backend, info.integrated))


def devices() -> list[DeviceInfo]:
    """List the devices found, best first: discrete ones, integrated ones, and the CPU. Loads the drivers.

    Examples:
        >>> dm.devices()[-1].backend
        'cpu'
    """
    discovered = (backend for backend, entry in BACKENDS.items() if entry.discovered)
    return _best_first(info for backend in discovered for info in _survey(backend).listed)


def _choose() -> DeviceInfo:
    """The best device. No driver is started after one that has a discrete device."""
    surveys: dict[str, _Survey] = {}
    for backend in (backend for backend, entry in BACKENDS.items() if entry.discovered):
        surveys[backend] = _survey(backend)
        if not all(info.integrated for info in surveys[backend].listed):
            break
    best = _best_first(info for survey in surveys.values() for info in survey.listed)[0]
    for backend, entry in BACKENDS.items():
        if entry.find_nodes is not None:
            _explain_choice(best, backend, surveys.get(backend, _Survey([], f"{best.backend} comes first")))
    return best


def _explain_choice(best: DeviceInfo, backend: str, survey: _Survey) -> None:
    """Log why each of the backend's devices is passed over, but warn if one would have been the best."""
    whole, reason = [info for info in survey.listed if "." not in info.name], survey.reason
    for info in whole:
        if info != best:
            why = "a discrete device comes first" if info.integrated > best.integrated else "it comes later"
            _log.info("using %s and not %s: %s", best.name, info.name, why)
    present, mask = _nodes_of(backend), BACKENDS[backend].mask
    if reason is None or len(present) <= len(whole):
        return
    unlisted = Counter(node.integrated for node in present) - Counter(info.integrated for info in whole)
    message = f"using {best.name}, and not a {backend} device that this machine has"
    if mask in os.environ:
        _log.info("%s: %s is set", message, mask)
    elif _rank(backend, min(unlisted)) >= _rank(best.backend, best.integrated):
        _log.info("%s: %s", message, reason)
    else:
        warn(f"{message}: {(whole and _denial(present)) or reason}. To do without it, set DNNL_MEM_DEVICE")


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
        best = _choose()
        backend, name = best.backend, best.name
    if share is not None and share.info.backend != backend:
        raise InvalidArgumentError(
            f"{name} cannot share the context of {share.info.name}; both must be of one backend"
        )
    names = [info.name for info in _list(backend)]
    if name not in names:
        raise DeviceNotFoundError(f"there is no {name}; the {backend} devices are {', '.join(names)}")
    return load(backend).open_device(name, share)


def open_peer(driver: Driver, name: str) -> Driver:
    """Open another device of the driver's backend: in the same context, if that can hold several."""
    backend = load(driver.info.backend)
    try:
        return backend.open_device(name, driver)
    except UnsupportedError:
        return backend.open_device(name, None)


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
