"""Each driver call under each public operation fails in turn."""

import warnings

import pytest

import dnnl_mem as dm
from tests.conftest import check_simulated_device
from tests.stress.operations import OPERATIONS, Bench

pytestmark = pytest.mark.usefixtures("small_thresholds")


def driver_calls(operation):
    """Each call that the operation makes, as its name and the number of such calls before it."""
    bench = Bench()
    call = operation(bench)
    before = bench.device.calls.copy()
    call()
    calls = bench.device.calls - before
    bench.verify()
    del call
    check_simulated_device(bench.close())
    return [(name, after) for name, count in calls.items() for after in range(count)]


def fail(operation, name, after, lost):
    bench = Bench()
    call = operation(bench)
    bench.device.fail_next(name, after=after, lost=lost)
    try:
        call()
        failed = False
    except dm.DriverError as error:
        assert isinstance(error, dm.DeviceLostError) == lost
        assert error.call in str(error)
        assert lost or error.call == name
        failed = True
    bench.device._failures.clear()
    if not bench.device._lost:
        if failed:
            for mapping in bench.engines[-1].map_manager.mappings():
                mapping.unmap()
            mapping = None
            call()
        bench.verify()
    with warnings.catch_warnings():
        if lost:
            warnings.simplefilter("ignore", dm.UnmappedWarning)
        del call
        check_simulated_device(bench.close())


@pytest.mark.parametrize("lost", [False, True], ids=["once", "device lost"])
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_a_failed_call_raises_clearly_and_loses_nothing(operation, lost):
    for name, after in driver_calls(operation):
        try:
            fail(operation, name, after, lost)
        except Exception as error:
            error.add_note(f"with fail_next({name!r}, after={after}, lost={lost})")
            raise
