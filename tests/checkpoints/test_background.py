"""Saves with `wait=False`: what they hold, when they land, and who hears of their errors."""

import contextlib
import gc
import os
import signal
import threading
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.checkpoint import background
from tests.helpers import MIB, assert_same, noise
from tests.support import run_python


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def read(path):
    with dm.open_safetensors(path) as checkpoint:
        return {name: np.asarray(tensor) for name, tensor in checkpoint.items()}


def step_in(path):
    return int(read(path)["step"].flat[0])


def at(step, nbytes=8):
    return {"step": np.full(nbytes // 8, step)}


@contextlib.contextmanager
def slow_disk():
    """Yield a `progress` that holds its save up until the end of the block."""
    free = threading.Event()
    try:
        yield lambda *_: free.wait()
    finally:
        free.set()


def test_what_is_saved_is_the_tensors_at_the_call(engine, path, tmp_path):
    values = noise(3 * MIB).reshape(-1, 1024)
    array, swapped = values.copy(), np.arange(5000, dtype=">i4")[::-1]
    dm.save_safetensors(tmp_path / "old.safetensors", {"w": values})
    with (
        slow_disk() as progress,
        dm.Stream(engine) as stream,
        dm.open_safetensors(tmp_path / "old.safetensors") as old,
    ):
        views = {str(kind): engine.upload(values[:16], kind) for kind in engine.info.kinds}
        views["large"] = engine.upload(values)
        stream.fill(views["large"][:8], 7)
        tensors = {**views, "turned": views["large"].T[::-3], "empty": views["large"][:0], "array": array}
        tensors |= {"swapped": swapped, "file": old["w"][:, 5:9], "again": views["large"]}
        future = dm.save_safetensors(path, tensors, progress=progress, wait=False)
        assert isinstance(future, Future) and not future.cancel()
        for view in views.values():
            stream.fill(view, 0)
        array[:], swapped[:] = 0, 0
        stream.wait()
        old.close()
        del views, view, tensors
        assert not path.exists()
    assert future.result() is None
    saved, large = read(path), np.concatenate([np.full_like(values[:8], 7), values[8:]])
    expected = {str(kind): values[:16] for kind in engine.info.kinds} | {"large": large, "again": large}
    expected |= {"turned": large.T[::-3], "empty": large[:0], "array": values, "file": values[:, 5:9]}
    expected["swapped"] = np.arange(5000)[::-1]
    assert saved.keys() == expected.keys()
    for name, each in expected.items():
        assert_same(saved[name], each)


def test_the_snapshot_takes_no_device_memory_and_is_reused_until_a_trim(sim, sim_engine, path):
    view = sim_engine.upload(noise(8 * MIB))
    sim_engine.trim()
    peak = sim.peak_bytes("device")
    dm.save_safetensors(path, {"w": view}, wait=False).result()
    allocations = sim.calls["allocate"]
    with slow_disk() as progress:
        future = dm.save_safetensors(path, {"w": view}, progress=progress, wait=False)
        del view
        assert (sim_engine.stats().requested, sim_engine.stats("host").requested) == (0, 8 * MIB)
    future.result()
    assert (sim.calls["allocate"], sim.peak_bytes("device")) == (allocations, peak)
    sim_engine.trim()
    assert sim.used_bytes("host") == 0


def test_ordinary_memory_serves_where_nothing_can_be_pinned(sim_engine, path):
    view = sim_engine.upload(noise(MIB))
    with mock.patch("dnnl_mem.core.state.Core.allocate", side_effect=dm.OutOfMemoryError):
        dm.save_safetensors(path, {"w": view, "odd": view[1::2]}, wait=False).result()
    assert_same(read(path)["odd"], noise(MIB)[1::2])


def test_a_pool_may_sleep_and_its_engine_close_while_the_save_is_pending(sim, path):
    with slow_disk() as progress, dm.Engine(sim) as engine, dm.Pool(engine, virtual_memory=True) as pool:
        view = engine.upload(noise(MIB), pool=pool)
        future = dm.save_safetensors(path, {"w": view}, progress=progress, wait=False)
        pool.sleep(keep=False)
        del view
    future.result()
    assert_same(read(path)["w"], noise(MIB))
    assert sim.used_bytes("host") == 0


def test_shards_keep_their_types_and_the_folder_of_the_call(tmp_path, monkeypatch):
    with dm.Engine("sim") as engine, slow_disk() as progress:
        tensors = {name: engine.upload(noise(64)).view(name) for name in ("bfloat16", "float8_e5m2")}
        monkeypatch.chdir(tmp_path)
        dm.save_safetensors("blocking", tensors, max_shard_bytes=64, metadata={"a": "b"})
        dm.save_safetensors("first.safetensors", at(0), progress=progress, wait=False)
        future = dm.save_safetensors("later", tensors, max_shard_bytes=64, metadata={"a": "b"}, wait=False)
        monkeypatch.chdir("/")
    future.result()
    blocking, later = (
        {p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in ("blocking", "later")
    )
    assert (later, len(later)) == (blocking, 3)


def test_pending_saves_land_in_the_order_of_their_calls(path, tmp_path):
    landed = []
    with slow_disk() as progress:
        futures = [dm.save_safetensors(path, at(0), progress=progress, wait=False)]
        futures.append(dm.save_safetensors(path, at(1), wait=False))
        futures.append(
            dm.save_safetensors(
                tmp_path / "marker", at(2), progress=lambda *_: landed.append(step_in(path)), wait=False
            )
        )
        assert not any(future.done() for future in futures)
    assert ([future.result() for future in futures], landed) == ([None] * 3, [1])


@pytest.mark.parametrize("shards", [None, 8])
def test_a_pending_save_never_replaces_that_of_a_later_call(path, shards):
    options = {"max_shard_bytes": shards}
    with slow_disk() as progress:
        first = dm.save_safetensors(path, at(0), progress=progress, wait=False)
        second = dm.save_safetensors(path.parent, at(1) | {"b": np.ones(1)}, max_shard_bytes=8, wait=False)
        dm.save_safetensors(path.parent if shards else path, at(2) | {"b": np.ones(1)}, **options)
    assert (first.result(), second.result(), step_in(path.parent)) == (None, None, 2)
    assert not list(path.parent.glob(".*"))


def test_a_signal_handlers_save_prevails_over_the_one_that_it_interrupted(path):
    previous = signal.signal(signal.SIGUSR1, lambda *_: dm.save_safetensors(path, at(2)))
    try:
        dm.save_safetensors(path, at(1), progress=lambda *_: signal.raise_signal(signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (step_in(path), os.listdir(path.parent)) == (2, [path.name])


def test_an_earlier_save_still_lands_if_the_later_one_fails(path):
    with slow_disk() as progress:
        first = dm.save_safetensors(path, at(1), progress=progress, wait=False)
        with pytest.raises(ZeroDivisionError):
            dm.save_safetensors(path, at(2), progress=lambda *_: 1 / 0)
    assert (first.result(), step_in(path)) == (None, 1)


@pytest.mark.parametrize(
    ("sizes", "fits"), [((MIB, MIB), 8), ((MIB, 2 * MIB), MIB), ((MIB, MIB), -MIB), ((8, 8, 8, 8), -8)]
)
def test_a_caller_who_outruns_the_disk_waits(tmp_path, sizes, fits):
    asked, returned = threading.Event(), threading.Event()
    clock = mock.Mock(sleep=lambda _: threading.current_thread().name == "dnnl_mem-save" or asked.set())

    def save(nbytes, **options):
        return dm.save_safetensors(tmp_path / f"{nbytes}.safetensors", at(0, nbytes), wait=False, **options)

    with (
        mock.patch.object(background, "time", clock),
        ThreadPoolExecutor(1) as caller,
        slow_disk() as progress,
    ):
        for nbytes in sizes:
            save(nbytes, progress=progress)
        last = caller.submit(save, abs(fits))
        last.add_done_callback(lambda _: (returned.set(), asked.set()))
        asked.wait()
        assert returned.is_set() == (fits > 0)
    last.result().result()


def test_a_signal_handler_may_wait_for_a_save_while_a_future_is_locked(path):
    with slow_disk() as progress:
        first = dm.save_safetensors(path, at(1), progress=progress, wait=False)
        # As if the handler had interrupted `first.done()`.
        first._condition.acquire()
    try:
        dm.save_safetensors(path, at(2), wait=False).result()
    finally:
        first._condition.release()
    assert (first.result(), step_in(path)) == (None, 2)


def test_a_callback_may_start_more_saves(path):
    futures = []

    def again(*_):
        futures.extend(dm.save_safetensors(path, at(step), wait=False) for step in range(1, 7))

    dm.save_safetensors(path, at(0), progress=again, wait=False).result()
    assert (futures[-1].result(), step_in(path)) == (None, 6)


def test_bad_input_is_refused_at_the_call(engine, path):
    view = engine.upload(noise(64))
    with pytest.raises(dm.InvalidArgumentError, match="complex128"):
        dm.save_safetensors(path, {"w": view.view(np.complex128)}, wait=False)
    with view.map(), pytest.raises(dm.MapError):
        dm.save_safetensors(path, {"w": view}, wait=False)
    with pytest.raises(TypeError, match="wait"):
        dm.save_safetensors(path, {"w": view}, wait="no")
    assert engine.stats("host").requested == (64 if view.storage.kind == "host" else 0)


@pytest.mark.parametrize("ask", [Future.result, Future.exception, None])
def test_an_error_keeps_the_old_file_frees_the_snapshot_and_is_reported_once(sim_engine, path, ask):
    dm.save_safetensors(path, at(1))
    with warnings.catch_warnings(record=True, action="always") as caught:
        future = dm.save_safetensors(
            path, {"w": sim_engine.upload(noise(MIB))}, progress=lambda *_: 1 / 0, wait=False
        )
        dm.save_safetensors(path.with_name("next.safetensors"), at(2), wait=False).result()
        assert sim_engine.stats("host").requested == 0
        with contextlib.suppress(ZeroDivisionError):
            assert ask is None or isinstance(getattr(future, ask.__name__)(), ZeroDivisionError)
        del future
        gc.collect()
        for thread in threading.enumerate():
            if thread.name == "dnnl_mem-save":
                thread.join()
    assert [(each.filename, "ZeroDivisionError" in str(each.message)) for each in caught] == [
        (__file__, True)
    ] * (not ask)
    assert (step_in(path), sorted(os.listdir(path.parent))) == (1, [path.name, "next.safetensors"])


ENDINGS = {
    "returns": "save()",
    "raises": "save(); raise SystemExit(0)",
    "from an exit handler": "atexit.register(save)",
    "from a thread that outlives it": "Thread(target=lambda: (main_thread().join(), save())).start()",
    "in a worker": "multiprocessing.get_context('fork').Process(target=save).start()",
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_a_pending_save_ends_before_the_process_and_an_error_is_printed(path, ending):
    result = run_python(f"""
        import atexit, multiprocessing, time, numpy as np, dnnl_mem as dm
        from threading import Thread, main_thread
        dm.save_safetensors
        kept = []
        def save():
            view = dm.Engine("sim").upload(np.full(1 << 21, 5))
            slowly = lambda *_: time.sleep(0.02)
            dm.save_safetensors({str(path)!r}, {{"step": view}}, progress=slowly, wait=False)
            kept.append(dm.save_safetensors("/no/such/folder/a", {{"step": view[:1]}}, wait=False))
        {ending}
    """)
    assert (result.returncode, step_in(path)) == (0, 5)
    assert result.stderr.count("RuntimeWarning: the background save to '/no/such/folder/a' failed") == 1


def test_a_forked_child_does_not_wait_for_its_parents_saves(path):
    result = run_python(f"""
        import os, threading, warnings, numpy as np, dnnl_mem as dm
        warnings.simplefilter("ignore", DeprecationWarning)
        path, free = {str(path)!r}, threading.Event()
        dm.save_safetensors(path, {{"step": np.full(1, 1)}}, progress=lambda *_: free.wait(), wait=False)
        if not (child := os.fork()):
            dm.save_safetensors(path + ".child", {{"step": np.full(1, 2)}}, wait=False).result()
            raise SystemExit
        assert os.waitpid(child, 0)[1] == 0
        free.set()
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert (step_in(path), step_in(f"{path}.child")) == (1, 2)


def test_ctrl_c_during_the_wait_at_exit_says_which_save_is_lost(path):
    result = run_python(f"""
        import os, signal, threading, numpy as np, dnnl_mem as dm
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt(*_):
            threading.main_thread().join()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            threading.Event().wait()
        dm.save_safetensors({str(path)!r}, {{"step": np.ones(1)}}, progress=interrupt, wait=False)
    """)
    assert f"save to {str(path)!r} was still pending" in result.stderr
