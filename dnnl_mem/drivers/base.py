"""The one interface between dnnl_mem and a device.

A driver is bound to one device and one context. It sees integers and enums, and holds no policy.

Callers promise that:

- sizes are positive, ranges lie inside live memory, and the two sides of a copy do not overlap;
- memory is freed, unmapped or unregistered, and a stream destroyed, only after the work on it has ended;
- `close` comes last, once, and that nothing is called in a forked child unless `survives_fork` is set.

A driver promises that:

- every method works on any thread, beside other calls, and leaves a context that the caller had made
  current as it was;
- every method may be re-entered on the same thread between any two of its lines, because the garbage
  collector runs finalizers that record, poll and release events, free memory and destroy streams;
- a call that fails leaks nothing, and raises `OutOfMemoryError`, `UnsupportedError`, `DeviceLostError`
  or `DriverError`;
- calls that release something succeed quietly once the device is lost or the driver has unloaded;
- no Python code runs in a driver callback.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, NoReturn, Protocol, Self, TypeVar

import attrs

from dnnl_mem.drivers.dialect import Dialect
from dnnl_mem.errors import DeviceNotFoundError, InvalidArgumentError, UnsupportedError

if TYPE_CHECKING:
    from dnnl_mem.drivers.groups import (
        Capture,
        Checker,
        Copy2d,
        DemandPaging,
        HostRegistration,
        Ipc,
        RowKernel,
        StridedKernel,
        VirtualMemory,
    )

HUGE_PAGE = 2 << 20
"""The size of the host's huge pages, on x86-64 and on AArch64 with 4 KiB pages."""

_Result = TypeVar("_Result")


class Unique:
    """The base of objects that stand for a native resource, and so cannot be duplicated."""

    __slots__ = ()

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        name = type(self).__name__
        raise TypeError(f"this {name} stands for a native resource, and cannot be pickled or deep-copied")


class Kind(enum.StrEnum):
    """Where memory lives. Calls also take the plain strings. The CPU engine gives `host` for every kind."""

    HOST = "host"
    """Host memory, which is pinned so that the device can reach it."""
    DEVICE = "device"
    """The device's own memory, which the host reaches only through a map or a copy."""
    SHARED = "shared"
    """Memory that the driver moves between the host and the device."""
    UNKNOWN = "unknown"
    """Borrowed memory that the driver does not know, or that this device cannot reach."""


class Direction(enum.IntEnum):
    """The sides of a copy. Host memory may be pageable; shared memory may be named as either side."""

    HOST_TO_HOST = 0
    HOST_TO_DEVICE = 1
    DEVICE_TO_HOST = 2
    DEVICE_TO_DEVICE = 3


class Priority(enum.StrEnum):
    """Which queue's work a busy device should start first."""

    HIGH = "high"
    NORMAL = "normal"
    LOW = "low"


@attrs.frozen(kw_only=True)
class DeviceInfo:
    """What a device is and what it can do. Sizes are bytes, and `None` where the driver cannot tell."""

    name: str
    """The name that `Engine` takes, such as `"cuda:0"`, or `"level_zero:0.1"` for a sub-device."""
    backend: str
    """`"level_zero"`, `"cuda"`, `"ascend"`, `"cpu"` or `"sim"`."""
    product: str
    """The vendor's name for the device."""
    driver_version: str
    """The driver's version, as text."""
    total_memory: int | None
    """The size of the device's memory."""
    max_allocation: int | None
    """The largest allocation that the driver makes without relaxed limits."""
    page_size: int | None
    """The smallest page of virtual memory."""
    kinds: tuple[Kind, ...]
    """The kinds of memory that the device has."""
    abilities: frozenset[str]
    """Any of `"virtual_memory"`, `"host_registration"`, `"ipc"`, `"row_kernel"`, `"strided_kernel"`,
    `"copy_2d"` and `"capture"`."""
    integrated: bool = False
    """Whether the device's memory is the host's, as it is for a laptop's GPU and for the CPU."""


class NativeHandles(NamedTuple):
    """An engine's native handles, as `Engine.from_native` takes them. One that does not exist is 0."""

    context: int
    """Such as a `CUcontext` or a `ze_context_handle_t`."""
    device: int
    """A `ze_device_handle_t`, or on CUDA and Ascend the device's ordinal."""
    driver: int
    """A `ze_driver_handle_t`."""


