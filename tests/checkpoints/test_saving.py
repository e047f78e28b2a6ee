"""The files that a save writes, what it refuses, and what it does to the files that were there."""

import contextlib
import json
import os
import resource
import stat
import struct
from pathlib import Path

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.checkpoint import encoding
from dnnl_mem.transfer import scheduler
from tests.checkpoints.slices import uncached
from tests.checkpoints.steps import SINGLE, before_each_call, files_of, save, value_in, weights
from tests.checkpoints.support import FIRST, INDEX, SECOND, contents, saved, write_index
from tests.helpers import KIB, MIB, assert_same, noise
from tests.support import require, run_python

ONE = {"a": np.ones(3, np.float32)}
TEXTS = [
    "",
    " ",
    "\0",
    'quo"te\\',
    "line\nbreak\x7f",
    "слой.0",
    "😀\u2028",
    "../up",
    "__metadata__ ",
    "x" * 9999,
]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "weights.safetensors"


def header_of(path):
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    return json.loads(data[8 : 8 + length]), 8 + length


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("metadata", [None, {"format": "np"}, *({"k": "é\n" * n} for n in (1, 2))])
def test_the_file_is_the_one_that_safetensors_writes(file, metadata):
    arrays = {
        "bytes": noise(7),
        "half": np.float16([1, 2, 3]),
        "scalar": np.array(2.5),
        "x": np.ones((0, 3), "f4"),
    }
    dm.save_safetensors(file, arrays, metadata=metadata)
    assert file.read_bytes() == require("safetensors.numpy").save(arrays, metadata=metadata)


def test_each_tensor_is_aligned_to_its_elements(file):
    arrays = {str(n): np.ones(3, dtype) for n, dtype in enumerate(["u1", "f8", "f2", "c8", "?", "f4"] * 2)}
    dm.save_safetensors(file, arrays)
    header, start = header_of(file)
    assert [(start + header[name]["data_offsets"][0]) % each.itemsize for name, each in arrays.items()] == [
        0
    ] * 12


def test_arrays_are_taken_as_numpy_means_them(file):
    table = np.arange(12).reshape(3, 4)
    arrays = {
        "big-endian": table.astype(">f4"),
        "big-endian complex": (table * (1 + 2j)).astype(">c8").T,
        "Fortran": np.asfortranarray(table),
        "long rows, transposed": np.arange(6000).reshape(300, 20).T,
        "broadcast": np.broadcast_to(table[0], (5, 4)),
        "field": np.array([(1, 2), (3, 4)], "u1,>i4")["f1"],
        "scalar": np.float16(3),
        "big-endian scalar": np.array(3, ">i2"),
        "nothing masked": np.ma.masked_array(table),
        "empty": np.zeros((2, 0, 3)),
    }
    dm.save_safetensors(file, arrays)
    found = require("safetensors.numpy").load_file(file)
    for name, array in arrays.items():
        assert_same(found[name], np.asarray(array))


def test_narrow_floats_in_either_byte_order(file):
    values = np.array([1.5, -2, 300], require("ml_dtypes").bfloat16)
    swapped = values.view("u2").byteswap().view(values.dtype.newbyteorder())
    dm.save_safetensors(file, {"ours": values, "theirs": swapped})
    assert list(contents(file).values()) == [("bfloat16", (3,), values.tobytes())] * 2


@pytest.mark.slow
def test_narrow_floats_keep_their_names_without_ml_dtypes(file):
    result = run_python(f"""
        import sys
        sys.modules["ml_dtypes"] = None
        import dnnl_mem as dm
        view = dm.Engine("sim").empty((2, 3), "bfloat16")
        dm.save_safetensors({str(file)!r}, {{"view": view.T, "array": view.download()}})
    """)
    assert result.stderr == ""
    assert [dtype for dtype, _, _ in contents(file).values()] == ["bfloat16"] * 2


