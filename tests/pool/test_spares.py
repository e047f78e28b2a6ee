"""Small blocks of a repeated size stay whole when they are dropped, and that shows only as speed."""

import pytest

import dnnl_mem as dm
from tests.helpers import KIB, MIB, assert_holds, noise, store
from tests.pool.helpers import assert_disjoint

SIZE, COUNT = 64 * KIB + 256, 8


def spares_of(pool):
    (heap,) = pool._state.heaps
    return {block.address for blocks in heap._spares.values() for block in blocks}


def make_spares(engine, pool, fill=None):
    """Return the addresses of some new spares, and a live block that lies after them."""
    storages = [engine.allocate(SIZE, pool=pool) for _ in range(COUNT)]
    addresses = {storage.data_handle for storage in storages}
    while storages:
        with storages.pop() as storage:
            if fill is not None:
                engine.service_stream.fill(storage, fill)
    # The heap looks at dropped blocks when it is next asked for another size.
    live = engine.allocate(KIB, pool=pool)
    assert spares_of(pool) == addresses
    return addresses, live


@pytest.fixture
def engine(open_sim, virtual_memory):
    return open_sim(virtual_memory=virtual_memory)[1]


def test_they_are_leased_again_each_once(engine):
    addresses, live = make_spares(engine, engine.default_pool)
    again = [engine.allocate(SIZE) for _ in range(COUNT + 1)]
    assert {storage.data_handle for storage in again[:COUNT]} == addresses
    assert_disjoint([live, *again])
    assert engine.stats().requested == KIB + (COUNT + 1) * SIZE


def test_they_count_as_free(engine):
    _, _live = make_spares(engine, engine.default_pool)
    stats = engine.stats()
    assert (stats.requested, stats.allocations, stats.pending) == (KIB, 1, 0)
    assert stats.cached == stats.reserved - KIB


def test_they_are_in_no_snapshot_and_belong_to_no_allocation(engine):
    addresses, live = make_spares(engine, engine.default_pool)
    assert engine.pointer_info(min(addresses)).base is None
    assert [block.address for block in engine.snapshot()] == [live.data_handle]


def test_trim_gives_them_back(engine):
    make_spares(engine, engine.default_pool)
    engine.trim()
    assert engine.stats().reserved == 0


@pytest.mark.parametrize("same_pool", [True, False], ids=["their pool", "another"])
def test_they_are_given_up_before_memory_runs_out(open_sim, virtual_memory, same_pool):
    _, engine = open_sim(2 * MIB, virtual_memory=virtual_memory)
    make_spares(engine, engine.default_pool)
    assert engine.allocate(2 * MIB, pool=None if same_pool else dm.Pool(engine)).nbytes == 2 * MIB


def test_one_is_not_leased_to_a_request_that_it_is_not_aligned_for(engine):
    addresses, live = make_spares(engine, engine.default_pool)
    assert any(address % (4 * KIB) for address in addresses)
    aligned = [engine.allocate(SIZE, alignment=4 * KIB) for _ in range(COUNT)]
    assert [storage.data_handle % (4 * KIB) for storage in aligned] == [0] * COUNT
    assert_disjoint([live, *aligned])


def test_another_stream_gets_none_while_theirs_is_busy(open_sim, virtual_memory):
    sim, engine = open_sim(virtual_memory=virtual_memory)
    other = dm.Stream(engine)
    with sim.hold(engine.service_stream):
        addresses, _live = make_spares(engine, engine.default_pool, fill=1)
        taken = [engine.allocate(SIZE, stream=other) for _ in range(COUNT)]
        assert all(abs(each.data_handle - address) >= SIZE for each in taken for address in addresses)


def test_a_block_that_another_stream_still_uses_does_not_become_one(open_sim, virtual_memory):
    sim, engine = open_sim(virtual_memory=virtual_memory)
    other = dm.Stream(engine)
    _, _live = make_spares(engine, engine.default_pool)
    with sim.hold(other):
        with engine.allocate(SIZE) as storage:
            address = storage.data_handle
            other.fill(storage, 1)
        again = [engine.allocate(SIZE) for _ in range(COUNT)]
        assert address not in {each.data_handle for each in again}


@pytest.mark.parametrize("keep", [True, False])
def test_a_sleep_neither_saves_them_nor_leaves_them_without_memory(open_sim, keep):
    sim, engine = open_sim()
    pool = engine.default_pool
    make_spares(engine, pool)
    pool.sleep(keep=keep)
    assert (sim.bytes_to_host, sim.used_bytes()) == (0, 0)
    with pytest.raises(dm.InvalidArgumentError, match="asleep"):
        engine.allocate(SIZE)
    pool.wake()
    assert sim.used_bytes() == 0
    for seed, storage in enumerate([store(engine, noise(SIZE, seed)) for seed in range(COUNT)]):
        assert_holds(storage, noise(SIZE, seed))
