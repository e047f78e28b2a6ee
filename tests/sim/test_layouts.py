"""Strided work on a device with a kernel, with only a two-dimensional copy, and with neither."""

import random

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers import ghosts
from dnnl_mem.layout import geometry
from dnnl_mem.testing import SimulatedDevice
from tests.conformance.test_assignments import assign_at_random
from tests.conformance.test_layouts import move_at_random
from tests.conftest import checked_engine
from tests.helpers import MIB, assert_same, noise
from tests.sim.helpers import watch
from tests.stress.scale import small_thresholds
from tests.support import let_threads_release

ABILITIES = {
    "kernel": {},
    "2d": {"strided_kernel": False},
    "neither": {"strided_kernel": False, "copy_2d": False},
}
MATRIX = noise(MIB).view(np.uint32).reshape(512, 512)


@pytest.fixture(params=ABILITIES)
def ability(request):
    return request.param


@pytest.fixture
def sim(ability):
    return SimulatedDevice(**ABILITIES[ability])


@pytest.fixture
def sim_engine(request, sim):
    yield from checked_engine(request.node, sim)


@pytest.mark.parametrize("staging_limit", [0, 1 << 30])
def test_every_way_moves_what_numpy_would(sim, staging_limit):
    rng = random.Random(staging_limit)
    with dm.Engine(sim, staging_limit=staging_limit) as engine, small_thresholds():
        for _ in range(200):
            move_at_random(rng, engine)
    assert not sim._violations


@pytest.mark.parametrize("staging_limit", [0, 1 << 30])
def test_every_way_assigns_what_numpy_would(sim, staging_limit):
    rng = random.Random(staging_limit)
    with dm.Engine(sim, staging_limit=staging_limit) as engine, dm.Engine(sim) as other, small_thresholds():
        for _ in range(150):
            assign_at_random(rng, engine, other)
    assert not sim._violations
    assert not sim._races


@pytest.mark.parametrize("layout", [lambda a: a, lambda a: a[::-1, ::-1].T], ids=["packed", "permuted"])
def test_an_overlap_is_two_copies_that_do_not_block(sim, sim_engine, layout):
    view, stream, expected = sim_engine.upload(MATRIX), dm.Stream(sim_engine), MATRIX.copy()
    with watch(sim) as traffic, sim.hold(stream):
        stream.copy(layout(view[1:]), layout(view[:-1]))
    with sim.hold(stream):
        stream.copy_rows(view, view, dst_rows=[2, 1, 2], src_rows=[7, 2, 1])
    expected[1:] = MATRIX[:-1]
    expected[[1, 2]] = expected[[2, 1]]
    assert_same(view.download(), expected)
    assert (traffic.calls["copy"], traffic.moved) == (2, (0, 0))


@pytest.mark.parametrize("ability", ["kernel"])
def test_an_overlap_works_while_the_default_pool_sleeps(sim_engine):
    with dm.Pool(sim_engine) as pool:
        view = sim_engine.upload(MATRIX, pool=pool)
    sim_engine.default_pool.sleep()
    sim_engine.service_stream.copy(view, view.T)
    assert_same(view.download(), MATRIX.T)
    sim_engine.default_pool.wake()


@pytest.mark.parametrize("ability", ["kernel"])
def test_a_closed_engine_keeps_no_scratch(sim):
    with dm.Engine(sim) as engine:
        view, stream = engine.upload(MATRIX), dm.Stream(engine)
    held = sim.used_bytes("device")
    stream.copy(view, view.T)
    assert_same(view.download(), MATRIX.T)
    stream.wait()
    let_threads_release(lambda: sim.used_bytes("device") > held)
    assert sim.used_bytes("device") == held


@pytest.mark.parametrize("key", [np.s_[:, ::2], np.s_[::-3, 5::7], np.s_[:, :256], np.s_[:, 3]], ids=str)
def test_reading_takes_few_calls_whatever_the_device_has(sim, sim_engine, key):
    view = sim_engine.upload(MATRIX)
    with watch(sim) as traffic:
        assert_same(view[key].download(), MATRIX[key])
        assert_same(view[key].T.copy().download(), MATRIX[key].T)
        with view.T[key].map(access="read") as mapped:
            assert_same(mapped, MATRIX.T[key])
    assert traffic.calls["copy"] <= 6


