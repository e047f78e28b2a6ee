"""Loading selections of a checkpoint, into new memory and into views."""

import contextlib
import os
import random

import numpy as np
import pytest

import dnnl_mem as dm
from tests.checkpoints.slices import (
    assert_equal_bytes,
    check_random_loads,
    filled,
    random_key,
    save,
    uncached,
)
from tests.contention import contended
from tests.helpers import KINDS, MIB, assert_same, live_bytes, offers

A, B = filled((6, 8), "i4", 1), filled((6, 8), "i4", 2)


@pytest.fixture
def file(tmp_path):
    return save({"a": A, "b": B}, tmp_path / "model.safetensors")


def zeros(engine, shape=A.shape, dtype=A.dtype, **options):
    view = engine.empty(shape, dtype, **options)
    engine.service_stream.fill(view.storage, 0)
    return view


@pytest.mark.parametrize("way", [contextlib.nullcontext, uncached, contended])
def test_random_parts_into_random_views(engine, tmp_path, way):
    kinds = ["device", None, *(kind for kind in KINDS if offers(engine, kind))]
    with way():
        check_random_loads(random.Random(way.__name__), engine, tmp_path, kinds)


def test_a_mapping_mixes_files_renames_and_repeats(engine, file, tmp_path):
    other = dm.open_safetensors(save({"a": B.T.copy()}, tmp_path / "other.safetensors"))
    with dm.open_safetensors(file) as first, other:
        reports = []
        loaded = engine.load_safetensors(
            {"z": first["a"], "y": other["a"][::-2], "x": first["a"]},
            progress=lambda *each: reports.append(each),
        )
    assert list(loaded) == ["z", "y", "x"]
    assert {block.tag for block in engine.snapshot()} >= set(loaded)
    assert reports[-1] == (A.nbytes * 5 // 2,) * 2
    engine.service_stream.fill(loaded["z"], 0)
    assert_same(loaded["x"].download(), A)
    assert_same(loaded["y"].download(), B.T[::-2])


def test_into_reads_only_its_names_and_takes_no_memory(engine, file):
    view = zeros(engine)
    before = engine.stats()
    loaded = engine.load_safetensors(file, into={"b": view})
    assert type(loaded) is dict and list(loaded) == ["b"] and loaded["b"] is view
    assert (engine.stats().allocations, engine.stats().reserved) == (before.allocations, before.reserved)
    assert_same(view.download(), B)
    assert engine.load_safetensors(file, into={}) == {}


def test_into_the_interleaved_parts_of_a_fused_weight(engine, file):
    fused = zeros(engine, (6, 16))
    engine.load_safetensors(file, into={"a": fused[:, :8], "b": fused[:, 8:]})
    assert_same(fused.download(), np.hstack([A, B]))


@pytest.mark.ipc
def test_into_shareable_memory(engine, file):
    view = zeros(engine, shareable=True)
    view.storage.export_ipc()
    engine.load_safetensors(file, into={"a": view})
    assert_same(view.download(), A)


def test_a_view_with_two_names_and_equal_tensors_is_loaded_once(engine, tmp_path):
    values = np.where(A % 2, np.nan, A).astype("f4")
    file = save({"a": values, "b": values.copy()}, tmp_path / "model.safetensors")
    view, totals = zeros(engine, dtype="f4"), set()
    tied = {"b": view, "a": view[...]}
    assert engine.load_safetensors(file, into=tied, progress=lambda _, total: totals.add(total)) == tied
    assert totals == {A.nbytes}
    assert_equal_bytes(view.download(), values)


TIES = {
    "the same view": lambda x: (x, x),
    "transposed": lambda x: (x, x.T),
    "reshaped": lambda x: (x, x.reshape(-1)),
    "reversed": lambda x: (x[::-1], x[:, ::-1]),
    "a padded vocabulary": lambda x: (x, x[:5]),
    "one row in common": lambda x: (x[:5], x[4:]),
    "one column in common": lambda x: (x[:, :4], x[:, 3:]),
    "a row and a column": lambda x: (x[4], x[:, 3]),
    "one element": lambda x: (x, x[4, 3, ...]),
    "another type": lambda x: (x[1:], x.view("u1")[:, 13:]),
}


@pytest.mark.parametrize("tie", TIES)
@pytest.mark.parametrize("piece", [40, MIB])
def test_views_that_share_memory_load_only_if_their_tensors_agree(engine, tmp_path, monkeypatch, tie, piece):
    monkeypatch.setattr("dnnl_mem.checkpoint.ties._PIECE_BYTES", piece)
    other, expected, view = A.copy(), np.zeros_like(A), zeros(engine)
    other[4, 3] ^= 1 << 16
    (embed, head), into = TIES[tie](A), dict(zip(("embed", "head"), TIES[tie](view), strict=True))
    file = save({"embed": embed.copy(), "head": TIES[tie](other)[1].copy()}, tmp_path / "model.safetensors")
    with pytest.raises(dm.InvalidArgumentError, match=r"(?=.*'embed')(?=.*'head').*different values"):
        engine.load_safetensors(file, into=into)
    assert not view.download().any()

    file, reports = save({"embed": embed.copy(), "head": head.copy()}, file), []
    engine.load_safetensors(file, into=into, progress=lambda *each: reports.append(each))
    assert reports == sorted(reports) and reports[-1][0] == reports[-1][1]
    for part, values in zip(TIES[tie](expected), (embed, head), strict=True):
        part[...] = values
    assert_same(view.download(), expected)


def test_random_views_of_one_memory_are_refused_exactly_when_they_disagree(engine, tmp_path):
    rng, arrays, refused = random.Random(0), {"a": A, "b": B}, 0
    with dm.open_safetensors(save(arrays, tmp_path / "model.safetensors")) as checkpoint:
        for _ in range(150):
            view, expected = zeros(engine), np.zeros_like(A)
            parts = {name: (rng.choice("ab"), random_key(rng, A.shape)) for name in "xyz"}
            for source, key in parts.values():
                expected[key] = arrays[source][key]
            tensors = {name: checkpoint[source][key] for name, (source, key) in parts.items()}
            into = {name: view[key] for name, (_, key) in parts.items()}
            if all(np.array_equal(expected[key], arrays[source][key]) for source, key in parts.values()):
                engine.load_safetensors(tensors, into=into)
                assert_same(view.download(), expected)
            else:
                refused += 1
                with pytest.raises(dm.InvalidArgumentError, match="different values"):
                    engine.load_safetensors(tensors, into=into)
    assert 20 < refused < 130


def test_two_imports_of_one_array_are_tied(engine, file):
    array = np.zeros_like(A)
    into = {name: engine.wrap(array).view("i4", A.shape) for name in "ab"}
    with pytest.raises(dm.InvalidArgumentError, match="different values"):
        engine.load_safetensors(file, into=into)


def test_a_load_follows_the_work_on_its_views(engine, file):
    with dm.Stream(engine) as guest, dm.Stream(engine) as stream:
        first, second = zeros(engine), zeros(engine)
        guest.fill(first, 7)
        engine.service_stream.fill(second, 7)
        engine.load_safetensors(file, into={"a": first, "b": second}, stream=stream)
        assert_same(first.download(), A)
        assert_same(second.download(), B)


def bad_views(engine, other):
    frozen = np.zeros_like(B)
    frozen.setflags(write=False)
    invalid = dm.InvalidArgumentError
    return [
        ("b", zeros(engine, (8, 6)), invalid, r"'b' into shape \(8, 6\)"),
        ("b", zeros(engine, dtype="f4"), invalid, "'b'.*int32 into float32"),
        ("b", zeros(engine, dtype=">i4"), invalid, "byte order"),
        ("b", engine.wrap(frozen).view("i4", B.shape), invalid, "'b' into read-only"),
        ("b", engine.allocate(64).view("i4", B.shape, strides=(0, 4)), invalid, "overlap"),
        ("b", other.empty(B.shape, B.dtype), invalid, "another engine"),
        ("b", engine.allocate(B.nbytes), TypeError, "TensorView"),
        ("b", np.zeros_like(B), TypeError, "TensorView"),
        ("absent", zeros(engine), invalid, "no tensor for.*absent"),
    ]


def test_a_bad_view_is_refused_before_anything_moves(engine, file):
    good, mapped = zeros(engine), zeros(engine)
    with dm.Engine("cpu") as other, mapped[5].map(access="read"):
        for name, view, error, cause in [*bad_views(engine, other), ("b", mapped, dm.MapError, "'b'")]:
            with pytest.raises(error, match=cause):
                engine.load_safetensors(file, into={"a": good, name: view})
    assert not good.download().any()


def test_bad_arguments_are_refused_before_anything_moves(engine, file):
    into = {"a": zeros(engine)}
    with dm.open_safetensors(file) as checkpoint, dm.Engine("cpu") as other:
        for error, path, options in [
            (TypeError, {"a": checkpoint["a"], "b": B.tolist()}, {}),
            (TypeError, {1: checkpoint["a"]}, {}),
            (TypeError, checkpoint["a"], {}),
            (TypeError, file, {"into": list(into.items())}),
            (TypeError, file, {"into": into, "progress": 1}),
            (TypeError, file, {"into": into, "stream": 0}),
            (dm.InvalidArgumentError, file, {"into": into, "stream": other.service_stream}),
            (dm.InvalidArgumentError, file, {"into": into, "pool": engine.default_pool}),
            (dm.InvalidArgumentError, file, {"into": into, "kind": "host"}),
        ]:
            with pytest.raises(error):
                engine.load_safetensors(path, **options)
    assert not into["a"].download().any()
    assert live_bytes(engine) == A.nbytes


@pytest.mark.parametrize("cause", ["closed", "changed"])
def test_a_stale_file_is_refused_before_anything_moves(engine, file, tmp_path, cause):
    into = {"a": zeros(engine), "b": zeros(engine)}
    stale = dm.open_safetensors(path := save({"b": B}, tmp_path / "stale.safetensors"))
    stale.close() if cause == "closed" else os.truncate(path, 99)
    with dm.open_safetensors(file) as good, pytest.raises(dm.InvalidArgumentError, match=f"stale.*{cause}"):
        engine.load_safetensors({**good, **stale}, into=into)
    assert not into["a"].download().any()


def test_a_file_that_fails_half_way_leaves_usable_views_and_their_gaps(engine, tmp_path):
    array = filled((4096, 4096))
    path = save({"w": array}, tmp_path / "model.safetensors")
    wide = zeros(engine, (4096, 4100), "u1")
    into = {"w": wide[:, :4096]}
    with pytest.raises(dm.InvalidArgumentError, match="while being read"):
        engine.load_safetensors(path, into=into, progress=lambda *_: os.truncate(path, MIB))
    assert not wide[:, 4096:].download().any()
    engine.load_safetensors(save({"w": array}, path), into=into)
    assert_equal_bytes(into["w"].download(), array)
