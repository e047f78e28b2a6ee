"""Nothing is kept or lost for no reason: after a refusal, after Ctrl-C, or beside other threads."""

import gc
import itertools
import json
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.runtime import cleanup
from dnnl_mem.runtime.backlog import Backlog, DeviceBacklog, Job, _with_fences
from dnnl_mem.testing import SimulatedDevice
from tests.backends.host_checks import at_line
from tests.helpers import KIB, MIB
from tests.stress.test_interrupts import interrupt
from tests.support import run_python


def refuse(sim, name, times=2):
    for _ in range(times):
        sim.fail_next(name)


def test_a_buffer_stays_until_the_driver_has_unregistered_it(sim, sim_engine):
    array = np.zeros(KIB, np.uint8)
    storage, buffer = sim_engine.pin(array), weakref.ref(array)
    refuse(sim, "unregister")
    del array, storage
    assert buffer() is not None
    sim_engine.trim()
    assert (buffer(), sim._live()["registrations"]) == (None, 0)


def test_an_owner_stays_until_the_device_has_been_waited_for(sim, sim_engine):
    class Owner:
        pass

    owner, theirs = Owner(), sim_engine._open_core().driver
    address = theirs.allocate(dm.Kind.DEVICE, KIB)
    storage, watch = sim_engine.wrap(address, KIB, owner=owner), weakref.ref(owner)
    storage.__dlpack__(stream=-1)
    sim.fail_next("synchronize_device")
    del owner, storage
    with pytest.raises(dm.DriverError):
        sim_engine.trim()
    assert watch() is not None
    sim_engine.trim()
    assert watch() is None
    theirs.free(dm.Kind.DEVICE, address)


@pytest.mark.parametrize("call", ["free", "unmap", "record"])
def test_memory_that_could_not_be_freed_is_counted_and_tried_again(sim, sim_engine, call):
    pool = dm.Pool(sim_engine, max_idle=0, virtual_memory=True)
    storage, stream = sim_engine.allocate(4 * MIB, pool=pool), sim_engine.service_stream
    stream.fill(storage, 1)
    refuse(sim, call)
    if call == "record":
        with sim.hold(stream):
            storage.close()
    storage.close()
    assert pool.stats().reserved == sim.used_bytes() == 4 * MIB
    pool.trim()
    assert pool.stats().reserved == sim.used_bytes() == 0


def dropping_a_stream(engine, **settings):
    stream = dm.Stream(engine)
    engine.allocate(3 * MIB, stream=stream, pool=(pool := dm.Pool(engine, **settings)))
    return [pool, stream]


def dropping_a_block(engine, **settings):
    return [engine.allocate(3 * MIB, pool=dm.Pool(engine, max_idle=0, **settings))]


@pytest.mark.parametrize("virtual_memory", [False, True])
@pytest.mark.parametrize("scene", [dropping_a_stream, dropping_a_block])
def test_trim_finishes_a_release_that_ctrl_c_cut_short(scene, virtual_memory):
    device = SimulatedDevice(poison=False)
    for point in itertools.count(1):
        # An interrupted pool is garbage, which would lengthen each later sweep of its engine.
        with dm.Engine(device) as engine:
            places = interrupt(scene(engine, virtual_memory=virtual_memory).clear, point)
            engine.trim()
            assert (device.used_bytes(), engine.stats().reserved) == (0, 0), places[-1:]
        if len(places) < point:
            break
    assert point > 50
    assert not device._violations


def test_threads_that_fit_together_never_run_out():
    def work(seed):
        rng, pool = random.Random(seed), dm.Pool(engine)
        for _ in range(400):
            engine.allocate(rng.choice((2, 8, 12)) * MIB, pool=pool)
            engine.allocate(rng.choice((2, 8, 12)) * MIB, pool=dm.Pool(engine) if seed else pool)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with dm.Engine(SimulatedDevice(48 * MIB, poison=False)) as engine, ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)


