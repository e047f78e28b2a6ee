"""Finding and starting the runtime, turning its statuses into errors, and calling it in a context.

- The runtime is never finalized: that would tear it down for every library in the process.
- The current context belongs to the thread, and there is no stack of them. Each call saves and restores
  it in its own frame, which also makes a call safe inside another.
- "No context" cannot be restored, so a thread that had none is left with ours.
- On some chips `aclGetRecentErrMsg` allocates device memory, runs a task and waits for it. So it is called
  only for a failure that the status does not explain and that we did not expect.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from dnnl_mem.drivers.ascend.bindings import RESULTS, SIGNATURES, Status
from dnnl_mem.drivers.native import Library
from dnnl_mem.errors import (
    DeviceLostError,
    DeviceNotFoundError,
    DriverError,
    Error,
    OutOfMemoryError,
    UnsupportedError,
)

_LIBRARY_NAMES = ("libacl_rt.so", "libascendcl.so")
_REMEDY = "install the Ascend driver and the CANN toolkit, then source its set_env.sh or set ASCEND_HOME_PATH"

_NAMES = {status.value: f" (ACL_ERROR_{status.name})" for status in Status}
_OUT_OF_MEMORY = {Status.BAD_ALLOC, Status.RT_MEMORY_ALLOCATION, Status.RT_DEVICE_OOM}
_UNSUPPORTED = {Status.API_NOT_SUPPORT, Status.FEATURE_UNSUPPORTED, Status.RT_FEATURE_NOT_SUPPORT}
_LOST = {
    Status.RT_DEVICE_TASK_ABORT,
    Status.RT_LOST_HEARTBEAT,
    Status.RT_DEVICE_MEM_ERROR,
    Status.RT_HBM_MULTI_BIT_ECC_ERROR,
    Status.RT_SOCKET_CLOSE,
}
# The last three are what remains once a framework has finalized the runtime or reset the device.
_GONE = {*_LOST, Status.UNINITIALIZE, Status.RT_CONTEXT_NULL, Status.RT_CONTEXT_RELEASE_ERROR}

_refusals_expected = ContextVar("refusals_expected", default=False)


@functools.cache
def load() -> Library:
    """The first runtime that starts. A failure is not remembered, so the user can mend it and retry."""
    reasons = []
    for path in _candidates():
        try:
            acl = Library(path, SIGNATURES, remedy=_REMEDY, status=ctypes.c_int32, results=RESULTS)
        except DeviceNotFoundError as error:
            reasons.append(str(error).removesuffix(f"; {_REMEDY}"))
            continue
        status = acl.aclInit(None) if acl.has("aclInit") else Status.COMPILING_STUB_MODE
        if status in (0, Status.REPEAT_INITIALIZE):
            return acl
        if status == Status.COMPILING_STUB_MODE:
            reasons.append(f"{path} is a link-time stub, not the runtime")
        else:
            reasons.append(f"{path} did not start ({error_for(acl, 'aclInit', status)})")
    raise DeviceNotFoundError(f"no Ascend runtime: {'; '.join(reasons)}; {_REMEDY}")


def _candidates() -> Iterator[str]:
    yield from _LIBRARY_NAMES
    if home := os.environ.get("ASCEND_HOME_PATH"):
        yield from (os.path.join(home, "lib64", name) for name in _LIBRARY_NAMES)


def error_for(acl: Library, call: str, status: int) -> Error:
    """The error for a call that has just failed on this thread."""
    message = f"{call} returned {status}{_NAMES.get(status, '')}"
    if status in _OUT_OF_MEMORY:
        return OutOfMemoryError(message)
    if status in _UNSUPPORTED:
        return UnsupportedError(f"this Ascend device or driver lacks a feature: {message}")
    if not _refusals_expected.get() and acl.has("aclGetRecentErrMsg") and (text := acl.aclGetRecentErrMsg()):
        message += f": {' '.join(text.decode(errors='replace').split())}"
    return (DeviceLostError if status in _LOST else DriverError)(message, call, status)


@contextlib.contextmanager
def expecting_refusals() -> Iterator[None]:
    """Leave the runtime's own message out of the errors that the `with` body raises."""
    token = _refusals_expected.set(True)
    try:
        yield
    finally:
        _refusals_expected.reset(token)


