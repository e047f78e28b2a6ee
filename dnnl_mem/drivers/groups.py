"""The groups of calls that a driver offers whole, or not at all. The promises of `base` hold for each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence

from dnnl_mem.drivers.base import Direction, Kind, Walk


class VirtualMemory(ABC):
    """Device memory as pages that can be mapped anywhere in a reserved range of addresses."""

    page_size: int
    """Every address and size in this group is a multiple of it."""

    @abstractmethod
    def reserve(self, nbytes: int) -> int:
        """Reserve addresses with no memory behind them."""

    @abstractmethod
    def release(self, address: int, nbytes: int) -> None:
        """Give back a whole reservation in which nothing is mapped."""

    @abstractmethod
    def create_page(self, nbytes: int) -> int:
        """Take physical memory and return its handle."""

    @abstractmethod
    def destroy_page(self, page: int) -> None:
        """Free a page that is not mapped."""

    @abstractmethod
    def map(self, address: int, pages: Sequence[int], nbytes: int) -> None:
        """Map pages of `nbytes` each, end to end, readable and writable: all of them or none."""

    @abstractmethod
    def unmap(self, address: int, count: int, nbytes: int) -> None:
        """Unmap `count` neighbouring pages of `nbytes` each, which several calls may have mapped."""


class DemandPaging(VirtualMemory):
    """Virtual memory for a `host_only` driver, whose memory the system supplies as it is first touched.

    Creating a page takes no memory, and its bytes are lost when it is unmapped.
    """

    @abstractmethod
    def discard(self, address: int, nbytes: int) -> None:
        """Give the system the memory behind any range of this driver's, which stays valid but undefined."""


class HostRegistration(ABC):
    """Pinning the user's host memory in place.

    Callers never register overlapping ranges within a domain. A copy may still span several
    registrations, or run past the end of one into pageable memory.
    """

    domain: Hashable
    """Equal for all drivers that share one table of registrations; any of them may unregister."""
    granularity: int
    """Addresses and sizes are multiples of it."""

    @abstractmethod
    def register(self, address: int, nbytes: int, read_only: bool) -> None:
        """Pin a range. With `read_only`, its pages may be mapped without write permission."""

    @abstractmethod
    def unregister(self, address: int) -> None:
        """Release the registration that starts at `address`."""


class Ipc(ABC):
    """Memory that other processes can open. It stays valid in an importer until that closes it."""

    kinds: tuple[Kind, ...]
    granularity: int
    """Sizes are multiples of it."""

    @abstractmethod
    def allocate(self, kind: Kind, nbytes: int) -> int:
        """Allocate memory, aligned to 64 KiB, whose export shows nothing else."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Free what `allocate` returned, and whatever exporting it created."""

    def importer_id(self) -> int:
        """What an exporter must know of this process in order to let it in."""
        return 0

    @abstractmethod
    def export(self, address: int, importer: int) -> tuple[bytes, int | None]:
        """Return a payload and perhaps a new file descriptor, which the caller sends and then closes."""

    def home(self, payload: bytes) -> str | None:
        """This process's name for the exporter's device, if `open` would take another device's memory."""
        return None

    @abstractmethod
    def open(self, kind: Kind, nbytes: int, payload: bytes, descriptor: int | None) -> int:
        """Map another process's allocation. The caller closes `descriptor` afterwards."""

    def close(self, address: int) -> None:
        """Unmap what `open` returned. Most drivers do that as they free their own memory."""
        self.free(address)


class Kernel:
    """Code of ours that runs on the device, on device, shared and pinned memory.

    Pinned means from `allocate(Kind.HOST)`. A `host_only` driver takes any memory.
    """

    def is_ready(self) -> bool:
        """Whether it can be launched. The first call may build it; a failure to do so is remembered."""
        return True


class StridedKernel(Kernel, ABC):
    """A walk of one or more axes, in a number of launches that does not grow with the number of runs.

    An address is that of the run at index 0. No byte between the runs is written, not even with its own
    value. The two sides share no byte, but their bounds may overlap.
    """

    @abstractmethod
    def copy(self, stream: int, dst: int, src: int, walk: Walk) -> None:
        """Queue the copy."""

    @abstractmethod
    def fill(self, stream: int, dst: int, pattern: bytes, walk: Walk) -> None:
        """Queue a fill of each run. The pattern has 1, 2, 4, 8 or 16 bytes, and divides `walk.run`.

        `walk.src_strides` mean nothing here, and the walk may have no axes.
        """


