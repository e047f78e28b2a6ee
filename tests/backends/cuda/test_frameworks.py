"""A framework's work counts, though nobody declared it. These run on a GPU, and on the fake library."""

import contextlib
import gc
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.runtime import undeclared
from tests.backends.cuda import frameworks
from tests.backends.cuda.frameworks import NBYTES
from tests.helpers import MIB

ON_FAKE, ON_GPU = pytest.mark.rig("fake_cuda"), pytest.mark.gpu
TORCH = [pytest.param(frameworks.FakeTorch, marks=ON_FAKE), pytest.param(frameworks.Torch, marks=ON_GPU)]
CUPY = [pytest.param(frameworks.FakeCupy, marks=ON_FAKE), pytest.param(frameworks.Cupy, marks=ON_GPU)]
only_torch = pytest.mark.parametrize("theirs", TORCH, indirect=True)


@pytest.fixture(params=TORCH + CUPY)
def theirs(request, monkeypatch):
    with dm.Engine("cuda:0") as context, request.param(context, monkeypatch) as framework:
        yield framework
        # A framework's own streams outlast all memory.
        request.node.funcargs.clear()
        gc.collect()
        context.trim()


@pytest.fixture
def engine(theirs):
    with dm.Engine("cuda:0") as engine:
        # Whatever waits for the device the first time, such as loading a kernel, happens here.
        engine.service_stream.copy(full(engine, 0, "host")[::2], full(engine, 0)[::2])
        engine.service_stream.wait()
        yield engine


@pytest.fixture(params=["default stream", "side stream", "external stream"])
def current(request, theirs):
    """Enters one of the framework's streams."""
    if request.param == "default stream":
        return contextlib.nullcontext
    return theirs.side if request.param == "side stream" else lambda: theirs.on(theirs.stream())


@pytest.fixture(params=["imported", "exported", "alias"])
def pair(request, engine, theirs):
    """A view and the framework's tensor, over the same bytes of 1."""
    if request.param == "imported":
        tensor = theirs.new(1)
        yield engine.from_dlpack(tensor), tensor
        return
    view = full(engine, 1)
    tensor = theirs.take(view)
    assert theirs.read(tensor) == {1}
    with dm.Engine("cuda:0") as other:
        alias = other.wrap(view.data_handle, NBYTES).view(np.uint8)
        yield alias if request.param == "alias" else view, tensor


def full(engine, value, kind="device", **options):
    view = engine.upload(np.full(NBYTES, value, np.uint8), kind, **options)
    view.download()
    return view


def values(view):
    return set(view.download().tolist())


def mapped(view, path):
    with view.map(access="read") as array:
        return array.copy()


def saved(view, path):
    dm.save_safetensors(path, {"x": view})
    with dm.open_safetensors(path) as checkpoint:
        return np.asarray(checkpoint["x"])


def copied(view, path):
    target = view.engine.empty(NBYTES, np.uint8)
    view.engine.service_stream.copy(target, view)
    return target.download()


def on_own_stream(view, path):
    return view.download(stream=dm.Stream(view.engine))


READS = {
    "download": lambda view, _: view.download(),
    "strided download": lambda view, _: view[::2].download(),
    "download on a stream of the user's": on_own_stream,
    "map": mapped,
    "save": saved,
    "copy": lambda view, _: view.copy().download(),
    "queued copy": copied,
}


@pytest.mark.parametrize("read", READS)
def test_a_read_sees_the_frameworks_kernel(theirs, pair, current, read, tmp_path):
    view, tensor = pair
    with current():
        theirs.busy()
        theirs.fill(tensor, 7)
        assert set(READS[read](view, tmp_path / "x.safetensors").tolist()) == {7}


def test_a_stream_that_was_current_counts_from_then_on(engine, theirs, current):
    tensor = theirs.new(1)
    with current():
        view = engine.from_dlpack(tensor)
        theirs.busy()
        theirs.fill(tensor, 7)
        assert values(view) == {7}
    with theirs.side():
        assert values(view) == {7}
        theirs.busy()
        theirs.fill(tensor, 8)
    assert values(view) == {8}


