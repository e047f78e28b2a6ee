"""The two parts of the suite that have a `make` target of their own: `--quick` and `--free-threaded`."""

import collections
import re
import sys

import pytest

# Besides these marks, the quick run leaves out tests that take seconds to show one thing...
NOT_QUICK = ("slow", "frameworks", "gpu")
LONG = (
    "tests/backends/sim/test_driver.py::test_a_finalizer_may_run_at_any_line",
    "tests/backends/sim/test_driver.py::test_ctrl_c_at_any_line",
    "tests/conformance/test_ipc.py::test_descriptors_are_flat",
    "tests/conformance/test_runtime_process.py::test_ctrl_c_from_outside",
    "tests/ipc/test_processes.py::test_the_example",
    "tests/pool/test_reuse.py::test_a_host_that_runs_ahead",
    "tests/sim/test_staging.py::test_a_gibibyte",
)
# ...and takes a sample of those that repeat over many seeds, or start a process each.
SAMPLED = (
    "tests/conformance/test_ipc.py",
    "tests/conformance/test_pool.py::test_stamps_survive",
    "tests/conformance/test_runtime_process.py",
    "tests/ipc/test_connections.py",
    "tests/ipc/test_handles.py",
    "tests/ipc/test_processes.py",
    "tests/sim/test_failures.py::test_a_copy_that_fails_in_the_pipeline",
    "tests/stress/test_faults.py",
    "tests/stress/test_interrupts.py",
    "tests/stress/test_model.py",
    "tests/test_cli.py",
    "tests/test_docs.py::test_a_block_runs",
    "tests/test_examples.py",
)
# A prime, so that the sample does not keep in step with a short list of parameters.
ONE_IN = 5


def quick(items):
    seen = collections.Counter()
    for item in items:
        if item.nodeid.startswith(LONG) or any(map(item.get_closest_marker, NOT_QUICK)):
            continue
        group = next(filter(item.nodeid.startswith, SAMPLED), None)
        if group is None or seen[group] % ONE_IN == 0:
            yield item
        seen[group] += 1


def is_marked(path, marks):
    """Told from the text, since collecting the file would import its framework."""
    return bool(re.search(rf"^pytestmark = (\[\s+)?.*\bmark\.({'|'.join(marks)})\b", path.read_text(), re.M))


def mentions_threads(path):
    """Told from the text, since a thread may start in a helper, in a child's script or in the library."""
    return "thread" in path.read_text().lower()


KNOWN_TO_FAIL_WITHOUT_THE_GIL = {
    "tests/stress/test_interrupts.py": pytest.mark.xfail(
        sys.version_info >= (3, 14),
        reason="CPython 3.14 can run a signal handler between `__enter__` and its block, and keeps the lock",
        run=False,
    ),
}


def mark_known_failures(items):
    for item in items:
        for prefix in filter(item.nodeid.startswith, KNOWN_TO_FAIL_WITHOUT_THE_GIL):
            item.add_marker(KNOWN_TO_FAIL_WITHOUT_THE_GIL[prefix])
