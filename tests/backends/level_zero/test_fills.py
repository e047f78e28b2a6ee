"""Fills: their widths, and the limits of Intel's driver."""

import pytest

from dnnl_mem.drivers.base import Kind
from dnnl_mem.drivers.level_zero import fills
from dnnl_mem.drivers.level_zero.api import Result
from tests.backends.level_zero.intel_report import launches_of, without_hardware
from tests.backends.level_zero.support import GIB, MIB, everywhere, on_fakes

# What one work-item of each of the driver's fill kernels writes.
BYTES_PER_ITEM = {
    "FillBufferImmediate": 16,
    "FillBufferMiddle": 4,
    "FillBufferImmediateLeftOver": 1,
    "FillBufferRightLeftover": 1,
}
PRIME = 1_000_003


@everywhere
def test_every_fill_width_works(bench):
    address = bench.allocate(Kind.DEVICE, 1024)
    assert bench.driver.traits.fill_widths[:5] == (1, 2, 4, 8, 16)
    for width in bench.driver.traits.fill_widths:
        pattern = bytes(range(width))
        bench.driver.fill(bench.stream, address, b"\xff", 1024)
        bench.driver.fill(bench.stream, address + width, pattern, 2 * width)
        assert bench.read(address, 4 * width) == b"\xff" * width + 2 * pattern + b"\xff" * width


@everywhere
@pytest.mark.parametrize(("offset", "width"), [(1, 1), (2, 2), (4, 2), (4, 4), (8, 8), (16, 16)])
def test_a_large_unaligned_fill_covers_its_bytes_and_no_others(bench, offset, width):
    pattern, nbytes = bytes(range(1, width + 1)), PRIME * width
    address = bench.allocate(Kind.DEVICE, nbytes + 32)
    bench.driver.fill(bench.stream, address, b"\0", nbytes + 32)
    bench.driver.fill(bench.stream, address + offset, pattern, nbytes)
    correct = bench.read(address, nbytes + 32) == bytes(offset) + pattern * PRIME + bytes(32 - offset)
    assert correct


@pytest.mark.parametrize(
    ("address", "width", "nbytes"), [(2, 2, 4 * GIB), (8, 8, 17 * GIB + 8), (64, 4, 400)]
)
def test_pieces_lie_end_to_end(address, width, nbytes):
    starts, sizes = zip(*fills.pieces(address, width, nbytes), strict=True)
    assert [*starts, address + nbytes] == [address + sum(sizes[:count]) for count in range(len(sizes) + 1)]
    assert all(size > 0 and size % width == 0 for size in sizes)
    assert len(sizes) <= 2 + nbytes // GIB


@on_fakes
def test_a_fill_of_many_gib_keeps_within_the_drivers_limits(bench, fake):
    address, violations = bench.allocate(Kind.DEVICE, 9 * GIB), fake.violations()
    with fake.dry_run():
        bench.driver.fill(bench.stream, address + 2, b"ab", 8 * GIB + 6)
        bench.wait()
    assert fake.violations() == violations


def launches_of_fill(product, offset, width, nbytes):
    code = f"""
        bench = Bench.open(stack)
        address = bench.allocate(Kind.DEVICE, {nbytes + MIB})
        bench.driver.fill(bench.stream, address + {offset}, bytes(range(1, {width + 1})), {nbytes})
    """
    return launches_of(code, product)


@without_hardware
@pytest.mark.parametrize("product", ["pvc", "dg2", "bmg"])
@pytest.mark.parametrize(("offset", "width", "gib"), [(2, 2, 4), (0, 8, 16), (0, 8, 17), (1, 1, 17)])
def test_intels_driver_launches_a_work_item_for_every_byte(product, offset, width, gib):
    launches = launches_of_fill(product, offset, width, gib * GIB)
    covered = sum(BYTES_PER_ITEM[kernel] * groups * size for kernel, groups, size in launches)
    # The report rounds up the groups of a head and a tail.
    assert 0 <= covered - gib * GIB < (MIB if offset else 1)


@without_hardware
def test_a_prime_count_does_not_get_a_group_for_each_element():
    launches = launches_of_fill("bmg", 0, 4, 4 * PRIME)
    assert launches[0].kernel == "FillBufferImmediate"
    assert sum(launch.groups for launch in launches) < PRIME // 50


@pytest.mark.rig("fake_level_zero")
def test_patterns_do_not_pile_up_when_only_events_are_waited_for(bench, fake):
    driver, address = bench.driver, bench.allocate(Kind.DEVICE, 8)
    for _ in range(500):
        driver.fill(bench.stream, address, b"abcdefgh", 8)
        event = driver.record(bench.stream)
        assert driver.synchronize_event(event, None)
        driver.release_event(event)
    assert fake.patterns(bench.stream) < 100


@pytest.mark.rig("fake_level_zero")
def test_patterns_do_not_pile_up_on_a_stream_that_is_never_found_idle(bench, fake, monkeypatch):
    driver, address = bench.driver, bench.allocate(Kind.DEVICE, 8)
    synchronize = driver._ze.zeCommandListHostSynchronize

    def never_idle(handle, timeout):
        return synchronize(handle, timeout) if timeout else Result.NOT_READY

    monkeypatch.setattr(driver._ze, "zeCommandListHostSynchronize", never_idle)
    for _ in range(17_000):
        driver.fill(bench.stream, address, b"abcdefgh", 8)
    assert fake.patterns(bench.stream) < 1000
