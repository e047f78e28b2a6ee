"""Sleep and wake where the device's own books show what happened, with the faults that others' users met."""

import contextlib
import ctypes
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.layout.region import Region
from dnnl_mem.runtime import access
from dnnl_mem.runtime.claims import Claims
from tests.helpers import KIB, MIB, assert_holds, assert_same, noise, store
from tests.support import require


def saved_copy(storage):
    return weakref.ref(storage._span[0].block.saved[0].owner)


def still_running(future):
    with contextlib.suppress(TimeoutError):
        future.result(0.05)
    return not future.done()


def test_sleeping_during_work_waits_for_it(open_sim):
    """vllm#28714"""
    device, engine = open_sim()
    storage, theirs, other = engine.allocate(KIB), dm.Stream(engine), dm.Stream(engine)
    storage.use_on(theirs)
    with ThreadPoolExecutor() as threads, device.hold(other):
        device.launch(other, lambda: None)
        with device.hold(theirs):
            device.launch(theirs, lambda memory: memory[:KIB].fill(7), storage.data_handle)
            sleeping = threads.submit(engine.default_pool.sleep)
            assert still_running(sleeping)
            assert device.used_bytes() > 0
        sleeping.result()
        assert device.used_bytes() == 0
        engine.default_pool.wake()
    assert_holds(storage, 7)


def test_dropping_while_asleep_releases_nothing_twice_and_frees_the_saved_bytes(open_sim):
    """vllm#36651"""
    device, engine = open_sim()
    kept, dropped = store(engine, noise(KIB)), engine.allocate(20 * MIB)
    dropped.use_on(dm.Stream(engine))
    engine.default_pool.sleep()
    engine.trim()
    copies, before = [saved_copy(kept), saved_copy(dropped)], device.calls.copy()
    dropped.close()
    assert [copy() is None for copy in copies] == [False, True]
    engine.trim()
    assert not (device.calls - before).keys() & {"free", "unmap", "release"}
    engine.default_pool.wake()
    assert (device.used_bytes(), copies[0]()) == (2 * MIB, None)
    assert_holds(kept, noise(KIB))


@pytest.mark.parametrize("holder", ["another pool", "another engine", "garbage", "shared memory"])
def test_waking_takes_memory_from_other_caches(open_sim, holder):
    """vllm#49857"""
    device, engine = open_sim(32 * MIB)
    pool = dm.Pool(engine)
    storage = store(engine, noise(20 * MIB), pool=pool)
    pool.sleep()
    with dm.Engine(device) as other:
        source = other if holder == "another engine" else engine
        cycle = [source.allocate(24 * MIB, "shared" if holder == "shared memory" else "device")]
        if holder == "garbage":
            cycle.append(cycle)
        del cycle
        pool.wake()
    assert_holds(storage, noise(20 * MIB))


def test_a_wake_that_runs_out_of_memory_loses_nothing_and_a_second_sleep_does_nothing(open_sim):
    """torch_memory_saver#99"""
    device, engine = open_sim(32 * MIB)
    pool = dm.Pool(engine)
    storages = [engine.allocate(10 * MIB, pool=pool, max_nbytes=most) for most in (None, 20 * MIB)]
    for storage in storages:
        engine.service_stream.copy(storage, noise(10 * MIB))
    pool.sleep()
    before = device.calls.copy()
    pool.sleep(keep=False)
    assert device.calls == before
    rival = engine.allocate(18 * MIB, tag="rival")
    with pytest.raises(dm.OutOfMemoryError, match="rival"):
        pool.wake()
    assert (pool.asleep, pool.stats().reserved, device.used_bytes()) == (True, 0, 18 * MIB)
    rival.close()
    pool.wake()
    for storage in storages:
        assert_holds(storage, noise(10 * MIB))