@pytest.mark.parametrize("cold", [False, True])
def test_file_tensors_among_arrays_over_their_own_file(file, monkeypatch, cold):
    monkeypatch.setattr(scheduler, "_SHORT_RUN_CHUNK", 320 * KIB)
    table = noise(2 * MIB + 4096).view(np.int32).reshape(513, 1024)
    arrays = {"table": table, "odd": noise(7), "scalar": np.array(2.5), "empty": np.ones((0, 3), "f2")}
    keys = {"columns": np.s_[:, 100:700], "backwards": np.s_[::-2, ::-3], "one": np.s_[3, 4, ...]}
    require("safetensors.numpy").save_file(arrays, file)
    with dm.open_safetensors(file) as old, uncached() if cold else contextlib.nullcontext():
        dm.save_safetensors(file, {**old, **ONE, **{name: old["table"][key] for name, key in keys.items()}})
    expected = {**arrays, **ONE, **{name: table[key] for name, key in keys.items()}}
    found = require("safetensors.numpy").load_file(file)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert_same(found[name], array)


def test_an_open_checkpoint_is_sharded_anew_in_its_own_folder(tmp_path):
    save(tmp_path, "four", 1)
    for limit, form in ((48, "two"), (48, "two"), (96, "one"), (24, "four")):
        with dm.open_safetensors(tmp_path) as old:
            dm.save_safetensors(tmp_path, old, max_shard_bytes=limit)
        assert (value_in(tmp_path), set(os.listdir(tmp_path))) == (1, files_of(form))


def test_a_file_that_changes_meanwhile_or_is_closed_is_not_saved(tmp_path, file):
    def append(*_):
        with file.open("ab") as opened:
            opened.write(b" ")

    dm.save_safetensors(file, ONE)
    with dm.open_safetensors(file) as old, pytest.raises(dm.InvalidArgumentError, match="was changed"):
        dm.save_safetensors(tmp_path / SINGLE, old, progress=append)
    calls = []
    with before_each_call(lambda *call: calls.append(call)):
        with pytest.raises(dm.InvalidArgumentError, match="has been closed"):
            dm.save_safetensors(tmp_path / SINGLE, old)
    assert (calls, os.listdir(tmp_path)) == ([], [file.name])


@pytest.mark.parametrize("limit", [None, 40])
def test_names_and_metadata_are_any_text(tmp_path, limit):
    metadata = {"__metadata__": "kept", "format": "np"} | dict(zip(TEXTS, reversed(TEXTS), strict=True))
    path = tmp_path if limit else tmp_path / SINGLE
    dm.save_safetensors(path, dict.fromkeys(TEXTS, ONE["a"]), metadata=metadata, max_shard_bytes=limit)
    assert list(contents(tmp_path)) == TEXTS
    names = []
    for shard in tmp_path.glob("*.safetensors"):
        with require("safetensors").safe_open(shard, "np") as theirs:
            assert theirs.metadata() == metadata
            names += theirs.keys()
    assert sorted(names) == sorted(TEXTS)


@pytest.mark.parametrize("limit", [None, 1])
def test_nothing_at_all(tmp_path, limit):
    reports, path = [], tmp_path if limit else tmp_path / SINGLE
    dm.save_safetensors(path, {}, max_shard_bytes=limit, progress=lambda *each: reports.append(each))
    assert (require("safetensors.numpy").load_file(tmp_path / SINGLE), reports) == ({}, [(0, 0)])


