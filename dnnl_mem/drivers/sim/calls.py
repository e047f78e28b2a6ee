"""The base class of the simulated driver's parts, and the decorator for their calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from dnnl_mem.drivers.sim.device import CALLS, SimulatedDevice
from dnnl_mem.drivers.sim.queues import MisuseError, Queue
from dnnl_mem.drivers.sim.races import RaceError
from dnnl_mem.errors import Error

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Connection:
    """What a driver and its optional groups share."""

    def __init__(self, device: SimulatedDevice) -> None:
        self.device = device
        self.closed = False


class Part:
    """A driver or one of its groups."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.device = connection.device
        self._memory = connection.device._memory
        self._history = connection.device._history

    def _queue(self, stream: int) -> Queue:
        try:
            return self.device._queues[stream]
        except KeyError:
            raise MisuseError(f"{stream:#x} is not a live stream") from None


def driver_call(name: str, *, releases: bool = False) -> Callable[[_Method], _Method]:
    """Make a method a driver call: locked, counted, open to `fail_next`, and with its misuse recorded.

    A method whose work races raises `RaceError` after queueing it, which becomes a warning outside the lock.
    """
    CALLS.add(name)

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def call(self: Part, *args: Any, **kwargs: Any) -> Any:
            device = self.device
            try:
                with device._lock:
                    try:
                        device.calls[name] += 1
                        if device._inherited:
                            raise MisuseError("called in a forked child")
                        if self._connection.closed:
                            raise MisuseError("called after the driver was closed")
                        if device._lost:
                            device._drop_work()  # Again, in case the loss was interrupted.
                            if not releases:
                                raise device._lost_error(name)
                        elif device._failures.get(name):
                            device._inject(name)
                        return method(self, *args, **kwargs)
                    except MisuseError as misuse:
                        raise device._violation(name, misuse) from None
                    except (Error, RaceError):
                        raise
                    except BaseException:
                        self._memory.recount()
                        if releases and not device._inherited:
                            # Ctrl-C cannot interrupt a real driver's call, so callers never retry a release.
                            with contextlib.suppress(MisuseError):
                                method(self, *args, **kwargs)
                        raise
            except RaceError as found:
                race = found.race
            return device._report(race)

        return cast(_Method, call)

    return decorate
