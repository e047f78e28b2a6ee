"""The shards, headers and index of a checkpoint that is to be saved. Nothing here touches a file."""

from __future__ import annotations

import json
import math
from functools import lru_cache
from typing import NamedTuple

from dnnl_mem._checks import MAX_SIZE
from dnnl_mem.checkpoint.faults import show
from dnnl_mem.checkpoint.header import DTYPES, MAX_JSON, METADATA
from dnnl_mem.checkpoint.writing import Placed, Tensor
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.layout import dtypes
from dnnl_mem.layout.geometry import Shape

_WORD = 8
_CODES = {name: code for code, (name, bits) in DTYPES.items() if bits >= 8}
# NumPy takes microseconds to name a dtype. A stand-in equals its unsigned type, so it cannot be a key.
_name_of = lru_cache(64)(dtypes.name_of)


class Layout(NamedTuple):
    """The header of one file, and where each of its tensors lies."""

    header: bytes
    """It includes the length before it and the padding after it."""
    tensors: list[Placed]
    """The tensors that are not empty, in the order of their offsets."""
    nbytes: int


def split(tensors: dict[str, Tensor], limit: int | None) -> list[dict[str, Tensor]]:
    """Fill shards in turn with at most `limit` bytes of tensors, or with one that is larger."""
    shards: list[dict[str, Tensor]] = [{}]
    used = 0
    for name, tensor in tensors.items():
        if limit is not None and used and tensor.nbytes and used + tensor.nbytes > limit:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += tensor.nbytes
    return shards


def lay_out(tensors: dict[str, Tensor], metadata: dict[str, str] | None) -> Layout:
    """The format allows no gaps, so the widest elements come first, and each tensor is then aligned."""
    if METADATA in tensors:
        raise InvalidArgumentError(f"the format keeps the name {METADATA!r} for itself; rename that tensor")
    entries: dict[str, object] = {} if metadata is None else {METADATA: metadata}
    starts, end = [], 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        start, end = end, end + tensor.nbytes
        packing = dtypes.packing_of(tensor.dtype)
        code = _code(name, tensor) if packing is None else packing.code
        shape = tensor.shape if packing is None else _unpacked_shape(name, tensor, packing)
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
        if tensor.nbytes:
            starts.append((start, tensor))
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    _check_length(text, "a header", "shorten the names or the metadata, or save smaller shards")
    text += b" " * (-len(text) % _WORD)
    header = len(text).to_bytes(_WORD, "little") + text
    if len(header) + end > MAX_SIZE:
        raise InvalidArgumentError(f"no file can hold these {end:,} bytes; save smaller tensors")
    return Layout(header, [(len(header) + start, tensor) for start, tensor in starts], len(header) + end)


def index(shards: list[list[str]], total: int, files: list[str]) -> bytes:
    """The index of shards with these tensors, of `total` bytes, that lie in these files."""
    weight_map = {name: file for shard, file in zip(shards, files, strict=True) for name in shard}
    # In ASCII, because transformers reads it in the locale's encoding.
    text = (
        json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2).encode() + b"\n"
    )
    _check_length(text, "an index", "shorten the names, or save several checkpoints")
    return text


def _code(name: str, tensor: Tensor) -> str:
    dtype = (dtypes.name_of if dtypes.is_stand_in(tensor.dtype) else _name_of)(tensor.dtype)
    if dtype not in _CODES:
        raise InvalidArgumentError(
            f"cannot save tensor {show(name)}: safetensors has no {dtype}; convert it, or view it as one of "
            f"{', '.join(_CODES)}"
        )
    return _CODES[dtype]


def _unpacked_shape(name: str, tensor: Tensor, packing: dtypes.Packing) -> Shape:
    """The format counts elements where our shapes count bytes."""
    *rows, row_bytes = tensor.shape or (1,)
    if tensor.nbytes and row_bytes * 8 % packing.bits:
        raise InvalidArgumentError(
            f"cannot save tensor {show(name)} as {packing.code}: its rows cut through elements; give the "
            "last axis whole groups of 3 bytes, or save its view('uint8')"
        )
    count = row_bytes * 8 // packing.bits
    if packing.shape is not None and not rows and count == math.prod(packing.shape):
        return packing.shape
    return (*rows, count)


def _check_length(text: bytes, what: str, remedy: str) -> None:
    if len(text) > MAX_JSON:
        raise InvalidArgumentError(
            f"cannot save {what} of {len(text):,} bytes, past the limit of 100 MB; {remedy}"
        )
