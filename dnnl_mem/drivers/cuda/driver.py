"""One CUDA device in one context.

A stream or event knows its context, so calls on the hot path go to CUDA bare, whatever is current, and are
repeated in our context only if CUDA asks for one. The default streams are the exception: their handles mean
"of the current context", so they go bare only if that is ours.
"""

from __future__ import annotations

import math
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p, memmove
from typing import Any, TypeVar

from dnnl_mem.drivers.base import (
    Allocation,
    CapturedError,
    Direction,
    Driver,
    Kind,
    NativeHandles,
    Priority,
    Traits,
)
from dnnl_mem.drivers.cuda import bindings
from dnnl_mem.drivers.cuda.bindings import DeviceAttribute, Status
from dnnl_mem.drivers.cuda.capture import CudaCapture
from dnnl_mem.drivers.cuda.context import (
    RELAXED,
    CudaContext,
    bind_exchange_mode,
    new_mode,
    relaxed,
    spare_modes,
    this_thread,
)
from dnnl_mem.drivers.cuda.copies import CudaCopy2d, copy_in_pieces
from dnnl_mem.drivers.cuda.devices import describe_device, read_attribute, supports
from dnnl_mem.drivers.cuda.dialect import CudaDialect
from dnnl_mem.drivers.cuda.ipc import CudaIpc
from dnnl_mem.drivers.cuda.kernels.launches import CudaRowKernel, CudaStridedKernel
from dnnl_mem.drivers.cuda.kernels.module import open_module
from dnnl_mem.drivers.cuda.pinned import CudaHostRegistration, PinnedMemory, has_registration_in
from dnnl_mem.drivers.cuda.pointers import locate, pinned_bytes
from dnnl_mem.drivers.cuda.status import LOST, ask, error_for
from dnnl_mem.drivers.cuda.virtual_memory import CudaVirtualMemory
from dnnl_mem.drivers.native import poll, removing
from dnnl_mem.errors import DriverError, InvalidArgumentError, OutOfMemoryError

_Result = TypeVar("_Result")

_MAX_IDLE_EVENTS = 1024
_QUICK_POLLS = range(256)
_SPIN_SECONDS = 0.001
_SHORT_COPY_BYTES = 64 << 10
_NEEDS_NO_MODE = (None, Direction.DEVICE_TO_DEVICE)
_NOT_READY = int(Status.NOT_READY)
_NOT_TRIED = -1
# On a thread with no context, CUDA 13.0 calls a copy across pages of virtual memory an invalid value.
_MAY_WANT_CONTEXT = frozenset({Status.INVALID_VALUE, Status.INVALID_CONTEXT, Status.CONTEXT_IS_DESTROYED})


