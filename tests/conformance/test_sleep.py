"""A pool that gives its memory back and takes it again at the same addresses, on every engine."""

import gc
import threading

import numpy as np
import pytest

import dnnl_mem as dm
from tests.helpers import KIB, MIB, assert_holds, assert_same, is_host_only, noise, store
from tests.pool.helpers import on_engines_with_pages

pytestmark = on_engines_with_pages()

SIZES = (1, 300, 300, 70 * KIB, 9 * MIB + 5, 64, 2 * MIB)


@pytest.fixture
def pool(engine):
    return dm.Pool(engine, virtual_memory=True)


def test_blocks_wake_with_their_addresses_and_bytes(engine, pool):
    storages = [store(engine, noise(nbytes, seed), pool=pool) for seed, nbytes in enumerate(SIZES)]
    addresses = [storage.data_handle for storage in storages]
    engine.allocate(3 * MIB, pool=pool)
    for _ in range(2):
        pool.sleep()
        pool.sleep(keep=False)
        assert pool.asleep
        assert "asleep" in repr(pool)
        for stats in (pool.stats(), engine.stats()):
            assert (stats.requested, stats.allocations) == (sum(SIZES), len(SIZES))
            assert (stats.reserved, stats.cached, stats.pending, stats.largest_free) == (0, 0, 0, 0)
        pool.wake()
        pool.wake()
        assert not pool.asleep
        assert pool.stats().reserved >= sum(SIZES)
        others = [store(engine, noise(nbytes, 99), pool=pool) for nbytes in SIZES[:4]]
        assert [storage.data_handle for storage in storages] == addresses
        for seed, storage in enumerate(storages):
            assert_holds(storage, noise(storage.nbytes, seed))
        others.clear()


def test_without_keep_they_wake_usable(engine, pool):
    view = engine.upload(noise(3 * MIB), pool=pool)
    pool.sleep(keep=False)
    assert pool.stats().reserved == 0
    pool.wake()
    engine.service_stream.copy(view, noise(3 * MIB, 1))
    assert_same(view.download(), noise(3 * MIB, 1))


@pytest.mark.parametrize("keep", [True, False])
def test_with_zero_init_what_was_discarded_wakes_as_zeros(engine, keep):
    pool = dm.Pool(engine, virtual_memory=True, zero_init=True)
    grown, empty = (engine.allocate(nbytes, pool=pool, max_nbytes=8 * MIB) for nbytes in (5, 0))
    grown.grow(2 * MIB + 300)
    storages = [grown, *(engine.allocate(nbytes, pool=pool) for nbytes in SIZES)]
    for storage in storages:
        engine.service_stream.fill(storage, 7)
    pool.sleep(keep=keep)
    pool.wake()
    for storage in storages:
        assert_holds(storage, 7 * keep)
    empty.grow(KIB)
    assert_holds(empty, 0)


def test_what_a_front_end_always_keeps_survives_without_keep(engine):
    pool = dm.Pool(engine, virtual_memory=True, zero_init=True)
    storage, expected = store(engine, noise(3 * MIB), pool=pool), np.zeros(3 * MIB, np.uint8)
    address, parts = storage.data_handle, [(-64, 3), (MIB + 1, 2 * MIB + 2), (3 * MIB - 5, 4 * MIB)]
    storage.keep_during_sleep(lambda: [(address + start, address + end) for start, end in parts])
    for start, end in parts:
        expected[max(start, 0) : end] = noise(3 * MIB)[max(start, 0) : end]
    neighbour = store(engine, noise(KIB), pool=pool)
    for _ in range(2):
        pool.sleep(keep=False)
        assert pool.stats().reserved == 0
        pool.wake()
        assert_holds(storage, expected)
        assert_holds(neighbour, 0)


def test_work_that_is_queued_on_any_stream_arrives_first(engine, pool):
    home, guest = dm.Stream(engine), dm.Stream(engine)
    storage = engine.allocate(2 * KIB, stream=home, pool=pool)
    guest.fill(storage.sub_storage(KIB, KIB), 2)
    home.fill(storage.sub_storage(0, KIB), 1)
    guest.fill(engine.allocate(KIB, stream=guest, pool=pool), 3)
    pool.sleep()
    pool.wake()
    assert_holds(storage, [1] * KIB + [2] * KIB)


TOUCHES = (
    "engine.allocate(96, pool=pool)",
    "engine.allocate(0, pool=pool)",
    "engine.allocate(96, 'host', pool=pool)",
    "engine.allocate(96, pool=pool, max_nbytes=128)",
    "engine.upload(host, pool=pool)",
    "stream.copy(view, host)",
    "stream.copy(host, view)",
    "stream.copy(view, awake)",
    "stream.copy(awake.T, view.T)",
    "stream.copy_rows(view, host[:2], dst_rows=[3, 1])",
    "stream.copy_rows(host[:2], view, src_rows=[3, 1])",
    "stream.fill(storage, 1)",
    "stream.fill(view[::2], 1)",
    "storage.map()",
    "storage.clone().map(access='discard')",
    "view.map_rows([1])",
    "view.download()",
    "view.copy()",
    "storage.copy()",
    "storage.use_on(stream)",
    "view.use_on(stream)",
    "view.__dlpack__()",
    "engine.from_dlpack(view)",
    "engine.wrap(storage.data_handle, 96)",
    "growing.grow(128)",
)


