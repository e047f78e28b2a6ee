"""Run the tests of SYCL's frameworks on Intel's driver over the stand-in for `xe`, two rigs at a time.

Usage: python -m tests.backends.level_zero.sycl_rigs [NAME ...] [PYTEST_ARGUMENT ...]

The default is every rig that needs the environment of `make test-dpctl`. `jax_oneapi` needs that of
`make test-jax`, because JAX is built on an older SYCL.
"""

import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.backends.level_zero import intel
from tests.backends.level_zero.sycl_support import HERE, empty_library
from tests.rigs.__main__ import run_rig
from tests.rigs.base import Rig
from tests.support import ROOT, in_ci

PATTERNS = ("test_dpctl.py", "test_sycl*.py", "test_onednn*.py", "test_jax*.py")
# JAX's plug-in links to these, which take gigabytes, and calls them only to compute.
UNUSED_BY_JAX = (
    "libmpi.so.12",
    *(f"libmkl_{part}.so.2" for part in ("core", "def", "intel_ilp64", "sequential")),
    *(f"libmkl_sycl_{part}.so.5" for part in ("blas", "dft", "lapack", "rng", "sparse")),
)


def prepare(gpu, **settings):
    python, env = intel.python_on_xe(gpu=gpu)
    return Rig("level_zero:0", env | intel.VALIDATION | settings, python)


def prepare_jax():
    folders = [str(empty_library(soname).parent) for soname in UNUSED_BY_JAX]
    return prepare("bmg", LD_LIBRARY_PATH=os.pathsep.join(folders), JAX_PLATFORMS="oneapi,cpu")


DPCTL_RIGS = {
    "sycl_first_adapter": partial(prepare, "bmg", SYCL_UR_USE_LEVEL_ZERO_V2="0"),
    # Unified Runtime chooses its second adapter by itself on both of these GPUs.
    "sycl_second_adapter": partial(prepare, "bmg"),
    "sycl_integrated": partial(prepare, "lnl"),
}
RIGS = {**DPCTL_RIGS, "jax_oneapi": prepare_jax}


def main(argv):
    named = list(itertools.takewhile(RIGS.__contains__, argv))
    paths = [str(path.relative_to(ROOT)) for pattern in PATTERNS for path in sorted(HERE.glob(pattern))]

    def fails(name):
        outcome = run_rig(name, RIGS[name], [*paths, *argv[len(named) :]])
        print(f"{outcome.output}{name}: {outcome.verdict}, {outcome.detail}", flush=True)
        # A rig that finds no tests counts as skipped, which must not pass in CI.
        return outcome.verdict == "failed" or (in_ci() and outcome.verdict == "skipped")

    with ThreadPoolExecutor(max_workers=2) as pool:
        return any(list(pool.map(fails, named or DPCTL_RIGS)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
