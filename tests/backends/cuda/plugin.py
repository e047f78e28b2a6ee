"""After each test in the fake CUDA rig, ask the fake whether it was misused or anything leaked."""

import ctypes
import gc

import pytest

from dnnl_mem.runtime import graphs
from tests.conftest import PASSED
from tests.support import let_threads_release


@pytest.fixture(autouse=True)
def fake_cuda(request):
    """The fake library, whose `fake_*` functions steer it."""
    fake = ctypes.CDLL("libcuda.so.1")
    violations, live = fake.fake_violations(), fake.fake_live()
    yield fake
    fake.fake_fail(b"", 0, 0)
    fake.fake_hold(False)
    fake.fake_lack(0)
    fake.fake_corrupt_peers(False)
    fake.fake_integrate(False)
    mode = ctypes.c_int(0)
    fake.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    fake.fake_await_destructors()
    graphs.reap()
    if fake.fake_live() > live:
        gc.collect()
    assert fake.fake_violations() == violations, "CUDA was misused; the captured stderr says how"
    assert mode.value == 0, "the thread was left in another capture mode"
    if request.node.stash.get(PASSED, False):
        let_threads_release(lambda: fake.fake_live() > live)
        assert fake.fake_live() <= live, "CUDA memory or handles leaked"
