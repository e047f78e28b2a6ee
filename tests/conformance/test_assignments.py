"""A copy gives what NumPy's assignment gives: with overlaps, repeated rows and broadcasting."""

import math
import random

import numpy as np
import pytest

import dnnl_mem as dm
from tests.conftest import RIG
from tests.helpers import MIB, assert_holds, assert_same, every_kind, noise, offers, store
from tests.layouts import DTYPES, random_shape, random_strides
from tests.stress.scale import small_thresholds


def can_be_array(storage):
    """Without hardware, Intel's driver moves no bytes when the host touches shared memory."""
    return storage.is_host_accessible and not (storage.kind == "shared" and str(RIG).startswith("intel"))


def random_rows(rng, shape):
    """A shape and indices into it that give `shape`, or that shape itself and `None`."""
    if rng.random() < 0.4:
        return shape, None
    axes, count = min(len(shape), rng.choice((0, 1, 1, 1, 1, 2))), rng.randint(1, 6)
    rows = np.array(rng.choices(range(-count, count), k=math.prod(shape[:axes])), int)
    return (count, *shape[axes:]), rows.reshape(shape[:axes])


def narrowed(rng, shape):
    """A shape that broadcasts to `shape`."""
    kept = [rng.choice((1, extent)) for extent in shape[rng.randint(0, len(shape)) :]]
    return (1,) * rng.choice((0, 0, 1, 2)) + tuple(kept)


def assign_at_random(rng, engine, other):
    """One assignment within one storage, which each side reaches as a view, an alias or a plain array."""
    shape, dtype = random_shape(rng, 60), np.dtype(rng.choice(DTYPES))
    (dst_shape, dst_rows), (src_shape, src_rows) = (
        random_rows(rng, each) for each in (shape, narrowed(rng, shape) if rng.random() < 0.4 else shape)
    )
    places = [random_strides(rng, each, dtype.itemsize) for each in (dst_shape, src_shape)]
    memory = noise(max(nbytes for _, _, nbytes in places), rng.randrange(1000)).copy()
    kind = rng.choice(["device"] * 3 + [None, "host"] + ["shared"] * offers(engine, "shared"))
    storage = engine.wrap(memory.copy()) if kind is None else store(engine, memory, kind)

    def side(shape, place, ways):
        strides, offset, _ = place
        typed, way = dtype.newbyteorder(rng.choice("=======S")), rng.choice(ways)
        if way == "array":
            ours = np.ndarray(shape, typed, np.asarray(storage), offset, strides)
        else:
            whole = storage
            if way == "alias":
                accessible = storage.is_host_accessible
                whole = other.wrap(
                    storage.data_handle, len(memory), owner=storage, host_accessible=accessible
                )
            ours = whole.view(typed, shape, strides=strides, offset=offset)
        return ours, np.ndarray(shape, typed, memory, offset, strides)

    ways = ["view"] * 3 + ["alias"] + ["array"] * can_be_array(storage)
    (dst, to), (src, source) = side(dst_shape, places[0], ways), side(src_shape, places[1], ways)
    stream = rng.choice([each.engine for each in (dst, src) if hasattr(each, "engine")] or [engine])
    if dst_rows is None and src_rows is None and dst_shape == src_shape:
        stream.service_stream.copy(dst, src)
    else:
        stream.service_stream.copy_rows(dst, src, dst_rows=dst_rows, src_rows=src_rows)
    values = np.empty(shape, dtype)
    values[...] = source[... if src_rows is None else src_rows]
    to[... if dst_rows is None else dst_rows] = values
    assert_holds(storage, memory)


@pytest.fixture
def other(engine, device_name):
    """Another engine in the same context."""
    device = dm.testing.device_of(engine) if device_name == "sim" else device_name
    with dm.Engine(device, share_context=engine) as other:
        yield other


@pytest.mark.parametrize("seed", range(4))
def test_any_assignment_within_one_storage_gives_what_numpy_gives(engine, other, seed):
    rng = random.Random(seed)
    for _ in range(40):
        assign_at_random(rng, engine, other)


@every_kind
def test_rows_swap_and_the_last_of_a_repeated_row_wins(engine, kind):
    view, stream = engine.upload(np.arange(6), kind), engine.service_stream
    stream.copy_rows(view, view, dst_rows=[2, 1], src_rows=[1, 2])
    assert view.download().tolist() == [0, 2, 1, 3, 4, 5]
    stream.copy_rows(view, np.arange(10, 16), dst_rows=[0, 5, 0, -1, 3, 0])
    assert view.download().tolist() == [15, 2, 1, 14, 4, 13]
    with view.map_rows([4, 1, 4, 4, 1], access="discard") as rows:
        rows[:] = [20, 21, 22, 23, 24]
    assert view.download().tolist() == [15, 24, 1, 14, 23, 13]


OVERLAPS = {
    "forwards": lambda a: (a[1:], a[:-1]),
    "backwards": lambda a: (a[:-1], a[1:]),
    "itself": lambda a: (a, a),
    "transposed": lambda a: (a, a.T),
    "spread out": lambda a: (a.reshape(-1)[::2], a.reshape(-1)[: a.size // 2]),
    "one of its rows": lambda a: (a, a[3]),
}


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_an_overlap_larger_than_any_buffer(engine, overlap):
    values = noise(MIB // 4).view("V64").reshape(64, 64)
    to, source = OVERLAPS[overlap](expected := values.copy())
    to[...] = source.copy()
    stream = engine.service_stream
    for kind in ["device", "host"] + ["shared"] * offers(engine, "shared"):
        for ways in ["vv"] + ["va", "av", "aa"] * can_be_array(engine.allocate(1, kind)):
            view = engine.upload(values, kind)
            dst, src = (OVERLAPS[overlap](view if way == "v" else np.asarray(view)) for way in ways)
            with small_thresholds():
                (stream.copy if to.shape == source.shape else stream.copy_rows)(dst[0], src[1])
            assert_same(view.download(), expected)


def test_storages_overlap_as_bytes(engine):
    storage = store(engine, data := noise(96))
    engine.service_stream.copy(storage.sub_storage(0, 48), storage.clone().sub_storage(47, 48))
    engine.service_stream.copy(storage.sub_storage(50, 40).view("u4"), storage.sub_storage(48, 40))
    assert_holds(storage, np.concatenate([data[47:95], data[48:50], data[48:88], data[90:]]))


def test_an_empty_destination_takes_any_source_that_broadcasts(engine):
    view, stream = engine.upload(np.arange(12).reshape(4, 3)), engine.service_stream
    stream.copy_rows(view[:0], view[1])
    stream.copy_rows(view, view, dst_rows=np.zeros((2, 0), int), src_rows=[1])
    stream.copy_rows(view, view, dst_rows=np.zeros((2, 0), int), src_rows=[])
    assert_same(view.download(), np.arange(12).reshape(4, 3))


def test_an_overlap_needs_no_room_in_its_own_pool(engine):
    with dm.Pool(engine, limit=7 * MIB) as pool:
        view = engine.upload(data := noise(4 * MIB), pool=pool)
        engine.service_stream.copy(view[1:], view[:-1])
        assert_same(view[1:].download(), data[:-1])