def test_caches_give_way_to_a_download():
    result = run_python("""
        import resource, numpy as np, pytest, dnnl_mem as dm
        engine = dm.Engine("cpu")
        view = engine.empty(300 << 20, np.uint8)
        engine.allocate(600 << 20)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20),) * 2)
        kept = view.download(), view.download()
        with pytest.raises(dm.OutOfMemoryError, match="host memory"):
            view.download()
    """)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_a_large_simulated_device_fills_again_after_a_trim():
    with dm.Engine(SimulatedDevice(141 << 30, poison=False)) as engine:
        for _ in range(2):
            assert engine.allocate(130 << 30).nbytes == 130 << 30
            engine.trim()


def test_the_timeline_follows_trims_and_staging_in_plain_utf8(sim_engine, tmp_path):
    with sim_engine.record_timeline(tmp_path / "trace.json"):
        sim_engine.upload(np.zeros(8), tag="\N{ROCKET}")
        sim_engine.trim()
    text = (tmp_path / "trace.json").read_text("utf-8")
    assert "\N{ROCKET}" in text
    for counter in ("device bytes", "staging bytes"):
        reserved = [
            each["args"]["reserved"] for each in json.loads(text)["traceEvents"] if each["name"] == counter
        ]
        assert (max(reserved), reserved[-1]) == (2 * MIB, 0)


def test_a_trim_on_another_thread_does_not_destroy_a_stream_that_is_being_asked(sim, sim_engine, monkeypatch):
    notify = Backlog.notify

    def late(backlog, job):
        monkeypatch.undo()
        monkeypatch.setattr(cleanup, "_LOCK_SECONDS", 0.01)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(sim_engine.trim).result()
        notify(backlog, job)

    stream = dm.Stream(sim_engine)
    monkeypatch.setattr(Backlog, "notify", late)
    del stream
    assert (sim.calls["destroy_stream"], sim._violations) == (1, [])


def test_a_trim_does_not_chase_the_fences_that_follow_it(sim, sim_engine, monkeypatch):
    backlog, added = sim_engine.service_stream._queue.backlog, []
    advance = Backlog.advance

    def feeding(self, ticket):
        if len(added) < 1000:
            added.append(backlog.add_fence())
        advance(self, ticket)

    backlog.add_fence()
    with monkeypatch.context() as patch:
        patch.setattr(Backlog, "advance", feeding)
        sim_engine.trim()
    assert 0 < len(added) < 100


def at_each_line_of_a_backlog(action, body):
    """Run `body` once for each of its lines, with another thread's `action` before that line."""
    for count in itertools.count():
        if not at_line(count, action, body, within="runtime/backlog.py"):
            assert count > 3
            return
        yield


@pytest.mark.parametrize("whole_device", [False, True])
def test_a_backlog_that_another_thread_empties_does_not_keep_its_engine_open(sim_engine, whole_device):
    backlog = sim_engine.service_stream._queue.backlog
    add = backlog.add_fence
    if whole_device:
        backlog = DeviceBacklog(backlog.context, lambda: None)
        add = backlog.notify
    for _ in at_each_line_of_a_backlog(backlog.wait, lambda: add(Job(list))):
        assert (backlog in _with_fences) == bool(backlog.fences or backlog.postponed)
        backlog.wait()
    backlog.wait()


def test_a_wait_lets_go_of_its_work_when_an_earlier_wait_ends_beside_it(sim_engine):
    backlog = sim_engine.service_stream._queue.backlog

    def wait():
        backlog.kept.append((next(backlog.tickets), object()))
        backlog.advance(next(backlog.tickets))

    def earlier_wait_stores_its_ticket():
        backlog.completed = 0

    for _ in at_each_line_of_a_backlog(earlier_wait_stores_its_ticket, wait):
        assert not backlog.kept


def test_a_pool_at_its_limit_does_not_stop_others_from_growing(sim_engine, monkeypatch):
    holders = []
    monkeypatch.setattr(gc, "collect", lambda: holders.append(dict(sim_engine._total.reclaim_lock._holders)))
    pool = dm.Pool(sim_engine, limit=4 * MIB)
    with sim_engine.allocate(3 * MIB, pool=pool), pytest.raises(dm.OutOfMemoryError):
        sim_engine.allocate(3 * MIB, pool=pool)
    monkeypatch.undo()
    assert holders == [{}]
