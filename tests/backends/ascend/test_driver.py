"""The Ascend driver over the fake runtime: contexts, memory, copies, waits and failures."""

import ctypes
import mmap
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem import errors
from dnnl_mem.drivers import ascend, registry
from dnnl_mem.drivers.base import Allocation, Direction, Kind
from tests.backends.ascend import support
from tests.backends.ascend.support import (
    ACROSS,
    DOWN,
    UP,
    Npu,
    every_runtime,
    host_array,
    noise,
    odd,
    old,
    recent,
)
from tests.support import run_python

npu, on_kernel = support.npu, support.on_kernel


def on_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.fixture
def framework_context(fake_ascend):
    """A context that someone else made current on device 1."""
    context = fake_ascend.create("aclrtCreateContext", 1)
    yield context
    assert fake_ascend.acl.aclrtDestroyContext(ctypes.c_void_p(context)) == 0


@recent
def test_listing_describes_devices_without_starting_them(fake_ascend):
    started = fake_ascend.calls("aclrtSetDevice")
    first, second = ascend.list_devices()
    assert (first.name, second.name, first.product) == ("ascend:0", "ascend:1", "Ascend910B1")
    assert (first.total_memory, first.driver_version) == (16 << 30, "AscendCL 1.17.0")
    assert fake_ascend.calls("aclrtSetDevice") == started
    with Npu("ascend:1") as npu:
        assert npu.driver.info == second
        assert (npu.driver.dialect.device, npu.driver.traits.tail_padding) == ((12, 1), 32)


@recent
def test_a_device_is_integrated_if_the_program_runs_on_its_board(fake_ascend, monkeypatch):
    started = fake_ascend.calls("aclrtSetDevice")
    assert not ascend.list_devices()[0].integrated
    monkeypatch.setenv("FAKE_ASCEND_ON_BOARD", "1")
    assert ascend.list_devices()[0].integrated
    assert fake_ascend.calls("aclrtSetDevice") == started


@odd
def test_a_device_is_discrete_unless_the_runtime_says_otherwise():
    assert not ascend.list_devices()[0].integrated


@recent
@pytest.mark.parametrize(
    ("chip", "shared", "abilities"),
    [
        ("Ascend910B4", True, {"ipc", "host_registration"}),
        ("Ascend910B", False, {"ipc"}),
        ("Ascend310P3", False, {"ipc"}),
        ("Ascend310B1", False, set()),
        ("Ascend950PR_9599", False, {"ipc", "host_registration"}),
    ],
)
def test_abilities_follow_the_chip(monkeypatch, on_kernel, chip, shared, abilities):
    monkeypatch.setenv("FAKE_ASCEND_CHIP", chip)
    on_kernel("5.15.0")
    expected = abilities | {"copy_2d"}
    with Npu() as npu:
        assert (Kind.SHARED in npu.driver.info.kinds, npu.driver.info.abilities) == (shared, expected)
        assert npu.driver.copy_2d.takes(1, 2, 2, ACROSS) == (chip in ("Ascend910B4", "Ascend950PR_9599"))


@recent
def test_old_kernels_cannot_register(on_kernel):
    on_kernel("5.10.0-60.oe2203.aarch64")
    with Npu() as npu:
        assert npu.driver.host_registration is None


@pytest.mark.rig("fake_ascend_old", "fake_ascend_odd")
def test_missing_or_broken_features_are_not_claimed(npu):
    driver = npu.driver
    assert driver.info.abilities == ({"copy_2d"} if driver.copy_2d else set())
    assert (driver.ipc, driver.host_registration) == (None, None)
    with pytest.raises(errors.UnsupportedError, match="no managed memory"):
        driver.resolve_kind(Kind.SHARED, None)


@odd
def test_impossible_answers_count_as_unknown(npu, fake_ascend):
    assert (npu.driver.info.total_memory, npu.driver.free_memory()) == (None, None)
    assert npu.driver.query(noise(64).ctypes.data) == Allocation(Kind.UNKNOWN)
    foreign = fake_ascend.create("aclrtMalloc", ctypes.c_size_t(64), 0)
    assert npu.driver.query(foreign) == Allocation(Kind.DEVICE, device="ascend:0")
    fake_ascend.acl.aclrtFree(ctypes.c_void_p(foreign))


