"""Giving a new file the owner, group, mode, ACL and extended attributes of the one that it replaces.

Invariants:

- The new file starts as its writer's alone, and no step opens it to anyone whom the old one keeps out.
- Only root may give a file away, or to a group that it is not in. An owner or a group that cannot be kept
  gets its permissions from an ACL entry instead. Failing that, a save that would change who can read raises.
"""

from __future__ import annotations

import errno
import operator
import os
import stat
import struct
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from dnnl_mem.checkpoint.file_system import refusal

# An access control list (ACL) is an extended attribute in the `system` namespace.
_POSIX_LIST = "system.posix_acl_access"
# The kernel derives these from the bytes, or drops them at a write.
_OF_THE_BYTES = ("security.capability", "security.evm", "security.ima")
_REFUSALS = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENODATA, errno.ENOSYS, errno.EOPNOTSUPP)

# From linux/posix_acl_xattr.h: a version, then entries of a tag, permissions and an id, in order.
_VERSION, _ENTRY = struct.pack("<I", 2), struct.Struct("<HHI")
_USER, _GROUP, _NO_ID = 0x02, 0x08, 0xFFFFFFFF
_OWNER, _OWNING_GROUP, _MASK, _OTHERS = ((tag, _NO_ID) for tag in (0x01, 0x04, 0x10, 0x20))


class Access(NamedTuple):
    """What a file has besides its name, its bytes and its times."""

    owner: int
    group: int
    mode: int
    attributes: dict[str, bytes]

    @classmethod
    def of(cls, path: Path) -> Access | None:
        """The access of the file that the path leads to, if there is one."""
        try:
            status = path.stat()
            # rclone reports its lack of attributes as a disk error, but for the folder too, so ask that.
            attributes = {} if refusal(os.listxattr, path.resolve().parent) else _attributes(path)
            return cls(status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode), attributes)
        except FileNotFoundError:
            return None

    def openness(self) -> tuple[int, int]:
        """A key that sorts the more private of two files first."""
        return (self.mode & 0o77).bit_count(), len(self.attributes.get(_POSIX_LIST, b""))

    def give_to(self, descriptor: int) -> None:
        _attempt(os.fchmod, descriptor, 0o600)
        # The folder's default ACL may have given it one.
        if not refusal(os.getxattr, descriptor, _POSIX_LIST):
            _attempt(os.removexattr, descriptor, _POSIX_LIST)
        _attempt(os.fchown, descriptor, -1, self.group)
        _attempt(os.fchown, descriptor, self.owner, -1)
        now = os.fstat(descriptor)
        lists = {name: value for name, value in self.attributes.items() if name.startswith("system.")}
        for name in self.attributes.keys() - lists.keys():
            _attempt(os.setxattr, descriptor, name, self.attributes[name])

        # No ACL entry is needed for root, or for a group whose permissions are the same as everyone's.
        owner_matters = self.owner not in (now.st_uid, 0)
        group_matters = self.group != now.st_gid and (
            _POSIX_LIST in lists or (self.mode >> 3 ^ self.mode) & 7 != 0
        )
        if owner_matters or group_matters:
            if _attempt(os.setxattr, descriptor, _POSIX_LIST, self._list_for(now)):
                return
            if group_matters or not self.mode & (stat.S_IRGRP | stat.S_IROTH):
                raise _cannot_keep("owner and group")
        # A set-ID bit would lend the new owner's rights in place of the old one's.
        mode = self.mode if (now.st_uid, now.st_gid) == (self.owner, self.group) else self.mode & 0o777
        # An ACL sets the permissions itself. Before it, the mode would give the group the ACL's mask.
        _attempt(os.fchmod, descriptor, mode & ~0o77 if lists else mode)
        for name, value in lists.items():
            if not _attempt(os.setxattr, descriptor, name, value):
                # NFS version 4 shows every mode as an ACL, even where none can be set.
                _attempt(os.fchmod, descriptor, mode)
                if _attributes(descriptor).get(name) != value:
                    raise _cannot_keep("access control list")
        if os.fstat(descriptor).st_mode & ~self.mode & 0o66:
            raise _cannot_keep("mode")

    def _list_for(self, now: os.stat_result) -> bytes:
        """An ACL that gives everyone the same permissions under another owner or group."""
        entries = {_OWNER: self.mode >> 6 & 7, _OWNING_GROUP: self.mode >> 3 & 7, _OTHERS: self.mode & 7}
        for tag, permissions, number in _ENTRY.iter_unpack(
            self.attributes.get(_POSIX_LIST, b"")[len(_VERSION) :]
        ):
            entries[tag, number] = permissions
        mask = entries.pop(_MASK, 7)
        owner, others = entries.pop(_OWNER), entries.pop(_OTHERS)
        entries = {key: permissions & mask for key, permissions in entries.items()}
        if self.owner != now.st_uid:
            entries[_USER, self.owner] = owner
        if self.group != now.st_gid:
            entries[_GROUP, self.group] = entries.get((_GROUP, self.group), 0) | entries.pop(_OWNING_GROUP)
            # A member of the new group may also be in one that is given less than others are.
            least = reduce(operator.and_, (entries[key] for key in entries if key[0] == _GROUP), others)
            entries[_OWNING_GROUP] = entries.get((_GROUP, now.st_gid), least)
        # Linux ignores an ACL whose mask is empty.
        entries |= {_MASK: reduce(operator.or_, entries.values(), others), _OWNER: owner, _OTHERS: others}
        return _VERSION + b"".join(_ENTRY.pack(key[0], entries[key], key[1]) for key in sorted(entries))


def _attributes(file: Path | int) -> dict[str, bytes]:
    names: list[str] = []
    found: dict[str, bytes] = {}
    _attempt(lambda: names.extend(os.listxattr(file)))
    for name in set(names).difference(_OF_THE_BYTES):
        _attempt(lambda each: found.update({each: os.getxattr(file, each)}), name)
    return found


def _attempt(call: Callable[..., object], *arguments: object) -> bool:
    """Whether the call was allowed. Some file systems have no owners, modes or attributes."""
    try:
        call(*arguments)
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise
        return False
    return True


def _cannot_keep(what: str) -> PermissionError:
    return PermissionError(
        errno.EPERM,
        f"a new file cannot get the old one's {what}, so others would gain or lose access; save to a new "
        "path, or move the old checkpoint away",
    )
