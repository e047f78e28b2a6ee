"""The simulated device, through its driver."""

import collections
import contextlib
import gc
import itertools
import mmap
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from dnnl_mem.drivers import host_memory, sim
from dnnl_mem.drivers.base import Allocation, Direction, Kind, Priority
from dnnl_mem.drivers.sim.queues import Queue
from dnnl_mem.errors import DeviceLostError, DriverError, InvalidArgumentError, OutOfMemoryError
from dnnl_mem.testing import SimulatedDevice
from tests.backends import host_checks
from tests.backends.host_checks import MIB, memory_files, read, resident_bytes
from tests.sim.helpers import racing

PAGE = 2 * MIB
UP, DOWN = Direction.HOST_TO_DEVICE, Direction.DEVICE_TO_HOST


class Bench:
    """A device with a driver, a stream, and 64 bytes each of device and pinned memory."""

    def __init__(self, **settings):
        self.device = SimulatedDevice(**settings)
        self.driver = sim.connect(self.device)
        self.vm = self.driver.virtual_memory
        self.stream = self.driver.create_stream()
        self.public = SimpleNamespace(native=self.stream)
        self.data = self.driver.allocate(Kind.DEVICE, 64)
        self.host = self.driver.allocate(Kind.HOST, 64)

    def fill(self, address, pattern=b"x", nbytes=4):
        self.driver.fill(self.stream, address, pattern, nbytes)

    def wait(self, timeout=None):
        return self.driver.synchronize(self.stream, timeout)

    def download(self, address, nbytes=4):
        out = np.zeros(nbytes, np.uint8)
        self.driver.copy(self.stream, out.ctypes.data, address, nbytes, DOWN)
        self.wait()
        return out.tobytes()

    def mapped(self, count, room=4):
        base = self.vm.reserve(room * PAGE)
        pages = [self.vm.create_page(PAGE) for _ in range(count)]
        self.vm.map(base, pages, PAGE)
        return base, pages

    @contextlib.contextmanager
    def refuses(self, words):
        live = self.device._live()
        with pytest.raises(DriverError, match=words) as error:
            yield
        assert self.device._violations.pop() == str(error.value)
        assert self.device._live() == live


@pytest.fixture
def b():
    bench = Bench()
    yield bench
    assert bench.device._violations == []


def test_a_wait_runs_only_what_it_needs(b):
    driver, other, bystander = b.driver, b.driver.create_stream(), b.driver.create_stream()
    b.fill(b.data, b"a")
    event = driver.record(b.stream)
    b.fill(b.data, b"b")
    driver.fill(bystander, b.host + 4, b"c", 4)
    driver.wait_event(other, event)
    driver.release_event(event)
    with racing(b.device):
        driver.copy(other, b.host, b.data, 4, DOWN)
    assert read(b.host, 8) == b"\xcd" * 8
    assert driver.synchronize(other, 0)
    assert read(b.host, 8) == b"aaaa" + b"\xcd" * 4
    driver.synchronize_device()
    assert read(b.host, 8) == b"aaaacccc"
    assert b.download(b.data) == b"bbbb"


def test_a_copy_reads_its_source_when_it_runs(b):
    source = np.zeros(4, np.uint8)
    b.driver.copy(b.stream, b.data, source.ctypes.data, 4, UP)
    assert (b.device.bytes_to_device, b.device.bytes_to_host) == (4, 0)
    source[:] = 7
    assert b.download(b.data, 3) == b"\7\7\7"
    assert (b.device.bytes_to_device, b.device.bytes_to_host, b.device.calls["copy"]) == (4, 3, 2)


def test_a_long_chain_of_event_waits_needs_no_recursion(b):
    b.fill(b.host)
    stream = b.stream
    for _ in range(3000):
        event, stream = b.driver.record(stream), b.driver.create_stream()
        b.driver.wait_event(stream, event)
    assert b.driver.synchronize(stream, 0)
    assert read(b.host, 4) == b"xxxx"


def test_holds_nest_and_block_dependent_streams(b):
    other = b.driver.create_stream()
    with ThreadPoolExecutor(1) as threads, b.device.hold(b.public):
        with b.device.hold(b.public):
            b.fill(b.host)
            b.driver.wait_event(other, b.driver.record(b.stream))
            waiter = threads.submit(b.driver.synchronize, other, None)
        assert not b.wait(0)
        assert not b.driver.synchronize(other, 0.02)
        assert not waiter.done()
        assert read(b.host, 1) == b"\xcd"
    assert waiter.result()
    assert read(b.host, 1) == b"x"


