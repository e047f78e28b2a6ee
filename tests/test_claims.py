"""Conflicts between maps are found exactly, and at a cost that does not grow with the maps that are open."""

import contextlib
import gc
import itertools
import random
import sys
import weakref

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers.strided_index import StridedIndex, strided_range
from dnnl_mem.runtime.claims import ByteSet, Claim, Claims
from dnnl_mem.testing import SimulatedDevice
from tests.backends.host_checks import at_line


@pytest.fixture(params=["sim-device", "sim-host", "cpu-host"])
def empty(request):
    """Makes a tensor of 2-byte elements, on each engine and kind of memory."""
    device, kind = request.param.split("-")
    with dm.Engine(SimulatedDevice(poison=False) if device == "sim" else device) as engine:
        yield lambda shape: (engine.empty(shape, np.uint16, kind), engine.service_stream)


@pytest.mark.parametrize("seed", range(8))
def test_an_index_finds_every_range_that_shares_a_byte(seed):
    rng, index, filed = random.Random(seed), StridedIndex(), {}
    choices = [sign * rng.choice((0, 1, 3, 8, 24, 64, 100, 128, 640, 1000)) for sign in (1, 1, 1, -1)]
    for item in range(250):
        shape = tuple(rng.randint(1, 5) for _ in range(rng.randrange(4)))
        strides = tuple(rng.choice(choices) for _ in shape)
        address, run = (1 << 63) + rng.randrange(2000), rng.choice((1, 1, 2, 7, 16, 40))
        starts = (address + sum(map(int.__mul__, at, strides)) for at in np.ndindex(shape))
        touched = {byte for start in starts for byte in range(start, start + run)}
        where = strided_range(address, run, shape, strides)
        found = index.near(where)
        assert len(found) == len(set(found))
        assert {key for key, (_, theirs) in filed.items() if theirs & touched} <= set(found) <= filed.keys()
        index.add(where, item)
        filed[item] = where, touched
        if rng.random() < 0.3:
            index.remove(filed.pop(gone := rng.choice(list(filed)))[0], gone)
    for item, (where, _) in filed.items():
        index.remove(where, item)
    assert not index


def random_part(rng, shape):
    """A function that takes the same part of a view or an array."""
    key = [slice(None, None, rng.choice((1, 1, 1, -1, 2))) for _ in shape]
    for axis in rng.sample(range(len(shape)), rng.randint(len(shape) - 2, len(shape))):
        key[axis] = slice(start := rng.randrange(shape[axis]), start + rng.choice((1, 1, 1, 2, 5)))
    axes = rng.sample(range(len(shape)), len(shape))
    return lambda whole: whole[tuple(key)].transpose(axes)


