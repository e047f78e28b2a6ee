"""What only the fake libcuda can show: failures, held work, missing abilities and a second device."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers import cuda
from dnnl_mem.drivers.base import Direction, Kind, Walk
from dnnl_mem.drivers.cuda.bindings import DeviceAttribute, Status, load
from dnnl_mem.errors import (
    DeviceNotFoundError,
    DriverError,
    InvalidArgumentError,
    OutOfMemoryError,
    UnsupportedError,
)
from tests.backends.cuda.support import MIB, Bench, current_context, is_rdma_capable, noise
from tests.support import run_python

pytestmark = pytest.mark.rig("fake_cuda")


@pytest.fixture
def bench():
    with Bench("cuda:0") as bench:
        yield bench


@pytest.fixture
def peer():
    with Bench("cuda:1") as bench:
        yield bench


def test_listing_keeps_no_context(fake_cuda):
    live = fake_cuda.fake_live()
    assert [device.name for device in cuda.list_devices()] == ["cuda:0", "cuda:1"]
    assert fake_cuda.fake_live() == live


def test_hidden_devices_are_explained():
    code = "from dnnl_mem.drivers import cuda; cuda.list_devices()"
    last_line = run_python(code, env={"CUDA_VISIBLE_DEVICES": ""}).stderr.splitlines()[-1]
    assert "DeviceNotFoundError" in last_line
    assert "CUDA_VISIBLE_DEVICES" in last_line


def test_bad_contexts_are_refused(bench):
    with pytest.raises(InvalidArgumentError, match="null"):
        cuda.adopt_device(0, 0, None)
    with pytest.raises(InvalidArgumentError, match="no driver handle"):
        cuda.adopt_device(bench.driver.native.context, 0, 5)
    with pytest.raises(UnsupportedError, match="one device"):
        cuda.open_device("cuda:1", bench.driver)


@pytest.mark.parametrize(
    ("attribute", "lost"),
    [
        (DeviceAttribute.VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, {"virtual_memory", "ipc"}),
        (DeviceAttribute.HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, {"ipc"}),
        (DeviceAttribute.HOST_REGISTER_SUPPORTED, {"host_registration"}),
        (DeviceAttribute.CONCURRENT_MANAGED_ACCESS, set()),
    ],
)
def test_abilities_follow_the_device(fake_cuda, attribute, lost):
    fake_cuda.fake_lack(attribute)
    groups = {"virtual_memory", "ipc", "host_registration", "row_kernel", "strided_kernel", "copy_2d"}
    groups |= {"capture"}
    with Bench("cuda:0") as bench:
        driver = bench.driver
        assert driver.info.abilities == {name for name in groups if getattr(driver, name)} == groups - lost
        assert driver.traits.prefers_virtual_memory == ("virtual_memory" not in lost)
        assert driver.traits.shared_maps_directly == bool(lost)


def test_shared_memory_never_exceeds_the_card(bench):
    total = bench.driver.info.total_memory
    bench.allocate(Kind.DEVICE, total // 4)
    with pytest.raises(OutOfMemoryError, match="has free"):
        bench.allocate(Kind.SHARED, bench.driver.free_memory() + 1)
    bench.allocate(Kind.SHARED, total // 2 + 1)
    with pytest.raises(OutOfMemoryError, match="has free"):
        bench.allocate(Kind.SHARED, total // 2)


def test_timed_waits_give_up_on_held_work(bench, fake_cuda):
    driver, (address, array) = bench.driver, bench.pinned(64)
    fake_cuda.fake_hold(True)
    driver.fill(bench.stream, address, b"\1", 64)
    event = driver.record(bench.stream)
    for timeout in (0, 0.01):
        assert not driver.synchronize(bench.stream, timeout)
        assert not driver.synchronize_event(event, timeout)
    driver.release_event(event)
    assert not (array == 1).any()
    driver.synchronize_device()
    assert (array == 1).all()


@pytest.mark.parametrize("name", ["cuda:0", "cuda:1"])
def test_a_thread_without_a_context_fails_one_call_at_most(fake_cuda, name):
    with Bench(name) as bench, ThreadPoolExecutor(1) as thread:
        address = bench.allocate(Kind.DEVICE, 64)

        def work():
            for _ in range(10):
                bench.write(address, noise(64))
            return current_context()

        before = fake_cuda.fake_calls_without_context()
        left = thread.submit(work).result()
        assert fake_cuda.fake_calls_without_context() - before == 1
        assert left == (bench.driver.native.context if name == "cuda:0" else 0)


def test_the_default_stream_is_ours_while_another_device_is_current(bench, peer):
    address, data = bench.allocate(Kind.DEVICE, 64), noise(64)

    def work():
        load().cuCtxSetCurrent(peer.driver.native.context)
        bench.driver.copy(1, address, data.ctypes.data, 64, Direction.HOST_TO_DEVICE)
        assert bench.driver.synchronize(1, None)
        return current_context()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(work).result() == peer.driver.native.context
    assert np.array_equal(bench.read(address, 64), data)


def test_peers_reach_plain_memory_and_old_and_new_mappings(bench, peer, fake_cuda):
    ipc, data = peer.driver.ipc, noise(MIB)
    sources = [peer.allocate(Kind.DEVICE, MIB), ipc.allocate(Kind.DEVICE, ipc.granularity)]
    assert bench.driver.can_reach(peer.driver)
    sources.append(ipc.allocate(Kind.DEVICE, ipc.granularity))
    direct = fake_cuda.fake_peer_copies()
    for source in sources:
        target = bench.allocate(Kind.DEVICE, MIB)
        peer.write(source, data)
        bench.driver.copy(bench.stream, target, source, MIB, Direction.DEVICE_TO_DEVICE)
        assert np.array_equal(bench.read(target, MIB), data)
        assert bench.driver.query(source).device == "cuda:1"
    assert fake_cuda.fake_peer_copies() - direct == len(sources)
    for source in sources[1:]:
        ipc.free(source)
    with Bench("cuda:0") as again:
        assert again.driver.can_reach(peer.driver)
        assert again.driver.can_reach(bench.driver)


def test_too_many_peers_means_out_of_reach(bench, peer, fake_cuda):
    fake_cuda.fake_fail(b"cuCtxEnablePeerAccess", Status.TOO_MANY_PEERS, 0)
    assert not bench.driver.can_reach(peer.driver)


def test_a_registration_outlives_the_driver_that_made_it(bench, fake_cuda):
    array = np.frombuffer(mmap.mmap(-1, MIB), np.uint8)
    live = fake_cuda.fake_live()
    with Bench("cuda:1") as first:
        first.driver.host_registration.register(array.ctypes.data, MIB, False)
    assert fake_cuda.fake_live() == live + 2, "the registration and its context"
    bench.driver.host_registration.unregister(array.ctypes.data)
    assert fake_cuda.fake_live() == live


@pytest.mark.parametrize(("call", "after"), [(b"cuMemMap", 0), (b"cuMemMap", 2), (b"cuMemSetAccess", 0)])
def test_a_failed_map_maps_nothing(bench, fake_cuda, call, after):
    memory = bench.driver.virtual_memory
    size = memory.page_size
    base, pages = memory.reserve(3 * size), [memory.create_page(size) for _ in range(3)]
    fake_cuda.fake_fail(call, Status.OUT_OF_MEMORY, after)
    with pytest.raises(OutOfMemoryError, match=call.decode()):
        memory.map(base, pages, size)
    assert bench.driver.query(base).kind is Kind.UNKNOWN
    memory.release(base, 3 * size)
    for page in pages:
        memory.destroy_page(page)


ACTIONS = {
    "cuDeviceGetName": lambda bench, address: cuda.open_device("cuda:0", None),
    "cuMemAlloc_v2": lambda bench, address: bench.allocate(Kind.DEVICE, 64),
    "cuMemcpyAsync": lambda bench, address: bench.write(address, noise(64)),
    "cuMemcpy2DAsync_v2": lambda bench, address: bench.driver.copy_2d.copy(
        bench.stream, address, 8, address + 32, 4, 4, 2, Direction.DEVICE_TO_DEVICE
    ),
    "cuLaunchKernel": lambda bench, address: bench.driver.strided_kernel.fill(
        bench.stream, address, b"a", Walk(8, (), (), ())
    ),
    "cuMemsetD16Async": lambda bench, address: bench.driver.fill(bench.stream, address, b"ab", 64),
    "cuStreamQuery": lambda bench, address: bench.driver.synchronize(bench.stream, 1.0),
    "cuStreamSynchronize": lambda bench, address: bench.driver.synchronize(bench.stream, None),
    "cuMemHostRegister_v2": lambda bench, address: bench.register(ctypes.addressof(BUFFER), 64, BUFFER),
    **dict.fromkeys(
        ["cuMemCreate", "cuMemAddressReserve", "cuMemMap", "cuMemSetAccess"],
        lambda bench, address: bench.driver.ipc.allocate(Kind.DEVICE, 2 * MIB),
    ),
}
BUFFER = ctypes.create_string_buffer(64)


@pytest.mark.parametrize("call", ACTIONS)
def test_a_failure_names_its_call_and_leaks_nothing(bench, fake_cuda, call):
    address = bench.allocate(Kind.DEVICE, 64)
    live = fake_cuda.fake_live()
    fake_cuda.fake_fail(call.encode(), Status.OPERATING_SYSTEM, 0)
    with pytest.raises(DriverError) as caught:
        ACTIONS[call](bench, address)
    assert (caught.type, caught.value.call, caught.value.code) == (DriverError, call, 304)
    assert fake_cuda.fake_live() == live


@pytest.mark.parametrize("call", ["cuMemUnmap", "cuMemRelease", "cuMemAddressFree"])
def test_a_failed_free_of_shareable_memory_can_be_repeated(bench, fake_cuda, call):
    ipc, live = bench.driver.ipc, fake_cuda.fake_live()
    address = ipc.allocate(Kind.DEVICE, ipc.granularity)
    fake_cuda.fake_fail(call.encode(), Status.OPERATING_SYSTEM, 0)
    with pytest.raises(DriverError, match=call):
        ipc.free(address)
    ipc.free(address)
    assert fake_cuda.fake_live() == live


@pytest.mark.parametrize("call", ["cuMemUnmap", "cuMemHostUnregister", "cuMemFree_v2"])
def test_a_refused_release_changes_nothing_and_can_be_repeated(bench, peer, fake_cuda, call):
    driver, memory, live = bench.driver, bench.driver.virtual_memory, fake_cuda.fake_live()
    size, half = memory.page_size, driver.info.total_memory // 2 + 1
    address, page, shared = memory.reserve(size), memory.create_page(size), driver.allocate(Kind.SHARED, half)
    # The peer is refused at first, so that only the table of mappings can let it in later.
    fake_cuda.fake_fail(b"cuMemSetAccess", Status.TOO_MANY_PEERS, 1)
    memory.map(address, [page], size)
    driver.host_registration.register(ctypes.addressof(BUFFER), 64, False)
    releases = {
        "cuMemUnmap": lambda: memory.unmap(address, 1, size),
        "cuMemHostUnregister": lambda: driver.host_registration.unregister(ctypes.addressof(BUFFER)),
        "cuMemFree_v2": lambda: driver.free(Kind.SHARED, shared),
    }
    fake_cuda.fake_fail(call.encode(), Status.OPERATING_SYSTEM, 0)
    with pytest.raises(DriverError, match=call):
        releases[call]()

    with pytest.raises(OutOfMemoryError):
        driver.allocate(Kind.SHARED, half)
    assert peer.driver.can_reach(driver)
    bench.write(address, noise(64))
    assert np.array_equal(peer.read(address, 64), noise(64))
    for release in releases.values():
        release()
    memory.destroy_page(page)
    memory.release(address, size)
    assert fake_cuda.fake_live() == live


def test_a_peer_that_a_framework_enables_reaches_our_pages(bench, peer):
    address, theirs = bench.mapped_page(), peer.driver.context
    theirs.attempt(theirs.cuda.cuCtxEnablePeerAccess, bench.driver.context.handle, 0)
    bench.write(address, noise(64))
    assert np.array_equal(peer.read(address, 64), noise(64))


def test_a_device_without_rdma_still_has_pages(fake_cuda):
    fake_cuda.fake_lack(DeviceAttribute.GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)
    with Bench("cuda:0") as bench:
        assert not is_rdma_capable(bench.mapped_page())


@pytest.fixture
def old_wsl2(fake_cuda):
    """https://github.com/pytorch/pytorch/issues/192330"""
    fake_cuda.fake_break_rdma(True)
    yield
    fake_cuda.fake_break_rdma(False)


