"""The simulated device as its user sees it: settings, figures, holds, kernels and injected failures."""

from __future__ import annotations

import contextlib
import itertools
import operator
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex

import attrs

import dnnl_mem as dm
from dnnl_mem import _os
from dnnl_mem.drivers.base import Kind, NativeHandles, Unique
from dnnl_mem.drivers.sim.accesses import Access
from dnnl_mem.drivers.sim.kernels import accesses_of, argument, declared_end, no_bytes
from dnnl_mem.drivers.sim.memory import KINDS, NAME, Area, Memory, Role, Uses
from dnnl_mem.drivers.sim.queues import Event, MisuseError, Queue, Work
from dnnl_mem.drivers.sim.races import History, Race, RaceError, RaceWarning
from dnnl_mem.errors import DeviceLostError, DriverError, InvalidArgumentError, UnsupportedError

CALLS: set[str] = set()
"""The name of every driver call. The driver fills it in as it defines them."""
MISUSE, INJECTED, LOST = 1, 2, 3
"""The values of `DriverError.code`."""
_RACES_KEPT = 100

handles = itertools.count(0x1000)
"""One sequence for all devices, so that no handle is valid twice, or on two devices."""
live_devices: weakref.WeakValueDictionary[int, SimulatedDevice] = weakref.WeakValueDictionary()


@attrs.define
class _Failure:
    after: int
    lost: bool


