"""Captures that meet a lack of memory, a fork, another thread or torch's MemPool, on the fake alone."""

import contextlib
import gc
import importlib
import os

import pytest

import dnnl_mem as dm
from dnnl_mem.drivers.cuda import bindings, context
from dnnl_mem.drivers.cuda.context import CudaContext, relaxed
from tests.backends.cuda import test_capture
from tests.backends.cuda.test_capture import held_by_graphs, on_a_thread
from tests.helpers import KIB, MIB, assert_holds
from tests.interop.fake_torch_allocator import FakeAllocator
from tests.support import require

pytestmark = [pytest.mark.rig("fake_cuda"), pytest.mark.parametrize("device_name", ["cuda:0"])]
LARGE = 40 * MIB
framework, stream = test_capture.framework, test_capture.stream


def test_a_capture_that_ends_just_after_a_fence_leaves_no_useless_event(
    engine, framework, stream, monkeypatch
):
    """Recording gives up the GIL, which is when the capturing thread runs."""
    pool = dm.Pool(engine, max_poolable=0)
    storage = engine.allocate(MIB, pool=pool, stream=stream)
    stream.fill(storage, 1)
    capture, record = framework.capture(stream.native, "relaxed"), bindings.load().cuEventRecord

    def record_then_end(*args):
        if not (status := record(*args)):
            capture.__exit__(None, None, None)
        return status

    capture.__enter__()
    with monkeypatch.context() as patch:
        patch.setattr(bindings.load(), "cuEventRecord", record_then_end)
        del storage
    capture.__exit__(None, None, None)
    framework.check("cuStreamSynchronize", stream.native)
    engine.service_stream.wait()
    assert engine.stats().reserved == 0


def test_a_captured_stream_does_not_take_memory_that_an_unknown_stream_still_uses(engine, framework, stream):
    storage, theirs = engine.allocate(LARGE, stream=stream), framework.stream()
    storage.__dlpack__(stream=theirs)
    framework.check("cuMemsetD8Async", storage.data_handle, 1, LARGE, theirs)
    del storage
    with framework.capture(stream.native):
        storage = engine.allocate(LARGE, stream=stream)
    stream.fill(storage, 2)
    stream.wait()
    framework.check("cuStreamSynchronize", theirs)
    assert_holds(storage, 2)


def test_a_captured_stream_does_not_take_memory_with_earlier_work_on_a_branch(engine, framework, stream):
    pool, fork = dm.Pool(engine, limit=64 * MIB), framework.event()
    with dm.Stream(engine) as branch:
        branch.fill(engine.allocate(LARGE, pool=pool, stream=branch), 1)
        with framework.capture(stream.native):
            framework.check("cuEventRecord", fork, stream.native)
            framework.check("cuStreamWaitEvent", branch.native, fork, 0)
            stream.wait_for(branch)
            with pytest.raises(dm.OutOfMemoryError):
                engine.allocate(LARGE, pool=pool, stream=stream)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_frees_nothing_that_a_graph_kept(engine, framework, stream, monkeypatch):
    with framework.capture(stream.native):
        stream.fill(engine.allocate(KIB, pool=dm.Pool(engine, max_poolable=0)), 1)
    parent, attempt = os.getpid(), CudaContext.attempt
    monkeypatch.setattr(
        CudaContext, "attempt", lambda *a: attempt(*a) if os.getpid() == parent else os._exit(1)
    )
    if not (child := os.fork()):
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def test_copies_and_fills_on_the_default_stream_pay_for_no_change_of_mode(engine, monkeypatch):
    source, target, changed = engine.allocate(KIB), engine.allocate(KIB), []
    with dm.Stream.from_native(engine, 0) as default:
        default.copy(target, source)
        monkeypatch.setattr(context, "relaxed", lambda *args: changed.append(args) or relaxed(*args))
        default.fill(source, 3)
        default.copy(target, source)
        assert not changed
        assert_holds(target, 3)


@pytest.fixture
def allocator(monkeypatch):
    yield FakeAllocator(require("torch"), monkeypatch)
    gc.collect()


def mem_pool(engine):
    return importlib.import_module("dnnl_mem.interop.torch").mem_pool(engine)


@pytest.mark.frameworks
def test_a_dropped_mem_pool_leaves_another_threads_capture_valid(engine, framework, allocator, monkeypatch):
    def empty_cache():
        framework.check("cuMemFree_v2", cached.pop())
        allocator.empty_cache()

    cached, held = [framework.create("cuMemAlloc_v2", MIB)], [mem_pool(engine)]
    books = allocator.pools[held[0].fake_id]
    books.drop_tensor(books.grow(2 * MIB))
    monkeypatch.setattr("torch.cuda.empty_cache", empty_cache)
    with framework.capture(framework.stream()):
        on_a_thread(held.clear)
    assert not cached


@pytest.mark.frameworks
@pytest.mark.parametrize("attached", [False, True])
def test_a_mem_pool_grows_during_a_capture(framework, allocator, attached):
    handle = framework.stream()
    with dm.Engine("cuda:0") as engine:
        if attached:
            engine._serve_on(handle, None)
        for capturing in (False, True):
            # The first leaves so many bytes waiting for the device that a plain `allocate` would wait.
            pool = mem_pool(engine)
            books = allocator.pools[pool.fake_id]
            with framework.capture(handle) if capturing else contextlib.nullcontext():
                allocator.capturing = capturing
                address = books.allocate(LARGE, 0, handle)
                allocator.capturing = False
            assert address
            assert not held_by_graphs(engine)
            del pool
