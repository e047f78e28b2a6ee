"""`Engine.from_stream` with the streams of torch and CuPy. These run on a GPU, and on the fake library."""

import gc
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import dnnl_mem as dm
from tests.backends.cuda import frameworks
from tests.backends.cuda.frameworks import NBYTES
from tests.backends.cuda.test_frameworks import ON_FAKE, current, theirs  # noqa: F401


class TheirStream(SimpleNamespace):
    """Unlike its base, it can be referred to weakly."""

    __hash__ = object.__hash__

    def synchronize(self):
        raise AssertionError("nothing should wait for it on the host")


def stream_of(framework):
    """The object that the framework gives for its current stream."""
    if isinstance(framework, frameworks.FakeTorch):
        return TheirStream(cuda_stream=framework.current, device_index=0)
    if isinstance(framework, frameworks.FakeCupy):
        sys.modules["cupy"].cuda.runtime = SimpleNamespace(getDevice=lambda: 0)
        return TheirStream(ptr=framework.current, device_id=0 if framework.current else -1)
    if isinstance(framework, frameworks.Cupy):
        return framework.cupy.cuda.get_current_stream()
    return framework.torch.cuda.current_stream()


def test_the_service_stream_is_the_frameworks_and_follows_its_work(theirs, current):  # noqa: F811
    with current(), dm.Engine.from_stream(stream_of(theirs)) as engine:
        assert engine.info.name == "cuda:0"
        assert engine.service_stream.native == theirs.current
        view = engine.upload(np.full(NBYTES, 1, np.uint8))
        tensor = theirs.take(view)
        theirs.busy()
        theirs.fill(tensor, 2)
        assert set(view.download().tolist()) == {2}
        theirs.busy()
        engine.service_stream.fill(view, 3)
        assert theirs.read(tensor) == {3}


@pytest.mark.parametrize("theirs", [pytest.param(frameworks.FakeTorch, marks=ON_FAKE)], indirect=True)
def test_the_stream_is_kept_while_the_engines_memory_lives_and_is_never_destroyed(theirs):  # noqa: F811
    with theirs.side():
        stream = stream_of(theirs)
        engine, watch = dm.Engine.from_stream(stream), weakref.ref(stream)
        storage = engine.allocate(NBYTES)
        engine.close()
        del stream, engine
        gc.collect()
        assert watch() is not None
        del storage
        gc.collect()
        assert watch() is None
        theirs.check("cuStreamSynchronize", theirs.current)


@ON_FAKE
@pytest.mark.parametrize(
    "stream",
    [
        TheirStream(cuda_stream=0, device_index=1),
        TheirStream(ptr=0, device_id=1),
        TheirStream(ptr=0, device_id=-1),
    ],
    ids=["torch", "cupy", "cupy's current device"],
)
def test_the_engine_is_on_the_streams_device(stream, monkeypatch):
    cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(getDevice=lambda: 1)))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with dm.Engine.from_stream(stream) as engine:
        assert engine.info.name == "cuda:1"


@pytest.mark.parametrize("wrong", [None, 0, 1 << 40, "cuda", np.zeros(3), SimpleNamespace(ptr=0)], ids=repr)
def test_anything_else_is_a_type_error(wrong):
    with pytest.raises(TypeError, match="stream of PyTorch or CuPy"):
        dm.Engine.from_stream(wrong)


@pytest.mark.parametrize(
    "memory",
    [SimpleNamespace(ptr=0, device_id=0), SimpleNamespace(sycl_queue=object())],
    ids=["CuPy's MemoryPointer", "dpnp's array"],
)
def test_a_frameworks_memory_is_a_type_error(memory):
    with pytest.raises(TypeError, match="stream of PyTorch or CuPy"):
        dm.Engine.from_stream(memory)


def test_a_stream_of_our_own_is_a_type_error_too():
    with dm.Engine("cpu") as engine, pytest.raises(TypeError, match="not Stream"):
        dm.Engine.from_stream(engine.service_stream)
