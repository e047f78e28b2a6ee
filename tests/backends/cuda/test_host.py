"""Pinned memory in huge pages, and calls that keep the GIL."""

import ctypes
import os

import numpy as np
import pytest

from dnnl_mem import _os
from dnnl_mem.drivers import host_memory
from dnnl_mem.drivers.base import Allocation, Direction, Kind
from dnnl_mem.drivers.cuda.bindings import Status
from dnnl_mem.errors import DriverError, OutOfMemoryError
from tests.backends.cuda.conftest import FAKE
from tests.backends.cuda.support import MIB, current_context, noise

SIZE = 4 * MIB + 4096
ON_THE_FAKE = pytest.mark.parametrize("warm_context", [FAKE], indirect=True)


@pytest.fixture(params=[0, -1], ids=["huge pages", "none to be had"])
def has_huge_pages(request, monkeypatch):
    """Linux's answer is ours to give, since an old one always refuses."""
    monkeypatch.setattr(_os, "madvise", lambda *arguments: request.param)
    return not request.param


def test_pinned_memory_is_the_same_either_way(bench, has_huge_pages):
    (address, array), device = bench.pinned(SIZE), bench.allocate(Kind.DEVICE, SIZE)
    assert bench.driver.query(address + SIZE - 1) == Allocation(Kind.HOST, address, SIZE)
    bench.write(device, noise(SIZE))
    bench.driver.row_kernel.copy(bench.stream, address, 0, device, 0, SIZE // 4096, 4096, 16)
    bench.wait()
    assert np.array_equal(array, noise(SIZE))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_shares_pinned_memory(bench, monkeypatch):
    monkeypatch.setattr(_os, "madvise", lambda *arguments: 0)
    address, array = bench.pinned(SIZE)
    array[0] = 7
    if not (child := os.fork()):
        array[-1] = array[0] + 1
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert bench.read(address, SIZE)[-1] == 8


def test_more_than_the_machine_has_is_out_of_memory(bench):
    with pytest.raises(OutOfMemoryError):
        bench.driver.allocate(Kind.HOST, 1 << 46)


@ON_THE_FAKE
def test_huge_pages_are_registered_and_stay_mapped_until_cuda_lets_go(bench, fake_cuda, has_huge_pages):
    call, live = "cuMemHostUnregister" if has_huge_pages else "cuMemFreeHost", fake_cuda.fake_live()
    address = bench.driver.allocate(Kind.HOST, SIZE)
    fake_cuda.fake_fail(call.encode(), Status.OPERATING_SYSTEM, 0)
    with pytest.raises(DriverError, match=call):
        bench.driver.free(Kind.HOST, address)
    assert host_memory.is_mapped(address, SIZE)
    bench.driver.free(Kind.HOST, address)
    assert not host_memory.is_mapped(address, SIZE)
    assert fake_cuda.fake_live() == live


@ON_THE_FAKE
def test_a_refused_registration_falls_back_on_cuda(bench, fake_cuda, monkeypatch):
    monkeypatch.setattr(_os, "madvise", lambda *arguments: 0)
    fake_cuda.fake_fail(b"cuMemHostRegister_v2", Status.NOT_SUPPORTED, 0)
    address = bench.allocate(Kind.HOST, SIZE)
    assert bench.driver.query(address) == Allocation(Kind.HOST, address, SIZE)


def test_only_short_calls_keep_the_gil_and_only_when_asked(bench, monkeypatch):
    driver, cuda, twins = bench.driver, bench.driver.context.cuda, []
    (host, array), device, before = bench.pinned(64), bench.allocate(Kind.DEVICE, 64), current_context()
    keeping_gil = cuda.keeping_gil
    monkeypatch.setattr(cuda, "keeping_gil", lambda call: twins.append(keeping_gil(call)) or twins[-1])

    def calls():
        driver.copy(bench.stream, host, device, 64, Direction.DEVICE_TO_HOST)
        assert driver.synchronize(bench.stream, None)
        driver.free(Kind.DEVICE, driver.allocate(Kind.DEVICE, 64))

    bench.write(device, noise(64))
    driver.keep_gil(calls)
    assert np.array_equal(array, noise(64))
    names = {twin.__name__ for twin in twins if not twin.__name__.startswith("cuCtx")}
    assert names == {"cuMemcpyAsync", "cuStreamQuery", "cuMemAlloc_v2"}
    assert all(twin._flags_ & ctypes._FUNCFLAG_PYTHONAPI for twin in twins)
    twins.clear()
    calls()
    assert not twins
    assert before in (0, current_context())
