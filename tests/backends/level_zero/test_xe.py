"""The stand-in for the kernel's driver, and its controls."""

import ctypes
import os
import warnings

import numpy as np
import pytest

from dnnl_mem.drivers.base import Direction, Kind, Walk
from dnnl_mem.drivers.level_zero.loader import Loader
from tests.backends.level_zero import intel, intel_packages
from tests.backends.level_zero.support import MIB, Bench, in_child, on_two_cards, on_xe
from tests.ipc.peers import eventually
from tests.support import open_descriptors


def bytes_at(address, nbytes):
    return set(ctypes.string_at(address, nbytes))


@on_xe
@pytest.mark.parametrize("work", ["copy", "fill"])
def test_a_hold_stops_one_list_while_another_goes_on(bench, xe, work):
    driver, held, free = bench.driver, bench.stream, bench.new_stream()
    source, first, second = (bench.allocate(Kind.HOST, MIB) for _ in range(3))
    for address, byte in ((source, 7), (first, 0), (second, 0)):
        ctypes.memset(address, byte, MIB)
    before = xe.copies()
    with xe.hold(held):
        for stream, target in ((held, first), (free, second)):
            if work == "copy":
                driver.copy(stream, target, source, MIB, Direction.HOST_TO_HOST)
            else:
                driver.fill(stream, target, b"\7\7", MIB)
        assert driver.synchronize(free, None)
        assert not driver.synchronize(held, 0.02)
        assert (bytes_at(first, MIB), bytes_at(second, MIB), xe.copies()) == ({0}, {7}, before + 1)
    bench.wait()
    assert (bytes_at(first, MIB), xe.copies()) == ({7}, before + 2)


@on_xe
def test_work_that_nobody_waits_for_runs_in_the_end(bench):
    target = bench.allocate(Kind.HOST, MIB)
    ctypes.memset(target, 0, MIB)
    bench.driver.fill(bench.stream, target, b"\7\7", MIB)
    eventually(lambda: bytes_at(target, MIB) == {7})


@on_xe
def test_a_forked_child_neither_runs_the_parents_work_nor_finds_the_lock_taken(bench, xe):
    target = bench.allocate(Kind.HOST, MIB)
    before = xe.copies()
    with xe.hold(bench.stream):
        bench.driver.fill(bench.stream, target, b"\7\7", MIB)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
    if not child:
        ctypes.CDLL(None).sched_yield()
        os._exit(xe.copies() - before)
    assert os.waitpid(child, 0) == (child, 0)


@on_xe
def test_buffers_are_counted_and_take_none_of_the_counted_descriptors(bench, xe):
    def counts():
        return np.array([xe.buffer_bytes(), xe.device_bytes(0), open_descriptors()])

    before = counts()
    bench.allocate(Kind.DEVICE, 512 * MIB)
    on_card = 0 if os.environ["XE_GPU"] == "lnl" else 512 * MIB
    assert list(counts() - before) == [512 * MIB, on_card, 0]


@on_two_cards
@pytest.mark.parametrize("corrupt", [False, True])
def test_a_peers_memory_is_imported_and_can_be_corrupted_on_the_way(stack, xe, corrupt):
    owner = Bench.open(stack)
    peer = Bench.open(stack, "level_zero:1", owner)
    before = xe.imported_bytes(1)
    source, target = owner.allocate(Kind.DEVICE, 4 * MIB), peer.allocate(Kind.DEVICE, 4 * MIB)
    xe.corrupt_peer_copies(corrupt)
    owner.write(source, b"\7" * MIB)
    Loader().call("zeCommandListAppendMemoryCopy", peer.stream, target, source, MIB, None, 0, None)
    assert xe.imported_bytes(1) - before >= 4 * MIB
    assert (peer.read(target, MIB) != b"\7" * MIB) == corrupt
    assert owner.read(source, MIB) == b"\7" * MIB


@pytest.mark.rig("xe_discrete")
def test_a_render_node_can_be_refused():
    code = """
        with pytest.raises(PermissionError):
            os.open("/dev/dri/renderD128", os.O_RDWR)
    """
    in_child(code, XE_EACCES="1")


@on_two_cards
@pytest.mark.parametrize("corrupt", [False, True])
def test_a_kernel_that_reads_a_peer_can_be_corrupted_too(stack, xe, corrupt):
    owner = Bench.open(stack)
    peer = Bench.open(stack, "level_zero:1", owner)
    source, target = owner.allocate(Kind.DEVICE, 8), peer.allocate(Kind.DEVICE, 4)
    owner.write(source, b"a.b.c.d.")
    peer.write(target, b"....")
    xe.corrupt_peer_copies(corrupt)
    peer.driver.strided_kernel.copy(peer.stream, target, source, Walk(1, (4,), (1,), (2,)))
    assert (peer.read(target, 4) != b"abcd") == corrupt


@pytest.mark.rig("xe_discrete")
def test_a_kernel_that_nothing_stands_in_for_is_counted(bench, xe):
    address, before = bench.allocate(Kind.DEVICE, 64), xe.kernels_not_run()
    bench.driver.fill(bench.stream, address, b"ab", 64)
    bench.wait()
    assert xe.kernels_not_run() == before
    # The real loader is behind the shim, which so hears nothing of this fill.
    real = ctypes.CDLL(os.path.realpath(intel_packages.current() / intel_packages.LIBRARIES / intel.LOADER))
    fill = real.zeCommandListAppendMemoryFill
    fill.argtypes = Loader().zeCommandListAppendMemoryFill.argtypes
    assert fill(bench.stream, address, b"cd", 2, 64, None, 0, None) == 0
    bench.wait()
    assert xe.kernels_not_run() > before
    assert bench.read(address, 2) == b"ab"
