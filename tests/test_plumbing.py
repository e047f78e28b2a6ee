"""The operating system's calls and the Ctrl-C idioms, which each have one module."""

import threading

import pytest

from dnnl_mem import _interrupts, _os
from tests.backends.host_checks import in_forked_child
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def files_with(text):
    package = ROOT / "dnnl_mem"
    return {str(path.relative_to(package)) for path in package.rglob("*.py") if text in path.read_text()}


def is_free(lock):
    """Our locks are re-entrant, so only another thread can tell."""
    answers = []
    thread = threading.Thread(target=lambda: answers.append(_interrupts.if_free(lock, lambda: True)))
    thread.start()
    thread.join()
    return answers == [True]


def test_libc_is_bound_in_one_module():
    assert files_with("DLL(None") == {"_os.py"}


def test_fork_handlers_are_registered_in_one_module():
    assert files_with("register_at_fork") == {"_os.py"}


def test_a_lock_that_another_thread_held_at_the_fork_is_free_in_the_child():
    lock, held, forked = _os.new_lock(), threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            forked.wait()

    def child():
        return _interrupts.if_free(lock, lambda: True) and is_free(lock)

    thread = threading.Thread(target=hold)
    thread.start()
    try:
        assert held.wait(10)
        assert in_forked_child(child)
        assert not is_free(lock)
    finally:
        forked.set()
        thread.join()


def test_a_lock_that_the_forking_thread_held_is_still_its_own_in_the_child():
    lock = _os.new_lock()

    def child():
        assert not is_free(lock)
        lock.release()
        return is_free(lock)

    with lock:
        assert in_forked_child(child)


def test_a_child_tells_the_objects_of_the_fork_before_it_calls_the_handlers(monkeypatch):
    calls = []

    class Watcher:
        def _after_fork(self):
            calls.append("object")

    def child():
        assert calls == ["object", "handler"]
        return is_free(_os.import_lock)

    monkeypatch.setattr(_os, "_handlers", [lambda: calls.append("handler")])
    _os.watch_forks(watcher := Watcher())
    assert in_forked_child(child)
    assert not calls
    del watcher