def test_the_first_sleep_pins_only_the_pipelines_buffers(open_sim):
    """vllm#58066"""
    device, _ = open_sim()
    with dm.Engine(device, staging_limit=16 * MIB) as engine:
        storage = engine.allocate(40 * MIB)
        engine.default_pool.sleep()
        assert device.bytes_to_host == storage.nbytes
        assert device.peak_bytes("host") <= 4 * MIB


@pytest.mark.parametrize("keep", [True, False])
def test_only_live_bytes_travel_and_large_blocks_wake_in_large_pages(open_sim, keep):
    device, engine = open_sim()
    sizes = (100 * KIB + 1, 7 * MIB, (24 if keep else 600) * MIB)
    first, gap, last = map(engine.allocate, sizes)
    gap.close()
    engine.default_pool.sleep(keep=keep)
    engine.default_pool.wake()
    live = first.nbytes + last.nbytes
    assert device.bytes_to_host == device.bytes_to_device == live * keep
    assert len(device._memory.pages) <= 6
    assert device.used_bytes() < live + 6 * MIB


def test_small_neighbours_travel_together(open_sim):
    device, engine = open_sim()
    views = [engine.upload(np.full(8, number)) for number in range(600)]
    before = device.calls["copy"]
    engine.default_pool.sleep()
    del views[::3]
    engine.default_pool.wake()
    assert device.calls["copy"] - before == 6
    assert [view.download()[7] for view in views] == [number for number in range(600) if number % 3]


def test_a_neighbour_that_was_dropped_meanwhile_is_poisoned_when_reused(open_sim):
    _, engine = open_sim(poison=True)
    kept, dropped = (store(engine, noise(KIB)) for _ in range(2))
    engine.default_pool.sleep()
    dropped.close()
    engine.default_pool.wake()
    again = engine.allocate(KIB)
    assert again.data_handle == kept.data_handle + KIB
    assert_holds(again, 0xCD)
    assert_holds(kept, noise(KIB))


def test_a_woken_pool_reuses_its_gaps_and_takes_the_quick_way_again(open_sim):
    device, engine = open_sim()
    live = engine.allocate(KIB)
    engine.default_pool.sleep(keep=False)
    engine.default_pool.wake()
    before = device.calls.copy()
    addresses = {engine.allocate(MIB).data_handle for _ in range(3)}
    assert (len(addresses), device.calls) == (1, before)
    with mock.patch.object(access, "check_usable", side_effect=AssertionError):
        engine.service_stream.fill(live, 1)


@pytest.mark.parametrize("keep", [True, False])
def test_a_block_that_is_reused_after_a_wake_is_poisoned(open_sim, keep):
    _, engine = open_sim(poison=True)
    kept, dropped = (store(engine, noise(KIB)) for _ in range(2))
    engine.default_pool.sleep(keep=keep)
    engine.default_pool.wake()
    assert_holds(kept, noise(KIB) if keep else 0xCD)
    engine.service_stream.fill(dropped, 1)
    address = dropped.data_handle
    dropped.close()
    again = engine.allocate(KIB)
    assert again.data_handle == address
    assert_holds(again, 0xCD)


@pytest.mark.parametrize("device_name", ["sim", "cpu"])
def test_another_engines_loans_and_maps_count(open_sim, device_name):
    device = open_sim()[0] if device_name == "sim" else "cpu"
    with dm.Engine(device) as engine, dm.Engine(device) as other:
        storage, pool = engine.allocate(KIB), engine.default_pool
        loan, mine = other.wrap(storage.data_handle, KIB), other.allocate(KIB)
        with loan.map(), pytest.raises(dm.MapError):
            pool.sleep()
        other.service_stream.fill(loan, 4)
        pool.sleep()
        for call in (
            loan.map,
            loan.copy,
            lambda: loan.use_on(other.service_stream),
            lambda: other.service_stream.fill(loan, 1),
            lambda: other.service_stream.copy(mine, storage),
            lambda: other.wrap(storage.data_handle, KIB),
        ):
            with pytest.raises(dm.InvalidArgumentError, match="asleep"):
                call()
        pool.wake()
        assert_holds(loan, 4)


