"""Our SPIR-V, built by the driver's compiler on first use, and launched.

- A kernel's arguments are part of its handle, and are captured when it is appended to a list. So a launch
  takes a handle for itself from the idle ones, or creates another. Threads and finalizers need no lock.
- Every address that a kernel touches derives from a pointer argument, whose allocation the driver makes
  resident; mapped pages are resident already. So no kernel asks for indirect access, which would add every
  allocation in the process to each launch and move all shared memory to the device.
"""

from __future__ import annotations

import logging
from collections import defaultdict, deque
from ctypes import byref, c_size_t, c_void_p, create_string_buffer
from importlib import resources

from dnnl_mem.drivers.level_zero import api
from dnnl_mem.drivers.level_zero.discovery import Device
from dnnl_mem.drivers.level_zero.launches import GROUP_SIZE, Launch
from dnnl_mem.drivers.level_zero.lists import CommandList
from dnnl_mem.drivers.level_zero.loader import failure
from dnnl_mem.errors import Error, OutOfMemoryError, UnsupportedError

# Without it, the compiler may address a buffer by unsigned 32-bit offsets from the pointer argument.
_BUILD_FLAGS = b"-ze-opt-greater-than-4GB-buffer-required"
_POINTER_BYTES = 8

_log = logging.getLogger("dnnl_mem")


def spirv() -> bytes:
    return (resources.files("dnnl_mem.drivers.level_zero") / "kernels" / "copies.spv").read_bytes()


class Module:
    """The kernels of one device in one context."""

    def __init__(self, context: int, device: Device) -> None:
        self._ze = device.platform.ze
        self._context = context
        self._device = device
        # Threads that race to the first use each build a module, which is simpler than making them wait.
        self._handles: list[int] = []
        self._problem: str | None = None
        self._kernels: list[int] = []
        self._idle: defaultdict[str, deque[int]] = defaultdict(deque)

    def is_ready(self) -> bool:
        if not self._handles and self._problem is None:
            try:
                self._handles.append(self._build())
            except (Error, OSError) as error:
                _log.info("the kernels of %s were not built: %s", self._device.info.name, str(error))
                # Memory may be free at the next try.
                if not isinstance(error, OutOfMemoryError):
                    self._problem = str(error)
        return bool(self._handles) and self._problem is None

    def disable(self, reason: str) -> None:
        """Answer no to `is_ready` from now on. A launch that was planned before is still made."""
        if self._problem is None:
            _log.info("the kernels of %s are not used: %s", self._device.info.name, reason)
            self._problem = reason

    def launch(self, commands: CommandList, launch: Launch) -> None:
        idle = self._idle[launch.kernel]
        try:
            kernel = idle.pop()
        except IndexError:
            kernel = self._create_kernel(launch.kernel)
        try:
            for index, argument in enumerate(launch.arguments):
                if isinstance(argument, bytes):
                    self._ze.call("zeKernelSetArgumentValue", kernel, index, len(argument), argument)
                else:
                    pointer = byref(c_void_p(argument)) if argument else None
                    self._ze.call("zeKernelSetArgumentValue", kernel, index, _POINTER_BYTES, pointer)
            commands.launch(
                kernel, launch.groups, [each for each in launch.arguments if isinstance(each, int)]
            )
        finally:
            idle.append(kernel)

    def destroy(self) -> None:
        """Destroy the kernels and the module. No list may be running one."""
        self._idle.clear()
        self._ze.release_all("zeKernelDestroy", self._kernels)
        self._ze.release_all("zeModuleDestroy", self._handles)

    def _build(self) -> int:
        code = spirv()
        desc = api.ModuleDesc(
            format=api.MODULE_FORMAT_IL_SPIRV,
            inputSize=len(code),
            pInputModule=code,
            pBuildFlags=_BUILD_FLAGS,
        )
        module, log = c_void_p(), c_void_p()
        status = self._ze.zeModuleCreate(
            self._context, self._device.handle, byref(desc), byref(module), byref(log)
        )
        report = self._consume_log(log.value) if log.value else ""
        if status == api.Result.ERROR_DEPENDENCY_UNAVAILABLE:
            raise UnsupportedError(
                "the GPU driver has no compiler; install it (libigc2 on Debian and Ubuntu)"
            )
        if status:
            raise failure("zeModuleCreate", status, f"our kernels ({report or 'the build log is empty'})")
        return module.value or 0

    def _consume_log(self, log: int) -> str:
        """Read a build log and destroy it. It only adds to a message, so failures are ignored."""
        size = c_size_t()
        self._ze.zeModuleBuildLogGetString(log, byref(size), None)
        text = create_string_buffer(size.value + 1)
        self._ze.zeModuleBuildLogGetString(log, byref(size), text)
        self._ze.zeModuleBuildLogDestroy(log)
        return text.value.decode(errors="replace").strip()

    def _create_kernel(self, name: str) -> int:
        if not (self.is_ready() or self._handles):
            raise UnsupportedError(f"the kernels were not built: {self._problem or 'out of memory'}")
        desc = api.KernelDesc(pKernelName=name.encode())
        kernel = self._ze.create("zeKernelCreate", self._handles[0], byref(desc))
        self._kernels.append(kernel)
        self._ze.call("zeKernelSetGroupSize", kernel, GROUP_SIZE, 1, 1)
        return kernel
