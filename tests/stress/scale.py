"""How long the stress tests run, and how they reach the paths for large data with little of it."""

import contextlib
import os
from unittest import mock

from dnnl_mem.pool import heap
from dnnl_mem.transfer import lanes, router, scheduler
from tests.helpers import KIB

SCALE = int(os.environ.get("DNNL_MEM_TEST_SCALE") or 1)
UNSTAGED_BYTES = 40 * KIB
PIPELINED_BYTES = 400 * KIB


@contextlib.contextmanager
def small_thresholds():
    """Within it, the two sizes above are past staging, and several chunks for each lane."""
    with (
        mock.patch.multiple(router, STAGED_BYTES=32 * KIB, _SCHEDULED_ABOVE=128 * KIB, _FEW_CALLS=4),
        mock.patch.multiple(scheduler, _SHORT_RUN_CHUNK=64 * KIB, _BUFFER_BYTES=64 * KIB),
        mock.patch.multiple(lanes, _ALONE_BYTES=128 * KIB),
        mock.patch.multiple(heap, _PARKED_FLOOR=4 * KIB),
    ):
        yield
