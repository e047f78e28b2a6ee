"""Whatever way the bytes move, a race is reported exactly when two accesses share a byte."""

import random
import warnings

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.testing import RaceWarning, SimulatedDevice
from tests.sim.test_layouts import ABILITIES
from tests.stress.scale import small_thresholds

every_way = pytest.mark.parametrize(
    ("ability", "staging_limit"), [(name, limit) for name in ABILITIES for limit in (0, 1 << 30)]
)


@every_way
def test_a_column_is_read_while_its_neighbour_is_written(ability, staging_limit):
    device = SimulatedDevice(**ABILITIES[ability])
    with dm.Engine(device, staging_limit=staging_limit) as engine:
        view, stream = engine.empty((16, 2), np.int32), engine.service_stream
        stream.fill(view[:, 0], 1)
        event = stream.record()
        stream.fill(view[:, 1], 2)
        assert (view[:, 0].download(after=event) == 1).all()
    assert not device._races


def random_part(rng, shape):
    """A function that gives the same part of a view or an array."""
    key = tuple(slice(rng.randrange(extent), None, rng.choice((1, 2, 3, 4, -2))) for extent in shape)
    axes = rng.sample(range(len(shape)), len(shape))
    return lambda whole: whole[key].transpose(axes)


def map_and_unmap(view, rows, **options):
    (view.map(**options) if rows is None else view.map_rows(rows, **options)).unmap()


# Each gets a stream, an event before the rival's access, a view, its rows or `None`, and other memory.
READS = {
    "download": lambda stream, event, view, rows, other: view.download(after=event),
    "read map": lambda stream, event, view, rows, other: map_and_unmap(
        view, rows, access="read", after=event
    ),
    "copy from": lambda stream, event, view, rows, other: stream.copy_rows(other, view, src_rows=rows),
    "into an array": lambda stream, event, view, rows, other: stream.copy_rows(
        np.empty(other.shape, other.dtype), view, src_rows=rows
    ),
}
WRITES = {
    "fill": lambda stream, event, view, rows, other: stream.fill(view, 0x010203),
    "map": lambda stream, event, view, rows, other: map_and_unmap(view, rows, after=event),
    "copy into": lambda stream, event, view, rows, other: stream.copy_rows(view, other, dst_rows=rows),
    "from an array": lambda stream, event, view, rows, other: stream.copy_rows(
        view, np.ones(other.shape, other.dtype), dst_rows=rows
    ),
    "reversal": lambda stream, event, view, rows, other: stream.copy_rows(
        view, view, dst_rows=rows or slice(None), src_rows=rows[::-1] if rows else slice(None, None, -1)
    ),
}


@every_way
def test_the_verdict_follows_from_the_bytes_alone(ability, staging_limit):
    rng, device, verdicts = random.Random(0), SimulatedDevice(**ABILITIES[ability]), set()
    with dm.Engine(device, staging_limit=staging_limit) as engine, small_thresholds():
        rival, stream = dm.Stream(engine), dm.Stream(engine)
        for _ in range(150):
            shape, name = rng.choice(((6, 8), (4, 5, 6), (12, 40))), rng.choice([*READS, *WRITES])
            whole = engine.empty(shape, np.int32, rng.choice(("device", "device", "host")))
            places = np.arange(whole.size).reshape(shape)
            ours, theirs, rival_writes = random_part(rng, shape), random_part(rng, shape), rng.random() < 0.7
            view, rows = ours(whole), None
            if name not in ("download", "fill") and rng.random() < 0.5:
                rows = rng.sample(range(len(view)), rng.randint(1, len(view)))
            touched = ours(places)[rows or ...]
            other, event = engine.empty(touched.shape, np.int32), stream.record()
            device.launch(rival, lambda: None, **{"writes" if rival_writes else "reads": [theirs(whole)]})
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", RaceWarning)
                (READS | WRITES)[name](stream, event, view, rows, other)
            races = (rival_writes or name in WRITES) and np.isin(touched, theirs(places)).any()
            assert bool(caught) == races, (name, view, rows, theirs(whole))
            verdicts.add(races)
            rival.wait()
            stream.wait()
    assert verdicts == {True, False}