@pytest.mark.usefixtures("old_wsl2")
@pytest.mark.parametrize("options", [{}, {"max_nbytes": 64 * MIB}, {"shareable": True}], ids=str)
def test_a_driver_that_only_claims_rdma_still_has_pages(options):
    with dm.Engine("cuda:0") as engine:
        view = engine.allocate(5 * MIB, **options).view(np.uint8)
        engine.service_stream.copy(view, noise(5 * MIB))
        assert np.array_equal(view.download(), noise(5 * MIB))
        assert not is_rdma_capable(view.data_handle)


@pytest.mark.usefixtures("old_wsl2")
def test_a_full_device_leaves_the_question_of_rdma_open(bench, fake_cuda):
    fake_cuda.fake_fail(b"cuMemSetAccess", Status.OUT_OF_MEMORY, 0)
    with pytest.raises(OutOfMemoryError):
        bench.driver.virtual_memory.create_page(2 * MIB)
    assert not is_rdma_capable(bench.mapped_page())


def test_the_toolkits_stub_is_named(fake_cuda):
    fake_cuda.fake_fail(b"cuInit", Status.STUB_LIBRARY, 0)
    with pytest.raises(DeviceNotFoundError, match=r"toolkit's stub.*LD_LIBRARY_PATH"):
        cuda.list_devices()


