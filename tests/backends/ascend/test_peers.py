"""Copies between two devices, and work on memory that an engine has borrowed from the other."""

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers import peers
from tests.backends.ascend.support import Npu, every_runtime, noise, recent, recent_or_old

SIZE = 6400
_ROWS = [7, 2, 40]

# Each takes the same part of an array and of a view, both 100 by 64.
PARTS = {
    "whole": lambda table: table,
    "unaligned": lambda table: table.reshape(-1)[3:5003],
    "strided": lambda table: table[:, 5:18],
    "reversed": lambda table: table[::-3, 1:9],
}


@pytest.fixture
def pair(monkeypatch):
    """Engines on two devices that have had no trial, and have no access to each other."""
    monkeypatch.setattr(peers, "_verdicts", {})
    with dm.Engine("ascend:0") as first, dm.Engine("ascend:1") as second:
        yield first, second


def copy_arrives(to, source, start=0):
    dst, src = to.upload(np.zeros(SIZE, np.uint8)), source.upload(noise(SIZE))
    to.service_stream.copy(dst[start:], src[start:])
    return np.array_equal(dst[start:].download(), noise(SIZE)[start:])


@recent_or_old
@pytest.mark.parametrize("start", [0, 3])
def test_a_sound_pair_is_tried_once_and_then_copies_directly(pair, fake_ascend, start):
    before = fake_ascend.peer_copies
    assert all(copy_arrives(*pair, start) for _ in range(3))
    assert fake_ascend.peer_copies - before == 2 + 3
    assert fake_ascend.peer_access == [1, 1]


@recent_or_old
@pytest.mark.parametrize("start", [0, 3])
def test_a_corrupting_pair_is_tried_once_and_then_avoided(pair, fake_ascend, start):
    fake_ascend.acl.fake_corrupt_peers(True)
    before = fake_ascend.peer_copies
    assert all(copy_arrives(*engines, start) for engines in (pair, pair[::-1], pair))
    assert fake_ascend.peer_copies - before == 1
    assert fake_ascend.peer_access == [0, 0]


@recent
@pytest.mark.parametrize("corrupt", [False, True])
def test_a_trial_leaves_nothing_allocated(pair, fake_ascend, corrupt):
    fake_ascend.acl.fake_corrupt_peers(corrupt)
    dst, src = (engine.upload(noise(SIZE)) for engine in pair)
    pair[0].service_stream.copy(dst, src)
    peers._verdicts.clear()
    live, copies = fake_ascend.live(), fake_ascend.peer_copies
    pair[0].service_stream.copy(dst, src)
    assert fake_ascend.peer_copies - copies >= 1
    assert fake_ascend.live() == live


@recent
def test_a_failed_trial_leaves_a_frameworks_access_enabled(pair, fake_ascend):
    acl = fake_ascend.acl
    assert acl.aclrtSetDevice(0) == acl.aclrtDeviceEnablePeerAccess(1, 0) == acl.aclrtResetDevice(0) == 0
    acl.fake_corrupt_peers(True)
    assert copy_arrives(*pair)
    assert fake_ascend.peer_access == [1, 0]


@recent
def test_access_can_be_enabled_again_and_each_side_undoes_only_its_own(fake_ascend):
    with Npu() as first, Npu("ascend:1") as second:
        for _ in range(2):
            assert first.driver.can_reach(second.driver) and second.driver.can_reach(first.driver)
            first.driver.stop_reaching(second.driver)
            first.driver.stop_reaching(second.driver)
            assert fake_ascend.peer_access == [1, 1]
            second.driver.stop_reaching(first.driver)
            assert fake_ascend.peer_access == [0, 0]


@recent
def test_access_that_one_device_refuses_is_not_left_on_the_other(fake_ascend):
    with Npu() as first, Npu("ascend:1") as second:
        fake_ascend.acl.fake_refuse_peer(1)
        assert not first.driver.can_reach(second.driver)
        assert fake_ascend.peer_access == [0, 0]


@pytest.fixture(params=["untried", "sound", "corrupting", "restarted"])
def borrower(request, pair, fake_ascend):
    """An engine, and a function that borrows a copy of an array from the other device."""
    first, second = pair
    fake_ascend.acl.fake_corrupt_peers(request.param in ("untried", "corrupting"))
    if request.param != "untried":
        assert copy_arrives(first, second)
    if request.param == "restarted":
        second.close()
    with dm.Engine("ascend:1") as lender:

        def borrow(array):
            theirs = lender.upload(array)
            lender.service_stream.wait()
            return first.wrap(theirs.data_handle, SIZE, owner=theirs).view(np.uint8).reshape(100, 64)

        yield first, borrow


@every_runtime
@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_borrowed_memory_is_copied_and_filled_in_order(borrower, part):
    engine, borrow = borrower
    stream, values = engine.service_stream, noise(SIZE).reshape(100, 64)
    blank = np.zeros_like(values)
    chain = [engine.upload(blank), borrow(blank), borrow(blank), engine.upload(blank, "host")]
    chain += [borrow(blank), engine.upload(blank)]
    for src, dst in zip([values, *chain], chain, strict=False):
        stream.copy(part(dst), part(src))
    expected = blank.copy()
    part(expected)[...] = part(values)
    assert all(np.array_equal(each.download(), expected) for each in chain)

    stream.copy(chain[1], chain[0])
    stream.fill(part(chain[1]), 9)
    part(expected)[...] = 9
    assert np.array_equal(chain[1].download(), expected)


@every_runtime
def test_borrowed_memory_takes_rows_and_long_patterns(borrower):
    engine, borrow = borrower
    stream, values = engine.service_stream, noise(SIZE).reshape(100, 64)
    ours, theirs = engine.upload(values), borrow(values)
    stream.fill(theirs.storage.sub_storage(1, SIZE - 1), b"abc")
    stream.copy_rows(theirs[:, 1:], ours[:3, 1:], dst_rows=_ROWS)
    expected = np.frombuffer(bytearray(values.tobytes()[:1] + b"abc" * (SIZE // 3)), np.uint8).reshape(
        100, 64
    )
    expected[_ROWS, 1:] = values[:3, 1:]
    assert np.array_equal(theirs.download(), expected)
    stream.copy_rows(ours[:3], theirs, src_rows=_ROWS)
    assert np.array_equal(ours[:3].download(), expected[_ROWS])
