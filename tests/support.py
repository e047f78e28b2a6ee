"""What tests share besides fixtures."""

import gc
import importlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NoReturn

import pytest

ROOT = Path(__file__).resolve().parent.parent


def in_ci():
    return os.environ.get("CI", "").lower() in ("true", "1")


def unavailable(reason) -> NoReturn:
    """Skip for want of a dependency, or fail in CI, where a skip would hide a broken set-up."""
    __tracebackhide__ = True
    if in_ci():
        pytest.fail(f"CI lacks a test dependency: {reason}", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def let_threads_release(leaked):
    """With no GIL an object is freed by the thread that made it, which may take a moment to get there."""
    deadline = time.monotonic() + 5
    while not getattr(sys, "_is_gil_enabled", lambda: True)() and leaked() and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)


def require(module):
    """Import an optional module. One that is installed but broken raises."""
    __tracebackhide__ = True
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        reason = f"{module} cannot be imported ({error}); `make test` installs it"
    unavailable(reason)


def run_python(code, *, env=None, timeout=60, python=sys.executable):
    """Run indented `code` in a child that imports this checkout, and capture its output as text.

    `env` is laid over our own environment; a value of `None` removes the variable.
    """
    variables = {**os.environ, **(env or {})}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), variables.get("PYTHONPATH")]))
    return subprocess.run(
        [python, "-c", textwrap.dedent(code)],
        env={name: value for name, value in variables.items() if value is not None},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def open_descriptors():
    """How many this process has, less those in which the stand-in for Intel's kernel driver keeps buffers."""

    def is_buffer(name):
        try:
            return int(name) >= 1024 and os.readlink(f"/proc/self/fd/{name}").startswith("/memfd:xe-buffer")
        except FileNotFoundError:
            return False

    return sum(not is_buffer(name) for name in os.listdir("/proc/self/fd"))