@old
def test_memory_figures_come_from_the_open_device(npu):
    assert ascend.list_devices()[0].total_memory is None
    assert npu.driver.info.total_memory == npu.driver.free_memory() == 16 << 30


@every_runtime
def test_a_missing_device_is_named():
    with pytest.raises(errors.DeviceNotFoundError, match=r"no ascend:2.*ascend:0, ascend:1"):
        registry.open_device("ascend:2", None)


@every_runtime
def test_any_thread_works_and_the_callers_context_stays(fake_ascend, framework_context):
    with Npu() as npu:
        address = on_new_thread(npu.driver.allocate, Kind.DEVICE, 256)
        on_new_thread(npu.write, address, noise(256))
        assert np.array_equal(npu.read(address, 256), noise(256))
        with pytest.raises(errors.OutOfMemoryError):
            npu.allocate(1 << 40)
        on_new_thread(npu.driver.free, Kind.DEVICE, address)
    assert fake_ascend.current_context() == framework_context
    assert fake_ascend.calls("aclFinalize") == 0


@every_runtime
def test_closing_one_driver_leaves_the_default_context_to_another(npu):
    address = npu.allocate(64)
    with Npu() as second:
        assert second.driver.native == npu.driver.native
        second.write(address, noise(64))
    assert np.array_equal(npu.read(address, 64), noise(64))


@every_runtime
def test_a_borrowed_context_is_checked_and_left_alive(fake_ascend, framework_context):
    with pytest.raises(errors.InvalidArgumentError, match="on device 1, not 0"):
        ascend.adopt_device(framework_context, 0, None)
    with pytest.raises(errors.InvalidArgumentError, match="not a live Ascend context"):
        ascend.adopt_device(0x1234, 0, None)
    resets = fake_ascend.calls("aclrtResetDevice")
    with Npu(ascend.adopt_device(framework_context, 1, None)) as npu:
        assert npu.driver.native == (framework_context, 1, 0)
        assert npu.driver.query(npu.allocate(64)).device == "ascend:1"
    assert (fake_ascend.current_context(), fake_ascend.calls("aclrtResetDevice")) == (
        framework_context,
        resets,
    )


@recent
def test_unfit_streams_are_refused(npu, fake_ascend):
    npu.driver.adopt_stream(0)
    npu.driver.adopt_stream(npu.stream)
    persistent = fake_ascend.create("aclrtCreateStreamWithConfig", 0, 0x4)
    npu.callback(npu.driver.destroy_stream, persistent)
    with pytest.raises(errors.InvalidArgumentError, match="cannot wait"):
        npu.driver.adopt_stream(persistent)
    with Npu("ascend:1") as other, pytest.raises(errors.InvalidArgumentError, match="not a stream of"):
        npu.driver.adopt_stream(other.stream)


@every_runtime
@pytest.mark.parametrize("kind", [Kind.HOST, Kind.DEVICE])
@pytest.mark.parametrize("nbytes", [1, 4095, 4096, 3 << 20])
def test_own_memory_is_aligned_and_known(npu, kind, nbytes):
    address = npu.driver.allocate(kind, nbytes)
    expected = Allocation(kind, address, nbytes, "ascend:0" if kind is Kind.DEVICE else None)
    assert address % 64 == 0
    assert npu.driver.query(address) == npu.driver.query(address + nbytes - 1) == expected
    npu.driver.free(kind, address)
    assert npu.driver.query(address).kind is Kind.UNKNOWN


@recent
def test_foreign_memory_is_described_by_the_runtime(npu, fake_ascend):
    foreign = fake_ascend.create("aclrtMalloc", ctypes.c_size_t(96), 0)
    assert npu.driver.query(foreign + 5) == Allocation(Kind.DEVICE, foreign, 128, "ascend:0")
    fake_ascend.acl.aclrtFree(ctypes.c_void_p(foreign))
    assert npu.driver.query(0) == npu.driver.query(noise(8).ctypes.data) == Allocation(Kind.UNKNOWN)


