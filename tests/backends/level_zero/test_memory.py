"""Allocation, limits, residency, virtual memory and host import."""

import ctypes
import mmap
import os
import signal

import pytest

from dnnl_mem.drivers.base import Allocation, Kind
from dnnl_mem.drivers.level_zero.api import Result
from dnnl_mem.drivers.level_zero.settings import RELAXED_LIMITS
from dnnl_mem.errors import DriverError, Error, InvalidArgumentError, OutOfMemoryError, UnsupportedError
from tests.backends.level_zero.support import (
    MIB,
    Bench,
    everywhere,
    in_child,
    on_fakes,
    on_intel,
)
from tests.support import run_python

every_kind = pytest.mark.parametrize("kind", [Kind.HOST, Kind.DEVICE, Kind.SHARED])


@pytest.fixture
def host_pages():
    buffer = mmap.mmap(-1, 3 * mmap.PAGESIZE)
    yield ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    buffer.close()


@everywhere
@every_kind
def test_memory_holds_bytes_and_is_recognised(bench, kind):
    address = bench.allocate(kind, 1000)
    bench.write(address + 3, b"unaligned")
    assert address % 64 == 0
    assert bench.read(address + 3, 9) == b"unaligned"
    device = None if kind is Kind.HOST else "level_zero:0"
    assert bench.driver.query(address + 999) == Allocation(kind, address, 1000, device)


@everywhere
def test_foreign_addresses_are_unknown(bench, host_pages):
    assert bench.driver.query(host_pages) == bench.driver.query(0) == Allocation(Kind.UNKNOWN)


@on_fakes
def test_host_memory_gets_past_the_limit_of_a_smaller_device(stack, monkeypatch):
    monkeypatch.setenv(RELAXED_LIMITS, "0")
    bench = Bench.open(stack)
    assert bench.driver.query(bench.allocate(Kind.HOST, 65 * MIB)).nbytes == 65 * MIB


@on_fakes
def test_the_host_cannot_read_device_memory():
    result = run_python("""
        import ctypes, resource
        from dnnl_mem.drivers import base, level_zero
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(level_zero.open_device("level_zero:0", None).allocate(base.Kind.DEVICE, 64), 1)
    """)
    assert result.returncode == -signal.SIGSEGV


@everywhere
def test_an_interior_or_repeated_free_never_reaches_the_driver(bench):
    kept, freed = bench.allocate(Kind.DEVICE, 256), bench.driver.allocate(Kind.DEVICE, 256)
    bench.driver.free(Kind.DEVICE, freed)
    for address in (kept + 16, freed):
        with pytest.raises(InvalidArgumentError, match="not an allocation"):
            bench.driver.free(Kind.DEVICE, address)


@on_fakes
@every_kind
def test_a_misaligned_allocation_is_freed_and_reported(bench, fake, kind):
    fake.misalign_next_allocation()
    with pytest.raises(DriverError, match="not aligned to 64"):
        bench.driver.allocate(kind, 100)
    assert "allocation" not in fake.live()


@on_fakes
@pytest.mark.parametrize(
    ("status", "error"),
    [
        (Result.ERROR_OUT_OF_DEVICE_MEMORY, OutOfMemoryError),
        (Result.ERROR_UNSUPPORTED_SIZE, OutOfMemoryError),
        (Result.ERROR_UNSUPPORTED_FEATURE, UnsupportedError),
        (Result.ERROR_INVALID_ARGUMENT, DriverError),
    ],
)
def test_a_failed_allocation_keeps_its_cause_and_costs_no_budget(stack, fake, status, error):
    small = Bench.open(stack, "level_zero:1")
    fake.fail("zeMemAllocDevice", status)
    with pytest.raises(error, match=f"zeMemAllocDevice returned ZE_RESULT_{status.name}"):
        small.driver.allocate(Kind.DEVICE, 200 * MIB)
    small.allocate(Kind.DEVICE, 256 * MIB)
    assert small.driver.free_memory() == 0


@on_fakes
def test_the_budget_refuses_what_would_lose_the_device(stack):
    first, second = (Bench.open(stack, "level_zero:1") for _ in range(2))
    first.allocate(Kind.DEVICE, 200 * MIB)
    for allocate in (
        lambda: second.driver.allocate(Kind.DEVICE, 58 * MIB),
        lambda: second.driver.allocate(Kind.SHARED, 58 * MIB),
        lambda: second.driver.ipc.allocate(Kind.DEVICE, 58 * MIB),
        lambda: second.driver.virtual_memory.create_page(58 * MIB),
    ):
        with pytest.raises(OutOfMemoryError, match=f"has {256 * MIB} with {200 * MIB} allocated"):
            allocate()
    second.allocate(Kind.DEVICE, 56 * MIB)


@on_fakes
def test_a_sub_device_draws_on_the_budget_of_its_parent(stack, bench):
    part = Bench.open(stack, "level_zero:0.1")
    with pytest.raises(OutOfMemoryError, match=r"level_zero:0\.1,"):
        part.driver.allocate(Kind.DEVICE, 9000 * MIB)
    bench.allocate(Kind.DEVICE, 12000 * MIB)
    with pytest.raises(OutOfMemoryError, match="level_zero:0,"):
        part.driver.allocate(Kind.DEVICE, 6000 * MIB)
    assert part.driver.traits.identity == bench.driver.traits.identity


