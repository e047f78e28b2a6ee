"""The format of one safetensors file.

A file is a little-endian 64-bit length, a JSON header of that length, and then the tensors' bytes:
little-endian, in C order, end to end, with nothing between or after them.
"""

from __future__ import annotations

import math
import re
import sys
from typing import NamedTuple

from dnnl_mem.checkpoint.faults import DOWNLOAD, Fault, blame, parse_object, refuse_other_formats, show
from dnnl_mem.checkpoint.reader import Reader
from dnnl_mem.checkpoint.source import Source
from dnnl_mem.layout import dtypes

MAX_JSON = 100_000_000  # the format's limit on a header, and ours on an index
METADATA = "__metadata__"
_MAX_DIMENSIONS = 64  # NumPy's limit
_PREFIX = 8

# Maps the format's name for each dtype to our name for it and the number of bits in an element.
DTYPES = {
    "BOOL": ("bool", 8),
    "F4": ("uint8", 4),
    "F6_E2M3": ("uint8", 6),
    "F6_E3M2": ("uint8", 6),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
}


class Shard(NamedTuple):
    """One file, and its tensors in the order of their offsets."""

    reader: Reader
    tensors: dict[str, Source]
    metadata: dict[str, str]


def read_header(reader: Reader) -> Shard:
    """Check the header against the format and the size of the file."""
    with blame(reader.path):
        length = _header_length(reader.read(0, min(reader.size, 256)), reader.size)
        header = parse_object(reader.read(_PREFIX, length), "the header")
        metadata = _parse_metadata(header.pop(METADATA, None))
        found = {name: _parse_tensor(reader, name, each, _PREFIX + length) for name, each in header.items()}
        tensors = dict(sorted(found.items(), key=lambda item: (item[1].address, item[1].nbytes)))
        _check_layout(tensors, _PREFIX + length, reader.size)
    return Shard(reader, tensors, metadata)


def _header_length(head: bytes, size: int) -> int:
    length = int.from_bytes(head[:_PREFIX], "little")
    # A good length can look like a magic number: 640 begins like a pickle.
    if length > MAX_JSON or head[_PREFIX : _PREFIX + 1] not in b"{ \t\r\n":
        refuse_other_formats(head)
        if re.match(rb'\s*\{\s*"', head):
            raise Fault("it is JSON text; an index must keep its .json name and lie beside its shards")
    if size < _PREFIX:
        raise Fault(f"it is {f'truncated to {size} bytes' if size else 'empty'}; {DOWNLOAD}")
    if length > MAX_JSON:
        raise Fault(
            f"its header claims {length:,} bytes, past the format's limit of 100 MB; it begins with "
            f"{head[:16]!r}, so check that it is a safetensors file"
        )
    if _PREFIX + length > size:
        raise Fault(f"it is truncated at {size:,} bytes, inside a header of {length:,}; {DOWNLOAD}")
    return length


def _parse_metadata(metadata: object) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise Fault(f"its __metadata__ is {show(metadata)}, but must map names to strings")
    return metadata


def _parse_tensor(reader: Reader, name: str, fields: object, start: int) -> Source:
    def fault(text: str) -> Fault:
        return Fault(f"tensor {show(name)} {text}")

    if not isinstance(fields, dict) or not fields.keys() >= {"dtype", "shape", "data_offsets"}:
        raise fault(f"needs a dtype, a shape and data_offsets, but has {show(fields)}")
    code, shape, offsets = fields["dtype"], fields["shape"], fields["data_offsets"]
    if not isinstance(code, str) or code not in DTYPES:
        raise fault(f"has the unknown dtype {show(code)}; the known ones are {', '.join(DTYPES)}")
    if not _are_counts(shape):
        raise fault(f"has the shape {show(shape)}, which is not a list of 64-bit sizes")
    if len(shape) > _MAX_DIMENSIONS:
        raise fault(f"has {len(shape):,} dimensions, and NumPy allows {_MAX_DIMENSIONS}")
    if not _are_counts(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise fault(f"has the data_offsets {show(offsets)}, which are not a start and an end")

    dtype, bits = DTYPES[code]
    # Even an empty array's strides must fit.
    if math.prod(filter(None, shape)) * bits // 8 > sys.maxsize:
        raise fault(f"has the shape {show(shape)}, which is too large for any array")
    needed, spare_bits = divmod(math.prod(shape) * bits, 8)
    nbytes = offsets[1] - offsets[0]
    if spare_bits:
        raise fault(f"is {code} of shape {show(shape)}, which does not end on a whole byte")
    if needed != nbytes:
        raise fault(f"is {code} of shape {show(shape)}, which needs {needed:,} bytes, but has {nbytes:,}")
    if bits >= 8:
        return Source(reader, start + offsets[0], dtypes.resolve(dtype), tuple(shape))
    # The last axis counts bytes, as in `safetensors.torch`. If rows share a byte, it is the only axis.
    row_bytes, shared = divmod(shape[-1] * bits, 8)
    packing = dtypes.Packing(code, bits, tuple(shape) if shared else None)
    stored = (nbytes,) if shared else (*shape[:-1], row_bytes)
    return Source(reader, start + offsets[0], packing.dtype(), stored)


def _are_counts(values: object) -> bool:
    # JSON's `true` would pass `isinstance(value, int)`.
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 1 << 64 for value in values)


def _check_layout(tensors: dict[str, Source], start: int, size: int) -> None:
    end, previous = start, ""
    for name, tensor in tensors.items():
        if tensor.address < end:
            raise Fault(f"tensors {show(previous)} and {show(name)} overlap")
        if tensor.address > end:
            raise Fault(f"it has a hole of {tensor.address - end:,} bytes before tensor {show(name)}")
        end, previous = end + tensor.nbytes, name
    if end > size:
        raise Fault(f"it is truncated at {size:,} bytes of {end:,}; {DOWNLOAD}")
    if end < size:
        raise Fault(f"it has {size - end:,} trailing bytes that belong to no tensor; {DOWNLOAD}")
