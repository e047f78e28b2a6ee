"""The index of a sharded checkpoint: JSON whose `weight_map` gives each tensor's file."""

from __future__ import annotations

import codecs
import os
from collections import defaultdict
from contextlib import closing
from pathlib import Path, PurePath

from dnnl_mem._caller import warn
from dnnl_mem.checkpoint.faults import Fault, blame, cannot_load, parse_object, refuse_other_formats, show
from dnnl_mem.checkpoint.header import MAX_JSON, Shard
from dnnl_mem.checkpoint.reader import Reader

_SAME_REVISION = "take the index and the shards from the same revision"


class Index:
    """A checked index. Its shards may still be missing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with blame(path):
            text = read_text(path)
            refuse_other_formats(text)
            weight_map = parse_object(text, "the index").get("weight_map")
            if not isinstance(weight_map, dict) or not weight_map:
                raise Fault(
                    "it has no 'weight_map' of tensors; pass a .safetensors file, its index or their folder"
                )
            paths: dict[str, Path] = {}
            for tensor, name in weight_map.items():
                if not isinstance(name, str):
                    raise Fault(f"the file of tensor {show(tensor)} is {show(name)}, which is not a name")
                if name not in paths:
                    paths[name] = inside(path.parent, name)
        self.shards = sorted(set(paths.values()))
        self._listed: dict[str, Path] = {tensor: paths[name] for tensor, name in weight_map.items()}

    def missing(self) -> list[str]:
        """The names of the shards that are not there."""
        return [self._name(shard) for shard in self.shards if not os.path.exists(shard)]

    def select(self, shards: list[Shard]) -> None:
        """Remove each tensor from all shards but one. If the index names a shard for it, that is the one."""
        holders: defaultdict[str, list[Path]] = defaultdict(list)
        for shard in shards:
            for name in shard.tensors:
                holders[name].append(shard.reader.path)
        chosen = {name: self._choose(name, paths) for name, paths in holders.items()}
        if absent := sorted(self._listed.keys() - chosen.keys()):
            raise cannot_load(
                self.path,
                f"it names {show(absent)}, which no shard holds; {_SAME_REVISION}, or remove those "
                "names from the index if the model does not need them",
            )
        if unlisted := sorted(chosen.keys() - self._listed.keys()):
            warn(
                f"{str(self.path)!r} does not name {show(unlisted)}, which its shards hold. They are "
                f"loaded too, as in transformers; {_SAME_REVISION}"
            )
        for reader, tensors, _ in shards:
            for name in [name for name in tensors if chosen[name] != reader.path]:
                del tensors[name]

    def _choose(self, tensor: str, holders: list[Path]) -> Path:
        listed = self._listed.get(tensor)
        if listed is None and len(holders) == 1:
            return holders[0]
        if listed is not None and listed in holders:
            return listed
        said = "no shard" if listed is None else show(self._name(listed))
        lies_in = show([self._name(holder) for holder in holders])
        raise cannot_load(
            self.path, f"it gives {said} for tensor {show(tensor)}, which lies in {lies_in}; {_SAME_REVISION}"
        )

    def _name(self, shard: Path) -> str:
        return str(shard.relative_to(self.path.parent))


def read_text(path: Path) -> bytes:
    """The whole of a JSON file."""
    with closing(Reader(path)) as reader:
        if reader.size > MAX_JSON:
            raise Fault(f"it has {reader.size:,} bytes, and may have at most {MAX_JSON:,}")
        # Windows editors add the mark, and JSON lets a reader ignore it.
        return reader.read(0, reader.size).removeprefix(codecs.BOM_UTF8)


def inside(folder: Path, name: str) -> Path:
    """The path of a file that a checkpoint names, which may not lead out of the checkpoint's folder."""
    # Judged by the name alone, because the Hugging Face cache links each file to another folder.
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise Fault(
            f"it names {show(name)}, which lies outside its folder; move that file in, and correct the name"
        )
    return folder / name
