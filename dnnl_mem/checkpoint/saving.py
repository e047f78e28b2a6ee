"""Saving tensors as a checkpoint. Every argument is checked before the file system is changed."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Literal, overload

import numpy as np

import dnnl_mem as dm
from dnnl_mem import _checks
from dnnl_mem.checkpoint import background, commit, encoding, snapshot, writing
from dnnl_mem.checkpoint.encoding import Layout
from dnnl_mem.checkpoint.faults import show
from dnnl_mem.checkpoint.output import Output
from dnnl_mem.checkpoint.source import Source, check_files
from dnnl_mem.checkpoint.tensors import FileTensor
from dnnl_mem.checkpoint.writing import Tensor
from dnnl_mem.core.handles import Operand
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.layout import host
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.region import Region
from dnnl_mem.runtime import access
from dnnl_mem.transfer.ends import host_array
from dnnl_mem.transfer.scheduler import running_total


@overload
def save_safetensors(
    path: str | os.PathLike[str],
    tensors: Mapping[str, dm.TensorView | FileTensor | Array | np.generic],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int | None = None,
    progress: Callable[[int, int], object] | None = None,
    wait: Literal[False],
) -> Future[None]: ...
@overload
def save_safetensors(
    path: str | os.PathLike[str],
    tensors: Mapping[str, dm.TensorView | FileTensor | Array | np.generic],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int | None = None,
    progress: Callable[[int, int], object] | None = None,
    wait: bool = True,
) -> Future[None] | None: ...
def save_safetensors(
    path: str | os.PathLike[str],
    tensors: Mapping[str, dm.TensorView | FileTensor | Array | np.generic],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int | None = None,
    progress: Callable[[int, int], object] | None = None,
    wait: bool = True,
) -> Future[None] | None:
    """Save views of any engines and strides, NumPy arrays and file tensors; block until they are on disk.

    The save follows all work queued on their memory, which stays the caller's and must not change meanwhile.
    Each tensor is written little-endian, in C order and aligned, and one that has two names is written twice.
    However the call ends, `path` holds the earlier checkpoint or the new one, whole. `progress(done, total)`
    gets bytes, on the calling thread, and an exception from it cancels the save.

    `path` is a file, which gets just the `metadata` given. With `max_shard_bytes` it is a folder, made if it
    is missing. Tensors then fill `model-00001-of-0000N.safetensors` in turn, a larger one alone, with
    `model.safetensors.index.json`; if all fit in one, that is `model.safetensors`. Each shard has the
    metadata, with `"format": "pt"` unless another is given. A leading `~` is the home folder.

    With `wait=False` it blocks only until it has a snapshot in host memory, and before that if too many saves
    are pending. It gives a future, which cannot be cancelled. The tensors may then change or go. Pending
    saves run in order, on another thread, which also calls `progress` and the future's callbacks.

    An open writing map raises `MapError`, and a full disk or a missing or read-only folder an `OSError`.
    These raise `InvalidArgumentError`, before anything is written:

    - a dtype that the format lacks, masked elements, a sleeping pool, or a closed or changed file;
    - a tensor named `__metadata__`, text that UTF-8 cannot hold, or a header or index over 100 MB;
    - a file whose name ends in `.json`, or a new folder whose name ends in that or `.safetensors`;
    - a `config.json` whose `transformers_weights` would hide the new files.

    Examples:
        >>> weight = engine.upload(np.ones((4, 2), np.float32))
        >>> saved = dm.save_safetensors("head.safetensors", {"weight": weight.T}, wait=False)
        >>> engine.service_stream.fill(weight, 2)
        >>> saved.result()
        >>> engine.load_safetensors("head.safetensors")["weight"].download().max().item()
        1.0
    """
    if isinstance(path, Mapping):
        raise TypeError("the path comes first: save_safetensors(path, tensors)")
    target = os.fsdecode(path)
    if not target or "\0" in target:
        raise InvalidArgumentError(f"cannot save to {target!r}, which is not a path")
    target = os.path.expanduser(target)
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be callable, not {type(progress).__name__}")
    limit = _checks.optional_size(max_shard_bytes, "max_shard_bytes")
    wait = _checks.flag(wait, "wait")
    _check_target(target, limit)
    destination = commit.Destination(Path(target), is_folder=limit is not None)
    sources = _sources(tensors)
    notes = None if metadata is None else _metadata(metadata)
    if limit is not None:
        # Version 4 of transformers refuses a file that does not name a framework.
        notes = {"format": "pt", **(notes or {})}
    shards = encoding.split(sources, limit)
    layouts = [encoding.lay_out(shard, notes) for shard in shards]
    total = sum(source.nbytes for source in sources.values())
    index = partial(encoding.index, [list(shard) for shard in shards], total)
    save = partial(_save, destination, index, total, progress)
    in_memory = [each for each in sources.values() if not isinstance(each, Source)]
    sides = [each if isinstance(each, Region) else host_array(each) for each in in_memory]
    if wait:
        access.on_host(None, sides, 0, None, save, layouts)
        return None
    background.make_room(total)
    work: list[Callable[[], object]] = [
        partial(save, access.on_host(None, sides, 0, None, _snapshots, layouts))
    ]
    return background.start(work, total, target)


def _snapshots(layouts: list[Layout]) -> list[Layout]:
    images = snapshot.take([tensor for layout in layouts for _, tensor in layout.tensors])
    return [
        layout._replace(tensors=[(offset, images[id(tensor)]) for offset, tensor in layout.tensors])
        for layout in layouts
    ]


def _save(
    destination: commit.Destination,
    index: Callable[[list[str]], bytes],
    total: int,
    progress: Callable[[int, int], object] | None,
    layouts: list[Layout],
) -> None:
    report = running_total(progress, total)

    def write(layout: Layout, output: Output) -> None:
        output.write_bytes(layout.header)
        writing.write(output, layout.tensors, report)
        if not total:
            report(0)

    destination.save([commit.NewFile(layout.nbytes, partial(write, layout)) for layout in layouts], index)


def _check_target(target: str, limit: int | None) -> None:
    if limit == 0:
        raise InvalidArgumentError("max_shard_bytes must be at least 1; for one file, leave it out")
    if limit is None and (os.path.basename(target) in ("", ".", "..") or os.path.isdir(target)):
        raise InvalidArgumentError(
            f"cannot save to {target!r}: it is a folder; name a file in it, or give max_shard_bytes"
        )
    # An index that was loaded and is saved over would otherwise be lost, and its checkpoint with it.
    if limit is None and target.lower().endswith(".json"):
        raise InvalidArgumentError(
            f"cannot save to {target!r}: loaders take a .json file for an index; to save shards, give their "
            "folder and max_shard_bytes"
        )
    if limit is not None and target.lower().endswith((".safetensors", ".json")) and not os.path.isdir(target):
        raise InvalidArgumentError(
            f"cannot save shards to {target!r}, which names a file; give their folder, or leave out "
            "max_shard_bytes"
        )


def _sources(tensors: Mapping[str, object]) -> dict[str, Tensor]:
    _checks.instance(tensors, Mapping, "tensors")
    sources = {}
    for name, tensor in tensors.items():
        _check_text(name, "a tensor's name")
        try:
            sources[name] = _source(tensor)
        except Exception as error:
            error.add_note(f"while saving the tensor {show(name)}")
            raise
    check_files(sources.values())
    return sources


def _source(tensor: object) -> Tensor:
    if isinstance(tensor, FileTensor):
        return tensor._source
    if not isinstance(tensor, Operand):
        return host.as_array(tensor, "a tensor that is neither a view nor a file tensor")[0]
    if not tensor._typed:
        raise TypeError("a storage has no dtype or shape; save a storage.view(dtype, shape)")
    access.check(region := tensor._region, False, "save")
    return region


def _metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    _checks.instance(metadata, Mapping, "metadata")
    copy = dict(metadata)
    for key, value in copy.items():
        _check_text(key, "a key of the metadata")
        _check_text(value, f"the metadata's {show(key)}")
    return copy


def _check_text(text: str, what: str) -> None:
    _checks.instance(text, str, what)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError(
            f"{what}, {show(text)}, has a lone surrogate, which UTF-8 cannot hold; replace it"
        ) from None
