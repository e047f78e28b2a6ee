"""An open driver, and the rules for cleaning up on it.

Invariants:

- Whatever owns a native resource holds its `Context`, so the driver closes last.
- A finalizer's arguments are rooted until it has run. They hold what the cleanup needs, and never lead
  back to the dying object. That fixes the order of teardown, even within a garbage cycle.
- Finalizers do nothing at exit or in a forked child, and never raise.
"""

from __future__ import annotations

import logging
import os
import sys
import weakref
from collections.abc import Callable
from functools import partial

from dnnl_mem import _os
from dnnl_mem._caller import finalizer
from dnnl_mem.drivers.base import Driver
from dnnl_mem.errors import DeviceLostError, Error, UnsupportedError

_log = logging.getLogger("dnnl_mem")
_finalizers: dict[int, tuple[object, Context, Callable[..., object], tuple[object, ...]]] = {}


def release(call: Callable[..., object], *args: object) -> bool:
    """Make a driver call that gives something back, twice if need be, and return whether it is gone.

    Nobody could act on its failure, so that is logged.
    """
    for last_try in (False, True):
        try:
            call(*args)
        except DeviceLostError:
            if last_try:
                return True
        except Error as error:
            if last_try:
                # A handler may keep the record, and through the error's traceback, our callers' memory.
                _log.warning("could not release a native resource: %s", str(error))
        else:
            return True
    return False


class Context:
    """Keeps a driver open for as long as anything needs it."""

    __slots__ = ("__weakref__", "driver", "engine_closed", "forked")

    def __init__(self, driver: Driver, owner: object = None) -> None:
        self.driver = driver
        self.forked = False
        # The engine is closed or gone, so no later call can be counted on to finish deferred cleanup.
        self.engine_closed = False
        weakref.finalize(self, _close, driver, os.getpid(), owner).atexit = False
        _os.watch_forks(self)

    def finalize(self, target: object, cleanup: Callable[..., object], *args: object) -> Callable[[], object]:
        """Run `cleanup(*args)` once: when `target` dies, or when the result is called."""
        # `weakref.finalize` takes longer than recording an event does.
        watch = weakref.ref(target, _finalize)
        _finalizers[id(watch)] = watch, self, cleanup, args
        return partial(_finalize, watch)

    def check_process(self) -> None:
        if self.forked:
            raise UnsupportedError(
                f"this {self.driver.info.name} engine was inherited through fork and cannot be used; start "
                "workers with multiprocessing's 'spawn' method and create an engine in each"
            )

    def _after_fork(self) -> None:
        self.forked = not self.driver.traits.survives_fork


@finalizer
def _finalize(watch: object, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    if not finalizing() and (entry := _finalizers.pop(id(watch), None)) is not None and not entry[1].forked:
        entry[2](*entry[3])


def _close(driver: Driver, pid: int, owner: object) -> None:
    if driver.traits.survives_fork or os.getpid() == pid:
        release(driver.close)
