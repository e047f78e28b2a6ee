"""Opening all the files of a checkpoint, as one. Nothing here touches a device."""

from __future__ import annotations

import os
import stat
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from dnnl_mem.checkpoint import folder
from dnnl_mem.checkpoint.faults import Fault, blame, show
from dnnl_mem.checkpoint.header import Shard, read_header
from dnnl_mem.checkpoint.index import Index
from dnnl_mem.checkpoint.reader import Reader


class Shards(list[Shard]):
    """A checkpoint's open files. If it is not closed, each closes with the last reference to its reader."""

    def close(self) -> None:
        for shard in self:
            shard.reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_checkpoint(path: str | os.PathLike[str]) -> Shards:
    """Open a safetensors file, the index of a sharded checkpoint, or a folder that holds either.

    Every shard is checked, and no two tensors have the same name. A missing `path` raises
    `FileNotFoundError`; any fault in the checkpoint raises `InvalidArgumentError` naming the file.
    """
    expanded = os.path.expanduser(os.fsdecode(path))
    is_folder, source = stat.S_ISDIR(os.stat(expanded).st_mode), Path(expanded)
    paths = folder.choose(source) if is_folder else [source]
    with ExitStack() as readers:
        if paths[0].suffix.lower() == ".json":
            shards = _open_indexed(Index(paths[0]), readers)
        else:
            shards = _open_shards(paths, readers)
            with blame(source):
                _refuse_duplicates(shards)
        readers.pop_all()
    return Shards(shards)


def _open_indexed(index: Index, readers: ExitStack) -> list[Shard]:
    folder.require_shards(index)
    return index.select(_open_shards(index.shards, readers))


def _open_shards(paths: list[Path], readers: ExitStack) -> list[Shard]:
    shards: list[Shard] = []
    for path in paths:
        reader = readers.enter_context(closing(Reader(path)))
        shards.append(read_header(reader))
        if len(shards) > 1:
            reader.give_up_descriptor()
    # A save that committed meanwhile would have given us old shards first and new ones after.
    for shard in shards[:-1]:
        if not shard.reader.is_at_its_path():
            with blame(shard.reader.path):
                raise Fault("it was replaced while the other shards were being opened; load it again")
    return shards


def _refuse_duplicates(shards: list[Shard]) -> None:
    holders: dict[str, str] = {}
    for shard in shards:
        name = shard.reader.path.name
        for tensor in shard.tensors:
            if (first := holders.setdefault(tensor.name, name)) != name:
                raise Fault(
                    f"both {first!r} and {name!r} hold tensor {show(tensor.name)}, and no index decides; "
                    "pass one file, or add the index"
                )
