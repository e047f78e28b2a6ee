"""A save ends, whoever else has a lock on its folder and whatever interrupts it."""

import fcntl
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import dnnl_mem as dm
from dnnl_mem.checkpoint import locking
from tests.checkpoints.steps import before_each_call, file_system, files_of, save, value_in, weights

pytestmark = pytest.mark.timeout(30)


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture
def on_sigterm():
    earlier = signal.getsignal(signal.SIGTERM)
    yield lambda call: signal.signal(signal.SIGTERM, lambda *_: call())
    signal.signal(signal.SIGTERM, earlier)


@pytest.fixture
def stuck_save(tmp_path):
    """A save of ones that stays in the middle of its commit until the test ends."""
    inside, go = threading.Event(), threading.Event()

    def stay(name, *_):
        if name == "replace" and not inside.is_set():
            inside.set()
            go.wait()

    with before_each_call(stay), ThreadPoolExecutor() as pool:
        saving = pool.submit(save, tmp_path, "two", 1)
        inside.wait()
        yield
        go.set()
        saving.result()
    assert (value_in(tmp_path), set(os.listdir(tmp_path))) == (1, files_of("two"))


def at_call(number, name, action):
    calls = itertools.count()
    return before_each_call(lambda called, *_: called == name and next(calls) == number and action())


@pytest.mark.parametrize("how", [fcntl.LOCK_SH, fcntl.LOCK_EX])
@pytest.mark.parametrize("form", ["file", "two"])
def test_a_flock_on_the_folder_and_its_files_is_not_waited_for(tmp_path, form, how):
    save(tmp_path, form, 1)
    descriptors = [os.open(path, os.O_RDONLY) for path in (tmp_path, *tmp_path.iterdir())]
    try:
        for descriptor in descriptors:
            fcntl.flock(descriptor, how)
        save(tmp_path, form, 2)
    finally:
        list(map(os.close, descriptors))
    assert value_in(tmp_path) == 2


@pytest.mark.parametrize("on_a_thread", [False, True], ids=["saves", "waits for a thread that saves"])
@pytest.mark.parametrize(("outer", "inner"), [("two", "two"), ("two", "file"), ("file", "four")])
def test_a_handler_that_saves_at_each_step_of_a_commit_lands_last(
    tmp_path, on_sigterm, outer, inner, on_a_thread
):
    def handler():
        with ThreadPoolExecutor() as pool:
            pool.submit(save, tmp_path, inner, 3).result() if on_a_thread else save(tmp_path, inner, 3)
        loaded.append(value_in(tmp_path))

    def send(step, name, *_):
        if (name == "replace" or steps) and not sent:
            steps.append(name)
            if len(steps) > step:
                sent.append(name)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    on_sigterm(handler)
    for step in itertools.count():
        steps, sent, loaded = [], [], []
        save(tmp_path, "two", 1)
        with before_each_call(partial(send, step)):
            save(tmp_path, outer, 2)
        if not sent:
            break
        assert (loaded, value_in(tmp_path), set(os.listdir(tmp_path))) == ([3], 3, files_of(inner))
    assert step > 3


@pytest.mark.parametrize("kind", ["local", "fat"])
def test_a_handler_that_saves_and_exits(tmp_path, on_sigterm, kind):
    def handler():
        save(tmp_path, "four", 3)
        raise SystemExit

    on_sigterm(handler)
    save(tmp_path, "two", 1)
    terminate = at_call(2 if kind == "fat" else 0, "replace", lambda: os.kill(os.getpid(), signal.SIGTERM))
    with file_system(kind), terminate, pytest.raises(SystemExit):
        save(tmp_path, "two", 2)
    assert (value_in(tmp_path), set(os.listdir(tmp_path))) == (3, files_of("four"))


def test_a_save_from_within_a_commit_is_refused_only_for_the_same_folder(tmp_path):
    def finalizer():
        save(tmp_path / "other", "two", 2)
        with pytest.raises(dm.InvalidArgumentError, match="within another save"):
            save(tmp_path / "model", "two", 2)

    with at_call(0, "replace", finalizer):
        save(tmp_path / "model", "two", 1)
    assert (value_in(tmp_path / "model"), value_in(tmp_path / "other")) == (1, 2)


def test_the_wait_for_a_stopped_save_ends(tmp_path, stuck_save, monkeypatch):
    monkeypatch.setattr(locking, "_PATIENCE_SECONDS", 0)
    with pytest.raises(TimeoutError, match="whose process is stopped"):
        save(tmp_path, "four", 2)


def test_ctrl_c_ends_that_wait(tmp_path, stuck_save, monkeypatch, request):
    # A shell starts a background job with the signal ignored.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    presses = [signal.SIGINT]

    def try_lock(descriptor, real=locking._try_lock_folder):
        if presses:
            signal.pthread_kill(threading.main_thread().ident, presses.pop())
        return real(descriptor)

    monkeypatch.setattr(locking, "_try_lock_folder", try_lock)
    with pytest.raises(KeyboardInterrupt):
        dm.save_safetensors(tmp_path, weights(2), max_shard_bytes=24)
