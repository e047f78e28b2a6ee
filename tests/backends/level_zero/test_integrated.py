"""On an integrated GPU, what the host can reach moves in place."""

import numpy as np
import pytest

import dnnl_mem as dm
from tests.backends.level_zero.support import on_integrated
from tests.helpers import MIB, assert_same, noise

pytestmark = on_integrated


@pytest.fixture
def engine():
    with dm.Engine() as engine:
        assert (engine.info.name, engine.info.integrated) == ("level_zero:0", True)
        yield engine


@pytest.mark.parametrize(("kind", "in_place"), [("shared", True), ("host", True), ("device", False)])
def test_loads_uploads_maps_and_saves_make_no_copy_on_the_gpu(engine, xe, tmp_path, kind, in_place):
    values, path = noise(16 * MIB).reshape(4096, -1), tmp_path / "model.safetensors"
    dm.save_safetensors(path, {"w": values})

    def load_into():
        view = engine.empty(values.shape, values.dtype, kind)
        return engine.load_safetensors(path, into={"w": view.T})["w"]

    def map_and_edit():
        with (view := engine.empty(values.shape, values.dtype, kind)).map() as array:
            array[...] = values
        return view

    load, upload = lambda: engine.load_safetensors(path, kind=kind)["w"], lambda: engine.upload(values, kind)
    for job in (load, load_into, upload, map_and_edit):
        before = xe.copies()
        view = job()
        engine.service_stream.wait()
        assert (xe.copies() == before) is in_place
        assert_same(view.download(), values)
    dm.save_safetensors(path, {"w": view})
    assert (xe.copies() == before) is in_place
    assert (engine.stats("host").staging == 0) is in_place


def test_a_load_in_place_follows_queued_work(engine, tmp_path):
    dm.save_safetensors(path := tmp_path / "model.safetensors", {"w": noise(MIB)})
    view = engine.empty(MIB, np.uint8, "shared")
    with dm.Stream(engine) as stream:
        stream.fill(view, 1)
        engine.load_safetensors(path, into={"w": view})
    assert_same(view.download(), noise(MIB))