def test_no_first_launch_and_no_further_driver_waits_for_other_work(bench, fake_cuda):
    address, busy = bench.allocate(Kind.DEVICE, 64), bench.create_stream()
    bench.driver.fill(busy, address + 63, b"a", 1)
    stalls = fake_cuda.fake_stalls()
    second = cuda.open_device("cuda:0", None)
    for driver in (bench.driver, second):
        driver.strided_kernel.fill(bench.stream, address, b"b", Walk(1, (4,), (2,), (0,)))
        driver.row_kernel.copy(bench.stream, address + 8, 0, address, 0, 2, 4, 4)
    second.close()
    bench.driver.strided_kernel.copy(bench.stream, address + 16, address + 8, Walk(1, (4,), (1,), (2,)))
    assert fake_cuda.fake_stalls() == stalls
    assert bench.read(address + 16, 4).tobytes() == b"bbbb"
    bench.driver.synchronize(busy, None)


@pytest.mark.parametrize(
    ("status", "recovers"),
    [
        (Status.JIT_COMPILER_NOT_FOUND, False),
        (Status.UNSUPPORTED_PTX_VERSION, False),
        (Status.OPERATING_SYSTEM, False),
        (Status.OUT_OF_MEMORY, True),
    ],
)
def test_a_failure_to_load_the_kernels_is_remembered_unless_memory_ran_out(
    bench, fake_cuda, status, recovers
):
    with bench.foreign_context() as context:
        fake_cuda.fake_fail(b"cuModuleLoadData", status, 0)
        driver = cuda.adopt_device(context, 0, None)
        assert driver.row_kernel.is_ready() == driver.strided_kernel.is_ready() == recovers
        driver.close()


def test_a_lost_device_raises_and_still_cleans_up():
    result = run_python(
        f"""
        import ctypes, pytest
        from dnnl_mem.drivers.base import Kind
        from dnnl_mem.errors import DeviceLostError
        from tests.backends.cuda.support import Bench, noise

        with Bench("cuda:0") as bench:
            address = bench.allocate(Kind.DEVICE, 64)
            bench.driver.release_event(bench.driver.record(bench.stream))
            ctypes.CDLL("libcuda.so.1").fake_lose(0, {Status.ILLEGAL_ADDRESS})
            pytest.raises(DeviceLostError, bench.wait)
            pytest.raises(DeviceLostError, bench.write, address, noise(64))
            pytest.raises(DeviceLostError, bench.allocate, Kind.HOST, 64)
        """
    )
    assert (result.returncode, result.stderr) == (0, "")
