"""What a full disk, an error, Ctrl-C, a kill and a second saver leave behind."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import random
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.checkpoint import output
from dnnl_mem.transfer import scheduler
from tests.checkpoints.steps import (
    SINGLE,
    before_each_call,
    file_system,
    files_of,
    interrupted,
    kill_at_each_step,
    save,
    value_in,
    weights,
    without_threads,
)
from tests.checkpoints.support import INDEX, SECOND, contents
from tests.helpers import KIB, MIB, noise
from tests.selection import KNOWN_TO_FAIL_WITHOUT_THE_GIL
from tests.stress.scale import SCALE, small_thresholds

OLD, NEW, NEXT = 1, 2, 3
QUICK = [("file", "two", "local")]
CHANGES = [
    ("none", "two"),
    ("file", "file"),
    ("file", "two"),
    ("two", "two"),
    ("four", "two"),
    ("two", "one"),
]
interrupts = KNOWN_TO_FAIL_WITHOUT_THE_GIL["tests/stress/test_interrupts.py"]
every_change = pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        pytest.param(*change, kind, marks=[] if (*change, kind) in QUICK else pytest.mark.slow)
        for change in CHANGES
        for kind in ("local", "nfs", "fat")
    ],
)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


@pytest.fixture
def no_syncs(monkeypatch):
    """For tests that save hundreds of times."""
    monkeypatch.setattr(os, "fsync", os.fstat)


def start_again(folder, form):
    shutil.rmtree(folder)
    folder.mkdir()
    save(folder, form, OLD)


def assert_whole_and_tidy(folder, old, new):
    """Return which of the two the folder holds."""
    value = value_in(folder)
    assert value in (None if old == "none" else OLD, NEW)
    assert set(os.listdir(folder)) == files_of(new if value == NEW else old)
    return value


@pytest.mark.slow
@every_change
def test_a_kill_at_each_step(folder, no_syncs, old, new, kind):
    save(folder, old, OLD)
    copies = kill_at_each_step(folder, f"save(folder, {new!r}, {NEW})", kind)
    values = [value for value, _ in itertools.groupby(map(value_in, copies))]
    assert values == [None if old == "none" else OLD, NEW]
    untidy = [copy for copy in copies if set(os.listdir(copy)) not in (files_of(old), files_of(new))]
    if (new, kind) == ("file", "local"):
        assert len(untidy) == 1
    for copy in untidy:
        before = value_in(copy)
        with pytest.raises(ZeroDivisionError):
            dm.save_safetensors(copy, weights(NEXT), max_shard_bytes=24, progress=lambda *_: 1 / 0)
        assert value_in(copy) == before
        save(copy, new, NEXT)
        assert (value_in(copy), set(os.listdir(copy))) == (NEXT, files_of(new))


def test_the_folders_that_killed_saves_of_version_0_1_0_left(folder, no_syncs):
    """Recorded with that version's `kill_at_each_step`: files from oldest to newest, and what it loaded."""
    record = json.loads(Path(__file__).with_name("killed_saves_0.1.0.json").read_text())
    for left, form in itertools.product(record["folders"], ["one", "two"]):
        start_again(folder, "none")
        for seconds, (name, number) in enumerate(left["files"].items()):
            (folder / name).write_bytes(record["contents"][number].encode("latin-1"))
            os.utime(folder / name, (seconds, seconds))
        assert value_in(folder) == left["value"]
        with pytest.raises(ZeroDivisionError):
            dm.save_safetensors(folder, weights(NEXT), max_shard_bytes=24, progress=lambda *_: 1 / 0)
        assert value_in(folder) == left["value"]
        save(folder, form, NEXT)
        assert (value_in(folder), set(os.listdir(folder))) == (NEXT, files_of(form))