@pytest.mark.parametrize("shape", [(5, 90, 6), (4, 30, 9, 3)], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_the_conflicts_are_those_of_a_list_of_elements(empty, shape, seed):
    rng, (kv, stream), cells = random.Random(seed), empty(shape), np.arange(np.prod(shape)).reshape(shape)
    tables = [lambda whole: whole.transpose(1, 0, *range(2, len(shape))), lambda whole: whole[2, ::-1]]
    maps, verdicts = {}, set()
    for _ in range(300):
        step = rng.choice(("map", "map", "map_rows", "fill"))
        writing = step == "fill" or rng.random() < 0.5
        access = "read_write" if writing else "read"
        part = rng.choice(tables) if step == "map_rows" else random_part(rng, shape)
        # Above 64 rows, the bounds of a claim are those of the whole table.
        rows = rng.sample(range(shape[1]), rng.randint(1, 3)) * (1 if writing else rng.choice((1, 70)))
        touched = set((part(cells)[rows] if step == "map_rows" else part(cells)).flat)
        rivals = [each for each, (theirs, wrote) in maps.items() if (writing or wrote) and theirs & touched]
        verdicts.add((bool(rivals), len(maps) > 10))
        with pytest.raises(dm.MapError) if rivals else contextlib.nullcontext() as refusal:
            if step == "fill":
                stream.fill(part(kv), 0)
            elif step == "map":
                maps[part(kv).map(access=access)] = touched, writing
            else:
                maps[part(kv).map_rows(rows, access=access)] = touched, writing
        if rivals:
            refusal.match(f"map of {rivals[0]._map};")
        for mapping in rng.sample(list(maps), min(len(maps), rng.choices((0, 1, 30), (75, 24, 1))[0])):
            mapping.unmap()
            del maps[mapping]
    for mapping in maps:
        mapping.unmap()
    assert verdicts >= {(False, True), (True, True)}


def lines_run_by(function):
    """The number of lines of Python that a call runs, which counts each turn of a loop."""
    events = itertools.count()

    def trace(*_):
        next(events)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return next(events)


def uneven(i):
    """The `i`th of a series of slices, whose widths are 1, 2, 3, 9, 1, 2 and so on."""
    start = i // 4 * 15 + (0, 1, 3, 6)[i % 4]
    return slice(start, start + (1, 2, 3, 9)[i % 4])


SLICINGS = {
    "[:, i] of 3": lambda n: ((4, n, 8), lambda i: np.s_[:, i]),
    "[:, :, i] of 3": lambda n: ((3, 5, n), lambda i: np.s_[:, :, i]),
    "[:, i] of 4": lambda n: ((3, n, 2, 8), lambda i: np.s_[:, i]),
    "[:, :, i] of 4": lambda n: ((3, 2, n, 8), lambda i: np.s_[:, :, i]),
    "[:, i:i+k]": lambda n: ((4, 4 * n, 8), lambda i: np.s_[:, uneven(i)]),
    "[:, i, :, :k]": lambda n: ((3, n, 4, 8), lambda i: np.s_[:, i, :, : 1 + i % 8]),
    "[:t, i]": lambda n: ((8, n, 8), lambda i: np.s_[: 1 + i % 8, i]),
    "[::k, i]": lambda n: ((6, n, 8), lambda i: np.s_[:: 1 + (i + 1) % 2, i]),
    "[::-1, ::2, i]": lambda n: ((3, 5, n, 8), lambda i: np.s_[::-1, ::2, i]),
    "[j, :, i]": lambda n: ((n // 4, 5, 4, 8), lambda i: np.s_[i // 4, :, i % 4]),
    "[:, j, :, i]": lambda n: ((3, n // 4, 2, 4), lambda i: np.s_[:, i // 4, :, i % 4]),
}


@pytest.mark.parametrize("slicing", SLICINGS)
def test_a_map_and_a_fill_cost_the_same_among_many_interleaved_maps(empty, slicing):
    def cost_among(count):
        shape, key = SLICINGS[slicing](count)
        kv, stream = empty(shape)
        parts = [kv[key(i)] for i in range(count)]
        ours = parts.pop(count // 2 + 1)
        maps = [part.map(access=("read", "read_write")[i % 2]) for i, part in enumerate(parts)]

        def calls():
            ours.map(access="read").unmap()
            ours.map().unmap()
            stream.fill(ours, 0)
            stream.wait()

        cost = min(lines_run_by(calls) for _ in range(3))
        for mapping in maps:
            mapping.unmap()
        return cost

    assert cost_among(256) < 1.5 * cost_among(32)


@pytest.mark.parametrize("each", [1, 8, 65])
def test_a_map_of_rows_costs_the_same_among_many(empty, each):
    def cost_among(count):
        table, _ = empty((count * each, 4))
        ours, *others = np.random.default_rng(0).permutation(len(table)).reshape(count, each)
        maps = [table.map_rows(rows) for rows in others]
        cost = min(lines_run_by(lambda: table.map_rows(ours).unmap()) for _ in range(3))
        for mapping in maps:
            mapping.unmap()
        return cost

    assert cost_among(256) < 1.5 * cost_among(32)


class Byte(Claim):
    def __init__(self, address):
        super().__init__(address, address + 1)
        self.writing = True


def claims_on(addresses):
    claims = Claims()
    for address in addresses:
        claims.add(Byte(address))
    return claims


def test_a_closed_claim_is_not_kept_alive():
    claims = claims_on(range(20))
    watch = weakref.ref(next(iter(claims.open)))
    claims.remove(watch())
    gc.collect(0)
    assert watch() is None


@pytest.mark.parametrize("intruder", ["finalizer", "ctrl-c"])
def test_an_intrusion_at_any_line_hides_no_claim(intruder):
    def trial(line):
        claims, ours = claims_on(range(0, 20, 2)), Byte(7)
        first, second, *_ = claims.open

        def intrude():
            if intruder == "ctrl-c":
                raise KeyboardInterrupt
            claims.remove(second)
            claims.add(Byte(5))

        def work():
            claims.remove(first)
            claims.add(ours)
            claims.check(ByteSet(9, 10), True, "fill")

        reached = True
        try:
            reached = at_line(line, intrude, work, within="dnnl_mem/")
        except KeyboardInterrupt:
            claims.remove(ours)
        for address in range(20):
            taken = any(claim.start == address for claim in claims.open)
            with pytest.raises(dm.MapError) if taken else contextlib.nullcontext():
                claims.check(ByteSet(address, address + 1), False, "read")
        return reached

    assert len(list(itertools.takewhile(trial, itertools.count()))) > 100