@every_runtime
def test_aligned_pinned_copies_and_device_fills_do_not_block(npu, fake_ascend):
    driver, stream = npu.driver, npu.stream
    source, result = npu.allocate(256, Kind.HOST), npu.allocate(256, Kind.HOST)
    first, second = npu.allocate(256), npu.allocate(256)
    host_array(source, 256)[:] = expected = noise(256)
    expected[3:8] = 7
    with fake_ascend.hold(stream):
        driver.copy(stream, first, source, 256, UP)
        driver.fill(stream, first + 3, b"\x07", 5)
        driver.copy(stream, second, first, 256, ACROSS)
        driver.copy(stream, result, second, 256, DOWN)
        assert not driver.synchronize(stream, 0)
    assert driver.synchronize(stream, None)
    assert np.array_equal(host_array(result, 256), expected)


@every_runtime
@pytest.mark.parametrize("direction", list(Direction))
@pytest.mark.parametrize(("dst_offset", "src_offset"), [(0, 0), (1, 0), (0, 32), (7, 7)])
def test_every_copy_follows_the_work_before_it(npu, direction, dst_offset, src_offset):
    driver, stream = npu.driver, npu.stream
    src_on_device, dst_on_device = direction in (DOWN, ACROSS), direction in (UP, ACROSS)
    origin = npu.allocate(256)
    src = npu.allocate(256, Kind.DEVICE if src_on_device else Kind.HOST)
    dst = npu.allocate(256, Kind.DEVICE if dst_on_device else Kind.HOST) + dst_offset
    npu.write(origin, noise(256))
    driver.copy(stream, src, origin, 256, ACROSS if src_on_device else DOWN)
    driver.copy(stream, dst, src + src_offset, 101, direction)
    driver.synchronize(stream, None)
    result = npu.read(dst, 101) if dst_on_device else host_array(dst, 101)
    assert np.array_equal(result, noise(256)[src_offset:][:101])


@odd
def test_a_driver_that_refuses_a_blocking_device_copy_is_served_through_the_host(npu):
    nbytes = (9 << 20) + 5
    src, dst = npu.allocate(nbytes), npu.allocate(nbytes + 1) + 1
    npu.write(src, noise(nbytes))
    npu.driver.copy(npu.stream, dst, src, nbytes, ACROSS)
    assert np.array_equal(npu.read(dst, nbytes), noise(nbytes))


@every_runtime
def test_a_host_fill_follows_the_work_before_it(npu):
    host = npu.allocate(64, Kind.HOST)
    npu.driver.copy(npu.stream, host, npu.allocate(64), 64, DOWN)
    npu.driver.fill(npu.stream, host, b"\x03", 64)
    npu.driver.synchronize(npu.stream, None)
    assert (host_array(host, 64) == 3).all()


@every_runtime
def test_aligned_pageable_memory_is_copied_at_once(npu):
    pageable = np.frombuffer(mmap.mmap(-1, 4096), np.uint8)
    address = npu.allocate(4096)
    npu.driver.fill(npu.stream, address, b"\x09", 4096)
    npu.driver.copy(npu.stream, pageable.ctypes.data, address, 4096, DOWN)
    assert (pageable == 9).all()


@recent
def test_registered_memory_is_asynchronous_only_within_one_registration(on_kernel, fake_ascend):
    on_kernel("6.1.0")
    page = mmap.PAGESIZE
    array = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    array[:], host = noise(3 * page), array.ctypes.data
    with Npu() as npu:
        driver, stream, device = npu.driver, npu.stream, npu.allocate(3 * page)
        for start in (host, host + 2 * page):
            driver.host_registration.register(start, page, False)
            npu.callback(driver.host_registration.unregister, start)
        assert driver.query(host + 9) == Allocation(Kind.HOST, host, page)
        with fake_ascend.hold(stream):
            driver.copy(stream, device, host, page, UP)
        driver.copy(stream, device, host, 3 * page, UP)
        driver.copy(stream, device, host, page, UP)
        driver.fill(stream, host, b"\x01", page)
        assert np.array_equal(npu.read(device, 3 * page), noise(3 * page))
        assert (array[:page] == 1).all()


