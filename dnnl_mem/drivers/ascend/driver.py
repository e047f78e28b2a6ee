"""The driver for one Ascend device.

- A queued copy needs a device side, and its host side must be pinned. `aclrtMemcpyAsync` also needs both
  addresses on 64 bytes. Some releases accept anything else and fail later, so an unaligned copy goes by the
  two-dimensional call where that works, and every other copy waits for its stream and is done at once.
- A stream is given another device's memory only for an aligned copy between that and its own, with peer
  access. All else on such memory waits and goes by the blocking calls, which find the device by the address.
- `aclrtMemcpy` and the frees wait for no stream.
- A release that the runtime refuses leaves our tables as they were, so that it can be repeated.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping

import attrs

from dnnl_mem.drivers.ascend import bindings, devices, links
from dnnl_mem.drivers.ascend.bindings import Status
from dnnl_mem.drivers.ascend.copy_2d import BUFFER_BYTES, COPY_KINDS, AscendCopy2d
from dnnl_mem.drivers.ascend.ipc import AscendIpc
from dnnl_mem.drivers.ascend.memory import ALIGNMENT, Memory
from dnnl_mem.drivers.ascend.options import MemoryType, Options, parse
from dnnl_mem.drivers.ascend.registration import AscendHostRegistration
from dnnl_mem.drivers.ascend.runtime import AscendContext, passes
from dnnl_mem.drivers.ascend.waiting import Waiter, seconds_between
from dnnl_mem.drivers.base import Allocation, Direction, Driver, Kind, NativeHandles, Priority, Traits
from dnnl_mem.drivers.dialect import EXTENSION, Dialect
from dnnl_mem.errors import DriverError, InvalidArgumentError, OutOfMemoryError, UnsupportedError

_UNWAITABLE = bindings.STREAM_PERSISTENT | bindings.STREAM_CPU_SCHEDULE | bindings.STREAM_DEVICE_USE_ONLY
_REFUSED_COPY = {Status.RT_PARAM_INVALID, Status.RT_FEATURE_NOT_SUPPORT}
_FOREIGN_STREAM = {Status.RT_STREAM_CONTEXT, Status.RT_INVALID_HANDLE, Status.RT_PARAM_INVALID}
_UNFIT_EVENT = {
    Status.RT_INVALID_HANDLE: "is not an event",
    Status.RT_PARAM_INVALID: "is not an event",
    Status.RT_FEATURE_NOT_SUPPORT: "is an external event, which the host cannot poll",
    Status.RT_EVENT_CAPTURED: "is being captured in a graph",
}
# Priorities run from 0, the highest and also the default, to this.
_LEAST_PRIORITY = 7


def _is_offered(trial: Callable[[], bool]) -> bool:
    try:
        return passes(trial)
    except OutOfMemoryError:
        # The device is full, which does not show that it lacks the feature.
        return True


class AscendDriver(Driver):
    """One NPU in one AscendCL context, with the optional features that worked when it was opened."""

    copy_2d: AscendCopy2d | None

    def __init__(self, context: AscendContext) -> None:
        self._context = context
        self._memory = memory = Memory(context)
        self._waiter = Waiter(context)

        listed = devices.describe(context.acl, context.index)
        registration, ipc = AscendHostRegistration(context), AscendIpc(context, memory)
        copy_2d = AscendCopy2d(context, memory, self._waiter, devices.copy_2d_directions(listed))
        trials = {"copy_2d": copy_2d.works, "host_registration": registration.works, "ipc": ipc.works}
        abilities = frozenset(name for name in sorted(listed.abilities) if _is_offered(trials[name]))
        kinds = tuple(
            kind for kind in listed.kinds if kind is not Kind.SHARED or _is_offered(memory.has_managed)
        )
        figures = memory.free_and_total()
        total_memory = listed.total_memory or (figures and figures[1])
        self.info = attrs.evolve(listed, abilities=abilities, kinds=kinds, total_memory=total_memory)
        self.host_registration = registration if "host_registration" in abilities else None
        self.ipc = ipc if "ipc" in abilities else None
        self.copy_2d = copy_2d if "copy_2d" in abilities else None
        self.native = NativeHandles(context.handle, context.index, 0)
        # Fills are bytewise: aclrtMemsetD32 reports success on chips where it does nothing.
        self.traits = Traits(
            identity=context.device_name,
            stages_peer_memory=True,
            tail_padding=32,
            # Engines on one device share its default context, and with it their events.
            event_domain=("ascend", context.handle),
        )
        self.dialect = Dialect((EXTENSION, context.index))

    def parse_options(self, options: Mapping[str, object]) -> Options:
        return parse(options)

    def resolve_kind(self, kind: Kind, options: object) -> Kind:
        if isinstance(options, Options) and options.memory_type is MemoryType.HOST:
            return Kind.HOST
        if kind not in self.info.kinds:
            raise UnsupportedError(
                f"{self.info.name} ({self.info.product}) has no managed memory, which needs CANN 9.0 and an "
                f"Atlas A2, so it cannot allocate the {kind} kind; use 'device' or 'host'"
            )
        return kind

    def allocate(
        self, kind: Kind, nbytes: int, options: object = None, device_read_only: bool = False
    ) -> int:
        return self._memory.allocate(kind, nbytes, options if isinstance(options, Options) else Options())

    def free(self, kind: Kind, address: int) -> None:
        self._memory.free(address)

    def query(self, address: int) -> Allocation:
        return self._memory.query(address)

    def free_memory(self) -> int | None:
        figures = self._memory.free_and_total()
        return figures[0] if figures else None

    def can_reach(self, other: Driver) -> bool:
        if not isinstance(other, AscendDriver):
            return False
        if other.traits.identity == self.traits.identity:
            return True
        # The inference chips can reach only a peer's P2P memory, and we may be asked to copy any type.
        return not self.info.product.startswith("Ascend310") and links.link(self._context, other._context)

    def stop_reaching(self, other: Driver) -> None:
        if isinstance(other, AscendDriver):
            links.unlink(self._context, other._context)

    def create_stream(self, priority: Priority = Priority.NORMAL) -> int:
        if priority is Priority.LOW:
            # Huawei's manual calls the priority reserved, so a release may refuse it.
            stream = ctypes.c_void_p()
            created = self._context.attempt("aclrtCreateStreamWithConfig", stream, _LEAST_PRIORITY, 0)
            if created and stream.value:
                return stream.value
        return self._context.create("aclrtCreateStream")

    def destroy_stream(self, stream: int) -> None:
        self._waiter.forget(stream)
        self._context.release("aclrtDestroyStream", stream)

    def adopt_stream(self, stream: int) -> None:
        flags = ctypes.c_uint32()
        known = stream and self._context.attempt("aclrtStreamGetFlags", stream, flags)
        if known and flags.value & _UNWAITABLE:
            raise InvalidArgumentError(
                f"stream {stream:#x} has flags {flags.value:#x}, so the host cannot wait for it; "
                "pass an ordinary stream"
            )
        try:
            # No call tells a stream's context, but recording an event fails if it is not ours.
            self.release_event(self.record(stream))
        except DriverError as error:
            if error.code not in _FOREIGN_STREAM:
                raise
            raise InvalidArgumentError(
                f"{stream:#x} is not a stream of the context of {self.info.name} ({error}); "
                "use Engine.from_native with the stream's own context"
            ) from None

    def disown_stream(self, stream: int) -> None:
        self._waiter.forget(stream)

    def copy(self, stream: int, dst: int, src: int, nbytes: int, direction: Direction) -> None:
        if direction is Direction.HOST_TO_HOST:
            self.synchronize(stream, None)
            ctypes.memmove(dst, src, nbytes)
            return
        host = src if direction is Direction.HOST_TO_DEVICE else dst
        kind, across = COPY_KINDS[direction], direction is Direction.DEVICE_TO_DEVICE
        elsewhere = self._memory.other_devices(dst, src, direction)
        with_peer = across and len(elsewhere) == 1 and links.is_linked(self._context, elsewhere[0])
        if (with_peer or not elsewhere) and (across or self._memory.is_pinned(host, nbytes)):
            if not (dst | src) % ALIGNMENT:
                self._context.call("aclrtMemcpyAsync", dst, nbytes, src, nbytes, kind, stream)
                return
            copy_2d = None if with_peer else self.copy_2d
            if copy_2d and copy_2d.copy_contiguous(stream, dst, src, nbytes, direction):
                return
        self.synchronize(stream, None)
        if across and elsewhere and not with_peer:
            self._copy_through_host(dst, src, nbytes)
        else:
            self._copy_now(dst, src, nbytes, kind)

    def _copy_now(self, dst: int, src: int, nbytes: int, kind: int) -> None:
        status = self._context.status("aclrtMemcpy", dst, nbytes, src, nbytes, kind)
        if status in _REFUSED_COPY and kind == bindings.MEMCPY_DEVICE_TO_DEVICE:
            # Some drivers copy within the device only on a stream.
            self._copy_through_host(dst, src, nbytes)
        elif status:
            raise self._context.error("aclrtMemcpy", status)

    def _copy_through_host(self, dst: int, src: int, nbytes: int) -> None:
        buffer = ctypes.create_string_buffer(min(nbytes, BUFFER_BYTES))
        host = ctypes.addressof(buffer)
        for offset in range(0, nbytes, len(buffer)):
            count = min(len(buffer), nbytes - offset)
            self._copy_now(host, src + offset, count, bindings.MEMCPY_DEVICE_TO_HOST)
            self._copy_now(dst + offset, host, count, bindings.MEMCPY_HOST_TO_DEVICE)

    def fill(self, stream: int, address: int, pattern: bytes, nbytes: int) -> None:
        (value,) = pattern
        if self._memory.query(address).kind is Kind.HOST:
            # aclrtMemsetAsync fills host memory at once, before the stream's earlier work has run.
            self.synchronize(stream, None)
            ctypes.memset(address, value, nbytes)
        elif self._memory.other_device(address):
            self.synchronize(stream, None)
            self._context.call("aclrtMemset", address, nbytes, value, nbytes)
        else:
            self._context.call("aclrtMemsetAsync", address, nbytes, value, nbytes, stream)

    def synchronize(self, stream: int, timeout: float | None) -> bool:
        return self._waiter.wait_for_stream(stream, timeout)

    def synchronize_device(self) -> None:
        self._context.call("aclrtSynchronizeDevice")

    def record(self, stream: int, timing: bool = False) -> int:
        return self._waiter.record(stream, timing)

    def seconds_between(self, start: int, end: int) -> float:
        return seconds_between(self._context, start, end)

    def adopt_event(self, handle: int) -> int:
        if not handle:
            raise InvalidArgumentError("0 is no event; pass an aclrtEvent")
        status = self._context.status("aclrtQueryEventStatus", handle, ctypes.c_int32())
        if status in _UNFIT_EVENT:
            raise InvalidArgumentError(
                f"{handle:#x} {_UNFIT_EVENT[Status(status)]}; pass an ordinary aclrtEvent"
            )
        if status:
            raise self._context.error("aclrtQueryEventStatus", status)
        return handle

    def wait_event(self, stream: int, event: int) -> None:
        status = self._context.status("aclrtStreamWaitEvent", stream, event)
        if status == Status.RT_FEATURE_NOT_SUPPORT:
            # No call tells an event's flags, so `adopt_event` could not see this.
            raise InvalidArgumentError(
                f"a stream cannot wait for event {event:#x}; create it with ACL_EVENT_SYNC, or wait for it "
                "on the host"
            )
        if status:
            raise self._context.error("aclrtStreamWaitEvent", status)

    def synchronize_event(self, event: int, timeout: float | None) -> bool:
        return self._waiter.wait_for_event(event, timeout)

    def release_event(self, event: int) -> None:
        self._waiter.release(event)

    def close(self) -> None:
        links.forget(self._context)
        self._context.close()
