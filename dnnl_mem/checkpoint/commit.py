"""Replacing a checkpoint, so that it is the old one or the new one at every moment.

One file takes one rename. Shards cannot all be renamed at once, and the old ones may have the same names. So
an interim index, which names the temporary files, replaces the old index first. Those files are then linked
to their real names, while nothing refers to those, and the real index comes last.

Without hard links, copies get the real names. A first save has no old checkpoint to keep whole, so it just
renames the shards and then the index. Without renames only a first save is made, under the real names.

Invariants:

- Until the first rename, a failure only discards temporary files. After it, a failure is followed by
  `_finish`, which may be repeated from any point.
- A name is replaced or removed, and never written through: it may be a link into a cache, or be open.
- A save is dropped if a later call of this process has saved to its path, since that would have replaced it.
- Whoever changes a folder's `model` checkpoint holds the folder's lock, and only during the commit.
- While a save leaves both `model.safetensors` and shards in the folder, that file is the checkpoint. Our
  loader can tell: either the shards have temporary names, or they and their index are older than it.
- If a link fails after all, as on a full disk, the temporary file is renamed. Until the real index is in
  place, the interim one then lacks a shard, so loaders refuse it.
"""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple
from weakref import WeakValueDictionary

from dnnl_mem import _os
from dnnl_mem._interrupts import to_the_end
from dnnl_mem.checkpoint import locking
from dnnl_mem.checkpoint.access import Access
from dnnl_mem.checkpoint.faults import Fault, show
from dnnl_mem.checkpoint.file_system import check_replaceable
from dnnl_mem.checkpoint.folder import CONFIG_KEY, INDEX, SHARD_NAME, SINGLE
from dnnl_mem.checkpoint.index import Index, read_text
from dnnl_mem.checkpoint.output import Output, sync
from dnnl_mem.checkpoint.temp_files import TempFiles
from dnnl_mem.errors import InvalidArgumentError

_OUR_SHARD = re.compile(r"model-[0-9]+-of-[0-9]+\.safetensors")
_UNREADABLE = (PermissionError, InvalidArgumentError)
# File systems round a file's times to as little as the first of these steps, or as much as the last.
_TIME_STEPS_NS = (1, 10**7, 2 * 10**9)


class NewFile(NamedTuple):
    nbytes: int
    write: Callable[[Output], object]


_Interim = Callable[[list[str]], NewFile]
"""Gives the index of shards that have these names."""


class _Turns:
    """The order of this process's saves to one checkpoint."""

    def __init__(self) -> None:
        self.lock = _os.new_lock()
        self.calls = itertools.count(1)
        # The latest call that has taken effect.
        self.landed = 0


_turns: WeakValueDictionary[Path, _Turns] = WeakValueDictionary()
_finding_turns = _os.new_lock()


class Destination:
    """Where a save goes, and its place among the saves to there. Both are fixed when it is called."""

    def __init__(self, path: Path, is_folder: bool) -> None:
        # The working directory, or a link such as `latest`, may change meanwhile.
        self._folder = Path(os.path.realpath(path if is_folder else path.parent))
        self._file = self._folder / (SINGLE if is_folder else path.name)
        self._is_folder = is_folder
        with _finding_turns:
            self.turns = _turns.setdefault(self._file, _Turns())
        self.call = next(self.turns.calls)

    def save(self, shards: list[NewFile], index: Callable[[list[str]], bytes]) -> None:
        """`index` gives the text of an index for several shards, given the names of their files."""
        folder, count = self._folder, len(shards)
        missing = [each for each in (folder, *folder.parents) if self._is_folder and not each.exists()]
        if count == 1:
            _Commit(self, self._file, [], missing).run(shards)
            return
        names = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
        commit = _Commit(self, folder / INDEX, [folder / name for name in names], missing)
        commit.run([_text(index(names)), *shards], lambda temps: _text(index(temps)))

    def is_superseded(self) -> bool:
        return self.turns.landed > self.call


