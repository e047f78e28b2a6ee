"""The CUDA driver's contract. Each test runs on a real GPU, where there is one, and in the fake's rig."""

import ctypes
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dnnl_mem.drivers import cuda, registry
from dnnl_mem.drivers.base import Allocation, Direction, Kind
from dnnl_mem.drivers.cuda.bindings import DeviceAttribute
from dnnl_mem.drivers.cuda.devices import supports
from dnnl_mem.errors import DeviceNotFoundError, InvalidArgumentError, OutOfMemoryError
from tests.backends.cuda.support import MIB, current_context, is_rdma_capable, noise


def test_listed_device_is_the_one_opened(bench):
    assert cuda.list_devices()[0] == bench.driver.info
    assert 0 < bench.driver.free_memory() <= bench.driver.info.total_memory
    with pytest.raises(DeviceNotFoundError, match="no cuda:99; the cuda devices are cuda:0"):
        registry.open_device("cuda:99", None)


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("kind", [Kind.HOST, Kind.DEVICE, Kind.SHARED])
def test_each_kind_is_copied_filled_and_recognised(bench, kind, read_only):
    address = bench.allocate(kind, MIB, read_only)
    expected = noise(MIB)
    bench.write(address, expected)
    for offset, pattern in [(3, b"\xf1"), (1002, b"\x01\xf2"), (2004, b"\x01\x02\x03\xf4")]:
        bench.driver.fill(bench.stream, address + offset, pattern, 100)
        expected[offset : offset + 100] = list(pattern * (100 // len(pattern)))
    assert np.array_equal(bench.read(address, MIB), expected)
    assert bench.driver.query(address + 77) == Allocation(
        kind, address, MIB, None if kind is Kind.HOST else "cuda:0"
    )


def test_other_addresses_are_unknown(bench):
    for address in (0, 1, noise(64).ctypes.data, 2**64 - 1):
        assert bench.driver.query(bench.allocate(Kind.DEVICE, 64)).kind is Kind.DEVICE
        assert bench.driver.query(address) == Allocation(Kind.UNKNOWN)


@pytest.mark.parametrize("timeout", [None, 10.0])
def test_a_released_event_still_orders_its_waiter(bench, timeout):
    driver, other = bench.driver, bench.create_stream()
    device, (host, array) = bench.allocate(Kind.DEVICE, 64 * MIB), bench.pinned(64)
    for value in range(1, 9):
        driver.fill(bench.stream, device, bytes([value]), 64 * MIB)
    event = driver.record(bench.stream)
    driver.wait_event(other, event)
    driver.release_event(event)
    driver.copy(other, host, device + 64 * MIB - 64, 64, Direction.DEVICE_TO_HOST)
    assert driver.record(other) == event
    assert driver.synchronize_event(event, timeout)
    driver.release_event(event)
    assert (array == 8).all()
    assert driver.synchronize(other, 0)


@pytest.mark.parametrize("handle", [0, 1])
def test_default_streams_work_on_a_thread_without_a_context(bench, handle):
    address, array = bench.pinned(64)

    def work():
        bench.driver.adopt_stream(handle)
        bench.driver.fill(handle, address, b"\x07", 32)
        bench.driver.copy(handle, address + 32, address, 32, Direction.HOST_TO_HOST)
        return bench.driver.synchronize(handle, 10.0), current_context()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(work).result() == (True, 0)
    assert (array == 7).all()


def test_created_streams_work_on_a_thread_without_a_context(bench):
    data = noise(4096)

    def work():
        address = bench.allocate(Kind.DEVICE, 4096)
        bench.write(address, data)
        return bench.read(address, 4096)

    with ThreadPoolExecutor(1) as thread:
        assert np.array_equal(thread.submit(work).result(), data)


def test_the_per_thread_stream_is_refused(bench):
    with pytest.raises(InvalidArgumentError, match="each thread"):
        bench.driver.adopt_stream(2)


def test_a_callers_context_stays_current_and_can_be_borrowed(bench):
    data = noise(4096)
    with bench.foreign_context() as context:
        address = bench.allocate(Kind.DEVICE, 4096)
        bench.write(address, data)
        bench.driver.fill(bench.stream, address, b"\0", 8)
        bench.driver.release_event(bench.driver.record(bench.stream))
        assert np.array_equal(bench.read(address + 8, 4088), data[8:])
        assert current_context() == context

        with pytest.raises(InvalidArgumentError, match="pass device=0"):
            cuda.adopt_device(context, 1, None)
        for _ in range(2):
            borrowed = cuda.adopt_device(context, 0, None)
            stream, theirs = borrowed.create_stream(), borrowed.allocate(Kind.DEVICE, 64)
            borrowed.adopt_stream(stream)
            with pytest.raises(InvalidArgumentError, match="another context"):
                bench.driver.adopt_stream(stream)
            assert borrowed.query(theirs).kind is Kind.DEVICE
            assert bench.driver.query(theirs).kind is Kind.UNKNOWN
            borrowed.free(Kind.DEVICE, theirs)
            borrowed.destroy_stream(stream)
            borrowed.close()


def test_an_impossible_size_is_out_of_memory(bench):
    with pytest.raises(OutOfMemoryError):
        bench.driver.allocate(Kind.DEVICE, 1 << 46)


def test_pages_keep_their_bytes_when_they_move(bench):
    memory = bench.driver.virtual_memory
    size = memory.page_size
    base = memory.reserve(8 * size)
    pages = [memory.create_page(size) for _ in range(4)]
    memory.map(base, pages[:3], size)
    memory.map(base + 3 * size, pages[3:], size)
    data = noise(4 * size)
    # A copy across pages needs a current context, which a new thread lacks.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(bench.write, base, data).result()
    assert bench.driver.query(base + size + 1) == (Kind.DEVICE, base, 8 * size, "cuda:0", True)

    memory.unmap(base + 2 * size, 2, size)
    assert bench.driver.query(base + 3 * size).kind is Kind.UNKNOWN
    memory.map(base + 6 * size, [pages[3], pages[2]], size)
    assert np.array_equal(bench.read(base, 2 * size), data[: 2 * size])
    assert np.array_equal(bench.read(base + 6 * size, 2 * size), np.roll(data[2 * size :], size))

    memory.unmap(base, 2, size)
    memory.unmap(base + 6 * size, 2, size)
    for page in pages:
        memory.destroy_page(page)
    memory.release(base, 8 * size)


SPANS = [(0, MIB), (104, 4000), (104, 200_000), (6000, 400_000), (6000, 800_000), (400_000, 700_000)]


@pytest.mark.parametrize(("start", "end"), SPANS)
def test_copies_cross_the_edges_of_registrations(bench, patchwork, start, end):
    device, data = bench.allocate(Kind.DEVICE, MIB), noise(end - start)
    patchwork[start:end] = data
    bench.write(device, patchwork[start:end])
    patchwork[:] = 0
    bench.driver.copy(
        bench.stream, patchwork.ctypes.data + start, device, end - start, Direction.DEVICE_TO_HOST
    )
    bench.wait()
    assert np.array_equal(patchwork, np.pad(data, (start, MIB - end)))


# A fill is of memory whose kind is known, so one that starts in pageable memory must reach a pin of ours.
@pytest.mark.parametrize(
    ("patchwork", "start", "end"),
    [("ours", *span) for span in SPANS] + [("another library's", *span) for span in SPANS[1:-1]],
    indirect=["patchwork"],
)
def test_fills_cross_the_edges_of_registrations(bench, patchwork, start, end):
    bench.driver.fill(bench.stream, patchwork.ctypes.data + start, b"\1\2\3\4", end - start)
    bench.wait()
    assert np.array_equal(patchwork, np.pad(np.tile([1, 2, 3, 4], (end - start) // 4), (start, MIB - end)))


def test_only_virtual_memory_is_paged(bench):
    allocate_from_pool = ctypes.CDLL("libcuda.so.1").cuMemAllocAsync
    stream = ctypes.c_void_p(bench.stream)
    pooled = bench.driver.context.ask(ctypes.c_uint64, allocate_from_pool, ctypes.c_size_t(MIB), stream)
    bench.callback(bench.driver.free, Kind.DEVICE, pooled)
    bench.wait()
    addresses = pooled, bench.allocate(Kind.DEVICE, MIB), bench.mapped_page()
    assert [bench.driver.query(address).kind for address in addresses] == 3 * [Kind.DEVICE]
    assert [bench.driver.query(address).paged for address in addresses] == [False, False, True]


def test_pages_are_fit_for_rdma_where_the_device_is(bench):
    ipc = bench.driver.ipc
    shareable = ipc.allocate(Kind.DEVICE, ipc.granularity)
    bench.callback(ipc.free, shareable)
    expected = supports(0, DeviceAttribute.GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)
    assert is_rdma_capable(bench.mapped_page()) == is_rdma_capable(shareable) == expected


def test_a_stream_waits_for_another_contexts_event(bench):
    host, array = bench.pinned(64)
    with bench.foreign_context() as context:
        other = cuda.adopt_device(context, 0, None)
        assert other.traits.event_domain == bench.driver.traits.event_domain is not None
        stream = other.create_stream()
        other.fill(stream, host, b"\5", 64)
        event = other.record(stream)
        bench.driver.wait_event(bench.stream, event)
        bench.wait()
        assert (array == 5).all()
        other.release_event(event)
        other.destroy_stream(stream)
        other.close()


def test_a_read_only_mapping_can_be_registered(bench, tmp_path):
    data = noise(MIB)
    data.tofile(tmp_path / "data")
    array = np.memmap(tmp_path / "data", mode="r")
    bench.register(array.ctypes.data, MIB, array, read_only=True)
    assert bench.driver.query(array.ctypes.data).kind is Kind.HOST
    device = bench.allocate(Kind.DEVICE, MIB)
    bench.write(device, array)
    assert np.array_equal(bench.read(device, MIB), data)


@pytest.mark.parametrize(
    ("count", "nbytes", "unit"),
    [
        (1, 1, 1),
        (70_000, 3, 1),
        (513, 6, 2),
        (300, 100, 4),
        (77, 8200, 8),
        (1000, 512, 16),
        (3, MIB + 16, 16),
        pytest.param(66_000, 513, 1, marks=pytest.mark.slow),
    ],
)
def test_rows_are_gathered_and_scattered(bench, count, nbytes, unit):
    total = count + 5
    table = noise(total * nbytes).reshape(total, nbytes)
    device = bench.allocate(Kind.DEVICE, table.size)
    bench.write(device, table)
    rows = np.random.default_rng(count).permutation(total)[:count]
    # Offsets are signed, so they are taken from the middle.
    middle = total // 2 * nbytes
    offsets, offsets_array = bench.pinned(8 * count)
    offsets_array.view(np.int64)[:] = rows * nbytes - middle
    packed, packed_array = bench.pinned((count + 1) * nbytes)
    packed_array[:] = 0
    packed_rows = packed_array.reshape(-1, nbytes)

    bench.driver.row_kernel.copy(bench.stream, packed, 0, device + middle, offsets, count, nbytes, unit)
    bench.wait()
    assert np.array_equal(packed_rows[:-1], table[rows])
    assert not packed_rows[-1].any()

    packed_array ^= 0xFF
    table[rows] ^= 0xFF
    bench.driver.row_kernel.copy(bench.stream, device + middle, offsets, packed, 0, count, nbytes, unit)
    assert np.array_equal(bench.read(device, table.size), table.ravel())


EXPORTER = """
import os, socket, sys
from dnnl_mem.drivers import cuda
from dnnl_mem.drivers.base import Kind

driver = cuda.open_device("cuda:0", None)
address = driver.ipc.allocate(Kind.DEVICE, driver.ipc.granularity)
driver.fill(1, address, b"Z", driver.ipc.granularity)
driver.synchronize(1, None)
channel = socket.socket(fileno=int(sys.argv[1]))
socket.send_fds(channel, [b"."], [driver.ipc.export(address, 0)[1]])
channel.recv(1)
"""


def test_an_import_outlives_its_killed_exporter(bench):
    ipc = bench.driver.ipc
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", EXPORTER, str(theirs.fileno())]
    with ours, theirs, subprocess.Popen(command, pass_fds=[theirs.fileno()]) as exporter:
        try:
            theirs.close()
            _, (descriptor,), _, _ = socket.recv_fds(ours, 1, 1)
            address = ipc.open(Kind.DEVICE, ipc.granularity, b"", descriptor)
            os.close(descriptor)
        finally:
            exporter.kill()
    assert (bench.read(address, ipc.granularity) == ord("Z")).all()
    ipc.close(address)


def test_sharing_aliases_the_memory_and_leaks_no_descriptor(bench):
    ipc = bench.driver.ipc

    def share(value):
        address = ipc.allocate(Kind.DEVICE, ipc.granularity)
        payload, descriptor = ipc.export(address, 0)
        alias = ipc.open(Kind.DEVICE, ipc.granularity, payload, descriptor)
        os.close(descriptor)
        bench.driver.fill(bench.stream, address, bytes([value]), 8)
        assert (bench.read(alias, 8) == value).all()
        ipc.close(alias)
        ipc.free(address)
        return len(os.listdir("/proc/self/fd"))

    assert len({share(value) for value in range(30)}) == 1