@every_runtime
def test_an_event_orders_streams_even_once_released(npu, fake_ascend):
    driver, address, producer = npu.driver, npu.allocate(64), npu.create_stream()
    with fake_ascend.hold(producer):
        driver.fill(producer, address, b"\x05", 64)
        event = driver.record(producer)
        driver.wait_event(npu.stream, event)
        assert not driver.synchronize_event(event, 0)
        assert not driver.synchronize_event(event, 0.01)
        assert not driver.synchronize(npu.stream, 0.01)
        driver.release_event(event)
    assert (npu.read(address, 64) == 5).all()


@every_runtime
def test_drivers_in_one_context_wait_for_each_others_events(npu, fake_ascend):
    address = npu.allocate(64)
    with Npu() as producer:
        assert producer.driver.traits.event_domain == npu.driver.traits.event_domain is not None
        with fake_ascend.never_waiting_for(producer.stream):
            producer.driver.fill(producer.stream, address, b"\x05", 64)
            event = producer.driver.record(producer.stream)
            npu.driver.wait_event(npu.stream, event)
            producer.driver.release_event(event)
        assert (npu.read(address, 64) == 5).all()


@every_runtime
def test_other_contexts_and_devices_are_other_event_domains(npu, framework_context):
    with Npu("ascend:1") as default, Npu(ascend.adopt_device(framework_context, 1, None)) as borrowed:
        assert len({side.driver.traits.event_domain for side in (npu, default, borrowed)}) == 3


@every_runtime
@pytest.mark.parametrize("wait_for", ["stream", "event"])
def test_a_long_wait_can_be_interrupted_and_resumed(npu, fake_ascend, wait_for):
    driver, stream = npu.driver, npu.stream
    event = driver.record(stream)
    npu.callback(driver.release_event, event)
    wait, handle = (driver.synchronize, stream) if wait_for == "stream" else (driver.synchronize_event, event)
    # A process started in the background inherits an ignored SIGINT.
    npu.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    with fake_ascend.hold(stream), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.15, signal.raise_signal, [signal.SIGINT]).start()
        wait(handle, None)
    assert wait(handle, None)


@every_runtime
def test_a_long_wait_neither_times_out_natively_nor_fills_the_stream(engine, fake_ascend):
    with dm.Stream(engine) as stream, engine.allocate(64, stream=stream) as storage:
        handle = ctypes.c_void_p(stream.native)
        fake_ascend.acl.fake_hold(handle, 1)
        stream.fill(storage, 1)
        timeouts, records = fake_ascend.timeouts, fake_ascend.calls("aclrtRecordEvent")
        threading.Timer(0.4, fake_ascend.acl.fake_hold, [handle, 0]).start()
        stream.wait()
        assert (fake_ascend.timeouts, fake_ascend.calls("aclrtRecordEvent")) == (timeouts, records + 1)


@every_runtime
def test_polling_sees_work_end_on_a_stream_that_reports_only_with_events(npu, fake_ascend):
    with fake_ascend.hold(npu.stream):
        npu.driver.fill(npu.stream, npu.allocate(64), b"\1", 64)
        assert not npu.driver.synchronize(npu.stream, 0)
    assert npu.driver.synchronize(npu.stream, 0)


@every_runtime
def test_a_resumed_wait_covers_work_queued_since_it_began(npu, fake_ascend):
    driver, gate = npu.driver, npu.create_stream()
    with fake_ascend.hold(npu.stream):
        driver.fill(npu.stream, npu.allocate(64), b"\1", 64)
        assert not driver.synchronize(npu.stream, 0.001)
    with fake_ascend.hold(gate):
        event = driver.record(gate)
        npu.callback(driver.release_event, event)
        driver.wait_event(npu.stream, event)
        assert not driver.synchronize(npu.stream, 0.001)
    # The stream is destroyed with its marker still in the table, and the fake counts leaked events.


@every_runtime
@pytest.mark.parametrize("held_for", [0, 0.15])
def test_failed_work_surfaces_at_the_wait(npu, fake_ascend, held_for):
    stream = ctypes.c_void_p(npu.stream)
    fake_ascend.acl.fake_fail_queued(stream, 507013)
    fake_ascend.acl.fake_hold(stream, 1)
    npu.driver.fill(npu.stream, npu.allocate(64), b"\0", 64)
    threading.Timer(held_for, fake_ascend.acl.fake_hold, [stream, 0]).start()
    with pytest.raises(errors.DriverError, match="SYS_DMA"):
        npu.driver.synchronize(npu.stream, None)
    assert npu.driver.synchronize(npu.stream, None)


