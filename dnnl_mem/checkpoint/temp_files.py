"""The temporary files of one save, which the commit then puts in place.

A temporary file has no name where the file system allows that, so a killed process leaves nothing. Otherwise,
and during the commit, it has a hidden name that says which checkpoint and which save it belongs to. Where
nothing can be renamed, it has its final name from the start.

Invariants:

- The file whose name ends in 0 is locked while its save runs, and gets its name before any other. So a later
  save can tell the files of a killed one, and remove them. If files start with no name, the locked one is the
  first that is added. Otherwise it is an extra file, since some mounts put off renaming a file that is open.
- Every descriptor and name is recorded by the time that Ctrl-C can be raised, and `close` may be repeated.
"""

from __future__ import annotations

import errno
import fcntl
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from dnnl_mem.checkpoint import file_system, locking
from dnnl_mem.checkpoint.access import Access
from dnnl_mem.checkpoint.descriptors import is_spare, open_into, through_proc
from dnnl_mem.checkpoint.faults import naming
from dnnl_mem.checkpoint.output import Output, sync
from dnnl_mem.errors import InvalidArgumentError

_COPY_BYTES = 4 << 20


class TempFiles:
    """The temporary files for the checkpoint `name` in `folder`, numbered in the order of their writing."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        # Locks may not reach other hosts, whose saves under other names must be left alone.
        self._prefix = f".saving-{zlib.crc32(os.fsencode(name)):08x}-"
        self._token = os.urandom(6).hex()
        self.abilities = file_system.Abilities()
        # For each file, the name that it is to have and the access that it has been given.
        self._finals: list[tuple[Path, Access | None]] = []
        self._all_named = False
        self._names: set[Path] = set()
        self._unnamed: dict[int, int] = {}
        self._descriptors: list[int] = []

    def path(self, number: int) -> Path:
        return self._path(self._token, number + self._all_named)

    def open_folder(self, folder: Path) -> int:
        """Open a folder, which stays open until `close`."""
        return self._open(folder, os.O_RDONLY | os.O_DIRECTORY)

    def begin(self, final: Path, access: Access | None) -> None:
        """Learn the file system's `abilities`, before any file is added."""
        with naming(final):
            if os.path.isdir(through_proc("")) and not file_system.refusal(self._create_unnamed, 0o600):
                self._close(self._descriptors[-1])
                # A folder with `O_TMPFILE` is local, so only a sandbox can refuse. Neither name is in use.
                code = file_system.refusal(os.rename, self.path(0), self.path(1))
                self.abilities = file_system.Abilities(renames=code == errno.ENOENT)
                return
            self._all_named = True
            while True:
                descriptor = self._create_named(first := self._path(self._token, 0), _first_mode(access))
                if locking.try_lock_file(descriptor) and first.exists():
                    break
                # Another save's sweep found the file before we had locked it.
                self._token = os.urandom(6).hex()
            if access is not None:
                # Whoever may read the checkpoint can then test the lock.
                access.give_to(descriptor)
            names = self._path(self._token, "a"), self._path(self._token, "b")
            self._names.update(names)
            self.abilities = file_system.probe(descriptor, *names, self._create_small)
        _remove(filter(os.path.lexists, names))

    def add(self, final: Path, access: Access | None, nbytes: int, write: Callable[[Output], object]) -> Path:
        """Write the next file through to the disk, and return the hidden name that it has or will get."""
        number, in_order = len(self._finals), not self.abilities.writes_anywhere
        self._finals.append((final, access))
        with naming(final):
            plain = self._create(number, _first_mode(access))
            direct = None
            if not in_order:
                with suppress(OSError):
                    direct = self._open(through_proc(plain), os.O_WRONLY | os.O_DIRECT)
            if access is not None:
                access.give_to(plain)
        output = Output(str(final), plain, direct, in_order)
        output.reserve(nbytes)
        write(output)
        with naming(final):
            sync(plain)
            if direct is not None:
                self._close(direct)
            if number not in self._unnamed:
                # An object store uploads a file, or says that it could not, when it is closed.
                self._close(plain)
        if not is_spare(plain):
            self.give_names()
        return self.path(number)

    def copy(self, number: int, check: Callable[[], object]) -> Path:
        """Add a copy of a file that has its name. `check` may raise to stop."""

        def write(output: Output) -> None:
            offset = 0
            for data in iter(partial(os.read, source, _COPY_BYTES), b""):
                check()
                output.write_bytes(data, offset)
                offset += len(data)

        source = self._open(self.path(number), os.O_RDONLY)
        copy = self.add(*self._finals[number], os.fstat(source).st_size, write)
        self._close(source)
        return copy

    def update_access(self, accesses: Mapping[Path, Access | None]) -> None:
        """Repeat any change that was made to the old files' access during the save. Ours must have names."""
        for number, (final, given) in enumerate(self._finals):
            if (access := accesses[final]) is not None and access != given:
                with naming(final):
                    descriptor = self._open(self.path(number), os.O_RDONLY | os.O_NOFOLLOW)
                    access.give_to(descriptor)
                    self._close(descriptor)
                self._finals[number] = (final, access)

    def give_names(self) -> None:
        for number, descriptor in list(self._unnamed.items()):
            self._names.add(self.path(number))
            # With no descriptor among its arguments, `os.link` would not follow the link in /proc.
            os.link(through_proc(descriptor), self.path(number), src_dir_fd=descriptor)
            del self._unnamed[number]
            if number:
                self._close(descriptor)

    def sweep(self, in_use: Callable[[], Collection[Path]]) -> None:
        """Remove the files of saves that have ended, except those `in_use`. None go if `in_use` raises."""
        saves = defaultdict(list)
        for name in os.listdir(self._folder):
            if name.startswith(self._prefix):
                saves[name.removeprefix(self._prefix).partition("-")[0]].append(self._folder / name)
        saves.pop(self._token, None)
        for token, paths in saves.items():
            first = None
            with suppress(OSError, InvalidArgumentError):
                with suppress(FileNotFoundError):
                    first = self._open(self._path(token, 0), os.O_RDONLY | os.O_NONBLOCK)
                    fcntl.flock(first, fcntl.LOCK_SH | fcntl.LOCK_NB)
                _remove(set(paths).difference(in_use()))
            if first is not None:
                self._close(first)

    def close(self, keep: Collection[Path]) -> None:
        """Give up every descriptor and lock, and remove the files that are not to be kept."""
        # An object store does not remove a file that is open.
        while self._descriptors:
            locking.unlock(self._descriptors[-1])
            with suppress(OSError):
                self._close(self._descriptors[-1])
        self._names.difference_update(keep)
        _remove(self._names)
        self._names.clear()

    def _path(self, token: str, number: int | str) -> Path:
        # transformers tells the format of a shard by its suffix.
        return self._folder / f"{self._prefix}{token}-{number}.safetensors"

    def _create(self, number: int, mode: int) -> int:
        if not self.abilities.renames:
            return self._create_named(self._finals[number][0], mode)
        if self._all_named:
            return self._create_named(self.path(number), mode)
        self._unnamed[number] = descriptor = self._create_unnamed(mode)
        if number == 0:
            locking.try_lock_file(descriptor)
        return descriptor

    def _create_small(self, path: Path) -> None:
        # rclone would put off the rename of an empty file.
        descriptor = self._create_named(path, 0o600)
        os.write(descriptor, b"\0")
        self._close(descriptor)

    def _create_unnamed(self, mode: int) -> int:
        return self._open(self._folder, os.O_WRONLY | os.O_TMPFILE, mode)

    def _create_named(self, path: Path, mode: int) -> int:
        self._names.add(path)
        try:
            return self._open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        except FileExistsError:
            self._names.remove(path)
            raise

    def _open(self, path: str | Path, flags: int, mode: int = 0) -> int:
        return open_into(self._descriptors, path, flags, mode)

    def _close(self, descriptor: int) -> None:
        del self._descriptors[self._descriptors.index(descriptor)]
        os.close(descriptor)


def _first_mode(access: Access | None) -> int:
    return 0o666 if access is None else 0o600


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            try:
                path.unlink()
            except IsADirectoryError:
                path.rmdir()
