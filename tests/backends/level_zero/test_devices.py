"""Finding devices, and the life of contexts."""

import ctypes
import os
import time
from functools import partial

import pytest

from dnnl_mem.drivers import level_zero, registry
from dnnl_mem.drivers.base import Direction, Kind, Walk
from dnnl_mem.drivers.level_zero import api
from dnnl_mem.drivers.level_zero.api import Result
from dnnl_mem.drivers.level_zero.loader import Loader
from dnnl_mem.errors import DeviceLostError, DeviceNotFoundError, DriverError, Error, InvalidArgumentError
from tests.backends.level_zero.intel_report import output_of, without_hardware
from tests.backends.level_zero.support import Bench, everywhere, in_child, on_fakes, on_two_cards


@on_fakes
def test_every_gpu_of_every_driver_is_listed(fake):
    names = [info.name.removeprefix("level_zero:") for info in level_zero.list_devices()]
    assert names == ["0", "0.0", "0.1", "1", "2", "3"]
    assert fake.live() == {}


@everywhere
def test_a_device_describes_itself(bench):
    info, traits = bench.driver.info, bench.driver.traits
    assert info.kinds == (Kind.HOST, Kind.DEVICE, Kind.SHARED)
    assert info.page_size == 64 << 10
    assert 0 < info.max_allocation <= info.total_memory
    assert bench.driver.dialect.device == (14, 0)
    assert traits.shared_maps_directly == (os.environ.get("XE_GPU") == "lnl")
    assert not traits.prefers_virtual_memory


@on_fakes
def test_an_old_integrated_device_claims_only_what_it_has(stack):
    driver = Bench.open(stack, "level_zero:3").driver
    assert driver.info.abilities == {"strided_kernel", "row_kernel", "copy_2d"}
    assert not driver.strided_kernel.is_ready()
    assert (driver.virtual_memory, driver.host_registration, driver.ipc) == (None, None, None)
    assert driver.info.page_size == 64 << 10
    assert driver.free_memory() is None
    assert driver.traits.shared_maps_directly
    assert driver.dialect.device == (14, 3)


@everywhere
def test_a_missing_device_is_named_beside_those_present():
    with pytest.raises(DeviceNotFoundError, match=r"level_zero:9.*level_zero:0"):
        registry.open_device("level_zero:9", None)


@on_fakes
def test_a_loader_with_no_driver_says_what_to_install():
    in_child("""
        fake = FakeLevelZero()
        fake.fail_everything(Result.ERROR_UNINITIALIZED)
        with pytest.raises(DeviceNotFoundError, match="zeInit.*UNINITIALIZED.*libze-intel-gpu1"):
            level_zero.list_devices()
        assert fake.calls("zeDriverGet") == 0
    """)


@on_fakes
def test_an_old_driver_starts_and_a_broken_one_hides_no_other():
    in_child("""
        fake = FakeLevelZero()
        fake.fail("zeInitDrivers", Result.ERROR_UNSUPPORTED_FEATURE)
        fake.fail("zeDeviceGetMemoryProperties")
        assert [info.name for info in level_zero.list_devices()] == ["level_zero:0"]
        assert fake.live() == {}
    """)


@on_fakes
def test_a_forked_child_calls_no_driver():
    in_child("""
        level_zero.list_devices()
        if os.fork() == 0:
            with pytest.raises(DeviceNotFoundError, match="spawn"):
                level_zero.open_device("level_zero:0", None)
            os._exit(0)
        assert os.wait()[1] == 0
    """)


@everywhere
def test_a_plain_driver_lives_in_the_default_context_where_there_is_one(stack, bench):
    ze, first, second, apart = Loader(), bench.driver, Bench.open(stack).driver, Bench.apart(stack).driver
    has_default = ze.has("zeDriverGetDefaultContext")
    assert (first._context.is_default, apart._context.is_default) == (has_default, False)
    assert (first.traits.event_domain == second.traits.event_domain) == has_default
    assert first.traits.event_domain not in (None, apart.traits.event_domain)
    if has_default:
        assert (
            first.native.context == second.native.context == ze.zeDriverGetDefaultContext(first.native.driver)
        )
    else:
        assert first.native.context != second.native.context


