"""Mapping a storage into a NumPy array, and what becomes of the array afterwards."""

import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dnnl_mem as dm
from tests.helpers import (
    MIB,
    assert_holds,
    assert_same,
    every_kind,
    live_bytes,
    noise,
    store,
)


@pytest.mark.parametrize("nbytes", [1, 4097, 300_001])
@every_kind
def test_edits_land(engine, kind, nbytes):
    data = noise(nbytes)
    storage = store(engine, data, kind)
    with storage.map() as array:
        assert (type(array), array.dtype) == (np.ndarray, np.uint8)
        assert_same(array, data)
        array[::2] += 1
    data[::2] += 1
    assert_holds(storage, data)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [(None, (24,)), (24, (24,)), (-1, (24,)), ((2, 3, 4), (2, 3, 4)), ([4, 6], (4, 6)), ((2, -1), (2, 12))],
)
def test_a_map_has_the_type_and_shape_asked_for(engine, shape, expected):
    values = np.arange(24, dtype=np.float32)
    with store(engine, values).map(np.float32, shape) as array:
        assert array.dtype == np.float32
        assert array.flags.c_contiguous
        assert array.flags.aligned
        assert_same(array, values.reshape(expected))


def test_a_scalar_maps(engine):
    storage = engine.allocate(8)
    with storage.map("float64", (), access="discard") as array:
        array[()] = 2.5
    assert_holds(storage, np.float64(2.5).tobytes())


@every_kind
def test_a_read_map_cannot_be_written(engine, kind):
    with engine.allocate(64, kind).map(access="read") as array, pytest.raises(ValueError, match="read-only"):
        array[0] = 1


def test_host_memory_maps_in_place(engine):
    part = engine.allocate(4096, "host").sub_storage(24, 100)
    for access in ("read", "read_write", "discard"):
        with part.map(access=access) as array:
            assert array.ctypes.data == part.data_handle


def test_write_access_explains_the_two_choices(engine):
    with pytest.raises(dm.InvalidArgumentError, match=r"(?s)(?=.*read_write)(?=.*discard)"):
        engine.allocate(64).map(access="write")


@every_kind
def test_a_map_sees_work_on_every_stream(engine, kind):
    storage = engine.allocate(3000, kind)
    with dm.Stream(engine) as first, dm.Stream(engine) as second, dm.Stream(engine) as third:
        first.fill(storage.sub_storage(0, 1000), 1)
        second.fill(storage.sub_storage(1000, 1000), 2)
        engine.service_stream.copy(storage.sub_storage(2000, 1000), np.full(1000, 3, np.uint8))
        with storage.map(access="read", stream=third) as array:
            assert_same(array, np.repeat([1, 2, 3], 1000))


@every_kind
def test_an_unmapped_edit_is_seen_on_every_stream(engine, kind):
    storage, target = engine.allocate(5000, kind), engine.allocate(5000)
    with dm.Stream(engine) as stream:
        with storage.map(access="discard") as array:
            array[:] = 6
        stream.copy(target, storage)
        assert_holds(target, 6)


@every_kind
def test_a_writing_map_waits_for_queued_readers(engine, kind):
    source, target = store(engine, noise(5000), kind), engine.allocate(5000)
    with dm.Stream(engine) as stream:
        stream.copy(target, source)
        with source.map(access="discard") as array:
            array[:] = 0
        assert_holds(target, noise(5000))
    assert_holds(source, 0)


@every_kind
def test_a_body_that_raises_still_writes_back(engine, kind):
    storage = store(engine, np.zeros(64, np.uint8), kind)
    with pytest.raises(KeyError), storage.map() as array:
        array[:] = 7
        raise KeyError
    assert_holds(storage, 7)


@pytest.mark.parametrize("access", ["read", "discard"])
def test_a_body_that_raises_ends_the_map(engine, access):
    with pytest.raises(KeyError), engine.allocate(64).map(access=access):
        raise KeyError
    assert not engine.map_manager.mappings()


@every_kind
def test_a_second_unmap_writes_nothing(engine, kind):
    storage = engine.allocate(64, kind)
    mapping = storage.map(access="discard")
    array = mapping.array
    array[:] = 1
    mapping.unmap()
    engine.service_stream.fill(storage, 2)
    mapping.unmap()
    assert_holds(storage, 2)
    assert not array.flags.writeable
    with pytest.raises(dm.MapError):
        _ = mapping.array


def test_unmapping_inside_the_with_block(engine):
    storage = engine.allocate(64)
    with storage.map(access="discard") as array:
        array[:] = 1
        engine.map_manager.unmap(array)
        engine.service_stream.fill(storage, 2)
    assert_holds(storage, 2)


def test_the_manager_lists_open_mappings(engine):
    storage = engine.allocate(64)
    first, second = storage.map(access="read"), storage.map(access="read")
    assert set(engine.map_manager.mappings()) == {first, second}
    engine.map_manager.unmap(second.array)
    assert list(engine.map_manager.mappings()) == [first]
    first.unmap()
    assert not engine.map_manager.mappings()


