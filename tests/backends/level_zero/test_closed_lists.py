"""Events that outlive the list that signalled them, which Intel's driver would write to."""

import contextlib
import gc
from types import SimpleNamespace

import pytest

import dnnl_mem as dm
from dnnl_mem.drivers.base import Kind, Priority
from dnnl_mem.drivers.level_zero import api
from dnnl_mem.errors import DriverError
from tests.backends.level_zero.support import everywhere, foreign_list, in_child, on_fakes, on_intel, on_xe


def lend(driver, flags=0):
    """Someone else's list, and a function that has its owner destroy it."""
    owner = SimpleNamespace(driver=driver, stack=contextlib.ExitStack())
    return foreign_list(owner, ordinal=driver._device.ordinal, flags=flags), owner.stack.close


def borrow(bench):
    """As `lend`, with the list adopted."""
    handle, destroy = lend(bench.driver)
    bench.driver.adopt_stream(handle)
    return handle, destroy


def recycle_events(bench):
    for _ in range(10):
        event = bench.driver.record(bench.stream)
        assert bench.driver.synchronize_event(event, None)
        bench.driver.release_event(event)


@on_fakes
def test_our_list_is_reused_and_its_events_stay_good(bench, fake):
    driver, closed = bench.driver, bench.driver.create_stream()
    signalled, awaited = driver.record(closed), driver.record(bench.stream)
    driver.wait_event(closed, awaited)
    driver.wait_event(bench.stream, signalled)
    assert driver.synchronize(closed, None)
    driver.destroy_stream(closed)
    assert bench.new_stream() == closed
    for event in (signalled, awaited):
        assert driver.synchronize_event(event, 0)
        driver.release_event(event)
    recycle_events(bench)
    assert fake.live()["list"] == 2


@on_fakes
def test_a_list_is_reused_only_at_its_own_priority(bench, fake):
    closed = bench.driver.create_stream(Priority.HIGH)
    bench.driver.destroy_stream(closed)
    assert bench.new_stream() != closed


@everywhere
@pytest.mark.parametrize("disowned_first", [False, True])
def test_a_borrowed_list_may_be_destroyed_while_we_hold_its_events(bench, disowned_first):
    driver, (borrowed, destroy) = bench.driver, borrow(bench)
    ours, theirs = driver.record(bench.stream), driver.record(borrowed)
    driver.wait_event(borrowed, ours)
    assert driver.synchronize(borrowed, None)
    if disowned_first:
        driver.disown_stream(borrowed)
    destroy()
    driver.wait_event(bench.stream, theirs)
    assert driver.synchronize_event(theirs, None)
    for event in (ours, theirs):
        driver.release_event(event)
    recycle_events(bench)
    if not disowned_first:
        driver.disown_stream(borrowed)


@on_fakes
def test_an_event_of_a_borrowed_list_ends_with_its_work_and_leaves_nothing(bench, fake):
    driver, (borrowed, destroy), address = bench.driver, borrow(bench), bench.allocate(Kind.DEVICE, 1)
    for value in range(200):
        with fake.hold(borrowed):
            driver.fill(borrowed, address, bytes([value]), 1)
            event = driver.record(borrowed)
            assert not any(driver.synchronize_event(event, 0) for _ in range(5))
        driver.wait_event(bench.stream, event)
        driver.release_event(event)
        assert bench.read(address, 1) == bytes([value])
    assert (fake.live()["event"] < 10, fake.live()["event_pool"]) == (True, 1)
    assert driver.synchronize(borrowed, None)
    driver.disown_stream(borrowed)
    destroy()
    recycle_events(bench)
    assert fake.live()["list"] == 2, "the bench's own, and the one that signalled the proxies"


@on_fakes
@pytest.mark.parametrize(
    ("function", "nth"),
    [("zeCommandListCreateImmediate", 1), ("zeEventCreate", 2), ("zeCommandListAppendBarrier", 2)],
)
def test_a_record_on_a_borrowed_list_that_fails_halfway_can_be_repeated(bench, fake, function, nth):
    borrowed, destroy = borrow(bench)
    fake.fail(function, nth=nth)
    with pytest.raises(DriverError, match=function):
        bench.driver.record(borrowed)
    assert bench.driver.synchronize_event(bench.driver.record(borrowed), None)
    bench.driver.disown_stream(borrowed)
    destroy()


@on_fakes
def test_closed_streams_leave_no_lists(fake):
    with dm.Engine("level_zero:0") as engine:
        for _ in range(100):
            with dm.Stream(engine) as stream:
                engine.service_stream.wait_for(stream)
            engine.service_stream.wait()
        gc.collect()
        assert fake.live()["list"] <= 3


@pytest.mark.rig("fake_level_zero_old")
def test_a_wait_for_the_device_leaves_out_the_list_of_a_closed_stream(fake):
    with dm.Engine("level_zero:0") as engine:
        driver, violations = engine._open_core().driver, fake.violations()
        handle, destroy = lend(driver)
        stream = dm.Stream.from_native(engine, handle)
        # The storage keeps the stream's queue alive.
        with engine.allocate(64, stream=stream):
            stream.close()
            destroy()
            driver.synchronize_device()
    assert fake.violations() == violations


@pytest.mark.rig("fake_level_zero")
def test_a_new_list_with_the_handle_of_a_closed_one_is_not_taken_to_be_in_order(fake):
    with dm.Engine("level_zero:0") as engine:
        driver = engine._open_core().driver
        handle, destroy = lend(driver, api.COMMAND_QUEUE_FLAG_IN_ORDER)
        first = dm.Stream.from_native(engine, handle)
        with engine.allocate(1, stream=first) as storage:
            first.close()
            destroy()
            fake.reuse_list(handle)
            reused, destroy = lend(driver)
            assert reused == handle
            with dm.Stream.from_native(engine, reused) as second:
                for byte in (b"a", b"b"):
                    driver.fill(second.native, storage.data_handle, byte, 1)
                assert driver.synchronize(second.native, None)
            destroy()
            assert storage.view("u1", (1,)).download().tobytes() == b"b"


@on_intel
@pytest.mark.parametrize("borrowed", [False, True])
def test_closing_a_stream_does_not_corrupt_the_heap(borrowed):
    in_child(f"""
        import numpy as np, dnnl_mem as dm
        from tests.backends.level_zero.support import foreign_list
        engine, bench = stack.enter_context(dm.Engine("level_zero")), None
        if {borrowed}:
            bench = Bench(stack, level_zero.adopt_device(*engine.native))
            bench.stack = contextlib.ExitStack()
        stream = dm.Stream.from_native(engine, foreign_list(bench)) if bench else dm.Stream(engine)
        engine.service_stream.wait_for(event := stream.record())
        stream.close()
        del stream
        if bench:
            bench.stack.close()
        # These have the size of the driver's queue object, so one takes its place if it was freed.
        arrays = [np.full(4344, 255, np.uint8) for _ in range(3000)]
        del event
        for _ in range(4):
            engine.service_stream.record().wait()
        assert all(array.min() == 255 for array in arrays)
    """)


@on_xe
def test_closed_streams_leave_nothing_in_intels_driver(xe):
    with dm.Engine("level_zero:0") as engine:
        storage, taken = engine.allocate(1 << 20), []
        for _ in range(60):
            with dm.Stream(engine) as stream:
                stream.fill(storage, 1)
            taken.append(xe.buffer_bytes())
    assert taken[-1] - taken[9] < 2 << 20
