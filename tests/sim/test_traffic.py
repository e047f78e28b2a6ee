"""Only the bytes that must move do, and only the calls that must be made are."""

import warnings

import numpy as np
import pytest

import dnnl_mem as dm
from tests.helpers import KIB, MIB, assert_holds, assert_same, noise, store
from tests.refusals import Scene, every_refusal
from tests.sim.helpers import watch

DIRECTIONS = {"read": (1, 0), "read_write": (1, 1), "discard": (0, 1)}


def expected_traffic(access, nbytes):
    return tuple(nbytes * moves for moves in DIRECTIONS[access])


@pytest.fixture
def table(sim_engine):
    view = sim_engine.upload(noise(256 * KIB).reshape(256, KIB))
    sim_engine.service_stream.wait()
    return view


@pytest.mark.parametrize("access", DIRECTIONS)
def test_a_map_moves_its_range_in_the_directions_it_needs(sim, table, access):
    for nbytes, mappable in ((1001, table.storage.sub_storage(77, 1001)), (3 * KIB, table[5:8])):
        with watch(sim) as traffic:
            mappable.map(access=access).unmap()
        assert traffic.moved == expected_traffic(access, nbytes)
        assert traffic.calls["copy"] == sum(DIRECTIONS[access])


@pytest.mark.parametrize("access", DIRECTIONS)
def test_a_strided_map_writes_only_its_elements(sim, table, access):
    with watch(sim) as traffic:
        table[::64].map(access=access).unmap()
    assert traffic.moved == expected_traffic(access, 4 * KIB)


@pytest.mark.parametrize("access", DIRECTIONS)
@pytest.mark.parametrize("kind", ["host", "shared"])
def test_host_accessible_memory_maps_with_no_copy(sim, sim_engine, kind, access):
    storage = sim_engine.allocate(MIB, kind)
    with watch(sim) as traffic, storage.map(access=access) as array:
        assert array.ctypes.data == storage.data_handle
    assert traffic.calls["copy"] == traffic.calls["allocate"] == 0


@pytest.mark.parametrize("nbytes", [4 * KIB, MIB + 1, 20 * MIB])
def test_warm_maps_and_transfers_allocate_nothing(sim, sim_engine, nbytes):
    storage, data = sim_engine.allocate(nbytes), noise(nbytes)

    def work():
        for access in DIRECTIONS:
            storage.map(access=access).unmap()
        sim_engine.service_stream.copy(storage, data)
        sim_engine.service_stream.copy(data, storage)

    work()
    work()
    with watch(sim) as traffic:
        work()
    assert traffic.calls["allocate"] == traffic.calls["free"] == traffic.calls["create_stream"] == 0


def test_a_second_unmap_makes_no_call(sim, table):
    mapping = table.map(access="read_write")
    mapping.unmap()
    with watch(sim) as traffic:
        mapping.unmap()
    assert not traffic.calls


def test_a_dropped_map_is_copied_back_once(sim, table):
    mapping = table.map(access="read_write")
    mapping.array[:] = 0
    with watch(sim) as traffic, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        del mapping
    assert len(caught) == 1
    assert traffic.moved == (0, 256 * KIB)
    assert_holds(table.storage, 0)


@pytest.mark.parametrize("nbytes", [1, 100_000, 21 * MIB + 5])
def test_an_array_crosses_the_link_once(sim, sim_engine, nbytes):
    with watch(sim) as up:
        view = sim_engine.upload(noise(nbytes))
    with watch(sim) as down:
        view.download()
    assert (up.moved, down.moved) == ((0, nbytes), (nbytes, 0))


def test_work_within_the_device_stays_there(sim, sim_engine, table):
    stream, target = sim_engine.service_stream, sim_engine.allocate(256 * KIB).view(np.uint8, (256, KIB))
    with watch(sim) as traffic:
        table.storage.copy()
        stream.copy(target, table)
        stream.copy(target[::2], table[1::2])
        stream.copy_rows(target, table, dst_rows=[9, 1], src_rows=[4, 200])
        stream.fill(target.storage, 1)
        stream.fill(target.storage.view(np.float32), 1.5)
    assert traffic.moved == (0, 0)


def test_a_wide_fill_sends_its_pattern_and_not_its_result(sim, sim_engine):
    storage = sim_engine.allocate(24 * MIB)
    with watch(sim) as traffic:
        sim_engine.service_stream.fill(storage, noise(24).tobytes())
    assert traffic.to_device <= MIB
    assert traffic.calls["copy"] + traffic.calls["fill"] <= 32


def test_aliases_make_no_call(sim, table):
    with watch(sim) as traffic:
        table.storage.clone().sub_storage(8, 800).view(np.float32, (-1, 4))[::2]
    assert not traffic.calls


