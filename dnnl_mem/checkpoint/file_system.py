"""Finding out, before any tensor is written, what a folder's file system will refuse."""

from __future__ import annotations

import ctypes
import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dnnl_mem import _os
from dnnl_mem.errors import InvalidArgumentError

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_STATX_IMMUTABLE, _STATX_APPEND, _STATX_MOUNT_ROOT = 0x10, 0x20, 0x2000


class Abilities(NamedTuple):
    """What every local file system can do, and a mounted object store may not."""

    renames: bool = True
    links: bool = True
    writes_anywhere: bool = True


def probe(empty: int, first: Path, second: Path, create: Callable[[Path], object]) -> Abilities:
    """Try each ability, given an `empty` open file and two unused names. The caller removes what is left."""
    writes_anywhere = not refusal(os.pwrite, empty, b"\0", 1)
    if not writes_anywhere:
        # rclone finishes an empty file only some time after it has been closed, and so after its removal.
        refusal(os.write, empty, b"\0")
        # Mountpoint for S3 may refuse to remove a second file, so the rename is tried on a folder.
        first.mkdir()
        code = refusal(os.replace, first, second)
        refusal(os.rmdir, first if code else second)
        if code == errno.ENOSYS:
            return Abilities(False, False, False)
    # Some stores rename only a file that is closed, or only to an unused name.
    create(first)
    create(second)
    renames = not refusal(os.replace, first, second)
    return Abilities(renames, renames and not refusal(os.link, second, first), writes_anywhere)


def check_replaceable(path: Path) -> None:
    """Raise if a save should not, or could not, put a file under this name or remove what has it."""
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):
            raise InvalidArgumentError(
                f"cannot save to {str(path)!r}: it is not a regular file; move it away"
            )
    attributes, folder = _attributes(path), path.parent.stat()
    if attributes & _STATX_MOUNT_ROOT:
        raise InvalidArgumentError(
            f"cannot save to {str(path)!r}: it is a mount point, so it cannot be replaced; mount its folder "
            "instead, or save to a new path"
        )
    if (attributes | _attributes(path.parent)) & (_STATX_IMMUTABLE | _STATX_APPEND):
        raise PermissionError(errno.EPERM, "the file or its folder is immutable or append-only", str(path))
    with suppress(FileNotFoundError):
        if folder.st_mode & stat.S_ISVTX and os.geteuid() not in (0, path.lstat().st_uid, folder.st_uid):
            reason = "the folder's sticky bit lets only the file's owner replace it"
            raise PermissionError(errno.EPERM, reason, str(path))


def _attributes(path: Path) -> int:
    # A `struct statx` has 256 bytes, and `stx_attributes` is its second word. A failure leaves that zero.
    words = (ctypes.c_uint64 * 32)()
    _os.libc.statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, 0, words)
    return int(words[1])


def refusal(call: Callable[..., object], *arguments: object) -> int | None:
    """The error's number, if the call fails. Any error counts, since mounts refuse in so many ways."""
    try:
        call(*arguments)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        return error.errno
    return None