@on_fakes
def test_an_integrated_device_and_the_host_draw_on_one_budget(stack):
    bench, ram = Bench.open(stack, "level_zero:3"), os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    bench.allocate(Kind.HOST, ram - 100 * MIB)
    bench.allocate(Kind.DEVICE, 60 * MIB)
    for kind in (Kind.HOST, Kind.DEVICE):
        with pytest.raises(OutOfMemoryError, match="do not fit in host memory"):
            bench.allocate(kind, 60 * MIB)
    Bench.open(stack).allocate(Kind.DEVICE, 60 * MIB)


@on_fakes
@pytest.mark.parametrize("status", [Result.ERROR_UNKNOWN, Result.ERROR_OUT_OF_HOST_MEMORY])
def test_memory_whose_release_was_refused_is_as_it_was(stack, fake, status, monkeypatch):
    monkeypatch.setenv("UR_L0_USM_RESIDENT", "0x002")
    bench = Bench.open(stack)
    driver, address = bench.driver, bench.driver.allocate(Kind.DEVICE, 64)
    virtual, size = driver.virtual_memory, driver.virtual_memory.page_size
    start, page = virtual.reserve(size), virtual.create_page(size)
    virtual.map(start, [page], size)
    releases = {
        "zeMemFree": lambda: driver.free(Kind.DEVICE, address),
        "zeVirtualMemUnmap": lambda: virtual.unmap(start, 1, size),
        "zePhysicalMemDestroy": lambda: virtual.destroy_page(page),
        "zeVirtualMemFree": lambda: virtual.release(start, size),
    }
    for function, release in releases.items():
        fake.fail(function, status)
        with pytest.raises(Error, match=function):
            release()
        if function == "zeMemFree":
            peer = Bench.open(stack, "level_zero:1", bench)
            assert fake.is_resident(address, peer.driver.native.device)
        release()
    assert driver.free_memory() == driver.info.total_memory


@everywhere
@every_kind
def test_an_impossible_size_is_out_of_memory(bench, kind):
    with pytest.raises(OutOfMemoryError):
        bench.driver.allocate(kind, 1 << 60)


@everywhere
@pytest.mark.parametrize("setting", [None, "0"])
def test_sizes_above_the_maximum_work_unless_turned_off(setting):
    code = f"""
        info = next(info for info in level_zero.list_devices() if info.max_allocation == 64 * MIB)
        bench = Bench.open(stack, info.name)
        bench.allocate(Kind.DEVICE, 64 * MIB)
        for kind in (Kind.HOST, Kind.DEVICE, Kind.SHARED):
            if {setting is None} or kind is Kind.SHARED:
                end = bench.allocate(kind, 64 * MIB + 4) + 64 * MIB
                bench.write(end, b"last")
                assert bench.read(end, 4) == b"last"
            else:
                with pytest.raises(OutOfMemoryError, match="limit of 67108864.*{RELAXED_LIMITS}"):
                    bench.driver.allocate(kind, 64 * MIB + 1)
    """
    in_child(code, OverrideMaxMemAllocSizeMb="64", **{RELAXED_LIMITS: setting})


@on_fakes
@pytest.mark.parametrize("join_first", [True, False], ids=["peers first", "memory first"])
@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", ["", "", "0"]),
        ("0x002", ["", "", "01"]),
        ("0", ["", "", ""]),
        ("0x012", ["", "0", "01"]),
        ("0x221", ["012", "01", "0"]),
        ("0x100", ["012", "", ""]),
        ("17", ["", "0", "0"]),
    ],
)
def test_memory_is_made_resident_as_set(stack, fake, monkeypatch, setting, expected, join_first):
    monkeypatch.setenv("UR_L0_USM_RESIDENT", setting)
    benches = [Bench.open(stack)]

    def join():
        benches.extend([Bench.open(stack, f"level_zero:{index}", benches[0]) for index in (1, 2)])

    if join_first:
        join()
    addresses = [benches[0].allocate(kind, 64) for kind in (Kind.HOST, Kind.SHARED, Kind.DEVICE)]
    if not join_first:
        join()

    devices = {str(index): bench.driver.native.device for index, bench in enumerate(benches)}
    assert ["".join(i for i in devices if fake.is_resident(a, devices[i])) for a in addresses] == expected


@on_fakes
def test_only_running_out_of_memory_fails_residency_and_it_leaks_nothing(bench, fake):
    fake.fail("zeContextMakeMemoryResident", Result.ERROR_OUT_OF_DEVICE_MEMORY)
    with pytest.raises(OutOfMemoryError, match="zeContextMakeMemoryResident"):
        bench.driver.allocate(Kind.DEVICE, 64)
    assert "allocation" not in fake.live()
    fake.fail("zeContextMakeMemoryResident", Result.ERROR_UNINITIALIZED)
    assert bench.allocate(Kind.DEVICE, 64)


