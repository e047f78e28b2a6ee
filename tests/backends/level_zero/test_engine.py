"""What only Level Zero has, through the public API."""

import gc
from ctypes import byref, c_uint8

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers.level_zero import api
from dnnl_mem.drivers.level_zero.lists import CommandList
from dnnl_mem.drivers.level_zero.settings import RELAXED_LIMITS
from tests.backends.level_zero.support import (
    FAKES,
    MIB,
    Bench,
    everywhere,
    foreign_context,
    foreign_fill,
    foreign_list,
    in_child,
    on_fakes,
    on_intel,
    on_two_cards,
    on_xe,
)
from tests.conftest import RIG


@on_fakes
@pytest.mark.parametrize(
    ("name", "copies"), [("level_zero:0.1", 1), ("level_zero:1", 1), ("level_zero:2", 2)]
)
def test_a_copy_within_a_shared_context_is_direct_between_peers(fake, name, copies):
    with dm.Engine("level_zero:0") as first, dm.Engine(name, share_context=first) as second:
        assert second.native.context == first.native.context
        source, target = first.allocate(4096), second.allocate(4096)
        # The first copy between two devices is preceded by a trial.
        second.service_stream.copy(target, source)
        first.service_stream.fill(source, 9)
        before = fake.calls("zeCommandListAppendMemoryCopy")
        second.service_stream.copy(target, source)
        assert fake.calls("zeCommandListAppendMemoryCopy") - before == copies
        assert (target.view(np.uint8).download() == 9).all()


@on_two_cards
def test_engines_on_two_devices_share_a_context():
    code = """
        import dnnl_mem as dm, numpy as np
        first = stack.enter_context(dm.Engine("level_zero:0"))
        second = stack.enter_context(dm.Engine("level_zero:1", share_context=first))
        source, target = first.upload(np.arange(8)), second.upload(np.zeros(8, int))
        second.service_stream.copy(target, source)
        assert target.download().tolist() == list(range(8))
        assert second.pointer_info(target.storage.data_handle).device == "level_zero:1"
    """
    in_child(code)


@everywhere
@pytest.mark.parametrize("setting", [None, "0"])
def test_a_storage_above_the_maximum_works_or_the_error_names_the_limit(setting):
    code = f"""
        import dnnl_mem as dm
        name = next(info.name for info in level_zero.list_devices() if info.max_allocation == 64 * MIB)
        engine = stack.enter_context(dm.Engine(name))
        engine.allocate(64 * MIB).close()
        if {setting is None}:
            assert engine.allocate(65 * MIB).nbytes == 65 * MIB
        else:
            with pytest.raises(OutOfMemoryError, match="limit of 67108864.*{RELAXED_LIMITS}"):
                engine.allocate(65 * MIB)
    """
    in_child(code, OverrideMaxMemAllocSizeMb="64", **{RELAXED_LIMITS: setting})


@on_fakes
def test_filling_the_device_raises_and_leaves_it_working():
    with dm.Engine("level_zero:1") as engine:
        held = [engine.allocate(60 * MIB) for _ in range(4)]
        with pytest.raises(dm.OutOfMemoryError):
            engine.allocate(60 * MIB)
        held.pop().close()
        assert engine.upload(np.arange(3)).download().tolist() == [0, 1, 2]


@on_fakes
def test_a_pool_of_pages_works_within_a_small_limit():
    with dm.Engine("level_zero:0") as engine, dm.Pool(engine, virtual_memory=True, limit=4 * MIB) as pool:
        with engine.allocate(4 * MIB, pool=pool) as storage:
            assert engine._open_core().driver.query(storage.data_handle).paged


@on_fakes
def test_virtual_memory_is_used_only_on_request(fake):
    with dm.Engine("level_zero:0") as engine, engine.allocate(8 * MIB):
        assert "page" not in fake.live()
        with dm.Pool(engine, virtual_memory=True) as pool, engine.allocate(64 * MIB, pool=pool) as storage:
            engine.service_stream.fill(storage, 5)
            driver = engine._open_core().driver
            assert all(driver.query(storage.data_handle + offset).paged for offset in (0, 64 * MIB - 1))
            assert (storage.view(np.uint8).download() == 5).all()


