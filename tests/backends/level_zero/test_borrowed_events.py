"""Other libraries' events, and ours in their hands."""

import ctypes
from ctypes import byref, c_void_p

import pytest

from dnnl_mem.drivers.base import Kind
from dnnl_mem.drivers.level_zero import api, borrowed_events
from dnnl_mem.drivers.level_zero.loader import Loader
from dnnl_mem.errors import DeviceLostError, InvalidArgumentError
from tests.backends.level_zero.support import (
    XE,
    Bench,
    borrowed_list,
    everywhere,
    foreign_fill,
    on_fakes,
    on_xe,
)

VISIBLE, HOST = api.EVENT_POOL_FLAG_HOST_VISIBLE, api.EVENT_SCOPE_FLAG_HOST
with_queries = pytest.mark.rig("fake_level_zero", *XE)
every_visibility = pytest.mark.parametrize(("flags", "scope"), [(VISIBLE, HOST), (VISIBLE, 0), (0, HOST)])


def foreign_event(bench, stream, flags=VISIBLE, scope=HOST):
    """An event that a framework made, and had `stream` signal."""
    ze, desc = Loader(), byref(api.EventPoolDesc(flags=flags, count=1))
    pool = ze.create("zeEventPoolCreate", bench.driver.native.context, desc, 0, None)
    bench.stack.callback(ze.call, "zeEventPoolDestroy", pool)
    handle = ze.create("zeEventCreate", pool, byref(api.EventDesc(signal=scope)))
    bench.stack.callback(ze.call, "zeEventDestroy", handle)
    bench.stack.callback(bench.wait)
    signal(stream, handle)
    return handle


def signal(stream, handle):
    Loader().call("zeCommandListAppendBarrier", stream, handle, 0, None)


def adopt(bench, handle):
    event = bench.driver.adopt_event(handle)
    bench.stack.callback(bench.driver.disown_event, event)
    return event


@everywhere
@every_visibility
@pytest.mark.parametrize("waiter", ["host", "stream"])
def test_a_borrowed_event_is_waited_for(bench, flags, scope, waiter):
    driver, theirs, address = bench.driver, bench.new_stream(), bench.allocate(Kind.HOST, 1)
    foreign_fill(theirs, address, b"x")
    handle = foreign_event(bench, theirs, flags, scope)
    event = adopt(bench, handle)
    driver.disown_event(driver.adopt_event(handle))
    if waiter == "host":
        assert driver.synchronize_event(event, None)
    else:
        driver.wait_event(bench.stream, event)
        assert driver.synchronize(bench.stream, None)
    assert ctypes.string_at(address, 1) == b"x"
    assert driver.native_event(event) == handle


@on_xe
@pytest.mark.parametrize("scope", [0, HOST])
def test_a_counter_based_event_as_sycl_makes_them_has_no_pool_and_is_taken(bench, scope):
    ze, native, create, handle = Loader(), bench.driver.native, c_void_p(), c_void_p()
    ze.call(
        "zeDriverGetExtensionFunctionAddress", native.driver, b"zexCounterBasedEventCreate2", byref(create)
    )
    # A zex_counter_based_event_desc_t: its type, no extension, its flags, and its two scopes.
    desc = (ctypes.c_uint32 * 8)(0x3001C, 0, 0, 0, 1 | scope, scope, 0)
    function = ctypes.CFUNCTYPE(ctypes.c_uint32, *4 * [c_void_p])(create.value)
    assert function(native.context, native.device, desc, byref(handle)) == 0
    bench.stack.callback(ze.call, "zeEventDestroy", handle)
    signal(bench.stream, handle)
    event = adopt(bench, handle.value)
    bench.driver.wait_event(bench.new_stream(), event)
    assert bench.driver.synchronize_event(event, None)
    assert bench.driver._borrowed._adoptions[event].host_visible == bool(scope)


@on_fakes
@every_visibility
def test_polls_of_a_pending_event_gather_nothing_and_hold_up_nothing_else(bench, fake, flags, scope):
    driver, slow = bench.driver, bench.new_stream()
    with fake.hold(slow):
        pending = adopt(bench, foreign_event(bench, slow, flags, scope))
        assert fake.live()["list"] == 2
        assert not any(driver.synchronize_event(pending, 0) for _ in range(20))
        assert fake.live()["event"] <= 2
        assert driver.synchronize_event(adopt(bench, foreign_event(bench, bench.stream, flags, scope)), 10)
    assert driver.synchronize_event(pending, None)


