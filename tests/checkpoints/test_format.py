"""The format of one safetensors file, held against the format's own library."""

import gzip
import io
import json
import os
import pickle
import random

import numpy as np
import pytest

from dnnl_mem import open_safetensors
from dnnl_mem.errors import InvalidArgumentError
from tests.checkpoints.support import INDEX, LFS_POINTER, assert_refused, contents, damaged, saved
from tests.support import require


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def framed(header, nbytes=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(nbytes)


def entry(start=0, end=4, **fields):
    return {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end], **fields}


def test_every_numpy_dtype_and_shape(file):
    rng = np.random.default_rng(0)
    dtypes = ["bool", "float16", "float32", "float64", "complex64"]
    dtypes += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    arrays = {
        f"{dtype}.\N{GREEK SMALL LETTER ALPHA}{shape}": rng.integers(100, size=shape).astype(dtype)
        for dtype in dtypes
        for shape in [(), (0,), (3, 0, 2), (5,), (2, 3, 4)]
    }
    require("safetensors.numpy").save_file(arrays, file)
    assert contents(file) == {name: (a.dtype.name, a.shape, a.tobytes()) for name, a in arrays.items()}


@pytest.mark.frameworks
def test_the_narrow_floats_of_torch(file):
    torch = require("torch")
    names = [
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e8m0fnu",
        "float8_e4m3fnuz",
        "float8_e5m2fnuz",
    ]
    if tuple(map(int, require("safetensors").__version__.split(".")[:2])) < (0, 8):
        del names[-2:]
    tensors = {name: torch.arange(8, dtype=torch.uint8).view(getattr(torch, name)) for name in names}
    expected = {name: (name, tuple(tensor.shape), bytes(range(8))) for name, tensor in tensors.items()}
    packed = torch.arange(8, dtype=torch.uint8).reshape(2, 4).view(torch.float4_e2m1fn_x2)
    require("safetensors.torch").save_file({**tensors, "packed": packed}, file)
    assert contents(file) == {**expected, "packed": ("uint8", (2, 4), bytes(range(8)))}
    assert require("safetensors.torch").load_file(file)["packed"].shape == (2, 4)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (framed({}), {}),
        (framed({"__metadata__": None}), {}),
        (framed(b"{}".ljust(640)), {}),  # its length begins like a pickle
        (framed(b"{}".rjust(640)), {}),
        (framed(b"{}".rjust(0x088B1F, b"\n")), {}),  # and this one's like gzip
        (framed({"a": entry(0, 12, dtype="F4", shape=[3, 8])}, 12), {"a": ("uint8", (3, 4), bytes(12))}),
        (framed({"a": entry(0, 3, dtype="F4", shape=[2, 3])}, 3), {"a": ("uint8", (3,), bytes(3))}),
        (framed({"a": entry(0, 0, dtype="F4", shape=[0, 8])}), {"a": ("uint8", (0, 4), b"")}),
        (framed({"a": entry(0, 6, dtype="F6_E3M2", shape=[2, 4])}, 6), {"a": ("uint8", (2, 3), bytes(6))}),
        (framed({"a": entry(0, 3, dtype="F6_E2M3", shape=[2, 2])}, 3), {"a": ("uint8", (3,), bytes(3))}),
        (framed({"a": entry(0, 1, shape=[1] * 64, note="")}, 1), {"a": ("uint8", (1,) * 64, bytes(1))}),
        (
            framed({"b": entry(0, 1), "a": entry(0, 0)}, 1),
            {"a": ("uint8", (0,), b""), "b": ("uint8", (1,), bytes(1))},
        ),
    ],
    ids=[
        "no tensors",
        "null metadata",
        "padding",
        "leading spaces",
        "leading newlines",
        "four bits",
        "four bits in odd rows",
        "four bits and no rows",
        "six bits in whole rows",
        "six bits",
        "64 dimensions",
        "shared offset",
    ],
)
def test_unusual_files_that_the_format_allows(file, data, expected):
    assert {name for name, _ in require("safetensors").deserialize(data)} == set(expected)
    file.write_bytes(data)
    assert contents(file) == expected


def written_by(save):
    buffer = io.BytesIO()
    save(buffer, np.zeros(3))
    return buffer.getvalue()


