"""Saying which file is wrong and why: foreign formats, and JSON that is damaged or ambiguous."""

from __future__ import annotations

import codecs
import json
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dnnl_mem.errors import InvalidArgumentError

_CONVERT = "convert it to safetensors"
DOWNLOAD = "download or copy it again"
# How other files that get mistaken for a checkpoint begin.
_OTHER_FORMATS = {
    rb"version https://(git-lfs|hawser)": "a Git LFS pointer; run `git lfs pull` to fetch the real file",
    rb"/annex/objects/": "a git-annex pointer; run `git annex get` to fetch the real file",
    rb"PK\x03\x04": f"a zip archive, as torch.save and numpy.savez write; {_CONVERT}",
    rb"\x80[\x02-\x05]": f"a pickle; {_CONVERT}",
    rb"GGUF": f"a GGUF file; {_CONVERT}",
    rb"\x93NUMPY": f"a NumPy .npy file; {_CONVERT}",
    rb"\x89HDF": f"an HDF5 file; {_CONVERT}",
    rb"\x1f\x8b\x08": "compressed with gzip; unpack it first",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": f"an HTML or XML page; {DOWNLOAD}",
}

_brief = reprlib.Repr()
_brief.maxstring = 200
_brief.maxlist = 12
_brief.maxlevel = 2
show = _brief.repr


class Fault(Exception):
    """Says what is wrong with a file. `blame` turns it into an error that also names the file."""


def cannot_load(path: Path, reason: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"cannot load {str(path)!r}: {reason}")


@contextmanager
def blame(path: Path) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise cannot_load(path, fault) from None


@contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """Make an `OSError` name the file that the user asked for."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def refuse_other_formats(head: bytes) -> None:
    for magic, description in _OTHER_FORMATS.items():
        if re.match(magic, head):
            raise Fault(f"it is {description}")


def parse_object(text: bytes, what: str) -> dict[str, Any]:
    if text.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Fault(f"{what} begins with a byte-order mark (BOM); save it as UTF-8 without one")
    try:
        value = json.loads(text.decode(), object_pairs_hook=_unique_keys)
    except RecursionError:
        raise Fault(f"the JSON of {what} is nested too deeply") from None
    except ValueError as error:
        raise Fault(f"{what} is not JSON in UTF-8 ({error}); {DOWNLOAD}") from None
    if not isinstance(value, dict):
        raise Fault(f"{what} is {show(value)}, not a JSON object")
    return value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise Fault(f"it has the duplicate name {show(key)}")
        result[key] = value
    return result