@on_fakes
def test_a_lost_device_raises_and_still_closes():
    in_child("""
        import dnnl_mem as dm
        engine = dm.Engine("level_zero:0")
        storage = engine.allocate(MIB)
        engine.service_stream.fill(storage, 1)
        FakeLevelZero().fail_everything(Result.ERROR_DEVICE_LOST)
        with pytest.raises(DeviceLostError):
            storage.map()
        storage.close()
        engine.close()
    """)


def assert_is_refused(engine, view):
    wrapped = engine.wrap(view.storage.data_handle, view.storage.nbytes)
    assert wrapped.kind == "unknown"
    with pytest.raises(dm.MapError, match="another context"):
        wrapped.map()


@everywhere
@pytest.mark.parametrize("kind", ["device", "shared"])
def test_memory_of_another_context_is_unknown_until_the_context_is_shared(stack, kind):
    apart = foreign_context(stack)
    with dm.Engine("level_zero:0") as owner, dm.Engine.from_native("level_zero", **apart) as stranger:
        view = owner.upload(np.arange(8), kind)
        owner.service_stream.wait()
        assert_is_refused(stranger, view)
        with dm.Engine("level_zero:0", share_context=owner) as partner:
            wrapped = partner.wrap(view.storage.data_handle, 64)
            assert wrapped.kind == kind
            assert wrapped.view(int).download().tolist() == list(range(8))


@everywhere
@pytest.mark.parametrize("kind", ["host", "device", "shared"])
def test_another_librarys_memory_of_another_context_works_on_intels_driver_and_else_is_refused(stack, kind):
    theirs = Bench.apart(stack).driver
    ze, context, device = theirs._ze, theirs.native.context, theirs.native.device
    on_host, on_device = byref(api.HostAllocDesc()), byref(api.DeviceAllocDesc())
    arguments = {
        "host": (on_host, 64, 0),
        "device": (on_device, 64, 0, device),
        "shared": (on_device, on_host, 64, 0, device),
    }
    address = ze.create(f"zeMemAlloc{kind.title()}", context, *arguments[kind])
    stack.callback(ze.call, "zeMemFree", context, address)
    with dm.Engine("level_zero:0") as engine:
        view = engine.wrap(address, 64).view(int)
        if RIG in FAKES:
            assert_is_refused(engine, view)
        else:
            assert view.storage.kind == kind
            engine.service_stream.copy(view, engine.upload(np.arange(8)))
            engine.service_stream.fill(view[:2], 9)
            assert view.copy().download().tolist() == [9, 9, 2, 3, 4, 5, 6, 7]


@on_fakes
@pytest.mark.parametrize("kind", ["device", "shared"])
def test_memory_of_a_device_that_is_no_peer_is_unknown(kind):
    with dm.Engine("level_zero:0") as owner, dm.Engine("level_zero:2", share_context=owner) as far:
        assert_is_refused(far, owner.upload(np.arange(8), kind))


@everywhere
def test_a_pinned_buffer_is_not_offered_to_sycl():
    with dm.Engine("level_zero:0") as engine, engine.pin(np.zeros(4096)) as pinned:
        assert pinned.kind == "host"
        assert not hasattr(pinned, "__sycl_usm_array_interface__")


@on_fakes
@pytest.mark.parametrize("name", ["level_zero:0.0", "level_zero:1", "level_zero:2"])
def test_an_engine_works_on_after_the_one_whose_context_it_shares_has_closed(name):
    with dm.Engine("level_zero:0") as first:
        second = dm.Engine(name, share_context=first)
    del first
    gc.collect()
    with second, dm.Stream(second) as stream:
        for kind in ("host", "device", "shared"):
            storage = second.allocate(64, kind)
            stream.fill(storage, 3)
            assert (storage.view(np.uint8).download() == 3).all()


@on_fakes
@pytest.mark.parametrize(
    ("variable", "value", "allocations"),
    [
        ("UR_L0_USM_ALLOCATOR", ";;2M,4,64K", 1),
        ("UR_L0_USM_ALLOCATOR", ";;1M,4,64K", 3),
        ("SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR", ";;1M,4,64K", 3),
        ("UR_L0_DISABLE_USM_ALLOCATOR", "1", 3),
    ],
)
def test_an_engine_honours_the_pool_variables(fake, monkeypatch, variable, value, allocations):
    monkeypatch.setenv(variable, value)
    with dm.Engine("level_zero:0") as engine:
        before = fake.calls("zeMemAllocDevice")
        for _ in range(3):
            engine.allocate(2 * MIB).close()
        assert fake.calls("zeMemAllocDevice") - before == allocations


