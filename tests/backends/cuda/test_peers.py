"""Copies between two devices, on a sound board and on one that corrupts them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers import cuda, peers
from dnnl_mem.drivers.base import Direction
from dnnl_mem.drivers.cuda.bindings import Status
from tests.backends.cuda.graphs import MODES
from tests.backends.cuda.lab import Lab
from tests.backends.cuda.support import Bench, noise

pytestmark = pytest.mark.rig("fake_cuda")

SIZE = 5000


@pytest.fixture
def pair(monkeypatch):
    """Engines on two devices that have had no trial, and have no access to each other."""
    monkeypatch.setattr(peers, "_verdicts", {})
    with dm.Engine("cuda:0") as first, dm.Engine("cuda:1") as second:
        yield first, second


def access(fake):
    return [fake.fake_has_peer_access(device) for device in (0, 1)]


def copy_arrives(to, source):
    dst, src = to.upload(np.zeros(SIZE, np.uint8)), source.upload(noise(SIZE))
    to.service_stream.copy(dst, src)
    return np.array_equal(dst.download(), noise(SIZE))


def framework_copy_arrives(first, second):
    with Lab(first) as ours, Lab(second) as theirs:
        dst, src = ours.device(), theirs.device()
        theirs.fill(theirs.origin, src, 7)
        assert theirs.read(src) == 7
        ours.copy(ours.origin, dst, src)
        ours.check("cuStreamSynchronize", ours.origin)
        return set(first.wrap(dst, 64).view(np.uint8).download()) == {7}


def test_a_sound_pair_is_tried_once_and_then_copies_directly(pair, fake_cuda):
    before = fake_cuda.fake_peer_copies()
    assert all(copy_arrives(*pair) for _ in range(3))
    assert fake_cuda.fake_peer_copies() - before == 2 + 3
    assert access(fake_cuda) == [1, 0]


@pytest.mark.parametrize("virtual_memory", [False, True])
def test_a_corrupting_pair_is_tried_once_and_then_avoided(pair, fake_cuda, virtual_memory):
    fake_cuda.fake_corrupt_peers(True)
    before = fake_cuda.fake_peer_copies()
    first, second = pair
    with dm.Pool(first, virtual_memory=virtual_memory) as ours:
        with dm.Pool(second, virtual_memory=virtual_memory) as theirs:
            for stream in (first.service_stream, second.service_stream):
                src = second.upload(noise(SIZE), pool=theirs)
                dst = first.upload(np.zeros(SIZE, np.uint8), pool=ours)
                stream.copy(dst, src)
                assert np.array_equal(dst.download(), noise(SIZE))
    assert fake_cuda.fake_peer_copies() - before == 1


@pytest.mark.parametrize("corrupt", [False, True])
def test_a_trial_leaves_nothing_allocated(pair, fake_cuda, corrupt):
    fake_cuda.fake_corrupt_peers(corrupt)
    dst, src = (engine.upload(noise(SIZE)) for engine in pair)
    pair[0].service_stream.copy(dst, src)
    peers._verdicts.clear()
    live, copies = fake_cuda.fake_live(), fake_cuda.fake_peer_copies()
    pair[0].service_stream.copy(dst, src)
    assert fake_cuda.fake_peer_copies() - copies >= 1
    assert fake_cuda.fake_live() == live


def test_a_failed_trial_leaves_a_frameworks_copies_staged(pair, fake_cuda):
    fake_cuda.fake_corrupt_peers(True)
    assert copy_arrives(*pair)
    assert access(fake_cuda) == [0, 0]
    assert framework_copy_arrives(*pair)


def test_a_failed_trial_leaves_a_frameworks_access_enabled(pair, fake_cuda):
    fake_cuda.fake_corrupt_peers(True)
    with Lab(pair[0]) as framework:
        framework.check("cuCtxEnablePeerAccess", pair[1].native.context, 0)
    assert copy_arrives(*pair)
    assert access(fake_cuda) == [1, 0]
    assert not framework_copy_arrives(*pair)


def test_a_trial_that_found_no_memory_is_made_again(pair, fake_cuda):
    dst, src = (engine.upload(noise(SIZE)) for engine in pair)
    fake_cuda.fake_fail(b"cuMemAlloc_v2", Status.OUT_OF_MEMORY, 1)
    pair[0].service_stream.copy(dst, src)
    assert access(fake_cuda) == [0, 1]
    assert copy_arrives(*pair)
    assert access(fake_cuda) == [1, 1]


@pytest.mark.parametrize("corrupt", [False, True])
@pytest.mark.parametrize("captured", [0, 1])
@pytest.mark.parametrize("mode", MODES)
def test_a_trial_spares_a_capture_on_another_thread(pair, fake_cuda, mode, captured, corrupt):
    fake_cuda.fake_corrupt_peers(corrupt)
    with Lab(pair[captured]) as lab, ThreadPoolExecutor(1) as thread:
        address, before = lab.device(), fake_cuda.fake_peer_copies()
        with lab.capture(lab.origin, mode) as graph:
            assert thread.submit(copy_arrives, *pair).result()
            lab.fill(lab.origin, address, 9)
        assert fake_cuda.fake_peer_copies() - before >= 1
        graph.replay(lab.origin)
        assert lab.read(address) == 9


def test_access_is_not_left_enabled_when_pages_cannot_be_opened(fake_cuda):
    with Bench("cuda:0") as ours, Bench("cuda:1") as theirs:
        theirs.mapped_page()
        fake_cuda.fake_fail(b"cuMemSetAccess", Status.OUT_OF_MEMORY, 0)
        with pytest.raises(dm.OutOfMemoryError):
            ours.driver.can_reach(theirs.driver)
        assert access(fake_cuda) == [0, 0]


def test_a_peer_that_has_stopped_reaching_cannot_fail_a_map_and_can_return(fake_cuda):
    with Bench("cuda:0") as ours, Bench("cuda:1") as theirs:
        target = ours.mapped_page()
        theirs.mapped_page()
        assert ours.driver.can_reach(theirs.driver)
        ours.driver.stop_reaching(theirs.driver)
        fake_cuda.fake_fail(b"cuMemSetAccess", Status.TOO_MANY_PEERS, 1)
        source = theirs.mapped_page()
        assert ours.driver.can_reach(theirs.driver)
        theirs.write(source, noise(64))
        ours.driver.copy(ours.stream, target, source, 64, Direction.DEVICE_TO_DEVICE)
        assert np.array_equal(ours.read(target, 64), noise(64))
        assert access(fake_cuda) == [1, 0]


@pytest.mark.parametrize("integrated", [False, True])
def test_a_device_says_whether_it_is_integrated(fake_cuda, integrated):
    fake_cuda.fake_integrate(integrated)
    with dm.Engine("cuda:0") as engine:
        assert engine.info.integrated is cuda.list_devices()[0].integrated is integrated


@pytest.mark.parametrize("virtual_memory", [False, True])
@pytest.mark.parametrize("corrupt", [False, True])
def test_a_peers_memory_is_wrapped_only_if_the_pair_is_sound(pair, fake_cuda, corrupt, virtual_memory):
    fake_cuda.fake_corrupt_peers(corrupt)
    first, second = pair
    with dm.Pool(second, virtual_memory=virtual_memory) as pool:
        theirs = second.upload(noise(SIZE), pool=pool)
        loan = first.wrap(theirs.data_handle, SIZE, owner=theirs).view(np.uint8)
        if corrupt:
            with pytest.raises(dm.MapError, match="cannot safely reach"):
                loan.download()
        else:
            first.service_stream.fill(loan[::2], 7)
            assert np.array_equal(theirs.download()[::2], np.full(SIZE // 2, 7))


def test_another_devices_shared_memory_is_refused_on_a_corrupting_board(pair, fake_cuda):
    fake_cuda.fake_corrupt_peers(True)
    storage = pair[0].allocate(SIZE, shareable=True)
    with pytest.raises(dm.UnsupportedError, match="on cuda:0"):
        pair[1].open_ipc(storage.export_ipc())
