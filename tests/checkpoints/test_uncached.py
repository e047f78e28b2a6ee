"""Reading round the page cache, and file systems that refuse it."""

import errno
import fcntl
import gc
import os
import threading

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.checkpoint import reader
from dnnl_mem.checkpoint.page_cache import PageCache
from tests.checkpoints.slices import assert_equal_bytes, filled, save, uncached
from tests.checkpoints.steps import interrupted
from tests.helpers import MIB, live_bytes
from tests.selection import KNOWN_TO_FAIL_WITHOUT_THE_GIL

TENSORS = {"a": filled(3), "b": filled((1025, 5001)), "c": filled(MIB + 1, seed=1)}
LARGE_BYTES = TENSORS["b"].nbytes + TENSORS["c"].nbytes


@pytest.fixture
def file(tmp_path):
    return save(TENSORS, tmp_path / "model.safetensors")


@pytest.fixture
def cold_file(file):
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if not PageCache(opened.fileno(), 2 * MIB).lacks(MIB):
            pytest.skip("the temporary folder is not on a disk")
    return file


def is_direct(descriptor):
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT


@pytest.fixture
def direct_reads(monkeypatch):
    counts, preadv = [], os.preadv

    def counting(descriptor, *arguments):
        count = preadv(descriptor, *arguments)
        counts.extend([count] if is_direct(descriptor) else [])
        return count

    monkeypatch.setattr(os, "preadv", counting)
    return counts


def assert_loads(engine, file, **options):
    for name, view in engine.load_safetensors(file, **options).items():
        assert_equal_bytes(view.download(), TENSORS[name])


@pytest.mark.parametrize("kind", ["device", "host"])
def test_a_cold_file_is_read_directly_and_a_cached_one_is_not(sim_engine, cold_file, direct_reads, kind):
    assert_loads(sim_engine, cold_file, kind=kind)
    assert 0.8 * LARGE_BYTES < sum(direct_reads) < 1.02 * LARGE_BYTES
    cold_file.read_bytes()
    direct_reads.clear()
    assert_loads(sim_engine, cold_file, kind=kind)
    assert direct_reads == []


@pytest.mark.parametrize("kind", ["device", "host"])
def test_a_cold_file_is_read_directly_into_strided_views(sim_engine, cold_file, direct_reads, kind):
    assert_loads(sim_engine, cold_file, into={"b": sim_engine.empty((5001, 1025), "u1", kind).T})
    assert sum(direct_reads) > 0.8 * TENSORS["b"].nbytes


def test_only_the_uncached_part_of_a_tensor_is_read_directly(sim, cold_file, direct_reads, monkeypatch):
    monkeypatch.setattr(PageCache, "lacks", lambda _, offset: MIB < offset < 4 * MIB)
    with dm.Engine(sim, staging_limit=MIB) as engine:
        assert_loads(engine, cold_file)
    assert 2.5 * MIB < sum(direct_reads) < 3.7 * MIB


