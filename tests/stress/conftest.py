import pytest

from tests.stress import scale


@pytest.fixture
def small_thresholds():
    with scale.small_thresholds():
        yield
