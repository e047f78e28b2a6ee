"""The driver interface over a simulated device. Every call enters through `driver_call`."""

from __future__ import annotations

import mmap
from typing import cast

from dnnl_mem.drivers import host_memory
from dnnl_mem.drivers.base import Allocation, DeviceInfo, Direction, Driver, Kind, Priority, Traits
from dnnl_mem.drivers.dialect import EXTENSION, Dialect
from dnnl_mem.drivers.groups import HostRegistration, Ipc
from dnnl_mem.drivers.host_memory import SharedMemory
from dnnl_mem.drivers.sim.calls import Connection, Part, driver_call
from dnnl_mem.drivers.sim.checker import SimChecker
from dnnl_mem.drivers.sim.clocks import Point, note_awaited
from dnnl_mem.drivers.sim.copies import SimCopy2d, SimStridedKernel, queue_copy, queue_fill
from dnnl_mem.drivers.sim.device import MISUSE, SimulatedDevice, handles
from dnnl_mem.drivers.sim.memory import KINDS, NAME, PAGE_SIZE, Role
from dnnl_mem.drivers.sim.pages import SimVirtualMemory
from dnnl_mem.drivers.sim.queues import Event, MisuseError, Queue, Work, finish
from dnnl_mem.errors import DriverError, InvalidArgumentError

Target = tuple[Work | None, Point]
"""The work that a wait needs to finish, and the point that the host is then ordered after."""


class _HostRegistration(Part, HostRegistration):
    granularity = 1

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.domain = ("sim", self.device._native.context)

    @driver_call("register")
    def register(self, address: int, nbytes: int, read_only: bool) -> None:
        if not host_memory.is_mapped(address, nbytes):
            raise MisuseError(f"{nbytes} bytes at {address:#x} are not host memory")
        self._memory.add(address, nbytes, None, Kind.HOST, Role.REGISTRATION).read_only = read_only

    @driver_call("unregister", releases=True)
    def unregister(self, address: int) -> None:
        self._memory.remove(self._memory.area_at(address, Role.REGISTRATION))


class _Ipc(Part, Ipc):
    kinds = (Kind.DEVICE, Kind.HOST)
    granularity = mmap.PAGESIZE

    @driver_call("allocate")
    def allocate(self, kind: Kind, nbytes: int) -> int:
        if kind not in self.kinds or nbytes % self.granularity:
            raise MisuseError(f"{nbytes} bytes of {kind} memory cannot be shareable")
        return self._memory.allocate(kind, nbytes, Role.SHAREABLE)

    @driver_call("free", releases=True)
    def free(self, address: int) -> None:
        self._memory.remove(self._memory.area_at(address, Role.SHAREABLE))

    @driver_call("export_ipc")
    def export(self, address: int, importer: int) -> tuple[bytes, int | None]:
        area = self._memory.area_at(address, Role.SHAREABLE)
        return area.kind.encode(), cast(SharedMemory, area.backing).export()

    @driver_call("open_ipc")
    def open(self, kind: Kind, nbytes: int, payload: bytes, descriptor: int | None) -> int:
        if payload != kind.encode():
            raise DriverError(f"the handle is not of {kind} memory; export it again", "open_ipc", MISUSE)
        shared = SharedMemory.open(nbytes, descriptor)
        return self._memory.add(shared.address, nbytes, shared, kind, Role.IMPORT).base

    @driver_call("close_ipc", releases=True)
    def close(self, address: int) -> None:
        self._memory.remove(self._memory.area_at(address, Role.IMPORT))


