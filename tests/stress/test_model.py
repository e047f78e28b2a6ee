"""Random use of two engines, against a NumPy model. `python -m tests.stress` is the long mode."""

import random

import pytest

import dnnl_mem as dm
from tests.stress.machine import run_episode
from tests.stress.scale import SCALE
from tests.stress.watchful import WatchfulDevice


@pytest.mark.parametrize("seed", range(100 * SCALE))
def test_an_episode_matches_the_model(seed):
    run_episode(seed)


@pytest.mark.parametrize("ordered", [False, True])
def test_the_device_sees_a_race_that_changes_no_byte(ordered):
    device = WatchfulDevice(random.Random(0), 8 << 20)
    with device.engine() as engine:
        storage, first, second = engine.allocate(64), dm.Stream(engine), dm.Stream(engine)
        first.fill(storage, 1)
        if ordered:
            second.wait_for(first)
        second.fill(storage, 1)
    assert len(device._violations) == (0 if ordered else 1)