class CudaDriver(Driver):
    """One CUDA device in one context, through the driver API."""

    virtual_memory: CudaVirtualMemory | None
    capture: CudaCapture

    def __init__(self, context: CudaContext) -> None:
        """Take over `context`, which `close` closes."""
        self.context = context
        self.info = info = describe_device(context.device)
        self.native = NativeHandles(context.handle, context.device, 0)
        self.traits = Traits(
            identity=("cuda", context.device),
            shared_maps_directly=supports(context.device, DeviceAttribute.CONCURRENT_MANAGED_ACCESS),
            fill_widths=(1, 2, 4),
            prefers_virtual_memory="virtual_memory" in info.abilities,
            event_domain="cuda",
        )
        self.dialect = CudaDialect(context.device)
        self.copy_2d = CudaCopy2d(context)
        self._idle_events: list[int] = []
        self.capture = CudaCapture(context, self._idle_events)
        if info.page_size is not None:
            self.virtual_memory = CudaVirtualMemory(context, info.page_size)
            if "ipc" in info.abilities:
                self.ipc = CudaIpc(context, self.virtual_memory)
        if "host_registration" in info.abilities:
            self.host_registration = CudaHostRegistration(context)
        self._pinned = PinnedMemory(context, self.host_registration is not None)

        self._cuda = cuda = context.cuda
        self._memcpy = cuda.cuMemcpyAsync
        self._stream_query = cuda.cuStreamQuery
        self._exchange_mode = bind_exchange_mode()
        self._memsets = {1: cuda.cuMemsetD8Async, 2: cuda.cuMemsetD16Async, 4: cuda.cuMemsetD32Async}
        self._bare_above: float = bindings.CU_STREAM_PER_THREAD
        self._timed_events: set[int] = set()
        self._managed: dict[int, int] = {}
        self._reached: weakref.WeakSet[Driver] = weakref.WeakSet()
        # CUDA does not count who has enabled access, so we may disable it only where we were the first.
        self._enabled: weakref.WeakSet[Driver] = weakref.WeakSet()

        multiprocessors = read_attribute(context.device, DeviceAttribute.MULTIPROCESSOR_COUNT)
        # The module is opened last, so that no failure leaves it open.
        self._module = open_module(context)
        self.row_kernel = CudaRowKernel(self._module)
        self.strided_kernel = CudaStridedKernel(self._module, multiprocessors)

    def allocate(
        self, kind: Kind, nbytes: int, options: object = None, device_read_only: bool = False
    ) -> int:
        if kind is Kind.DEVICE:
            return self.context.ask(c_uint64, self._cuda.cuMemAlloc_v2, nbytes)
        if kind is Kind.HOST:
            return self._pinned.allocate(nbytes)
        return self._allocate_managed(nbytes, device_read_only)

    def _allocate_managed(self, nbytes: int, read_mostly: bool) -> int:
        # CUDA grants any amount and then thrashes. Untouched managed memory still counts as free, so what we
        # hold is also kept within the size of the card.
        free, total = self._memory_info()
        room = min(free, total - sum(self._managed.copy().values()))
        if nbytes > room:
            raise OutOfMemoryError(
                f"{nbytes} bytes of shared memory exceed the {room} that {self.info.name} has free"
            )
        address = self.context.ask(
            c_uint64, self._cuda.cuMemAllocManaged, nbytes, bindings.CU_MEM_ATTACH_GLOBAL
        )
        self._managed[address] = nbytes
        if read_mostly:
            # This is only a hint, so a refusal changes nothing.
            advice = bindings.CU_MEM_ADVISE_SET_READ_MOSTLY
            self.context.attempt(self._cuda.cuMemAdvise, address, nbytes, advice, self.context.device)
        return address

    def free(self, kind: Kind, address: int) -> None:
        if kind is Kind.HOST:
            self._pinned.free(address)
            return
        with removing(self._managed, address):
            self.context.release(self._cuda.cuMemFree_v2, address)

    def query(self, address: int) -> Allocation:
        return locate(self.context, address)

    def free_memory(self) -> int:
        return self._memory_info()[0]

    def _memory_info(self) -> tuple[int, int]:
        total = c_size_t()
        return self.context.ask(c_size_t, self._cuda.cuMemGetInfo_v2, byref(total)), total.value

    def can_reach(self, other: Driver) -> bool:
        if not isinstance(other, CudaDriver):
            return False
        device, peer = self.context.device, other.context.device
        if device == peer or other in self._reached:
            return True
        if not ask(c_int, self._cuda.cuDeviceCanAccessPeer, device, peer):
            return False
        status = self.context.attempt(self._cuda.cuCtxEnablePeerAccess, other.context.handle, 0)
        if status in (Status.PEER_ACCESS_UNSUPPORTED, Status.TOO_MANY_PEERS):
            return False
        if not status:
            self._enabled.add(other)
        elif status != Status.PEER_ACCESS_ALREADY_ENABLED:
            raise error_for(self._cuda.cuCtxEnablePeerAccess, status)
        try:
            if other.virtual_memory is not None:
                other.virtual_memory.admit(device)
        except BaseException:
            self.stop_reaching(other)
            raise
        self._reached.add(other)
        return True

    def stop_reaching(self, other: Driver) -> None:
        if not isinstance(other, CudaDriver) or other.context.device == self.context.device:
            return
        self._reached.discard(other)
        if other.virtual_memory is not None:
            other.virtual_memory.dismiss(self.context.device)
        if other in self._enabled:
            disable = self._cuda.cuCtxDisablePeerAccess
            status = self.context.attempt(disable, other.context.handle)
            if status not in (0, Status.PEER_ACCESS_NOT_ENABLED, *LOST):
                raise error_for(disable, status)
            self._enabled.discard(other)

    def keep_gil(self, calls: Callable[[], _Result]) -> _Result:
        before = this_thread.keeps_gil
        try:
            this_thread.keeps_gil = True
            return calls()
        finally:
            this_thread.keeps_gil = before

    def create_stream(self, priority: Priority = Priority.NORMAL) -> int:
        level = 0
        if priority is not Priority.NORMAL:
            high = c_int()
            low = self.context.ask(c_int, self._cuda.cuCtxGetStreamPriorityRange, byref(high))
            level = high.value if priority is Priority.HIGH else low
        create = self._cuda.cuStreamCreateWithPriority
        stream = self.context.ask(c_void_p, create, bindings.CU_STREAM_NON_BLOCKING, level)
        self.capture.private.add(stream)
        return stream

    def destroy_stream(self, stream: int) -> None:
        self.capture.private.discard(stream)
        self.context.release(self._cuda.cuStreamDestroy_v2, stream)

    def adopt_stream(self, stream: int) -> None:
        if stream == bindings.CU_STREAM_PER_THREAD:
            raise InvalidArgumentError(
                "CUDA stream 2 names a different queue on each thread; pass a created stream, "
                "or 0 or 1 for the legacy default stream"
            )
        # The default stream is that of any context, and a question about it can break a capture.
        if stream <= bindings.CU_STREAM_LEGACY:
            return
        its_context = c_void_p()
        self.context.call(self._cuda.cuStreamGetCtx, stream, byref(its_context))
        if its_context.value != self.context.handle:
            raise InvalidArgumentError(
                f"CUDA stream {stream:#x} belongs to another context than this engine's on {self.info.name}; "
                "use an engine on the stream's device, or borrow its context with Engine.from_native"
            )

    def copy(self, stream: int, dst: int, src: int, nbytes: int, direction: Direction | None) -> None:
        """CUDA needs no direction. `None` says that the thread is already in relaxed mode."""
        # CUDA may wait within a long copy of pageable memory, and does not say what that does to a capture.
        if nbytes > _SHORT_COPY_BYTES and direction not in _NEEDS_NO_MODE:
            relaxed(self.copy, stream, dst, src, nbytes, None)
            return
        bare = (stream > self._bare_above or self.context.is_current()) and not this_thread.keeps_gil
        status = self._memcpy(dst, src, nbytes, stream) if bare else _NOT_TRIED
        if not status:
            return
        if status := self._retry(status, self._memcpy, dst, src, nbytes, stream):
            copy_in_pieces(self.context, status, stream, dst, src, nbytes)

    def fill(self, stream: int, address: int, pattern: bytes, nbytes: int) -> None:
        try:
            self._memset(stream, address, pattern, nbytes)
        except DriverError as error:
            if error.code != Status.INVALID_VALUE:
                raise
            if self.query(address).kind is not Kind.HOST and not has_registration_in(address, nbytes):
                raise
            end = address + nbytes
            while address < end:
                piece = pinned_bytes(self.context, address, end - address)
                self._fill_host_piece(stream, address, address + piece, pattern)
                address += piece

    def _memset(self, stream: int, address: int, pattern: bytes, nbytes: int) -> None:
        width = len(pattern)
        value = int.from_bytes(pattern, sys.byteorder)
        memset = self._memsets[width]
        if not self.context.is_current():
            self.context.call(memset, address, value, nbytes // width, stream)
        elif status := memset(address, value, nbytes // width, stream):
            raise error_for(memset, status)

    def _fill_host_piece(self, stream: int, start: int, end: int, pattern: bytes) -> None:
        """Fill up to the end of a registration or from there on; it may end in the middle of the pattern."""
        width = len(pattern)
        if self.query(start).kind is Kind.UNKNOWN:
            # The device cannot write to pageable memory, so the host waits for the stream and does it.
            self.synchronize(stream, None)
            repeated = (pattern * 65537)[start % width :][: 65536 * width]
            for address in range(start, end, len(repeated)):
                memmove(address, repeated, min(len(repeated), end - address))
            return
        first = min(start + -start % width, end)
        last = max(end - end % width, first)
        if first < last:
            self._memset(stream, first, pattern, last - first)
        for address in (*range(start, first), *range(last, end)):
            self._memset(stream, address, bytes([pattern[address % width]]), 1)

    def synchronize(self, stream: int, timeout: float | None) -> bool:
        query, keeps_gil = self._stream_query, this_thread.keeps_gil
        is_captured = None if stream in self.capture.private else self.capture.test_for(stream)
        bare = (stream > self._bare_above or self.context.is_current()) and not keeps_gil
        if timeout is None and bare and is_captured is None:
            # Each poll would take the GIL from the threads that fill the pipeline.
            query = self._cuda.cuStreamSynchronize
        # `relaxed`, inlined for speed: every map waits here.
        try:
            mode, pointer = cell = spare_modes.pop()
        except IndexError:
            mode, pointer = cell = new_mode()
        try:
            self._exchange_mode(pointer)
            for _ in _while_spinning(timeout) if keeps_gil else _QUICK_POLLS:
                if is_captured is not None and is_captured():
                    raise CapturedError.of(stream)
                status = query(stream) if bare else _NOT_TRIED
                if not status or (status != _NOT_READY and self._is_done(status, query, stream)):
                    return True
                if timeout == 0 or not (bare or keeps_gil):
                    break
        finally:
            if mode.value != RELAXED:
                self._exchange_mode(pointer)
            spare_modes.append(cell)
        if timeout == 0:
            return False
        # A stream that other threads keep feeding may never be idle, but an event marks the work so far.
        event = self.record(stream)
        try:
            return self.synchronize_event(event, timeout)
        finally:
            self.release_event(event)

    probe = synchronize

    def synchronize_device(self) -> None:
        self.context.call(self._cuda.cuCtxSynchronize)

    def record(self, stream: int, timing: bool = False) -> int:
        is_captured = bool if stream in self.capture.private else self.capture.test_for(stream)
        if is_captured():
            raise CapturedError.of(stream, "record an event on it")
        try:
            event = self._new_timed_event() if timing else self._idle_events.pop()
        except IndexError:
            event = self.context.ask(c_void_p, self._cuda.cuEventCreate, bindings.CU_EVENT_DISABLE_TIMING)
        try:
            self._submit(stream, self._cuda.cuEventRecord, event, stream)
            # A capture can block a default stream, but never include it.
            if stream > bindings.CU_STREAM_LEGACY and is_captured():
                raise CapturedError.of(stream, "record an event on it")
        except BaseException:
            self.release_event(event)
            raise
        return event

    def _new_timed_event(self) -> int:
        event = self.context.ask(c_void_p, self._cuda.cuEventCreate, bindings.CU_EVENT_DEFAULT)
        self._timed_events.add(event)
        return event

    def seconds_between(self, start: int, end: int) -> float:
        elapsed, milliseconds = self._cuda.cuEventElapsedTime, c_float()
        status = self.context.attempt(elapsed, byref(milliseconds), start, end)
        if status == Status.INVALID_HANDLE:
            raise InvalidArgumentError(
                "CUDA has no time for these events; create both with timing, and record them in one context"
            )
        if status:
            raise error_for(elapsed, status)
        return milliseconds.value / 1000

    def wait_event(self, stream: int, event: int) -> None:
        if self.capture.is_captured(stream):
            raise CapturedError.of(stream, "order it after an event from outside that graph")
        self._submit(stream, self._cuda.cuStreamWaitEvent, stream, event, 0)

    def synchronize_event(self, event: int, timeout: float | None) -> bool:
        wait = self._cuda.cuEventSynchronize if timeout is None else self._cuda.cuEventQuery
        status = relaxed(wait, event) if event > self._bare_above else _NOT_TRIED
        if not status or self._is_done(status, wait, event):
            return True
        return bool(timeout) and poll(lambda: self.synchronize_event(event, 0), timeout)

    def release_event(self, event: int) -> None:
        # A stream waits for the work that an event stood for when it was told to, so a pending event can be
        # recorded again at once.
        if event not in self._timed_events and len(self._idle_events) < _MAX_IDLE_EVENTS:
            self._idle_events.append(event)
        else:
            self._timed_events.discard(event)
            self.context.release(self._cuda.cuEventDestroy_v2, event)

    def close(self) -> None:
        try:
            while self._idle_events:
                self.context.release(self._cuda.cuEventDestroy_v2, self._idle_events.pop())
            self._module.close()
        finally:
            self.context.close()

    def _submit(self, stream: int, function: Any, *args: int) -> None:
        status = function(*args) if stream > self._bare_above or self.context.is_current() else _NOT_TRIED
        if status and (status := self._retry(status, function, *args)):
            raise error_for(function, status)

    def _is_done(self, status: int, function: Any, handle: int) -> bool:
        """Whether a wait or query that gave `status` when called bare found the work complete."""
        if status == _NOT_READY:
            return False
        status = self._retry(status, function, handle)
        if status and status != _NOT_READY:
            raise error_for(function, status)
        return not status

    def _retry(self, status: int, function: Any, *args: int) -> int:
        """The final status of a call that gave `status` when called bare."""
        if status == _NOT_TRIED:
            return self.context.attempt(function, *args)
        if status not in _MAY_WANT_CONTEXT:
            return status
        retried = self.context.attempt(function, *args)
        # If the context was what it lacked, this thread keeps one, or else no call goes bare again.
        if retried != status and not self.context.stay_current():
            self._bare_above = math.inf
        return retried


def _while_spinning(timeout: float | None) -> Iterator[None]:
    deadline = time.monotonic() + (_SPIN_SECONDS if timeout is None else min(timeout, _SPIN_SECONDS))
    yield
    while time.monotonic() < deadline:
        yield
