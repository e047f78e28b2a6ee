"""Nobody gains or loses access through a save. The kernel is the judge, asked as each user in turn."""

import contextlib
import errno
import os
import stat
import struct
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import dnnl_mem as dm
from tests.checkpoints.steps import SINGLE, before_each_call, file_system, files_of, save, value_in, weights
from tests.checkpoints.support import FIRST, INDEX, SECOND
from tests.support import unavailable

ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
OWNER, SAVER, GUEST, COLLEAGUE, FRIEND, STRANGER = range(5001, 5007)
TEAM, SAVERS = 6001, 6002
GROUPS = {OWNER: 6000, SAVER: SAVERS, GUEST: 6003, COLLEAGUE: TEAM, FRIEND: SAVERS, STRANGER: 6004}


@pytest.fixture
def folder():
    """One that other users can reach, which pytest's own are not."""
    if os.geteuid() != 0:
        unavailable("only root can act as other users")
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        # Other users may be unable to read the modules that a first save imports.
        save(Path(name) / "first", "two", 0)
        (path := Path(name) / "model").mkdir()
        path.chmod(0o777)
        yield path


@contextlib.contextmanager
def acting_as(user):
    groups, group = os.getgroups(), os.getegid()
    try:
        os.setgroups([])
        os.setegid(GROUPS[user])
        os.seteuid(user)
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)
        os.setgroups(groups)


def rights(path):
    """Pairs of a user and what they may do, for all but the saver."""
    found = set()
    for user in GROUPS.keys() - {SAVER}:
        with acting_as(user):
            found |= {(user, how) for how in (os.R_OK, os.W_OK) if os.access(path, how, effective_ids=True)}
    return found


def acl(guest, group, mask=6, others=0):
    entries = [(1, 6, -1), (2, guest, GUEST), (4, group, -1), (16, mask, -1), (32, others, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def old_checkpoint(folder, form, permissions):
    """Saves one with this mode or ACL, and returns the rights that those give."""
    save(folder, form, 1)
    for path in folder.iterdir():
        os.chown(path, OWNER, TEAM)
        if isinstance(permissions, int):
            path.chmod(permissions)
        else:
            os.setxattr(path, ACL, permissions)
    return rights(path)


def everything_about(path):
    status, attributes = path.stat(), {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return status.st_uid, status.st_gid, status.st_mode, attributes


@pytest.mark.parametrize("kind", ["local", "nfs"])
@pytest.mark.parametrize("default", [False, True], ids=["", "a default ACL"])
@pytest.mark.parametrize("permissions", [0o2640, acl(guest=4, group=0)], ids=["mode", "ACL"])
@pytest.mark.parametrize(("old", "new"), [("file", "file"), ("file", "two"), ("four", "two"), ("two", "one")])
def test_all_but_the_values_stays_and_no_temp_file_is_more_open(folder, old, new, permissions, default, kind):
    before = old_checkpoint(folder, old, permissions)
    for path in folder.iterdir():
        os.setxattr(path, "user.licence", b"mit")
    expected = everything_about(path)
    if default:
        os.setxattr(folder, DEFAULT_ACL, acl(guest=6, group=6, others=4))
    seen = set()

    def look(*_):
        for temp in folder.glob(".*"):
            seen.update(rights(temp))

    def set_and_look(*arguments, real=os.setxattr):
        look()
        real(*arguments)

    with file_system(kind), before_each_call(look), mock.patch.object(os, "setxattr", set_and_look):
        save(folder, new, 2)
    assert [everything_about(folder / name) for name in files_of(new)] == [expected] * len(files_of(new))
    assert (seen, value_in(folder)) == (before, 2)


def test_a_first_save_takes_the_folder_s_default_acl(folder):
    os.setxattr(folder, DEFAULT_ACL, acl(guest=4, group=0))
    save(folder, "two", 1)
    assert [rights(path) for path in folder.iterdir()] == [{(GUEST, os.R_OK)}] * 3


@pytest.mark.parametrize(
    "permissions",
    [0o600, 0o640, 0o664, 0o644, acl(guest=4, group=0), acl(guest=6, group=6, mask=4), acl(0, 4, others=4)],
    ids=lambda each: oct(each) if isinstance(each, int) else "ACL",
)
def test_a_saver_who_can_keep_neither_owner_nor_group(folder, permissions):
    before = old_checkpoint(folder, "file", permissions)
    with acting_as(SAVER):
        save(folder, "two", 2)
    assert [rights(path) for path in folder.iterdir()] == [before] * 3


def test_a_group_that_is_kept_out_stays_out(folder):
    before = old_checkpoint(folder, "file", 0o604)
    with acting_as(SAVER):
        save(folder, "file", 2)
    # Whoever is in the saver's group may be in that one too.
    assert rights(folder / SINGLE) == before - {(FRIEND, os.R_OK)}


@pytest.mark.parametrize(("mode", "value"), [(0o600, 1), (0o640, 1), (0o644, 2)])
def test_with_no_acls_a_save_that_would_change_who_can_read_is_refused(folder, mode, value):
    old_checkpoint(folder, "file", mode)
    refused, reports = pytest.raises(PermissionError, match="gain or lose access"), []
    with mock.patch.object(os, "setxattr", side_effect=OSError(errno.EOPNOTSUPP, "")), acting_as(SAVER):
        with refused if value == 1 else contextlib.nullcontext():
            dm.save_safetensors(folder / SINGLE, weights(2), progress=lambda *each: reports.append(each))
    assert (value_in(folder), os.listdir(folder), bool(reports)) == (value, [SINGLE], value == 2)


@pytest.mark.parametrize("form", ["one", "four"])
def test_weights_take_after_the_most_private_shard_and_not_the_index(folder, form):
    old_checkpoint(folder, "two", 0o644)
    (folder / SECOND).chmod(0o600)
    save(folder, form, 2)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
    assert modes == {name: 0o644 if name == INDEX else 0o600 for name in files_of(form)}


def test_a_leftover_of_the_same_name_does_not_open_the_weights(folder):
    before = old_checkpoint(folder, "file", 0o600)
    (folder / FIRST).touch()
    (folder / FIRST).chmod(0o666)
    save(folder, "two", 2)
    assert rights(folder / FIRST) == before


def test_access_that_is_withdrawn_during_a_save_stays_withdrawn(folder):
    old_checkpoint(folder, "file", 0o644)
    dm.save_safetensors(
        folder, weights(2), max_shard_bytes=48, progress=lambda *_: (folder / SINGLE).chmod(0o600)
    )
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


def test_a_link_is_replaced_by_a_file_with_its_target_s_access(folder):
    before = old_checkpoint(folder, "file", acl(guest=4, group=0))
    (folder / "latest").symlink_to(SINGLE)
    dm.save_safetensors(folder / "latest", weights(2))
    assert (rights(folder / "latest"), value_in(folder / SINGLE)) == (before, 1)


@pytest.mark.parametrize("limit", [96, 48])
def test_another_user_s_file_in_a_sticky_folder_is_refused_before_writing(folder, limit):
    old_checkpoint(folder, "file", 0o666)
    folder.chmod(0o1777)
    with acting_as(SAVER), pytest.raises(PermissionError, match="sticky bit"):
        dm.save_safetensors(folder, weights(2), max_shard_bytes=limit, progress=lambda *_: 1 / 0)
    assert (value_in(folder), os.listdir(folder)) == (1, [SINGLE])