@recent
def test_peers_copy_both_ways(npu):
    with Npu("ascend:1") as other:
        assert npu.driver.can_reach(other.driver)
        here, there, back = npu.allocate(64), other.allocate(64), npu.allocate(64)
        npu.write(here, noise(64))
        for side, dst, src in ((npu, there, here), (other, back, there)):
            side.driver.copy(side.stream, dst, src, 64, ACROSS)
            side.driver.synchronize_device()
        assert np.array_equal(npu.read(back, 64), noise(64))


@odd
def test_devices_are_not_peers_unless_the_driver_says_so(npu):
    with Npu("ascend:1") as other, Npu() as same:
        assert (npu.driver.can_reach(other.driver), npu.driver.can_reach(same.driver)) == (False, True)


@recent
@pytest.mark.parametrize(
    ("status", "error"),
    [
        (207001, errors.OutOfMemoryError),
        (207018, errors.OutOfMemoryError),
        (207000, errors.UnsupportedError),
        (507010, errors.DeviceLostError),
        (123456, errors.DriverError),
    ],
)
def test_statuses_become_errors_and_leak_nothing(npu, fake_ascend, status, error):
    fake_ascend.fail_next("aclrtRecordEvent", status)
    messages = fake_ascend.calls("aclGetRecentErrMsg")
    with pytest.raises(error, match=f"aclrtRecordEvent returned {status}") as caught:
        npu.driver.record(npu.stream)
    unexplained = error in (errors.DeviceLostError, errors.DriverError)
    assert ("injected failure" in str(caught.value)) == unexplained
    assert fake_ascend.calls("aclGetRecentErrMsg") == messages + unexplained
    assert type(caught.value) is error
    assert fake_ascend.live()["events"] == 0


@recent
@pytest.mark.parametrize("call", ["aclrtSetDevice", "aclrtMemAllocManaged", "aclrtIpcMemGetExportKey"])
def test_a_failed_open_keeps_no_reference(fake_ascend, call):
    before = fake_ascend.live()
    fake_ascend.fail_next(call, 507010)
    with pytest.raises(errors.DeviceLostError) as caught:
        ascend.open_device("ascend:0", None)
    assert (caught.value.call, caught.value.code, fake_ascend.live()) == (call, 507010, before)


@every_runtime
@pytest.mark.parametrize("ending", ["fake_lose_device(0)", "aclFinalize()"])
def test_releases_are_quiet_once_the_device_is_gone(ending):
    result = run_python(f"""
        import pytest
        from dnnl_mem.errors import DriverError
        from tests.backends.ascend.support import Npu
        from tests.backends.ascend import fake as ascend

        with Npu() as npu:
            npu.allocate(64)
            npu.callback(npu.driver.release_event, npu.driver.record(npu.stream))
            ascend.loaded().acl.{ending}
            with pytest.raises(DriverError):
                npu.allocate(64)
    """)
    assert (result.returncode, result.stderr) == (0, "")


@every_runtime
def test_releases_are_quiet_once_a_framework_has_destroyed_its_context():
    result = run_python("""
        import ctypes
        import dnnl_mem as dm
        from tests.backends.ascend import fake as ascend

        fake = ascend.loaded()
        fake.acl.aclInit(None)
        context = fake.create("aclrtCreateContext", 0)
        engine = dm.Engine.from_native("ascend", context=context, device=0)
        event = engine.service_stream.record()
        fake.acl.fake_lose_device(0)
        fake.acl.aclrtDestroyContext(ctypes.c_void_p(context))
        del event
    """)
    assert (result.returncode, result.stderr) == (0, "")


@recent
def test_closing_is_quiet_once_a_framework_has_reset_the_device(fake_ascend):
    driver = ascend.open_device("ascend:0", None)
    fake_ascend.fail_next("aclrtResetDevice", 507007)
    driver.close()
    assert fake_ascend.acl.aclrtResetDevice(0) == 0
