"""The driver interface, on one Level Zero device in one context."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from ctypes import byref

from dnnl_mem.drivers.base import Allocation, Direction, Driver, Kind, NativeHandles, Priority, Traits
from dnnl_mem.drivers.level_zero import api, fills, settings
from dnnl_mem.drivers.level_zero.context import LevelZeroContext
from dnnl_mem.drivers.level_zero.copies import Copies
from dnnl_mem.drivers.level_zero.dialect import SyclDialect
from dnnl_mem.drivers.level_zero.discovery import BACKEND, Device
from dnnl_mem.drivers.level_zero.ipc import DmaBufIpc
from dnnl_mem.drivers.level_zero.launches import Launch
from dnnl_mem.drivers.level_zero.loader import failure
from dnnl_mem.drivers.level_zero.memory import Memory
from dnnl_mem.drivers.level_zero.strided import RegionCopy, SpirvRowKernel, SpirvStridedKernel
from dnnl_mem.drivers.level_zero.virtual import LevelZeroVirtualMemory
from dnnl_mem.errors import DeviceLostError, DriverError, InvalidArgumentError, UnsupportedError

_ALIGNMENT = 64


class LevelZeroDriver(Driver):
    """One Level Zero device, in the context with the given handle or else in a new one."""

    def __init__(self, device: Device, context: int | None) -> None:
        self._device = device
        self._context = LevelZeroContext.join(device, context)
        self._ze = self._context.ze
        self._lists = self._context.lists
        self._events = self._context.events
        self._borrowed = self._context.borrowed_events
        self._memory = Memory(self._context, device)
        self._copies = Copies(device.platform.host_import, self._memory.allocations.find)
        self.info = device.info
        self.native = NativeHandles(self._context.handle, device.handle, device.platform.handle)
        self.traits = Traits(
            identity=(BACKEND, device.index),
            # Other shared memory migrates in the driver's SIGSEGV handler, which faulthandler can displace.
            shared_maps_directly=device.shared_is_coherent,
            fill_widths=fills.widths(device),
            # The driver imports only one page for a peer, and goes on using that after it is unmapped.
            peers_reach_pages=False,
            finalizers_use_borrowed_queues=False,
            variable_prefixes=settings.PREFIXES,
            event_domain=(BACKEND, self._context.handle),
        )
        self.dialect = SyclDialect(device, self._context)
        self.host_registration = device.platform.host_import
        self._module = self._context.module(device)
        self.strided_kernel = SpirvStridedKernel(self._can_launch, self._launch)
        self.row_kernel = SpirvRowKernel(self._can_launch, self._launch)
        self.copy_2d = RegionCopy(self._run, self._copies, self._memory.offset)
        if device.virtual_page_size is not None:
            self.virtual_memory = LevelZeroVirtualMemory(self._context, device, device.virtual_page_size)
        if "ipc" in self.info.abilities:
            self.ipc = DmaBufIpc(self._context, self._memory, device)

    def allocate(
        self, kind: Kind, nbytes: int, options: object = None, device_read_only: bool = False
    ) -> int:
        # `device_read_only` is ignored: with read-mostly advice a driver may skip the migration back to the
        # host, which would lose our own copies and fills.
        return self._memory.allocate(kind, nbytes, _ALIGNMENT)

    def free(self, kind: Kind, address: int) -> None:
        self._memory.free(address)

    def query(self, address: int) -> Allocation:
        return self._memory.query(address)

    def free_memory(self) -> int | None:
        if not self._device.platform.reports_free_memory:
            return None
        usable = api.UsableMemory()
        status = self._ze.zeDeviceGetProperties(self._device.handle, byref(api.DeviceProperties(usable)))
        if status == api.Result.ERROR_INVALID_ARGUMENT:
            # A validation layer from before the extension refuses it.
            return None
        if status:
            raise failure("zeDeviceGetProperties", status)
        # The driver's figure may leave out memory that is allocated but not yet in use.
        reported: int = usable.currUsableMemSize
        remaining = self._device.budget.remaining()
        return reported if remaining is None else min(reported, remaining)

    def can_reach(self, other: Driver) -> bool:
        return (
            isinstance(other, LevelZeroDriver)
            and other._context is self._context
            and self._context.reaches(self._device, other._device)
        )

    def create_stream(self, priority: Priority = Priority.NORMAL) -> int:
        try:
            commands = self._context.list_source.take(self._device, priority)
        except (DriverError, UnsupportedError) as error:
            # Intel's driver fails where it has no hardware context of low priority.
            if priority is Priority.NORMAL or isinstance(error, DeviceLostError):
                raise
            return self.create_stream()
        self._context.use_list(commands.handle, lambda: commands)
        return commands.handle

    def destroy_stream(self, stream: int) -> None:
        self._context.drop_list(stream)

    def adopt_stream(self, stream: int) -> None:
        self._context.use_list(stream, lambda: self._context.list_source.borrow(self._device, stream))
        try:
            runs_on = self._lists[stream].device
            if not self._context.reaches(runs_on, self._device):
                raise InvalidArgumentError(
                    f"command list {stream:#x} runs on {runs_on.info.name}, which cannot reach the memory of "
                    f"{self.info.name}; pass one of that device's lists"
                )
        except BaseException:
            self._context.drop_list(stream)
            raise

    def disown_stream(self, stream: int) -> None:
        self._context.drop_list(stream)

    def exclusive(self, stream: int) -> AbstractContextManager[object]:
        return self._context.exclusive(stream)

    def copy(self, stream: int, dst: int, src: int, nbytes: int, direction: Direction) -> None:
        self._run(stream, self._copies.copy, dst, src, nbytes, direction)

    def fill(self, stream: int, address: int, pattern: bytes, nbytes: int) -> None:
        self._run(stream, self._copies.fill, address, pattern, nbytes)

    def synchronize(self, stream: int, timeout: float | None) -> bool:
        return self._lists[stream].synchronize(timeout)

    def synchronize_device(self) -> None:
        self._context.synchronize()

    def record(self, stream: int, timing: bool = False) -> int:
        commands = self._lists[stream]
        return commands.record_time() if timing else commands.record()

    def seconds_between(self, start: int, end: int) -> float:
        return self._events.stamps.seconds_between(start, end)

    def native_event(self, event: int) -> int:
        if event in self._borrowed:
            return self._borrowed.handle(event)
        self._events.wait_until_appended(event)
        return event

    def adopt_event(self, handle: int) -> int:
        return handle if self._events.is_ours(handle) else self._borrowed.adopt(self._device, handle)

    def disown_event(self, event: int) -> None:
        if event in self._borrowed:
            self._borrowed.disown(event)

    def wait_event(self, stream: int, event: int) -> None:
        if event in self._borrowed:
            self._lists[stream].wait_borrowed_event(self._borrowed.handle(event))
        else:
            self._lists[stream].wait_event(event)

    def synchronize_event(self, event: int, timeout: float | None) -> bool:
        if event in self._borrowed:
            return self._borrowed.wait(event, timeout)
        if complete := self._events.wait(event, timeout):
            self._events.stamps.note_complete(event)
        return complete

    def release_event(self, event: int) -> None:
        self._events.release(event)

    def close(self) -> None:
        self._context.leave(self._device)

    def _run(self, stream: int, work: Callable[..., object], *args: object) -> None:
        self._lists[stream].run(self._device, work, *args)

    def _can_launch(self) -> bool:
        if self._context.has_pages and self._device.kernels_keep_pages:
            self._module.disable(
                "beside virtual memory they can crash this driver; update it to release 24.31"
            )
        return self._module.is_ready()

    def _launch(self, stream: int, launch: Launch) -> None:
        # A borrowed list may be a sub-device's, and needs that one's build of the kernel.
        self._run(stream, lambda commands: self._context.module(commands.device).launch(commands, launch))
