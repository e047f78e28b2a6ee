"""A driver failure or Ctrl-C loses no edit, leaks nothing and leaves the engine usable."""

import gc
import itertools
import os
import threading

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.testing import SimulatedDevice
from dnnl_mem.transfer import ends
from tests.helpers import KIB, MIB, assert_holds, assert_same, live_bytes, noise, store
from tests.sim.helpers import ctrl_c_at_copy, ctrl_c_while_blocked, launch_fill, watch
from tests.support import require

pytestmark = pytest.mark.timeout(60)
LARGE = 24 * MIB + 3

WRITING_MAPS = {
    "read_write": lambda view: view.map(access="read_write"),
    "discard": lambda view: view.map(access="discard"),
    "strided": lambda view: view[::-1].map(access="read_write"),
    "rows": lambda view: view.map_rows([3, 1, 2, 0], access="read_write"),
}


def assert_usable(engine, nbytes=4096):
    data = noise(nbytes, seed=9)
    assert_same(engine.upload(data).download(), data)


@pytest.mark.parametrize("call", ["copy", "synchronize"])
@pytest.mark.parametrize("way", WRITING_MAPS)
def test_a_failed_unmap_stays_open_for_a_retry(sim, sim_engine, way, call):
    view = sim_engine.upload(np.zeros((4, 100), np.uint8))
    mapping = WRITING_MAPS[way](view)
    mapping.array[:] = 1
    for _ in range(2):
        sim.fail_next(call)
        with pytest.raises(dm.DriverError) as caught:
            mapping.unmap()
        assert (caught.value.mapping, caught.value.call) == (mapping, call)
        assert list(sim_engine.map_manager.mappings()) == [mapping]
    with pytest.raises(dm.MapError):
        view.download()
    mapping.array[:] += 1
    mapping.unmap()
    assert_holds(view.storage, 2)


def test_the_error_carries_the_edits_out_of_a_with_block(sim, sim_engine):
    storage = sim_engine.allocate(64)
    with pytest.raises(dm.DriverError) as caught, storage.map(access="discard") as array:
        array[:] = 1
        sim.fail_next("copy")
    del array
    caught.value.mapping.unmap()
    assert_holds(storage, 1)


def test_the_manager_keeps_a_failed_unmap_when_all_else_is_dropped(sim, sim_engine):
    storage = sim_engine.allocate(64)
    with pytest.raises(dm.DriverError), storage.map(access="discard") as array:
        array[:] = 1
        sim.fail_next("copy")
    del array
    assert live_bytes(sim_engine) == 64
    (mapping,) = sim_engine.map_manager.mappings()
    sim_engine.map_manager.unmap(mapping.array)
    assert_holds(storage, 1)


def test_an_unmap_that_fails_midway_through_the_pipeline(sim):
    data = noise(LARGE)
    with dm.Engine(sim, staging_limit=4 * MIB) as engine, engine.allocate(LARGE) as storage:
        with pytest.raises(dm.DriverError) as caught, storage.map(access="discard") as array:
            array[:] = data
            sim.fail_next("copy", after=2)
        caught.value.mapping.unmap()
        assert_holds(storage, data)
    assert sim.peak_bytes("host") <= 4 * MIB


@pytest.mark.parametrize("nbytes", [4 * KIB, LARGE], ids=["while waiting", "in the pipeline"])
def test_an_interrupted_unmap_stays_open_for_a_retry(sim, nbytes):
    data = noise(nbytes)
    with dm.Engine(sim, staging_limit=4 * MIB) as engine, engine.allocate(nbytes) as storage:
        with (
            pytest.raises(KeyboardInterrupt),
            ctrl_c_at_copy(sim, 3) if nbytes == LARGE else ctrl_c_while_blocked(sim, engine.service_stream),
            storage.map(access="discard") as array,
        ):
            array[:] = data
        del array
        assert live_bytes(engine) == nbytes
        (mapping,) = engine.map_manager.mappings()
        mapping.unmap()
        assert_holds(storage, data)


@pytest.mark.parametrize("call", ["allocate", "copy", "synchronize"])
def test_a_failed_map_claims_nothing(sim, sim_engine, call):
    storage = sim_engine.allocate(4096)
    sim.fail_next(call)
    with pytest.raises(dm.DriverError, match=call):
        storage.map()
    assert not sim_engine.map_manager.mappings()
    sim_engine.service_stream.fill(storage, 1)
    assert_holds(storage, 1)


@pytest.mark.parametrize("cause", ["failure", "ctrl-c"])
def test_staging_of_an_abandoned_map_is_kept_until_its_copy_ends(sim, sim_engine, cause):
    with dm.Stream(sim_engine) as side:
        abandoned, storage = store(sim_engine, noise(4096), stream=side), sim_engine.allocate(4096)
        if cause == "failure":
            sim.fail_next("synchronize")
            with pytest.raises(dm.DriverError):
                abandoned.map()
        else:
            with pytest.raises(KeyboardInterrupt), ctrl_c_while_blocked(sim, side):
                abandoned.map()
        with storage.map(access="discard") as array:
            array[:] = 1
            side.wait()
    assert_holds(storage, 1)


@pytest.mark.parametrize("wait", [dm.Stream.wait, lambda stream: stream.record().wait()])
def test_ctrl_c_ends_a_wait_and_the_work_goes_on(sim, sim_engine, wait):
    storage, stream = sim_engine.allocate(64), sim_engine.service_stream
    launch_fill(sim, stream, storage, 1)
    with pytest.raises(KeyboardInterrupt), ctrl_c_while_blocked(sim, stream):
        wait(stream)
    assert_holds(storage, 1)


