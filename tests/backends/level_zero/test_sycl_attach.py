"""`attach` with a stand-in for `torch.xpu` over a real SYCL queue. `make test-dpctl` runs these."""

import ctypes
import gc
import importlib
import runpy
import sys
import time
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import dnnl_mem as dm
from tests.backends.level_zero.sycl_support import (
    TWO_GPUS,
    WITH_OPENCL,
    copy_late,
    delay,
    dpnp_tensors,
    everywhere,
    handle_of,
    in_child,
    list_of,
    on_both_adapters,
    on_first_adapter,
    on_one_rig,
    on_second_adapter,
    usm_at,
)
from tests.backends.level_zero.xe import Xe
from tests.helpers import assert_same

DATA = np.arange(64, dtype=np.float32)


class XpuStream:
    """As torch's: an in-order queue in the default context."""

    def __init__(self, device="level_zero:gpu"):
        self.queue = importlib.import_module("dpctl").SyclQueue(device, property="in_order")
        self.sycl_queue = self.queue.addressof_ref()

    def synchronize(self):
        self.queue.wait()


class XpuTensor:
    """As torch's: it announces torch's number for the GPU, packs SYCL's, and ignores an integer stream."""

    def __init__(self, stream, values):
        self.array = dpnp_tensors().asarray(values, sycl_queue=stream.queue)

    def __dlpack_device__(self):
        return 14, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream is None or type(stream) is int
        return self.array.__dlpack__(max_version=max_version)


def attach(stream, device="xpu", *, built_with_xpu=True):
    torch = mock.NonCallableMock(__version__="2.13.0")
    torch.cuda.MemPool = torch.autograd.Function = object
    torch.device = lambda name: SimpleNamespace(type=name)
    torch.accelerator.current_accelerator.return_value = "xpu"
    torch.version.xpu = "20260000" if built_with_xpu else None
    with pytest.MonkeyPatch.context() as patch:
        # Modules that this imports keep the stand-in, which must not keep the stream.
        patch.setattr(torch.xpu, "current_stream", lambda device: stream)
        patch.setitem(sys.modules, "torch", torch)
        return runpy.run_module("dnnl_mem.interop.torch")["attach"](device)


class Attached:
    """An attached engine with `DATA` in a storage, which torch's stream knows only by its address."""

    def __init__(self, kind="device"):
        self.current = XpuStream()
        self.queue, self.torchs_list = self.current.queue, list_of(self.current.sycl_queue)
        self.engine, self.service = attach(self.current)
        self.view = self.engine.upload(DATA, kind)
        self.zeros = self.engine.upload(0 * DATA).storage
        self.service.wait()
        self.bare = usm_at(self.queue, self.view.storage.data_handle, DATA.nbytes)
        self.negated = dpnp_tensors().asarray(-DATA, sycl_queue=self.queue).usm_data

    def clear(self, way):
        """Zero the storage on the service stream, by a fill or by a copy that we append as a user would."""
        storage = self.view.storage
        if way == "fill":
            self.service.fill(storage, 0)
            return
        append_copy = ctypes.CDLL("libze_loader.so.1").zeCommandListAppendMemoryCopy
        arguments = (
            self.service.native,
            storage.data_handle,
            self.zeros.data_handle,
            DATA.nbytes,
            None,
            0,
            None,
        )
        with self.service.using(storage, self.zeros):
            assert append_copy(*map(ctypes.c_void_p, arguments)) == 0

    def read(self, memory):
        self.queue.wait()
        return memory.copy_to_host().view(DATA.dtype)


@everywhere
@pytest.mark.parametrize("device", ["xpu", None])
def test_the_engine_is_in_torchs_context_and_each_side_sees_the_others_bytes(device):
    current = XpuStream()
    engine, stream = attach(current, device)
    with engine:
        assert engine.native[:2] == (
            handle_of(current.queue.sycl_context),
            handle_of(current.queue.sycl_device),
        )
        assert stream is engine.service_stream
        tensor = XpuTensor(current, DATA)
        with engine.from_dlpack(tensor).map() as array:
            array += 1
        assert_same(dpnp_tensors().asnumpy(tensor.array), DATA + 1)
        assert_same(dpnp_tensors().asnumpy(dpnp_tensors().from_dlpack(engine.upload(DATA))), DATA)


