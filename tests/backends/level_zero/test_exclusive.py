"""Blocks in which the user appends to a list, and what other threads do meanwhile."""

import ctypes
import threading
from concurrent import futures

import pytest

from dnnl_mem.drivers.base import Kind
from dnnl_mem.drivers.level_zero.list_lock import ListLock
from dnnl_mem.errors import DriverError
from tests.backends.level_zero.support import (
    Bench,
    borrowed_list,
    everywhere,
    foreign_fill,
    in_child,
    on_fakes,
    on_xe,
)

HANG_SECONDS = 20
ours_or_borrowed = pytest.mark.parametrize("new_list", [Bench.new_stream, borrowed_list])


def start(function, *arguments):
    """Call on another thread, which cannot keep a failed run from ending."""
    future = futures.Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def elsewhere(function, *arguments):
    return start(function, *arguments).result(HANG_SECONDS)


def stay_pending(*started):
    return not futures.wait(started, 0.02).done


@everywhere
@ours_or_borrowed
def test_the_users_work_keeps_its_place_and_a_block_may_call_us(bench, new_list):
    driver, stream, address = bench.driver, new_list(bench), bench.allocate(Kind.HOST, 1)
    for byte in (b"a", b"b"):
        with driver.exclusive(stream):
            foreign_fill(stream, address, byte)
    with driver.exclusive(stream), driver.exclusive(stream):
        assert driver.synchronize(stream, None)
        assert ctypes.string_at(address, 1) == b"b"
        foreign_fill(stream, address, b"c")
        driver.fill(stream, address, b"d", 1)
        foreign_fill(stream, address, b"e")
    assert elsewhere(driver.synchronize, stream, None)
    assert ctypes.string_at(address, 1) == b"e"


@on_fakes
@ours_or_borrowed
def test_other_threads_queue_their_work_after_the_block(bench, fake, new_list):
    driver, stream, address = bench.driver, new_list(bench), bench.allocate(Kind.HOST, 1)
    event = driver.record(bench.stream)

    def enter():
        with driver.exclusive(stream):
            pass

    with driver.exclusive(stream):
        with fake.appending(stream):
            others = (
                start(driver.fill, stream, address, b"b", 1),
                start(driver.wait_event, stream, event),
                start(driver.record, stream, True),
                start(driver.synchronize, stream, None),
                start(enter),
            )
            assert stay_pending(*others)
        foreign_fill(stream, address, b"a")
    for other in others:
        other.result(HANG_SECONDS)
    assert driver.synchronize(stream, None)
    assert ctypes.string_at(address, 1) == b"b"


@on_fakes
@ours_or_borrowed
def test_no_block_comes_between_a_command_and_its_barrier(bench, fake, monkeypatch, new_list):
    driver, stream, address = bench.driver, new_list(bench), bench.allocate(Kind.HOST, 1)
    violations = fake.violations()

    def call_and_let_a_block_in(lock, *arguments):
        monkeypatch.undo()
        status = lock.call(*arguments)
        with driver.exclusive(stream):
            foreign_fill(stream, address, b"a")
        return status

    monkeypatch.setattr(ListLock, "call", call_and_let_a_block_in)
    # The fake reports a timestamp that could overtake a command.
    event = driver.record(stream, True)
    assert driver.synchronize_event(event, None)
    driver.release_event(event)
    assert ctypes.string_at(address, 1) == b"a"
    assert fake.violations() == violations


@on_fakes
@ours_or_borrowed
def test_what_finalizers_do_neither_appends_nor_waits_for_the_block(bench, fake, new_list):
    driver, stream, address = bench.driver, new_list(bench), bench.allocate(Kind.HOST, 1)

    def finalize():
        assert not any(driver.synchronize(stream, timeout) for timeout in (0, 0, 0.002))
        driver.release_event(driver.record(stream))
        driver.destroy_stream(driver.create_stream())
        event = driver.record(stream)
        assert not driver.synchronize_event(event, 0)
        return event

    with driver.exclusive(stream):
        foreign_fill(stream, address, b"x")
        with fake.appending(stream):
            event = elsewhere(finalize)
    barriers = fake.calls("zeCommandListAppendBarrier")
    assert driver.synchronize_event(event, None)
    assert ctypes.string_at(address, 1) == b"x"
    assert fake.calls("zeCommandListAppendBarrier") == barriers
    driver.release_event(event)
    assert driver.synchronize(stream, None)
    assert event in [driver.record(bench.stream) for _ in range(30)]


