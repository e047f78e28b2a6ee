"""Command lists and events."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from dnnl_mem.drivers.base import Direction, Kind, Priority
from dnnl_mem.drivers.level_zero import api
from dnnl_mem.drivers.level_zero.lists import CommandList
from dnnl_mem.drivers.level_zero.loader import Loader
from dnnl_mem.errors import DeviceLostError, DriverError, InvalidArgumentError
from tests.backends.level_zero.intel_report import launches_of, without_hardware
from tests.backends.level_zero.support import Bench, everywhere, foreign_list, in_child, on_fakes, on_xe


def order(driver, waiter, signaller):
    event = driver.record(signaller)
    driver.wait_event(waiter, event)
    driver.release_event(event)


@everywhere
def test_events_order_streams_and_are_recycled(bench):
    driver, other, address = bench.driver, bench.new_stream(), bench.allocate(Kind.DEVICE, 1)
    seen = set()
    for value in range(200):
        driver.fill(other, address, bytes([value]), 1)
        event = driver.record(other)
        driver.wait_event(bench.stream, event)
        assert bench.read(address, 1) == bytes([value])
        assert driver.synchronize_event(event, 0)
        driver.release_event(event)
        seen.add(event)
    assert len(seen) < 10


@on_fakes
@pytest.mark.parametrize("name", ["level_zero:0", "level_zero:3"])
def test_work_is_deferred_and_in_order_on_new_and_old_drivers(stack, fake, name):
    bench = Bench.open(stack, name)
    driver, address = bench.driver, bench.allocate(Kind.HOST, 1)
    with fake.hold(bench.stream):
        for value in b"abc":
            driver.fill(bench.stream, address, bytes([value]), 1)
        event = driver.record(bench.stream)
        assert not driver.synchronize_event(event, 0.002)
        assert not any(driver.synchronize(bench.stream, 0) for _ in range(50))
        assert fake.live()["event"] <= 2
    assert ctypes.string_at(address, 1) != b"c"
    assert driver.synchronize_event(event, None)
    assert ctypes.string_at(address, 1) == b"c"
    assert driver.synchronize(bench.stream, 0.5)
    driver.release_event(event)


@on_fakes
def test_an_event_is_not_reused_while_a_list_signals_or_waits_on_it(bench, fake):
    driver, slow = bench.driver, bench.new_stream()
    with fake.hold(slow):
        awaited, pending = driver.record(bench.stream), driver.record(slow)
        driver.wait_event(slow, awaited)
        assert driver.synchronize_event(awaited, None)
        driver.release_event(awaited)
        driver.release_event(pending)
        for _ in range(20):
            event = driver.record(bench.stream)
            assert event not in (awaited, pending)
            driver.release_event(event)
    bench.wait()
    events = [driver.record(bench.stream) for _ in range(30)]
    assert {awaited, pending} <= set(events)


@on_fakes
def test_an_event_is_not_reused_after_a_wait_on_it_was_interrupted(bench, fake, monkeypatch):
    driver, slow = bench.driver, bench.new_stream()
    awaited, signal = driver.record(bench.stream), CommandList.signal

    def interrupted(*arguments):
        signal(*arguments)
        raise KeyboardInterrupt

    with fake.hold(slow):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(CommandList, "signal", interrupted)
            driver.wait_event(slow, awaited)
        assert driver.synchronize_event(awaited, None)
        driver.release_event(awaited)
        assert awaited not in [driver.record(bench.stream) for _ in range(10)]


@on_fakes
def test_waiting_on_one_event_for_ever_gathers_no_events(bench, fake):
    other, event = bench.new_stream(), bench.driver.record(bench.stream)
    for _ in range(300):
        bench.driver.wait_event(other, event)
        bench.wait()
    assert fake.live()["event"] < 10


@on_fakes
def test_more_events_than_one_pool_holds(bench, fake):
    assert len({bench.driver.record(bench.stream) for _ in range(300)}) == 300
    assert fake.live()["event_pool"] == 3


@on_fakes
@pytest.mark.parametrize("function", ["zeEventPoolCreate", "zeEventCreate", "zeCommandListAppendBarrier"])
def test_a_failed_record_can_be_repeated(bench, fake, function):
    fake.fail(function)
    with pytest.raises(DriverError) as caught:
        bench.driver.record(bench.stream)
    assert caught.value.call == function
    assert bench.driver.synchronize_event(bench.driver.record(bench.stream), None)
    assert fake.live()["event"] == 1


@pytest.mark.rig("fake_level_zero")
def test_lists_offload_copies_unless_a_validation_layer_refuses(bench, fake):
    def flags(stream):
        answer = ctypes.c_uint32()
        Loader().call("zeCommandListImmediateGetFlags", stream, ctypes.byref(answer))
        return answer.value

    assert flags(bench.stream) == api.COMMAND_QUEUE_FLAG_IN_ORDER | api.COMMAND_QUEUE_FLAG_COPY_OFFLOAD_HINT
    fake.fail("zeCommandListCreateImmediate", api.Result.ERROR_INVALID_ENUMERATION)
    assert flags(bench.new_stream()) == api.COMMAND_QUEUE_FLAG_IN_ORDER


PRIORITIES = pytest.mark.parametrize(
    ("priority", "native"), [(Priority.NORMAL, 0), (Priority.LOW, 1), (Priority.HIGH, 2)]
)


def stream_of(bench, priority):
    stream = bench.driver.create_stream(priority)
    bench.stack.callback(bench.driver.destroy_stream, stream)
    return stream


@on_fakes
@PRIORITIES
def test_a_list_has_its_priority_unless_the_driver_refuses_it(stack, bench, fake, priority, native):
    assert fake.priority(stream_of(bench, priority)) == native
    old = Bench.open(stack, "level_zero:3")
    assert fake.priority(stream_of(old, priority)) == (0 if priority is Priority.LOW else native)
    fake.fail("zeCommandListCreateImmediate", api.Result.ERROR_DEVICE_LOST)
    with pytest.raises(DeviceLostError):
        stream_of(bench, priority)


@on_xe
@PRIORITIES
def test_intels_driver_takes_each_priority(bench, priority, native):
    stream, address, answer = stream_of(bench, priority), bench.allocate(Kind.DEVICE, 1), ctypes.c_uint32(9)
    ask = ctypes.CDLL(api.SONAME).zeCommandListImmediateGetPriority
    assert (ask(ctypes.c_void_p(stream), ctypes.byref(answer)), answer.value) == (0, native)
    bench.driver.fill(stream, address, b"x", 1)
    order(bench.driver, bench.stream, stream)
    assert bench.read(address, 1) == b"x"


@without_hardware
@pytest.mark.parametrize(("product", "kernels"), [("pvc", 0), ("bmg", 0), ("dg2", 2)])
def test_a_large_pinned_copy_launches_no_kernel_where_the_driver_takes_the_hint(product, kernels):
    code = """
        bench = Bench.open(stack)
        device, host = (bench.allocate(kind, 16 * MIB) for kind in (Kind.DEVICE, Kind.HOST))
        bench.driver.copy(bench.stream, device, host, 16 * MIB, Direction.HOST_TO_DEVICE)
        bench.driver.copy(bench.stream, host, device, 16 * MIB, Direction.DEVICE_TO_HOST)
    """
    assert len(launches_of(code, product)) == kernels


@on_fakes
def test_threads_never_append_to_one_list_at_once(bench, fake):
    driver, other, address = bench.driver, bench.new_stream(), bench.allocate(Kind.DEVICE, 4)

    def work(index):
        for _ in range(50):
            driver.fill(bench.stream, address + index, bytes([index]), 1)
            order(driver, bench.stream, other)

    # An append to a held list lingers, so that threads do meet.
    with fake.hold(bench.stream), ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert bench.read(address, 4) == bytes(range(4))


@on_fakes
def test_a_long_wait_for_a_list_neither_meets_an_append_nor_holds_one_up(bench, fake):
    driver, address = bench.driver, bench.allocate(Kind.DEVICE, 16)
    with ThreadPoolExecutor(2) as threads:
        with fake.hold(bench.stream):
            driver.fill(bench.stream, address, bytes(16), 16)
            waits = [threads.submit(driver.synchronize, bench.stream, None) for _ in range(2)]
            for value in range(200):
                driver.fill(bench.stream, address, bytes([value]) * 16, 16)
            assert not any(wait.done() for wait in waits)
        assert all(wait.result() for wait in waits)
    assert bench.read(address, 16) == bytes([199]) * 16


@on_fakes
def test_finalizers_may_enter_between_any_two_lines(bench):
    driver, other, address = bench.driver, bench.new_stream(), bench.allocate(Kind.DEVICE, 2)
    entries = []

    def finalizer(frame, event, argument):
        if "drivers/level_zero/" not in frame.f_code.co_filename:
            return None
        entries.append(event)
        order(driver, other, bench.stream)
        driver.free(Kind.DEVICE, driver.allocate(Kind.DEVICE, 64))
        driver.destroy_stream(driver.create_stream())
        if len(entries) % 7 == 0:
            bench.wait()
        return finalizer

    previous = sys.gettrace()
    sys.settrace(finalizer)
    try:
        for value in b"ab":
            driver.fill(other, address, bytes([value]), 1)
            order(driver, bench.stream, other)
            driver.copy(bench.stream, address + 1, address, 1, Direction.DEVICE_TO_DEVICE)
            driver.free(Kind.HOST, driver.allocate(Kind.HOST, 64))
            driver.synchronize_device()
    finally:
        sys.settrace(previous)
    assert len(entries) > 100
    assert bench.read(address, 2) == b"bb"


@on_fakes
@pytest.mark.parametrize("name", ["level_zero:0", "level_zero:3"])
def test_synchronizing_the_device_waits_for_every_list(stack, name):
    bench = Bench.open(stack, name)
    address, borrowed = bench.allocate(Kind.HOST, 2), foreign_list(bench, ordinal=1)
    bench.driver.adopt_stream(borrowed)
    bench.driver.fill(bench.stream, address, b"a", 1)
    bench.driver.fill(borrowed, address + 1, b"b", 1)
    bench.driver.synchronize_device()
    assert ctypes.string_at(address, 2) == b"ab"
    bench.driver.disown_stream(borrowed)


@pytest.mark.rig("fake_level_zero")
@pytest.mark.parametrize(("ours", "theirs"), [("0", "0.1"), ("0.0", "0"), ("0.0", "0.1")])
def test_synchronizing_the_device_covers_unknown_lists_on_every_part_of_the_gpu(stack, ours, theirs):
    bench = Bench.open(stack, f"level_zero:{ours}")
    device = Bench.open(stack, f"level_zero:{theirs}").driver.native.device
    address, unknown = bench.allocate(Kind.HOST, 1), foreign_list(bench, device, ordinal=1)
    Loader().call("zeCommandListAppendMemoryFill", unknown, address, b"x", 1, 1, None, 0, None)
    bench.driver.synchronize_device()
    assert ctypes.string_at(address, 1) == b"x"


@on_fakes
@pytest.mark.parametrize("stuck", [False, True])
def test_closing_destroys_no_event_that_a_borrowed_list_still_has(stuck):
    in_child(f"""
        import ctypes
        from dnnl_mem.drivers.level_zero import api, events
        from tests.backends.level_zero.support import foreign_list
        events.CLOSING_WAIT_SECONDS = 0.01 if {stuck} else 60
        gpu = level_zero.discovery.devices()[0]
        desc = ctypes.byref(api.ContextDesc())
        context = gpu.platform.ze.create("zeContextCreate", gpu.platform.handle, desc)
        fake, driver = FakeLevelZero(), level_zero.adopt_device(context, gpu.handle, None)
        bench = Bench(contextlib.ExitStack(), driver)
        borrowed = foreign_list(bench, ordinal=1)
        driver.adopt_stream(borrowed)
        driver.wait_event(borrowed, event := driver.record(bench.stream))
        driver.release_event(event)
        driver.disown_stream(borrowed)
        with fake.hold(borrowed) if {stuck} else contextlib.nullcontext():
            driver.close()
        assert ("event" in fake.live()) == {stuck}
    """)


@everywhere
def test_a_borrowed_list_is_counted_and_ordered_even_if_it_is_not_in_order(bench):
    driver, address = bench.driver, bench.allocate(Kind.HOST, 1)
    borrowed = foreign_list(bench, ordinal=driver._device.ordinal)
    driver.adopt_stream(borrowed)
    driver.adopt_stream(borrowed)
    driver.disown_stream(borrowed)
    for value in b"abc":
        driver.fill(borrowed, address, bytes([value]), 1)
    assert driver.synchronize(borrowed, None)
    assert ctypes.string_at(address, 1) == b"c"
    driver.disown_stream(borrowed)


@on_fakes
def test_our_commands_keep_their_place_among_foreign_ones(bench):
    address = bench.allocate(Kind.HOST, 3)

    def foreign_fill(offset, byte, nbytes):
        arguments = (address + offset, byte, 1, nbytes, None, 0, None)
        Loader().call("zeCommandListAppendMemoryFill", bench.stream, *arguments)

    foreign_fill(0, b"a", 3)
    bench.driver.fill(bench.stream, address + 1, b"b", 2)
    foreign_fill(2, b"c", 1)
    assert bench.read(address, 3) == b"abc"


@on_fakes
def test_our_own_list_is_not_reused_while_it_is_adopted(bench):
    stream = bench.driver.create_stream()
    bench.driver.adopt_stream(stream)
    bench.driver.destroy_stream(stream)
    assert bench.new_stream() != stream
    bench.driver.disown_stream(stream)
    assert bench.new_stream() == stream


@pytest.mark.rig("fake_level_zero")
def test_unfit_lists_are_refused(stack, bench, fake):
    regular = foreign_list(bench, ordinal=1)
    fake.make_regular(regular)
    unfit = {
        0: "no command list",
        regular: "not immediate",
        foreign_list(bench, ordinal=0): "queue group 0",
        Bench.apart(stack).stream: "belongs to context",
        Bench.open(stack, "level_zero:2").stream: "runs on level_zero:2",
        foreign_list(
            bench, Bench.open(stack, "level_zero:2").driver.native.device, ordinal=1
        ): "cannot reach",
    }
    for handle, reason in unfit.items():
        with pytest.raises(InvalidArgumentError, match=reason):
            bench.driver.adopt_stream(handle)


@on_fakes
def test_ctrl_c_ends_an_endless_wait():
    in_child("""
        import signal
        bench = Bench.open(stack)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with FakeLevelZero().hold(bench.stream), pytest.raises(KeyboardInterrupt):
            bench.driver.fill(bench.stream, bench.allocate(Kind.DEVICE, 1), b"x", 1)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            bench.driver.synchronize(bench.stream, None)
    """)