@on_second_adapter
def test_work_goes_on_torchs_list_with_no_wait():
    both = Attached()
    with both.engine:
        assert both.service.native == both.torchs_list
        with Xe().hold(both.torchs_list):
            earlier = both.queue.memcpy_async(both.negated, both.bare, DATA.nbytes)
            both.service.fill(both.view.storage, 0)
            assert earlier.execution_status.name != "complete"
        assert_same(both.read(both.negated), DATA)
        assert_same(both.read(both.bare), 0 * DATA)


@on_first_adapter
def test_the_service_stream_has_a_list_of_its_own():
    both = Attached()
    with both.engine:
        assert both.service.native != both.torchs_list


@everywhere
@pytest.mark.parametrize("way", ["fill", "using"])
def test_the_service_stream_waits_for_torchs_earlier_read(way):
    both = Attached()
    with both.engine:
        copy_late(both.queue, both.negated, both.bare)
        both.clear(way)
        both.service.wait()
        assert_same(both.read(both.negated), DATA)


@everywhere
@pytest.mark.parametrize("way", ["fill", "using"])
def test_torchs_later_read_sees_the_service_streams_write(way):
    both = Attached()
    with both.engine:
        delay(both.service.native)
        both.clear(way)
        assert_same(both.read(both.bare), 0 * DATA)


@everywhere
def test_a_stream_of_the_users_does_not_take_turns_with_torch():
    both = Attached()
    with both.engine, dm.Stream(both.engine) as other:
        storage = both.engine.allocate(256, stream=other)
        with Xe().hold(both.torchs_list):
            torchs = both.queue.memcpy_async(both.bare, both.negated, DATA.nbytes)
            other.fill(storage, 7)
            other.wait()
            assert torchs.execution_status.name != "complete"
        both.queue.wait()


@everywhere
@pytest.mark.parametrize("kind", ["device", "host"])
def test_a_map_waits_for_torch_even_if_it_copies_nothing(kind):
    both = Attached(kind)
    with both.engine:
        # The write to host memory may go to another list, where it still follows the copy that is held.
        spare = dpnp_tensors().asarray(DATA, sycl_queue=both.queue).usm_data
        copy_late(both.queue, spare, both.negated)
        both.queue.memcpy_async(both.bare, spare, DATA.nbytes)
        with both.view.map(access="read") as array:
            assert_same(array, -DATA)


@everywhere
def test_torchs_stream_lives_as_long_as_our_memory_and_works_afterwards():
    current = XpuStream()
    queue, alive = current.queue, weakref.ref(current)
    engine, stream = attach(current)
    view = engine.upload(DATA)
    engine.close()
    del current, engine, stream
    gc.collect()
    assert alive() is not None
    assert_same(view.download(), DATA)
    del view
    gc.collect()
    # A drop may not use torch's list. Later calls queue events on it, and clean up once those have passed.
    deadline = time.monotonic() + 30
    while alive() is not None and time.monotonic() < deadline:
        dm.Engine("level_zero").close()
        gc.collect()
    assert alive() is None
    assert_same(dpnp_tensors().asnumpy(dpnp_tensors().asarray(DATA, sycl_queue=queue)), DATA)


@on_both_adapters
def test_the_gpu_is_found_by_its_handle_whatever_its_number():
    code = """
        from tests.backends.level_zero.test_sycl_attach import XpuStream, XpuTensor, attach
        current = XpuStream("level_zero:gpu:1")
        engine, _ = attach(current)
        assert engine.info.name == "level_zero:1"
        tensor = XpuTensor(current, DATA)
        assert engine.from_dlpack(tensor).download().tolist() == DATA.tolist()
        # torch.from_dlpack(device=...) copies unless these are equal.
        assert engine.upload(DATA).__dlpack_device__() == tensor.array.__dlpack_device__() == (14, 2)
    """
    in_child(code, **TWO_GPUS, **WITH_OPENCL)


@on_one_rig
def test_a_torch_without_xpu_is_refused():
    with pytest.raises(dm.UnsupportedError, match="cannot attach"):
        attach(XpuStream(), built_with_xpu=False)
