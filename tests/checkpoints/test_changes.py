"""Files that change during a load, and more files than the process may hold open."""

import errno
import os
import resource
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.checkpoint import files
from tests.checkpoints.support import FIRST, SECOND, assert_refused, saved, write_index
from tests.helpers import live_bytes

# More tensors than the pipeline has slots, so that some are unread at the first report of progress.
NAMES = [f"t{number:03}" for number in range(64)]
EXPECTED = np.arange(6, dtype=np.float32).reshape(2, 3)


def let_the_clock_tick():
    """Some file systems give one time to all changes within a few milliseconds."""
    time.sleep(0.02)


def overwrite(path):
    data = path.read_bytes()
    with path.open("r+b") as file:
        file.write(data[:-4] + b"\xff" * 4)


def overwrite_keeping_the_time(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path):
    os.truncate(path, 8)


def replace(path):
    new = shutil.copy(path, path.with_name("new"))
    overwrite_keeping_the_time(new)
    shutil.copystat(path, new)
    os.replace(new, path)


def remove(path):
    path.unlink()


def rename(path):
    path.rename(path.with_name("backup"))


def link(path):
    os.link(path, path.with_name("backup"))


def protect(path):
    path.chmod(0o400)


def load_with(engine, checkpoint, change, victim):
    pending = [victim]
    let_the_clock_tick()
    return engine.load_safetensors(checkpoint, progress=lambda done, total: pending and change(pending.pop()))


def assert_whole(loaded, names):
    assert list(loaded) == names
    assert all(np.array_equal(view.download(), EXPECTED) for view in loaded.values())


@pytest.fixture
def file(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(saved(*NAMES))
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("change", [overwrite, overwrite_keeping_the_time, truncate])
def test_a_file_that_is_written_during_the_load_is_an_error(engine, file, change):
    with pytest.raises(dm.InvalidArgumentError, match=f"{file.name}.*while being read"):
        load_with(engine, file, change, file)
    assert live_bytes(engine) == 0


@pytest.mark.parametrize("change", [replace, remove, rename, link])
def test_a_change_that_leaves_the_bytes_alone_does_no_harm(engine, file, change):
    assert_whole(load_with(engine, file, change, file), NAMES)


def test_a_change_of_attributes_cannot_be_told_from_a_write(engine, file):
    with pytest.raises(dm.InvalidArgumentError, match="changed while being read"):
        load_with(engine, file, protect, file)


@pytest.mark.parametrize("then", [Path.stat, remove, rename, link])
def test_cp_p_of_other_weights_with_another_mode_is_an_error(engine, file, then):
    other = file.with_name("other")
    other.write_bytes(saved(*NAMES, value=7))
    shutil.copystat(file, other)
    other.chmod(0o700)

    def change(path):
        subprocess.run(["cp", "-p", other, path], check=True)
        then(path)

    with pytest.raises(dm.InvalidArgumentError, match="changed while being read"):
        load_with(engine, file, change, file)


@pytest.mark.parametrize("change", [rename, link])
def test_a_new_name_does_not_excuse_a_later_write(file, change):
    with dm.open_safetensors(file) as checkpoint:
        let_the_clock_tick()
        change(file)
        assert np.array_equal(checkpoint[NAMES[-1]], EXPECTED)
        let_the_clock_tick()
        overwrite_keeping_the_time(file.with_name("backup"))
        with pytest.raises(dm.InvalidArgumentError, match="changed"):
            np.asarray(checkpoint[NAMES[-1]])


def test_a_new_name_does_not_excuse_a_write_that_was_noticed(file):
    with dm.open_safetensors(file) as checkpoint:
        for change in (overwrite_keeping_the_time, rename):
            let_the_clock_tick()
            change(file)
            with pytest.raises(dm.InvalidArgumentError, match="changed"):
                np.asarray(checkpoint[NAMES[-1]])


def test_a_symbolic_link_that_moves_on_does_not_excuse_a_write(file):
    (latest := file.with_name("latest")).symlink_to(file)
    with dm.open_safetensors(latest) as checkpoint:
        let_the_clock_tick()
        latest.unlink()
        overwrite_keeping_the_time(file)
        with pytest.raises(dm.InvalidArgumentError, match="changed"):
            np.asarray(checkpoint[NAMES[-1]])


def test_a_read_that_the_system_refuses_names_the_file(engine, file, monkeypatch):
    def failing(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with dm.open_safetensors(file) as checkpoint:
        monkeypatch.setattr(os, "preadv", failing)
        with pytest.raises(OSError, match=f"Input/output error.*{file.name}"):
            engine.load_safetensors(checkpoint)


@pytest.mark.parametrize("change", [replace, remove])
def test_a_save_that_overtakes_the_opening_of_shards_is_an_error(tmp_path, monkeypatch, change):
    (tmp_path / FIRST).write_bytes(saved("a"))
    (tmp_path / SECOND).write_bytes(saved("b"))
    read_header = files.read_header

    def overtaken(reader):
        if reader.path.name == SECOND:
            change(tmp_path / FIRST)
        return read_header(reader)

    monkeypatch.setattr(files, "read_header", overtaken)
    assert_refused(tmp_path, FIRST, "replaced")


@pytest.fixture
def descriptor_limit():
    """Leaves about 64 descriptors."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 64, limits[1]))
    yield resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def write_shards(folder, count):
    weight_map = {f"t{n:05}": f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)}
    for name, shard in weight_map.items():
        (folder / shard).write_bytes(saved(name))
    write_index(folder, weight_map)
    return weight_map


def test_more_shards_than_descriptors(sim_engine, tmp_path, descriptor_limit, monkeypatch):
    weight_map = write_shards(tmp_path, descriptor_limit + 1100)
    monkeypatch.chdir(tmp_path)
    # The shards that are opened again must be found from any working directory.
    assert_whole(load_with(sim_engine, ".", os.chdir, tmp_path.parent), list(weight_map))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (overwrite, "changed"),
        (overwrite_keeping_the_time, "changed"),
        (replace, "replaced"),
        (remove, "removed"),
    ],
)
def test_a_shard_that_is_opened_again_must_be_the_same(sim_engine, tmp_path, descriptor_limit, change, cause):
    *_, last = write_shards(tmp_path, descriptor_limit).values()
    with pytest.raises(dm.InvalidArgumentError, match=f"{last}.*{cause} while being read"):
        load_with(sim_engine, tmp_path, change, tmp_path / last)


def test_a_shard_that_a_save_removes_before_it_is_opened(tmp_path, monkeypatch):
    dm.save_safetensors(tmp_path, {"a": np.ones(1), "b": np.ones(1)}, max_shard_bytes=8)
    read_header = files.read_header

    def save_then_read(reader):
        dm.save_safetensors(tmp_path, {"a": np.zeros(1), "b": np.zeros(1)}, max_shard_bytes=16)
        return read_header(reader)

    monkeypatch.setattr(files, "read_header", save_then_read)
    with pytest.raises(dm.InvalidArgumentError, match=r"00002-of-00002.*removed.*load it again"):
        dm.open_safetensors(tmp_path)
