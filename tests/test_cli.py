"""The `dnnl-mem` command."""

import json
import logging
import os
import pty
import signal
import subprocess
import sys

import pytest

import dnnl_mem as dm
from dnnl_mem.cli import bench, info, layout_trips, main
from dnnl_mem.drivers import sim as sim_backend
from dnnl_mem.drivers.base import Allocation, Direction
from dnnl_mem.drivers.level_zero import settings
from dnnl_mem.drivers.registry import BACKENDS
from dnnl_mem.drivers.sim.driver import SimDriver
from dnnl_mem.testing import SimulatedDevice
from tests.support import ROOT, run_python

COMMAND = [sys.executable, "-m", "dnnl_mem"]


@pytest.fixture
def call(capsys):
    """Run the command in this process, and return its exit code, stdout and stderr."""
    return lambda *arguments: (main(arguments), *capsys.readouterr())


@pytest.fixture
def as_sim(monkeypatch):
    """Make the name `sim` open a device of the test's own."""

    def install(device):
        monkeypatch.setattr(sim_backend, "open_device", lambda *_: sim_backend.connect(device))
        return device

    return install


@pytest.fixture(autouse=True)
def _less_than_huge(monkeypatch):
    monkeypatch.setattr(layout_trips, "HUGE", 4 << 20)


def verdicts(call, status):
    code, out, _ = call("check", "sim", "--json")
    report = json.loads(out)
    assert (code, report["passed"]) == (status, status == 0)
    assert report["checks"][-1]["name"] == "release"
    return {check["name"]: check for check in report["checks"]}


def failures(call):
    return {name: check["detail"] for name, check in verdicts(call, 1).items() if check["status"] == "failed"}


def test_help_and_version(call):
    assert call("--version") == (0, f"dnnl-mem {dm.__version__}\n", "")
    status, out, _ = call("--help")
    assert status == 0
    assert all(word in out for word in ("info", "check", "bench", "--json", "exit codes"))
    assert "DNNL_MEM_DEVICE" in call("check", "--help")[1]


def test_info_accounts_for_every_backend(call):
    status, out, err = call("--json", "info")
    report = json.loads(out)
    assert (status, err) == (0, "")
    assert [device["name"] for device in report["devices"]] == [*(d.name for d in dm.devices()), "sim:0"]
    assert {device["backend"] for device in report["devices"]} ^ set(report["missing"]) == set(BACKENDS)
    assert "virtual_memory" in report["devices"][-1]["abilities"]
    text = call("info")[1]
    assert all(f"{backend}: not available" in text for backend in report["missing"])
    assert "host, device, shared" in text


def test_the_command_knows_the_backends_and_their_variables():
    assert info.BACKENDS == tuple(BACKENDS)
    assert info._VENDOR_PREFIXES == {"level_zero": settings.PREFIXES}


def test_the_json_has_the_keys_that_scripts_read(call, monkeypatch):
    def assert_has(found, **types):
        assert {key: type(found.get(key)) for key in types} == types

    monkeypatch.setattr(bench, "SIZES", (4096,))
    lines = ("info", "check sim", "bench sim")
    listed, checked, timed = reports = [json.loads(call(*line.split(), "--json")[1]) for line in lines]
    for report in reports:
        assert_has(report, version=str, python=str, numpy=str, platform=str, variables=dict)
    for device in (listed["devices"][-1], checked["device"], timed["device"]):
        assert_has(device, name=str, backend=str, product=str, driver_version=str, kinds=list, abilities=list)
        assert_has(device, total_memory=int, max_allocation=int, page_size=int)
    assert_has(listed, missing=dict)
    assert_has(checked, passed=bool)
    assert_has(checked["checks"][0], name=str, status=str, seconds=float, detail=str)
    assert_has(timed["results"][0], job=str, nbytes=int, seconds=float, driver_seconds=float, ratio=float)


