"""What is noted on a block under one lease never shows under the next, and never lets it go too early."""

import weakref

import numpy as np
import pytest

import dnnl_mem as dm
from tests.helpers import KIB, assert_holds


@pytest.mark.parametrize("note", ["tag", "call_site"])
def test_a_reused_block_forgets_each_note(sim_engine, note):
    sim_engine.allocate(KIB).close()
    sim_engine.track_call_sites(note == "call_site")
    first = sim_engine.allocate(KIB, tag="first" if note == "tag" else None)
    address = first.data_handle
    assert getattr(sim_engine.snapshot()[0], note) is not None
    sim_engine.track_call_sites(False)
    first.close()
    with sim_engine.allocate(KIB) as second:
        assert second.data_handle == address
        assert getattr(sim_engine.snapshot()[0], note) is None


def test_a_gap_in_a_dropped_streams_heap_waits_for_its_last_guest(sim, sim_engine):
    pool = dm.Pool(sim_engine, limit=8 * KIB, min_slab=8 * KIB)
    home, guest, taker = (dm.Stream(sim_engine) for _ in range(3))
    survivor, dropped = (sim_engine.allocate(4 * KIB, stream=home, pool=pool) for _ in range(2))
    address = dropped.data_handle
    home.close()
    with sim.hold(guest):
        guest.fill(dropped, 1)
        dropped.close()
    with sim_engine.allocate(4 * KIB, stream=taker, pool=pool) as taken, survivor:
        assert taken.data_handle == address
        taker.fill(taken, 2)
        taker.wait()
        guest.wait()
        assert_holds(taken, 2)


def test_a_part_of_suballocated_memory_is_kept_by_its_tensor(sim_engine):
    """Aliasing the segment instead would let the framework's allocator hand the part out again."""
    segment = sim_engine.allocate(KIB, "host")
    segment.give_to_allocator()
    tensor = np.asarray(segment)[:64]
    watch = weakref.ref(tensor)
    view = sim_engine.from_dlpack(tensor)
    del tensor
    assert watch() is not None
    del view
    assert watch() is None


@pytest.mark.parametrize("kind", ["device", "host"])
def test_a_wrapped_part_of_suballocated_memory_keeps_the_whole_from_being_freed(sim_engine, kind):
    segment = sim_engine.allocate(KIB, kind)
    sim_engine.service_stream.fill(segment, 7)
    segment.give_to_allocator()
    part = sim_engine.wrap(segment.data_handle, 64)
    del segment
    sim_engine.trim()
    assert_holds(part, 7)
