"""After each test in an Ascend rig, ask the fake runtime whether it was misused or holds anything more."""

import gc

import pytest

from tests.backends.ascend import fake as ascend
from tests.conftest import PASSED
from tests.support import let_threads_release


@pytest.fixture(autouse=True)
def fake_ascend(request):
    """The fake runtime's controls."""
    fake = ascend.loaded()
    before = fake.live()
    # Messages pile up until someone fetches them, and an earlier test's would crowd out this one's.
    fake.acl.aclGetRecentErrMsg()
    yield fake
    fake.acl.fake_corrupt_peers(False)
    assert fake.take_violations() == 0, "the fake runtime was misused; its stderr says how"
    if request.node.stash.get(PASSED, False) and fake.live() != before:
        request.node.funcargs.clear()
        gc.collect()
        let_threads_release(lambda: any(count > before[name] for name, count in fake.live().items()))
        leaked = {name: count - before[name] for name, count in fake.live().items() if count > before[name]}
        assert not leaked, f"the fake runtime still holds {leaked}"