def passes(trial: Callable[[], bool]) -> bool:
    """Try a feature, and count the runtime's refusal as a failure. Running out of memory still raises."""
    try:
        with expecting_refusals():
            return trial()
    except DeviceLostError:
        raise
    except (UnsupportedError, DriverError):
        return False


def check(acl: Library, call: str, *arguments: Any) -> None:
    """Make a call that needs no context, and raise if it fails."""
    if status := getattr(acl, call)(*arguments):
        raise error_for(acl, call, status)


def _current_context(acl: Library) -> int | None:
    handle = ctypes.c_void_p()
    return None if acl.aclrtGetCurrentContext(handle) else handle.value


class AscendContext:
    """A context of device `index`, through which every call that needs one is made."""

    def __init__(self, acl: Library, handle: int, index: int, *, owned: bool) -> None:
        self.acl = acl
        self.handle = handle
        self.index = index
        self.device_name = f"ascend:{index}"
        self._owned = owned
        self._lost = False

    @classmethod
    def retain_default(cls, acl: Library, index: int) -> AscendContext:
        """Take a reference to the device's default context, which frameworks use too."""
        previous = _current_context(acl)
        handle = ctypes.c_void_p()
        try:
            check(acl, "aclrtSetDevice", index)
            try:
                check(acl, "aclrtGetCurrentContext", handle)
            except BaseException:
                acl.aclrtResetDevice(index)
                raise
        finally:
            if previous:
                acl.aclrtSetCurrentContext(previous)
        return cls(acl, handle.value or 0, index, owned=True)

    def close(self) -> None:
        """Drop our reference to a default context. A borrowed one is left alone."""
        if not self._owned:
            return
        previous = _current_context(self.acl)
        try:
            self.release("aclrtResetDevice", self.index)
        finally:
            # Never restore our own context: the reset may have destroyed it.
            if previous and previous != self.handle:
                self.acl.aclrtSetCurrentContext(previous)

    def status(self, call: str, *arguments: Any) -> int:
        """Make a call in this context, and return its status."""
        acl = self.acl
        function: Callable[..., int] = getattr(acl, call)
        previous = _current_context(acl)
        if previous == self.handle:
            return function(*arguments)
        try:
            refusal: int = acl.aclrtSetCurrentContext(self.handle)
            if refusal == Status.RT_PARAM_INVALID:
                # The context has been destroyed. This status would wrongly blame the call's arguments.
                return Status.RT_CONTEXT_NULL
            return refusal or function(*arguments)
        finally:
            if previous:
                acl.aclrtSetCurrentContext(previous)

    def error(self, call: str, status: int) -> Error:
        """The error for a call that has just failed in this context."""
        self._lost = self._lost or status in _LOST
        return error_for(self.acl, call, status)

    def call(self, call: str, *arguments: Any) -> None:
        """Make a call, and raise if it fails."""
        if status := self.status(call, *arguments):
            raise self.error(call, status)

    def attempt(self, call: str, *arguments: Any) -> bool:
        """Make a call that this runtime may lack or refuse, and say whether it worked."""
        return self.acl.has(call) and not self.status(call, *arguments)

    def create(self, call: str, *arguments: Any) -> int:
        """Make a call whose first parameter receives an address or a handle, and return that."""
        result = ctypes.c_void_p()
        self.call(call, result, *arguments)
        if not result.value:
            raise DriverError(f"{call} reported success, but gave a null result", call)
        return result.value

    def release(self, call: str, *arguments: Any) -> None:
        """Make a call that releases something, and ignore its failure once the device is gone."""
        status = self.status(call, *arguments)
        if status and status not in _GONE and not self._lost:
            raise self.error(call, status)
