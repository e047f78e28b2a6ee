"""An owner may refer to what was borrowed from it. It is collected, but not before the work on that."""

import gc
import weakref

import numpy as np
import pytest

import dnnl_mem as dm


class Holder:
    pass


class Buffer(bytearray):
    pass


class Array(np.ndarray):
    pass


def by_address(engine, memory):
    holder = Holder()
    holder.memory = memory
    holder.storage = engine.wrap(memory.ctypes.data, 64, owner=holder, host_accessible=True)
    return holder


def rebound(engine, memory):
    holder = by_address(engine, memory)
    holder.storage.set_data_handle(memory.ctypes.data, owner=holder)
    return holder


def as_buffer(make, borrow):
    def build(engine, memory):
        holder = make(memory)
        holder.memory, holder.storage = memory, getattr(engine, borrow)(holder)
        return holder

    return build


OWNERS = {
    "by address": by_address,
    "rebound": rebound,
    "a wrapped buffer": as_buffer(Buffer, "wrap"),
    "a pinned buffer": as_buffer(Buffer, "pin"),
    "a wrapped array": as_buffer(lambda memory: memory.view(Array), "wrap"),
    "a pinned array": as_buffer(lambda memory: memory.view(Array), "pin"),
}


@pytest.mark.parametrize("owner", OWNERS)
def test_an_owner_that_keeps_its_own_loan_is_freed_after_the_work_on_it(sim, sim_engine, owner):
    stream, memory = dm.Stream(sim_engine), np.zeros(64, np.uint8)
    holder, alive = OWNERS[owner](sim_engine, memory), weakref.ref(memory)
    holder.storage.use_on(stream)
    with sim.hold(stream):
        sim.launch(stream, lambda: None)
        del holder, memory
        gc.collect()
        gc.collect()
        assert alive() is not None
    stream.wait()
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("where", ["its own", "a member's", "weakref.finalize"])
def test_a_finalizer_of_the_owner_runs_after_the_work(sim, sim_engine, where):
    stream, memory, seen = dm.Stream(sim_engine), np.zeros(64, np.uint8), []

    def note():
        seen.append(int(memory[0]))

    class Freeing:
        def __del__(self):
            note()

    holder = Freeing() if where == "its own" else Holder()
    if where == "a member's":
        holder.member = Freeing()
    holder.storage = sim_engine.wrap(memory.ctypes.data, 64, owner=holder, host_accessible=True)
    if where == "weakref.finalize":
        weakref.finalize(holder, note)
    holder.storage.use_on(stream)
    sim.launch(stream, lambda: memory.fill(7))
    del holder
    gc.collect()
    assert seen == [7]


@pytest.fixture
def native(sim):
    with dm.Engine(sim) as framework:
        yield framework.service_stream.native


def test_close_frees_a_stream_whose_owner_keeps_it(sim_engine, native):
    holder = Holder()
    holder.stream, alive = dm.Stream.from_native(sim_engine, native, owner=holder), weakref.ref(holder)
    holder.stream.close()
    del holder
    gc.collect()
    assert alive() is None


def test_an_event_whose_owner_keeps_it_is_collected(sim_engine):
    holder = Holder()
    holder.theirs = sim_engine.service_stream.record()
    holder.event = dm.Event.from_native(sim_engine, holder.theirs.native, owner=holder)
    alive = weakref.ref(holder)
    del holder
    gc.collect()
    assert alive() is None