def _integer(name: str, value: SupportsIndex, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = operator.index(value)
    if number < least:
        raise InvalidArgumentError(f"{name} must be at least {least}, but is {number}")
    return number


def _kind(kind: str) -> Kind:
    if not isinstance(kind, str):
        raise TypeError(f"kind must be a string or a Kind, not {type(kind).__name__}")
    if kind not in KINDS:
        raise InvalidArgumentError(f"there is no memory of kind {kind!r}; use one of {', '.join(KINDS)}")
    return Kind(kind)


class SimulatedDevice(Unique):
    """A discrete device made of host memory, for testing device code on any machine.

    Pass it to `Engine`; several engines may share one. Its device addresses cannot be read from the host.
    Queued work runs only when a wait or an event query needs it, and two streams that touch the same bytes
    with no order between them give a `RaceWarning`. Every copy, fill and free is checked against the live
    allocations. torch and JAX take its `host` and `shared` memory, but not its `device` memory.
    """

    def __init__(
        self,
        memory: int = 1 << 30,
        *,
        virtual_memory: bool = True,
        poison: bool = True,
        strided_kernel: bool = True,
        copy_2d: bool = True,
    ) -> None:
        """Make a device.

        - `memory`: the bytes of device and shared memory, together. Pinned host memory is not limited.
        - `virtual_memory`: whether pools can grow by mapping pages.
        - `poison`: write 0xCD to fresh and reused memory, and 0xDD to freed memory. Without it, untouched
          memory costs no RAM, so `memory` may be far more than the machine has.
        - `strided_kernel`: whether the device copies and fills any layout in one call.
        - `copy_2d`: whether it has a two-dimensional copy, which serves where the kernel cannot.

        Examples:
            >>> device = dm.testing.SimulatedDevice(memory=64 << 20)
            >>> view = dm.Engine(device).upload(np.zeros(100, np.uint8))
            >>> device.bytes_to_device
            100
        """
        capacity = _integer("memory", memory, 1)
        self.calls: Counter[str] = Counter()
        """How often each driver call was made, failed ones included.

        The names are such as `"allocate"`, `"free"`, `"copy"` and `"synchronize"`. Taking and freeing a page
        count as the first two.
        """
        self.bytes_to_host: int = 0
        """The bytes of all copies queued from device or shared memory to the host."""
        self.bytes_to_device: int = 0
        """The bytes of all copies queued from the host to device or shared memory."""
        self._native = NativeHandles(context=next(handles), device=next(handles), driver=0)
        self._lock = _os.new_lock()
        self._memory = Memory(capacity, bool(poison), self._native.context)
        optional = {"virtual_memory": virtual_memory, "strided_kernel": strided_kernel, "copy_2d": copy_2d}
        self._abilities = frozenset(name for name, wanted in optional.items() if wanted)
        self._queues: dict[int, Queue] = {}
        self._events: dict[int, Event] = {}
        self._history = History()
        self._races: deque[str] = deque(maxlen=_RACES_KEPT)
        """The latest warnings, since a finalizer swallows one that a filter has made an error."""
        self._warned: dict[Any, Any] = {}
        self._failures: dict[str, deque[_Failure]] = {}
        self._violations: list[str] = []
        """Every misuse so far, since the error is swallowed when a finalizer commits one."""
        self._lost = False
        self._inherited = False
        live_devices[self._native.context] = self
        _os.watch_forks(self)

    def __repr__(self) -> str:
        memory = self._memory
        state = "lost" if self._lost else f"{memory.capacity - memory.available} used"
        return f"<SimulatedDevice of {memory.capacity} bytes, {state}>"

    def used_bytes(self, kind: str = "device") -> int:
        """The bytes of one kind that are allocated now. `"host"` is pinned memory."""
        return self._memory.used[_kind(kind)]

    def peak_bytes(self, kind: str = "device") -> int:
        """The most that `used_bytes` has been."""
        return self._memory.peak[_kind(kind)]

    @contextlib.contextmanager
    def hold(self, stream: dm.Stream) -> Iterator[None]:
        """Keep the stream's work from running during a `with` statement. Holds nest.

        Meanwhile events behind that work are not done, and a wait for it blocks until the hold ends. So wait
        on another thread, or after the hold.

        Examples:
            >>> engine = dm.Engine("sim")
            >>> stream, storage = dm.Stream(engine), engine.allocate(16)
            >>> with dm.testing.device_of(engine).hold(stream):
            ...     stream.fill(storage, 7)
            ...     stream.record().done()
            False
        """
        holds, token = self._queue_of(stream).holds, object()
        try:
            holds.add(token)
            yield
        finally:
            holds.discard(token)

    def launch(
        self,
        stream: dm.Stream,
        fn: Callable[..., object],
        *addresses: int,
        reads: Iterable[dm.MemoryStorage | dm.TensorView] = (),
        writes: Iterable[dm.MemoryStorage | dm.TensorView] = (),
    ) -> None:
        """Queue `fn` on the stream as a foreign kernel, without blocking.

        It is called with a writable `uint8` array for each address, valid during the call. As with a real
        kernel, nothing is kept alive or ordered for it, so call `use_on` first. What `fn` raises comes out of
        the call that makes it run. That is usually a wait, but may be an allocation, or a finalizer, whose
        error Python only prints.

        `reads` and `writes` are the storages and views that it touches, which are checked for races. The
        array for an address in one of them ends where that does, and an index or slice past the end raises
        `IndexError`. That guard does not cover the gaps of a strided view, a write to `reads`, or what
        `np.asarray` makes of the array. Any other array runs to the end of the driver's allocation, which is
        past the end of the storage.

        Examples:
            >>> engine = dm.Engine("sim")
            >>> device, x = dm.testing.device_of(engine), engine.empty(3, np.uint8)
            >>> device.launch(engine.service_stream, lambda array: array.fill(1), x.data_handle, writes=[x])
            >>> x.download().tolist()
            [1, 1, 1]
        """
        queue = self._queue_of(stream)
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {type(fn).__name__}")
        starts = [_integer("an address", address, 0) for address in addresses]
        empty: set[int] = set()
        read = accesses_of("reads", reads, stream.native, empty)
        written = accesses_of("writes", writes, stream.native, empty)
        declared = read + written
        ends = {
            start: end for start in starts if (end := declared_end(start, declared)) or start not in empty
        }
        with self._lock:
            if self._lost:
                raise self._lost_error("launch")
            arguments = {start: self._argument(start) for start in ends}
            touched = [*self._uses_of(read, False), *self._uses_of(written, True)]

            def kernel() -> None:
                arrays = [
                    argument(arguments[start][0], start, ends[start]) if start in ends else no_bytes()
                    for start in starts
                ]
                try:
                    fn(*arrays)
                finally:
                    work.conclude()  # Unlike a copy, a kernel that was cut short cannot safely run again.

            work = Work(queue, kernel, None)
            if not (declared and all(ends.values())):
                queue.opaque = work
            queue.entries.append(work)
            for uses in (*touched, *(uses for _, uses in arguments.values())):
                uses.add(work)
            try:
                if declared:
                    self._history.add(work, read, written, 2)
                return
            except RaceError as found:
                race = found.race
        self._report(race)

    def fail_next(self, name: str, *, after: int = 0, lost: bool = False) -> None:
        """Make the next driver call of this name, as in `calls`, raise `DriverError` and have no effect.

        `after` lets that many such calls succeed first, and failures of one name queue up behind each other.
        With `lost` it raises `DeviceLostError` instead, and the device is lost for good: its queued work is
        dropped, and only calls that release something succeed.
        """
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        if name not in CALLS:
            raise InvalidArgumentError(
                f"there is no driver call {name!r}; use one of {', '.join(sorted(CALLS))}"
            )
        failure = _Failure(_integer("after", after, 0), bool(lost))
        with self._lock:
            self._failures.setdefault(name, deque()).append(failure)

    def _queue_of(self, stream: dm.Stream) -> Queue:
        handle = getattr(stream, "native", None)
        if not isinstance(handle, int):
            raise TypeError(f"stream must be a Stream, not {type(stream).__name__}")
        if self._inherited:
            raise UnsupportedError("a simulated device does not survive fork; make a new one in the child")
        queue = self._queues.get(handle)
        if queue is None:
            raise InvalidArgumentError(f"{stream!r} is not an open stream of this device; pass one that is")
        return queue

    def _argument(self, address: int) -> tuple[Area, Uses]:
        """What a kernel's address points into. The kernel is only known to touch the byte it names."""
        area = self._memory.ranges.find(address)
        try:
            if area is None:
                raise MisuseError(f"{address:#x} is outside all memory that the device can touch")
            return area, self._memory.locate(address, 1, writing=False)[1][0]
        except MisuseError as misuse:
            raise DriverError(f"launch on {NAME}: {misuse}", "launch", MISUSE) from None

    def _uses_of(self, declared: list[Access], writing: bool) -> list[Uses]:
        try:
            return [uses for each in declared for uses in self._memory.locate(each[0], each[1], writing)[1]]
        except MisuseError as misuse:
            raise InvalidArgumentError(
                f"a kernel cannot {'write' if writing else 'read'} what was declared: {misuse}; "
                "declare memory of this device"
            ) from None

    def _report(self, race: Race) -> None:
        """Warn at the user's line, which may be on another thread's stack. The lock must be free."""
        message, (_, code, line, module) = race
        self._races.append(message)
        warnings.warn_explicit(message, RaceWarning, code.co_filename, line, module, self._warned)

    def _inject(self, name: str) -> None:
        """Raise the failure that is due for this call, if one is."""
        failures = self._failures[name]
        failure = failures[0]
        if failure.after:
            failure.after -= 1
            return
        failures.popleft()
        if not failure.lost:
            raise DriverError(f"{name} on {NAME} failed, as fail_next asked", name, INJECTED)
        self._lost = True
        self._drop_work()
        raise self._lost_error(name)

    def _drop_work(self) -> None:
        for queue in self._queues.copy().values():
            queue.drop()

    def _lost_error(self, name: str) -> DeviceLostError:
        return DeviceLostError(f"{name} on {NAME} failed: the device is lost; make a new one", name, LOST)

    def _violation(self, name: str, misuse: MisuseError) -> DriverError:
        message = f"{name} on {NAME}: {misuse}"
        self._violations.append(message)
        return DriverError(message, name, MISUSE)

    def _live(self) -> dict[str, int]:
        """How many of each resource exist, for leak checks."""
        with self._lock:
            roles = Counter(area.role for area in self._memory.ranges)
            return {
                "segments": roles[Role.SEGMENT] + roles[Role.SHAREABLE],
                "pages": len(self._memory.pages),
                "reservations": roles[Role.RESERVATION],
                "streams": len(self._queues),
                "events": len(self._events),
                "registrations": roles[Role.REGISTRATION],
                "imports": roles[Role.IMPORT],
            }

    def _after_fork(self) -> None:
        """Refuse every call in a forked child, whose pages are still the parent's."""
        self._inherited = True