@pytest.mark.parametrize(
    ("arguments", "error", "phrase"),
    [
        ({"tensors": [ONE]}, TypeError, "tensors must be a Mapping"),
        ({"tensors": {1: ONE["a"]}}, TypeError, "name must be a str"),
        ({"tensors": {"\ud800": ONE["a"]}}, dm.InvalidArgumentError, "surrogate"),
        ({"tensors": {"__metadata__": ONE["a"]}}, dm.InvalidArgumentError, "keeps the name"),
        ({"tensors": {**ONE, "z": [1.0]}}, TypeError, "(?s)not list.*'z'"),
        ({"tensors": {"z": np.ma.masked_equal([1, 2], 1)}}, dm.InvalidArgumentError, "(?s)masked.*'z'"),
        ({"tensors": {"z": np.array([None])}}, dm.InvalidArgumentError, "Python objects"),
        *(
            (
                {"tensors": {**ONE, "z": np.zeros(4, dtype)}},
                dm.InvalidArgumentError,
                "'z': safetensors has no",
            )
            for dtype in ("c16", "g", "M8[s]", "U2", "V2", "u1,u1")
        ),
        (
            {"tensors": dict.fromkeys("ab", np.broadcast_to(np.uint8(0), 1 << 62)), "max_shard_bytes": None},
            dm.InvalidArgumentError,
            "no file can hold",
        ),
        ({"metadata": "pt"}, TypeError, "metadata must be a Mapping"),
        ({"metadata": {"step": 1}}, TypeError, "'step' must be a str"),
        ({"metadata": {1: "1"}}, TypeError, "key of the metadata"),
        ({"metadata": {"file": "\udcff"}}, dm.InvalidArgumentError, "surrogate"),
        ({"max_shard_bytes": 0}, dm.InvalidArgumentError, "at least 1"),
        ({"max_shard_bytes": "5GB"}, TypeError, "integer"),
        ({"progress": True}, TypeError, "callable"),
        ({"path": 1}, TypeError, "PathLike"),
        ({"path": ""}, dm.InvalidArgumentError, "not a path"),
        ({"path": "a\0"}, dm.InvalidArgumentError, "not a path"),
        ({"path": "new/", "max_shard_bytes": None}, dm.InvalidArgumentError, "is a folder"),
        ({"path": ONE, "tensors": "new"}, TypeError, "the path comes first"),
        ({"path": INDEX, "max_shard_bytes": None}, dm.InvalidArgumentError, "for an index"),
        *(({"path": f"new/{name}"}, dm.InvalidArgumentError, "names a file") for name in (SINGLE, INDEX)),
    ],
)
def test_bad_input_touches_no_file(tmp_path, monkeypatch, arguments, error, phrase):
    monkeypatch.chdir(tmp_path)
    calls, saver = [], dm.save_safetensors
    with before_each_call(lambda *call: calls.append(call)), pytest.raises(error, match=phrase):
        saver(**{"path": "new", "tensors": ONE, "max_shard_bytes": 12, **arguments})
    assert calls == []


@pytest.mark.slow
def test_a_header_may_have_just_what_the_format_allows(file):
    room = 100_000_000 - len('{"__metadata__":{"k":""}}')
    dm.save_safetensors(file, {}, metadata={"k": "x" * room})
    with require("safetensors").safe_open(file, "np") as theirs:
        assert len(theirs.metadata()["k"]) == room
    with pytest.raises(dm.InvalidArgumentError, match="100 MB"):
        dm.save_safetensors(file, {}, metadata={"k": "x" * (room - 1) + "é"})


def test_an_index_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_JSON", 200)
    with pytest.raises(dm.InvalidArgumentError, match="an index of"):
        save(tmp_path / "new", "four", 1)
    assert os.listdir(tmp_path) == []


def test_shards_are_filled_in_turn(tmp_path):
    sizes = {"none": 0, "huge": 50, "empty": 0, "a": 10, "b": 20, "c": 1, "d": 29}
    folder = tmp_path / "run" / "step 1"
    dm.save_safetensors(folder, {name: noise(size) for name, size in sizes.items()}, max_shard_bytes=30)
    homes = [f"model-{number:05}-of-00003.safetensors" for number in (1, 1, 1, 2, 2, 3, 3)]
    assert json.loads((folder / INDEX).read_text()) == {
        "metadata": {"total_size": 110},
        "weight_map": dict(zip(sizes, homes, strict=True)),
    }
    assert set(os.listdir(folder)) == {INDEX, *homes}
    assert header_of(folder / homes[-1])[0]["__metadata__"] == {"format": "pt"}
    assert {name: len(data) for name, (_, _, data) in contents(folder).items()} == sizes


