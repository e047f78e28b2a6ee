"""Which way a large transfer takes beside other threads, and what holds on the way for a contended GIL."""

import itertools
import os
import threading
import time

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.transfer import contention, ends, lanes, workers
from tests.contention import contended
from tests.helpers import MIB, assert_same, noise
from tests.sim.helpers import ctrl_c_at_copy, watch
from tests.support import require

pytestmark = pytest.mark.timeout(20)
LARGE = 24 * MIB + 3


class World:
    """The clocks that `contention` reads: each step takes `step` seconds, of which a thread uses `busy`."""

    def __init__(self):
        self.step = self.busy = self.now = self.used = 0.0

    def clock(self):
        self.now += self.step
        self.used += self.step * self.busy
        return self.now


@pytest.fixture
def world(monkeypatch):
    world = World()
    monkeypatch.setattr(contention, "perf_counter", world.clock)
    monkeypatch.setattr(contention, "_other_threads", lambda: [1])
    monkeypatch.setattr(contention, "_processor_times", lambda: {1: world.used})
    monkeypatch.setattr(contention, "is_high", False)
    return world


@pytest.fixture
def shared_with_lanes(monkeypatch):
    monkeypatch.setattr(lanes, "_ALONE_BYTES", 0)
    with contended():
        yield


def copies(sim, call):
    with watch(sim) as traffic:
        call()
    return traffic.calls["copy"]


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize(
    ("step", "busy", "noticed"),
    [(0.005, 1.0, True), (0.005, 0.0, False), (0.0001, 1.0, False)],
    ids=["a thread runs Python", "a slow link", "a thread is busy without the GIL"],
)
def test_it_takes_stalls_and_a_busy_thread(sim, sim_engine, world, direction, step, busy, noticed):
    data = noise(LARGE)
    view = sim_engine.upload(data)
    move = view.download if direction == "down" else lambda: sim_engine.service_stream.copy(view, data)
    world.step, world.busy = step, busy
    move()
    assert (copies(sim, move) == 1) is noticed
    assert_same(view.download(), data)


def test_the_usual_way_returns_once_the_thread_rests_or_ends(sim, sim_engine, world, monkeypatch):
    view = sim_engine.upload(noise(LARGE))
    world.step, world.busy = 0.005, 1.0
    view.download()
    world.busy = 0.25
    assert [copies(sim, view.download) == 1 for _ in range(2)] == [True, False]
    world.busy = 1.0
    view.download()
    assert contention.is_high
    monkeypatch.setattr(contention, "_other_threads", lambda: [2])
    world.busy = 0.0
    assert copies(sim, view.download) > 1


def test_only_other_threads_processor_time_counts(sim_engine):
    sim_engine.upload(noise(LARGE))
    worked, leave = threading.Event(), threading.Event()

    def work():
        while time.thread_time() < 0.02:
            pass
        worked.set()
        leave.wait()

    (thread := threading.Thread(target=work)).start()
    worked.wait()
    times = contention._processor_times()
    leave.set()
    thread.join()
    ours = [each for each in threading.enumerate() if each.name == workers.WORKER_NAME]
    assert times[thread.native_id] >= 0.02
    assert not times.keys() & {threading.get_native_id(), *(each.native_id for each in ours)}


@pytest.mark.usefixtures("shared_with_lanes")
def test_the_caller_takes_bounded_shares_and_each_byte_moves_once(sim, sim_engine, monkeypatch):
    monkeypatch.setattr(lanes, "_LARGEST_SHARE", 8 * MIB)
    data, driver, sizes = noise(48 * MIB), sim_engine._open_core().driver, []
    copy = driver.copy
    monkeypatch.setattr(driver, "copy", lambda *call: (sizes.append(call[3]), copy(*call)))
    with watch(sim) as traffic:
        assert_same(sim_engine.upload(data).download(), data)
    assert traffic.moved == (data.nbytes, data.nbytes)
    assert set(sizes) == {4 * MIB, 8 * MIB}
    assert traffic.calls["register"] == 0


@pytest.mark.usefixtures("shared_with_lanes")
@pytest.mark.parametrize("staging_limit", [0, 4 * MIB])
@pytest.mark.parametrize("threads", [True, False])
def test_lanes_make_do_with_little(sim, monkeypatch, staging_limit, threads):
    if not threads:
        monkeypatch.setattr(workers.Workers, "_start_one", lambda self: False)
    data = noise(10 * MIB)
    with dm.Engine(sim, staging_limit=staging_limit) as engine:
        assert_same(engine.upload(data).download(), data)
    assert sim.peak_bytes("host") <= staging_limit


@pytest.mark.usefixtures("shared_with_lanes")
@pytest.mark.parametrize("ending", [dm.DriverError, KeyboardInterrupt])
def test_no_lane_outlasts_a_download_that_is_cut_short(sim, monkeypatch, ending):
    returned, writes, late_writes, threads = threading.Event(), itertools.count(), [], set()

    def slow_write(buffer):
        threads.add(threading.current_thread())
        if next(writes) == 0 and ending is dm.DriverError:
            sim.fail_next("copy")
        late_writes.append(returned.wait(0.1))

    monkeypatch.setattr(lanes, "_SHARE", 0)
    monkeypatch.setattr(ends.HostEnd, "move_bytes", lambda *_: slow_write)
    with dm.Engine(sim, staging_limit=4 * MIB) as engine, engine.allocate(LARGE) as storage:
        with pytest.raises(ending), ctrl_c_at_copy(sim, 3 if ending is KeyboardInterrupt else 0):
            storage.view(np.uint8).download()
        returned.set()
    for thread in threads:
        thread.join()
    assert 0 < len(late_writes) < LARGE // (MIB // 4)
    assert not any(late_writes)


@pytest.mark.usefixtures("shared_with_lanes")
def test_a_lanes_fault_reaches_the_caller(sim_engine, tmp_path, monkeypatch):
    require("safetensors.numpy").save_file({"w": noise(LARGE)}, path := tmp_path / "model.safetensors")
    allocate = sim_engine.allocate

    def truncating(self, *arguments, **options):
        os.truncate(path, 10 * MIB)
        return allocate(*arguments, **options)

    monkeypatch.setattr(dm.Engine, "allocate", truncating)
    with pytest.raises(dm.InvalidArgumentError, match="truncated"):
        sim_engine.load_safetensors(path)