def test_ctrl_c_ends_a_wait_on_held_work(b):
    b.fill(b.data)
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with b.device.hold(b.public), pytest.raises(KeyboardInterrupt):
            timer.start()
            b.wait(30)
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)
    assert b.download(b.data) == b"xxxx"


def test_a_kernel_sees_the_rest_of_each_allocation(b):
    sizes = []

    def kernel(data, host):
        sizes.extend((data.size, host.size))
        host[:4] = data[:4] + 1

    b.fill(b.data + 8, b"a")
    b.device.launch(b.public, kernel, b.data + 8, b.host)
    assert sizes == []
    b.wait()
    assert (sizes, read(b.host, 4)) == ([56, 64], b"bbbb")


def test_a_kernels_error_comes_out_of_the_wait_once(b):
    b.device.launch(b.public, lambda: 1 / 0)
    b.fill(b.data)
    with pytest.raises(ZeroDivisionError):
        b.wait()
    assert b.download(b.data) == b"xxxx"


def test_a_slow_kernel_stalls_only_its_stream(b):
    started, proceed = threading.Event(), threading.Event()
    b.device.launch(b.public, lambda: (started.set(), proceed.wait(30)))
    with ThreadPoolExecutor(1) as threads:
        waiter = threads.submit(b.wait)
        started.wait(30)
        b.driver.free(Kind.DEVICE, b.data)
        assert not b.wait(0)
        proceed.set()
    assert waiter.result()


def test_a_kernel_that_waits_for_itself_is_an_error(b):
    b.device.launch(b.public, b.wait)
    with b.refuses("interrupted"):
        b.wait()


def test_addresses_belong_to_one_device(b):
    sibling, stranger = sim.connect(b.device), Bench()
    assert 1 << 57 < b.data < 1 << 63
    assert not host_memory.is_mapped(b.data, 1)
    assert sibling.query(b.data + 63) == Allocation(Kind.DEVICE, b.data, 64, "sim:0")
    assert sibling.query(b.host) == Allocation(Kind.HOST, b.host, 64)
    assert sibling.query(b.data + 64) == stranger.driver.query(b.data) == Allocation(Kind.UNKNOWN)
    assert sibling.traits.identity == b.driver.traits.identity != stranger.driver.traits.identity
    assert sibling.can_reach(b.driver) and not sibling.can_reach(stranger.driver)
    with stranger.refuses("outside all live memory"):
        stranger.download(b.data)


def test_native_handles_can_be_borrowed(b):
    borrowed = sim.adopt_device(*b.driver.native)
    borrowed.adopt_stream(b.stream)
    with pytest.raises(InvalidArgumentError):
        borrowed.adopt_stream(Bench().stream)
    with pytest.raises(InvalidArgumentError):
        sim.adopt_device(1, 1, None)
    borrowed.close()
    with b.refuses("closed"):
        borrowed.create_stream()
    assert b.wait()


def test_a_timing_event_notes_when_its_stream_reaches_it(b, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[-1])
    start = b.driver.record(b.stream, timing=True)
    b.device.launch(b.public, lambda: now.append(now[-1] + 2))
    end = b.driver.record(b.stream, timing=True)
    b.device.launch(b.public, lambda: now.append(now[-1] + 5))
    with b.refuses("not complete"):
        b.driver.seconds_between(start, end)
    now.append(100.0)
    b.wait()
    assert (b.driver.seconds_between(start, end), b.driver.seconds_between(end, start)) == (2, -2)
    plain = b.driver.record(b.stream)
    with b.refuses("no timing"):
        b.driver.seconds_between(start, plain)
    with pytest.raises(InvalidArgumentError, match="timing=True"):
        b.driver.seconds_between(start, b.driver.adopt_event(plain))


def test_an_adopted_event_orders_work_while_its_owner_keeps_it(b):
    driver, other = b.driver, b.driver.create_stream(Priority.HIGH)
    b.fill(b.data)
    event = driver.record(b.stream)
    first, second = (driver.adopt_event(driver.native_event(event)) for _ in range(2))
    assert driver.native_event(first) == event
    driver.wait_event(other, first)
    driver.copy(other, b.host, b.data, 4, DOWN)
    assert driver.synchronize(other, 0) and read(b.host, 4) == b"xxxx"
    with b.refuses("not ours to release"):
        driver.release_event(first)
    with b.refuses("not an adopted event"):
        driver.disown_event(event)
    driver.disown_event(first)
    driver.release_event(event)
    with b.refuses("not a live event"):
        driver.synchronize_event(second, 0)
    with pytest.raises(InvalidArgumentError, match="not a live event"):
        driver.adopt_event(event)
    driver.disown_event(second)
    assert b.device._live()["events"] == 0


