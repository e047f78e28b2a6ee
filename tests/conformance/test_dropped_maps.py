"""A writing map that is dropped while open is written back, as an unclosed file is."""

import gc

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.runtime import claims
from tests.helpers import assert_same, every_kind
from tests.support import run_python

PARTS = {
    "whole": (lambda view, **how: view.map(**how), ...),
    "columns": (lambda view, **how: view[:, 1:3].map(**how), np.s_[:, 1:3]),
    "rows": (lambda view, **how: view.map_rows([2, 0], **how), [2, 0]),
}


@pytest.mark.parametrize("access", ["read_write", "discard"])
@pytest.mark.parametrize("part", PARTS)
@every_kind
def test_the_edits_arrive(engine, kind, part, access):
    (open_map, key), expected = PARTS[part], np.arange(12).reshape(3, 4)
    view = engine.upload(expected, kind)
    with pytest.warns(dm.UnmappedWarning, match="written back"):
        open_map(view, access=access).array[...] = 7
    assert not engine.map_manager.mappings()
    expected[key] = 7
    assert_same(view.download(), expected)


def test_a_map_in_a_garbage_cycle(engine):
    view = engine.upload(np.arange(4))
    cycle = [view.map()]
    cycle.append(cycle)
    cycle[0].array[1] = 7
    with pytest.warns(dm.UnmappedWarning):
        del cycle
        gc.collect()
    assert view.download().tolist() == [0, 7, 2, 3]


def exported(view):
    view.__dlpack__()


NEXT_CALLS = {
    "download": lambda view: view.download(),
    "map": lambda view: view.map(access="read").unmap(),
    "fill beside it": lambda view: view.engine.service_stream.fill(view[:1], 0),
    "export": exported,
    "trim": lambda view: view.engine.trim(),
}


@pytest.mark.parametrize("call", NEXT_CALLS)
def test_one_dropped_within_a_call_of_ours_ends_at_the_next(engine, call):
    view = engine.upload(np.arange(4))
    held = [view.map_rows([1])]
    held[0].array[:] = 7

    class Size:
        def __index__(self):
            held.clear()
            return 8

    with pytest.warns(dm.UnmappedWarning):
        engine.allocate(Size())
    NEXT_CALLS[call](view)
    assert not claims.table.open
    assert view.download().tolist() == [0, 7, 2, 3]


def test_a_failed_write_back_is_made_again(sim, sim_engine):
    view = sim_engine.upload(np.arange(4))
    mapping = view.map()
    mapping.array[1] = 7
    sim.fail_next("copy")
    with pytest.warns(dm.UnmappedWarning):
        del mapping
    assert view.download().tolist() == [0, 7, 2, 3]


def test_a_forked_child_leaves_the_edits_to_its_parent():
    result = run_python("""
        import os, dnnl_mem as dm
        view = dm.Engine("cpu").allocate(32, shareable=True).view(float, (2, 2))
        mapping, (unmapped, tell) = view.map_rows([0]), os.pipe()
        mapping.array[:] = 1
        if not os.fork():
            os.read(unmapped, 1)
            del mapping
            os._exit(len(view.engine.map_manager.mappings()))
        mapping.array[:] = 2
        mapping.unmap()
        os.write(tell, b".")
        print(os.wait()[1], view.download()[0].tolist())
    """)
    assert result.stdout == "0 [2.0, 2.0]\n", result.stderr
    assert "UnmappedWarning" not in result.stderr
