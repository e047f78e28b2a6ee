"""`attach` with a stand-in for `torch.xpu` over a real SYCL queue. `make test-dpctl` runs these.

The driver finishes each copy as it is queued, so order shows only in the calls that reach it.
"""

import gc
import importlib
import runpy
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers.level_zero import discovery
from tests.backends.level_zero.sycl_support import (
    TWO_GPUS,
    WITH_OPENCL,
    dpnp_tensors,
    everywhere,
    handle_of,
    in_child,
    list_of,
    on_both_adapters,
    on_first_adapter,
    on_one_rig,
    on_second_adapter,
)
from tests.helpers import assert_same

DATA = np.arange(64, dtype=np.float32)


class XpuStream:
    """As torch's: an in-order queue in the default context. `calls` gets a note of each wait."""

    def __init__(self, device="level_zero:gpu"):
        self.queue = importlib.import_module("dpctl").SyclQueue(device, property="in_order")
        self.sycl_queue = self.queue.addressof_ref()
        self.calls = []

    def synchronize(self):
        self.calls.append("torch waited")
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
    torch.cuda.MemPool = object
    torch.device = lambda name: SimpleNamespace(type=name)
    torch.accelerator.current_accelerator.return_value = "xpu"
    torch.version.xpu = "20260000" if built_with_xpu else None
    torch.xpu.current_stream = lambda device: stream
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch", torch)
        return runpy.run_module("dnnl_mem.interop.torch")["attach"](device)


@pytest.fixture
def current(monkeypatch):
    """torch's stream, whose `calls` also get our fills and copies, and our waits that succeed."""
    stream, ze = XpuStream(), discovery.devices()[0].platform.ze

    def note(name, entry):
        def noted(handle, *arguments, function=getattr(ze, name)):  # noqa: B008
            if not (status := function(handle, *arguments)):
                stream.calls.append(entry(handle))
            return status

        monkeypatch.setattr(ze, name, noted)

    for name in ("zeCommandListAppendMemoryFill", "zeCommandListAppendMemoryCopy"):
        note(name, lambda handle: ("queued on", handle))
    for name in ("zeCommandListHostSynchronize", "zeEventHostSynchronize"):
        note(name, lambda handle: "we waited")
    return stream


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
def test_work_goes_on_torchs_list_with_no_wait(current):
    engine, stream = attach(current)
    with engine:
        assert stream.native == list_of(current.sycl_queue)
        storage = engine.allocate(256)
        current.calls.clear()
        stream.fill(storage, 7)
        assert current.calls == [("queued on", list_of(current.sycl_queue))]


@on_first_adapter
def test_the_service_streams_work_goes_on_our_own_list_between_two_host_waits(current):
    engine, service = attach(current)
    with engine:
        assert service.native != list_of(current.sycl_queue)
        storage = engine.allocate(256)
        current.calls.clear()
        service.fill(storage, 7)
        first, *_, last = current.calls
        assert (first, last) == ("torch waited", "we waited")
        assert ("queued on", service.native) in current.calls


@on_first_adapter
def test_a_stream_of_the_users_does_not_take_turns_with_torch(current):
    with attach(current)[0] as engine, dm.Stream(engine) as other:
        storage = engine.allocate(256, stream=other)
        current.calls.clear()
        other.fill(storage, 7)
        assert current.calls == [("queued on", other.native)]


@on_first_adapter
def test_a_using_block_lies_between_two_host_waits_too(current):
    engine, stream = attach(current)
    with engine:
        storage = engine.allocate(256)
        current.calls.clear()
        with stream.using(storage):
            assert current.calls == ["torch waited"]
        assert current.calls[-1] == "we waited"


@on_first_adapter
def test_a_map_that_copies_nothing_still_waits_for_torch(current):
    with attach(current)[0] as engine:
        storage = engine.allocate(256, "host")
        current.calls.clear()
        with storage.map():
            assert "torch waited" in current.calls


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
    # Cleanup that had to wait for an event runs in a later call.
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
