"""The shipped PTX, loaded into a context.

Loading and unloading a module wait for all work in the context, and hold up other threads' calls meanwhile.
So a context's first driver loads it as it opens, later drivers share it, and the last unloads it.

`join` counts its user before it reads `_retired`, and `close` sets that before it last reads the count. So
whichever way the two race, no module is unloaded under a user.
"""

from __future__ import annotations

import logging
from ctypes import byref, c_char_p, c_void_p
from pathlib import Path

from dnnl_mem.drivers.cuda.context import CudaContext, this_thread
from dnnl_mem.drivers.cuda.status import error_for
from dnnl_mem.errors import DeviceLostError, Error, OutOfMemoryError, UnsupportedError

PTX = Path(__file__).with_name("kernels.ptx")
_KERNELS = (b"copy_rows", b"copy_narrow", b"copy_8", b"copy_16", b"fill")

_by_context: dict[int, Module] = {}


def open_module(context: CudaContext) -> Module:
    """The context's module, loaded if it can be. The caller closes it, once, before the context."""
    module = _by_context.get(context.handle)
    if module is None or not module.join():
        module = _by_context[context.handle] = Module(context)
    try:
        module.is_ready()
    except BaseException:
        module.close()
        raise
    return module


class Module:
    """Our kernels in one context."""

    def __init__(self, context: CudaContext) -> None:
        self._context = context
        self._launch = context.cuda.unchecked("cuLaunchKernel")
        self._functions: dict[bytes, c_void_p] = {}
        self._refusal = ""
        self._may_load = True
        # Threads that race to load it each do, which is simpler than making them wait.
        self._handles: list[int] = []
        self._users = [None]
        self._retired = False

    def join(self) -> bool:
        """Count another user, unless the last has left."""
        self._users.append(None)
        return not self._retired

    def close(self) -> None:
        self._users.pop()
        if self._users:
            return
        self._retired = True
        while self._handles and not self._users:
            self._context.release(self._context.cuda.cuModuleUnload, self._handles.pop())

    def is_ready(self) -> bool:
        if not self._functions and self._may_load:
            try:
                self._load()
            except DeviceLostError:
                raise
            except Error as error:
                self._refusal = str(error)
                logging.getLogger("dnnl_mem").info("the kernels were not built: %s", self._refusal)
                self._may_load = isinstance(error, OutOfMemoryError)
        return bool(self._functions)

    def launch(
        self, kernel: bytes, blocks: int, threads: int, shared_bytes: int, stream: int, job: bytes
    ) -> None:
        """Queue a kernel whose one parameter is `job`, as `blocks` thread blocks."""
        if not (self._functions or self.is_ready()):
            raise UnsupportedError(f"our CUDA kernels could not be loaded: {self._refusal}")
        function, queue, parameters = self._functions[kernel], c_void_p(stream), byref(c_char_p(job))
        arguments = (function, blocks, 1, 1, threads, 1, 1, shared_bytes, queue, parameters, None)
        bare = self._context.is_current() and not this_thread.keeps_gil
        if status := self._launch(*arguments) if bare else self._context.attempt(self._launch, *arguments):
            raise error_for(self._launch, status)

    def _load(self) -> None:
        ask, cuda = self._context.ask, self._context.cuda
        handle = ask(c_void_p, cuda.cuModuleLoadData, PTX.read_bytes())
        self._handles.append(handle)
        self._functions = {
            name: c_void_p(ask(c_void_p, cuda.cuModuleGetFunction, handle, name)) for name in _KERNELS
        }