def test_it_sleeps_and_wakes_after_its_engine_has_closed(open_sim):
    device, _ = open_sim()
    with dm.Engine(device) as engine:
        pool, storage = engine.default_pool, store(engine, noise(3 * MIB))
        pool.sleep()
    for _ in range(2):
        assert device.used_bytes() == 0
        pool.wake()
        assert_holds(storage, noise(3 * MIB))
        pool.sleep()
    storage.close()
    gc.collect()
    pool.wake()
    pool.sleep()


def test_segments_taken_when_memory_was_short_stay_and_it_says_so(open_sim):
    device, engine = open_sim(5 * MIB)
    paged, squeezed = store(engine, noise(4 * MIB)), store(engine, noise(MIB // 2, 1))
    with pytest.warns(RuntimeWarning, match=f"still holds {MIB // 2} bytes"):
        engine.default_pool.sleep()
    assert engine.stats().reserved == device.used_bytes() == MIB // 2
    with pytest.raises(dm.InvalidArgumentError, match="asleep"):
        squeezed.map()
    engine.default_pool.wake()
    assert_holds(paged, noise(4 * MIB))
    assert_holds(squeezed, noise(MIB // 2, 1))
    with pytest.warns(RuntimeWarning):
        engine.default_pool.sleep()
    squeezed.close()
    assert device.used_bytes() == 0


def test_with_zero_init_a_segment_that_stayed_wakes_as_zeros_too(open_sim):
    _, engine = open_sim(5 * MIB)
    pool = dm.Pool(engine, zero_init=True)
    storages = [store(engine, noise(nbytes), pool=pool) for nbytes in (4 * MIB, MIB // 2)]
    with pytest.warns(RuntimeWarning, match="still holds"):
        pool.sleep(keep=False)
    pool.wake()
    for storage in storages:
        assert_holds(storage, 0)


@pytest.mark.parametrize("call", ["fill", "copy"])
def test_a_wake_that_fails_after_a_discarding_sleep_loses_nothing(open_sim, call):
    device, engine = open_sim(poison=True)
    pool = dm.Pool(engine, zero_init=True)
    first, second = (store(engine, noise(KIB), pool=pool) for _ in range(2))
    address = second.data_handle
    second.keep_during_sleep(lambda: [(address, address + KIB)])
    pool.sleep(keep=False)
    device.fail_next(call, after=int(call == "fill"))
    with pytest.raises(dm.DriverError):
        pool.wake()
    assert (pool.asleep, device.used_bytes()) == (True, 0)
    pool.wake()
    assert_holds(first, 0)
    assert_holds(second, noise(KIB))


@pytest.mark.parametrize(
    "calls",
    [
        [[(500, 600), (10, 20)]],
        [[(10, 20), (500, 580), (550, 600), (560, 570), (700, 700)]],
        [[(10, 20), (500, 560)], [(540, 600)]],
    ],
    ids=["unsorted", "overlapping", "two calls"],
)
@pytest.mark.parametrize("integer", [int, np.uint64])
def test_all_that_is_asked_for_is_kept_however_it_is_given(open_sim, calls, integer):
    _, engine = open_sim()
    pool, expected = dm.Pool(engine, zero_init=True), np.zeros(KIB, np.uint8)
    storage = store(engine, noise(KIB), pool=pool)
    at = storage.data_handle
    for parts in calls:
        storage.keep_during_sleep(lambda parts=parts: ((integer(at + a), integer(at + b)) for a, b in parts))
    pool.sleep(keep=False)
    pool.wake()
    expected[10:20], expected[500:600] = noise(KIB)[10:20], noise(KIB)[500:600]
    assert_holds(storage, expected)


@pytest.mark.parametrize("given", [None, (1, 2), [(1, 2, 3)], [(1.0, 2.0)], [(4096, 10)]], ids=str)
def test_bad_ranges_are_named_and_leave_the_pool_awake_and_whole(open_sim, given):
    _, engine = open_sim()
    storage = store(engine, noise(KIB))
    storage.keep_during_sleep(lambda: given)
    with pytest.raises((TypeError, dm.InvalidArgumentError), match="keep_during_sleep"):
        engine.default_pool.sleep(keep=False)
    assert_holds(storage, noise(KIB))


def test_ranges_that_refer_to_their_storage_do_not_leak_it(open_sim):
    _, engine = open_sim()

    def allocate():
        storage = engine.allocate(KIB)
        storage.keep_during_sleep(lambda: [(storage.data_handle, storage.data_handle + 10)])

    allocate()
    gc.collect()
    engine.trim()
    assert engine.default_pool.stats().reserved == 0


def test_borrowed_memory_cannot_be_kept_or_given_away(sim_engine):
    storage = sim_engine.pin(np.ones(KIB, np.uint8))
    with pytest.raises(dm.InvalidArgumentError, match="not borrowed"):
        storage.keep_during_sleep(list)
    with pytest.raises(dm.InvalidArgumentError, match="not borrowed"):
        storage.give_to_allocator()


def test_the_next_user_of_a_block_does_not_inherit_what_was_always_kept(open_sim):
    device, engine = open_sim()
    storage = engine.allocate(KIB)
    address = storage.data_handle
    storage.keep_during_sleep(lambda: [(address, address + KIB)])
    storage.close()
    again = engine.allocate(KIB)
    engine.default_pool.sleep(keep=False)
    assert (again.data_handle, device.bytes_to_host) == (address, 0)


@pytest.mark.parametrize("keep", [True, False])
def test_a_sleep_that_fails_half_way_leaves_it_awake_and_whole(open_sim, keep):
    device, engine = open_sim()
    storages = [store(engine, noise(nbytes)) for nbytes in (KIB, 12 * MIB)]
    device.fail_next("unmap", after=1)
    with pytest.raises(dm.DriverError):
        engine.default_pool.sleep(keep=keep)
    assert not engine.default_pool.asleep
    for storage in storages:
        assert_holds(storage, noise(storage.nbytes))


@pytest.mark.parametrize("then", ["wake", "sleep", "drop"])
def test_if_undoing_it_fails_too_it_is_asleep_with_nothing_lost(open_sim, then):
    device, engine = open_sim()
    pool = dm.Pool(engine)
    storages = [store(engine, noise(nbytes), pool=pool) for nbytes in (KIB, 12 * MIB)]
    device.fail_next("unmap", after=1)
    device.fail_next("map")
    device.fail_next("unmap")
    with pytest.raises(dm.DriverError):
        pool.sleep()
    engine.trim()
    assert pool.asleep
    assert device.used_bytes() > 0
    if then == "drop":
        del storages, pool
        gc.collect()
        assert device.used_bytes() == 0
        return
    if then == "sleep":
        pool.sleep()
        assert device.used_bytes() == 0
    pool.wake()
    for storage in storages:
        assert_holds(storage, noise(storage.nbytes))


def test_ctrl_c_between_the_pages_of_one_unmap_loses_nothing(open_sim):
    _, engine = open_sim()
    storage, memory = store(engine, noise(6 * MIB)), engine._core().driver.virtual_memory
    unmap = memory.unmap

    def unmap_one(_, address, count, nbytes):
        assert count == 3
        unmap(address, 1, nbytes)
        raise KeyboardInterrupt

    with mock.patch.object(type(memory), "unmap", unmap_one), pytest.raises(KeyboardInterrupt):
        engine.default_pool.sleep(keep=False)
    assert not engine.default_pool.asleep
    assert_holds(storage, noise(6 * MIB))


def test_a_queue_that_refuses_to_be_waited_for_refuses_it(open_sim):
    _, engine = open_sim()
    storage = store(engine, noise(KIB))
    with mock.patch("dnnl_mem.runtime.queue.Queue.wait", side_effect=dm.UnsupportedError("capturing")):
        with pytest.raises(dm.UnsupportedError, match="capturing"):
            engine.default_pool.sleep()
    assert_holds(storage, noise(KIB))
    assert engine.allocate(KIB).data_handle != storage.data_handle


CALLS = {
    "fill": lambda view, peer: view.engine.service_stream.fill(view[:KIB], 1),
    "large download": lambda view, peer: view.download(),
    "map": lambda view, peer: view.map().unmap(),
    "copy to a peer": lambda view, peer: peer.engine.service_stream.copy(peer, view[:KIB]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_is_overtaken_after_its_check_is_refused(open_sim, name):
    device, engine = open_sim()
    view = engine.empty(9 * MIB, np.uint8)
    check_access, add = access.check, Claims.add

    def check_then_sleep(region, *arguments):
        check_access(region, *arguments)
        if region.lease.origin.core is engine._core():
            engine.default_pool.sleep(keep=False)

    def sleep_then_add(table, claim):
        engine.default_pool.sleep(keep=False)
        add(table, claim)

    with (
        dm.Engine(device) as other,
        mock.patch.object(access, "check", check_then_sleep),
        mock.patch.object(Claims, "add", sleep_then_add),
        pytest.raises(dm.InvalidArgumentError, match="asleep"),
    ):
        CALLS[name](view, other.empty(KIB, np.uint8))


@pytest.mark.parametrize("name", ["fill", "large download", "copy to a peer", "allocate"])
def test_a_call_that_has_reached_the_driver_is_waited_for(open_sim, name):
    device, engine = open_sim()
    view = engine.empty(9 * MIB, np.uint8)
    call = CALLS.get(name, lambda *_: engine.allocate(8 * MIB, "host"))
    arrived, go = threading.Event(), threading.Event()

    def pausing(real):
        def pause(*arguments, **options):
            if not arrived.is_set():
                arrived.set()
                go.wait()
            return real(*arguments, **options)

        return pause

    driver = type(engine._core().driver)
    method = name if name in ("fill", "allocate") else "copy"
    with dm.Engine(device) as other, ThreadPoolExecutor() as threads:
        peer = other.empty(KIB, np.uint8)
        with mock.patch.object(driver, method, pausing(getattr(driver, method))):
            calling = threads.submit(call, view, peer)
            arrived.wait()
            sleeping = threads.submit(engine.default_pool.sleep, keep=False)
            waited = still_running(sleeping)
            go.set()
            calling.result(), sleeping.result()
    assert waited


@pytest.mark.parametrize("name", ["download", "copy to a peer"])
@pytest.mark.parametrize("reading", [False, True])
def test_a_read_of_cpu_memory_is_refused_or_waited_for(open_sim, name, reading):
    _, gpu = open_sim()
    owner, step = (Region, "host_array") if reading else (access, "check")
    real, sleeping, peer = getattr(owner, step), [], gpu.empty(MIB, np.uint8)
    with dm.Engine("cpu") as engine, ThreadPoolExecutor() as threads:
        view = engine.upload(noise(MIB))

        def then_sleep(self, *arguments):
            result = real(self, *arguments)
            if self.lease.origin.core is not gpu._core():
                sleeping.append(threads.submit(engine.default_pool.sleep, keep=False))
                assert still_running(sleeping[0]) if reading else sleeping[0].result() is None
            return result

        refused = pytest.raises(dm.InvalidArgumentError, match="asleep")
        with mock.patch.object(owner, step, then_sleep), contextlib.nullcontext() if reading else refused:
            if name == "download":
                assert_same(view.download(), noise(MIB))
            else:
                gpu.service_stream.copy(peer, view)
                assert_same(peer.download(), noise(MIB))
        sleeping[0].result()


def test_it_cannot_sleep_from_inside_a_load_into_it(open_sim, tmp_path):
    _, engine = open_sim()
    require("safetensors.numpy").save_file({"weights": noise(KIB)}, tmp_path / "model.safetensors")
    with pytest.raises(dm.InvalidArgumentError, match="in the middle of a call"):
        engine.load_safetensors(tmp_path, progress=lambda *_: engine.default_pool.sleep())
    assert not engine.default_pool.asleep


@pytest.mark.parametrize("name", ["save", "load"])
def test_a_save_or_load_that_has_begun_runs_to_its_end(open_sim, tmp_path, name):
    _, engine = open_sim()
    arrays = {str(seed): noise(KIB, seed) for seed in range(40)}
    views = {key: engine.upload(array) for key, array in arrays.items()}
    cache, sleeping = engine.allocate(0, max_nbytes=MIB), []
    with ThreadPoolExecutor() as threads:

        def progress(done, total):
            if not sleeping:
                assert done < total
                sleeping.append(threads.submit(engine.default_pool.sleep))
                assert still_running(sleeping[0])
                cache.grow(KIB)

        if name == "save":
            dm.save_safetensors(tmp_path, views, max_shard_bytes=20 * KIB, progress=progress)
        else:
            dm.save_safetensors(tmp_path / "model.safetensors", arrays)
            views = engine.load_safetensors(tmp_path, progress=progress)
        sleeping[0].result()
    assert engine.default_pool.asleep
    engine.default_pool.wake()
    with dm.open_safetensors(tmp_path) as saved:
        for key, view in views.items():
            assert_same(view.download(), arrays[key])
            assert_same(np.asarray(saved[key]), arrays[key])


def test_a_block_that_is_returned_twice_is_freed_once(open_sim):
    """A sleep replaces a block's weak reference. With no GIL, the old one may live on and call back too."""
    _, engine = open_sim()
    storage, other = (store(engine, noise(KIB)) for _ in range(2))
    old = storage._span[0].block.watch
    engine.default_pool.sleep()
    del storage
    engine.default_pool.wake()
    assert old() is None
    engine.trim()
    assert engine.default_pool.stats().requested == KIB
    assert_holds(other, noise(KIB))


def resident(address, nbytes):
    """The bytes of a range of whole pages that the system has memory behind."""
    pages = (ctypes.c_ubyte * (nbytes // os.sysconf("SC_PAGESIZE")))()
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), pages) == 0
    return sum(page & 1 for page in pages) * os.sysconf("SC_PAGESIZE")


@pytest.mark.parametrize("max_nbytes", [None, 64 * MIB], ids=["plain", "growable"])
def test_the_cpu_gives_its_memory_back_to_the_system(max_nbytes):
    with dm.Engine("cpu") as engine:
        pool = dm.Pool(engine, min_slab=16 * MIB)
        kept, dropped = (engine.allocate(4 * MIB, pool=pool, max_nbytes=max_nbytes) for _ in range(2))
        for storage in (kept, dropped):
            engine.service_stream.fill(storage, 1)
        address = dropped.data_handle
        pool.sleep()
        assert resident(address, 4 * MIB) == 4 * MIB
        dropped.close()
        assert max_nbytes or resident(address, 4 * MIB) == 0
        pool.wake()
        assert_holds(kept, 1)
        pool.sleep(keep=False)
        assert resident(kept.data_handle, 4 * MIB) == 0


def test_cpu_memory_that_a_device_has_pinned_refuses_it(open_sim):
    _, gpu = open_sim()
    with dm.Engine("cpu") as engine:
        array = np.asarray(engine.upload(noise(MIB)))
        pinned = gpu.pin(array)
        with pytest.raises(dm.InvalidArgumentError, match="pinned"):
            engine.default_pool.sleep(keep=False)
        pinned.close()
        engine.default_pool.sleep()
        with pytest.raises(dm.InvalidArgumentError, match="asleep"):
            gpu.upload(array)
        engine.default_pool.wake()
        assert_same(gpu.upload(array).download(), noise(MIB))
