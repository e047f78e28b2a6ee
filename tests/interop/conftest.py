import os

import pytest

from tests.support import require

# JAX would otherwise take most of the card, in this process and in each child.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def one_torch_thread():
    """torch's idle threads spin, which takes cores from the other tests."""
    torch = require("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