def test_empty_things_make_no_call(sim, sim_engine, table):
    stream = sim_engine.service_stream
    with watch(sim) as traffic:
        for empty in (sim_engine.allocate(0), table.storage.sub_storage(256 * KIB, 0)):
            empty.map().unmap()
            stream.copy(empty, empty.copy())
            stream.fill(empty.clone(), 1)
            empty.view(np.float32).download()
            empty.close()
        table.map_rows([], access="read_write").unmap()
    assert not {"allocate", "free", "copy", "fill"} & traffic.calls.keys()
    with watch(sim) as traffic:
        sim_engine.allocate(0).close()
    assert not traffic.calls


@pytest.mark.parametrize("access", DIRECTIONS)
def test_only_the_mapped_rows_move_behind_one_wait(sim, table, access):
    indices = np.arange(0, 200, 2)[::-1]
    table.map_rows(indices, access="read").unmap()
    with watch(sim) as traffic:
        table.map_rows(indices, access=access).unmap()
    assert traffic.moved == expected_traffic(access, 100 * KIB)
    assert traffic.waits <= sum(DIRECTIONS[access])


def test_neighbouring_rows_merge_into_one_copy(sim, sim_engine, table):
    indices = [*range(10, 50), *range(100, 140), 7]
    packed = sim_engine.allocate(81 * KIB).view(np.uint8, (81, KIB))
    host = np.empty((81, KIB), np.uint8)
    for move in (
        lambda: table.map_rows(indices, access="read").unmap(),
        lambda: sim_engine.service_stream.copy_rows(packed, table, src_rows=indices),
        lambda: sim_engine.service_stream.copy_rows(host, table, src_rows=indices),
        lambda: sim_engine.service_stream.copy_rows(table, host, dst_rows=indices),
    ):
        with watch(sim) as traffic:
            move()
        assert traffic.calls["copy"] == 3
        assert sum(traffic.moved) <= 81 * KIB


def test_a_pin_is_registered_once_and_copied_with_no_staging(sim, sim_engine):
    buffer, target = noise(3 * MIB), sim_engine.allocate(3 * MIB)
    with watch(sim) as pinning:
        first, second, inner = sim_engine.pin(buffer), sim_engine.pin(buffer), sim_engine.pin(buffer[9:99])
        first.close()
        sim_engine.service_stream.copy(target, second)
        sim_engine.service_stream.wait()
        second.close()
    assert (pinning.calls["register"], pinning.calls["copy"], pinning.calls["allocate"]) == (1, 1, 0)
    assert pinning.calls["unregister"] == 0
    with watch(sim) as releasing:
        inner.close()
    assert releasing.calls["unregister"] == 1


def test_peers_copy_directly(sim, sim_engine, table):
    with dm.Engine(sim) as peer, peer.allocate(256 * KIB) as target:
        with watch(sim) as traffic:
            peer.service_stream.copy(target, table)
        assert (traffic.moved, traffic.calls["copy"]) == ((0, 0), 1)
        assert_holds(target, noise(256 * KIB))


def test_strangers_copy_through_the_host(sim, sim_engine, table):
    with dm.Engine("sim") as stranger, stranger.allocate(256 * KIB) as target:
        with watch(sim) as traffic:
            sim_engine.service_stream.copy(target, table)
        assert traffic.moved == (256 * KIB, 0)
        assert_same(target.view(np.uint8).download(), noise(256 * KIB))


@every_refusal
def test_a_bad_call_never_reaches_the_driver(sim, sim_engine, call, error, mention):
    scene = Scene(sim_engine)
    with watch(sim) as traffic:
        scene.assert_refused(call, error, mention)
    assert not traffic.calls


def test_a_conflict_never_reaches_the_driver(sim, sim_engine):
    storage, other = store(sim_engine, noise(64)), sim_engine.allocate(64)
    stream = sim_engine.service_stream
    with storage.map(), watch(sim) as traffic:
        for touch in (
            storage.map,
            storage.copy,
            lambda: stream.fill(storage, b"12345678"),
            lambda: stream.copy(other, storage),
            lambda: stream.copy(storage, bytes(64)),
        ):
            with pytest.raises(dm.MapError):
                touch()
    assert not traffic.calls


def test_an_unmap_copies_back_on_the_stream_that_it_is_given(sim, sim_engine):
    ran = []
    with dm.Stream(sim_engine) as named, dm.Stream(sim_engine) as maps:
        mapping = sim_engine.allocate(64).map(stream=maps)
        for stream in (named, maps):
            sim.launch(stream, lambda stream=stream: ran.append(stream))
        mapping.unmap(stream=named)
        assert ran == [named]
