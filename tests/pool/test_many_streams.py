"""Streams share a heap: idle memory serves any of them, and none waits for another until memory is short."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import dnnl_mem as dm
from benchmarks import crowds
from dnnl_mem.pool.reuse import Reuse
from dnnl_mem.runtime import backlog
from dnnl_mem.testing import SimulatedDevice
from tests.conftest import check_simulated_device
from tests.helpers import KIB, MIB, assert_holds
from tests.sim.helpers import launch_fill, watch


@pytest.mark.parametrize("closing", [False, True], ids=["open", "closed"])
def test_a_full_device_still_has_the_gaps_of_other_streams(closing):
    sim = SimulatedDevice(8 * MIB)
    with dm.Engine(sim) as engine:
        streams, storages = [], []
        for number in range(40):
            streams.append(dm.Stream(engine))
            storages.append(engine.allocate(64, stream=streams[-1]))
            streams[-1].fill(storages[-1], number)
            if closing:
                streams[-1].close()
        assert [storage.view(np.uint8).download().tolist() for storage in storages] == [
            [n] * 64 for n in range(40)
        ]
        del streams, storages
    check_simulated_device(sim)


def test_a_gap_is_reused_only_after_its_last_user():
    sim = SimulatedDevice(2 * MIB)
    with dm.Engine(sim) as engine, dm.Stream(engine) as other:
        anchor, previous, _rest = engine.allocate(64), engine.allocate(64), engine.allocate(2 * MIB - 512)
        engine.service_stream.fill(previous, 1)
        previous.close()
        gap = engine.allocate(64, stream=other)
        other.fill(gap, 2)
        other.wait()
        assert gap.data_handle == anchor.data_handle + 256
        assert (gap.view(np.uint8).download() == 2).all()


def test_a_small_limit_serves_every_kind(sim_engine):
    with dm.Pool(sim_engine, limit=4 * MIB) as pool:
        storages = [sim_engine.allocate(64, kind, pool=pool) for kind in ("device", "host", "shared")]
    assert [storage.kind for storage in storages] == ["device", "host", "shared"]


def test_a_thousand_streams_do_not_use_up_the_address_space():
    with dm.Engine(SimulatedDevice(80 << 30, poison=False)) as engine:
        streams = [dm.Stream(engine) for _ in range(1000)]
        assert len({engine.allocate(64, stream=stream).data_handle for stream in streams}) == 1000


def test_a_gap_belongs_to_the_stream_that_asked_for_it():
    with dm.Engine(SimulatedDevice(2 * MIB)) as engine, dm.Stream(engine) as other:
        anchor = engine.allocate(64, stream=other)
        gap = engine.upload(np.ones(64, np.uint8))
        engine.service_stream.fill(gap, 2)
        engine.service_stream.wait()
        assert gap.storage.data_handle == anchor.data_handle + 256
        assert (gap.download() == 2).all()
        assert {block.stream for block in engine.snapshot()} == {other.native, engine.service_stream.native}


@pytest.mark.slow
@pytest.mark.parametrize("workload", crowds.WORKLOADS, ids=lambda workload: workload.__name__)
def test_eight_streams_waste_little(workload, virtual_memory):
    assert crowds.waste_on_streams(workload, 8, virtual_memory=virtual_memory) <= 1.3


def test_what_dropped_streams_leave_is_adopted(open_sim, virtual_memory):
    _, engine = open_sim(virtual_memory=virtual_memory)
    survivors = [engine.allocate(256, stream=dm.Stream(engine)) for _ in range(1000)]
    assert engine.stats().requested == 256 * len(survivors)
    assert engine.stats().reserved <= 2 * MIB


def test_an_idle_streams_memory_serves_another(open_sim, virtual_memory):
    _, engine = open_sim(virtual_memory=virtual_memory)
    for stream in [dm.Stream(engine) for _ in range(8)]:
        with engine.allocate(32 * MIB, stream=stream) as storage:
            stream.fill(storage, 1)
        stream.wait()
    assert engine.stats().peak_reserved < 64 * MIB


@pytest.mark.parametrize("closing", [False, True], ids=["open", "closed"])
def test_a_busy_stream_keeps_what_it_freed_and_holds_up_no_other(open_sim, virtual_memory, closing):
    sim, engine = open_sim(virtual_memory=virtual_memory)
    busy, other = dm.Stream(engine), dm.Stream(engine)
    with sim.hold(busy):
        with engine.allocate(4 * MIB, stream=busy) as first:
            launch_fill(sim, busy, first, 1)
            taken = range(first.data_handle, first.data_handle + first.nbytes)
        if closing:
            del busy, first
        with watch(sim) as traffic:
            storages = [engine.allocate(MIB, stream=other) for _ in range(20)]
        assert not any(storage.data_handle in taken for storage in storages)
        assert "wait_event" not in traffic.calls
        other.fill(storages[0], 2)
        other.wait()


def test_a_stream_that_is_never_idle_still_passes_memory_on():
    assert crowds.waste_on_streams(crowds.growing_caches, 4, steps=400, lag=2) < 1.5


KEYWORDS = {
    "stream": lambda engine: {"stream": dm.Stream(engine)},
    "pool": lambda engine: {"pool": dm.Pool(engine)},
    "tag": lambda _: {"tag": "weights"},
    "alignment": lambda _: {"alignment": 512},
}


@pytest.mark.parametrize("name", KEYWORDS)
def test_a_keyword_holds_for_a_cached_block_and_not_for_the_next(sim_engine, name):
    keywords, _odd = KEYWORDS[name](sim_engine), sim_engine.allocate(256)
    for given in (keywords, keywords, {}, {}, keywords):
        with sim_engine.allocate(KIB, **given) as storage:
            (block,) = (each for each in sim_engine.snapshot() if each.nbytes == KIB)
            assert block.tag == given.get("tag")
            assert block.stream == given.get("stream", sim_engine.service_stream).native
            assert sim_engine.pointer_info(storage.data_handle).pool is given.get(
                "pool", sim_engine.default_pool
            )
            assert storage.data_handle % given.get("alignment", 64) == 0


@pytest.mark.parametrize("name", ["stream", "pool"])
def test_a_cached_block_does_not_serve_what_has_closed_or_is_foreign(sim_engine, name):
    keywords = KEYWORDS[name](sim_engine)
    sim_engine.allocate(KIB, **keywords)
    with dm.Engine("cpu") as other, pytest.raises(dm.InvalidArgumentError):
        other.allocate(KIB, **keywords)
    keywords[name].close()
    with pytest.raises(dm.InvalidArgumentError, match="closed"):
        sim_engine.allocate(KIB, **keywords)


def test_closing_a_pool_during_an_allocation_hands_out_no_busy_memory(sim, sim_engine, monkeypatch):
    pool, busy = dm.Pool(sim_engine), dm.Stream(sim_engine)
    anchor = sim_engine.allocate(64, pool=pool)
    dropped = sim_engine.allocate(2 * MIB, pool=pool, stream=busy)
    address = dropped.data_handle
    with sim.hold(busy):
        busy.fill(dropped, 1)
        del dropped
        # What another thread's `close` does first, at the point where the allocation looks further afield.
        monkeypatch.setattr(backlog, "reap", pool._state.retire)
        taken = sim_engine.allocate(2 * MIB, pool=pool)
        monkeypatch.undo()
    assert abs(taken.data_handle - address) >= 2 * MIB
    del anchor


def test_a_refusal_does_not_make_the_next_allocation_wait_for_other_streams(sim, sim_engine):
    pool, busy = dm.Pool(sim_engine, limit=64 * MIB), dm.Stream(sim_engine)
    kept = [sim_engine.allocate(24 * MIB, pool=pool, stream=stream) for stream in (busy, None)]
    (heap,) = pool._state.heaps
    origin = pool._state.origin(dm.Kind.DEVICE, sim_engine.service_stream._queue)
    with pytest.raises(dm.OutOfMemoryError):
        heap.allocate(origin, origin.cache, 32 * MIB, 64)
    with ThreadPoolExecutor(1) as thread, sim.hold(busy):
        busy.fill(kept[0], 1)
        assert thread.submit(sim_engine.allocate, MIB, pool=pool).result(timeout=10).nbytes == MIB


def test_after_ctrl_c_what_a_busy_stream_freed_is_not_reused_until_it_has_finished(open_sim, virtual_memory):
    sim, engine = open_sim(virtual_memory=virtual_memory)
    busy, other = dm.Stream(engine), dm.Stream(engine)
    # The first stream becomes the primary, so that what `busy` frees goes into its own cache.
    _anchor = engine.allocate(2 * MIB, stream=other)
    dropped = engine.allocate(2 * MIB, stream=busy)
    address = dropped.data_handle
    # The simulated stream runs this only when it is waited for.
    launch_fill(sim, busy, dropped, 1)
    del dropped
    # The heap then repairs its tables, and forgets which stream freed which memory.
    with mock.patch.object(Reuse, "take", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        engine.allocate(MIB, stream=busy)
    taken = engine.allocate(2 * MIB, stream=other)
    assert taken.data_handle == address
    other.fill(taken, 2)
    other.wait()
    busy.wait()
    assert_holds(taken, 2)


def test_a_trim_that_waits_for_one_stream_holds_up_no_other(sim, sim_engine):
    busy = dm.Stream(sim_engine)
    kept = sim_engine.allocate(64)
    dropped = sim_engine.allocate(4 * MIB, stream=busy)
    with ThreadPoolExecutor(2) as threads:
        with sim.hold(busy):
            busy.fill(dropped, 1)
            del dropped
            polls = sim.calls["synchronize"]
            trim = threads.submit(sim_engine.trim)
            while sim.calls["synchronize"] < polls + 6:
                time.sleep(0.01)
            assert threads.submit(sim_engine.allocate, 256).result(timeout=10).nbytes == 256
            assert not trim.done()
        trim.result()
    assert sim_engine.stats().reserved < sim_engine.stats().peak_reserved
    del kept