@everywhere
@ours_or_borrowed
def test_no_list_gets_an_event_before_its_signal_is_appended(bench, new_list):
    driver, stream = bench.driver, new_list(bench)
    with driver.exclusive(stream):
        event = elsewhere(driver.record, stream)
        others = start(driver.wait_event, bench.stream, event), start(driver.native_event, event)
        assert stay_pending(*others)
    assert [other.result(HANG_SECONDS) for other in others] == [None, event]
    driver.release_event(event)


@on_fakes
@pytest.mark.parametrize(
    "wait", ["synchronize(theirs, None)", "synchronize_device()", "wait_event(mine, driver.record(theirs))"]
)
def test_two_blocks_may_wait_for_each_others_lists(wait):
    # In a child, because after a deadlock nothing could be closed.
    in_child(f"""
        import faulthandler, threading
        faulthandler.dump_traceback_later({HANG_SECONDS}, exit=True)
        # The driver of level_zero:3 has no wait of its own for the whole device.
        bench = Bench.open(stack, "level_zero:{3 if wait == "synchronize_device()" else 0}")
        driver, other, meeting = bench.driver, bench.new_stream(), threading.Barrier(2)

        def work(mine, theirs):
            with driver.exclusive(mine):
                meeting.wait()
                driver.{wait}

        (thread := threading.Thread(target=work, args=(other, bench.stream))).start()
        work(bench.stream, other)
        thread.join()
    """)


@on_fakes
def test_a_list_is_not_reused_until_its_block_and_the_work_of_that_have_ended(bench, fake):
    driver, address = bench.driver, bench.allocate(Kind.HOST, 1)
    stream = driver.create_stream()
    with fake.hold(stream):
        with driver.exclusive(stream):
            elsewhere(driver.destroy_stream, stream)
            foreign_fill(stream, address, b"x")
            assert bench.new_stream() != stream
        assert bench.new_stream() != stream
    assert stream in [bench.new_stream() for _ in range(5)]
    assert ctypes.string_at(address, 1) == b"x"


@on_fakes
def test_an_interrupted_block_lets_others_in(bench):
    with pytest.raises(KeyboardInterrupt), bench.driver.exclusive(bench.stream):
        event = elsewhere(bench.driver.record, bench.stream)
        raise KeyboardInterrupt
    assert elsewhere(bench.driver.synchronize_event, event, None)


@on_fakes
@ours_or_borrowed
def test_a_postponed_signal_that_is_refused_fails_only_its_own_waits(bench, fake, new_list):
    driver, stream = bench.driver, new_list(bench)
    with driver.exclusive(stream):
        event = elsewhere(driver.record, stream)
        fake.fail("zeCommandListAppendBarrier")
    with pytest.raises(DriverError, match="AppendBarrier"):
        driver.synchronize_event(event, None)
    with pytest.raises(DriverError, match="AppendBarrier"):
        driver.wait_event(bench.stream, event)
    driver.release_event(event)
    assert driver.synchronize_event(driver.record(stream), None)


@on_fakes
@ours_or_borrowed
def test_each_signal_is_appended_once_as_blocks_come_and_go(bench, fake, new_list):
    driver, stream, address = bench.driver, new_list(bench), bench.allocate(Kind.HOST, 1)

    def hold():
        for _ in range(100):
            with driver.exclusive(stream), fake.appending(stream):
                ctypes.memset(address, 0, 1)

    def record():
        for _ in range(100):
            event = driver.record(stream)
            assert driver.synchronize_event(event, None)
            driver.release_event(event)

    threads = [start(work) for work in (hold, record, hold, record)]
    assert [thread.exception(HANG_SECONDS) for thread in threads] == 4 * [None]


@on_xe
def test_a_borrowed_list_is_waited_for_when_events_are_reused(bench, xe):
    """Before release 26.31, a reset leaves an event that an in-order list signalled set for other lists."""
    stream, address = borrowed_list(bench), bench.allocate(Kind.HOST, 1)
    for byte in (b"a", b"b", b"c"):
        with xe.hold(stream, until_needed=True):
            foreign_fill(stream, address, byte)
            assert bench.driver.synchronize(stream, None)
            assert ctypes.string_at(address, 1) == byte