def test_memory_keeps_only_a_few_of_the_streams_that_have_used_it(engine, theirs):
    view, target = full(engine, 1), theirs.new(0)
    with theirs.side():
        theirs.busy()
        theirs.copy(target, theirs.take(view))
    for _ in range(12):
        with theirs.side():
            theirs.take(view)
    assign(view, None)
    assert theirs.read(target) == {1}
    for _ in range(12):
        with theirs.side():
            values(view)
    block = view._region.lease.block
    assert (len(block.undeclared.queues), block.guests) == (8, None)


def test_an_unmap_follows_what_was_queued_while_the_map_was_open(theirs, pair, current):
    (view, tensor), seen = pair, theirs.new(0)
    with current():
        with view.map() as array:
            theirs.busy()
            theirs.copy(seen, tensor)
            theirs.fill(tensor, 3)
            array[:] = 9
        assert (theirs.read(tensor), theirs.read(seen)) == ({9}, {1})


def load(view, path):
    dm.save_safetensors(path, {"x": np.full(NBYTES, 7, np.uint8)})
    view.engine.load_safetensors(path, into={"x": view})


def assign(view, path):
    with view.map(access="discard") as array:
        array[:] = 7


def launch(view, path):
    engine = view.engine
    with engine.service_stream.using(view) as handle, frameworks.Framework(engine) as raw:
        raw.check("cuMemsetD8Async", view.data_handle, 7, NBYTES, handle)


