"""Children in the no-hardware mode of Intel's driver, for products that the stand-in for `xe` is not."""

import re
from typing import NamedTuple

import pytest

from tests.backends.level_zero.intel import CPU_COPIES, ON_XE, python_without_hardware
from tests.backends.level_zero.support import with_usual_names
from tests.support import run_python

# A child is the same under any rig, so one is enough.
without_hardware = pytest.mark.rig("xe_old_loader")
LINE = r"^kernel, (\w+),.* simdSize, (\d+),.* threadGroupCount, (\d+), numberOfThreadsIn\w+, (\d+),"


class ReportedLaunch(NamedTuple):
    kernel: str
    groups: int
    group_size: int
    """Rounded up to whole hardware threads."""


def output_of(code, product, *, compiler=False, **settings):
    """Run `code` as `in_child` does, and return what it prints. Only plain copies move bytes."""
    python, env = python_without_hardware(product, compiler=compiler)
    env = dict.fromkeys(ON_XE) | env | settings
    result = run_python(with_usual_names(code), env=env, timeout=110, python=python)
    assert result.returncode == 0, result.stderr
    return result.stdout


def report_of(code, product, key):
    """What a debug key prints. The driver chooses between its engines as on a GPU, so no bytes move."""
    return output_of(code, product, compiler=True, **{key: "1"}, **dict.fromkeys(CPU_COPIES, "0"))


def launches_of(code, product):
    report = report_of(code, product, "PrintKernelDispatchParameters")
    return [
        ReportedLaunch(kernel, int(groups), int(threads) * int(lanes))
        for kernel, lanes, groups, threads in re.findall(LINE, report, re.MULTILINE)
    ]
