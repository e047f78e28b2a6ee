"""Collapsing a large mapping into huge pages on several threads. Linux's answer is ours to give."""

import _thread
import ctypes
import mmap
import os
import threading
import time
from functools import partial

import pytest

from dnnl_mem import _os
from dnnl_mem.drivers import host_memory
from dnnl_mem.drivers.base import HUGE_PAGE
from tests.ipc.peers import eventually
from tests.support import run_python

PAGES = 9
SIZE = PAGES * HUGE_PAGE + mmap.PAGESIZE


def is_touched(address):
    state = ctypes.c_ubyte()
    return not _os.mincore(address, 1, ctypes.byref(state)) and state.value & 1


@pytest.fixture(autouse=True)
def processors(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))


@pytest.fixture
def collapses(monkeypatch):
    """The thread of each call, and those of its huge pages that had been touched."""
    calls = []

    def madvise(address, nbytes, advice):
        pages = list(filter(is_touched, range(address, address + nbytes, HUGE_PAGE)))
        calls.append((threading.get_ident(), pages))
        return 0

    monkeypatch.setattr(_os, "madvise", madvise)
    return calls


def assert_each_page_once(collapses, address, count):
    pages = sorted(page for _, share in collapses for page in share)
    assert pages == list(range(address, address + count * HUGE_PAGE, HUGE_PAGE))


@pytest.mark.parametrize(
    ("pages", "cpus", "threads"), [(1, 64, 1), (3, 64, 1), (PAGES, 64, 4), (PAGES, 3, 3), (160, 64, 8)]
)
def test_the_threads_are_bounded_by_the_size_and_the_processors(collapses, monkeypatch, pages, cpus, threads):
    together, record = threading.Barrier(threads, timeout=10), _os.madvise
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)))
    monkeypatch.setattr(_os, "madvise", lambda *arguments: 0 * together.wait() + record(*arguments))
    _owner, address = host_memory.map_huge_pages(pages * HUGE_PAGE + mmap.PAGESIZE)
    assert_each_page_once(collapses, address, pages)
    assert len({thread for thread, _ in collapses} | {threading.get_ident()}) == threads


@pytest.mark.parametrize("refused", range(4))
def test_one_refusal_is_enough(monkeypatch, refused):
    answers = [-1 if number == refused else 0 for number in range(4)]
    monkeypatch.setattr(_os, "madvise", lambda *_: answers.pop())
    assert host_memory.map_huge_pages(SIZE) is None


def test_the_caller_does_everything_if_no_thread_can_be_started(collapses, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(_thread, "start_new_thread", refuse)
    _owner, address = host_memory.map_huge_pages(SIZE)
    assert_each_page_once(collapses, address, PAGES)


def test_a_thread_that_starts_late_touches_nothing(collapses, monkeypatch):
    late = []
    monkeypatch.setattr(_thread, "start_new_thread", lambda work, args: late.append(partial(work, *args)))
    owner, address = host_memory.map_huge_pages(SIZE)
    first_bytes = host_memory.as_array(address, SIZE, owner)[::HUGE_PAGE]
    first_bytes[...] = 7
    for work in late:
        work()
    assert len(late) == 3 and set(first_bytes) == {7}
    assert_each_page_once(collapses, address, PAGES)


def test_after_ctrl_c_the_mapping_lives_for_as_long_as_a_thread_uses_it(monkeypatch):
    in_use, may_end, start = [], threading.Event(), _thread.start_new_thread

    def madvise(address, nbytes, advice):
        in_use.append((address, nbytes))
        return not may_end.wait(10)

    def start_and_interrupt(*arguments):
        start(*arguments)
        while not in_use:
            time.sleep(0.001)
        raise KeyboardInterrupt

    monkeypatch.setattr(_os, "madvise", madvise)
    monkeypatch.setattr(_thread, "start_new_thread", start_and_interrupt)
    try:
        host_memory.map_huge_pages(SIZE)
    except KeyboardInterrupt:
        pass
    assert host_memory.is_mapped(*in_use[0])
    may_end.set()
    eventually(lambda: not host_memory.is_mapped(*in_use[0]))


def test_it_works_in_a_finalizer_and_at_exit():
    result = run_python(f"""
        import atexit, functools, os
        from dnnl_mem import _os
        from dnnl_mem.drivers.host_memory import map_huge_pages

        # A function written here would keep this module, and so `last`, alive.
        _os.madvise = functools.partial(min, 0)

        class Pins:
            def __del__(self, map_huge_pages=map_huge_pages, write=os.write):
                write(1, b"%d" % bool(map_huge_pages({SIZE})))

        Pins()
        atexit.register(lambda: Pins() and None)
        last = Pins()
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "111", "")