@pytest.mark.rig("fake_level_zero")
def test_an_event_that_the_host_can_see_needs_no_list(bench, fake):
    assert bench.driver.synchronize_event(adopt(bench, foreign_event(bench, bench.stream)), None)
    assert fake.live()["list"] == 1


@on_fakes
@every_visibility
def test_an_event_that_its_owner_signals_again_is_pending_when_adopted_again(bench, fake, flags, scope):
    handle = foreign_event(bench, bench.stream, flags, scope)
    assert bench.driver.synchronize_event(adopt(bench, handle), None)
    Loader().call("zeEventHostReset", handle)
    with fake.hold(bench.stream):
        signal(bench.stream, handle)
        assert not bench.driver.synchronize_event(adopt(bench, handle), 0)


@on_fakes
def test_no_list_of_ours_waits_for_an_event_that_was_handed_back(bench, fake):
    with fake.hold(bench.stream):
        handle = foreign_event(bench, bench.stream, 0, 0)
        event = bench.driver.adopt_event(handle)
        assert not bench.driver.synchronize_event(event, 0)
    bench.wait()
    bench.driver.disown_event(event)
    assert Loader().zeEventHostReset(handle) == 0
    with fake.hold(bench.stream):
        lists = fake.live()["list"]
        assert not bench.driver.synchronize_event(adopt(bench, foreign_event(bench, bench.stream, 0, 0)), 0)
        assert fake.live()["list"] == lists, "the list that waited is not idle, or it would have been reused"


@on_fakes
def test_handing_back_an_event_that_stays_pending_does_not_block_for_ever(stack, fake, monkeypatch):
    monkeypatch.setattr(borrowed_events, "CLOSING_WAIT_SECONDS", 0.001)
    bench = Bench.open(stack)
    with fake.hold(bench.stream):
        handle = foreign_event(bench, bench.stream, 0, 0)
        event = bench.driver.adopt_event(handle)
        assert not bench.driver.synchronize_event(event, 0)
        bench.driver.disown_event(event)
    assert bench.driver._events.wait_for_released()


@on_fakes
@every_visibility
def test_a_wait_for_a_borrowed_event_notices_a_hang(bench, fake, flags, scope):
    event = adopt(bench, foreign_event(bench, bench.stream, flags, scope))
    with fake.hang(bench.driver.native.device), pytest.raises(DeviceLostError):
        bench.driver.synchronize_event(event, None)


@everywhere
def test_another_library_can_wait_for_our_event_of_a_borrowed_list(bench):
    driver, borrowed, address = bench.driver, borrowed_list(bench), bench.allocate(Kind.HOST, 1)
    driver.fill(borrowed, address, b"x", 1)
    event = driver.record(borrowed)
    handle = c_void_p(driver.native_event(event))
    Loader().call("zeCommandListAppendBarrier", bench.stream, None, 1, byref(handle))
    assert driver.synchronize(bench.stream, None)
    assert ctypes.string_at(address, 1) == b"x"
    driver.release_event(event)


@on_fakes
def test_our_own_event_keeps_its_time_and_its_completions_when_adopted(bench, fake):
    driver, slow = bench.driver, bench.new_stream()
    ours = driver.record(bench.stream, timing=True)
    event = driver.adopt_event(driver.native_event(ours))
    assert driver.synchronize_event(event, None)
    assert driver.seconds_between(ours, event) == 0
    with fake.hold(slow):
        driver.wait_event(slow, event)
        driver.disown_event(event)
        assert driver.synchronize_event(ours, 0)
        driver.release_event(ours)
        assert ours not in [driver.record(bench.stream) for _ in range(10)]


@everywhere
def test_another_librarys_event_has_no_time(bench):
    event = adopt(bench, foreign_event(bench, bench.stream))
    with pytest.raises(InvalidArgumentError, match="no time"):
        bench.driver.seconds_between(event, event)


@with_queries
def test_unfit_events_are_refused(stack, bench):
    elsewhere, released = Bench.apart(stack), bench.driver.record(bench.stream)
    bench.driver.release_event(released)
    unfit = {
        0: "no event",
        released: "has been released",
        foreign_event(elsewhere, elsewhere.stream): "belongs to context",
    }
    for handle, reason in unfit.items():
        with pytest.raises(InvalidArgumentError, match=reason):
            bench.driver.adopt_event(handle)
