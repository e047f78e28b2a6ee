"""Saving views of every layout, judged by the real safetensors package and by loading them again."""

import random
import threading
from unittest import mock

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.checkpoint.header import DTYPES
from dnnl_mem.transfer import scheduler
from tests.checkpoints.steps import file_system
from tests.contention import contended
from tests.helpers import KIB, MIB, assert_same, every_kind, noise, store
from tests.stress.scale import small_thresholds
from tests.support import require


@pytest.fixture
def file(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.fixture
def small_windows():
    with (
        small_thresholds(),
        mock.patch.multiple(scheduler, _SHORT_RUN_CHUNK=16 * KIB, _BYTES_WITHOUT_ENGINE=16 * KIB),
    ):
        yield


def assert_saved(file, arrays):
    found = require("safetensors.numpy").load_file(file)
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        assert found[name].dtype == array.dtype.newbyteorder("=")
        assert_same(found[name], array)


def cube(shape=(29, 37, 41), dtype=np.int32):
    return noise(np.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def layouts(whole):
    return {
        "whole": whole,
        "transposed": whole.T,
        "permuted": whole.transpose(1, 0, 2),
        "backwards": whole[::-1, 1:, ::-2],
        "rows": whole[3:20],
        "column": whole[:, 5, 7],
        "scalar": whole[1, 2, 3, ...],
        "empty": whole[:, :0],
        "tied": whole,
    }


@every_kind
def test_every_layout(engine, kind, file, small_windows):
    dm.save_safetensors(file, layouts(engine.upload(cube(), kind)))
    assert_saved(file, layouts(cube()))


@pytest.mark.parametrize("after", [None, 2])
def test_beside_a_busy_thread(engine, file, small_windows, after):
    view, reports = engine.upload(cube()), []
    with contended(after):
        dm.save_safetensors(file, layouts(view), progress=lambda *report: reports.append(report))
    assert_saved(file, layouts(cube()))
    assert reports[-1] == (sum(array.nbytes for array in layouts(cube()).values()),) * 2


def test_with_no_pinned_memory(engine, device_name, file, small_windows):
    with dm.Engine(device_name, staging_limit=0) as poor:
        dm.save_safetensors(file, layouts(poor.upload(cube((9, 37, 41)))))
    assert_saved(file, layouts(cube((9, 37, 41))))


@pytest.mark.parametrize("mount", ["local", "rclone", "s3"])
def test_views_of_two_engines_among_arrays(engine, file, small_windows, mount):
    rng, arrays, tensors = random.Random(0), {}, {}
    with dm.Engine("sim") as other:
        for name in map(str, range(40)):
            array = cube([rng.randint(1, 30) for _ in "xyz"], rng.choice(["u1", "i2", ">i2", ">u4", "i8"]))
            source = array
            if owner := rng.choice([engine, other, None]):
                source = store(owner, array).view(array.dtype, array.shape)
            axes, key = rng.sample(range(3), 3), np.s_[:: rng.choice([1, 1, -1, 2])]
            turn = rng.random() < 0.5
            arrays[name], tensors[name] = (
                each.transpose(axes)[key] if turn else each for each in (array, source)
            )
        with file_system(mount):
            dm.save_safetensors(file, tensors)
    assert_saved(file, arrays)


def test_elements_that_overlap_or_are_not_aligned(engine, file):
    data = noise(64)
    storage, shapes = store(engine, data), {"repeated": (0, 4), "sliding": (4, 4), "odd": (13, 5)}
    views = {name: storage.view("i4", (3, 5), strides=steps, offset=1) for name, steps in shapes.items()}
    dm.save_safetensors(file, views)
    assert_saved(file, {name: np.ndarray((3, 5), "i4", data, 1, steps) for name, steps in shapes.items()})


def test_every_dtype_that_loads(engine, file):
    names = {code: name for code, (name, bits) in DTYPES.items() if bits >= 8}
    data = noise(48) & 1
    dm.save_safetensors(file, {code: store(engine, data).view(name) for code, name in names.items()})
    theirs = dict(require("safetensors").deserialize(file.read_bytes()))
    assert {code: (each["dtype"], each["data"]) for code, each in theirs.items()} == {
        code: (code, data.tobytes()) for code in names
    }
    before = file.read_bytes()
    dm.save_safetensors(file, engine.load_safetensors(file))
    assert file.read_bytes() == before


def test_a_large_save_reports_progress_on_the_calling_thread(engine, file):
    arrays, reports = {"odd": noise(4099), "large": noise(18 * MIB + 2, 1).view(np.int16)}, []
    views = {name: engine.upload(array) for name, array in arrays.items()}
    dm.save_safetensors(file, views, progress=lambda *each: reports.append((*each, threading.get_ident())))
    assert_saved(file, arrays)
    done, totals, threads = zip(*reports, strict=True)
    assert len(done) > 4 and list(done) == sorted(set(done))
    assert (set(totals), set(threads)) == ({done[-1]}, {threading.get_ident()})
    assert done[-1] == 18 * MIB + 4101


def test_the_save_follows_the_work_on_every_stream(engine, file):
    view = engine.empty((2, 1000), np.int32)
    with dm.Stream(engine) as first, dm.Stream(engine) as second:
        pinned = engine.empty(1000, np.int32, "host")
        with pinned.map() as host:
            pass
        first.fill(view[0], 1)
        second.fill(view[1], 2)
        dm.save_safetensors(file, {"view": view})
        assert_saved(file, {"view": np.int32([[1] * 1000, [2] * 1000])})
        second.copy(pinned, view[1])
        dm.save_safetensors(file, {"array": host})
        assert_saved(file, {"array": np.int32([2] * 1000)})


def test_a_writing_map_is_refused_and_a_reading_one_is_not(engine, file):
    view = engine.upload(cube((2, 3, 4)))
    with view[1].map():
        with pytest.raises(dm.MapError, match=r"(?s)cannot save.*'second'"):
            dm.save_safetensors(file, {"first": view[0], "second": view})
        assert not file.exists()
    with view.map(access="read"):
        dm.save_safetensors(file, {"view": view})
    assert_saved(file, {"view": cube((2, 3, 4))})


def test_a_view_outlives_its_storage_and_engine(device_name, engine, file):
    with dm.Engine(device_name) as brief, store(brief, noise(100)) as storage:
        view = storage.view(np.uint8)
        with pytest.raises(TypeError, match=r"storage\.view"):
            dm.save_safetensors(file, {"storage": storage})
    dm.save_safetensors(file, {"view": view})
    assert_saved(file, {"view": noise(100)})


def test_an_error_in_progress_leaves_the_old_file(engine, file, small_windows):
    dm.save_safetensors(file, {"old": noise(10)})
    with pytest.raises(ZeroDivisionError):
        dm.save_safetensors(file, layouts(engine.upload(cube())), progress=lambda *_: 1 / 0)
    assert_saved(file, {"old": noise(10)})
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("device_name", ["cpu", "sim"])
def test_a_pool_cannot_sleep_during_a_save(engine, tmp_path):
    with dm.Pool(engine) as pool:
        views = {name: engine.upload(noise(100), pool=pool) for name in "ab"}
        with pytest.raises(dm.InvalidArgumentError, match="in the middle of a call"):
            dm.save_safetensors(tmp_path, views, max_shard_bytes=100, progress=lambda *_: pool.sleep())
        pool.sleep()
        with pytest.raises(dm.InvalidArgumentError, match="sleep"):
            dm.save_safetensors(tmp_path, views, max_shard_bytes=100)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("device_name", ["cpu"])
def test_nor_during_that_of_an_array_over_its_memory(engine, file):
    array, sleep = np.asarray(engine.upload(noise(100))), engine.default_pool.sleep
    with pytest.raises(dm.InvalidArgumentError, match="in the middle of a call"):
        dm.save_safetensors(file, {"array": array[10:]}, progress=lambda *_: sleep(keep=False))
    assert_same(array, noise(100))
