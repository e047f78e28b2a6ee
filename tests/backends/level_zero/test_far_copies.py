"""Copies and fills far into an allocation or an import, where Intel's driver cuts offsets to 32 bits."""

import ctypes
import mmap
import re

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers.base import Allocation, Direction, Kind
from dnnl_mem.drivers.level_zero import boundaries
from dnnl_mem.drivers.level_zero.host_import import HostImport
from dnnl_mem.errors import DriverError
from tests.backends.level_zero.intel_report import report_of, without_hardware
from tests.backends.level_zero.support import FAKES, GIB, MIB, XE, on_fakes

on_the_fake = pytest.mark.rig("fake_level_zero")
with_imports = pytest.mark.rig("fake_level_zero", *XE)
UP, DOWN, ACROSS = Direction.HOST_TO_DEVICE, Direction.DEVICE_TO_HOST, Direction.DEVICE_TO_DEVICE
MAP_NORESERVE = 0x4000
PINNED = 5 * GIB


@pytest.fixture
def host():
    """`PINNED` bytes that cost no memory, from one page past a boundary."""
    with mmap.mmap(-1, PINNED + boundaries.SPACING + MIB, mmap.MAP_PRIVATE | MAP_NORESERVE) as buffer:
        start = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        yield start + boundaries.room(start) + mmap.PAGESIZE


@pytest.fixture
def pinned(host, bench):
    bench.driver.host_registration.register(host, PINNED, False)
    yield host
    bench.wait()
    bench.driver.host_registration.unregister(host)


def test_pieces_end_wherever_a_side_meets_a_boundary():
    assert list(boundaries.pieces(8, 2 * GIB - 8, 0)) == [(0, 8)]
    assert list(boundaries.pieces(8, 2 * GIB - 1, 6 * GIB - 3)) == [(0, 1), (1, 2), (3, 5)]
    assert list(boundaries.pieces(5 * GIB, 0)) == [(0, 2 * GIB), (2 * GIB, 2 * GIB), (4 * GIB, GIB)]