@on_intel
def test_shared_memory_moves_after_faulthandler_has_displaced_the_drivers_handler():
    in_child("""
        import faulthandler
        import dnnl_mem as dm
        engine = stack.enter_context(dm.Engine("level_zero"))
        storage = engine.allocate(MIB, "shared")
        engine.service_stream.fill(storage, 7)
        faulthandler.enable()
        for value in (7, 8):
            with storage.map() as array:
                assert (array == value).all()
                array += 1
    """)


@pytest.fixture
def pages(stack, bench):
    """The group, a reservation of three pages, and two pages."""
    virtual = bench.driver.virtual_memory
    start = virtual.reserve(3 * virtual.page_size)
    stack.callback(virtual.release, start, 3 * virtual.page_size)
    handles = [virtual.create_page(virtual.page_size) for _ in range(2)]
    for handle in handles:
        stack.callback(virtual.destroy_page, handle)
    return virtual, start, handles


@everywhere
def test_pages_count_as_used_memory(bench, pages):
    virtual, start, _ = pages
    assert start % virtual.page_size == 0
    assert 0 < bench.driver.free_memory() <= bench.driver.info.total_memory - 2 * virtual.page_size


@on_fakes
def test_only_memory_in_a_reservation_is_paged(bench, pages):
    virtual, start, handles = pages
    size = virtual.page_size
    virtual.map(start, handles, size)
    found = bench.driver.query(start + size + 1)
    virtual.unmap(start, 2, size)
    assert found == Allocation(Kind.DEVICE, start + size, size, "level_zero:0", paged=True)


@everywhere
def test_an_ordinary_allocation_of_whole_pages_is_not_paged(bench, pages):
    address = bench.allocate(Kind.DEVICE, 2 * MIB)
    assert bench.driver.query(address) == Allocation(
        Kind.DEVICE, address, 2 * MIB, "level_zero:0", paged=False
    )


@on_fakes
def test_free_memory_is_unknown_if_a_validation_layer_refuses_the_question(bench, fake):
    fake.fail("zeDeviceGetProperties", Result.ERROR_INVALID_ARGUMENT)
    assert bench.driver.free_memory() is None
    assert bench.driver.free_memory() == bench.driver.info.total_memory


@on_fakes
def test_a_page_takes_its_bytes_to_a_new_address(bench, fake, pages):
    virtual, start, handles = pages
    size = virtual.page_size
    virtual.map(start, handles, size)
    bench.write(start + size - 2, b"abcd")
    assert fake.is_resident(start + size, bench.driver.native.device)
    virtual.unmap(start, 2, size)
    virtual.map(start + size, handles[::-1], size)
    assert bench.read(start + size, 2) + bench.read(start + 3 * size - 2, 2) == b"cdab"
    virtual.unmap(start + size, 2, size)


@on_fakes
@pytest.mark.parametrize("function", ["zeVirtualMemMap", "zeContextMakeMemoryResident"])
def test_pages_are_mapped_all_or_none(fake, pages, function):
    virtual, start, handles = pages
    fake.fail(function, Result.ERROR_OUT_OF_DEVICE_MEMORY, nth=2)
    with pytest.raises(OutOfMemoryError):
        virtual.map(start, handles, virtual.page_size)
    assert "mapping" not in fake.live()


@on_fakes
def test_pages_are_unmapped_all_or_none(bench, fake, pages):
    virtual, start, handles = pages
    virtual.map(start, handles, virtual.page_size)
    bench.write(start, b"kept")
    fake.fail("zeVirtualMemUnmap", nth=2)
    with pytest.raises(DriverError, match="zeVirtualMemUnmap"):
        virtual.unmap(start, 2, virtual.page_size)
    assert bench.read(start, 4) == b"kept"
    virtual.unmap(start, 2, virtual.page_size)
    assert "mapping" not in fake.live()


@everywhere
def test_imported_host_memory_is_host_memory_and_fills_cross_imports(bench, host_pages):
    imports, page = bench.driver.host_registration, mmap.PAGESIZE
    imports.register(host_pages, page, False)
    imports.register(host_pages + page, 2 * page, False)
    assert bench.driver.query(host_pages + page + 5) == Allocation(Kind.HOST, host_pages + page, 2 * page)
    bench.driver.fill(bench.stream, host_pages + page - 2, b"ab", 4)
    bench.wait()
    assert ctypes.string_at(host_pages + page - 3, 6) == b"\0abab\0"
    imports.unregister(host_pages)
    imports.unregister(host_pages + page)
    assert bench.driver.query(host_pages).kind is Kind.UNKNOWN


@everywhere
def test_the_import_of_another_library_is_left_alone(bench, host_pages):
    ours, page = bench.driver.host_registration, mmap.PAGESIZE
    theirs = type(ours).find(bench.driver._ze, bench.driver.native.driver)
    theirs.register(host_pages, 2 * page, False)
    ours.register(host_pages, page, False)
    ours.unregister(host_pages)
    assert bench.driver.query(host_pages).kind is Kind.HOST
    with pytest.raises(DriverError, match="HANDLE_OBJECT_IN_USE"):
        ours.register(host_pages + page, 2 * page, False)
    theirs.unregister(host_pages)
