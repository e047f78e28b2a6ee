"""The schedule of `offload` gives each use its block's bytes, on every engine."""

import random

import pytest

import dnnl_mem as dm
from tests.offloading import ORDERS, USUAL, Model, are_right


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize("unpinned", [(), (1, 2, 5)], ids=["pinned", "partly pinned"])
def test_an_edit_is_seen_by_the_next_call_and_not_by_the_last(engine, slots, unpinned):
    model, results = Model(engine, slots, unpinned), []
    for seed, order in enumerate([*ORDERS.values(), *ORDERS.values()][::-1]):
        results += model.call(order) + model.call(order)
        model.edit(seed + 1)
    assert are_right(results)


def test_calls_in_any_order_on_any_stream(engine):
    rng, model, results = random.Random(0), Model(engine, unpinned=(3,)), []
    streams = [model.stream, dm.Stream(engine), engine.service_stream]
    for seed in range(25):
        results += model.call(rng.choices(USUAL, k=rng.randrange(9)), rng.choice(streams), rng.randrange(2))
        model.edit(seed)
    assert are_right(results)


@pytest.mark.virtual_memory
def test_the_slots_may_be_discarded_between_calls(engine):
    pool = dm.Pool(engine, virtual_memory=True)
    model = Model(engine, pool=pool)
    results = model.call([0, 1, 2])
    pool.sleep(keep=False)
    with pytest.raises(dm.InvalidArgumentError, match="asleep"):
        model.call(USUAL)
    pool.wake()
    assert are_right(results + model.call([2, 1, 0]))