@everywhere
def test_a_frameworks_context_and_list_are_used_and_left_alive(bench):
    native, address = bench.driver.native, bench.allocate(dm.Kind.DEVICE, 4)
    borrowed = foreign_list(bench, ordinal=bench.driver._device.ordinal)
    with dm.Engine.from_native("level_zero", context=native.context, device=native.device) as engine:
        assert engine.native == native
        with dm.Stream.from_native(engine, borrowed) as stream, engine.wrap(address, 4) as storage:
            stream.fill(storage, b"ab")
            assert storage.view(np.uint8).download().tobytes() == b"abab"
    del engine, stream, storage
    gc.collect()
    assert bench.read(address, 4) == b"abab"


@on_intel
def test_work_on_shared_memory_does_not_migrate_another_allocation(tmp_path):
    with dm.Engine("level_zero:0") as engine:
        busy, idle = engine.allocate(4096, "shared"), engine.allocate(4096, "shared")
        array = np.asarray(idle)
        array[:] = 1
        engine.service_stream.fill(busy, 2)
        # A system call fails on pages that have left for the device.
        with open(tmp_path / "idle", "wb", buffering=0) as file:
            assert file.write(array) == 4096


@pytest.mark.rig("xe_old_loader", "fake_level_zero_old")
@pytest.mark.parametrize("rows", [128, 512])
def test_without_the_compiler_a_download_of_columns_takes_as_few_calls_as_the_whole(monkeypatch, rows):
    matrix = np.arange(512 * 1024, dtype=np.float32).reshape(512, 1024)
    calls, append = [], CommandList._append_in_order
    with dm.Engine("level_zero:0") as engine:
        view = engine.upload(matrix)
        engine.service_stream.wait()
        monkeypatch.setattr(
            CommandList,
            "_append_in_order",
            lambda *given, on: calls.append(given[1]) or append(*given, on=on),
        )
        assert np.array_equal(view[:rows, ::2].download(), matrix[:rows, ::2])
        assert [name for name in calls if "Copy" in name] == ["zeCommandListAppendMemoryCopy"]


def neighbours(bench, nbytes):
    """The address of an allocation that is not an engine's, and that another follows with no gap."""
    addresses = {bench.allocate(dm.Kind.DEVICE, nbytes) for _ in range(32)}
    return next(address for address in addresses if address + nbytes in addresses)


@on_xe
def test_wrapping_two_neighbouring_allocations_as_one_is_refused(bench):
    address = neighbours(bench, 64 << 10)
    with dm.Engine("level_zero:0") as engine, pytest.raises(dm.InvalidArgumentError, match="65536"):
        engine.wrap(address, 128 << 10)


@pytest.mark.rig("fake_level_zero")
def test_a_wrap_may_cross_the_pages_of_a_reservation():
    with dm.Engine("level_zero:0") as owner, dm.Engine("level_zero:0") as engine:
        with dm.Pool(owner, virtual_memory=True) as pool, owner.allocate(40 * MIB, pool=pool) as storage:
            assert engine.wrap(storage.data_handle, storage.nbytes).kind == "device"


@on_fakes
@pytest.mark.parametrize("take", [np.asarray, np.from_dlpack])
@pytest.mark.parametrize("own_stream", [False, True])
def test_work_on_shared_memory_that_migrates_blocks_while_the_host_has_an_array_of_it(fake, take, own_stream):
    with dm.Engine("level_zero:0") as engine, dm.Stream(engine) as own:
        stream, view = (
            own if own_stream else engine.service_stream,
            engine.upload(np.zeros(8, "u1"), "shared"),
        )
        array = take(view[:4])
        written = (c_uint8 * 4).from_address(view.storage.data_handle + 4)
        stream.fill(view[4:], 1)
        assert list(written) == [1, 1, 1, 1]
        with stream.using(view) as handle:
            foreign_fill(handle, view.storage.data_handle + 4, b"\2")
        assert list(written) == [2, 1, 1, 1]
        del array
        stream.fill(view[4:], 3)
        assert list(written) == [2, 1, 1, 1]
        assert view[4:].download(stream=stream).tolist() == [3, 3, 3, 3]
