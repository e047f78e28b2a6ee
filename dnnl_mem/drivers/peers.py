"""Whether one device may touch the memory of another, which takes more than the driver's word.

Some boards report peer access, and then corrupt or refuse what crosses between the cards. So before the first
direct copy, a pattern is moved each way. The verdict lasts for the process, and a bad one holds for both
devices. If no trial can be made, as when a device is full, the answer is no until the next question.
"""

from __future__ import annotations

import contextlib
import ctypes
import logging
import os
from collections.abc import Hashable

from dnnl_mem import _os
from dnnl_mem.drivers.base import Direction, Driver, Kind
from dnnl_mem.errors import DeviceLostError, Error

# On a faulty board a small copy only gives wrong bytes, where a large one can lose the device.
_TRIAL_BYTES = 256 << 10

_log = logging.getLogger("dnnl_mem")
_lock = _os.new_lock()
_verdicts: dict[tuple[Hashable, Hashable], bool] = {}


def may_touch(driver: Driver, owner: Driver, address: int) -> bool:
    """Whether the work of `driver` may use the device memory that `owner` has at `address`. It may block."""
    pair = driver.traits.identity, owner.traits.identity
    if pair[0] == pair[1]:
        return driver.can_reach(owner)
    if driver.info.backend != owner.info.backend or _verdicts.get(pair) is False:
        return False
    found = owner.query(address)
    if is_on_another_device(owner, found.device) or (found.paged and not owner.traits.peers_reach_pages):
        return False
    return verdict(driver, owner) is True


def verdict(driver: Driver, owner: Driver) -> bool | None:
    """Whether the link between two devices is sound, or `None` if it cannot be tried. It may block."""
    pair = driver.traits.identity, owner.traits.identity
    with _lock:
        try:
            if not driver.can_reach(owner):
                _log.info("%s cannot reach the memory of %s", driver.info.name, owner.info.name)
                return None
            if pair not in _verdicts and not _verdicts.setdefault(pair, _passes_trial(driver, owner)):
                _verdicts[pair[::-1]] = False
        except DeviceLostError:
            raise
        except Error as error:
            _log.info("%s could not try %s: %s", driver.info.name, owner.info.name, str(error))
            return None
        finally:
            if not _verdicts.get(pair):
                driver.stop_reaching(owner)
        return _verdicts[pair]


def is_on_another_device(driver: Driver, device: str | None) -> bool:
    """Whether memory of the device with this name is a peer's. Sub-devices count as their parent."""
    return device is not None and device.partition(".")[0] != driver.info.name.partition(".")[0]


def _passes_trial(driver: Driver, owner: Driver) -> bool:
    with contextlib.ExitStack() as stack:
        ours, theirs = _Side(stack, driver), _Side(stack, owner)
        # After Ctrl-C, both queues must end before either side's memory is freed.
        stack.callback(ours.wait)
        stack.callback(theirs.wait)
        for target, source in ((ours, theirs), (theirs, ours)):
            source.write(pattern := os.urandom(_TRIAL_BYTES))
            try:
                ours.copy(target.address, source.address, Direction.DEVICE_TO_DEVICE)
            except DeviceLostError:
                raise
            except Error as error:
                fault = f"failed ({error})"
            else:
                if target.read() == pattern:
                    continue
                fault = "gave wrong bytes"
            names = driver.info.name, owner.info.name
            _log.info("a direct copy between %s and %s %s, so copies pass through the host", *names, fault)
            return False
    _log.info("%s reaches the memory of %s directly", driver.info.name, owner.info.name)
    return True


class _Side:
    """One device's memory and queue in a trial, which are released with the stack."""

    def __init__(self, stack: contextlib.ExitStack, driver: Driver) -> None:
        self._driver = driver
        self._host = driver.allocate(Kind.HOST, _TRIAL_BYTES)
        stack.callback(driver.free, Kind.HOST, self._host)
        self.address = driver.allocate(Kind.DEVICE, _TRIAL_BYTES)
        stack.callback(driver.free, Kind.DEVICE, self.address)
        self._stream = driver.create_stream()
        stack.callback(driver.destroy_stream, self._stream)

    def write(self, data: bytes) -> None:
        ctypes.memmove(self._host, data, _TRIAL_BYTES)
        self.copy(self.address, self._host, Direction.HOST_TO_DEVICE)

    def read(self) -> bytes:
        self.copy(self._host, self.address, Direction.DEVICE_TO_HOST)
        return ctypes.string_at(self._host, _TRIAL_BYTES)

    def copy(self, dst: int, src: int, direction: Direction) -> None:
        self._driver.copy(self._stream, dst, src, _TRIAL_BYTES, direction)
        self.wait()

    def wait(self) -> None:
        self._driver.synchronize(self._stream, None)
