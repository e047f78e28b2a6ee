"""The CuPy allocator, over a stand-in for CuPy. `test_cuda.py` has the real one."""

import importlib.util
import pickle
import sys
from types import SimpleNamespace

import pytest

import dnnl_mem as dm
from tests.helpers import MIB


class CupyOutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"{size} {total} {limit}")

    def __reduce__(self):
        raise AssertionError("CuPy's would lose our message")


@pytest.fixture
def allocator(monkeypatch, sim_engine):
    stream = SimpleNamespace(ptr=sim_engine.service_stream.native)
    cuda = SimpleNamespace(
        memory=SimpleNamespace(OutOfMemoryError=CupyOutOfMemoryError),
        runtime=SimpleNamespace(getDevice=lambda: 0),
        get_current_stream=lambda: stream,
        ExternalStream=type("ExternalStream", (), {}),
    )
    spec = importlib.util.find_spec("dnnl_mem.interop.cupy")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    monkeypatch.setattr(module, "cuda_index", lambda *_: 0)
    return module.allocator


def test_running_out_raises_an_error_that_both_sides_catch(allocator, sim_engine):
    allocate = allocator(sim_engine, pool=dm.Pool(sim_engine, limit=4 * MIB))
    with pytest.raises(CupyOutOfMemoryError, match="limit") as caught:
        allocate(8 * MIB)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, dm.OutOfMemoryError)
        assert (error.requested, str(error)) == (8 * MIB, str(caught.value))
