"""Fits a pytest run to Intel's driver in no-hardware mode."""

import gc
import os
import re
from pathlib import Path

from dnnl_mem.drivers import level_zero
from tests.backends.level_zero.intel import LEAK_CHECKER

OUT_OF_REACH = () if "XE_GPU" in os.environ else ("ipc", "virtual_memory")


def pytest_sessionstart():
    # The loader reads the variable as it starts. Children must not, because tests check their output.
    level_zero.list_devices()
    os.environ.pop(LEAK_CHECKER, None)


def pytest_collection_modifyitems(config, items):
    def out_of_reach(item):
        return any(item.get_closest_marker(name) for name in OUT_OF_REACH)

    config.hook.pytest_deselected(items=[item for item in items if out_of_reach(item)])
    items[:] = [item for item in items if not out_of_reach(item)]


def pytest_terminal_summary(terminalreporter):
    loaded = re.findall(r"libze_(?:loader|intel_gpu)\.so\.1\.[\d.]+", Path("/proc/self/maps").read_text())
    device = level_zero.list_devices()[0]
    terminalreporter.write_line(
        f"No hardware: {device.product}, driver {device.driver_version}, {', '.join(sorted(set(loaded)))}"
    )


def pytest_unconfigure():
    # Nothing is freed at exit, so the leak checker would count what is merely garbage.
    gc.unfreeze()
    gc.collect()