@every_kind
def test_the_array_alone_is_enough_to_unmap(engine, kind):
    storage = engine.allocate(64, kind)
    array = storage.map(np.int32, (4, 4), access="discard").array
    gc.collect()
    assert len(engine.map_manager.mappings()) == 1
    array[:] = -1
    engine.map_manager.unmap(array)
    assert_holds(storage, 255)
    with pytest.raises(dm.MapError):
        engine.map_manager.unmap(array)


@pytest.mark.parametrize("access", ["read_write", "discard"])
@pytest.mark.parametrize("by_array", [False, True])
@every_kind
def test_the_edits_may_go_back_on_another_stream(engine, kind, access, by_array):
    storage = engine.allocate(64, kind)
    with dm.Stream(engine) as stream:
        engine.service_stream.fill(storage, 1)
        mapping = storage.map(access=access)
        mapping.array[:] = 2
        engine.map_manager.unmap(mapping.array, stream=stream) if by_array else mapping.unmap(stream=stream)
    assert engine.map_manager.mappings() == []
    assert_holds(storage, 2)


def test_an_unfit_stream_leaves_the_map_open_with_its_edits(engine):
    storage, closed = engine.allocate(64), dm.Stream(engine)
    closed.close()
    mapping = storage.map()
    mapping.array[:] = 2
    with dm.Engine("cpu") as other:
        for stream, error in ((0, TypeError), (closed, ValueError), (other.service_stream, ValueError)):
            with pytest.raises(error, match="tream"):
                mapping.unmap(stream=stream)
    mapping.unmap()
    assert_holds(storage, 2)


def test_unmapping_none_does_nothing(engine):
    with engine.allocate(64).map():
        engine.map_manager.unmap(None)
        assert len(engine.map_manager.mappings()) == 1


def test_unmapping_the_wrong_array_leaves_the_map_open(engine):
    storage = engine.allocate(64)
    array = storage.map(access="discard").array
    array[:] = 8
    for wrong in (array.copy(), array[1:], array[:32], np.zeros(3)):
        with pytest.raises(dm.MapError):
            engine.map_manager.unmap(wrong)
    engine.map_manager.unmap(array)
    assert_holds(storage, 8)


def test_another_thread_may_unmap(engine):
    storage = engine.allocate(64)
    mapping = storage.map(access="discard")
    mapping.array[:] = 4
    with ThreadPoolExecutor(1) as thread:
        thread.submit(mapping.unmap).result()
    assert_holds(storage, 4)


def test_closing_a_mapped_storage_loses_no_edit(engine):
    storage = engine.allocate(64)
    clone = storage.clone()
    with storage.map(access="discard") as array:
        storage.close()
        array[:] = 4
    assert_holds(clone, 4)


@pytest.mark.parametrize("keep", [lambda array: array[100:], memoryview], ids=["slice", "memoryview"])
@every_kind
def test_a_stale_array_never_reaches_other_memory(engine, kind, keep):
    with engine.allocate(4096, kind) as storage, storage.map(access="discard") as array:
        stale = keep(array)
    del storage, array
    engine.trim()

    others = [store(engine, noise(4096), other) for other in (kind, "host", "device")]
    with others[2].map() as staged:
        np.asarray(stale)[:] = 0xEE
        assert_same(staged, noise(4096))
    for other in others:
        assert_holds(other, noise(4096))
    assert (np.asarray(stale) == 0xEE).all()


@pytest.mark.parametrize("access", ["read_write", "discard"])
@every_kind
def test_dropping_an_open_writing_map_warns(engine, kind, access):
    storage = engine.allocate(64, kind)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        piece = storage.map(access=access).array[8:]
        assert not caught
        del piece
    assert [warning.category for warning in caught] == [dm.UnmappedWarning]
    assert not engine.map_manager.mappings()
    engine.service_stream.fill(storage, 1)
    assert_holds(storage, 1)


def test_dropping_an_open_read_map_ends_it_quietly(engine):
    storage = engine.allocate(64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        storage.map(access="read")
        gc.collect()
    assert not caught
    engine.service_stream.fill(storage, 1)
    engine.service_stream.wait()
    del storage
    assert live_bytes(engine) == 0


def test_a_map_may_exceed_the_staging_limit(device_name):
    data = noise(21 * MIB + 13)
    with dm.Engine(device_name, staging_limit=4 * MIB) as engine, store(engine, data) as storage:
        with storage.map() as array:
            assert_same(array, data)
            np.invert(array, out=array)
        assert_holds(storage, ~data)


def test_open_maps_may_together_exceed_the_staging_limit(device_name):
    with dm.Engine(device_name, staging_limit=2 * MIB) as engine:
        storages = [engine.allocate(300_001) for _ in range(24)]
        mappings = [storage.map(access="discard") for storage in storages]
        for value, mapping in enumerate(mappings):
            mapping.array[:] = value
        for mapping in reversed(mappings):
            mapping.unmap()
        for value, storage in enumerate(storages):
            assert_holds(storage, value)