FAULTS = [
    ("empty", b""),
    ("overlap", framed({"a": entry(0, 4), "b": entry(2, 6)}, 6)),
    ("overlap", framed({"a": entry(), "b": entry()}, 4)),
    ("hole of 2 bytes before tensor 'b'", framed({"a": entry(0, 4), "b": entry(6, 8)}, 8)),
    ("hole of 1 bytes", framed({"a": entry(1, 4)}, 4)),
    ("3 trailing bytes", framed({"a": entry()}, 7)),
    ("duplicate name 'a'", framed({"a": entry(0, 4), "b": entry(4, 8)}, 8).replace(b'"b"', b'"a"')),
    ("needs 16 bytes, but has 4", framed({"a": entry(dtype="F32")}, 4)),
    ("whole byte", framed({"a": entry(0, 2, dtype="F4", shape=[3])}, 2)),
    ("too large", framed({"a": entry(shape=[1 << 62, 1 << 62])}, 4)),
    ("too large", framed({"a": entry(0, 0, shape=[0, 1 << 62, 4])})),
    ("64-bit sizes", framed({"a": entry(shape=[1 << 64])}, 4)),
    ("64-bit sizes", framed({"a": entry(shape=[-2, -2])}, 4)),
    ("64-bit sizes", framed({"a": entry(shape=[4.0])}, 4)),
    ("64-bit sizes", framed({"a": entry(shape=[True, 4])}, 4)),
    ("65 dimensions", framed({"a": entry(0, 1, shape=[1] * 65)}, 1)),
    ("100,000 dimensions", framed({"a": entry(shape=[1 << 62] * 100_000)}, 4)),
    ("start and an end", framed({"a": entry(data_offsets=[4, 0])}, 4)),
    ("start and an end", framed({"a": entry(data_offsets=[0])}, 4)),
    ("unknown dtype 'F128'", framed({"a": entry(dtype="F128")}, 4)),
    ("needs a dtype", framed({"a" * 100_000: {"shape": []}})),
    ("__metadata__", framed({"__metadata__": {"step": 1}})),
    ("not a JSON object", framed([])),
    ("not JSON", framed(b'{"\xff": 1}')),
    ("not JSON", framed(b'{"a": ' + b"9" * 100_000 + b"}")),
    ("not JSON", bytes(100)),
    ("nested too deeply", framed(b'{"a":' + b"[" * 1_000_000)),
    ("git lfs pull", LFS_POINTER),
    ("pickle", pickle.dumps({"weight": [1.0]})),
    ("pickle", pickle.dumps({"weight": [1.0]}, protocol=2)),
    ("git annex get", b"/annex/objects/SHA256E-s352824413--" + b"0" * 64 + b".safetensors\n"),
    ("JSON text", b'{\n  "weight_map": {}\n}'),
    ("zstd", b"\x28\xb5\x2f\xfd\x04\x58" + bytes(16)),
    ("zip archive", written_by(np.savez)),
    (".npy", written_by(np.save)),
    ("gzip", gzip.compress(framed({}))),
    ("GGUF", b"GGUF\x03\0\0\0" + bytes(16)),
    ("HTML", b"\n<!DOCTYPE html>\n<title>Sign in</title>"),
    ("b'Entry not found'", b"Entry not found"),
]


@pytest.mark.parametrize(("cause", "data"), FAULTS, ids=[cause for cause, _ in FAULTS])
def test_a_bad_file_is_named_with_its_cause(file, cause, data):
    file.write_bytes(data)
    assert_refused(file, file.name, cause)


@pytest.mark.parametrize("like_a_pickle", [False, True])
def test_every_truncation(file, like_a_pickle):
    data = framed(b"{}".rjust(640)) if like_a_pickle else saved("a", "b")
    for size in range(1, len(data)):
        file.write_bytes(data[:size])
        assert_refused(file, "truncated")


def test_an_oversized_header_or_index_is_refused_unread(file, monkeypatch):
    index = file.with_name(INDEX)
    for path in (file, index):
        path.write_bytes((100_000_001).to_bytes(8, "little") + b"{")
        os.truncate(path, 100_000_009)
    reads, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, into, at: reads.append(len(into[0])) or preadv(fd, into, at))
    assert_refused(file, "100,000,001 bytes", "100 MB")
    assert_refused(index, "at most 100,000,000")
    assert 0 < sum(reads) < 4096


def test_the_metadata_is_kept(file):
    file.write_bytes(saved("a"))
    with open_safetensors(file) as checkpoint:
        assert checkpoint.metadata == {"format": "pt"}


def test_paths_that_are_not_files(file):
    for missing in (file, file.with_name(INDEX), ""):
        with pytest.raises(FileNotFoundError):
            contents(missing)
    with pytest.raises(TypeError):
        contents(0)
    os.mkfifo(file)
    assert_refused(file, "not a regular file")


def test_damaged_headers_are_judged_as_the_real_library_judges_them(file):
    safetensors = require("safetensors")
    rng = random.Random(0)
    good = saved("first", "second")
    accepted = 0
    for _ in range(2000):
        header = damaged(rng, good[8:-48])
        # Python's JSON, unlike Rust's, lets half a surrogate pair into a name, which does no harm.
        comparable = b"\\ud800" not in header
        data = framed(header) + good[-48:]
        file.write_bytes(data)
        try:
            theirs = {name: (tuple(t["shape"]), t["data"]) for name, t in safetensors.deserialize(data)}
        except safetensors.SafetensorError:
            theirs = None
        try:
            ours = {name: tensor[1:] for name, tensor in contents(file).items()}
            accepted += 1
        except InvalidArgumentError:
            ours = None
        assert ours == theirs or not comparable, header
    assert 100 < accepted < 1900
