"""A load takes NumPy arrays beside file tensors, and moves them all in one transfer."""

import random

import numpy as np
import pytest

import dnnl_mem as dm
from tests.helpers import MIB, assert_same, every_kind, noise
from tests.layouts import random_array, random_shape, random_view


@every_kind
def test_arrays_of_any_layout_and_byte_order_load_beside_file_tensors(engine, kind, tmp_path):
    dm.save_safetensors(path := tmp_path / "a.safetensors", {"w": noise(64)})
    arrays = {"large": noise(9 * MIB), "turned": noise(4096).reshape(64, 64).T, "empty": np.ones((0, 2))}
    arrays |= {
        "swapped": np.arange(9, dtype=">f8")[::-2],
        "scalar": np.array(3),
        "spread": np.broadcast_to(1, (3, 4)),
    }
    with dm.open_safetensors(path) as checkpoint:
        views = engine.load_safetensors({**arrays, **checkpoint}, kind=kind)
    for name, expected in {**arrays, "w": noise(64)}.items():
        assert views[name].dtype.isnative
        assert_same(views[name].download(), expected)


@every_kind
def test_any_array_loads_into_any_view(engine, kind):
    rng = random.Random(0)
    for _ in range(20):
        shape, dtype = random_shape(rng), rng.choice(("u1", "u4", "V12"))
        view, storage, model, memory = random_view(rng, engine, shape, dtype, kind)
        model[...] = array = random_array(rng, shape, dtype, overlapping=True)[0]
        engine.load_safetensors({"w": array}, into={"w": view})
        assert_same(storage.view("u1").download(), memory)


def test_two_views_may_be_loaded_with_each_others_bytes(engine):
    views = {name: engine.upload(noise(5 * MIB, seed), "host") for seed, name in enumerate("ab")}
    engine.service_stream.wait()
    engine.load_safetensors({"a": np.asarray(views["b"])[::-1], "b": np.asarray(views["a"])}, into=views)
    assert_same(views["a"].download(), noise(5 * MIB, 1)[::-1])
    assert_same(views["b"].download(), noise(5 * MIB, 0))


def test_arrays_for_views_that_share_memory_must_agree(engine):
    view, values = engine.upload(np.zeros(8)), np.arange(8.0)
    into = {"whole": view, "half": view[4:]}
    with pytest.raises(dm.InvalidArgumentError, match="different values"):
        engine.load_safetensors({"whole": values, "half": values[:4]}, into=into)
    assert not view.download().any()
    engine.load_safetensors({"whole": values, "half": values[4:].astype(">f8")}, into=into)
    assert_same(view.download(), values)