def test_every_call_that_touches_it_is_refused(engine, pool):
    host = np.arange(24, dtype=np.float32).reshape(6, 4)
    view = engine.upload(host, pool=pool)
    names = {
        "engine": engine,
        "pool": pool,
        "stream": engine.service_stream,
        "host": host.copy(),
        "view": view,
        "storage": view.storage,
        "awake": engine.upload(host),
        "growing": engine.allocate(96, pool=pool, max_nbytes=128),
    }
    # These leave blocks for the quick path to hand out again.
    engine.allocate(96, pool=pool)
    engine.allocate(96, "host", pool=pool)
    pool.sleep()
    for call in TOUCHES:
        with pytest.raises(dm.InvalidArgumentError, match=f"{pool.name} is asleep"):
            eval(call, names)
    assert not engine.map_manager.mappings()
    assert view[1:].T.data_handle == view.storage.sub_storage(16, 4).data_handle
    pool.wake()
    assert_same(view.download(), host)
    assert_same(names["host"], host)


def test_an_open_map_refuses_it_and_changes_nothing(engine, pool):
    storage = store(engine, noise(KIB), pool=pool)
    engine.allocate(4 * MIB, pool=pool)
    before = pool.stats()
    with storage.sub_storage(8, 8).map(access="read"):
        with pytest.raises(dm.MapError, match="unmap"):
            pool.sleep()
        assert (pool.asleep, pool.stats()) == (False, before)
    with engine.allocate(KIB).map():
        pool.sleep()
    pool.wake()
    assert_holds(storage, noise(KIB))


@pytest.mark.ipc
def test_shareable_memory_refuses_it(engine, pool):
    shared = engine.allocate(KIB, pool=pool, shareable=True)
    with pytest.raises(dm.InvalidArgumentError, match="other processes"):
        pool.sleep()
    assert not pool.asleep
    shared.close()
    pool.sleep()
    assert pool.stats().reserved == 0


def test_host_blocks_stay_awake_where_they_are_not_the_devices_memory(engine, pool):
    storage = store(engine, noise(KIB), "host", pool=pool)
    pool.sleep()
    if is_host_only(engine):
        with pytest.raises(dm.InvalidArgumentError, match="asleep"):
            np.asarray(storage)
        pool.wake()
    assert_holds(storage, noise(KIB))


def test_blocks_may_be_dropped_and_inspected_meanwhile(engine, pool):
    side = dm.Stream(engine)
    kept, dropped = (store(engine, noise(n), pool=pool, tag=str(n)) for n in (KIB, 12 * MIB))
    dropped.use_on(side)
    pool.sleep()
    dropped.close()
    engine.trim()
    pool.trim()
    assert [(block.tag, block.pool) for block in engine.snapshot()] == [(str(KIB), pool.name)]
    info = engine.pointer_info(kept.data_handle + 5)
    assert (info.base, info.nbytes, info.pool) == (kept.data_handle, KIB, pool)
    assert (pool.stats().requested, pool.stats().reserved) == (KIB, 0)
    pool.wake()
    assert 0 < pool.stats().reserved <= 2 * MIB
    assert_holds(kept, noise(KIB))


@pytest.mark.parametrize("end", ["closed", "dropped"])
@pytest.mark.parametrize("woken", [False, True])
def test_a_pool_may_end_while_it_sleeps(engine, pool, end, woken):
    pool = dm.Pool(engine, virtual_memory=True)
    storage = store(engine, noise(KIB), pool=pool)
    pool.sleep()
    if end == "closed":
        pool.close()
    del pool
    gc.collect()
    pool = engine.pointer_info(storage.data_handle).pool
    assert pool.asleep
    if woken:
        pool.wake()
        assert_holds(storage, noise(KIB))
    storage.close()
    assert engine.stats().reserved == 0


def test_threads_that_use_it_meanwhile_either_succeed_or_are_refused(engine, pool):
    stop, failures, rounds = threading.Event(), [], [0, 0, 0]

    def work(number, nbytes):
        stream, view, last = dm.Stream(engine), None, None
        while not stop.is_set():
            try:
                if view is None:
                    view = engine.empty(nbytes, np.uint8, stream=stream, pool=pool)
                if last is not None:
                    assert (view.download(stream=stream) == last).all()
                    with view[:8].map(access="read") as array:
                        assert (array == last).all()
                stream.fill(engine.allocate(nbytes, stream=stream, pool=pool), 0)
                stream.fill(view, rounds[number] % 256)
                last = rounds[number] % 256
                rounds[number] += 1
            except dm.InvalidArgumentError as error:
                if "asleep" not in str(error):
                    failures.append(error)
                stop.wait(0.001)
            except Exception as error:
                failures.append(error)

    threads = [threading.Thread(target=work, args=each) for each in enumerate((64, KIB, 100 * KIB))]
    for thread in threads:
        thread.start()
    try:
        slept = 0
        while not failures and (slept < 4 or min(rounds) < 3):
            stop.wait(0.005)
            try:
                pool.sleep()
            except dm.MapError:
                continue
            slept += 1
            pool.wake()
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert failures == []


def test_keep_is_checked(pool):
    with pytest.raises(TypeError, match="keep"):
        pool.sleep(keep="no")
    assert not pool.asleep