@pytest.mark.slow
def test_more_shards_than_descriptors(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = 2 * max(map(int, os.listdir("/proc/self/fd"))) + 20
    arrays = {str(number): np.int32(number) for number in range(limit)}
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        dm.save_safetensors(tmp_path, arrays, max_shard_bytes=1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(os.listdir(tmp_path)) == limit + 1
    assert [data for _, _, data in contents(tmp_path).values()] == [
        each.tobytes() for each in arrays.values()
    ]


@pytest.mark.parametrize("form", ["file", "one", "two"])
def test_what_earlier_saves_left_is_removed_and_nothing_else(tmp_path, form):
    stale = [SINGLE, "model-00002-of-00007.safetensors", "w-1-of-2.safetensors"]
    others = {
        *(
            "model.fp16.safetensors",
            "model.fp16-00001-of-00002.safetensors",
            "model-00001-of-00002.fp16.safetensors",
        ),
        *("adapter_model.safetensors", "head.safetensors", "v-1-of-2.safetensors", "pytorch_model.bin"),
        *("config.json", "model.safetensors.index.fp16.json", "model.safetensors.bak", ".model.safetensors"),
    }
    for name in (*stale, *others):
        (tmp_path / name).write_bytes(saved("a"))
    write_index(tmp_path, {"a": "w-1-of-2.safetensors", "b": "head.safetensors"})
    save(tmp_path, form, 2)
    assert (set(os.listdir(tmp_path)), value_in(tmp_path)) == (others | files_of(form), 2)


def test_a_file_of_another_name_leaves_the_folder_s_checkpoint(tmp_path, file):
    save(tmp_path, "two", 1)
    dm.save_safetensors(file, ONE)
    assert set(os.listdir(tmp_path)) == {file.name, *files_of("two")}


def test_a_damaged_index_is_replaced(tmp_path):
    (tmp_path / INDEX).write_text("{")
    save(tmp_path, "two", 1)
    assert value_in(tmp_path) == 1


@pytest.mark.parametrize("form", ["one", "file"])
@pytest.mark.parametrize("named", [INDEX, f"./{INDEX}", "other.safetensors"])
def test_a_configuration_that_would_hide_the_save_is_refused(tmp_path, named, form):
    (tmp_path / "config.json").write_text(json.dumps({"transformers_weights": named}))
    if named.endswith(INDEX):
        save(tmp_path, "two", 1)
    else:
        dm.save_safetensors(tmp_path / named, weights(1))
    before = set(os.listdir(tmp_path))
    with pytest.raises(dm.InvalidArgumentError, match="remove transformers_weights"):
        save(tmp_path, form, 2)
    assert (value_in(tmp_path), set(os.listdir(tmp_path))) == (1, before)


def test_a_folder_that_would_hide_the_shards_is_refused(tmp_path):
    (tmp_path / SINGLE).mkdir()
    with pytest.raises(dm.InvalidArgumentError, match="not a regular file"):
        save(tmp_path, "two", 1)
    assert os.listdir(tmp_path) == [SINGLE]


@pytest.mark.parametrize("spell", [str, os.fsencode, Path])
def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch, spell):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    dm.save_safetensors(spell("~/shards"), weights(1), max_shard_bytes=48)
    dm.save_safetensors(spell(f"~/{SINGLE}"), weights(2))
    with pytest.raises(dm.InvalidArgumentError, match="is a folder"):
        dm.save_safetensors(spell("~"), ONE)
    assert (value_in(tmp_path / "home" / "shards"), value_in(tmp_path / "home")) == (1, 2)
    assert os.listdir(tmp_path) == ["home"]


def test_another_hard_link_keeps_the_old_values(tmp_path, file):
    save(tmp_path, "file", 1)
    os.link(tmp_path / SINGLE, file)
    save(tmp_path, "file", 2)
    assert (value_in(file), value_in(tmp_path)) == (1, 2)


@pytest.mark.parametrize("form", ["file", "two", "four"])
def test_the_blobs_behind_a_snapshot_s_links_are_left_alone(tmp_path, form):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    save(blobs, "two", 1)
    snapshot.mkdir()
    for name in (INDEX, FIRST, SECOND):
        (snapshot / name).symlink_to(f"../blobs/{name}")
    (snapshot / SINGLE).symlink_to("../blobs/missing")
    save(snapshot, form, 2)
    assert (value_in(blobs), set(os.listdir(blobs))) == (1, files_of("two"))
    assert (value_in(snapshot), set(os.listdir(snapshot))) == (2, files_of(form))


def test_the_folder_is_the_one_that_the_path_led_to_at_the_start(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "latest").symlink_to("real")
    monkeypatch.chdir(tmp_path)
    dm.save_safetensors("latest", weights(1), max_shard_bytes=48)
    dm.save_safetensors("latest/" + SINGLE, weights(2), progress=lambda *_: os.chdir(tmp_path / "real"))
    assert (tmp_path / "latest").is_symlink() and value_in(tmp_path / "real") == 2


def test_saving_over_a_file_that_is_mapped(file):
    dm.save_safetensors(file, {"a": noise(MIB)})
    mapped = np.memmap(file, np.uint8, "r", header_of(file)[1])
    dm.save_safetensors(file, {"a": mapped[::-1]})
    assert contents(file)["a"][2] == noise(MIB)[::-1].tobytes()
    assert_same(mapped, noise(MIB))


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(tmp_path, file):
    umask = os.umask(0o027)
    try:
        dm.save_safetensors(file, ONE)
        assert mode_of(file) == 0o640
        file.chmod(0o444)
        dm.save_safetensors(file, ONE)
        assert mode_of(file) == 0o444
        save(tmp_path / "model", "one", 1)
        (tmp_path / "model" / SINGLE).chmod(0o600)
        save(tmp_path / "model", "two", 2)
        assert set(map(mode_of, (tmp_path / "model").iterdir())) == {0o600}
    finally:
        os.umask(umask)


def test_paths_that_cannot_be_saved_to(tmp_path, file):
    os.mkfifo(file)
    with pytest.raises(dm.InvalidArgumentError, match="not a regular file"):
        dm.save_safetensors(file, ONE)
    with pytest.raises(dm.InvalidArgumentError, match="names a file"):
        dm.save_safetensors(file, ONE, max_shard_bytes=1)
    with pytest.raises(NotADirectoryError):
        dm.save_safetensors(file / "folder", ONE, max_shard_bytes=1)
    with pytest.raises(dm.InvalidArgumentError, match="max_shard_bytes"):
        dm.save_safetensors(tmp_path, ONE)
    with pytest.raises(FileNotFoundError, match="missing"):
        dm.save_safetensors(tmp_path / "missing" / SINGLE, ONE)
    assert os.listdir(tmp_path) == [file.name]


def test_the_longest_file_name(tmp_path):
    dm.save_safetensors(os.fsencode(tmp_path) + b"/" + b"\xff" * 255, ONE)
    assert list(contents(*tmp_path.iterdir())) == ["a"]


def test_small_tensors_share_writes_and_waits(sim, sim_engine, file):
    whole, calls = sim_engine.upload(noise(64_000).reshape(1000, 64)), []
    waits = sim.calls["synchronize"]
    with before_each_call(lambda name, *_: calls.append(name)):
        dm.save_safetensors(file, {str(row): whole[row] for row in range(1000)})
    assert calls.count("pwrite") == 2 and sim.calls["synchronize"] - waits < 5
    assert b"".join(data for _, _, data in contents(file).values()) == noise(64_000).tobytes()


@pytest.mark.parametrize("copy_2d", [True, False])
def test_strided_views_on_a_device_with_no_kernel(file, copy_2d):
    table = noise(2 * MIB).view(np.int32).reshape(1024, 512)
    device = dm.testing.SimulatedDevice(strided_kernel=False, copy_2d=copy_2d)
    with dm.Engine(device) as engine:
        view = engine.upload(table)
        dm.save_safetensors(file, {"turned": view.T, "dense": view, "thin": view[:, ::2]})
    expected = [table.T.tobytes(), table.tobytes(), table[:, ::2].tobytes()]
    assert [data for _, _, data in contents(file).values()] == expected
    assert device.calls["copy"] < 100


@pytest.mark.slow
def test_host_memory_is_bounded(file):
    result = run_python(f"""
        import re, numpy as np, dnnl_mem as dm
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        engine = dm.Engine(dm.testing.SimulatedDevice(poison=False))
        row, shape = np.arange(1 << 16, dtype=">i4"), (1024, 1 << 16)
        storage = engine.upload(row).storage
        views = {{order: storage.view(order + "i4", shape, strides=(0, 4)) for order in "<>"}}
        before = peak()
        dm.save_safetensors({str(file)!r}, {{"array": np.broadcast_to(row, shape), **views}})
        print(peak() - before)
    """)
    assert result.stderr == ""
    assert int(result.stdout) < 160 and file.stat().st_size > 768 * MIB
    file.unlink()


@pytest.mark.slow
def test_saving_at_exit(file):
    result = run_python(f"""
        import atexit, numpy as np, dnnl_mem as dm
        atexit.register(dm.save_safetensors, {str(file)!r}, {{"a": np.ones(17 << 20, np.uint8)}})
    """)
    assert (result.stderr, contents(file)["a"][2] == b"\1" * 17 * MIB) == ("", True)