def test_an_uncached_tail_does_not_send_cached_bytes_to_the_disk(sim, cold_file, direct_reads, monkeypatch):
    monkeypatch.setattr(PageCache, "lacks", lambda _, offset: offset > cold_file.stat().st_size - MIB // 16)
    with dm.Engine(sim, staging_limit=4 * MIB) as engine:
        assert_loads(engine, cold_file)
    assert 0 < sum(direct_reads) < MIB // 2


def test_a_cached_tail_does_not_draw_uncached_bytes_into_the_cache(sim, cold_file, direct_reads, monkeypatch):
    monkeypatch.setattr(PageCache, "lacks", lambda _, offset: offset < cold_file.stat().st_size - MIB // 16)
    with dm.Engine(sim, staging_limit=4 * MIB) as engine:
        assert_loads(engine, cold_file)
    assert sum(direct_reads) > LARGE_BYTES - MIB // 2


def test_columns_are_read_through_the_cache(file, direct_reads):
    with dm.open_safetensors(file) as checkpoint, uncached():
        assert_equal_bytes(np.asarray(checkpoint["b"][:, :2500]), TENSORS["b"][:, :2500])
    assert direct_reads == []


def test_a_file_is_opened_once_for_all_its_direct_reads(file, monkeypatch):
    real, flags = os.open, []
    monkeypatch.setattr(os, "open", lambda *each: flags.append(each[1] & os.O_DIRECT) or real(*each))
    with dm.open_safetensors(file) as checkpoint, uncached():
        for name, tensor in checkpoint.items():
            assert_equal_bytes(np.asarray(tensor), TENSORS[name])
    assert flags == [0, os.O_DIRECT]


@pytest.mark.parametrize(
    ("call", "code"), [("open", errno.EINVAL), ("preadv", errno.EINVAL), ("preadv", errno.EFAULT)]
)
def test_a_refusal_is_met_once_and_the_cache_serves(file, monkeypatch, call, code):
    real, refusals = getattr(os, call), []

    def refusing(first, second, *rest, **options):
        if second & os.O_DIRECT if call == "open" else is_direct(first):
            refusals.append(code)
            raise OSError(code, os.strerror(code))
        return real(first, second, *rest, **options)

    monkeypatch.setattr(os, call, refusing)
    with dm.open_safetensors(file) as checkpoint, uncached():
        for name, tensor in checkpoint.items():
            assert_equal_bytes(np.asarray(tensor), TENSORS[name])
    assert refusals == [code]


@pytest.mark.parametrize(
    "key", [np.s_[:], np.s_[:, :2500], np.s_[:, ::2]], ids=["direct", "vectors", "gather"]
)
def test_truncation_is_an_error_on_every_way_of_reading(sim, file, key):
    with dm.Engine(sim, staging_limit=MIB) as engine, dm.open_safetensors(file) as checkpoint, uncached():
        with pytest.raises(dm.InvalidArgumentError, match="truncated"):
            engine.load_safetensors({"b": checkpoint["b"][key]}, progress=lambda *_: os.truncate(file, MIB))
        assert live_bytes(engine) == 0


def test_closing_a_file_closes_what_an_idle_worker_opened_for_it(sim_engine, tmp_path):
    path = save({"w": filled(16 * MIB)}, tmp_path / "w.safetensors")
    with dm.open_safetensors(path) as checkpoint, uncached():
        sim_engine.load_safetensors(checkpoint)
    assert os.path.realpath(path) not in map(os.path.realpath, os.scandir("/proc/self/fd"))


def test_one_processor_still_keeps_several_reads_waiting_for_the_disk(sim_engine, tmp_path, monkeypatch):
    path, threads, preadv = save({"w": filled(16 * MIB)}, tmp_path / "w.safetensors"), set(), os.preadv
    with dm.open_safetensors(path) as checkpoint, uncached():
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
        monkeypatch.setattr(os, "preadv", lambda *each: threads.add(threading.get_ident()) or preadv(*each))
        sim_engine.load_safetensors(checkpoint)
    assert len(threads) > 1


@pytest.mark.slow
@KNOWN_TO_FAIL_WITHOUT_THE_GIL["tests/stress/test_interrupts.py"]
@pytest.mark.parametrize("held", [True, False], ids=["held open", "opened for each read"])
def test_ctrl_c_anywhere_loses_no_descriptor(tmp_path, monkeypatch, held):
    monkeypatch.setattr(reader, "is_spare", lambda _: held)
    dm.save_safetensors(tmp_path, {"a": filled(3), "b": filled(MIB // 2)}, max_shard_bytes=3)

    def read():
        with dm.open_safetensors(tmp_path) as checkpoint:
            np.asarray(checkpoint["b"])

    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    with uncached():
        for point in range(interrupted(read, None)):
            interrupted(read, point)
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) == before