def test_temp_files_stay_while_the_index_that_may_name_them_cannot_be_read(folder):
    def refuse(name, *paths):
        if name in ("link", "replace") and paths[1].name == SECOND:
            raise OSError(errno.ENOSPC, "no room for the name")

    def touch(*arguments, real=os.preadv):
        """On an rclone mount, reading a file that has yet to be uploaded moves its time."""
        os.utime(folder / INDEX, (0, next(seconds)))
        return real(*arguments)

    seconds = itertools.count()
    with before_each_call(refuse), pytest.raises(OSError, match="no room"):
        save(folder, "two", OLD)
    with mock.patch.object(os, "preadv", touch), pytest.raises(ZeroDivisionError):
        dm.save_safetensors(folder, weights(NEW), max_shard_bytes=24, progress=lambda *_: 1 / 0)
    assert value_in(folder) == OLD


def test_a_single_file_is_newer_than_the_shards_that_it_has_yet_to_remove(folder):
    def note(name, path, *_):
        if name == "unlink" and path.name in files_of("two"):
            later.append((folder / SINGLE).stat().st_mtime_ns > path.stat().st_mtime_ns)

    save(folder, "two", OLD)
    later = []
    for ahead, path in enumerate(sorted(folder.iterdir(), reverse=True), 1):
        os.utime(path, (0, path.stat().st_mtime + 1000 * ahead))
    with before_each_call(note):
        save(folder, "one", NEW)
    assert later == [True] * 3


def save_with_errors(folder, form, kind, fails):
    """Save with `fails(step, name, file)` choosing the calls that find the disk full; count the calls."""
    steps = itertools.count()

    def hook(name, first, *_):
        if fails(next(steps), name, first):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    try:
        with file_system(kind), before_each_call(hook):
            save(folder, form, NEW)
    except OSError as error:
        assert error.errno == errno.ENOSPC
    else:
        assert value_in(folder) == NEW
    return next(steps)


@every_change
def test_an_error_at_each_step(folder, no_syncs, old, new, kind):
    seen = set()
    for step in itertools.count():
        start_again(folder, old)

        # A temporary file that cannot be removed has to stay.
        def fails(now, name, path, step=step):
            return now == step and not (name == "unlink" and path.name.startswith("."))

        if save_with_errors(folder, new, kind, fails) <= step:
            break
        seen.add(assert_whole_and_tidy(folder, old, new))
    assert len(seen) == 2


@every_change
def test_a_disk_that_stays_full_from_each_step_on(folder, no_syncs, old, new, kind):
    for step in itertools.count():
        start_again(folder, old)

        def fails(now, name, _, step=step):
            return now >= step and name in ("pwrite", "fsync", "link", "mkdir")

        if save_with_errors(folder, new, kind, fails) <= step:
            break
        assert_whole_and_tidy(folder, old, new)


@pytest.mark.slow
@pytest.mark.parametrize("old", ["file", "two"])
def test_a_file_system_that_fails_for_good_keeps_one_checkpoint_whole(folder, no_syncs, old):
    for step in itertools.count():
        start_again(folder, old)
        if save_with_errors(folder, "two", "local", lambda now, *_, step=step: now >= step) <= step:
            break
        assert value_in(folder) in (OLD, NEW)


def test_shards_that_cannot_all_be_renamed_stay_whole_under_their_hidden_names(folder):
    def refuse(name, *paths):
        if name == "replace" and paths[1].name == SECOND:
            raise OSError(errno.ENOSPC, "no room for the name")

    save(folder, "four", OLD)
    with file_system("fat"), before_each_call(refuse), pytest.raises(OSError, match="no room"):
        save(folder, "two", NEW)
    assert value_in(folder) == NEW
    save(folder, "two", NEXT)
    assert set(os.listdir(folder)) == files_of("two")