WRITES = {
    "fill": lambda view, _: view.engine.service_stream.fill(view, 7),
    "upload": lambda view, _: view.engine.service_stream.copy(view, np.full(NBYTES, 7, np.uint8)),
    "kernel": launch,
    "map": assign,
    "load": load,
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_falls_between_the_frameworks_earlier_and_later_work(theirs, pair, current, write, tmp_path):
    (view, tensor), before = pair, theirs.new(0)
    with current():
        theirs.busy()
        theirs.copy(before, tensor)
        theirs.busy(view.engine.service_stream.native)
        WRITES[write](view, tmp_path / "x.safetensors")
        assert (theirs.read(tensor), theirs.read(before)) == ({7}, {1})


def test_queued_work_does_not_block_the_host(engine, theirs, pair):
    view, tensor = pair
    theirs.busy(seconds=1)
    view.engine.service_stream.fill(view, 7)
    assert theirs.is_busy()
    assert theirs.read(tensor) == {7}


def exported_batch(engine, theirs, value):
    view = engine.empty(NBYTES, np.uint8, "host")
    tensor = theirs.take(view)
    frameworks.array_at(view.data_handle)[:] = value
    return tensor


def mapped_batch(engine, theirs, value, kind="host", stream=None):
    with engine.empty(NBYTES, np.uint8, kind, stream=stream).map(access="discard") as array:
        array[:] = value
        return theirs.from_numpy(array)


BATCHES = {
    "exported": exported_batch,
    "mapped in place": mapped_batch,
    "mapped on a stream of the user's": lambda engine, *rest: mapped_batch(
        engine, *rest, stream=dm.Stream(engine)
    ),
    "staged": lambda *arguments: mapped_batch(*arguments, kind="device"),
}


@pytest.mark.parametrize("batch", BATCHES)
def test_a_dropped_batch_is_not_reused_under_the_frameworks_copy(engine, theirs, current, batch):
    targets = [theirs.new(0) for _ in range(3)]
    with current():
        theirs.busy(seconds=1)
        for value, target in enumerate(targets, 10):
            theirs.copy(target, BATCHES[batch](engine, theirs, value))
        assert theirs.is_busy()
        assert [theirs.read(target) for target in targets] == [{10}, {11}, {12}]


@pytest.mark.parametrize("write", ["map", "fill", "upload"])
@pytest.mark.parametrize("kind", ["device", "host"])
def test_the_next_write_spares_the_frameworks_copy_of_a_mapped_array(engine, theirs, current, kind, write):
    view, target = full(engine, 3, kind), theirs.new(0)
    with current():
        with view.map() as array:
            theirs.busy()
            theirs.copy(target, theirs.from_numpy(array))
        del array
        WRITES[write](view, None)
        assert values(view) == {7}
        assert theirs.read(target) == {3}


def test_a_map_sees_the_frameworks_copy_into_a_pinned_array(engine, theirs, current):
    array, source = np.zeros(NBYTES, np.uint8), theirs.new(7)
    view = engine.pin(array).view(np.uint8)
    with current():
        theirs.busy()
        theirs.copy(theirs.from_numpy(array), source)
        assert set(mapped(view, None).tolist()) == {7}


@pytest.mark.parametrize("kind", ["device", "host"])
def test_memory_that_no_framework_has_does_not_wait(engine, theirs, current, kind, tmp_path):
    view = full(engine, 1, kind)
    assign(view, None)
    theirs.take(full(engine, 1, kind))
    with current():
        theirs.busy(seconds=1)
        for write in ("fill", "upload", "map"):
            WRITES[write](view, None)
        for name, read in READS.items():
            assert set(read(view, tmp_path / "x.safetensors").tolist()) == {7}
            assert theirs.is_busy(), name


@only_torch
def test_a_thread_with_no_context_finds_the_default_stream_idle_at_once(engine, theirs):
    default = engine._open_core().frameworks.current()[0]
    default.wait()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(default.is_quiet).result()


def test_maps_go_without_staging_rather_than_wait(theirs):
    with dm.Engine("cuda:0", staging_limit=8 * MIB) as engine:
        storage = engine.allocate(MIB)
        theirs.busy(seconds=1)
        for value in range(12):
            with storage.map(access="discard") as array:
                array[:] = value
        assert theirs.is_busy()
        assert set(storage.view(np.uint8).download().tolist()) == {11}


@only_torch
def test_staging_returns_though_the_framework_is_never_idle(engine, theirs):
    storage, target = engine.allocate(MIB), theirs.new(0)
    for _ in range(8):
        theirs.busy()
        earlier = theirs.event()
        theirs.check("cuEventRecord", earlier, 0)
        for _ in range(4):
            storage.map(access="read").unmap()
        theirs.busy()
        theirs.check("cuEventSynchronize", earlier)
    assert engine.stats("host").staging < 24 * MIB
    assert theirs.read(target) == {0}


@pytest.mark.parametrize("nbytes", [NBYTES, 4 * MIB, 24 * MIB])
@pytest.mark.parametrize("source", ["array", "mapped"])
@pytest.mark.parametrize("way", ["imported", "exported"])
def test_a_loaders_uploads_overlap_the_frameworks_compute(engine, theirs, way, source, nbytes):
    loader, data = dm.Stream(engine), np.full(nbytes, 5, np.uint8)
    pinned = engine.empty(nbytes, np.uint8, "host", stream=loader)
    with dm.Engine("cuda:0") as other:
        memory = other.empty(nbytes, np.uint8)
        if way == "imported":
            batch = engine.from_dlpack(theirs.new(0) if nbytes == NBYTES else memory)
        else:
            theirs.take(batch := engine.empty(nbytes, np.uint8, stream=loader))

        def upload():
            for _ in range(3):
                if source == "mapped":
                    with pinned.map(access="discard") as array:
                        array[:] = data
                loader.copy(batch, pinned if source == "mapped" else data)
                loader.wait()

        upload()
        theirs.busy(seconds=1)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(upload).result()
        assert theirs.is_busy()
        assert values(batch) == {5}


def test_a_trim_in_a_capture_after_an_export_to_a_side_stream(engine, theirs):
    with theirs.side():
        theirs.take(full(engine, 1))
    with theirs.capturing():
        engine.trim()


def test_calls_on_a_frameworks_memory_leave_its_capture_valid(engine, theirs):
    tensor, pinned = theirs.new(1), full(engine, 1, "host")
    view = engine.from_dlpack(tensor)

    def calls():
        engine.service_stream.fill(view, 7)
        assign(pinned, None)
        assert set(mapped(view, None).tolist()) == values(view.copy()) == values(pinned) == {7}

    with theirs.capturing(), ThreadPoolExecutor(1) as pool:
        calls()
        pool.submit(calls).result()


def test_a_capture_that_we_were_not_told_of_is_spared_a_wait_for_the_device(engine, theirs):
    view, dropped = full(engine, 1), full(engine, 1)
    for each in (view, dropped):
        each.__dlpack__(stream=-1)
    del each, dropped
    with theirs.capturing():
        engine.trim()
        with pytest.raises(dm.UnsupportedError, match="whole device"):
            view.download()


def test_an_import_within_a_capture_does_not_join_it(engine, theirs):
    tensor = theirs.new(1)
    with theirs.capturing():
        assert values(engine.from_dlpack(tensor)) == {1}


@only_torch
def test_a_replay_on_the_current_stream_is_waited_for(engine, theirs, current):
    view, handle = full(engine, 1), theirs.stream()
    with dm.Stream.from_native(engine, handle) as stream:
        with theirs.capture(handle) as graph:
            stream.fill(view, 7)
        with current():
            theirs.busy()
            graph.replay(theirs.current)
            assert values(view) == {7}
    # CUDA tells of a graph's end from another thread, and the streams must outlast its memory.
    graph.close()
    del view
    while engine.stats().requested:
        time.sleep(0.001)


@only_torch
def test_an_owner_that_becomes_garbage_does_not_wait_for_the_device(engine, theirs):
    class Owner:
        def __del__(self):
            pass

    tensor, owner = full(engine, 1), Owner()
    with dm.Engine("cuda:0") as other:
        owner.storage = other.wrap(tensor.data_handle, NBYTES, owner=owner)
        owner.storage.__dlpack__(stream=-1)
        alive = weakref.ref(owner)
        del owner
        with theirs.capture(theirs.stream()):
            gc.collect()
        alive().storage.close()


@ON_FAKE
def test_a_cupy_that_cannot_start_is_left_out(monkeypatch):
    def fail(_):
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(get_current_stream=fail)))
    with dm.Engine("cuda:0") as engine:
        assert set(mapped(full(engine, 1), None).tolist()) == {1}