class Traits(NamedTuple):
    """How the layers above must treat a driver, so that they never ask which vendor it is."""

    identity: Hashable
    """Equal for all drivers in this process that draw on the same device memory."""
    host_only: bool = False
    """All memory is ordinary host memory, and work is complete when it has been submitted."""
    survives_fork: bool = False
    shared_maps_directly: bool = True
    """The host may touch shared memory while other streams run. If not, maps of it are staged."""
    tail_padding: int = 0
    """A pooled block needs this many spare bytes, beyond its size rounded up to a multiple of them."""
    fill_widths: tuple[int, ...] = (1,)
    """The pattern lengths that `Driver.fill` takes."""
    prefers_virtual_memory: bool = False
    """Pools use `Driver.virtual_memory` unless told otherwise."""
    peers_reach_pages: bool = True
    """Another device may be given addresses of `Driver.virtual_memory`."""
    stages_peer_memory: bool = False
    """Its copies and fills take any device's memory, and touch a peer's directly only after `can_reach`."""
    finalizers_use_borrowed_queues: bool = True
    """If not, a call on an adopted queue raises `CapturedError` within one of our finalizers."""
    variable_prefixes: tuple[str, ...] = ()
    """Prefixes of the vendor's own pool variables, in order of precedence."""
    event_domain: Hashable = None
    """Equal, and not `None`, for drivers whose `wait_event` takes each other's events."""


class Allocation(NamedTuple):
    """The driver's answer about an address. `base` and `nbytes` are `None` where it cannot tell."""

    kind: Kind
    base: int | None = None
    nbytes: int | None = None
    device: str | None = None
    """The `DeviceInfo.name` of the device that owns it; `None` for host and unknown memory."""
    paged: bool = False
    """Whether it lies in reserved addresses, where one buffer may continue into the next mapping."""


class Walk(NamedTuple):
    """The runs of a strided copy: `run` contiguous bytes at each index of `shape`, on both sides.

    Axes that could be merged have been. Every extent is 2 or more. `dst_strides` are positive, in falling
    order, and make no two runs overlap. `src_strides` may have any sign, or be 0. Strides are bytes, and
    nothing is aligned.
    """

    run: int
    shape: tuple[int, ...]
    dst_strides: tuple[int, ...]
    src_strides: tuple[int, ...]


class CapturedError(UnsupportedError):
    """The call cannot be captured, or would wait for a captured queue. The capture stays valid.

    It also refuses a finalizer a queue that its lender may be using. Either way, a later call may succeed.
    """

    @classmethod
    def of(cls, stream: int, action: str = "wait for it") -> Self:
        return cls(
            f"stream {stream:#x} is being captured into a graph, so we cannot {action}; do that before or "
            "after the capture, or with another stream and memory that this one has not used"
        )


