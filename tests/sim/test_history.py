"""The search for races is exact, and does not slow down as work piles up."""

import contextlib
import itertools
import random
import sys
import warnings

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers.base import Walk
from dnnl_mem.drivers.sim import connect
from dnnl_mem.drivers.sim.accesses import AccessLog, access, meet
from dnnl_mem.testing import SimulatedDevice
from tests.backends.host_checks import at_line

SIDE = 12


def random_part(rng):
    """A function that takes the same part of a view or an array."""
    key = tuple(
        slice(start := rng.randrange(SIDE), start + rng.choice((1, 1, 2, 9)), rng.choice((1, 1, 2, 3)))
        for _ in range(2)
    )
    flip, turn = rng.choice((1, -1)), rng.random() < 0.5
    return lambda whole: (whole.T if turn else whole)[::flip][key]


@pytest.mark.parametrize("seed", range(12))
def test_the_verdict_is_that_of_a_list_of_everything(seed):
    rng, device = random.Random(seed), SimulatedDevice(poison=False)
    engine, cells = dm.Engine(device), np.arange(SIDE * SIDE).reshape(SIDE, SIDE)
    x, streams = engine.empty(cells.shape, np.uint16), [dm.Stream(engine) for _ in range(4)]
    # Each access, and for each stream and the host, the indices of those that come before it.
    accesses, before, host, events, verdicts = [], [set() for _ in streams], set(), [], set()
    for _ in range(250):
        stream, mine = rng.choice(list(zip(streams, before, strict=True)))
        step = rng.choices(("access", "record", "follow", "wait", "probe"), (12, 3, 3, 0.5, 2))[0]
        if step == "record" or not events:
            events.append((stream.record(), set(mine)))
        elif step == "probe":
            assert stream._queue.probe()
        elif step != "access":
            event, passed = rng.choice(events[-4:])
            stream.wait_for(event) if step == "follow" else event.wait()
            (mine if step == "follow" else host).update(passed)
        else:
            part, writing = random_part(rng), rng.random() < 0.4
            touched = set(part(cells).flat)
            rivals = [
                theirs
                for index, (theirs, wrote) in enumerate(accesses)
                if index not in mine and index not in host and (writing or wrote) and theirs & touched
            ]
            with warnings.catch_warnings(record=True, action="always") as caught:
                # A line of its own for each, since a line is told of an access only once.
                launch = "\n" * len(accesses) + "device.launch(stream, int, **declared)"
                declared = {"writes" if writing else "reads": [part(x)]}
                exec(launch, {"device": device, "stream": stream, "declared": declared})
            assert len(caught) == bool(rivals)
            verdicts.add(bool(rivals))
            if rivals and writing:
                # A write takes the place of what it covers, so what it raced with must end here.
                for each in streams:
                    each.wait()
                host.update(range(len(accesses) + 1))
            mine.add(len(accesses))
            accesses.append((touched, writing))
    assert verdicts == {False, True}
    engine.close()


def test_a_log_finds_every_access_that_meets_another():
    rng, log, live = random.Random(0), AccessLog(lambda *_: True), set()
    for owner in range(400):
        axes = rng.randrange(3)
        shape = tuple(rng.randint(1, 5) for _ in range(axes))
        strides = tuple(rng.choice((-64, 0, 24, 64, 128, 640)) for _ in range(axes))
        new = access(owner, 4096 + rng.randrange(1500), rng.choice((1, 2, 7, 40, 300)), shape, strides)
        near = {each for each in live if each[0] < new[0] + new[1] and new[0] < each[0] + each[1]}
        assert {each for each in near if meet(each, new)} <= {key for key, _ in log.near(new)} <= near
        log.add(new, owner)
        live.add(new)
        if rng.random() < 0.2:
            log.discard(gone := rng.choice(sorted(live)))
            live.remove(gone)


def calls_in(function, *args):
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return len(events)


@pytest.mark.parametrize("turn", [False, True], ids=["rows", "columns"])
def test_an_access_costs_the_same_after_many_that_nobody_waited_for(sim_engine, turn):
    streams, x = [dm.Stream(sim_engine) for _ in range(2)], sim_engine.empty((600, 600), np.uint8)
    costs = [calls_in(streams[at % 2].fill, (x.T if turn else x)[at], 1) for at in range(600)]
    assert np.median(costs[-50:]) < 1.2 * np.median(costs[10:60])


def test_the_history_forgets_what_was_awaited_and_streams_that_are_long_gone(sim, sim_engine):
    main, x = dm.Stream(sim_engine), sim_engine.empty(1200, np.uint8)
    for at in range(200):
        stream = dm.Stream(sim_engine)
        stream.fill(x[at:][:1], 1)
        main.wait_for(stream)
    assert len(sim._queues[main.native].clock.seen) < 70
    for at in range(200, 1200):
        main.fill(x[at:][:1], 1)
        main.wait()
    assert len(sim._history.writes) < 300


@pytest.mark.slow
@pytest.mark.parametrize("intruder", ["finalizer", "ctrl-c"])
def test_an_intrusion_at_any_line_makes_no_race(intruder):
    def trial(line):
        device = SimulatedDevice(poison=False)
        driver = connect(device)
        one, other, third = (driver.create_stream() for _ in range(3))
        data = driver.allocate(dm.Kind.DEVICE, 64)

        def follow(follower, leader):
            driver.wait_event(follower, driver.record(leader))

        def intrude():
            if intruder == "ctrl-c":
                raise KeyboardInterrupt
            driver.fill(other, data + 48, b"f", 8)
            follow(other, third)
            driver.fill(other, data + 32, b"f", 8)

        def work():
            driver.fill(one, data, b"a", 16)
            follow(other, one)
            driver.strided_kernel.fill(other, data, b"b", Walk(1, (4,), (4,), (4,)))

        driver.fill(third, data + 32, b"c", 8)
        reached = True
        with contextlib.suppress(KeyboardInterrupt):
            reached = at_line(line, intrude, work)
        follow(one, other)
        follow(one, third)
        driver.fill(one, data, b"d", 64)
        assert driver.synchronize(one, 0) and not device._violations
        return reached

    assert len(list(itertools.takewhile(trial, itertools.count()))) > 100