@pytest.mark.parametrize("theirs", TORCH[:1], indirect=True)
def test_ctrl_c_as_a_dropped_batch_is_noticed_does_not_free_it(engine, theirs, monkeypatch):
    target = theirs.new(0)
    theirs.busy()
    theirs.copy(target, exported_batch(engine, theirs, 10))
    with (
        mock.patch.object(undeclared, "last_users", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        engine.empty(NBYTES, np.uint8, "host")
    engine.stats("host")
    exported_batch(engine, theirs, 11)
    assert theirs.read(target) == {10}


def test_an_external_stream_may_be_destroyed_after_use(engine, theirs):
    tensor = theirs.new(1)
    view, handle = engine.from_dlpack(tensor), theirs.create("cuStreamCreate", 1)
    with theirs.on(handle):
        theirs.fill(tensor, 7)
        assert set(mapped(view, None).tolist()) == {7}
    theirs.check("cuStreamSynchronize", handle)
    theirs.check("cuStreamDestroy_v2", handle)
    engine.service_stream.fill(view, 8)
    assert set(mapped(view, None).tolist()) == {8}


@only_torch
@pytest.mark.parametrize("on", ["the service stream", "a stream of the user's"])
def test_a_queued_copy_gets_the_bytes_that_torch_then_frees_and_reuses(engine, theirs, on):
    stream = engine.service_stream if on == "the service stream" else dm.Stream(engine)
    tensor, target = theirs.new(1), engine.empty(NBYTES, np.uint8, stream=stream)
    view = engine.from_dlpack(tensor, stream=stream)
    theirs.busy(stream.native)
    stream.copy(target, view)
    theirs.free_and_reuse(tensor, 9)
    assert values(target) == {1}
    with pytest.raises(dm.InvalidArgumentError, match="moved"):
        view.download()


@only_torch
def test_a_staged_map_of_a_tensor_that_has_moved_ends(engine, theirs):
    tensor = theirs.new(1)
    mapping = engine.from_dlpack(tensor).map()
    array = mapping.array
    array[:] = 7
    theirs.free_and_reuse(tensor, 9)
    with pytest.raises(dm.InvalidArgumentError, match="moved"):
        mapping.unmap()
    assert not engine.map_manager.mappings()
    assert set(array.tolist()) == {7}
