"""Opening all the files of a checkpoint, as one. Nothing here touches a device."""

from __future__ import annotations

import os
import stat
from contextlib import ExitStack, closing
from pathlib import Path

from dnnl_mem.checkpoint import folder
from dnnl_mem.checkpoint.faults import cannot_load, show
from dnnl_mem.checkpoint.header import Shard, read_header
from dnnl_mem.checkpoint.index import Index
from dnnl_mem.checkpoint.reader import Reader


def open_checkpoint(path: str | os.PathLike[str]) -> list[Shard]:
    """Open a safetensors file, the index of a sharded checkpoint, or a folder that holds either.

    Every shard is checked, and no two tensors have the same name. A missing `path` raises
    `FileNotFoundError`; any fault in the checkpoint raises `InvalidArgumentError` naming the file.
    A file that is not closed stays open until the last reference to its reader has gone.
    """
    expanded = os.path.expanduser(os.fsdecode(path))
    is_folder, source = stat.S_ISDIR(os.stat(expanded).st_mode), Path(expanded)
    paths = folder.choose(source) if is_folder else [source]
    with ExitStack() as readers:
        if paths[0].suffix.lower() == ".json":
            folder.require_shards(index := Index(paths[0]))
            shards = _open_shards(index.shards, readers)
            index.select(shards)
        else:
            shards = _open_shards(paths, readers)
            _refuse_duplicates(source, shards)
        readers.pop_all()
    return shards


def _open_shards(paths: list[Path], readers: ExitStack) -> list[Shard]:
    shards: list[Shard] = []
    for path in paths:
        reader = readers.enter_context(closing(Reader(path)))
        shards.append(read_header(reader))
        if len(shards) > 1:
            reader.give_up_descriptor()
    # A save that committed meanwhile would have given us old shards first and new ones after.
    for reader, _, _ in shards[:-1]:
        if not reader.is_at_its_path():
            raise cannot_load(
                reader.path, "it was replaced while the other shards were being opened; load it again"
            )
    return shards


def _refuse_duplicates(source: Path, shards: list[Shard]) -> None:
    holders: dict[str, str] = {}
    for shard in shards:
        name = shard.reader.path.name
        for tensor in shard.tensors:
            if (first := holders.setdefault(tensor, name)) != name:
                raise cannot_load(
                    source,
                    f"both {first!r} and {name!r} hold tensor {show(tensor)}, and no index decides; "
                    "pass one file, or add the index",
                )
