"""Our SPIR-V kernels and their launches.

As `opencl_cpu`, which `make test-dpctl` runs, the tests execute the shipped bytes. The fake and the `xe`
rigs execute the kernels' source.
"""

import functools
import hashlib
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dnnl_mem.drivers.base import Kind, Walk
from dnnl_mem.drivers.level_zero import launches
from dnnl_mem.drivers.level_zero.api import Result
from dnnl_mem.errors import DriverError, UnsupportedError
from tests.backends import strided_cases
from tests.backends.level_zero.host_kernels import KERNELS
from tests.backends.level_zero.intel_report import launches_of, output_of, without_hardware
from tests.backends.level_zero.opencl import OpenClBench, OpenClModule
from tests.backends.level_zero.support import GIB, MIB, Bench, foreign_list

executed = pytest.mark.rig("opencl_cpu", "fake_level_zero", "xe_discrete")
executed_in_place = pytest.mark.rig("opencl_cpu", "fake_level_zero")
on_the_fake = pytest.mark.rig("fake_level_zero")
ALL_KERNELS = {"transpose", *(f"{verb}_{size}_axes" for verb in ("copy", "fill") for size in ("few", "many"))}
EVERY_OTHER_BYTE = Walk(1, (4,), (2,), (1,))

opencl_module = functools.cache(OpenClModule)


@pytest.fixture
def bench(request):
    if os.environ["DNNL_MEM_TEST_RIG"] == "opencl_cpu":
        return OpenClBench(opencl_module())
    return Bench.open(request.getfixturevalue("stack"))


def put(bench, array, kind=Kind.DEVICE):
    address = bench.allocate(kind, array.nbytes)
    bench.write(address, array.tobytes())
    return address


def check_cases(bench, cases):
    kernel = bench.driver.strided_kernel
    dst = bench.allocate(Kind.DEVICE, max(case.dst_nbytes for case in cases))
    src = bench.allocate(Kind.HOST, max(case.src_nbytes for case in cases))
    for case in cases:
        before, source = case.buffers()
        bench.write(dst, before.tobytes())
        bench.write(src, source.tobytes())
        kernel.copy(bench.stream, dst + case.dst_offset, src + case.src_offset, case.walk)
        correct = bench.read(dst, case.dst_nbytes) == case.copied(before, source).tobytes()
        assert correct, case
        for pattern in case.patterns():
            kernel.fill(bench.stream, dst + case.dst_offset, pattern, case.walk)
            correct = bench.read(dst, case.dst_nbytes) == case.filled(before, pattern).tobytes()
            assert correct, (case, pattern)


def test_the_shipped_spirv_is_not_stale():
    recorded = dict(line.split()[::-1] for line in (KERNELS / "copies.sha256").read_text().splitlines())
    present = {
        name: hashlib.sha256((KERNELS / name).read_bytes()).hexdigest()
        for name in ("copies.cl", "copies.spv")
    }
    assert recorded == present, "run `make kernels-level-zero`"


def test_the_cases_reach_every_kernel_in_one_launch_each():
    used = set()
    for case in strided_cases.cases():
        (copy,) = launches.copy(case.dst_offset, case.src_offset, case.walk)
        (fill,) = launches.fill(case.dst_offset, b"x", case.walk)
        used |= {copy.kernel, fill.kernel}
    assert used == ALL_KERNELS


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("shape", [(8192, 8192), (3, 5000), (5000, 3)])
def test_a_transpose_is_tiled(shape, itemsize):
    walk = Walk(itemsize, shape, (shape[1] * itemsize, itemsize), (itemsize, shape[0] * itemsize))
    assert [launch.kernel for launch in launches.copy(0, 0, walk)] == ["transpose"]


def test_launches_grow_with_the_bytes_and_not_with_the_runs():
    assert len(launches.copy(0, 0, Walk(1, (GIB, 5), (16, 2), (1, GIB)))) == 6
    assert len(launches.fill(1, b"ab", Walk(6 * GIB, (), (), ()))) == 6


@executed
def test_strided_copies_and_fills_equal_numpys(bench):
    check_cases(bench, strided_cases.cases())


@executed_in_place
def test_a_walk_that_takes_several_launches(bench, monkeypatch):
    monkeypatch.setattr(launches, "_UNITS_PER_LAUNCH", 1001)
    monkeypatch.setattr(launches, "_plan", launches._plan.__wrapped__)
    long_runs = strided_cases.case(np.empty((2, 4112), np.uint8)[:, :4096], np.empty((2, 4096), np.uint8), 1)
    check_cases(bench, [long_runs, *strided_cases.cases()[::9]])


