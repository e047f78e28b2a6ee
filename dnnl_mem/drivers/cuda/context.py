"""Calling CUDA in our context from any thread.

CUDA keeps one current context for each thread, and frameworks read it to learn which device to use. So ours
is current only for the length of a call. The single exception is `CudaContext.stay_current`.

While any thread captures a graph, CUDA by default answers most calls on every thread by invalidating that
capture. A thread in relaxed mode is exempt, so ours is in that mode for the length of such a call.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from ctypes import byref, c_int, c_void_p
from typing import Any, TypeVar

from dnnl_mem.drivers.cuda.bindings import CU_STREAM_CAPTURE_MODE_RELAXED, load
from dnnl_mem.drivers.cuda.status import LOST, ask, error_for

_Result = TypeVar("_Result")

# None of these waits for the device, but any may wait for a thread that does. So they keep the GIL only when
# the caller knows that giving it up costs more.
_SHORT_CALLS = (
    *("cuMemcpyAsync", "cuMemcpy2DAsync_v2", "cuLaunchKernel", "cuStreamQuery"),
    *("cuMemAlloc_v2", "cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemGetInfo_v2"),
)

# These are the everyday work of other streams during a capture, and so need no change of mode.
_SAFE_BESIDE_CAPTURES = frozenset(
    (
        "cuMemcpyAsync",
        "cuLaunchKernel",
        "cuEventRecord",
        "cuStreamWaitEvent",
        *(f"cuMemsetD{bits}Async" for bits in (8, 16, 32)),
    )
)


class _ThreadState(threading.local):
    keeps_gil = False

    def __init__(self) -> None:
        # Where CUDA writes the thread's context, and a pointer to that.
        self.cell = (context := c_void_p(), byref(context))


this_thread = _ThreadState()


RELAXED = CU_STREAM_CAPTURE_MODE_RELAXED
spare_modes: list[tuple[c_int, object]] = []
"""Cells from `new_mode` that are free for reuse. Each holds `RELAXED`."""


def new_mode() -> tuple[c_int, object]:
    """A cell to exchange with the thread's capture mode, and a pointer to it."""
    mode = c_int(RELAXED)
    return mode, byref(mode)


@functools.cache
def bind_exchange_mode() -> Any:
    return load().unchecked("cuThreadExchangeStreamCaptureMode", keeps_gil=True)


def relaxed(function: Callable[..., _Result], *args: Any) -> _Result:
    """Call `function` with this thread in relaxed capture mode."""
    try:
        mode, pointer = cell = spare_modes.pop()
    except IndexError:
        mode, pointer = cell = new_mode()
    exchange_mode = bind_exchange_mode()
    try:
        exchange_mode(pointer)
        return function(*args)
    finally:
        if mode.value != RELAXED:
            exchange_mode(pointer)
        spare_modes.append(cell)


class CudaContext:
    """A reference to a device's primary context, or with `borrowed`, someone else's context."""

    def __init__(self, device: int, borrowed: int | None = None) -> None:
        self.cuda = load()
        self.device = device
        self._borrowed = borrowed
        self.handle = borrowed or relaxed(ask, c_void_p, self.cuda.cuDevicePrimaryCtxRetain, device)
        self._set_current = self.cuda.cuCtxSetCurrent
        self._peek = self.cuda.unchecked("cuCtxGetCurrent", keeps_gil=True)

    def share(self) -> CudaContext:
        """Another reference to the same context, to be closed separately."""
        return CudaContext(self.device, self._borrowed)

    def close(self) -> None:
        if self._borrowed is None:
            release = self.cuda.cuDevicePrimaryCtxRelease_v2
            status = relaxed(release, self.device)
            if status and status not in LOST:
                raise error_for(release, status)

    def is_current(self) -> bool:
        current, pointer = this_thread.cell
        return not self._peek(pointer) and current.value == self.handle

    def attempt(self, function: Any, *args: Any) -> int:
        """Call `function` in this context and return its status."""
        set_current, name = self._set_current, function.__name__
        if this_thread.keeps_gil and name in _SHORT_CALLS:
            function, set_current = map(self.cuda.keeping_gil, (function, set_current))
        current, pointer = this_thread.cell
        if status := self._peek(pointer):
            return int(status)
        previous = current.value
        if name not in _SAFE_BESIDE_CAPTURES:
            function, args = relaxed, (function, *args)
        if previous == self.handle:
            return int(function(*args))
        # Unlike a pop, setting the old context again is right wherever Ctrl-C lands.
        try:
            return int(set_current(self.handle) or function(*args))
        finally:
            set_current(previous)
            # This may be a finalizer, and the code that it interrupted may be about to read the cell.
            current.value = previous

    def within(self, calls: Callable[..., _Result], *args: Any) -> _Result:
        """Run Python code with this context current."""
        current, pointer = this_thread.cell
        if status := self._peek(pointer):
            raise error_for(self._peek, status)
        previous = current.value
        try:
            if status := self._set_current(self.handle):
                raise error_for(self._set_current, status)
            return calls(*args)
        finally:
            self._set_current(previous)
            current.value = previous

    def call(self, function: Any, *args: Any) -> None:
        """Call `function` in this context and raise if it fails."""
        if status := self.attempt(function, *args):
            raise error_for(function, status)

    def ask(self, result_type: Any, function: Any, *args: Any) -> int:
        """As `call`, returning what the function wrote through its first argument."""
        result = result_type()
        self.call(function, byref(result), *args)
        return result.value or 0

    def release(self, function: Any, *args: Any) -> None:
        """As `call`, for a function that frees something: a lost context has freed it already."""
        status = self.attempt(function, *args)
        if status and status not in LOST:
            raise error_for(function, status)

    def stay_current(self) -> bool:
        """Make this context current for good if no framework could tell, and return whether it did.

        That is so for device 0's primary context on a thread that has none: CUDA's runtime would pick it too.
        """
        if self.device != 0 or self._borrowed is not None or ask(c_void_p, self._peek):
            return False
        return not self._set_current(self.handle)