def test_a_single_file_that_cannot_be_removed_stays_the_checkpoint(folder):
    def refuse(name, path, *_):
        if name == "unlink" and path.name == SINGLE:
            raise PermissionError(errno.EPERM, "immutable")

    save(folder, "file", OLD)
    with before_each_call(refuse), pytest.raises(PermissionError):
        save(folder, "two", NEW)
    assert assert_whole_and_tidy(folder, "file", "two") == OLD


@every_change
@interrupts
@pytest.mark.parametrize("threads", [contextlib.nullcontext, without_threads], ids=["threads", "none"])
def test_ctrl_c_anywhere(folder, no_syncs, old, new, kind, threads):
    """A sample of the places is tried; DNNL_MEM_TEST_SCALE=100 tries all."""

    def try_point(point):
        start_again(folder, old)
        with file_system(kind), threads():
            count = interrupted(lambda: save(folder, new, NEW), point)
        assert_whole_and_tidy(folder, old, new)
        return count

    count = try_point(None)
    for point in random.Random(0).sample(range(count), min(count, 30 * SCALE)):
        try_point(point)


@pytest.mark.slow
@interrupts
def test_ctrl_c_anywhere_while_views_and_arrays_move(folder, no_syncs, monkeypatch):
    monkeypatch.setattr(scheduler, "_SHORT_RUN_CHUNK", 64 * KIB)
    array, device = noise(300 * KIB).view(np.int32).reshape(300, -1), dm.testing.SimulatedDevice()
    expected = [array.tobytes(), array.T.tobytes(), array.byteswap().tobytes(), array.tobytes()]

    def try_point(point):
        start_again(folder, "file")
        with small_thresholds(), dm.Engine(device) as engine:
            view = engine.upload(array)
            tensors = dict(zip("wxyz", [view, view.T, view.view(">i4"), array], strict=True))
            count = interrupted(lambda: dm.save_safetensors(folder / SINGLE, tensors), point)
            assert os.listdir(folder) == [SINGLE]
            if "a" in contents(folder):
                assert value_in(folder) == OLD
                dm.save_safetensors(folder / SINGLE, tensors)
        assert [data for _, _, data in contents(folder).values()] == expected
        assert not device._violations
        return count

    count = try_point(None)
    for point in random.Random(0).sample(range(count), min(count, 40 * SCALE)):
        try_point(point)


def test_ctrl_c_leaves_no_thread_writing(folder, no_syncs, monkeypatch):
    monkeypatch.setattr(scheduler, "_SHORT_RUN_CHUNK", 4 * KIB)
    path, arrays, writers = folder / SINGLE, {"a": noise(64 * KIB)}, set()

    def write(*arguments, real=output.Output.write):
        writers.add(threading.get_ident())
        threading.Event().wait(0.002)
        real(*arguments)
        writers.remove(threading.get_ident())

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(output.Output, "write", write)
    with pytest.raises(KeyboardInterrupt):
        dm.save_safetensors(path, arrays, progress=interrupt)
    assert (writers, os.listdir(folder)) == (set(), [])


@pytest.mark.parametrize("reserves", [True, False], ids=["at once", "while writing"])
@pytest.mark.parametrize("device_name", ["cpu", "sim"])
def test_a_limit_on_the_size_of_files(engine, folder, monkeypatch, reserves):
    save(folder, "two", OLD)
    tensors = {"fits": noise(100), "large": engine.upload(noise(17 * MIB))}
    if not reserves:
        monkeypatch.setattr(output.Output, "reserve", lambda *_: None)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9 * MIB + 5, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*model-00002-of-00002"):
            dm.save_safetensors(folder, tensors, max_shard_bytes=MIB)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert assert_whole_and_tidy(folder, "two", "two") == OLD


def test_a_failed_save_removes_the_folders_that_it_made(folder):
    with pytest.raises(ZeroDivisionError):
        dm.save_safetensors(folder / "run" / "1", weights(NEW), max_shard_bytes=48, progress=lambda *_: 1 / 0)
    assert os.listdir(folder) == []


