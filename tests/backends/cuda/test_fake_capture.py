"""What the fake alone can show of capture: violations, counters, and where it is stricter than CUDA."""

import ctypes
from ctypes import byref, c_float, c_int, c_void_p

import pytest

from dnnl_mem import Engine
from tests.backends.cuda.graphs import NON_BLOCKING, Status
from tests.backends.cuda.lab import NONE, SIZE, Lab
from tests.backends.cuda.support import Bench
from tests.support import run_python

pytestmark = pytest.mark.rig("fake_cuda")

# Each is refused before the fake looks at its arguments.
UNSAFE = """
    cuMemAlloc_v2 cuMemAllocManaged cuMemAdvise cuMemFree_v2 cuMemGetInfo_v2 cuMemHostAlloc cuMemFreeHost
    cuMemHostRegister_v2 cuMemHostUnregister cuMemAddressReserve cuMemAddressFree cuMemCreate cuMemRelease
    cuMemMap cuMemUnmap cuMemSetAccess cuMemExportToShareableHandle cuMemImportFromShareableHandle
    cuModuleLoadData cuModuleGetFunction cuModuleUnload cuCtxEnablePeerAccess cuCtxDisablePeerAccess
"""


@pytest.fixture
def lab():
    with Engine("cuda:0") as engine, Lab(engine) as lab:
        yield lab


def test_each_unsafe_call_is_named_when_it_invalidates_a_capture(lab, capfd):
    calls = [(name, *[0] * 5) for name in UNSAFE.split()]
    for name, *args in [*calls, ("cuStreamDestroy_v2", lab.side), ("cuDevicePrimaryCtxRetain", None, 1)]:
        with lab.doomed(lab.origin):
            assert lab.call(name, *args) == Status.UNSUPPORTED
        assert f"{name} invalidated capture" in capfd.readouterr().err


def test_a_fork_that_does_nothing_must_be_joined(lab):
    with lab.doomed(lab.origin, status=Status.UNJOINED):
        lab.follow(lab.side, lab.origin)


def test_a_capture_cannot_wait_for_outside_work_that_has_ended(lab):
    event = lab.record(lab.origin)
    lab.check("cuEventSynchronize", event)
    with lab.doomed(lab.origin):
        assert lab.wait(lab.origin, event) == Status.ISOLATION


def test_a_capture_does_not_end_on_a_fork(lab):
    with lab.doomed(lab.origin):
        lab.follow(lab.side, lab.origin)
        assert lab.call("cuStreamEndCapture", lab.side, byref(c_void_p())) == Status.UNMATCHED


def test_destroying_a_captured_stream_ruins_the_capture(lab):
    fork, origin = lab.create("cuStreamCreate", 1), lab.create("cuStreamCreate", 1)
    with lab.doomed(lab.origin, "relaxed"):
        lab.follow(fork, lab.origin)
        lab.follow(lab.origin, fork)
        lab.check("cuStreamDestroy_v2", fork)
    lab.check("cuStreamBeginCapture_v2", origin, 0)
    lab.follow(lab.side, origin)
    lab.check("cuStreamDestroy_v2", origin)
    assert lab.state(lab.side) == NONE


def test_a_missing_wait_between_branches_gives_wrong_bytes(lab):
    source, target = lab.device(), lab.device()
    with lab.capture(lab.origin) as graph:
        lab.follow(lab.side, lab.origin)
        lab.fill(lab.side, source, 1)
        lab.copy(lab.origin, target, source)
        lab.follow(lab.origin, lab.side)
    graph.replay(lab.origin)
    assert (lab.read(source), lab.read(target)) == (1, 0)


def test_a_replay_in_flight_keeps_a_user_object(lab, fake_cuda):
    with lab.capture(lab.origin) as graph:
        _, died = lab.attach_user_object(lab.origin)
    graph.replay(lab.origin)
    graph.close()
    fake_cuda.fake_await_destructors()
    assert not died.is_set()
    lab.check("cuStreamSynchronize", lab.origin)
    fake_cuda.fake_await_destructors()
    assert died.is_set()


def test_a_time_needs_events_that_are_done_and_not_captured(lab):
    start, end = lab.record(lab.origin, timing=True), lab.record(lab.origin, timing=True)
    elapsed = ("cuEventElapsedTime", byref(c_float()), start, end)
    assert lab.call(*elapsed) == Status.NOT_READY
    with lab.doomed(lab.origin, "relaxed"):
        lab.check("cuEventRecord", end, lab.origin)
        assert lab.call(*elapsed) == Status.CAPTURED_EVENT


def test_both_versions_of_the_capture_info_give_the_last_node(lab):
    address, count, state = lab.device(), ctypes.c_size_t(9), c_int()
    with lab.capture(lab.origin):
        lab.check("cuStreamGetCaptureInfo_v2", lab.origin, byref(state), *[None] * 3, byref(count))
        assert count.value == 0
        lab.fill(lab.origin, address, 1)
        lab.check("cuStreamGetCaptureInfo_v3", lab.origin, byref(state), *[None] * 4, byref(count))
        assert count.value == 1


def test_waits_for_the_device_are_counted(lab, fake_cuda):
    before = fake_cuda.fake_device_waits()
    lab.check("cuStreamSynchronize", lab.origin)
    lab.check("cuCtxSynchronize")
    assert fake_cuda.fake_device_waits() == before + 1


def test_our_own_streams_are_not_tied_to_the_legacy_stream(lab):
    flags = c_int()
    with Bench("cuda:0") as bench:
        lab.check("cuStreamGetFlags", bench.stream, byref(flags))
    assert flags.value == NON_BLOCKING


def test_a_replay_that_outlives_what_it_uses_is_a_violation():
    """In a child, since a violation fails any test that it happens in."""
    result = run_python(f"""
        import ctypes, mmap, sys
        from dnnl_mem import Engine
        from tests.backends.cuda.lab import Lab
        from tests.backends.cuda.support import Bench

        def replay(name, queue, spoil):
            with lab.capture(lab.origin) as graph:
                queue()
            spoil()
            print(name, end=": ", file=sys.stderr, flush=True)
            graph.replay(lab.origin)
            lab.check("cuStreamSynchronize", lab.origin)
            print(file=sys.stderr, flush=True)

        with Engine("cuda:0") as engine, Lab(engine) as lab:
            kept = lab.device()
            def fill():
                lab.fill(lab.origin, address, 1)

            address = lab.create("cuMemAlloc_v2", {SIZE})
            replay("kept", fill, lambda: None)
            replay("freed", fill, lambda: lab.check("cuMemFree_v2", address))

            with Bench("cuda:0") as bench:
                address = bench.mapped_page()
                replay("unmapped", fill, bench.close)

            host = mmap.mmap(-1, 4096)
            address = ctypes.addressof(ctypes.c_char.from_buffer(host))
            def register():
                lab.check("cuMemHostRegister_v2", address, 4096, 1)
            def unregister():
                lab.check("cuMemHostUnregister", address)

            register()
            replay("replaced", fill, lambda: (unregister(), register()))
            unregister()
            replay("pageable", lambda: lab.copy(lab.origin, kept, address), host.close)

            module, function = lab.load_kernel()
            def launch():
                lab.kernel_copy(lab.origin, function, kept, kept)

            replay("unloaded", launch, lambda: lab.check("cuModuleUnload", module))
    """)
    assert result.returncode == 0, result.stderr
    caught = [line.split(":")[0] for line in result.stderr.splitlines() if "violation: a replay" in line]
    assert caught == ["freed", "unmapped", "replaced", "pageable", "unloaded"]
