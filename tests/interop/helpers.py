"""Running examples, and dropping consumers at awkward moments in a child process."""

import textwrap

from tests.support import ROOT, run_python

# A child defines `engine` and `make()`. Under pytest a crash here would take the whole run with it.
AWKWARD_DROPS = """
import gc, threading

def assert_released():
    gc.collect()
    engine.trim()
    live = [engine.stats(kind).requested for kind in ("host", "device")]
    assert KEEPS_A_CACHE or not any(live), live

try:
    (make(), 1 / 0)
except ZeroDivisionError:
    print("exception", end=" ")
assert_released()

held = [make() for _ in range(20)]
thread = threading.Thread(target=held.clear)
thread.start()
thread.join()
assert_released()
print("thread", end=" ")

alive_at_exit, cycle = make(), [make()]
cycle.append(cycle)
print("exit")
"""


def assert_drops_cleanly(set_up, *, keeps_a_cache=False):
    code = f"import numpy as np, dnnl_mem as dm\nKEEPS_A_CACHE = {keeps_a_cache}\n"
    result = run_python(code + textwrap.dedent(set_up) + AWKWARD_DROPS)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "exception thread exit\n")


def run_example(name, *arguments):
    """What an example printed. Each checks its own results, and fails if they are wrong."""
    script = [str(ROOT / "examples" / name), *map(str, arguments)]
    code = f"import os, sys; os.execv(sys.executable, [sys.executable, *{script!r}])"
    result = run_python(code, timeout=280)
    assert result.returncode == 0, result.stderr
    return result.stdout
