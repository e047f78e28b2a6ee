"""Frameworks whose queues only the host can wait for, as stand-ins: SYCL's, torch.xpu and torch_npu.

Each holds its work back until it is waited for, where no wait of ours for the device can see it.
"""

import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers.base import Direction
from tests.capsules import Producer, read


class HeldQueue:
    """Its work reaches the device through an engine of its own."""

    def __init__(self, engine):
        self.engine, self.work, self.waits = engine, [], 0

    def copy(self, dst, src):
        self.work.append(partial(self._move, dst, src))

    def _move(self, dst, src):
        driver, stream = self.engine._open_core().driver, self.engine.service_stream
        up = isinstance(src, np.ndarray)
        ends = (dst, src.ctypes.data) if up else (dst.ctypes.data, src)
        driver.copy(stream.native, *ends, 64, Direction.HOST_TO_DEVICE if up else Direction.DEVICE_TO_HOST)
        stream.wait()

    def wait(self, *_):
        self.waits += 1
        while self.work:
            self.work.pop(0)()

    def query(self):
        return not self.work


def sycl(queue, monkeypatch):
    return {"stream": queue}


def torch_xpu(queue, monkeypatch):
    queue.synchronize = queue.wait
    xpu = SimpleNamespace(is_initialized=lambda: True, device_count=lambda: 1, current_stream=lambda _: queue)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(xpu=xpu))
    return {}


def torch_npu(queue, monkeypatch):
    streams = dict.fromkeys(("current_stream", "default_stream"), lambda _: queue)
    npu = SimpleNamespace(is_initialized=lambda: True, synchronize=queue.wait, **streams)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(npu=npu))
    return {}


ON_LEVEL_ZERO, ON_ASCEND = pytest.mark.rig("fake_level_zero"), pytest.mark.rig("fake_ascend")
AMBIENT = [pytest.param(torch_xpu, marks=ON_LEVEL_ZERO), pytest.param(torch_npu, marks=ON_ASCEND)]


@pytest.fixture
def queue(engine, device_name):
    with dm.Engine(device_name, share_context=engine) as other:
        yield HeldQueue(other)


@pytest.fixture(params=[pytest.param(sycl, marks=ON_LEVEL_ZERO), *AMBIENT])
def export(request, queue, monkeypatch):
    arguments = request.param(queue, monkeypatch)
    return lambda view: read(view.__dlpack__(**arguments)).address


def full(value):
    return np.full(64, value, np.uint8)


def test_a_download_sees_its_work(engine, queue, export):
    view = engine.upload(full(1))
    queue.copy(export(view), full(7))
    assert set(view.download()) == {7}


def test_the_service_streams_work_falls_between_its_earlier_and_later_work(engine, queue, export):
    view, before, after = engine.upload(full(1)), full(0), full(0)
    address = export(view)
    queue.copy(before, address)
    engine.service_stream.fill(view, 7)
    queue.copy(after, address)
    queue.wait()
    assert (set(before), set(after)) == ({1}, {7})


def test_dropped_memory_is_not_reused_under_its_work(engine, queue, export):
    seen = full(0)
    with dm.Pool(engine, limit=2 << 20) as pool:
        view = engine.upload(np.ones(3 << 19, np.uint8), pool=pool)
        queue.copy(seen, export(view))
        del view
        engine.upload(np.zeros(3 << 19, np.uint8), pool=pool).download()
    queue.wait()
    assert set(seen) == {1}


def test_other_memory_and_other_streams_do_not_wait_for_it(engine, queue, export):
    view, private = engine.upload(full(1)), engine.upload(full(1))
    queue.copy(full(0), export(view))
    with private.map() as array:
        array += 1
    dm.Stream(engine).copy(private, view)
    assert set(private.download()) == {1}
    assert not queue.waits
    queue.wait()


@pytest.mark.parametrize("framework", AMBIENT)
def test_an_import_of_a_capsule_sees_its_work(engine, queue, framework, monkeypatch):
    theirs = queue.engine.upload(full(1))
    capsule = theirs.__dlpack__()
    framework(queue, monkeypatch)
    queue.copy(theirs.data_handle, full(7))
    stream, target = dm.Stream(engine), engine.empty(64, np.uint8)
    view = engine.from_dlpack(capsule, stream=stream)
    stream.copy(target, view)
    assert set(target.download()) == {7}
    queue.copy(theirs.data_handle, full(8))
    assert set(view.download()) == {8}


@ON_LEVEL_ZERO
def test_an_import_keeps_the_queue_of_a_sycl_tensor(engine, queue):
    theirs = queue.engine.upload(full(1))
    tensor = Producer(theirs)
    tensor.sycl_queue = queue
    view = engine.from_dlpack(tensor)
    queue.copy(theirs.data_handle, full(7))
    assert set(view.download()) == {7}
