"""Which of a folder's files are its checkpoint.

Folders collect leftovers: variants, adapters, and whatever an earlier save wrote under another name. Where
transformers would choose a safetensors checkpoint, we choose the same, unless a later save shows it to be a
leftover. Elsewhere we take what can only be meant, or refuse and list the choices. Files are merged only by
an index, or as one numbered series.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dnnl_mem.checkpoint.faults import Fault, blame, cannot_load, parse_object, show
from dnnl_mem.checkpoint.index import Index, inside, read_text
from dnnl_mem.errors import InvalidArgumentError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
CONFIG_KEY = "transformers_weights"
# What transformers and diffusers load when no variant is asked for.
_DEFAULT_STEMS = ("model", "diffusion_pytorch_model")
_DEFAULT_PICKLE = re.compile(r"((?:diffusion_)?pytorch_model)\.bin(\.index\.json)?")
# A variant such as "fp16" is named before or after "index".
_INDEX_NAME = re.compile(r"(.*)\.safetensors(\..+)?\.index(\..+)?\.json")
SHARD_NAME = re.compile(r"(.*)[-_]([0-9]+)-of-([0-9]+)(.*)\.safetensors")
_ALONE = "move its shards to a folder of their own, and pass that"


class _Choice(NamedTuple):
    """One checkpoint among a folder's files."""

    stem: str
    """Its name with its variant, whether it is sharded or not: `model`, `model.fp16`."""
    names: list[str]
    """A file, an index, or the shards of a numbered series."""
    total: int = 0
    """How many shards the series should have."""

    def __str__(self) -> str:
        return f"the series of {self.names[0]!r}" if self.total else repr(self.names[0])


def choose(folder: Path) -> list[Path]:
    """A file, an index, or the shards of a numbered series that has no index."""
    names = _listing(folder)
    if configured := _configured(folder):
        return [configured]
    with blame(folder):
        if SINGLE in names:
            _refuse_hidden_shards(folder, names)
            return [folder / SINGLE]
        if INDEX in names:
            return [folder / INDEX]
        choice = _only_choice(folder, names)
        if fault := _numbering_fault(choice):
            raise fault
    return [folder / name for name in choice.names]


def require_shards(index: Index) -> None:
    """Raise if a shard is missing, and say what the folder holds in its place."""
    if not (missing := index.missing()):
        return
    folder = index.path.parent
    unnamed = [name for name in _listing(folder) if folder / name not in index.shards]
    whole = next((each for each in _series(unnamed) if _numbering_fault(each) is None), None)
    if whole is not None and len(missing) == len(index.shards):
        problem = (
            f"the shard {show(missing[0])} is missing, like all that it names, so it may be of another build"
        )
    else:
        problem = (
            f"the shard {show(missing[0])} is missing; unless a save is under way, put it beside the index"
        )
    if whole is not None:
        problem += (
            f". The folder holds the whole series {show(whole.names)}. To load that, replace the index with "
            f"the series' own, or {_ALONE}"
        )
    raise cannot_load(index.path, problem + _offer(folder, but=index.shards))


def _offer(folder: Path, but: Collection[Path] = ()) -> str:
    """The end of a message: the files and indexes that the user could pass in place of a broken one."""
    files = [name for name in _listing(folder) if folder / name not in but and _is_whole(folder / name)]
    return f", or pass one of {show(files)}" if files else ""


def _is_whole(path: Path) -> bool:
    """Whether it is a file that is no numbered shard, or an index that has all its shards."""
    if _INDEX_NAME.fullmatch(path.name):
        shards = _shards_of(path)
        return bool(shards) and all(map(os.path.exists, shards))
    return path.suffix == ".safetensors" and not SHARD_NAME.fullmatch(path.name) and os.path.exists(path)


def _shards_of(index: Path) -> list[Path]:
    """The shards that an index names, or none if it is absent or cannot be read."""
    try:
        return Index(index).shards
    except (OSError, InvalidArgumentError):
        return []


def _listing(folder: Path) -> list[str]:
    # macOS leaves a hidden "._" twin beside each file that it copies.
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def _configured(folder: Path) -> Path | None:
    config = folder / "config.json"
    with blame(config):
        # Any other program's config.json is none of our business, whatever its syntax.
        if not config.is_file() or CONFIG_KEY.encode() not in (text := read_text(config)):
            return None
        name = parse_object(text, "the configuration").get(CONFIG_KEY)
        if name is None:
            return None
        if not isinstance(name, str) or not name.endswith((".safetensors", ".safetensors.index.json")):
            problem = "is neither a safetensors file nor an index"
        elif not os.path.lexists(path := inside(folder, name)):
            problem = "is missing"
        else:
            return path
        raise Fault(f"its {CONFIG_KEY}, {show(name)}, {problem}; correct it{_offer(folder)}")


