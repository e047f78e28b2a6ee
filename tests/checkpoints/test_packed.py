"""F4 and F6 tensors are bytes in memory, and get their type and shape back in a save."""

import json
import math

import numpy as np
import pytest

import dnnl_mem as dm
from tests.checkpoints.slices import filled
from tests.support import require

SHAPES = {
    "F4": [[3, 8], [2, 3], [6], [0, 8], [0, 3], [2, 1, 3]],
    "F6_E2M3": [[3, 8], [2, 2], [4], [4, 0]],
    "F6_E3M2": [[2, 3, 4], [4, 3]],
}


def write(path, tensors):
    """No library writes F6."""
    header, end = {}, 0
    for name, (code, shape) in tensors.items():
        offsets = [end, end := end + math.prod(shape) * int(code[1]) // 8]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + filled(end).tobytes())
    return path


def entries(path):
    found = require("safetensors").deserialize(path.read_bytes())
    return {name: (each["dtype"], each["shape"], bytes(each["data"])) for name, each in found}


@pytest.fixture
def resaved(tmp_path):
    def resave(tensors):
        dm.save_safetensors(tmp_path / "out.safetensors", tensors)
        return entries(tmp_path / "out.safetensors")

    return resave


@pytest.fixture
def checkpoint(tmp_path):
    tensors = {"four": ("F4", [4, 12]), "six": ("F6_E2M3", [4, 12]), "odd": ("F4", [4, 3])}
    with dm.open_safetensors(write(tmp_path / "in.safetensors", tensors)) as opened:
        yield opened


def loaded(engine, tensor):
    return engine.load_safetensors({"t": tensor})["t"]


def mapped(engine, tensor):
    with loaded(engine, tensor).map(access="read") as array:
        return engine.upload(array)


WAYS = {
    "opened": lambda engine, tensor: tensor,
    "read": lambda engine, tensor: np.asarray(tensor),
    "loaded": loaded,
    "loaded in place": lambda engine, tensor: engine.load_safetensors(
        {"t": tensor}, into={"t": engine.empty(tensor.shape, tensor.dtype)}
    )["t"],
    "copied": lambda engine, tensor: loaded(engine, tensor).copy(),
    "mapped": mapped,
    "downloaded": lambda engine, tensor: loaded(engine, tensor).download(),
    "uploaded": lambda engine, tensor: engine.upload(loaded(engine, tensor).download()),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_type_the_shape_and_the_bytes_come_back(engine, tmp_path, resaved, way):
    shapes = {f"{code}{shape}": (code, shape) for code in SHAPES for shape in SHAPES[code]}
    file = write(tmp_path / "in.safetensors", shapes)
    with dm.open_safetensors(file) as checkpoint:
        tensors = {name: WAYS[way](engine, tensor) for name, tensor in checkpoint.items()}
        assert all(tensor.dtype == np.uint8 for tensor in tensors.values())
        assert resaved({**tensors, "plain": np.uint8([7])}) == {**entries(file), "plain": ("U8", [1], b"\7")}


@pytest.mark.parametrize("way", ["opened", "read", "loaded"])
@pytest.mark.parametrize(
    ("name", "key", "shape"),
    [
        ("four", np.s_[1:3], [2, 12]),
        ("four", np.s_[::-2, 1:4], [2, 6]),
        ("four", np.s_[2], [12]),
        ("four", np.s_[2, 1, ...], [2]),
        ("six", np.s_[::2, 3:], [2, 8]),
        ("six", np.s_[-1, :3], [4]),
        ("odd", np.s_[:], [4, 3]),
        ("odd", np.s_[1:], [10]),
    ],
)
def test_a_slice_counts_its_own_elements(engine, checkpoint, resaved, way, name, key, shape):
    code, data = "F6_E2M3" if name == "six" else "F4", np.asarray(checkpoint[name])[key].tobytes()
    assert resaved({"t": WAYS[way](engine, checkpoint[name])[key]}) == {"t": (code, shape, data)}


@pytest.mark.parametrize("key", [np.s_[:, 1:4], np.s_[:, :4], np.s_[:, ::3], np.s_[:, ::-1], np.s_[:3, 0]])
def test_bytes_that_cut_through_elements_are_never_saved_as_f6(engine, checkpoint, resaved, key):
    tensor = checkpoint["six"]
    view, array = loaded(engine, tensor)[key], np.asarray(tensor)[key]
    plain = {"t": ("U8", list(array.shape), array.tobytes())}
    with view.map(access="read") as mapped:
        for part in (tensor[key], view, array, view.copy(), view.download(), engine.upload(array), mapped):
            assert resaved({"t": part}) == plain


def test_nor_are_transposed_or_picked_ones(engine, checkpoint, resaved):
    view = loaded(engine, checkpoint["six"])
    assert resaved({"t": view[:3].T.copy()})["t"][0] == "U8"
    with view[0].map_rows([1, 2, 3], access="read") as picked, view.map_rows([2], access="read") as rows:
        assert [resaved({"t": each})["t"][0] for each in (picked, rows)] == ["U8", "F6_E2M3"]


def test_new_memory_whose_rows_end_within_an_element_is_refused(engine, checkpoint, resaved):
    with pytest.raises(dm.InvalidArgumentError, match="cut through elements"):
        resaved({"t": engine.empty((3, 4), checkpoint["six"].dtype)})


@pytest.mark.parametrize("name", ["four", "six"])
def test_what_numpy_computes_from_them_is_plain_bytes(engine, checkpoint, resaved, name):
    low = loaded(engine, checkpoint[name]).download() & 15
    for tensor in (low, low[:], engine.upload(low)):
        assert resaved({"t": tensor}) == {"t": ("U8", list(low.shape), low.tobytes())}


def test_edits_in_place_keep_the_type(engine, checkpoint, resaved):
    array = loaded(engine, checkpoint["four"]).download()
    array ^= 0x88
    assert resaved({"t": array}) == {"t": ("F4", [4, 12], array.tobytes())}


def test_they_are_plain_bytes_to_everything_but_each_other(engine, checkpoint):
    view, plain = loaded(engine, checkpoint["four"]), engine.empty((4, 6), "uint8")
    engine.load_safetensors(checkpoint, into={"four": plain})
    engine.service_stream.fill(view, 0x21)
    engine.service_stream.copy(plain, view)
    assert (plain.download() == 0x21).all()
    with pytest.raises(dm.InvalidArgumentError, match="F6_E2M3 into F4"):
        engine.load_safetensors({"t": checkpoint["six"][:, :6]}, into={"t": view})


@pytest.mark.frameworks
def test_torch_gets_its_float4_back(tmp_path):
    torch, theirs = require("torch"), require("safetensors.torch")
    weight = torch.from_numpy(filled((4, 6))).view(torch.float4_e2m1fn_x2)
    theirs.save_file({"w": weight}, file := tmp_path / "model.safetensors")
    with dm.Engine("cpu") as engine:
        view = engine.load_safetensors(file)["w"]
        assert torch.from_dlpack(view).dtype == torch.uint8
        dm.save_safetensors(file, {"w": view, "part": view[1:, 2:5], "transposed": view.T})
    found = theirs.load_file(file)
    for name, expected in {"w": weight, "part": weight[1:, 2:5], "transposed": weight.T}.items():
        assert found[name].dtype == weight.dtype
        assert torch.equal(found[name].view(torch.uint8), expected.view(torch.uint8))