class Driver(ABC):
    """One device in one context. An optional group is `None` unless `info.abilities` names it."""

    info: DeviceInfo
    traits: Traits
    native: NativeHandles
    dialect: Dialect = Dialect()
    virtual_memory: VirtualMemory | None = None
    demand_paging: DemandPaging | None = None
    """Every `host_only` driver has one, and no other does; `info.abilities` does not name it."""
    host_registration: HostRegistration | None = None
    ipc: Ipc | None = None
    row_kernel: RowKernel | None = None
    strided_kernel: StridedKernel | None = None
    copy_2d: Copy2d | None = None
    capture: Capture | None = None
    checker: Checker | None = None
    """Only a device that checks its user's program has one; `info.abilities` does not name it."""

    def parse_options(self, options: Mapping[str, object]) -> object:
        """Check a pool's `options` without a native call, and return them as `allocate` takes them."""
        if options:
            raise InvalidArgumentError(
                f"{self.info.name} takes no pool options, but got {sorted(options)}; leave them out"
            )
        return None

    def resolve_kind(self, kind: Kind, options: object) -> Kind:
        """The kind of memory that a request for `kind` really gives."""
        return kind

    @abstractmethod
    def allocate(
        self, kind: Kind, nbytes: int, options: object = None, device_read_only: bool = False
    ) -> int:
        """Allocate a segment of a resolved kind, aligned to at least 64 bytes.

        `device_read_only` is a hint about shared memory; copies and fills must still work on it.
        """

    @abstractmethod
    def free(self, kind: Kind, address: int) -> None:
        """Free what `allocate` returned."""

    @abstractmethod
    def query(self, address: int) -> Allocation:
        """Describe any address. One that this context does not know has `Kind.UNKNOWN`."""

    @abstractmethod
    def free_memory(self) -> int | None:
        """The device's free bytes, or `None` if the driver cannot tell."""

    def can_reach(self, other: Driver) -> bool:
        """Whether `copy` accepts the device addresses of `other`, enabling that if need be."""
        return False

    def stop_reaching(self, other: Driver) -> None:  # noqa: B027
        """Disable what `can_reach` enabled, so that other libraries do not come to rely on it."""

    def keep_gil(self, calls: Callable[[], _Result]) -> _Result:
        """Run `calls`. Meanwhile short native calls, and a wait's first millisecond, may keep the GIL."""
        return calls()

    @abstractmethod
    def create_stream(self, priority: Priority = Priority.NORMAL) -> int:
        """Create an in-order queue that has no implicit order against any other. `priority` is a hint."""

    @abstractmethod
    def destroy_stream(self, stream: int) -> None:
        """Destroy what `create_stream` returned."""

    def adopt_stream(self, stream: int) -> None:  # noqa: B027
        """Count one more use of someone else's queue, or raise `InvalidArgumentError` if it is unfit."""

    def disown_stream(self, stream: int) -> None:  # noqa: B027
        """Undo one `adopt_stream`, without touching the queue, which may be gone."""

    def exclusive(self, stream: int) -> AbstractContextManager[object] | None:
        """A section in which this thread may append to the queue and call us, or `None` if none is needed."""
        return None

    @abstractmethod
    def copy(self, stream: int, dst: int, src: int, nbytes: int, direction: Direction) -> None:
        """Queue a copy, at any alignment. It may block when a side is pageable or both are on the host."""

    @abstractmethod
    def fill(self, stream: int, address: int, pattern: bytes, nbytes: int) -> None:
        """Queue a fill of memory that the driver allocated. The pattern's length divides address and size."""

    @abstractmethod
    def synchronize(self, stream: int, timeout: float | None) -> bool:
        """Wait for the work queued so far, at most `timeout` seconds; return whether it has ended."""

    def probe(self, stream: int, timeout: float | None) -> bool:
        """Like `synchronize`, but for our own bookkeeping: it gives the user's program no order."""
        return self.synchronize(stream, timeout)

    @abstractmethod
    def synchronize_device(self) -> None:
        """Wait for all work in the context that the driver can see, on anyone's queues."""

    def probe_device(self, timeout: float) -> bool:
        """Whether all work in the context ends within `timeout`. A driver that cannot tell says no."""
        return False

    @abstractmethod
    def record(self, stream: int, timing: bool = False) -> int:
        """Return a new event that completes with the work queued so far, and with `timing`, notes when."""

    @abstractmethod
    def seconds_between(self, start: int, end: int) -> float:
        """The device's time from one complete event to another, which is negative if `end` came first.

        Our own events must have been recorded with `timing`. For an adopted one that has no time, raise
        `InvalidArgumentError`.
        """

    def native_event(self, event: int) -> int:
        """The vendor's handle of an event, which others may wait for until the event is released."""
        return event

    def adopt_event(self, handle: int) -> int:
        """Return our number for someone else's event, or raise `InvalidArgumentError` if it is unfit.

        The handle may be one of `native_event`'s, and may be adopted many times. We never record, reset or
        destroy it. The caller keeps it valid until `disown_event`, which follows the work that waits for it.
        """
        return handle

    def disown_event(self, event: int) -> None:  # noqa: B027
        """Undo one `adopt_event`, without touching the event."""

    @abstractmethod
    def wait_event(self, stream: int, event: int) -> None:
        """Order the stream's later work after the event, without blocking."""

    def wait_event_for_reuse(self, stream: int, event: int) -> None:
        """Like `wait_event`, but before a block is reused: it gives the user's program no order."""
        self.wait_event(stream, event)

    @abstractmethod
    def synchronize_event(self, event: int, timeout: float | None) -> bool:
        """Wait for the event, at most `timeout` seconds; return whether it is complete."""

    def probe_event(self, event: int, timeout: float | None) -> bool:
        """Like `synchronize_event`, but for our own bookkeeping: it gives the user's program no order."""
        return self.synchronize_event(event, timeout)

    @abstractmethod
    def release_event(self, event: int) -> None:
        """Give up an event, without blocking. It may be pending, and streams may still wait on it."""

    @abstractmethod
    def close(self) -> None:
        """Release the context, unless it is borrowed or another driver still shares it."""


class ForkedError(DeviceNotFoundError):
    """The vendor's library was started, by anyone, in the process that this one was forked from."""


class Backend(Protocol):
    """What a backend's module offers. Importing it loads no vendor library."""

    def list_devices(self) -> list[DeviceInfo]:
        """Describe each device, keeping no context. With none, raise `DeviceNotFoundError` saying why."""

    def open_device(self, name: str, share: Driver | None) -> Driver:
        """Open a listed device: in the context of `share`, a driver of this backend, if one is given."""

    def adopt_device(self, context: int, device: int, driver: int | None) -> Driver:
        """Borrow a framework's context, which `close` must leave alive."""