@pytest.mark.rig(*FAKES, "xe_discrete")
@pytest.mark.parametrize("kind", [Kind.DEVICE, Kind.HOST])
@pytest.mark.parametrize("offset", [4 * GIB - 256 * 16, 4 * GIB - 16, 4 * GIB])
def test_a_region_copy_far_into_an_allocation_moves_its_own_bytes(bench, kind, offset):
    data, near = np.arange(300), bench.allocate(Kind.DEVICE, 2 * 2400)
    far, copy = bench.allocate(kind, 4 * GIB + MIB) + offset, bench.driver.copy_2d.copy
    pitch, there, back = (8, DOWN, UP) if kind is Kind.HOST else (16, ACROSS, ACROSS)
    bench.write(near, data.tobytes())
    copy(bench.stream, far, pitch, near, 8, 8, 300, there)
    copy(bench.stream, near + 2400, 8, far, pitch, 8, 300, back)
    assert np.array_equal(np.frombuffer(bench.read(far, 300 * pitch), data.dtype)[:: pitch // 8], data)
    assert bench.read(near + 2400, 2400) == data.tobytes()


@on_fakes
def test_a_region_copy_may_be_longer_than_its_32_bit_fields(bench, fake):
    pitch, count = 256 << 10, 16_400
    far, near = bench.allocate(Kind.DEVICE, pitch * count), bench.allocate(Kind.DEVICE, count)
    before = fake.calls("zeCommandListAppendMemoryCopyRegion"), fake.calls("zeCommandListAppendMemoryCopy")
    with fake.dry_run():
        bench.driver.copy_2d.copy(bench.stream, far, pitch, near, 1, 1, count, ACROSS)
        bench.wait()
    assert fake.calls("zeCommandListAppendMemoryCopyRegion") == before[0] + 4
    assert fake.calls("zeCommandListAppendMemoryCopy") == before[1] + 16


@without_hardware
def test_pvcs_copy_engine_gets_the_address_of_a_far_region():
    code = """
        bench = Bench.open(stack)
        far, near = bench.allocate(Kind.DEVICE, 4 * GIB + MIB) + 4 * GIB, bench.allocate(Kind.HOST, 2048)
        print(f"wanted {far:#x}", flush=True)
        bench.driver.copy_2d.copy(bench.stream, near, 1024, far, 4096, 1024, 2, Direction.DEVICE_TO_HOST)
    """
    report = report_of(code, "pvc", "PrintBlitDispatchDetails")
    far = int(re.search(r"wanted (\w+)", report)[1], 16)
    assert [int(address, 16) for address in re.findall(r"srcAddr: (\w+)", report)] == [far, far + 4096]


@on_the_fake
def test_copies_and_fills_reach_the_end_of_a_large_pin(bench, pinned, fake):
    driver, device, far = bench.driver, bench.allocate(Kind.DEVICE, 16), pinned + PINNED - 16
    regions = fake.calls("zeCommandListAppendMemoryCopyRegion")
    driver.fill(bench.stream, far, b"ab", 8)
    driver.copy(bench.stream, device, far, 8, UP)
    driver.copy(bench.stream, far + 8, device + 1, 4, DOWN)
    driver.copy_2d.copy(bench.stream, far + 12, 1, device, 2, 1, 4, DOWN)
    bench.wait()
    assert ctypes.string_at(far, 16) == b"ababababbabaaaaa"
    assert fake.calls("zeCommandListAppendMemoryCopyRegion") == regions + 1


@on_the_fake
def test_work_that_crosses_a_boundary_is_cut_with_the_pin(bench, pinned, fake):
    driver, device, border = bench.driver, bench.allocate(Kind.DEVICE, 8), pinned + boundaries.room(pinned)
    copies = fake.calls("zeCommandListAppendMemoryCopy")
    driver.fill(bench.stream, border - 4, b"abcd", 8)
    driver.copy(bench.stream, device, border - 3, 6, UP)
    assert fake.calls("zeCommandListAppendMemoryCopy") == copies + 2
    assert bench.read(device, 6) == b"bcdabc"


@with_imports
def test_a_large_pin_is_described_whole(bench, pinned):
    assert bench.driver.query(pinned + PINNED - 1) == Allocation(Kind.HOST, pinned, PINNED)


@on_the_fake
def test_a_large_pin_is_made_all_or_none_and_its_release_can_be_repeated(bench, host, fake):
    imports = bench.driver.host_registration
    fake.fail("zexDriverImportExternalPointer", nth=3)
    with pytest.raises(DriverError, match="zexDriverImportExternalPointer"):
        imports.register(host, PINNED, False)
    assert "import" not in fake.live()
    imports.register(host, PINNED, False)
    fake.fail("zexDriverReleaseImportedPointer", nth=2)
    with pytest.raises(DriverError, match="zexDriverReleaseImportedPointer"):
        imports.unregister(host)
    imports.unregister(host)
    assert "import" not in fake.live()


@on_fakes
def test_an_unaligned_copy_of_nearly_4_gib_keeps_within_the_drivers_limits(bench, fake):
    address, violations = bench.allocate(Kind.DEVICE, 9 * GIB), fake.violations()
    with fake.dry_run():
        bench.driver.copy(bench.stream, address + 3, address + 4 * GIB + 3, 4 * GIB - 1, ACROSS)
        bench.wait()
    assert fake.violations() == violations


@pytest.fixture
def imported(host, bench):
    """`PINNED` bytes that another library has imported whole, from an odd address."""
    theirs = HostImport.find(bench.driver._ze, bench.driver.native.driver)
    theirs._import(host + 3, PINNED, False)
    yield host + 3
    bench.wait()
    theirs._functions["zexDriverReleaseImportedPointer"](theirs._driver, host + 3)


# The first ends 4 GiB from the import's start, but not from the word that the driver counts from.
OUT_OF_REACH = [4 * GIB - 64, 4 * GIB - 32, 4 * GIB + 5, PINNED - 64]


@with_imports
@pytest.mark.parametrize("offset", OUT_OF_REACH)
@pytest.mark.parametrize("kind", ["device", "shared", "host"])
def test_copies_and_fills_reach_the_end_of_another_librarys_import(imported, kind, offset):
    data = np.arange(16, dtype=np.int32)
    with dm.Engine("level_zero:0") as engine:
        stream, near = engine.service_stream, engine.upload(data, kind)
        far = engine.wrap(imported, PINNED).sub_storage(offset, 64).view(np.int32)
        assert far.storage.kind == "host"
        stream.copy(far, near)
        assert np.array_equal(far.download(), data)
        stream.copy(far[:2], far[14:])
        stream.fill(far[4:12], 7)
        stream.copy(near[:8], far[::2])
        stream.copy(far[8:], near[1::2])
        stream.copy(near[8:], far[8:])
        assert near.download().tolist() == [14, 2, 7, 7, 7, 7, 12, 14, 2, 7, 7, 14, 9, 11, 13, 15]


@with_imports
def test_the_host_moves_bytes_that_are_out_of_reach_in_the_streams_order(bench, imported):
    driver, stream, nbytes = bench.driver, bench.stream, 17 * MIB
    device, far = bench.allocate(Kind.DEVICE, nbytes), imported + 4 * GIB - 3 - MIB
    data = np.random.default_rng(0).bytes(nbytes)
    ctypes.memmove(far, data, nbytes)
    driver.fill(stream, device, b"x", nbytes)
    driver.copy(stream, device, far, nbytes, UP)
    driver.copy(stream, far, device, 8, DOWN)
    driver.fill(stream, far, b"ab", nbytes - 2)
    bench.wait()
    assert ctypes.string_at(far, nbytes) == b"ab" * (nbytes // 2 - 1) + data[-2:]
    driver.copy(stream, far, device, nbytes, DOWN)
    driver.copy_2d.copy(stream, device, 2, far + nbytes - 4, 1, 1, 4, UP)
    bench.wait()
    assert ctypes.string_at(far, nbytes) == data
    assert bench.read(device, 8)[::2] == data[-4:]


@on_the_fake
def test_a_copy_within_reach_of_another_librarys_import_is_only_queued(bench, imported, fake):
    device, near = bench.allocate(Kind.DEVICE, 8), imported + 4 * GIB - 3 - 8
    bench.write(device, b"abcdefgh")
    with fake.hold(bench.stream):
        bench.driver.copy(bench.stream, near, device, 8, DOWN)
    assert ctypes.string_at(near, 8) == bytes(8)
    bench.wait()
    assert ctypes.string_at(near, 8) == b"abcdefgh"


@on_the_fake
def test_work_on_our_own_memory_asks_about_no_import(bench, fake):
    host, device = bench.allocate(Kind.HOST, 16), bench.allocate(Kind.DEVICE, 16)
    before = fake.calls("zexDriverGetHostPointerBaseAddress")
    bench.driver.fill(bench.stream, device + 8, b"a", 8)
    bench.driver.copy(bench.stream, host + 8, device + 8, 8, DOWN)
    assert fake.calls("zexDriverGetHostPointerBaseAddress") == before
