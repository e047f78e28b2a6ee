"""Run the conformance and driver tests in each rig, two rigs at a time."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

import pytest

from tests.rigs.base import RigUnavailable
from tests.support import ROOT, in_ci

# Rigs of one module share what they unpack and build.
preparing = threading.Lock()


class Outcome(NamedTuple):
    verdict: str
    detail: str
    output: str = ""


def find_rigs():
    rigs = {}
    for path in sorted(ROOT.glob("tests/backends/*/rigs.py")):
        rigs.update(importlib.import_module(f"tests.backends.{path.parent.name}.rigs").RIGS)
    return rigs


def run_pytest(name, rig, arguments):
    # Paths among the arguments replace `testpaths`. The cache is off because two runs would share it.
    command = [rig.python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-o"]
    command += [f"testpaths={' '.join(rig.suites)}", *arguments]
    env = {**os.environ, **rig.env, "DNNL_MEM_TEST_RIG": name, "DNNL_MEM_TEST_DEVICES": rig.devices}
    # A pipe would stay open for as long as any stray grandchild lived.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        status = subprocess.call(command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        log.seek(0)
        return status, log.read()


def run_rig(name, prepare, arguments):
    try:
        with preparing:
            rig = prepare()
    except RigUnavailable as reason:
        return Outcome("failed" if in_ci() else "skipped", f"unavailable: {reason}")
    except Exception as error:
        return Outcome("failed", f"its set-up raised {type(error).__name__}", traceback.format_exc())

    start = time.monotonic()
    status, output = run_pytest(name, rig, arguments)
    if status == pytest.ExitCode.NO_TESTS_COLLECTED and arguments:
        return Outcome("skipped", "the arguments select none of its tests")
    if status:
        ending = f"exited with {status}" if status > 0 else f"was killed by signal {-status}"
        return Outcome("failed", f"pytest {ending}", output)
    if rig.check_output and (complaint := rig.check_output(output)):
        return Outcome("failed", complaint, output)
    return Outcome("passed", f"in {time.monotonic() - start:.0f} s", output)


def main(argv):
    rigs = find_rigs()
    parser = argparse.ArgumentParser(
        usage="python -m tests.rigs [NAME ...] [-- PYTEST_ARGUMENT ...]", description=__doc__
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(rigs)} (default: all)")
    split = argv.index("--") if "--" in argv else len(argv)
    names = list(dict.fromkeys(parser.parse_args(argv[:split]).names or rigs))
    if unknown := [name for name in names if name not in rigs]:
        parser.error(f"no rig is named {', '.join(unknown)}; choose from {', '.join(rigs)}")

    print(f"Running {', '.join(names)}", flush=True)
    outcomes = {}
    pool = ThreadPoolExecutor(max_workers=2)
    try:
        runs = {pool.submit(run_rig, name, rigs[name], argv[split + 1 :]): name for name in names}
        for run in as_completed(runs):
            outcome = outcomes[runs[run]] = run.result()
            print(f"\n--- {runs[run]} ---\n{outcome.output.rstrip() or outcome.detail}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)

    print("\n--- summary ---")
    for name in names:
        print(f"{name:<28}{outcomes[name].verdict:<9}{outcomes[name].detail}")
    verdicts = [outcome.verdict for outcome in outcomes.values()]
    print("rigs:", ", ".join(f"{verdicts.count(each)} {each}" for each in ("passed", "failed", "skipped")))
    return 1 if "failed" in verdicts else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
