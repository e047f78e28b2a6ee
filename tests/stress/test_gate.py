"""Whatever a public call queues on memory, it queues within the gate, or for a map that the gate opened."""

import contextlib
import traceback
from unittest import mock

import pytest

from dnnl_mem.drivers.sim.copies import SimCopy2d, SimStridedKernel
from dnnl_mem.drivers.sim.driver import SimDriver
from dnnl_mem.runtime import access, claims
from tests.stress.operations import OPERATIONS, Bench

pytestmark = pytest.mark.usefixtures("small_thresholds")

QUEUEING = [(SimDriver, "copy"), (SimDriver, "fill"), (SimCopy2d, "copy")]
QUEUEING += [(SimStridedKernel, "copy"), (SimStridedKernel, "fill")]


def calls_beside_the_gate(call):
    found = []

    def watching(real):
        def queue_work(*arguments):
            stack = traceback.extract_stack()
            files = {frame.filename for frame in stack}
            for_a_map = claims.table.open and any(name.endswith("core/maps.py") for name in files)
            if access.__file__ not in files and not for_a_map:
                found.append(stack[-2].name)
            return real(*arguments)

        return queue_work

    with contextlib.ExitStack() as patches:
        for owner, name in QUEUEING:
            patches.enter_context(mock.patch.object(owner, name, watching(getattr(owner, name))))
        call()
    return found


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_no_work_is_queued_beside_the_gate(operation):
    bench = Bench()
    assert calls_beside_the_gate(operation(bench)) == []
    bench.verify()
    bench.close()


def test_work_beside_the_gate_is_noticed(sim_engine):
    storage, stream = sim_engine.allocate(64), sim_engine.service_stream

    def by_hand():
        sim_engine._open_core().driver.fill(stream.native, storage.data_handle, b"\0", 64)

    assert calls_beside_the_gate(by_hand) == ["by_hand"]