def test_memory_runs_out_at_the_exact_byte():
    b = Bench(memory=PAGE + 100)
    page = b.vm.create_page(PAGE)
    shared = b.driver.allocate(Kind.SHARED, 36)
    assert b.driver.free_memory() == 0
    with pytest.raises(OutOfMemoryError):
        b.driver.allocate(Kind.DEVICE, 1)
    with pytest.raises(OutOfMemoryError):
        b.vm.create_page(PAGE)
    b.vm.destroy_page(page)
    b.driver.free(Kind.SHARED, shared)
    assert [b.device.used_bytes(kind) for kind in ("device", "shared", "host")] == [64, 0, 64]
    assert [b.device.peak_bytes(kind) for kind in ("device", "shared")] == [PAGE + 64, 36]
    assert (b.device.calls["allocate"], b.device.calls["free"]) == (6, 2)


@pytest.mark.parametrize(
    ("words", "misuse"),
    [
        ("overrun", lambda b: b.download(b.data + 61)),
        ("overrun", lambda b: b.fill(b.host + 62)),
        ("outside all live", lambda b: b.driver.copy(b.stream, b.data, 0, 4, UP)),
        ("was called HOST_TO_DEVICE", lambda b: b.driver.copy(b.stream, b.host, b.data, 4, UP)),
        ("overlap", lambda b: b.driver.copy(b.stream, b.host, b.host + 3, 4, Direction.HOST_TO_HOST)),
        ("cannot fill", lambda b: b.fill(b.data + 1, b"ab")),
        ("cannot fill", lambda b: b.fill(b.data, b"abcdefgh", 8)),
        ("pageable", lambda b: b.fill(id(b))),
        ("starts no segment", lambda b: b.driver.free(Kind.DEVICE, b.data + 1)),
        ("not host$", lambda b: b.driver.free(Kind.HOST, b.data)),
        ("starts no shareable", lambda b: b.driver.ipc.export(b.data, 0)),
        ("not a live stream", lambda b: b.driver.record(1)),
        ("not a priority", lambda b: b.driver.create_stream(-1)),
        ("not a live event", lambda b: b.driver.release_event(1)),
        ("overlap", lambda b: b.driver.host_registration.register(b.host, 8, False)),
        ("not host memory", lambda b: b.driver.host_registration.register(b.data, 8, False)),
        ("multiple", lambda b: b.vm.reserve(PAGE + 1)),
    ],
)
def test_misuse_is_refused_and_recorded(b, words, misuse):
    with b.refuses(words):
        misuse(b)


def test_nothing_is_released_under_queued_work(b):
    base, _ = b.mapped(2)
    pinned = np.zeros(4, np.uint8)
    b.driver.host_registration.register(pinned.ctypes.data, 4, False)
    b.driver.copy(b.stream, pinned.ctypes.data, base + PAGE - 2, 4, DOWN)
    b.fill(b.host)
    b.device.launch(b.public, len, b.data)
    releases = [
        lambda: b.driver.free(Kind.HOST, b.host),
        lambda: b.driver.free(Kind.DEVICE, b.data),
        lambda: b.vm.unmap(base + PAGE, 1, PAGE),
        lambda: b.driver.host_registration.unregister(pinned.ctypes.data),
        lambda: b.driver.destroy_stream(b.stream),
    ]
    for release in releases:
        with b.refuses("queued"):
            release()
    b.wait()
    for release in releases:
        release()


def test_freed_memory_is_poisoned_and_refused(b):
    b.driver.free(Kind.HOST, b.host)
    assert b.driver.allocate(Kind.HOST, 64) != b.host
    assert read(b.host, 64) == b"\xdd" * 64
    assert b.driver.query(b.host).kind is Kind.UNKNOWN
    with b.refuses("use after free"):
        b.driver.copy(b.stream, b.data, b.host, 4, UP)
    with b.refuses("freed segment"):
        b.driver.free(Kind.HOST, b.host)


def test_a_host_source_that_vanishes_is_an_error(b):
    source, address = host_memory.map_anonymous(mmap.PAGESIZE)
    b.driver.copy(b.stream, b.data, address, 4, UP)
    source.close()
    with b.refuses("outside all live memory"):
        b.wait()