class Copy2d(ABC):
    """The driver's own copy of evenly spaced runs. A host side may be pageable, and then it may block."""

    def takes(self, run: int, dst_pitch: int, src_pitch: int, direction: Direction) -> bool:
        """Whether `copy` works for these. No pitch is less than `run`."""
        return True

    @abstractmethod
    def copy(
        self,
        stream: int,
        dst: int,
        dst_pitch: int,
        src: int,
        src_pitch: int,
        run: int,
        count: int,
        direction: Direction,
    ) -> None:
        """Queue `count` copies of `run` bytes, for any count. No byte between the runs is written."""


class RowKernel(Kernel, ABC):
    """Many equal runs, at listed offsets, moved by one launch."""

    @abstractmethod
    def copy(
        self,
        stream: int,
        dst: int,
        dst_table: int,
        src: int,
        src_table: int,
        count: int,
        nbytes: int,
        unit: int,
    ) -> None:
        """Queue `count` copies of `nbytes` each.

        A table is the address, in memory from `allocate(Kind.HOST)`, of `count` signed 64-bit byte
        offsets from its base; or 0 where the runs lie end to end. `unit` is a power of two up to 16
        that divides `nbytes` and the address of every run.
        """


class Capture(ABC):
    """Queues whose work a framework may record into a graph, to run later and often.

    No call of such a driver harms a capture, on any thread, except `synchronize_device`. On a captured
    queue, copies and fills join the graph; `synchronize`, `record` and `wait_event` raise `CapturedError`.
    """

    @abstractmethod
    def expose(self, stream: int) -> Callable[[], bool]:
        """Note that others can name a created or adopted queue, and return a quick `is_captured` for it."""

    @abstractmethod
    def idle_test(self, stream: int) -> Callable[[], bool]:
        """A quick test that the queue has no work. It never raises, and is `False` if it cannot tell."""

    @abstractmethod
    def is_captured(self, stream: int) -> bool:
        """Whether the queue is being captured, or a capture forbids its use. Never raises."""

    @abstractmethod
    def identify(self, stream: int) -> int:
        """The number of the queue's graph, or 0. Raises `CapturedError` if the queue can take no work."""

    @abstractmethod
    def watch(self, stream: int) -> None:
        """Have `take_dead` report the graph that the queue is captured into. Call it once for each graph."""

    @abstractmethod
    def take_dead(self) -> list[int]:
        """Return the watched graphs that have died since the last call. It is quick if there are none."""

    @abstractmethod
    def order(self, follower: int, leader: int) -> bool:
        """Order one queue's later work after another's so far, or return `False` if either is captured."""

    @abstractmethod
    def join(self, follower: int, leader: int) -> None:
        """Order one queue's later work after another's so far, within the graph that both belong to."""


class Checker(ABC):
    """What a device that checks its user's program must be told. It adds no wait and no work."""

    @abstractmethod
    def lease(self, address: int, nbytes: int, alive: Callable[[], object], home: int | None = None) -> None:
        """A use of this memory begins, and lasts until `alive` returns `None`.

        With `home`, it is a pool's block, whose contents become undefined in the order of that stream.
        """

    @abstractmethod
    def rely(self, address: int, nbytes: int, follower: int | None = None) -> None:
        """The host, or `follower`, counts as ordered after the work on this memory that a probe saw end."""

    @abstractmethod
    def touch(
        self, starts: Iterable[int], run: int, shape: tuple[int, ...], strides: tuple[int, ...], writing: bool
    ) -> None:
        """The host is about to read or write `run` bytes at each index of `shape`, from each start."""

    @abstractmethod
    def narrow(
        self,
        starts: Iterable[int],
        run: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        download: Callable[[], object],
    ) -> None:
        """Call `download`, whose copies may read gaps too, and count only these bytes as read."""

    @abstractmethod
    def zeroed(self, stream: int, address: int, nbytes: int) -> None:
        """The fill just queued for these bytes is the pool's zeroing, which every later use will follow."""

    @abstractmethod
    def dedicate(self, stream: int) -> None:
        """The stream's later work belongs to the user's current call, whichever thread queues it."""
