"""What Intel's driver gets wrong about reservations, on any of its releases, is kept from happening."""

import logging
import threading
from unittest import mock

import attrs
import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers.base import Direction, Kind
from dnnl_mem.drivers.level_zero import discovery, page_lock
from tests.backends.level_zero.support import on_fakes


@pytest.fixture
def pages(bench):
    """Calls that map and unmap one page, beside another that stays mapped at the address given."""
    virtual, stack = bench.driver.virtual_memory, bench.stack
    size = virtual.page_size
    stack.callback(virtual.release, start := virtual.reserve(2 * size), 2 * size)
    first, second = (virtual.create_page(size) for _ in range(2))
    for page in (first, second):
        stack.callback(virtual.destroy_page, page)
    virtual.map(start, [first], size)
    stack.callback(virtual.unmap, start, 1, size)
    stack.callback(bench.wait)
    return (
        start,
        lambda: virtual.map(start + size, [second], size),
        lambda: virtual.unmap(start + size, 1, size),
    )


def run_during(ze, name, outer, inner):
    """Start `inner` on a thread while `outer` is in the native call. Return whether it had to wait."""
    real, waited, backed_off = getattr(ze, name), [], threading.Event()
    thread = threading.Thread(target=lambda: (inner(), backed_off.set()))

    def call(*args):
        with mock.patch.object(page_lock, "time", mock.Mock(sleep=lambda _: waited.append(backed_off.set()))):
            thread.start()
            backed_off.wait()
        return real(*args)

    with mock.patch.object(ze, name, call):
        outer()
    thread.join()
    return bool(waited)


@on_fakes
@pytest.mark.parametrize("append", ["Copy", "Fill"])
def test_no_page_changes_while_another_thread_appends(bench, pages, append):
    (start, map_page, unmap_page), driver = pages, bench.driver
    work = {
        "Copy": lambda: driver.copy(bench.stream, start, start + 64, 64, Direction.DEVICE_TO_DEVICE),
        "Fill": lambda: driver.fill(bench.stream, start, b"x", 64),
    }[append]
    for change in (map_page, unmap_page):
        assert run_during(driver._ze, f"zeCommandListAppendMemory{append}", work, change)
    for name, change in (("zeVirtualMemMap", map_page), ("zeVirtualMemUnmap", unmap_page)):
        assert run_during(driver._ze, name, change, work)


@on_fakes
def test_a_change_waits_for_no_command_on_other_memory(bench, pages):
    address = bench.allocate(Kind.DEVICE, 64)
    work = lambda: bench.driver.fill(bench.stream, address, b"x", 64)  # noqa: E731
    for change in pages[1:]:
        assert not run_during(bench.driver._ze, "zeCommandListAppendMemoryFill", work, change)


@on_fakes
def test_appends_to_two_lists_do_not_wait_for_each_other(bench, pages):
    streams, fill = (bench.stream, bench.new_stream()), bench.driver.fill
    first = lambda: bench.driver.copy(streams[0], pages[0], pages[0] + 8, 8, Direction.DEVICE_TO_DEVICE)  # noqa: E731
    second = lambda: fill(streams[1], pages[0] + 64, b"x", 1)  # noqa: E731
    assert not run_during(bench.driver._ze, "zeCommandListAppendMemoryCopy", first, second)


@on_fakes
def test_a_finalizer_may_unmap_in_the_middle_of_its_own_threads_append(bench, pages, fake):
    (start, map_page, unmap_page), ze = pages, bench.driver._ze
    map_page()
    real = ze.zeCommandListAppendMemoryFill
    with mock.patch.object(ze, "zeCommandListAppendMemoryFill", lambda *args: unmap_page() or real(*args)):
        bench.driver.fill(bench.stream, start, b"x", 1)
    assert (bench.read(start, 1), fake.live()["mapping"]) == (b"x", 1)


@on_fakes
def test_a_page_is_never_made_resident_on_a_peer(stack, fake, monkeypatch):
    monkeypatch.setenv("UR_L0_USM_RESIDENT", "0x002")
    with dm.Engine("level_zero:0") as engine, dm.Pool(engine, virtual_memory=True) as pool:
        storage = engine.allocate(64, pool=pool)
        with dm.Engine("level_zero:1", share_context=engine) as peer:
            plain = engine.allocate(64)
            resident = [fake.is_resident(each.data_handle, peer.native.device) for each in (storage, plain)]
    assert resident == [False, True]


@pytest.mark.rig("fake_level_zero")
@pytest.mark.parametrize(("build", "launches"), [(26516, 2), (26690, 0), (30049, 0), (30508, 2)])
def test_no_kernel_is_given_pages_on_the_releases_whose_kernels_keep_them(
    fake, monkeypatch, caplog, build, launches
):
    gpu = discovery.devices()[0]
    platform = attrs.evolve(gpu.platform, version=0x01030000 + build, devices={})
    monkeypatch.setattr(discovery, "_intel_build", lambda *_: build)
    discovery._describe_devices(platform, 0)
    monkeypatch.setattr(discovery, "devices", lambda: list(platform.devices.values()))
    values = np.arange(4096, dtype=np.int32).reshape(64, 64)
    with dm.Engine("level_zero:0") as engine, caplog.at_level(logging.INFO, "dnnl_mem"):
        before = fake.calls("zeCommandListAppendLaunchKernel")
        assert np.array_equal(engine.upload(values).T.copy().download(), values.T)
        assert fake.calls("zeCommandListAppendLaunchKernel") == before + 1
        with dm.Pool(engine, virtual_memory=True) as pool:
            for _ in range(2):
                assert np.array_equal(engine.upload(values, pool=pool).T.copy().download(), values.T)
                pool.trim()
        assert fake.calls("zeCommandListAppendLaunchKernel") == before + 1 + launches
    assert ("update it to release 24.31" in caplog.text) == (not launches)