def test_a_copy_may_span_registrations_and_pageable_memory(b):
    array, table = np.arange(16, dtype=np.uint8), b.driver.host_registration
    address = array.ctypes.data
    table.register(address + 1, 3, False)
    table.register(address + 4, 4, True)
    assert b.device.used_bytes("host") == 64 + 7
    assert b.driver.query(address + 4) == Allocation(Kind.HOST, address + 4, 4)
    with b.refuses("overlap"):
        table.register(address, 2, False)
    with b.refuses("read-only"):
        b.driver.copy(b.stream, address, b.data, 16, DOWN)
    b.driver.copy(b.stream, b.data, address, 16, UP)
    assert b.download(b.data, 16) == array.tobytes()


def test_bytes_move_with_their_page(b):
    base, (first, second) = b.mapped(2)
    b.fill(base + PAGE - 2, b"ab")
    assert b.download(base + PAGE - 3, 6) == b"\xcdabab\xcd"
    b.vm.unmap(base, 1, PAGE)
    b.vm.map(base + 2 * PAGE, [first], PAGE)
    seen = []
    b.device.launch(b.public, lambda a: seen.append((a.size, bytes(a[:2]), bytes(a[-2:]))), base + PAGE)
    b.wait()
    assert seen == [(2 * PAGE, b"ab", b"ab")]
    assert b.driver.query(base).kind is Kind.UNKNOWN
    spare = b.vm.create_page(PAGE)
    for words, misuse in [
        ("no page is mapped", lambda: b.download(base + PAGE - 2)),
        ("still mapped", lambda: b.vm.destroy_page(second)),
        ("still mapped", lambda: b.vm.map(base, [second], PAGE)),
        ("already mapped", lambda: b.vm.map(base + PAGE, [spare], PAGE)),
        ("no page of", lambda: b.vm.unmap(base + PAGE, 3, PAGE)),
        ("still has pages", lambda: b.vm.release(base, 4 * PAGE)),
    ]:
        with b.refuses(words):
            misuse()
    assert b.download(base + PAGE, 2) == b"ab"


def test_a_huge_device_without_poison_costs_no_ram():
    gc.collect()  # An earlier test's device could give up its descriptor's number to this one.
    before, files = resident_bytes(), memory_files()
    b = Bench(memory=80 << 30, poison=False)
    base, _ = b.mapped(13 * 512, room=320 * 512)
    b.driver.allocate(Kind.DEVICE, 60 << 30)
    b.fill(base + (13 << 30) - 4)
    assert b.download(base + (13 << 30) - 4) == b"xxxx"
    assert len(memory_files() - files) == 1
    assert resident_bytes() - before < 32 * MIB


def test_dropping_a_device_returns_its_ram_and_descriptors():
    gc.collect()
    before, files = resident_bytes(), memory_files()
    b = Bench()
    b.mapped(1)
    b.driver.ipc.allocate(Kind.DEVICE, MIB)
    b.driver.allocate(Kind.DEVICE, 64 * MIB)
    assert resident_bytes() - before > 48 * MIB
    del b
    assert resident_bytes() - before < 16 * MIB
    assert memory_files() == files


@pytest.mark.parametrize("kind", [Kind.DEVICE, Kind.HOST])
def test_ipc_crosses_processes_and_outlives_the_exporter(b, kind):
    address = b.driver.ipc.allocate(kind, MIB)
    host_checks.fill_in_another_process(b.driver, kind, address, MIB, b"ab")
    payload, descriptor = b.driver.ipc.export(address, 0)
    importer = Bench(memory=64)
    imported = importer.driver.ipc.open(kind, MIB, payload, descriptor)
    os.close(descriptor)
    b.driver.ipc.free(address)
    direction = DOWN if kind is Kind.DEVICE else Direction.HOST_TO_HOST
    importer.driver.copy(importer.stream, importer.host, imported + MIB - 4, 4, direction)
    importer.wait()
    assert read(importer.host, 4) == b"abab"
    assert (importer.device.used_bytes(kind), importer.device._live()["imports"]) == (64, 1)


def test_an_injected_failure_happens_once_and_has_no_effect(b):
    b.device.fail_next("fill", after=1)
    b.fill(b.data, b"a")
    with pytest.raises(DriverError, match="fail_next") as error:
        b.fill(b.data, b"b")
    b.fill(b.data, b"c", 1)
    assert (error.value.call, b.device.calls["fill"], b.download(b.data)) == ("fill", 3, b"caaa")


