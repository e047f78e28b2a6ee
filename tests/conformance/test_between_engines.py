"""Copies between two engines, of the same backend or of different ones."""

import numpy as np
import pytest

import dnnl_mem as dm
from tests.helpers import MIB, assert_holds, assert_same, every_kind, noise, store


@pytest.fixture(params=["same", "cpu", "sim"])
def other(request, device_name):
    with dm.Engine(device_name if request.param == "same" else request.param) as other:
        yield other


@pytest.mark.parametrize("other_kind", ["device", "host"])
@every_kind
def test_either_engine_copies_in_either_direction(engine, kind, other, other_kind):
    ours, theirs = engine.allocate(5003, kind), other.allocate(5003, other_kind)
    for stream in (engine.service_stream, other.service_stream):
        for seed, (dst, src) in enumerate([(ours, theirs), (theirs, ours)]):
            expected, data = noise(5003, seed + 2), noise(5003, seed)
            dst.engine.service_stream.copy(dst, expected)
            src.engine.service_stream.copy(src, data)
            stream.copy(dst.sub_storage(1, 5000), src.sub_storage(3, 5000))
            expected[1:5001] = data[3:]
            assert_holds(dst, expected)


def test_a_large_copy_there_and_back(engine, other):
    data = noise(27 * MIB + 7)
    ours, theirs = engine.upload(data), other.allocate(data.size)
    engine.service_stream.copy(theirs, ours)
    engine.service_stream.fill(ours, 0)
    engine.service_stream.copy(ours, theirs)
    other.service_stream.fill(theirs, 0)
    other.service_stream.wait()
    assert_same(ours.download(), data)


def test_the_copy_follows_work_on_both_engines(engine, other):
    ours, theirs = engine.allocate(MIB), other.allocate(MIB)
    with dm.Stream(other) as stream:
        engine.service_stream.fill(ours, 1)
        stream.fill(theirs, 2)
        engine.service_stream.copy(ours, theirs)
        assert_holds(ours, 2)


@pytest.mark.parametrize("kind", ["device", "host"])
def test_a_small_copy_follows_the_work_of_any_stream_on_its_destination(engine, other, kind):
    ours, theirs = store(engine, noise(64), kind), other.allocate(64)
    with dm.Stream(other) as stream:
        stream.fill(theirs, 2)
        engine.service_stream.copy(theirs, ours)
        assert_holds(theirs, noise(64))


def test_strided_views_cross(engine, other):
    values, expected = np.arange(48.0).reshape(6, 8), np.zeros((6, 4))
    target = engine.upload(expected)
    engine.service_stream.copy(target[::2], other.upload(values)[3:, ::2])
    expected[::2] = values[3:, ::2]
    assert_same(target.download(), expected)


def test_the_checks_cross_too(engine, other):
    ours, theirs = engine.allocate(64), store(other, noise(64))
    with pytest.raises(dm.InvalidArgumentError, match="float32"):
        engine.service_stream.copy(ours.view(np.int32), theirs.view(np.float32))
    with pytest.raises(dm.InvalidArgumentError, match="63"):
        engine.service_stream.copy(ours, theirs.sub_storage(0, 63))
    with theirs.map(access="read"), pytest.raises(dm.MapError):
        engine.service_stream.copy(theirs, ours)
    with theirs.map(), pytest.raises(dm.MapError):
        engine.service_stream.copy(ours, theirs)
    assert_holds(theirs, noise(64))


def test_nothing_else_mixes_engines(engine, other):
    ours, foreign = engine.allocate(64), other.service_stream
    with dm.Pool(other) as pool:
        for mix in (
            lambda: foreign.fill(ours, 0),
            lambda: ours.map(stream=foreign),
            lambda: ours.use_on(foreign),
            lambda: engine.allocate(64, stream=foreign),
            lambda: engine.allocate(64, pool=pool),
        ):
            with pytest.raises(dm.InvalidArgumentError, match="engine"):
                mix()
