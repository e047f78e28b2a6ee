"""The gate's rules where a call has many sides, or another call within it."""

import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers.base import CapturedError, Kind
from dnnl_mem.runtime import undeclared
from dnnl_mem.testing import SimulatedDevice
from tests.helpers import MIB, assert_same, noise
from tests.pool.test_sleep import still_running


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def test_a_sleep_waits_for_a_using_block_that_has_an_equal_one_within_it(sim_engine):
    stream, storage = sim_engine.service_stream, sim_engine.allocate(MIB)
    with ThreadPoolExecutor() as threads:
        with stream.using(storage):
            sleeping = threads.submit(sim_engine.default_pool.sleep)
            for _ in range(3):
                assert still_running(sleeping)
                with stream.using(storage):
                    stream.fill(storage, 1)
        sleeping.result()


def test_a_captured_queue_that_one_tensor_passes_over_still_refuses_the_next(sim_engine, file, monkeypatch):
    theirs = dm.Stream(sim_engine)
    shared, at_home = sim_engine.empty(64, np.uint8), sim_engine.empty(64, np.uint8, stream=theirs)
    undeclared.share(shared._region.lease, (theirs._queue,))
    driver = sim_engine._open_core().driver
    synchronize = driver.synchronize

    def refusing(stream, timeout):
        if stream == theirs.native:
            raise CapturedError.of(stream)
        return synchronize(stream, timeout)

    with monkeypatch.context() as patch:
        patch.setattr(driver, "synchronize", refusing)
        with pytest.raises(dm.UnsupportedError, match="captured"):
            dm.save_safetensors(file, {"a": shared, "b": at_home})


def test_a_load_waits_for_each_of_two_loans_of_the_same_bytes(sim, sim_engine, file):
    driver, theirs = sim_engine._open_core().driver, dm.Stream(sim_engine)
    address = driver.allocate(Kind.DEVICE, 64)
    views = {name: sim_engine.wrap(address, 64).view(np.uint8) for name in "ab"}
    undeclared.share(views["b"]._region.lease, (theirs._queue,))
    sim.launch(theirs, lambda memory: memory[:64].fill(9), address)
    dm.save_safetensors(file, dict.fromkeys("ab", noise(64)))
    sim_engine.load_safetensors(file, into=views)
    theirs.wait()
    assert_same(views["a"].download(), noise(64))
    driver.free(Kind.DEVICE, address)


def test_the_traceback_of_an_interrupted_load_keeps_no_memory(sim, sim_engine, file):
    dm.save_safetensors(file, {"a": noise(MIB), "b": noise(9 * MIB)})

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        sim_engine.load_safetensors(file, progress=interrupt)
    sim_engine.trim()
    assert sim.used_bytes() == 0
    traceback.clear_frames(caught.tb)


def test_an_empty_download_still_waits_for_its_event(sim, sim_engine):
    stream, ran = sim_engine.service_stream, []
    sim.launch(stream, lambda: ran.append(True))
    sim_engine.empty(0, np.uint8).download(after=stream.record())
    assert ran


def test_a_buffer_gets_every_byte_of_a_padded_record(sim_engine):
    records, buffer = np.frombuffer(bytes(range(16)), np.dtype("u1,u4", align=True)), bytearray(16)
    sim_engine.service_stream.copy(buffer, records)
    assert buffer == bytes(range(16))


def test_with_no_kernel_a_transposed_tensor_is_saved_in_few_passes(file):
    device, values = SimulatedDevice(strided_kernel=False, copy_2d=False), noise(16 * MIB).reshape(4096, -1)
    with dm.Engine(device) as engine:
        dm.save_safetensors(file, {"a": engine.upload(values).T})
    assert device.bytes_to_host < 2 * values.nbytes
    with dm.open_safetensors(file) as saved:
        assert_same(np.asarray(saved["a"]), values.T)
