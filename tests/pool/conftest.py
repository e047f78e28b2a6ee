import contextlib
import logging

import pytest

from dnnl_mem.testing import SimulatedDevice
from tests.conftest import checked_engine


@pytest.fixture
def open_sim(request, monkeypatch):
    """A function that gives a simulated device and a leak-checked engine on it, under these variables."""
    with contextlib.ExitStack() as stack:

        def open_sim(memory=1 << 30, *, virtual_memory=True, poison=False, **variables):
            for name, value in variables.items():
                monkeypatch.setenv(name, value)
            device = SimulatedDevice(memory, virtual_memory=virtual_memory, poison=poison)
            checked = contextlib.contextmanager(checked_engine)(request.node, device)
            return device, stack.enter_context(checked)

        yield open_sim


@pytest.fixture(params=[True, False], ids=["pages", "segments"])
def virtual_memory(request):
    return request.param


@pytest.fixture(autouse=True)
def restore_the_log_level():
    """An engine that is asked to trace sets it."""
    yield
    logging.getLogger("dnnl_mem.pool").setLevel(logging.NOTSET)
