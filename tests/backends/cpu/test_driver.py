"""The CPU driver, called directly."""

import ctypes
import itertools
import mmap
import os

import numpy as np
import pytest

from dnnl_mem.drivers import cpu, registry, sim
from dnnl_mem.drivers.base import Allocation, Direction, Kind, Walk
from dnnl_mem.errors import DeviceNotFoundError, DriverError, OutOfMemoryError, UnsupportedError
from tests.backends import host_checks
from tests.backends.host_checks import MIB, memory_files, read, resident_bytes

SIZES = [1, 100, 64 << 10, 5 * MIB + 1]


@pytest.fixture
def driver():
    return cpu.open_device("cpu:0", None)


def test_backend_has_one_device(driver):
    assert cpu.list_devices() == [driver.info]
    assert 0 < driver.free_memory() <= driver.info.total_memory
    assert {driver.resolve_kind(kind, None) for kind in Kind} == {Kind.HOST}
    assert driver.create_stream() != driver.create_stream()
    assert driver.can_reach(cpu.open_device("cpu:0", None))
    assert not driver.can_reach(sim.open_device("sim:0", None))
    with pytest.raises(DeviceNotFoundError, match="cpu:1"):
        registry.open_device("cpu:1", None)
    with pytest.raises(UnsupportedError):
        cpu.adopt_device(1, 1, None)


@pytest.mark.parametrize("nbytes", SIZES)
def test_query_knows_the_extent_of_live_segments_only(driver, nbytes):
    address = driver.allocate(Kind.HOST, nbytes)
    assert address % 64 == 0
    assert driver.query(address + nbytes - 1) == Allocation(Kind.HOST, address, nbytes)
    for outside in (address - 1, address + nbytes, 0, 1 << 64):
        assert driver.query(outside) == Allocation(Kind.HOST)
    driver.free(Kind.HOST, address)
    assert driver.query(address) == Allocation(Kind.HOST)
    with pytest.raises(DriverError, match="no allocation"):
        driver.free(Kind.HOST, address)


@pytest.mark.parametrize("pattern", [b"a", b"ab", b"aaaa", b"abcd", b"abcdefg\xff"])
def test_fills_and_copies_are_done_on_return(driver, pattern):
    source, target = np.zeros(32, np.uint8), np.ones(32, np.uint8)
    stream = driver.create_stream()
    if len(pattern) in driver.traits.fill_widths:
        driver.fill(stream, source.ctypes.data + 8, pattern, 16)
    else:
        driver.strided_kernel.fill(stream, source.ctypes.data + 8, pattern, Walk(16, (), (), ()))
    driver.copy(stream, target.ctypes.data, source.ctypes.data, 31, Direction.HOST_TO_HOST)
    assert target.tobytes() == bytes(8) + pattern * (16 // len(pattern)) + bytes(7) + b"\1"
    assert driver.synchronize_event(driver.record(stream), 0)


def test_only_touched_memory_costs_ram(driver):
    before = resident_bytes()
    address = driver.allocate(Kind.HOST, 1024 * MIB)
    ctypes.memset(address, 1, 64 * MIB)
    assert 48 * MIB < resident_bytes() - before < 96 * MIB
    driver.free(Kind.HOST, address)
    assert resident_bytes() - before < 16 * MIB


@pytest.mark.parametrize("nbytes", [1 << 60, (1 << 63) - 1, 1 << 80])
def test_absurd_sizes_are_out_of_memory(driver, nbytes):
    for allocate in (driver.allocate, driver.ipc.allocate):
        with pytest.raises(OutOfMemoryError, match=str(nbytes)):
            allocate(Kind.HOST, nbytes)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("nbytes", SIZES)
def test_memory_is_private_across_fork(driver, nbytes):
    address = driver.allocate(Kind.HOST, nbytes)
    driver.fill(0, address, b"p", nbytes)

    def child():
        inherited = read(address, 1)
        driver.fill(driver.create_stream(), address, b"c", nbytes)
        return inherited + read(address, 1) == b"pc" and driver.allocate(Kind.HOST, nbytes)

    assert host_checks.in_forked_child(child)
    assert read(address, nbytes) == b"p" * nbytes


def test_another_process_writes_shareable_memory(driver):
    address = driver.ipc.allocate(Kind.HOST, MIB)
    host_checks.fill_in_another_process(driver, Kind.HOST, address, MIB, b"a")
    assert address % (64 << 10) == 0
    assert read(address, MIB) == b"a" * MIB


def test_an_import_outlives_its_export_and_holds_no_descriptor(driver):
    files, before, nbytes = memory_files(), resident_bytes(), 1024 * MIB
    address = driver.ipc.allocate(Kind.HOST, nbytes)
    driver.fill(0, address, b"x", 8)
    payload, descriptor = driver.ipc.export(address, 0)
    for size, source in ((nbytes + mmap.PAGESIZE, descriptor), (nbytes, None)):
        with pytest.raises(DriverError, match="export it again"):
            driver.ipc.open(Kind.HOST, size, payload, source)
    imported = driver.ipc.open(Kind.HOST, nbytes, payload, descriptor)
    os.close(descriptor)
    driver.ipc.free(address)
    assert read(imported, 9) == b"xxxxxxxx\0"
    assert memory_files() <= files
    assert resident_bytes() - before < 16 * MIB
    driver.ipc.close(imported)
    assert driver.query(imported).base is None


def test_ordinary_memory_is_not_exported(driver):
    with pytest.raises(DriverError, match="not shareable"):
        driver.ipc.export(driver.allocate(Kind.HOST, MIB), 0)


def test_a_finalizer_may_free_at_any_line(driver):
    def trial(line):
        *others, kept, last = sorted(driver.allocate(Kind.HOST, 64) for _ in range(5))

        def body():
            assert driver.query(kept).base == kept
            driver.free(Kind.HOST, kept)

        reached = host_checks.at_line(line, lambda: [driver.free(Kind.HOST, a) for a in others], body)
        assert (driver.query(kept).base, driver.query(last).base) == (None, last)
        return reached

    assert len(list(itertools.takewhile(trial, itertools.count()))) > 10
