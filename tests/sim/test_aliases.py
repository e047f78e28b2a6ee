"""Every alias counts: a second loan, a second engine, and a framework that reads a mapped array."""

import copy
import weakref

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers.sim.driver import SimDriver
from dnnl_mem.pool.heap import Heap
from dnnl_mem.pool.origin import PoolOrigin
from tests.helpers import KIB, MIB, assert_holds, live_bytes
from tests.sim.helpers import launch_fill


class Owner:
    pass


@pytest.fixture
def second(sim, sim_engine):
    with dm.Engine(sim) as engine:
        yield engine


@pytest.fixture
def foreign(sim):
    """Another library on the device."""
    return SimDriver(sim)


@pytest.mark.parametrize("reader", ["its own", "declared", "declared while open"])
@pytest.mark.parametrize("next_use", ["upload", "discard", "other size", "other stream"])
def test_staging_is_not_reused_under_a_frameworks_read(sim, sim_engine, reader, next_use):
    view, seen = sim_engine.upload(np.full(KIB, 1, np.uint8)), []
    other, side = sim_engine.upload(np.full(KIB, 2, np.uint8)), dm.Stream(sim_engine)
    stream = sim_engine.service_stream if reader == "its own" else dm.Stream(sim_engine)
    sim_engine.trim()
    if reader == "declared":
        view.use_on(stream)
    with view.map(access="read") as array:
        if reader == "declared while open":
            view.use_on(stream)
        sim.launch(stream, lambda memory: seen.extend(memory[:KIB].tolist()), array.ctypes.data)
    del array
    if next_use == "discard":
        with other.map(access="discard", stream=side) as array:
            array[...] = 2
    elif next_use == "other stream":
        other.map(access="read", stream=side).unmap()
    else:
        size = KIB if next_use == "upload" else 100
        side.copy(other[:size], np.full(size, 2, np.uint8))
    stream.wait()
    assert seen == [1] * KIB


