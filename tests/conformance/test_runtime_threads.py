"""Many threads on one engine, objects dying in any order, and a soak. DNNL_MEM_TEST_SCALE lengthens them."""

import gc
import os
import queue
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.layout import host
from tests.helpers import KIB, MIB, assert_holds, assert_same, live_bytes, noise, store
from tests.stress.scale import SCALE
from tests.support import open_descriptors

KINDS = ("device", "host")


@pytest.fixture
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def at_once(*tasks):
    with ThreadPoolExecutor(len(tasks)) as executor:
        for future in [executor.submit(task) for task in tasks]:
            future.result()


def on_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


@pytest.mark.usefixtures("restless_threads")
def test_eight_threads_pass_memory_around_while_a_ninth_trims(engine):
    post, seeds, finished = queue.SimpleQueue(), iter(range(8)), threading.Event()

    def work():
        rng = random.Random(next(seeds))
        with dm.Stream(engine) as stream:
            for _ in range(40 * SCALE):
                nbytes, value = rng.choice((256, 4 * KIB, 100 * KIB)), rng.randrange(256)
                source = engine.allocate(nbytes, rng.choice(KINDS))
                target = engine.allocate(nbytes, stream=rng.choice((stream, None)))
                stream.fill(source, value)
                stream.copy(target, source)
                post.put((target, value))
                del source, target
                assert_holds(*post.get())

    def trim():
        while not finished.wait(0.005):
            engine.trim()

    def all_work():
        try:
            at_once(*[work] * 8)
        finally:
            finished.set()

    at_once(all_work, trim)


@pytest.mark.usefixtures("restless_threads")
def test_threads_edit_their_own_rows_of_one_view(engine):
    view, firsts, rounds = engine.upload(np.zeros((64, 16), np.int32)), iter(range(8)), 15 * SCALE

    def work():
        rows = np.arange(next(firsts), 64, 8)
        for _ in range(rounds):
            with view.map_rows(rows) as array:
                array += 1

    at_once(*[work] * 8)
    assert_same(view.download(), np.full((64, 16), rounds))


@pytest.mark.usefixtures("restless_threads")
def test_one_thread_waits_while_another_drops_memory_in_flight(engine):
    stream, target, finished = dm.Stream(engine), engine.allocate(64 * KIB), threading.Event()

    def wait():
        while not finished.is_set():
            stream.wait()

    def drop():
        try:
            for value in range(100 * SCALE):
                data = np.full(64 * KIB, value % 100, np.uint8)
                stream.copy(target, engine.wrap(data) if value % 2 else store(engine, data))
        finally:
            finished.set()

    at_once(wait, drop)
    assert_holds(target, 99)


def test_each_step_of_a_life_may_be_on_a_new_thread(engine):
    data = noise(4 * KIB)
    stream = on_a_new_thread(dm.Stream, engine)
    pool = on_a_new_thread(lambda: dm.Pool(engine, max_poolable=0))
    cycle = [on_a_new_thread(lambda: engine.allocate(data.nbytes, pool=pool))]
    cycle.append(cycle)
    on_a_new_thread(stream.copy, cycle[0], data)
    on_a_new_thread(on_a_new_thread(stream.record).wait)
    on_a_new_thread(assert_holds, cycle[0], data)
    del cycle
    on_a_new_thread(gc.collect)
    on_a_new_thread(stream.close)
    on_a_new_thread(engine.trim)
    assert pool.stats().reserved == 0


@pytest.mark.parametrize("in_cycles", [False, True], ids=["one by one", "in cycles"])
def test_objects_die_in_any_order(device_name, in_cycles):
    data = noise(4 * KIB)
    for seed in range(4 * SCALE):
        engine = dm.Engine(device_name)
        stream, pool = dm.Stream(engine), dm.Pool(engine)
        storage = engine.allocate(data.nbytes, stream=stream, pool=pool)
        source = store(engine, data, "host")
        stream.copy(storage, source)
        mapping = source.map(access="read")
        survivors = storage.view(np.uint8), mapping.array[1:]
        objects = [engine, stream, pool, storage, source, mapping, stream.record(), storage.clone()]
        del engine, stream, pool, storage, source, mapping
        rng = random.Random(seed)
        rng.shuffle(objects)
        while objects:
            dying = [objects.pop()]
            if in_cycles:
                dying.append(dying)
            elif hasattr(dying[0], "close") and rng.random() < 0.5:
                dying[0].close()
            del dying
        gc.collect()
        assert_same(survivors[0].download(), data)
        assert_same(survivors[1], data[1:])


def churn(engine, rounds):
    small, large = noise(16 * KIB), noise(12 * MIB)
    for turn in range(rounds):
        with dm.Stream(engine) as stream, dm.Pool(engine, min_slab=64 * KIB) as pool:
            view = engine.upload(small.reshape(64, -1), stream=stream, pool=pool)
            other = engine.allocate(small.nbytes + turn).sub_storage(turn, small.nbytes)
            stream.copy(other, view)
            stream.copy(view, engine.wrap(small.copy()))
            engine.service_stream.wait_for(stream.record())
            with view.map_rows([1, 7, 9, 20, 33]) as rows:
                rows += 1
            view.__dlpack__()
            assert_holds(other, small)
        if turn % 50 == 0:
            assert_same(engine.upload(large).download(), large)


def is_ours(module):
    return str(module).startswith("dnnl_mem.") and not module.startswith("dnnl_mem.drivers.")


def byte_set(engine):
    assert live_bytes(engine) == 0
    engine.trim()
    with open("/proc/self/statm") as file:
        resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {
        "descriptors": open_descriptors(),
        "threads": threading.active_count(),
        "objects": sum(is_ours(type(thing).__module__) for thing in gc.get_objects()),
        "blocks": sys.getallocatedblocks(),
        "resident": resident,
    }


def test_a_soak_leaves_memory_and_descriptors_flat(engine):
    churn(engine, 51)
    before = byte_set(engine)
    churn(engine, 150 * SCALE)
    after = byte_set(engine)
    # The pipeline's lanes start as they are needed, and a driver may cache a bounded amount.
    slack = {"descriptors": 0, "threads": 0, "objects": 40, "blocks": 5000, "resident": 64 * MIB}
    assert all(after[name] - before[name] <= slack[name] for name in slack), (before, after)


def test_threads_may_touch_host_memory_by_address_at_once():
    """With no GIL, slices of a shared memoryview would end by releasing it."""

    array = np.arange(16, dtype=np.uint8)
    address = host.address_of(array)

    def touch(_):
        for _ in range(200_000):
            host.bytes_at(address, 4)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(touch, range(2)))
    assert host.bytes_at(host.address_of(array), 4) == bytes([0, 1, 2, 3])
