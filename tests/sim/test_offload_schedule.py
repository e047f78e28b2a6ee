"""What the schedule of `offload` copies and when, and that each of its waits is needed."""

import sys

import pytest

import dnnl_mem as dm
from dnnl_mem import testing
from tests.offloading import ORDERS, SIZES, USUAL, Model, are_right


@pytest.fixture
def model():
    return Model(dm.Engine("sim"))


def uploaded(model, order):
    device = testing.device_of(model.engine)
    before = device.bytes_to_device
    assert are_right(model.call(order))
    return device.bytes_to_device - before


@pytest.mark.parametrize(
    ("order", "copied"),
    [
        *((ORDERS[name], ORDERS[name]) for name in ("usual", "reversed", "skipping", "twice", "none")),
        ([1, 1, 3, 3, 1, 3], [1, 3]),
    ],
)
def test_from_its_second_call_an_order_costs_only_its_own_bytes(model, order, copied):
    model.call(order)
    assert uploaded(model, order) == sum(SIZES[block] for block in copied)


def test_the_first_call_expects_the_usual_order(model):
    assert uploaded(model, USUAL) == sum(SIZES)


def test_each_caller_has_an_order_of_its_own(model):
    model.call([4, 2])
    model.call([0, 1], caller="another")
    assert uploaded(model, [4, 2]) == SIZES[4] + SIZES[2]


@pytest.mark.parametrize("unpinned", [(), (1,)])
def test_the_next_block_arrives_while_this_one_computes(unpinned):
    model = Model(dm.Engine("sim"), unpinned=unpinned)
    schedule, stream = model.schedule, model.stream
    schedule.begin(stream, "root", USUAL)
    first = schedule.acquire(0, stream)
    with testing.device_of(model.engine).hold(stream):
        stream.fill(model.engine.allocate(64, stream=stream), 0)
        schedule.release(first, stream)
        second = schedule.acquire(1, stream)
        second.filled.wait()
        assert (first.block, second.block, first.filled.done()) == (2, 1, False)
    schedule.release(second, stream)
    schedule.end(stream)


def test_a_block_that_is_edited_during_a_call_is_copied_again(model):
    schedule, stream = model.schedule, model.stream
    schedule.begin(stream, "root", USUAL)
    for slot in model.slots:
        slot.stream.wait()
    model.edit(1)
    schedule.forget(0)
    slot = schedule.acquire(0, stream)
    assert are_right([(slot.storage.sub_storage(0, SIZES[0]).view("u1"), model.arrays[0])])


def test_blocks_may_nest_as_deep_as_there_are_slots(model):
    schedule, stream = model.schedule, model.stream
    schedule.begin(stream, "root", USUAL)
    assert schedule.acquire(3, stream) is not schedule.acquire(0, stream)
    with pytest.raises(dm.UnsupportedError, match="call one another"):
        schedule.acquire(1, stream)
    schedule.end(stream)
    assert are_right(model.call(USUAL))


def without(monkeypatch, owner, method, caller):
    """Have a method do nothing when the schedule's function of this name calls it."""
    real = getattr(owner, method)
    monkeypatch.setattr(
        owner, method, lambda *args: None if sys._getframe(1).f_code.co_name == caller else real(*args)
    )


@pytest.mark.parametrize("caller", ["acquire", "release"])
def test_the_race_finder_misses_a_wait_that_is_taken_out(model, monkeypatch, caller):
    without(monkeypatch, dm.Stream, "wait_for", caller)
    with pytest.raises(testing.RaceWarning):
        model.call(USUAL)


@pytest.mark.parametrize("caller", [None, "begin", "end"])
def test_a_graphs_replay_between_two_calls_needs_the_waits_at_their_ends(model, monkeypatch, caller):
    def replay_between_calls():
        # This leaves copies that were expected in vain.
        model.call([0])
        for slot in model.slots:
            model.stream.fill(slot.storage, 0)
        return model.call(USUAL)

    without(monkeypatch, dm.Stream, "wait_for", caller)
    if caller is None:
        assert are_right(replay_between_calls())
    else:
        with pytest.raises(testing.RaceWarning):
            replay_between_calls()


def test_without_the_hosts_wait_an_edit_would_reach_the_last_call(model, monkeypatch):
    without(monkeypatch, dm.Event, "wait", "release")
    results = model.call(USUAL)
    model.edit(1)
    assert not are_right(results)
