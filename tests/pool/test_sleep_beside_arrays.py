"""A copy that the host makes in a CPU pool's memory ends before another thread's sleep discards it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.runtime import access
from tests.helpers import MIB, assert_same, noise
from tests.pool.test_sleep import still_running

DATA = noise(MIB // 4).reshape(64, -1)
ROWS = list(range(64))
# Each is text, so that it can be its own test id. The reads bring the array's values to `peer` or `plain`.
READS = [
    "stream.copy(peer, array)",
    "stream.copy(peer.T, array.T)",
    "stream.copy(peer.storage, array)",
    "stream.copy(peer, memoryview(array))",
    "stream.copy(plain, array)",
    "stream.copy_rows(peer, array, dst_rows=ROWS)",
    "stream.copy_rows(peer, array, src_rows=ROWS)",
    "stream.copy(peer, stream.engine.upload(array))",
]
WRITES = [
    "stream.copy(array, peer)",
    "peer.download(out=array)",
    "peer.T.download(out=array.T, after=stream.record())",
    "stream.copy(array, plain)",
    "stream.copy_rows(array, peer, dst_rows=ROWS)",
    "stream.copy(view, peer)",
    "view.engine.service_stream.copy(view, plain)",
]


@pytest.mark.parametrize("peer_device", ["cpu", "sim"])
@pytest.mark.parametrize("call", READS + WRITES)
def test_a_sleep_waits_for_a_copy_that_has_begun(call, peer_device):
    with dm.Engine("cpu") as engine, dm.Engine(peer_device) as other, ThreadPoolExecutor() as threads:
        view, stream = engine.upload(DATA), other.service_stream
        array, plain = np.asarray(view), np.zeros_like(DATA)
        peer, sleeping = other.upload(plain), []

        def then_sleep(real, lease, *arguments):
            real(lease, *arguments)
            if lease is view._region.lease and not sleeping:
                sleeping.append(threads.submit(engine.default_pool.sleep, keep=False))
                assert still_running(sleeping[0])

        with mock.patch.object(access, "_wait_for_users", partial(then_sleep, access._wait_for_users)):
            eval(call, {"ROWS": ROWS, **locals()})
        sleeping[0].result()
        if call in READS:
            assert_same(plain if "plain" in call else peer.download(), DATA)
        with pytest.raises(dm.InvalidArgumentError, match="asleep"):
            eval(call, {"ROWS": ROWS, **locals()})


def test_a_sleep_that_interrupts_a_call_on_its_pool_raises():
    with dm.Engine("cpu") as engine:
        view, driver = engine.upload(DATA), engine._open_core().driver
        with mock.patch.object(driver, "fill", lambda *_: engine.default_pool.sleep()):
            with pytest.raises(dm.InvalidArgumentError, match="in the middle of a call"):
                engine.service_stream.fill(view, 0)
        assert_same(view.download(), DATA)
