"""Loads and saves with little address space left."""

import numpy as np
import pytest

from tests.checkpoints.slices import filled, save
from tests.helpers import MIB
from tests.support import run_python

PRELUDE = """
    import resource, numpy as np, pytest, dnnl_mem as dm
    engine, checkpoint = dm.Engine("cpu"), dm.open_safetensors(PATH)
    engine.load_safetensors({})

    def leave(mebibytes):
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (mebibytes << 20), resource.RLIM_INFINITY))

    def load(name):
        return engine.load_safetensors({name: checkpoint[name]})[name]
"""
CASES = {
    "a small load takes small buffers": """
    leave(20)
    assert load("small").download().tolist() == list(range(32))
    """,
    "caches give way to the buffers": """
    view = engine.empty(32, "u1")
    in_place = lambda: engine.load_safetensors(checkpoint, into={"small": view})
    for read in (in_place, lambda: np.array(checkpoint["small"])):
        leave(1000)
        engine.allocate(258 << 20)
        leave(2)
        read()
    """,
    "running out is our error": """
    view = engine.empty(32, "u1")
    engine.trim()
    leave(2)
    with pytest.raises(dm.OutOfMemoryError, match="host memory"):
        engine.load_safetensors(checkpoint, into={"small": view})
    leave(30)
    with pytest.raises(dm.OutOfMemoryError, match="host memory"):
        np.asarray(checkpoint["large"][: 8 << 20], "f8")
    """,
    "caches give way to a save": """
    save = lambda: dm.save_safetensors(PATH + "3", {"t": np.arange(4)})
    engine.allocate(258 << 20)
    leave(2)
    save()
    leave(2)
    with pytest.raises(dm.OutOfMemoryError, match="host memory"):
        save()
    """,
    "the file takes no address space": """
    leave(70)
    np.asarray(checkpoint["large"][: 1 << 20])
    assert np.asarray(checkpoint["large"]).nbytes == 40 << 20
    """,
    "caches give way to a header": """
    dm.save_safetensors(PATH + "2", {}, metadata={"text": "x" * (40 << 20)})
    engine.allocate(258 << 20)
    leave(10)
    assert len(dm.open_safetensors(PATH + "2").metadata["text"]) == 40 << 20
    leave(10)
    with pytest.raises(dm.OutOfMemoryError, match="host memory"):
        dm.open_safetensors(PATH + "2")
    """,
}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    tensors = {"small": np.arange(32, dtype="u1"), "large": filled(40 * MIB)}
    return save(tensors, tmp_path_factory.mktemp("short") / "model.safetensors")


@pytest.mark.parametrize("case", CASES)
def test_it_fits_or_raises_out_of_memory(file, case):
    result = run_python((PRELUDE + CASES[case]).replace("PATH", repr(str(file))))
    assert (result.returncode, result.stderr) == (0, "")