@pytest.mark.parametrize(
    ("arguments", "variables", "status", "complaint"),
    [
        ([], {}, 2, "usage"),
        (["chekc"], {}, 2, "invalid choice"),
        (["info", "cpu"], {}, 2, "unrecognized"),
        (["check", "gpu"], {}, 2, "names no device"),
        (["check", ""], {}, 2, "names no device"),
        (["bench", "cpu:7"], {}, 3, "there is no cpu:7"),
        (["check", "ascend:99"], {}, 3, "scend"),
        (["check"], {"DNNL_MEM_DEVICE": "tpu"}, 2, "DNNL_MEM_DEVICE"),
        (["check", "cpu"], {"DNNL_MEM_POOL": ";lots"}, 2, "DNNL_MEM_POOL"),
    ],
)
def test_bad_input_gets_a_message_and_its_exit_code(
    call, monkeypatch, arguments, variables, status, complaint
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    code, out, err = call(*arguments)
    assert (code, out) == (status, "")
    assert complaint in err


def test_with_json_an_error_is_json_too(call):
    status, out, _ = call("check", "cpu:7", "--json")
    assert status == 3
    assert "there is no cpu:7" in json.loads(out)["error"]


def test_a_variable_cannot_steer_the_terminal(call, monkeypatch):
    monkeypatch.setenv("DNNL_MEM_NOTE", "\x1b[2J\npassed \udc80")
    assert "DNNL_MEM_NOTE=\\x1b[2J\\npassed \\udc80\n" in call("info")[1]


def test_the_report_is_on_stdout_and_progress_on_stderr(call, monkeypatch):
    monkeypatch.setenv("DNNL_MEM_DEVICE", "cpu")
    status, out, err = call("check")
    assert status == 0
    assert all(text in out for text in (dm.__version__, "NumPy", "DNNL_MEM_DEVICE=cpu", "cpu:0", "0 failed"))
    assert err.startswith("[1/")
    assert "[1/" not in out


def test_the_check_uses_every_ability_and_little_shared_memory(call, as_sim):
    device = as_sim(SimulatedDevice())
    assert {check["status"] for check in verdicts(call, 0).values()} == {"passed"}
    assert all(device.calls[name] for name in ("map", "unmap", "register", "export_ipc", "wait_event"))
    assert 0 < device.peak_bytes("shared") <= 2 << 20
    assert not device._violations


def test_an_ability_that_is_not_claimed_is_skipped(call, as_sim):
    as_sim(SimulatedDevice(virtual_memory=False))
    skipped = {name for name, check in verdicts(call, 0).items() if check["status"] == "skipped"}
    assert skipped == {"virtual memory", "sleep and wake", "growth"}


@pytest.mark.parametrize("setting", [";;0", ";0", "1;32M;1M,4,64K", ";;,,16M"])
def test_pool_settings_do_not_fail_the_check(call, monkeypatch, setting):
    monkeypatch.setenv("DNNL_MEM_POOL", setting)
    assert {check["status"] for check in verdicts(call, 0).values()} == {"passed"}


def test_a_device_that_drops_the_end_of_an_upload_fails(call, monkeypatch):
    copy = SimDriver.copy

    def short_copy(self, stream, dst, src, nbytes, direction):
        short = direction is Direction.HOST_TO_DEVICE
        copy(self, stream, dst, src, max(1, nbytes - 8 * short), direction)

    monkeypatch.setattr(SimDriver, "copy", short_copy)
    failed = failures(call)
    assert "host memory: map" not in failed
    for name in (
        *("device memory: map", "device memory: copy", "streams and events", "threads", "pipeline", "rows"),
        *("DLPack", "virtual memory", "host registration", "IPC"),
        *("priorities and after=", "borrowed events", "sleep and wake", "growth"),
    ):
        assert "values are wrong" in failed[name]


def test_a_device_that_ignores_fills_fails(call, monkeypatch):
    monkeypatch.setattr(SimDriver, "fill", lambda *_: None)
    assert set(failures(call)) >= {"host memory: fill", "device memory: fill", "shared memory: fill", "pool"}


def test_a_device_that_cuts_a_fills_count_short_fails(call, monkeypatch):
    fill = SimDriver.fill

    def wrapping_fill(self, stream, address, pattern, nbytes):
        fill(self, stream, address, pattern, nbytes % (1 << 18) or nbytes)

    monkeypatch.setattr(SimDriver, "fill", wrapping_fill)
    assert set(failures(call)) == {"large fills", "past 4 GiB"}


def test_a_kernel_that_writes_past_its_runs_fails(call, monkeypatch):
    kernel = type(sim_backend.connect(SimulatedDevice()).strided_kernel)
    copy, fill = kernel.copy, kernel.fill

    def wider(walk, extra):
        return walk._replace(run=walk.run + extra) if walk.shape and walk.dst_strides[-1] > walk.run else walk

    monkeypatch.setattr(kernel, "copy", lambda *given: copy(*given[:-1], wider(given[-1], 1)))
    monkeypatch.setattr(kernel, "fill", lambda *given: fill(*given[:-1], wider(given[-1], len(given[-2]))))
    failed = failures(call)
    assert all("values are wrong" in failed[name] for name in ("strided copies", "strided fills"))


def test_a_kernel_that_does_nothing_fails(call, monkeypatch):
    monkeypatch.setattr(type(sim_backend.connect(SimulatedDevice()).strided_kernel), "copy", lambda *_: None)
    assert set(failures(call)) >= {"strided copies", "transposes", "past 4 GiB"}


def test_the_report_says_whether_the_kernel_or_the_fallback_served(call, as_sim, monkeypatch):
    def refuse(kernel):
        logging.getLogger("dnnl_mem").info("the kernels were not built: no compiler")
        return False

    assert verdicts(call, 0)["transposes"]["detail"] == "by the kernel"
    monkeypatch.setattr(type(sim_backend.connect(SimulatedDevice()).strided_kernel), "is_ready", refuse)
    assert verdicts(call, 0)["transposes"]["detail"].endswith(
        "could not be built; the kernels were not built: no compiler"
    )
    as_sim(SimulatedDevice(strided_kernel=False))
    assert verdicts(call, 0)["transposes"]["detail"] == "by the fallback: the device has no such kernel"


def test_a_pitched_copy_that_does_nothing_fails(call, as_sim, monkeypatch):
    device = as_sim(SimulatedDevice(strided_kernel=False))
    monkeypatch.setattr(type(sim_backend.connect(device).copy_2d), "copy", lambda *_: None)
    assert "values are wrong" in failures(call)["two-dimensional copy"]


def test_a_driver_that_does_not_know_its_own_memory_fails(call, monkeypatch):
    monkeypatch.setattr(SimDriver, "query", lambda *_: Allocation(dm.Kind.UNKNOWN))
    assert set(failures(call)) >= {f"{kind} memory: pointers" for kind in ("host", "device", "shared")}


def test_a_small_device_is_not_asked_for_4_gib(call, as_sim, monkeypatch):
    monkeypatch.setattr(layout_trips, "HUGE", 4 << 30)
    device = as_sim(SimulatedDevice())
    assert verdicts(call, 0)["past 4 GiB"]["status"] == "skipped"
    assert device.peak_bytes("device") < 256 << 20


def test_a_device_that_ignores_events_fails(call, monkeypatch):
    monkeypatch.setattr(SimDriver, "wait_event", lambda *_: None)
    assert set(failures(call)) >= {"streams and events", "borrowed events"}


def test_a_clock_in_the_wrong_unit_fails(call, monkeypatch):
    seconds_between = SimDriver.seconds_between
    monkeypatch.setattr(SimDriver, "seconds_between", lambda *given: seconds_between(*given) * 1000)
    assert list(failures(call)) == ["timing"]


def test_a_driver_error_fails_one_round_trip_and_names_the_call(call, as_sim):
    as_sim(SimulatedDevice()).fail_next("register")
    status, out, _ = call("check", "sim")
    (line,) = [line for line in out.splitlines() if line.startswith("FAILED")]
    assert status == 1
    assert "host registration" in line
    assert "DriverError: register" in line
    assert "1 failed" in out


def test_a_lost_device_still_gets_its_report(call, as_sim):
    as_sim(SimulatedDevice()).fail_next("wait_event", lost=True)
    assert "DeviceLostError" in failures(call)["pipeline"]


def test_a_child_that_cannot_import_fails_the_check(call, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    assert failures(call) == {"IPC": "the importing process ended with 1: "}


def test_a_leak_fails_the_check(call, monkeypatch):
    kept = []
    monkeypatch.setattr(layout_trips, "rows", lambda engine: kept.append(engine.allocate(1)))
    assert list(failures(call)) == ["release"]


@pytest.mark.parametrize("name", ["cpu", "sim"])
def test_bench_times_each_job_and_never_uses_shared_memory(call, as_sim, monkeypatch, name):
    device = as_sim(SimulatedDevice(64 << 20))
    monkeypatch.setattr(bench, "SIZES", (4096, 3 << 20, 1 << 50))
    status, out, err = call("bench", name, "--json")
    results = json.loads(out)["results"]
    assert status == 0
    assert [(result["nbytes"], result["job"]) for result in results] == [
        (nbytes, job) for nbytes in (4096, 3 << 20) for job in ("map", "upload", "download", "allocate")
    ]
    assert all(result["seconds"] > 0 < result["driver_seconds"] for result in results)
    assert "[8/8]" in err
    assert device.peak_bytes("shared") == 0
    assert not device._violations


@pytest.mark.parametrize("name", ["cpu", "sim"])
def test_bench_gives_no_ratio_for_a_map_that_copies_nothing(call, monkeypatch, name):
    monkeypatch.setattr(bench, "SIZES", (4096,))
    monkeypatch.setattr(bench, "_race", lambda *_: (1e-6, 0.016))
    expected = [None if name == "cpu" else 6.25e-05, 6.25e-05, 6.25e-05, 6.25e-05]
    assert [result["ratio"] for result in json.loads(call("bench", name, "--json")[1])["results"]] == expected
    shown = [line.split()[7] for line in call("bench", name)[1].splitlines()[-4:]]
    assert shown == ["0.0000625" if ratio else "-" for ratio in expected]


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_another_system_is_told_that_it_needs_linux(platform):
    result = run_python(f"""
        import os, sys
        import pytest

        sys.platform = {platform!r}
        del os.register_at_fork, os.sched_getaffinity
        import dnnl_mem as dm
        from dnnl_mem.cli import main

        for name in ("Engine", "devices", "open_safetensors", "testing"):
            with pytest.raises(dm.UnsupportedError, match="only on Linux"):
                getattr(dm, name)
        for name in ("testing", "engine", "stream", "storage", "view", "map_manager", "memory_pool"):
            with pytest.raises(dm.UnsupportedError, match="only on Linux"):
                __import__("dnnl_mem." + name)
        assert not hasattr(dm, "__wrapped__")
        sys.exit(main(["info"]))
    """)
    assert (result.returncode, result.stdout) == (3, "")
    assert result.stderr.startswith(f"dnnl-mem: dnnl_mem runs only on Linux, and this is {platform};")


def test_a_driver_error_ends_bench_with_a_message(call, as_sim):
    as_sim(SimulatedDevice()).fail_next("copy")
    status, _, err = call("bench", "sim")
    assert status == 1
    assert err.startswith("dnnl-mem: copy on sim:0 failed")


@pytest.mark.parametrize("arguments", [["info"], ["info", "--json"], ["check", "cpu"]])
def test_a_closed_pipe_ends_it_quietly(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = subprocess.run([*COMMAND, *arguments], cwd=ROOT, stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_full_disk_gets_a_message():
    with open("/dev/full", "wb") as full:
        result = subprocess.run([*COMMAND, "info"], cwd=ROOT, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (1, "dnnl-mem: [Errno 28] No space left on device\n")


def test_ctrl_c_ends_it_without_a_traceback():
    # A shell starts background jobs with SIGINT ignored.
    code = "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    command = [
        sys.executable,
        "-c",
        code + "runpy.run_module('dnnl_mem', run_name='__main__')",
        "bench",
        "sim",
    ]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        assert child.stderr.readline().startswith(b"[1/")
        child.send_signal(signal.SIGINT)
        rest = child.stderr.read().decode()
    assert child.returncode == 130
    assert [line for line in rest.splitlines() if line and line[0] != "["] == ["dnnl-mem: interrupted"]


def test_on_a_terminal_progress_stays_on_one_line(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        assert main(["check", "cpu", "--json"]) == 0
        shown = screen.read(4096)
    assert b"\r\x1b[K[1/" in shown
    assert b"\n" not in shown
