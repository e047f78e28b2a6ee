"""Writing small checkpoints with the real safetensors, and reading them with no engine."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from dnnl_mem import open_safetensors
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.layout.dtypes import name_of
from tests.support import require

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
WEIGHT_MAP = {"a": FIRST, "b": FIRST, "c": SECOND}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 352824413\n"


def saved(*names, value=0):
    arrays = {name: np.arange(value, value + 6, dtype=np.float32).reshape(2, 3) for name in names}
    return require("safetensors.numpy").save(arrays, metadata={"format": "pt"})


def write_index(folder, weight_map, name=INDEX):
    (folder / name).write_text(json.dumps({"metadata": {"total_size": 72}, "weight_map": weight_map}))


def contents(path):
    with open_safetensors(path) as checkpoint:
        for shard in checkpoint._shards:
            offsets = [source.address for source in shard.tensors.values()]
            assert offsets == sorted(offsets)
        return {
            name: (name_of(source.dtype), source.shape, source.reader.read(source.address, source.nbytes))
            for shard in checkpoint._shards
            for name, source in shard.tensors.items()
        }


def assert_refused(path, *phrases):
    with pytest.raises(InvalidArgumentError) as error, open_safetensors(path):
        pass
    # The folder is named after the test, so it could supply a phrase by accident.
    message = re.sub(r"'/[^']*/", "'", str(error.value))
    assert [phrase for phrase in phrases if phrase not in message] == [], message
    assert len(message) < 1000


def damaged(rng, data):
    pieces = [b"", b"", b"0", b"1", b"2", b"-", b" ", b"1e9", b"null", b"[]", b"{}", b'"', b",", b"\\ud800"]
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(data))
        data = data[:at] + rng.choice([*pieces, rng.randbytes(1)]) + data[at + rng.randrange(3) :]
    return data


def io_count(name):
    """One of this process's counters, such as `syscr` for its calls to read."""
    return int(re.search(rf"{name}: (\d+)", Path("/proc/self/io").read_text())[1])


def bytes_read():
    return io_count("rchar")