class SimDriver(Part, Driver):
    """One engine's driver for a simulated device, which has a single context."""

    def __init__(self, device: SimulatedDevice) -> None:
        super().__init__(Connection(device))
        self.native = device._native
        self.host_registration = _HostRegistration(self._connection)
        self.ipc = _Ipc(self._connection)
        self.checker = SimChecker(self._connection)
        if "virtual_memory" in device._abilities:
            self.virtual_memory = SimVirtualMemory(self._connection)
        if "strided_kernel" in device._abilities:
            self.strided_kernel = SimStridedKernel(self._connection)
        if "copy_2d" in device._abilities:
            self.copy_2d = SimCopy2d(self._connection)
        self.info = DeviceInfo(
            name=NAME,
            backend="sim",
            product="Simulated device",
            driver_version="built in",
            total_memory=self._memory.capacity,
            max_allocation=self._memory.capacity,
            page_size=PAGE_SIZE,
            kinds=KINDS,
            abilities=device._abilities | {"host_registration", "ipc"},
        )
        self.traits = Traits(
            identity=self.host_registration.domain,
            fill_widths=(1, 2, 4),
            event_domain=self.host_registration.domain,
            prefers_virtual_memory=self.virtual_memory is not None,
        )
        self.dialect = Dialect((EXTENSION, 0))

    def _event(self, event: int) -> Event:
        found = self.device._events.get(event)
        if found is None or found.handle not in self.device._events:
            raise MisuseError(f"{event:#x} is not a live event")
        return found

    @driver_call("allocate")
    def allocate(
        self, kind: Kind, nbytes: int, options: object = None, device_read_only: bool = False
    ) -> int:
        return self._memory.allocate(kind, nbytes, Role.SEGMENT)

    @driver_call("free", releases=True)
    def free(self, kind: Kind, address: int) -> None:
        area = self._memory.area_at(address, Role.SEGMENT)
        if area.kind != kind:
            raise MisuseError(f"the segment at {address:#x} is {area.kind} memory, not {kind}")
        self._memory.remove(area)

    @driver_call("query")
    def query(self, address: int) -> Allocation:
        return self._memory.query(address)

    @driver_call("free_memory")
    def free_memory(self) -> int | None:
        return self._memory.available

    def can_reach(self, other: Driver) -> bool:
        return isinstance(other, SimDriver) and other.device is self.device

    @driver_call("create_stream")
    def create_stream(self, priority: Priority = Priority.NORMAL) -> int:
        if not isinstance(priority, Priority):
            raise MisuseError(f"{priority!r} is not a priority")
        stream = next(handles)
        self.device._queues[stream] = Queue(stream)
        return stream

    @driver_call("destroy_stream", releases=True)
    def destroy_stream(self, stream: int) -> None:
        if self._queue(stream).last() is not None:
            raise MisuseError(f"stream {stream:#x} still has work queued")
        self._history.close(self.device._queues.pop(stream).clock)

    @driver_call("adopt_stream")
    def adopt_stream(self, stream: int) -> None:
        if stream not in self.device._queues:
            raise InvalidArgumentError(
                f"{stream:#x} is not a live stream of this simulated device; pass `stream.native` of one"
            )

    @driver_call("disown_stream", releases=True)
    def disown_stream(self, stream: int) -> None:
        pass

    @driver_call("copy")
    def copy(self, stream: int, dst: int, src: int, nbytes: int, direction: Direction) -> None:
        if nbytes <= 0 or abs(dst - src) < nbytes:
            raise MisuseError(f"{nbytes} bytes from {src:#x} to {dst:#x} are empty or overlap")
        queue_copy(self, stream, dst, src, (nbytes, (), (), ()), direction)

    @driver_call("fill")
    def fill(self, stream: int, address: int, pattern: bytes, nbytes: int) -> None:
        width = len(pattern)
        if width not in self.traits.fill_widths or nbytes <= 0 or address % width or nbytes % width:
            raise MisuseError(f"a pattern of {width} bytes cannot fill {nbytes} bytes at {address:#x}")
        queue_fill(self, stream, address, bytes(pattern), (nbytes, (), (), ()))

    @driver_call("record")
    def record(self, stream: int, timing: bool = False) -> int:
        event = next(handles)
        self.device._events[event] = Event(event, self._queue(stream), timing)
        return event

    @driver_call("seconds_between")
    def seconds_between(self, start: int, end: int) -> float:
        return -self._seconds(start) + self._seconds(end)

    def _seconds(self, event: int) -> float:
        found = self._event(event)
        if not found.timing and found.handle != event:
            raise InvalidArgumentError("the event has no time; record it with timing=True")
        if found.seconds is None:
            raise MisuseError(f"event {event:#x} " + ("is not complete" if found.timing else "has no timing"))
        return found.seconds

    @driver_call("native_event")
    def native_event(self, event: int) -> int:
        return self._event(event).handle

    @driver_call("adopt_event")
    def adopt_event(self, handle: int) -> int:
        found = self.device._events.get(handle)
        if found is None or found.handle != handle:
            raise InvalidArgumentError(
                f"{handle:#x} is not a live event of this simulated device; pass `event.native` of one"
            )
        event = next(handles)
        self.device._events[event] = found
        return event

    @driver_call("disown_event", releases=True)
    def disown_event(self, event: int) -> None:
        found = self.device._events.get(event)
        if found is None or found.handle == event:
            raise MisuseError(f"{event:#x} is not an adopted event")
        del self.device._events[event]

    @driver_call("wait_event")
    def wait_event(self, stream: int, event: int, for_reuse: bool = False) -> None:
        queue, found = self._queue(stream), self._event(event)
        if found.work is not None and not found.work.done:
            queue.opaque = queue.submit(None, after=found.work)
        self._history.note_probed(found.point) if for_reuse else queue.clock.join(found.point)

    def wait_event_for_reuse(self, stream: int, event: int) -> None:
        self.wait_event(stream, event, True)

    @driver_call("release_event", releases=True)
    def release_event(self, event: int) -> None:
        if self._event(event).handle != event:
            raise MisuseError(f"event {event:#x} is adopted, and not ours to release")
        del self.device._events[event]

    # A wait finds its target as an ordinary call, then blocks without the lock.

    @driver_call("synchronize")
    def _stream_target(self, stream: int) -> Target:
        queue = self._queue(stream)
        return queue.last(), queue.clock.now()

    @driver_call("synchronize_event")
    def _event_target(self, event: int) -> Target:
        found = self._event(event)
        return found.work, found.point

    @driver_call("synchronize_device")
    def _device_targets(self) -> list[Target]:
        return [(queue.last(), queue.clock.now()) for queue in self.device._queues.copy().values()]

    def _wait(self, name: str, target: Target, timeout: float | None, probing: bool = False) -> bool:
        (work, point), device = target, self.device
        try:
            done = work is None or work.done or finish(work, timeout)
        except MisuseError as misuse:
            raise device._violation(name, misuse) from None
        if device._lost:
            raise device._lost_error(name)
        if done and (point[1] > point[0].awaited or point[2]):
            with device._lock:
                self._history.note_probed(point) if probing else note_awaited(point)
        return done

    def synchronize(self, stream: int, timeout: float | None) -> bool:
        return self._wait("synchronize", self._stream_target(stream), timeout)

    def probe(self, stream: int, timeout: float | None) -> bool:
        return self._wait("synchronize", self._stream_target(stream), timeout, True)

    def synchronize_event(self, event: int, timeout: float | None) -> bool:
        return self._wait("synchronize_event", self._event_target(event), timeout)

    def probe_event(self, event: int, timeout: float | None) -> bool:
        return self._wait("synchronize_event", self._event_target(event), timeout, True)

    def synchronize_device(self) -> None:
        for target in self._device_targets():
            self._wait("synchronize_device", target, None)

    def probe_device(self, timeout: float) -> bool:
        targets = [(queue.last(), queue.clock.now()) for queue in self.device._queues.copy().values()]
        return all(self._wait("synchronize", target, timeout, True) for target in targets)

    @driver_call("close", releases=True)
    def close(self) -> None:
        self._connection.closed = True
