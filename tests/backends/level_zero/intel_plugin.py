"""Fits a pytest run to Intel's driver over the stand-in for `xe`."""

import gc
import os
import re
from pathlib import Path

from dnnl_mem.drivers import level_zero
from tests.backends.level_zero.intel import LEAK_CHECKER

# These are slow, open no GPU, and run outside the rigs too.
NEED_NO_RIG = (
    "test_ctrl_c_from_outside_ends_a_wait_that_would_never_end",
    "test_the_cpu_engine_survives_a_fork_at_any_moment_of_another_threads_work",
    "test_a_forked_child_makes_no_driver_call",
)


def pytest_sessionstart():
    # The loader reads the variable as it starts. Children must not, because tests check their output.
    level_zero.list_devices()
    os.environ.pop(LEAK_CHECKER, None)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if item.originalname in NEED_NO_RIG])
    items[:] = [item for item in items if item.originalname not in NEED_NO_RIG]


def pytest_terminal_summary(terminalreporter):
    loaded = re.findall(r"libze_(?:loader|intel_gpu)\.so\.1\.[\d.]+", Path("/proc/self/maps").read_text())
    device = level_zero.list_devices()[0]
    terminalreporter.write_line(
        f"Not a GPU: {device.product}, driver {device.driver_version}, {', '.join(sorted(set(loaded)))}"
    )


def pytest_unconfigure():
    # Nothing is freed at exit, so the leak checker would count what is merely garbage.
    gc.unfreeze()
    gc.collect()