def test_nor_is_a_block_that_another_thread_drops_during_a_trim(sim, sim_engine, monkeypatch):
    view, seen = sim_engine.upload(np.full(KIB, 1, np.uint8)), []
    other, stream = sim_engine.empty(KIB, np.uint8), sim_engine.service_stream
    sim_engine.trim()
    arrays = [(mapping := view.map(access="read")).array]
    sim.launch(stream, lambda memory: seen.extend(memory[:KIB].tolist()), arrays[0].ctypes.data)
    mapping.unmap()
    take = PoolOrigin.take

    def full_until_dropped(*arguments):
        if arrays:
            raise dm.OutOfMemoryError("the staging limit is reached")
        return take(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(PoolOrigin, "take", full_until_dropped)
        patch.setattr(Heap, "trim", lambda _: arrays.clear())
        with other.map(access="discard") as array:
            array[...] = 2
    stream.wait()
    assert not arrays and seen == [1] * KIB


def test_an_upload_does_not_wait_for_such_a_read(sim, sim_engine):
    view, stream = sim_engine.empty(64 * MIB, np.uint8), sim_engine.service_stream
    with view.map(access="read") as array:
        sim.launch(stream, lambda memory: None, array.ctypes.data)
    del array
    with sim.hold(stream):
        stream.copy(view[:KIB], np.zeros(KIB, np.uint8))
        assert not stream.record().done()


@pytest.mark.parametrize("borrow", ["wrap", "from_dlpack"])
@pytest.mark.parametrize("through", ["the same engine", "another", "a CPU engine"])
def test_a_use_declared_on_one_loan_is_seen_through_another(sim, sim_engine, second, borrow, through):
    array, stream = np.zeros(KIB, np.uint8), dm.Stream(sim_engine)
    pinned = sim_engine.pin(array) if through == "another" else second.pin(array)
    first = getattr(sim_engine, borrow)(array)
    first.use_on(stream)
    sim.launch(stream, lambda memory: memory[:KIB].fill(7), array.ctypes.data)
    engine = {"the same engine": sim_engine, "another": second}.get(through) or dm.Engine("cpu")
    assert (engine.wrap(array[16:]).view(np.uint8).download() == 7).all()
    pinned.close()


@pytest.mark.parametrize("kind", ["device", "host"])
def test_two_engines_see_each_others_maps_and_work(sim, sim_engine, second, kind):
    storage = sim_engine.allocate(KIB, kind)
    alias = second.wrap(storage.data_handle, KIB)
    for mine, theirs in ((storage, alias), (alias, storage)):
        with mine.map():
            assert len(mine.engine.map_manager.mappings()) == 1
            assert theirs.engine.map_manager.mappings() == []
            with pytest.raises(dm.MapError):
                theirs.map()
            with pytest.raises(dm.MapError):
                theirs.engine.service_stream.fill(theirs, 0)
        dm.Stream(mine.engine).fill(mine, 1 + (mine is alias))
        assert_holds(theirs, 1 + (mine is alias))


def test_another_engines_alias_keeps_the_memory_and_holds_back_its_reuse(sim, sim_engine, second):
    storage, stream = sim_engine.allocate(KIB), dm.Stream(second)
    alias = second.wrap(storage.data_handle, KIB)
    storage.close()
    assert live_bytes(sim_engine) == KIB
    with sim.hold(stream):
        stream.fill(alias, 1)
        alias.close()
        with sim_engine.allocate(KIB) as successor:
            sim_engine.service_stream.fill(successor, 2)
            sim_engine.service_stream.wait()
            kept = successor.clone()
    stream.wait()
    assert_holds(kept, 2)


def test_another_engines_first_use_follows_the_blocks_previous_lease(sim, sim_engine, second):
    home = sim_engine.service_stream
    launch_fill(sim, home, sim_engine.allocate(KIB), 1)
    storage = sim_engine.allocate(KIB)
    with sim.hold(home):
        second.service_stream.fill(second.wrap(storage.data_handle, KIB), 2)
    second.service_stream.wait()
    assert_holds(storage, 2)


def test_a_plain_array_waits_for_any_engine(sim, sim_engine, second):
    storage = sim_engine.allocate(KIB, "host")
    array = np.asarray(storage)
    sim_engine.service_stream.fill(storage, 5)
    assert (second.upload(array).download() == 5).all()


def test_a_view_has_one_binding_even_if_its_storage_is_rebound_meanwhile(sim_engine):
    storage, elsewhere = (
        sim_engine.upload(np.full(8, 1, np.uint8)).storage,
        sim_engine.upload(np.zeros(8, np.uint8)),
    )

    class Racing:
        def __index__(self):
            storage.set_data_handle(elsewhere.data_handle)
            return 8

    view = storage.view(np.uint8, (Racing(),))
    with view.map(access="read") as array:
        assert array.tolist() == [1] * 8
    assert view.download().tolist() == [1] * 8
    assert_holds(view.storage, 1)


def test_a_wrap_does_not_run_on_into_a_neighbouring_allocation(sim_engine, monkeypatch):
    from dnnl_mem.drivers.base import Allocation

    def query(paged):
        return lambda address: Allocation(dm.Kind.DEVICE, address & -KIB, KIB, "sim:0", paged)

    driver = sim_engine._open_core().driver
    with monkeypatch.context() as patch:
        patch.setattr(driver, "query", query(paged=False))
        with pytest.raises(dm.InvalidArgumentError, match="past the end"):
            sim_engine.wrap(MIB, 2 * KIB)
        patch.setattr(driver, "query", query(paged=True))
        assert sim_engine.wrap(MIB, 2 * KIB).kind == "device"


@pytest.mark.parametrize("half", [0, 1])
def test_a_buffer_that_another_library_pinned_in_part_is_not_pinned(sim_engine, foreign, half):
    array = np.arange(2 * KIB).astype(np.uint8)
    start = array.ctypes.data + half * KIB
    foreign.host_registration.register(start, KIB, False)
    with pytest.raises(dm.UnsupportedError, match="part"):
        sim_engine.pin(array)
    assert (sim_engine.upload(array).download() == array).all()
    foreign.host_registration.unregister(start)


def test_rebinding_keeps_the_first_owner_and_the_last(sim_engine):
    array, owners = np.zeros(KIB, np.uint8), weakref.WeakSet()
    storage, buffer = sim_engine.wrap(array), weakref.ref(array)
    del array
    for _ in range(1000):
        owners.add(owner := Owner())
        storage.set_data_handle(storage.data_handle, owner=owner)
    assert (list(owners), buffer() is None) == ([owner], False)


@pytest.mark.parametrize("used", [16 * MIB, KIB])
def test_a_stream_that_nobody_waits_for_lets_go_of_large_imports(sim_engine, used):
    dst, batches = sim_engine.empty(used, np.uint8), []
    for _ in range(12):
        batch = np.zeros(16 * MIB, np.uint8)
        batches.append(weakref.ref(batch))
        sim_engine.service_stream.copy(dst, sim_engine.from_dlpack(batch[:used]))
        assert sum(each() is not None for each in batches) <= 4


def test_a_simulated_device_is_not_duplicated(sim):
    with pytest.raises(TypeError, match="native resource"):
        copy.deepcopy(sim)


def test_a_handle_opened_by_another_engine_of_the_context_is_an_alias(sim_engine, second):
    storage = sim_engine.allocate(KIB, shareable=True)
    opened = second.open_ipc(storage.sub_storage(64, 64).export_ipc())
    sim_engine.service_stream.fill(storage, 7)
    assert_holds(opened, 7)
    with storage.map(), pytest.raises(dm.MapError):
        opened.map()
    assert sim_engine.open_ipc(opened.export_ipc()).data_handle == storage.data_handle + 64


def test_a_declared_use_outlasts_our_stream_for_a_frameworks_queue(sim, sim_engine, second):
    storage, theirs = sim_engine.allocate(KIB), dm.Stream(second)
    storage.use_on(dm.Stream.from_native(sim_engine, theirs.native, owner=theirs))
    with dm.Stream(sim_engine) as newcomer:
        newcomer.fill(storage, 1)
    launch_fill(sim, theirs, storage, 7)
    assert_holds(storage, 7)
