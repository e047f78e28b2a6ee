"""What a load costs in bytes, calls, memory and waiting, on the simulated device."""

import contextlib
import random
import threading
import tracemalloc

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem import _os
from dnnl_mem.layout.region import Region
from dnnl_mem.testing import SimulatedDevice
from tests.checkpoints.slices import assert_equal_bytes, check_random_loads, filled, save, uncached
from tests.checkpoints.support import bytes_read, io_count
from tests.contention import contended
from tests.helpers import KIB, MIB

W = filled((4096, 2048), "u2")
PARTS = {
    "rows": np.s_[2048:],
    "columns": np.s_[:, 1024:],
    "narrow columns": np.s_[:, 8:24],
    "one column": np.s_[:, 5],
    "every second element": np.s_[:, ::2],
    "every second row": np.s_[::2],
    "reversed": np.s_[::-1, ::-1],
}
DEVICES = {
    "kernel": {},
    "pitched": {"strided_kernel": False},
    "plain": {"strided_kernel": False, "copy_2d": False},
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    tensors = {"w": W, "blocked": W.reshape(8, 16, 16, 64, 64)}
    with dm.open_safetensors(save(tensors, tmp_path_factory.mktemp("costs") / "w.safetensors")) as opened:
        yield opened


@contextlib.contextmanager
def bounded(sim, nbytes, calls):
    """Only `nbytes` reach the device, in few calls, and the host holds next to nothing."""
    reads, copies, sent = io_count("syscr"), sim.calls["copy"], sim.bytes_to_device
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sim.bytes_to_device - sent == nbytes
    assert max(io_count("syscr") - reads, sim.calls["copy"] - copies) <= calls
    assert peak < 1.5 * MIB
    assert sim.peak_bytes("host") <= 8 * MIB


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("device", ["kernel", "plain"])
def test_a_part_costs_its_own_bytes_and_few_calls(checkpoint, part, device):
    sim, expected = SimulatedDevice(poison=False, **DEVICES[device]), W[PARTS[part]]
    with dm.Engine(sim, staging_limit=32 * MIB) as engine:
        engine.load_safetensors({"w": checkpoint["w"][0]})
        with bounded(sim, expected.nbytes, 40):
            view = engine.load_safetensors({"w": checkpoint["w"][PARTS[part]]})["w"]
        assert np.array_equal(view.download(), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "axes"), [("w", (1, 0)), ("blocked", (0, 1, 4, 2, 3))])
def test_a_permuted_view_costs_its_own_bytes_and_few_calls(checkpoint, device, name, axes):
    sim, tensor = SimulatedDevice(poison=False, **DEVICES[device]), checkpoint[name][:1024]
    with dm.Engine(sim, staging_limit=32 * MIB) as engine:
        view = engine.empty([tensor.shape[axis] for axis in np.argsort(axes)], "u2").transpose(axes)
        with bounded(sim, tensor.nbytes, 40):
            engine.load_safetensors({name: tensor}, into={name: view})
        assert np.array_equal(view.download(), np.asarray(tensor))


def test_one_tensor_under_two_tied_names_is_read_once(sim_engine, checkpoint):
    view, before = sim_engine.empty(W.shape, W.dtype), bytes_read()
    sim_engine.load_safetensors(dict.fromkeys("ab", checkpoint["w"]), into=dict.fromkeys("ab", view))
    assert W.nbytes <= bytes_read() - before < 1.1 * W.nbytes


def test_the_columns_of_a_fused_weight_are_not_compared_in_pairs(sim_engine, checkpoint, monkeypatch):
    fused, exact_tests = sim_engine.empty((4, 256), W.dtype), []
    monkeypatch.setattr(Region, "overlaps", lambda *pair: exact_tests.append(pair))
    columns = {str(column): checkpoint["w"][:4, column] for column in range(256)}
    sim_engine.load_safetensors(columns, into={name: fused[:, int(name)] for name in columns})
    assert not exact_tests
    assert_equal_bytes(fused.download(), W[:4, :256])


def test_wide_gaps_are_not_read(checkpoint):
    before = bytes_read()
    assert_equal_bytes(np.asarray(checkpoint["w"][::512, ::2]), W[::512, ::2])
    assert bytes_read() - before < 64 * KIB


def test_a_short_vectored_read_is_finished(checkpoint, monkeypatch):
    preadv = _os.preadv
    monkeypatch.setattr(_os, "preadv", lambda fd, vectors, count, offset: preadv(fd, vectors, 1, offset))
    assert_equal_bytes(np.asarray(checkpoint["w"][:600, 1000:]), W[:600, 1000:])


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 36))]
)
def test_random_parts_through_small_buffers(tmp_path, seed):
    device = list(DEVICES)[seed % 3]
    # A plain device takes a call for each run of a view with gaps, so its tensors are small.
    sim, counts = SimulatedDevice(**DEVICES[device]), (12, 0) if device == "plain" else (4, 2)
    ways = [contextlib.nullcontext, uncached, contended, lambda: contended(after=3)]
    with dm.Engine(sim, staging_limit=(MIB, 0)[seed % 5 == 4]) as engine, ways[seed % 4]():
        check_random_loads(random.Random(seed), engine, tmp_path, ["device", "device", "host"], *counts)
    assert not sim._violations


def test_a_load_on_a_stream_does_not_wait_for_the_service_stream(sim, sim_engine, checkpoint):
    part, loaded = {"w": checkpoint["w"][:64]}, {}

    def load_twice():
        loaded.update(sim_engine.load_safetensors(part, stream=stream))
        sim_engine.load_safetensors({"w": checkpoint["w"][64:128]}, into=loaded, stream=stream)

    with dm.Stream(sim_engine) as stream:
        thread = threading.Thread(target=load_twice)
        with sim.hold(sim_engine.service_stream):
            sim_engine.service_stream.fill(sim_engine.allocate(W[:64].nbytes), 1)
            thread.start()
            thread.join(60)
            assert not thread.is_alive()
        assert_equal_bytes(loaded["w"].download(), W[64:128])


def test_a_load_follows_foreign_kernels_on_its_stream(sim, sim_engine, checkpoint):
    view, seen = sim_engine.upload(np.ones_like(W[0])), []
    sim_engine.service_stream.wait()
    with dm.Stream(sim_engine) as stream:
        sim.launch(stream, lambda data: seen.append(bytes(data[:4])), view.data_handle)
        sim_engine.load_safetensors({"w": checkpoint["w"][0]}, into={"w": view}, stream=stream)
    assert seen == [b"\1\0\1\0"]
