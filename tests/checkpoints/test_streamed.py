"""File systems that run one download for each descriptor, as rclone's mounts do."""

import contextlib
import os
import threading

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.checkpoint import page_cache, reader
from dnnl_mem.checkpoint.page_cache import PageCache
from tests.checkpoints.slices import assert_equal_bytes, filled, save, uncached
from tests.contention import contended
from tests.helpers import MIB

TENSORS = {
    f"t{seed}": filled(size, seed=seed) for seed, size in enumerate([9 * MIB + 1, 77, 5 * MIB, 3 * MIB])
}


@pytest.mark.parametrize(
    ("kind", "streamed"),
    [
        ("fuse.rclone", True),
        ("fuse", True),
        ("fuse.fuse-overlayfs", False),
        ("fuseblk", False),
        ("virtiofs", False),
        ("nfs4", False),
    ],
)
def test_the_table_of_mounts_tells(tmp_path, monkeypatch, kind, streamed):
    monkeypatch.setattr(page_cache, "_MOUNTS", mounts := tmp_path / "mountinfo")
    assert not page_cache.is_streamed(os.makedev(0, 44))
    mounts.write_text(
        "49 32 0:441 / /other rw - fuse.rclone :http: ro\n"
        f"50 32 0:44 / /my\\040models ro,relatime shared:1 - {kind} fuse ro,user_id=0,group_id=0\n"
    )
    assert page_cache.is_streamed(os.makedev(0, 44)) == streamed
    assert not page_cache.is_streamed(os.makedev(8, 44))


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "is_streamed", lambda _: True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _, real=os.sched_getaffinity: real(0) | {0, 1})
    with dm.open_safetensors(save(TENSORS, tmp_path / "model.safetensors")) as opened:
        yield opened


@pytest.fixture
def reads(checkpoint, monkeypatch):
    """The thread, descriptor, start and end of each."""
    found, preadv = [], os.preadv

    def recording(descriptor, buffers, offset):
        count = preadv(descriptor, buffers, offset)
        found.append((threading.get_ident(), descriptor, offset, offset + count))
        return count

    monkeypatch.setattr(os, "preadv", recording)
    return found


@pytest.mark.parametrize("way", [contextlib.nullcontext, contended])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_load_reads_once_from_first_to_last(engine, checkpoint, reads, way, in_place):
    backwards = {name: checkpoint[name] for name in reversed(TENSORS)}
    into = {name: engine.empty(each.shape, "u1") for name, each in backwards.items()} if in_place else None
    with uncached(), way():
        loaded = engine.load_safetensors(backwards, into=into)
    threads, descriptors, starts, ends = zip(*reads, strict=True)
    assert (len(set(threads)), len(set(descriptors))) == (1, 1)
    assert starts[1:] == ends[:-1]
    assert list(loaded) == list(backwards)
    for name, view in loaded.items():
        assert_equal_bytes(view.download(), TENSORS[name])


@pytest.mark.parametrize("truthful", [True, False])
def test_workers_read_only_what_is_known_to_be_cached(sim_engine, checkpoint, reads, monkeypatch, truthful):
    if not truthful:
        monkeypatch.setattr(PageCache, "lacks", lambda *_: False)
    sim_engine.load_safetensors(checkpoint)
    assert ({thread for thread, *_ in reads} != {threading.get_ident()}) == truthful


def test_the_reads_of_two_threads_do_not_alternate(checkpoint, monkeypatch):
    preadv, inside, met = os.preadv, threading.Barrier(2), []

    def meeting(*arguments):
        with contextlib.suppress(threading.BrokenBarrierError):
            met.append(inside.wait(0.05))
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", meeting)
    other = threading.Thread(target=np.asarray, args=[checkpoint["t2"]])
    other.start()
    assert_equal_bytes(np.asarray(checkpoint["t3"]), TENSORS["t3"])
    other.join()
    assert not met
