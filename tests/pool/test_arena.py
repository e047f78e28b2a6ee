"""The arena against a model that keeps one flag for each address."""

import itertools
import random

import numpy as np
import pytest

from dnnl_mem.pool.arena import Arena

BASE, SIZE = 3000, 4096
WALLS = (BASE, BASE + 1000, BASE + 1001, BASE + 2500)


def free_ranges(free):
    """The model's maximal free ranges, split at walls, as sorted (start, size)."""
    edges = np.flatnonzero(np.diff(free, prepend=False, append=False)) + BASE
    cuts = sorted({*edges.tolist(), *WALLS, BASE + SIZE})
    return [(start, end - start) for start, end in itertools.pairwise(cuts) if free[start - BASE]]


@pytest.mark.parametrize("seed", range(8))
def test_the_arena_agrees_with_a_model(seed):
    rng, arena, free, live = random.Random(seed), Arena(), np.ones(SIZE, bool), []
    arena.walls.update(WALLS)
    whole = free_ranges(free)
    for start, size in whole:
        arena.give(start, size)
    for _ in range(1500):
        before = free_ranges(free)
        assert sorted(arena.ranges()) == before
        assert arena.largest == max((size for _, size in before), default=0)
        if live and rng.random() < 0.45:
            address, size = live.pop(rng.randrange(len(live)))
            arena.give(address, size)
            free[address - BASE :][:size] = True
            continue
        size, alignment = rng.randint(1, rng.choice([8, 64, 600])), rng.choice([1, 1, 4, 64, 256])
        address = arena.take(size, alignment)
        if address is None:
            assert all(room < size + alignment - 1 for _, room in before)
            continue
        assert address % alignment == 0
        assert any(start <= address and address + size <= start + room for start, room in before)
        if alignment == 1:
            assert address == min((room, start) for start, room in before if room >= size)[1]
        free[address - BASE :][:size] = False
        live.append((address, size))

    rebuilt = Arena()
    rebuilt.walls.update(WALLS)
    for start, size in whole:
        rebuilt.give_around(start, size, sorted(live))
    assert sorted(rebuilt.ranges()) == free_ranges(free)
    for address, size in live:
        arena.give(address, size)
    assert sorted(arena.ranges()) == whole