@pytest.mark.rig("fake_level_zero_old")
def test_a_shared_context_lasts_until_its_last_driver_closes(fake):
    first = level_zero.open_device("level_zero:0", None)
    second = level_zero.open_device("level_zero:1", first)
    assert second.native.context == first.native.context
    first.close()
    second.free(Kind.DEVICE, second.allocate(Kind.DEVICE, 64))
    assert fake.live() == {"context": 1}
    second.close()
    assert fake.live() == {}


@on_fakes
def test_devices_of_two_drivers_cannot_share_a_context(bench):
    with pytest.raises(InvalidArgumentError, match="another Level Zero driver"):
        level_zero.open_device("level_zero:3", bench.driver)


@everywhere
def test_a_borrowed_context_survives_us(bench):
    ze, native = Loader(), bench.driver.native
    context = ze.create("zeContextCreate", native.driver, ctypes.byref(api.ContextDesc()))
    for _ in range(2):
        driver = level_zero.adopt_device(context, native.device, None)
        assert driver.native == native._replace(context=context)
        driver.free(Kind.DEVICE, driver.allocate(Kind.DEVICE, 64))
        driver.close()
    ze.call("zeContextDestroy", context)


@everywhere
def test_handles_that_do_not_belong_together_are_refused(bench):
    context, device, driver = bench.driver.native
    for handles in [(0, device, driver), (context, device + 1, driver), (context, device, driver + 1)]:
        with pytest.raises(InvalidArgumentError):
            level_zero.adopt_device(*handles)


@on_fakes
def test_peers_are_asked_about_once_and_reached_only_in_one_context(stack, bench, fake):
    peer, stranger = (Bench.open(stack, f"level_zero:{index}", bench) for index in (1, 2))
    elsewhere = Bench.open(stack, "level_zero:1", Bench.apart(stack))
    before = fake.calls("zeDeviceCanAccessPeer")
    for _ in range(3):
        answers = [bench.driver.can_reach(other.driver) for other in (peer, stranger, elsewhere)]
        assert answers == [True, False, False]
    assert fake.calls("zeDeviceCanAccessPeer") - before == 2

    here, there = bench.allocate(Kind.DEVICE, 4), peer.allocate(Kind.DEVICE, 4)
    peer.write(there, b"peer")
    bench.driver.copy(bench.stream, here, there, 4, Direction.DEVICE_TO_DEVICE)
    assert bench.read(here, 4) == b"peer"
    assert bench.driver.query(there).device == "level_zero:1"


def work_in_one_context(names):
    return f"""
        names = [info.name for info in level_zero.list_devices()]
        assert names == ["level_zero:" + name for name in {names}], names
        first = Bench.open(stack)
        pinned = first.allocate(Kind.HOST, 64)
        for name in names[1:]:
            other = Bench.open(stack, name, first)
            assert other.driver.native.context == first.driver.native.context
            address = other.allocate(Kind.DEVICE, 64)
            assert other.driver.query(address).device == name
            assert (first.driver.query(address).device == name) == first.driver.can_reach(other.driver)
            assert other.driver.can_reach(first.driver) or "." not in name
            other.write(address, name.encode())
            other.driver.copy(other.stream, pinned, address, 64, Direction.DEVICE_TO_HOST)
            event = other.driver.record(other.stream)
            first.driver.wait_event(first.stream, event)
            other.driver.release_event(event)
            assert first.read(pinned, len(name)) == name.encode()
        print("done")
    """


@on_two_cards
def test_two_devices_work_in_one_context():
    in_child(work_in_one_context(["0", "1"]))


@without_hardware
def test_sub_devices_work_in_one_context():
    tiles = {"CreateMultipleSubDevices": "2", "ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"}
    assert output_of(work_in_one_context(["0", "0.0", "0.1"]), "pvc", **tiles) == "done\n"