def _refuse_hidden_shards(folder: Path, names: list[str]) -> None:
    """A sharded `save_pretrained` leaves an earlier single file in place, which transformers then loads."""
    single, indexed = folder / SINGLE, _shards_of(folder / INDEX)
    # Hidden shards are temporary files of our own save, which takes effect when it removes the single file.
    shards = {path for path in indexed if not path.name.startswith(".")} - {single}
    numbered = {folder / name for each in _series(names) if each.stem == "model" for name in each.names}
    if not (present := sorted(filter(os.path.exists, shards | numbered))):
        return
    latest = _last_written([*present, folder / INDEX] if shards else present)
    if single in indexed and shards.intersection(present):
        relation = f"which {INDEX!r} joins to it"
    elif latest >= _last_written([single]):
        relation = "which may be newer"
    else:
        return
    if _is_whole(folder / INDEX):
        remedy = f"pass {INDEX!r}"
    else:
        remedy = f"fetch any that are missing, then {_ALONE}"
    raise Fault(
        f"it holds both {SINGLE!r} and the shards {show([path.name for path in present])}, {relation}. For "
        f"the single file, pass {SINGLE!r}; for the sharded checkpoint, {remedy}"
    )


def _last_written(paths: list[Path]) -> int:
    times = [-1]
    for path in paths:
        # A save may be removing it.
        with suppress(FileNotFoundError):
            times.append(path.stat().st_mtime_ns)
    return max(times)


def _only_choice(folder: Path, names: list[str]) -> _Choice:
    choices = _choices(folder, names)
    if not choices:
        below = sorted({path.parent.name for path in folder.glob("*/*.safetensors")})
        advice = f"; pass one of its folders {show(below)}" if below else f", only {show(names)}"
        raise Fault(f"it holds no .safetensors file and no index{advice}")
    best = [choice for choice in choices if choice.stem in _DEFAULT_STEMS] or choices
    listed = ", ".join(map(str, choices))
    offer = _offer(folder)
    if any(choice.total for choice in choices):
        offer += f"; for a series, {_ALONE}"
    if len(best) > 1:
        raise Fault(f"it holds several checkpoints: {listed}; keep only one of them{offer}")
    for pickle in filter(None, map(_DEFAULT_PICKLE.fullmatch, names)):
        if best[0].stem not in (*_DEFAULT_STEMS, pickle[1]):
            remedy = f"for {best[0]}, {_ALONE}" if best[0].total else f"pass {best[0]}"
            raise Fault(f"its own weights are {pickle[0]!r}; convert them to safetensors, or {remedy}")
    return best[0]


def _choices(folder: Path, names: list[str]) -> list[_Choice]:
    indexes: list[_Choice] = []
    indexed: set[Path] = set()
    bare: list[_Choice] = []
    for match in filter(None, map(_INDEX_NAME.fullmatch, names)):
        index = Index(folder / match[0])
        indexed.update(index.shards)
        indexes.append(_Choice("".join(match.groups("")), [match[0]]))
        if len(index.missing()) == len(index.shards):
            bare.append(indexes[-1])

    others = [name for name in names if name.endswith(".safetensors") and folder / name not in indexed]
    singles = [
        _Choice(name.removesuffix(".safetensors"), [name])
        for name in others
        if not SHARD_NAME.fullmatch(name)
    ]

    # An unsharded save removes the earlier shards and leaves their index; an index outranks stray shards.
    single_stems, index_stems = ({choice.stem for choice in group} for group in (singles, indexes))
    return [
        *singles,
        *(index for index in indexes if not (index in bare and index.stem in single_stems)),
        *(series for series in _series(others) if series.stem not in index_stems),
    ]


def _series(names: Iterable[str]) -> list[_Choice]:
    found: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
    for shard in filter(None, map(SHARD_NAME.fullmatch, names)):
        found[shard[1] + shard[4], int(shard[3])].append(shard[0])
    return [_Choice(stem, shards, total) for (stem, total), shards in found.items()]


def _numbering_fault(choice: _Choice) -> Fault | None:
    """With no index, only names like "model-00001-of-00003" show that a download is incomplete."""
    if not choice.total:
        return None
    numbers = sorted(int(match[2]) for match in filter(None, map(SHARD_NAME.fullmatch, choice.names)))
    if len(numbers) < choice.total:
        return Fault(
            f"it holds only {len(numbers)} of {choice.total} shards, {show(choice.names)}; fetch the rest"
        )
    # Some publishers count from 0, and of those some give the last number in place of the total.
    if numbers[0] > 1 or numbers[-1] > choice.total or numbers != list(range(numbers[0], numbers[-1] + 1)):
        return Fault(f"the numbers of the shards {show(choice.names)} skip or repeat; fetch the whole series")
    return None
