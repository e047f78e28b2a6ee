"""`dnnl-mem check` passes on every engine."""

import json
import re

import pytest

from dnnl_mem.cli import layout_trips, main, round_trips
from tests.support import run_python

# Some rigs cannot show these, and deselect them by their marks.
ABILITIES = ("ipc", "virtual_memory")


@pytest.mark.parametrize(
    "ability", [None, *(pytest.param(name, marks=getattr(pytest.mark, name)) for name in ABILITIES)]
)
def test_the_check_passes(engine, ability, monkeypatch, capsys):
    monkeypatch.setattr(layout_trips, "HUGE", 4 << 20)
    plan = round_trips.plan(engine.info)
    part = [trip for trip in plan[:-1] if (trip.ability if trip.ability in ABILITIES else None) == ability]
    monkeypatch.setattr(round_trips, "plan", lambda _: [*part, plan[-1]])
    status = main(["check", engine.info.name, "--json"])
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert [check for check in checks if check["status"] == "failed"] == []
    assert checks[0]["status"] == "passed"
    assert status == 0


@pytest.mark.parametrize(
    ("device", "reason"),
    [
        pytest.param("level_zero", "unsupported SPIR-V", marks=pytest.mark.rig("fake_level_zero")),
        pytest.param(
            "cuda",
            "cuModuleLoadData",
            marks=pytest.mark.rig("fake_cuda"),
        ),
    ],
)
def test_the_check_says_why_a_driver_has_no_kernels(device, reason):
    code = f"""
        import contextlib
        from dnnl_mem.cli import main, pair_trips, round_trips
        from tests.backends.level_zero.fake import FakeLevelZero

        plan = round_trips.plan
        round_trips.plan = lambda info: [trip for trip in plan(info) if trip.kernel]
        pair_trips.plan = lambda info: []
        with FakeLevelZero().failing_builds() if {device!r} == "level_zero" else contextlib.nullcontext():
            main(["check", "{device}:0", "--json"])
    """
    checks = json.loads(run_python(code, env={"CUDA_DISABLE_PTX_JIT": "1"}).stdout)["checks"]
    assert [check["status"] for check in checks] == ["passed"] * 4
    assert all(re.match(f"by the fallback: .*{reason}", check["detail"], re.S) for check in checks)
