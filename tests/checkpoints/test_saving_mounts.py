"""File systems that cannot do all that a local disk can, and files that cannot be replaced."""

import errno
import itertools
import os
from unittest import mock

import pytest

import dnnl_mem as dm
from dnnl_mem.checkpoint import file_system as module
from tests.checkpoints.steps import SINGLE, before_each_call, file_system, files_of, save, value_in, weights
from tests.checkpoints.support import INDEX, contents
from tests.helpers import MIB, noise


def save_nothing(folder, limit):
    """A save that fails with `ZeroDivisionError` if it gets as far as writing a tensor."""
    dm.save_safetensors(folder, weights(2), max_shard_bytes=limit, progress=lambda *_: 1 / 0)


@pytest.mark.parametrize("kind", ["rclone", "s3"])
@pytest.mark.parametrize("limit", [18 * MIB, 64 * MIB])
def test_a_first_save_to_an_object_store(tmp_path, sim_engine, kind, limit):
    arrays, reports = {"a": noise(17 * MIB + 1), "b": noise(9 * MIB, 1), "c": noise(5, 2)}, []
    tensors = {**arrays, "b": sim_engine.upload(arrays["b"])}
    with file_system(kind):
        dm.save_safetensors(
            tmp_path, tensors, max_shard_bytes=limit, progress=lambda *each: reports.append(each)
        )
    assert [data for _, _, data in contents(tmp_path).values()] == [
        each.tobytes() for each in arrays.values()
    ]
    assert set(os.listdir(tmp_path)) == files_of("two" if limit == 18 * MIB else "one")
    assert reports == sorted(reports) and reports[-1] == (26 * MIB + 6,) * 2


@pytest.mark.parametrize(("old", "new"), [("file", "file"), ("file", "two"), ("two", "two"), ("two", "one")])
def test_a_store_that_renames_has_its_checkpoint_replaced(tmp_path, old, new):
    fail = mock.Mock(side_effect=OSError(errno.EIO, "what rclone 1.60 answers"))
    with file_system("rclone"), mock.patch.multiple(os, listxattr=fail, getxattr=fail, removexattr=fail):
        save(tmp_path, old, 1)
        save(tmp_path, new, 2)
    assert (value_in(tmp_path), set(os.listdir(tmp_path))) == (2, files_of(new))


@pytest.mark.parametrize("limit", [96, 48, 24])
@pytest.mark.parametrize("old", ["file", "two"])
def test_with_no_rename_an_old_checkpoint_is_refused_before_writing(tmp_path, old, limit):
    save(tmp_path, old, 1)
    with file_system("s3"), pytest.raises(dm.InvalidArgumentError, match=r"cannot rename.*new path"):
        save_nothing(tmp_path, limit)
    assert (value_in(tmp_path), set(os.listdir(tmp_path))) == (1, files_of(old))


@pytest.mark.parametrize("code", [errno.EPERM, errno.EOPNOTSUPP, errno.EXDEV, errno.EEXIST])
@pytest.mark.parametrize("kind", ["local", "fat"])
def test_however_a_rename_is_refused(tmp_path, kind, code):
    refuse, path = mock.Mock(side_effect=OSError(code, "no renames")), tmp_path / "head.safetensors"
    with file_system(kind), mock.patch.multiple(os, replace=refuse, rename=refuse):
        dm.save_safetensors(path, weights(1))
        with pytest.raises(dm.InvalidArgumentError, match="cannot rename"):
            dm.save_safetensors(path, weights(2))
    assert (value_in(path), os.listdir(tmp_path)) == (1, [path.name])


def test_with_no_rename_the_index_comes_last_and_a_failure_leaves_nothing(tmp_path):
    for step in itertools.count():
        steps = itertools.count()

        def fail(name, *_, step=step, steps=steps):
            if name in ("pwrite", "fsync") and next(steps) == step:
                raise OSError(errno.ENOSPC, "full")

        try:
            with file_system("s3"), before_each_call(fail):
                save(tmp_path, "two", 1)
            break
        except OSError as error:
            assert (error.errno, os.listdir(tmp_path)) == (errno.ENOSPC, [])
    assert step > 8 and value_in(tmp_path) == 1
    assert max(tmp_path.iterdir(), key=lambda path: (path.stat().st_mtime_ns, path)).name == INDEX


def test_with_no_rename_a_file_that_another_save_made_meanwhile_is_left(tmp_path):
    def overtake(*_):
        (tmp_path / INDEX).write_text("theirs")

    with file_system("s3"), pytest.raises(FileExistsError):
        dm.save_safetensors(tmp_path, weights(1), max_shard_bytes=48, progress=overtake)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {INDEX: "theirs"}


def test_an_upload_that_fails_as_the_file_is_closed_keeps_the_old_one(tmp_path):
    def close(descriptor, real=os.close):
        written = os.fstat(descriptor).st_size > 2 and "/.saving" in os.readlink(
            f"/proc/self/fd/{descriptor}"
        )
        real(descriptor)
        if written:
            raise OSError(errno.EIO, "upload failed")

    save(tmp_path, "file", 1)
    with file_system("rclone"), mock.patch.object(os, "close", close), pytest.raises(OSError, match=SINGLE):
        save(tmp_path, "file", 2)
    assert (value_in(tmp_path), os.listdir(tmp_path)) == (1, [SINGLE])


def test_no_file_is_renamed_while_it_is_open(tmp_path):
    """rclone would put that rename off, and the old files would be removed first."""

    def note(name, *paths):
        if name == "replace":
            held = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
            renamed.append(str(paths[0]) in held)

    renamed = []
    with file_system("rclone"), before_each_call(note):
        for form in ("two", "two", "one"):
            save(tmp_path, form, 1)
    assert set(renamed) == {False}


def test_a_file_system_with_no_fsync(tmp_path):
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.EINVAL, "no fsync")):
        save(tmp_path, "two", 1)
    assert value_in(tmp_path) == 1


@pytest.mark.parametrize(
    ("name", "attribute", "error", "phrase"),
    [
        (SINGLE, 0x2000, dm.InvalidArgumentError, "mount point"),
        (SINGLE, 0x10, PermissionError, "immutable"),
        ("", 0x20, PermissionError, "append-only"),
    ],
)
@pytest.mark.parametrize("limit", [96, 48])
def test_a_file_that_cannot_be_replaced_is_refused_first(tmp_path, limit, name, attribute, error, phrase):
    """Containers seldom let even root mount a file or set these flags, so `statx` is made to show them."""
    save(tmp_path, "file", 1)
    with mock.patch.object(module, "_attributes", lambda path: attribute * (path == tmp_path / name)):
        with pytest.raises(error, match=phrase):
            save_nothing(tmp_path, limit)
    assert (value_in(tmp_path), os.listdir(tmp_path)) == (1, [SINGLE])


def test_statx_shows_a_mount_point(tmp_path):
    assert [module._attributes(path) & 0x2000 for path in (tmp_path / "/proc", tmp_path)] == [0x2000, 0]