@on_fakes
@pytest.mark.parametrize(
    ("status", "error"), [("ERROR_DEVICE_LOST", "DeviceLostError"), ("ERROR_UNINITIALIZED", "DriverError")]
)
def test_releasing_is_quiet_after_the_device_is_lost_or_the_driver_unloaded(status, error):
    in_child(f"""
        import ctypes, mmap
        driver = level_zero.open_device("level_zero:0", None)
        virtual, size = driver.virtual_memory, driver.virtual_memory.page_size
        stream, address = driver.create_stream(), driver.allocate(Kind.DEVICE, 64)
        event, shareable = driver.record(stream), driver.ipc.allocate(Kind.DEVICE, 1 << 16)
        start, page = virtual.reserve(size), virtual.create_page(size)
        virtual.map(start, [page], size)
        host = ctypes.addressof(ctypes.c_char.from_buffer(buffer := mmap.mmap(-1, 4096)))
        driver.host_registration.register(host, 4096, False)

        FakeLevelZero().fail_everything(Result.{status})
        with pytest.raises({error}) as caught:
            driver.synchronize_event(event, None)
        assert (caught.value.call, caught.value.code) == ("zeEventHostSynchronize", Result.{status})

        driver.host_registration.unregister(host)
        virtual.unmap(start, 1, size), virtual.destroy_page(page), virtual.release(start, size)
        driver.release_event(event), driver.ipc.free(shareable), driver.free(Kind.DEVICE, address)
        driver.destroy_stream(stream), driver.close()
    """)


@on_fakes
@pytest.mark.parametrize("status", [Result.ERROR_UNKNOWN, Result.ERROR_OUT_OF_HOST_MEMORY])
@pytest.mark.parametrize("thing", ["CommandList", "Event", "EventPool", "Context"])
def test_a_refused_release_can_be_repeated(fake, thing, status):
    driver = level_zero.open_device("level_zero:3", None)
    stream = driver.create_stream()
    driver.release_event(driver.record(stream))
    assert driver.synchronize(stream, None)
    driver.destroy_stream(stream)
    fake.fail(f"ze{thing}Destroy", status)
    with pytest.raises(Error, match=f"ze{thing}Destroy"):
        driver.close()
    driver.close()
    assert fake.live() == {}


@pytest.mark.rig("fake_level_zero")
@pytest.mark.parametrize("function", ["zeKernelDestroy", "zeModuleDestroy"])
def test_repeating_a_refused_close_leaves_later_users_of_the_context_alone(stack, fake, function):
    driver = level_zero.open_device("level_zero:0", None)
    stream, address = driver.create_stream(), driver.allocate(Kind.DEVICE, 1)
    driver.strided_kernel.fill(stream, address, b"x", Walk(1, (), (), ()))
    assert driver.synchronize(stream, None)
    driver.free(Kind.DEVICE, address)
    driver.destroy_stream(stream)
    fake.fail(function)
    with pytest.raises(DriverError, match=function):
        driver.close()
    later = Bench.open(stack)
    driver.close()
    assert fake.live() == {"list": 1}
    assert Bench.open(stack).driver.can_reach(later.driver)


@on_fakes
@pytest.mark.parametrize("timeout", [0, 0.01, None])
@pytest.mark.parametrize("awaited", ["list", "event"])
def test_waits_and_polls_notice_a_hung_device(bench, fake, awaited, timeout):
    driver, give_up = bench.driver, time.monotonic() + 20
    event = driver.record(bench.stream)
    wait = (
        partial(driver.synchronize, bench.stream)
        if awaited == "list"
        else partial(driver.synchronize_event, event)
    )
    with fake.hang(driver.native.device):
        with pytest.raises(DeviceLostError, match="zeDeviceGetStatus"):
            while time.monotonic() < give_up:
                assert not wait(timeout)
        with pytest.raises(DeviceLostError):
            wait(0)


@on_fakes
def test_a_hung_device_does_not_end_waits_on_another(stack, bench, fake, monkeypatch):
    other = Bench.open(stack, "level_zero:1", bench)
    monkeypatch.setattr(other.driver._device.watchdog, "_due", 0)
    event, before = other.driver.record(other.stream), fake.calls("zeDeviceGetStatus")
    with fake.hang(bench.driver.native.device), fake.hold(other.stream):
        assert not bench.driver.synchronize_event(event, 0)
    assert fake.calls("zeDeviceGetStatus") == before + 1