@executed
@pytest.mark.parametrize(("skew", "nbytes"), [(0, 16), (1, 16), (3, 40000), (8, 4096)])
def test_a_fill_with_no_axes(bench, skew, nbytes):
    address, pattern = put(bench, np.zeros(nbytes + 16, np.uint8)), bytes(range(1, 17))
    bench.driver.strided_kernel.fill(bench.stream, address + skew, pattern, Walk(nbytes, (), (), ()))
    assert bench.read(address, nbytes + 16) == bytes(skew) + pattern * (nbytes // 16) + bytes(16 - skew)


@executed_in_place
@pytest.mark.parametrize("how", ["direct", "tiled", "rows"])
def test_offsets_reach_past_4_gib_in_both_directions(bench, how):
    count, step = 17, 300 * MIB
    data = np.random.default_rng(0).integers(0, 256, (count, 64), np.uint8)
    far, near = bench.allocate(Kind.DEVICE, count * step), put(bench, data)
    last, strided = far + (count - 1) * step, bench.driver.strided_kernel
    if how == "direct":
        strided.copy(bench.stream, far, near, Walk(64, (count,), (step,), (64,)))
        strided.copy(bench.stream, near, last, Walk(64, (count,), (64,), (-step,)))
        spread, gathered = data, data[::-1]
    elif how == "tiled":
        strided.copy(bench.stream, far, near, Walk(1, (count, 64), (step, 1), (1, count)))
        strided.copy(bench.stream, near, last, Walk(1, (64, count), (count, 1), (1, -step)))
        spread = data.reshape(64, count).T
        gathered = spread[::-1].T
    else:
        forward, back = (put(bench, np.arange(count) * each, Kind.HOST) for each in (step, -step))
        bench.driver.row_kernel.copy(bench.stream, far, forward, near, 0, count, 64, 16)
        bench.driver.row_kernel.copy(bench.stream, near, 0, last, back, count, 64, 16)
        spread, gathered = data, data[::-1]
    assert [bench.read(far + row * step, 64) for row in range(count)] == [row.tobytes() for row in spread]
    assert bench.read(near, data.nbytes) == gathered.tobytes()


@executed
@pytest.mark.parametrize(
    ("count", "nbytes", "unit"),
    [
        (1, 1, 1),
        (700, 3, 1),
        (300, 6, 2),
        (1000, 4, 4),
        (90, 200, 8),
        (37, 1024, 1),
        (5, 16400, 16),
        (3, 5001, 1),
    ],
)
def test_rows_equal_numpys(bench, count, nbytes, unit):
    rng = np.random.default_rng(count)
    for listed in ((True, False), (False, True), (True, True), (False, False)):
        # A listed side has gaps, and its base lies in the middle, so that some offsets are negative.
        arrays = [rng.integers(0, 256, (2 * count, nbytes + unit * each), np.uint8) for each in listed]
        picks = [rng.permutation(2 * count)[:count] if each else np.arange(count) for each in listed]
        addresses, arguments = [put(bench, array) for array in arrays], []
        for address, array, rows, each in zip(addresses, arrays, picks, listed, strict=True):
            table = put(bench, (rows - count) * array.strides[0], Kind.HOST) if each else 0
            arguments += [address + each * count * array.strides[0], table]
        bench.driver.row_kernel.copy(bench.stream, *arguments, count, nbytes, unit)
        arrays[0][picks[0], :nbytes] = arrays[1][picks[1], :nbytes]
        correct = bench.read(addresses[0], arrays[0].nbytes) == arrays[0].tobytes()
        assert correct, listed


@without_hardware
@pytest.mark.parametrize("product", ["pvc", "dg2", "bmg"])
def test_intels_compiler_builds_every_kernel_and_its_driver_launches_them(product):
    code = """
        from dnnl_mem.drivers.base import Walk
        bench = Bench.open(stack)
        strided, dst, src = bench.driver.strided_kernel, *(bench.allocate(Kind.DEVICE, MIB) for _ in "ab")
        assert strided.is_ready()
        deep = tuple(3**power for power in range(8))
        tiled = Walk(1, (64, 64), (64, 1), (1, 64))
        for walk in Walk(4, (9,), (8,), (4,)), Walk(1, (2,) * 8, deep[::-1], deep), tiled:
            strided.copy(bench.stream, dst, src, walk)
            strided.fill(bench.stream, dst, b"x", walk)
        bench.driver.row_kernel.copy(bench.stream, dst, 0, src, 0, 8, 64, 16)
    """
    assert {launch.kernel for launch in launches_of(code, product)} == {*ALL_KERNELS, "copy_rows"}


@pytest.mark.rig("xe_old_loader", "fake_level_zero_old")
def test_without_a_compiler_the_kernels_say_so_once(bench, caplog):
    driver, address = bench.driver, bench.allocate(Kind.DEVICE, 16)
    with caplog.at_level(logging.INFO, "dnnl_mem"):
        assert not any(kernel.is_ready() for kernel in 3 * (driver.strided_kernel, driver.row_kernel))
    (message,) = caplog.messages
    assert "libigc2" in message
    with pytest.raises(UnsupportedError, match="no compiler"):
        driver.strided_kernel.fill(bench.stream, address, b"x", EVERY_OTHER_BYTE)


@without_hardware
def test_intels_driver_without_its_compiler_is_recognised():
    code = """
        import logging, sys
        logging.basicConfig(stream=sys.stdout, level=logging.INFO)
        assert not Bench.open(stack).driver.strided_kernel.is_ready()
    """
    assert "libigc2" in output_of(code, "dg2")


@on_the_fake
def test_a_failed_build_is_remembered_with_its_log(bench, fake, caplog):
    with fake.failing_builds(), caplog.at_level(logging.INFO, "dnnl_mem"):
        assert not bench.driver.strided_kernel.is_ready()
    assert not bench.driver.row_kernel.is_ready()
    assert "unsupported SPIR-V" in caplog.text
    assert "build_log" not in fake.live()


@on_the_fake
def test_a_build_that_ran_out_of_memory_is_tried_again_and_then_shared(stack, bench, fake):
    fake.fail("zeModuleCreate", Result.ERROR_OUT_OF_DEVICE_MEMORY)
    assert not bench.driver.strided_kernel.is_ready()
    assert bench.driver.strided_kernel.is_ready()
    assert Bench.open(stack).driver.row_kernel.is_ready()
    assert fake.live()["module"] == 1
    assert Bench.open(stack, "level_zero:1").driver.row_kernel.is_ready()
    assert fake.live()["module"] == 2


@on_the_fake
@pytest.mark.parametrize(
    "function",
    ["zeKernelCreate", "zeKernelSetGroupSize", "zeKernelSetArgumentValue", "zeCommandListAppendLaunchKernel"],
)
def test_a_failed_launch_can_be_repeated(bench, fake, function):
    address = put(bench, np.zeros(8, np.uint8))
    fake.fail(function)
    with pytest.raises(DriverError, match=function):
        bench.driver.strided_kernel.fill(bench.stream, address, b"x", EVERY_OTHER_BYTE)
    bench.driver.strided_kernel.fill(bench.stream, address, b"y", EVERY_OTHER_BYTE)
    assert bench.read(address, 8) == b"y\0" * 4


@on_the_fake
def test_a_launch_keeps_its_arguments_when_another_comes_between_any_two_lines(bench, fake):
    fill, address = bench.driver.strided_kernel.fill, put(bench, np.zeros(8, np.uint8))

    def finalizer(frame, event, argument):
        fill(bench.stream, address + 1, b"b", EVERY_OTHER_BYTE)
        return finalizer

    previous = sys.gettrace()
    sys.settrace(finalizer)
    try:
        fill(bench.stream, address, b"a", EVERY_OTHER_BYTE)
    finally:
        sys.settrace(previous)
    assert bench.read(address, 8) == b"ab" * 4
    assert fake.live()["kernel"] == 2


@on_the_fake
def test_a_launch_on_a_peers_list_is_made_in_its_order(stack, bench):
    address, peer = put(bench, np.zeros(8, np.uint8)), Bench.open(stack, "level_zero:1").driver
    borrowed = foreign_list(bench, peer.native.device, ordinal=1)
    bench.driver.adopt_stream(borrowed)
    bench.driver.strided_kernel.fill(borrowed, address, b"p", EVERY_OTHER_BYTE)
    assert bench.driver.synchronize(borrowed, None)
    bench.driver.disown_stream(borrowed)
    assert bench.read(address, 8) == b"p\0" * 4


@on_the_fake
def test_threads_launch_at_once(bench):
    address = put(bench, np.zeros(800, np.uint8))

    def work(first):
        for index in range(first, 100, 4):
            bench.driver.strided_kernel.fill(
                bench.stream, address + 8 * index, bytes([index]), EVERY_OTHER_BYTE
            )

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert bench.read(address, 800) == b"".join(bytes([index, 0]) * 4 for index in range(100))