def test_a_failing_device_leaves_the_old_checkpoint(sim, sim_engine, folder):
    save(folder, "two", OLD)
    views = {name: sim_engine.upload(array) for name, array in weights(NEW).items()}
    sim.fail_next("copy", after=2)
    with pytest.raises(dm.DriverError):
        dm.save_safetensors(folder, views, max_shard_bytes=48)
    assert assert_whole_and_tidy(folder, "two", "two") == OLD


def test_temp_files_that_someone_removes_cost_nothing_else(folder):
    def remove_temp_files(*_):
        for temp in folder.glob(".*"):
            temp.unlink()

    save(folder, "two", OLD)
    with file_system("nfs"), pytest.raises(FileNotFoundError):
        dm.save_safetensors(folder / SINGLE, weights(NEW), progress=remove_temp_files)
    assert assert_whole_and_tidy(folder, "two", "file") == OLD


def test_data_is_synced_before_it_is_named_and_the_folder_after(folder):
    calls = []

    def note(name, first, *_):
        if name == "fsync":
            calls.append("folder" if os.path.isdir(first) else "file")
        elif name == "replace":
            calls.append(name)

    with before_each_call(note):
        save(folder, "file", OLD)
    assert calls == ["file", "replace", "folder"]
    calls.clear()
    with before_each_call(note):
        save(folder, "two", NEW)
    order = [name for name, _ in itertools.groupby(calls)]
    assert (order, calls.count("file")) == (["file", "folder", "replace", "folder", "replace", "folder"], 4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", "nfs"])
@pytest.mark.parametrize("form", ["file", "two"])
def test_another_save_at_each_step_of_the_writing(folder, no_syncs, form, kind, monkeypatch):
    # Each save is as if from a process of its own, so the one that finishes last prevails.
    monkeypatch.setattr("dnnl_mem.checkpoint.commit.Destination.is_superseded", lambda _: False)
    for step in itertools.count():
        steps = itertools.count()

        def overtake(*_, step=step, steps=steps):
            if threading.current_thread() is threading.main_thread() and next(steps) == step:
                save(folder, "four", OLD)

        with file_system(kind), before_each_call(overtake):
            save(folder, form, NEW)
        assert assert_whole_and_tidy(folder, "four", form) == NEW
        if next(steps) <= step:
            break
    assert step > 5


@pytest.mark.parametrize("kind", ["local", "nfs"])
def test_savers_and_a_loader_at_once_never_mix(folder, no_syncs, kind):
    def saver(value, form):
        for _ in range(15):
            save(folder, form, value)

    with file_system(kind), ThreadPoolExecutor() as pool:
        savers = [pool.submit(saver, *each) for each in enumerate(["two", "two", "four", "one"])]
        while not all(each.done() for each in savers):
            value_in(folder)
        for each in savers:
            each.result()
    assert set(os.listdir(folder)) == files_of(["two", "two", "four", "one"][int(value_in(folder))])


@pytest.mark.parametrize("refused", ["open", "pwrite"])
def test_a_file_system_that_refuses_direct_writes(folder, refused):
    array, direct = noise(9 * MIB + 1), []

    def refuse(name, first, second=0, *_):
        flags = second if name == "open" else fcntl.fcntl(first, fcntl.F_GETFL) if name == "pwrite" else 0
        if name == refused and flags & os.O_DIRECT:
            direct.append(name)
            raise OSError(errno.EINVAL, "no direct writes")

    with before_each_call(refuse):
        dm.save_safetensors(folder / SINGLE, {"a": array})
    assert direct and contents(folder)["a"][2] == array.tobytes()


def test_short_writes_are_continued(folder, monkeypatch):
    array, real = noise(MIB + 1), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: real(file, data[: 256 * KIB], offset))
    dm.save_safetensors(folder / SINGLE, {"a": array})
    assert np.array_equal(np.frombuffer(contents(folder)["a"][2], np.uint8), array)
