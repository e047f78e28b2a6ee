import pytest

from tests.ipc.peers import Peer


@pytest.fixture
def exporter():
    """A process of its own on a simulated device, which the test may stop or break."""
    with Peer("sim") as peer:
        yield peer