def transfer(direction, storage, host):
    stream = storage.engine.service_stream
    if direction == "up":
        stream.copy(storage, host)
    elif direction == "down":
        stream.copy(host, storage)
    else:
        with dm.Engine("sim") as other, other.allocate(storage.nbytes) as theirs:
            stream.copy(theirs, storage)


@pytest.mark.parametrize("when", ["first", "middle", "last"])
@pytest.mark.parametrize("direction", ["up", "down", "across"])
def test_a_copy_that_fails_in_the_pipeline(sim, sim_engine, direction, when):
    storage, host = sim_engine.allocate(LARGE), np.zeros(LARGE, np.uint8)
    with watch(sim) as traffic:
        transfer(direction, storage, host)
    copies = traffic.calls["copy"]
    assert copies > 1
    sim.fail_next("copy", after={"first": 0, "middle": copies // 2, "last": copies - 1}[when])
    with pytest.raises(dm.DriverError, match="copy"):
        transfer(direction, storage, host)

    host[:] = 1
    assert_usable(sim_engine, LARGE)
    assert (host == 1).all()


@pytest.mark.parametrize("direction", ["up", "down", "across"])
def test_ctrl_c_in_the_pipeline(sim, direction):
    host = np.zeros(LARGE, np.uint8)
    with dm.Engine(sim, staging_limit=8 * MIB) as engine, engine.allocate(LARGE) as storage:
        with pytest.raises(KeyboardInterrupt), ctrl_c_at_copy(sim, 3):
            transfer(direction, storage, host)
        host[:] = 1
        assert_usable(engine, LARGE)
        storage.sub_storage(0, 64).map().unmap()
    assert (host == 1).all()
    assert live_bytes(engine) == sim.used_bytes("device") == sim.used_bytes("host") == 0
    assert sim.peak_bytes("host") <= 8 * MIB


@pytest.mark.parametrize("nbytes", [64, LARGE])
def test_a_failed_upload_frees_its_storage(sim, sim_engine, nbytes):
    sim.fail_next("copy")
    with pytest.raises(dm.DriverError):
        sim_engine.upload(np.zeros(nbytes, np.uint8))
    assert live_bytes(sim_engine) == 0
    assert_usable(sim_engine)


@pytest.fixture
def checkpoint(tmp_path):
    path = tmp_path / "model.safetensors"
    require("safetensors.numpy").save_file({name: np.ones(8 * MIB, np.uint8) for name in "abc"}, path)
    return path


def test_a_load_that_fails_midway(sim, sim_engine, checkpoint):
    sim.fail_next("copy", after=1)
    with pytest.raises(dm.DriverError):
        sim_engine.load_safetensors(checkpoint)
    assert live_bytes(sim_engine) == 0
    assert_holds(sim_engine.load_safetensors(checkpoint)["c"].storage, 1)


def test_a_file_that_shrinks_during_the_load(sim, checkpoint):
    with dm.Engine(sim, staging_limit=4 * MIB) as engine:
        with pytest.raises(dm.InvalidArgumentError, match=checkpoint.name):
            engine.load_safetensors(checkpoint, progress=lambda done, total: os.truncate(checkpoint, MIB))
        assert live_bytes(engine) == 0
        assert_usable(engine)


def test_a_failed_allocation_keeps_its_cause(sim, sim_engine):
    sim.fail_next("allocate")
    with pytest.raises(dm.DriverError) as caught:
        sim_engine.allocate(64)
    assert caught.value.call == "allocate"
    assert caught.value.code
    assert_usable(sim_engine)


def test_a_failed_query_is_not_taken_for_an_answer(sim, sim_engine):
    data = noise(64)
    sim.fail_next("query")
    with pytest.raises(dm.DriverError):
        sim_engine.wrap(data.ctypes.data, 64)


def test_a_failed_pin_holds_nothing(sim, sim_engine):
    buffer = noise(64 * KIB)
    with sim_engine.pin(buffer[16 * KIB : 32 * KIB]):
        sim.fail_next("register", after=1)
        with pytest.raises(dm.DriverError):
            sim_engine.pin(buffer)
    assert sim.calls["unregister"] == sim.calls["register"] - 1
    assert_holds(sim_engine.pin(buffer), buffer)


def test_a_lost_device_keeps_the_edits_readable():
    sim = SimulatedDevice()
    with dm.Engine(sim) as engine:
        mapping = engine.allocate(64).map(access="discard")
        mapping.array[:] = 1
        sim.fail_next("copy", lost=True)
        with pytest.raises(dm.DeviceLostError) as caught:
            mapping.unmap()
        assert (caught.value.mapping.array == 1).all()
    with pytest.warns(dm.UnmappedWarning):
        del engine, mapping, caught
        gc.collect()


def test_a_failed_download_leaves_no_worker_writing_to_the_array(sim, sim_engine, monkeypatch):
    storage, host = sim_engine.allocate(LARGE), np.zeros(LARGE, np.uint8)
    caller, returned = threading.current_thread(), threading.Event()
    workers, late_writes, writes = set(), [], itertools.count()

    def slow_write(buffer):
        if threading.current_thread() is not caller:
            workers.add(threading.current_thread())
            if next(writes) == 0:
                sim.fail_next("copy")
            late_writes.append(returned.wait(0.1))

    monkeypatch.setattr(ends.HostEnd, "move_bytes", lambda *_: slow_write)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    with pytest.raises(dm.DriverError):
        storage.view(np.uint8).download(host)
    returned.set()
    sim_engine.close()
    for worker in workers:
        worker.join()
    assert late_writes and not any(late_writes)