def test_a_lost_device_drops_its_work_and_still_releases(b):
    b.fill(b.host)
    event = b.driver.record(b.stream)
    b.device.fail_next("synchronize", lost=True)
    for call in (b.wait, b.wait, b.driver.create_stream, lambda: b.device.launch(b.public, print)):
        with pytest.raises(DeviceLostError):
            call()
    assert read(b.host, 1) == b"\xcd"
    b.driver.free(Kind.HOST, b.host)
    b.driver.free(Kind.DEVICE, b.data)
    b.driver.release_event(event)
    b.driver.destroy_stream(b.stream)
    assert not any(b.device._live().values())


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (InvalidArgumentError, "at least 1", lambda b: SimulatedDevice(0)),
        (TypeError, "integer", lambda b: SimulatedDevice(1e9)),
        (InvalidArgumentError, "copy, create_stream", lambda b: b.device.fail_next("memcpy")),
        (InvalidArgumentError, "at least 0", lambda b: b.device.fail_next("copy", after=-1)),
        (InvalidArgumentError, "host, device, shared", lambda b: b.device.used_bytes("pinned")),
        (TypeError, "Stream", lambda b: b.device.launch(b.stream, print)),
        (TypeError, "callable", lambda b: b.device.launch(b.public, None)),
        (InvalidArgumentError, "this device", lambda b: b.device.launch(Bench().public, print)),
        (DriverError, "outside all memory", lambda b: b.device.launch(b.public, print, b.data + 64)),
    ],
)
def test_bad_arguments_name_their_cause(b, error, words, call):
    with pytest.raises(error, match=words):
        call(b)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_cannot_touch_the_parents_pages(b):
    base, _ = b.mapped(1)
    b.fill(base, b"p")
    b.wait()

    def child():
        for call in (lambda: b.fill(base, b"c"), lambda: b.vm.unmap(base, 1, PAGE)):
            with b.refuses("forked child"):
                call()
        return Bench().mapped(1)

    assert host_checks.in_forked_child(child)
    assert b.download(base) == b"pppp"


def test_a_queue_is_busy_though_another_thread_retires_older_work_during_the_query():
    class WithoutTheGil(collections.deque):
        """A negative index then takes two steps, and the other thread comes between them."""

        def __getitem__(self, index):
            index += len(self)
            older.retire()
            return super().__getitem__(index)

    queue = Queue(1)
    queue.entries = WithoutTheGil()
    older, newest = queue.submit(None), queue.submit(None)
    assert queue.last() is newest


def test_threads_share_a_stream(b):
    def work(value):
        for _ in range(100):
            address = b.driver.allocate(Kind.DEVICE, 4096)
            b.fill(address, bytes([value]), 4096)
            assert b.download(address, 4096) == bytes([value]) * 4096
            b.driver.free(Kind.DEVICE, address)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    assert (b.device.calls["copy"], b.device.used_bytes()) == (800, 64)


def busy_work(b):
    """Use every part of the device, leaving `b.host` holding b"xxxx"."""
    b.driver.free(Kind.DEVICE, b.driver.allocate(Kind.DEVICE, 8))
    base, (page,) = b.mapped(1)
    b.driver.copy(b.stream, base, b.data, 4, Direction.DEVICE_TO_DEVICE)
    b.driver.copy(b.stream, b.host, base, 4, DOWN)
    b.wait()
    b.vm.unmap(base, 1, PAGE)
    b.vm.destroy_page(page)


def test_a_finalizer_may_run_at_any_line():
    def trial(line):
        b = Bench(poison=False)
        b.fill(b.data)
        spare = b.driver.allocate(Kind.DEVICE, 32 * MIB)

        def finalizer():
            event = b.driver.record(b.stream)
            b.driver.synchronize_event(event, 0)
            b.driver.release_event(event)
            b.driver.free(Kind.DEVICE, spare)

        if not host_checks.at_line(line, finalizer, lambda: busy_work(b)):
            return False
        assert (read(b.host, 4), b.device.used_bytes(), b.device._violations) == (b"xxxx", 64, [])
        return True

    assert len(list(itertools.takewhile(trial, itertools.count()))) > 100


def test_ctrl_c_at_any_line_leaves_the_device_consistent():
    def interrupt():
        raise KeyboardInterrupt

    def trial(line):
        b = Bench(poison=False)
        b.fill(b.data)
        with contextlib.suppress(KeyboardInterrupt):
            return host_checks.at_line(line, interrupt, lambda: busy_work(b))
        assert b.wait(0)
        live = b.device._live()
        assert b.device.used_bytes() == 64 + 8 * (live["segments"] - 2) + PAGE * live["pages"]
        busy_work(b)
        assert (read(b.host, 4), b.device._violations) == (b"xxxx", [])
        return True

    assert len(list(itertools.takewhile(trial, itertools.count()))) > 100