@pytest.mark.parametrize("ability", ["kernel", "2d"])
def test_writing_takes_few_calls_and_never_the_gaps(sim, sim_engine):
    view, stream, expected = sim_engine.upload(MATRIX), sim_engine.service_stream, MATRIX.copy()
    source = sim_engine.upload(MATRIX[:128])
    with watch(sim) as traffic, view[:, 3::4].map() as gaps:
        stream.copy(view[:, 0::4], MATRIX[:128].T)
        stream.copy(view[:, 1::4], source.T)
        stream.fill(view[:, 2::4], 0x01020304)
        gaps[...] = 9
    expected[:, 0::4] = expected[:, 1::4] = MATRIX[:128].T
    expected[:, 2::4], expected[:, 3::4] = 0x01020304, 9
    assert_same(view.download(), expected)
    assert traffic.calls["copy"] + traffic.calls["fill"] <= 7
    assert traffic.to_device <= MATRIX.nbytes


def test_a_write_queued_before_the_gaps_change_leaves_them_changed(sim, sim_engine):
    view, late = sim_engine.upload(MATRIX[:16, :16]), dm.Stream(sim_engine)
    with sim.hold(late):
        late.copy(view[:, ::2], np.zeros((16, 8), np.uint32))
        sim_engine.service_stream.fill(view[:, 1::2], 7)
        sim_engine.service_stream.wait()
    assert_same(view.download(), np.tile([0, 7], (16, 8)))


def test_far_apart_runs_are_not_read_with_their_gaps(sim, sim_engine):
    view = sim_engine.empty((16, MIB), np.uint8)
    with watch(sim) as traffic:
        view[:, 5:9].download()
    assert traffic.to_host == 64


@pytest.mark.parametrize("ability", ["kernel"])
def test_with_a_kernel_strided_work_is_one_call_that_does_not_block(sim, sim_engine):
    view, stream = sim_engine.upload(MATRIX), sim_engine.service_stream
    other = sim_engine.empty((512, 512), np.uint32)
    with watch(sim) as traffic, sim.hold(stream):
        stream.copy(other, view.T)
        stream.fill(view.view(np.float64)[:, ::2], 1.5)
    assert (traffic.calls["copy"], traffic.calls["fill"], traffic.moved) == (1, 1, (0, 0))


@pytest.mark.parametrize("ability", ["kernel"])
def test_an_overlap_too_hard_for_one_try_is_still_exact(ability, monkeypatch):
    monkeypatch.setattr(ghosts, "_MOST_STEPS", 1)
    rng, answers = random.Random(0), set()
    for _ in range(300):
        first, second = (
            geometry.ghost(
                4096 + rng.randrange(64), 1, (4, 5, 3), tuple(rng.randrange(1, 200) for _ in "abc")
            )
            for _ in range(2)
        )
        answers.add(answer := np.shares_memory(first, second))
        assert ghosts.share_bytes(first, second) == answer
    assert answers == {True, False}


@pytest.mark.parametrize("layout", [lambda a: a[:, ::-1], lambda a: a.T, lambda a: a[::-1, ::-1].T])
def test_strided_rows_take_no_more_calls_than_there_are_rows(sim, sim_engine, layout):
    table, packed = layout(sim_engine.upload(MATRIX)), sim_engine.empty((100, 512), np.uint32)
    rows = list(range(0, 500, 5))
    with watch(sim) as traffic:
        sim_engine.service_stream.copy_rows(packed, table, src_rows=rows)
        with table.map_rows(rows, access="read") as mapped:
            assert_same(mapped, layout(MATRIX)[rows])
    assert_same(packed.download(), layout(MATRIX)[rows])
    assert traffic.calls["copy"] <= 2 * len(rows) + 1