class _Commit:
    """Temporary file 0 becomes the target. After an index come the shards, the interim index, any copies."""

    def __init__(
        self, destination: Destination, target: Path, shards: list[Path], missing_folders: list[Path]
    ) -> None:
        self._destination = destination
        self._target = target
        self._shards = shards
        self._paths = [target, *shards]
        self._missing_folders = missing_folders
        self._folder = target.parent
        self._is_model = bool(shards) or target.name == SINGLE
        self._temps = TempFiles(self._folder, SINGLE if self._is_model else target.name)
        self._descriptor = -1
        self._stale: list[Path] = []
        self._kept: list[Path] = []
        self._copies: list[Path] = []
        # The shards that a first save names before it has taken effect.
        self._placed: list[Path] = []
        # The file whose rename makes the save take effect. It is set from just before that until the end.
        self._deciding: Path | None = None

    def run(self, files: list[NewFile], interim: _Interim | None = None) -> None:
        if self._destination.is_superseded():
            return
        try:
            self._prepare()
            accesses = self._accesses()
            self._temps.begin(self._target, accesses[self._target])
            if self._temps.abilities.renames:
                self._write(files, accesses, interim)
                locking.run_on_thread(self._commit)
            else:
                self._write_in_place(files)
        except BaseException:
            to_the_end(self._recover)
            raise

    def _prepare(self) -> None:
        if self._is_model:
            _check_configuration(self._folder / "config.json", self._target.name)
        for folder in reversed(self._missing_folders):
            folder.mkdir(exist_ok=True)
            with suppress(PermissionError):
                sync(self._temps.open_folder(folder.parent))
        self._descriptor = self._temps.open_folder(self._folder)
        for path in (*self._paths, *self._earlier_files()):
            check_replaceable(path)
        if self._shards:
            check_replaceable(self._folder / SINGLE)
        self._temps.sweep(self._indexed)

    def _write_in_place(self, files: list[NewFile]) -> None:
        if taken := [path.name for path in self._earlier_files() or self._paths if _exists(path)]:
            raise InvalidArgumentError(
                f"cannot save to {str(self._folder)!r}: its file system cannot rename, so a failure could "
                f"destroy {show(taken)}; save to a new path, or remove the old checkpoint first"
            )
        (index, *shards) = zip(self._paths, files, strict=True)
        for path, file in (*shards, index):
            self._temps.add(path, None, *file)
        sync(self._descriptor)
        self._kept = self._paths
        self._destination.turns.landed = self._destination.call
        self._temps.close(self._kept)

    def _write(
        self, files: list[NewFile], accesses: dict[Path, Access | None], interim: _Interim | None
    ) -> None:
        temps = self._temps
        for path, file in zip(self._paths, files, strict=True):
            temps.add(path, accesses[path], *file)
        if interim is not None:
            text = interim([temp.name for temp in self._temp_shards()])
            temps.add(self._target, accesses[self._target], *text)
        # This is slow, and better done before the lock is taken.
        self._copy_shards(lambda: None)

    def _commit(self, check: Callable[[], None]) -> None:
        destination = self._destination
        try:
            if self._is_model:
                locking.lock_folder(self._descriptor, self._folder, check)
            with destination.turns.lock:
                if not destination.is_superseded():
                    self._decide(check)
                    destination.turns.landed = destination.call
            if self._deciding is not None:
                self._finish()
            self._deciding = None
            self._temps.close(())
        except BaseException:
            to_the_end(self._recover)
            raise

    def _decide(self, check: Callable[[], None]) -> None:
        temps = self._temps
        self._stale = [path for path in self._earlier_files() if path not in self._paths]
        accesses = self._accesses()
        self._copy_shards(check)
        temps.give_names()
        temps.update_access(accesses)
        if self._shards:
            sync(self._descriptor)
        else:
            _postdate(temps.path(0), self._stale)
        written = [temps.path(number) for number in range(len(self._shards) + 2 if self._shards else 1)]
        # From here on, a temporary file that is gone is taken to have been renamed.
        for temp in (*written, *self._copies):
            temp.lstat()
        if self._shards and not temps.abilities.links and not self._copies:
            self._deciding, self._placed = written[0], self._shards
            for temp, shard in zip(self._temp_shards(), self._shards, strict=True):
                os.replace(temp, shard)
            sync(self._descriptor)
        else:
            self._deciding = written[-1]
        os.replace(self._deciding, self._target)

    def _copy_shards(self, check: Callable[[], None]) -> None:
        """Make the copies that take the place of hard links, if there is a checkpoint to be kept whole."""
        if self._temps.abilities.links or not self._shards or self._copies:
            return
        if self._earlier_files() or any(self._folder.glob("[!.]*.safetensors")):
            self._copies = [self._temps.copy(number + 1, check) for number in range(len(self._shards))]

    def _finish(self, *tolerated: type[OSError]) -> None:
        """Complete the save. Errors that are `tolerated` do not stop what can be done in spite of them."""

        def sync_folder() -> None:
            with suppress(*tolerated):
                sync(self._descriptor)

        sync_folder()
        if self._shards and _exists(index := self._temps.path(0)):
            if SINGLE in (path.name for path in self._stale):
                # Loaders prefer the single file to an index, so until now they have taken the old checkpoint.
                (self._folder / SINGLE).unlink(missing_ok=True)
                sync_folder()
            self._name_shards()
            sync_folder()
            os.replace(index, self._target)
            sync_folder()
        for path in self._stale:
            with suppress(*tolerated):
                path.unlink(missing_ok=True)
        with suppress(*tolerated):
            self._temps.sweep(self._indexed)
        if self._stale:
            sync_folder()

    def _name_shards(self) -> None:
        sources = self._copies or self._temp_shards()
        left = [pair for pair in zip(sources, self._shards, strict=True) if _exists(pair[0])]
        # A loader that has read the old index must not find an old shard after a new one.
        for _, shard in left:
            shard.unlink(missing_ok=True)
        for temp, shard in left:
            try:
                os.link(temp, shard)
            except OSError:
                os.replace(temp, shard)

    def _recover(self) -> None:
        if self._deciding is not None:
            self._kept = self._temp_shards()
            with suppress(OSError):
                self._finish_or_undo(self._deciding)
                self._kept = []
            self._deciding = None
        self._temps.close(self._kept)
        for folder in self._missing_folders:
            with suppress(OSError):
                folder.rmdir()

    def _finish_or_undo(self, deciding: Path) -> None:
        """Finish the save if it has taken effect, or else undo it. Raises if the interim index may stay."""
        if _exists(deciding):
            for shard in self._placed:
                shard.unlink(missing_ok=True)
            return
        try:
            self._finish(OSError)
        except OSError:
            if self._shards and (self._folder / SINGLE).is_file():
                self._target.unlink()
                return
            for temp, shard in zip(self._temp_shards(), self._shards, strict=True):
                if not _exists(temp) and _exists(self._temps.path(0)):
                    os.replace(shard, temp)
            raise

    def _temp_shards(self) -> list[Path]:
        return [self._temps.path(number) for number in range(1, len(self._shards) + 1)]

    def _accesses(self) -> dict[Path, Access | None]:
        """Each new file gets the access of the file that it replaces, or of the most private old weights."""
        single, index = self._folder / SINGLE, self._folder / INDEX
        weights = [path for path in self._earlier_files() if path != index]
        if single in weights and single.exists():
            weights = [single]
        else:
            # Shards that the index does not name are leftovers, and it may name temporary files.
            with suppress(*_UNREADABLE):
                weights = sorted(filter(Path.is_file, self._indexed())) or weights
        old = {path: access for path in weights if (access := Access.of(path))}
        private = min(old.values(), key=Access.openness, default=None)
        if private is None and self._is_model:
            private = Access.of(index)
        return {
            path: (Access.of(path) if path in old or path == index or not old else None) or private
            for path in self._paths
        }

    def _earlier_files(self) -> list[Path]:
        """The files of the folder's `model` checkpoints, if this is one, with the index before its shards."""
        if not self._is_model:
            return []
        indexed: set[Path] = set()
        with suppress(*_UNREADABLE):
            indexed = self._indexed()
        paths = [
            path
            for path in self._folder.iterdir()
            if path.name in (SINGLE, INDEX)
            or _OUR_SHARD.fullmatch(path.name)
            or (path in indexed and SHARD_NAME.fullmatch(path.name))
        ]
        files = [path for path in paths if path.is_file() or not path.exists()]
        return sorted(files, key=lambda path: (path.name != SINGLE, path.name != INDEX, path))

    def _indexed(self) -> set[Path]:
        index = self._folder / INDEX
        return set(Index(index).shards if self._is_model and index.exists() else ())


def _text(text: bytes) -> NewFile:
    return NewFile(len(text), lambda output: output.write_bytes(text))


def _check_configuration(config: Path, name: str) -> None:
    try:
        named = json.loads(read_text(config))[CONFIG_KEY]
    except (OSError, ValueError, LookupError, TypeError, RecursionError, Fault):
        return
    if named is not None and PurePath(str(named)) != PurePath(name):
        raise InvalidArgumentError(
            f"cannot save to {str(config.parent)!r}: its config.json would have loaders take {show(named)} "
            f"in place of {name!r}; remove {CONFIG_KEY} from it"
        )


def _postdate(temp: Path, stale: list[Path]) -> None:
    """Date a file after the stale ones, which may have been dated by another clock or in the same tick."""
    with suppress(OSError):
        theirs = max((path.stat().st_mtime_ns for path in stale if path.exists()), default=0)
        for step in _TIME_STEPS_NS:
            if (ours := temp.stat()).st_mtime_ns <= theirs:
                os.utime(temp, ns=(ours.st_atime_ns, theirs + step))


def _exists(path: Path) -> bool:
    # `os.path.lexists` would take any error for a no.
    try:
        path.lstat()
    except FileNotFoundError:
        return False
    return True
