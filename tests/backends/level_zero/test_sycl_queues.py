"""Looking under a SYCL queue, and SYCL libraries that we cannot call. `make test-dpctl` runs these."""

import importlib

import pytest

import dnnl_mem as dm
from dnnl_mem.drivers.level_zero import sycl
from tests.backends.level_zero.sycl_support import (
    WITH_OPENCL,
    empty_library,
    everywhere,
    handle_of,
    in_child,
    list_of,
    on_first_adapter,
    on_one_rig,
    on_second_adapter,
)

NO_LIST = """
    import dpctl
    from dnnl_mem.drivers.level_zero import sycl
    queue = dpctl.SyclQueue(property="in_order")
    assert sycl.native_queue(queue.addressof_ref()).commands is None
"""


def new_queue(**properties):
    return importlib.import_module("dpctl").SyclQueue("level_zero:gpu", **properties)


@everywhere
def test_a_queue_gives_its_context_and_device_and_no_list_unless_it_is_in_order():
    queue = new_queue()
    expected = handle_of(queue.sycl_context), handle_of(queue.sycl_device), None
    assert sycl.native_queue(queue.addressof_ref()) == expected


@on_second_adapter
def test_the_second_adapter_has_one_list_unless_it_batches():
    queue = new_queue(property="in_order")
    assert sycl.native_queue(queue.addressof_ref()).commands == list_of(queue.addressof_ref())
    in_child(NO_LIST, UR_L0_V2_FORCE_BATCHED="1")
    in_child(NO_LIST, SYCL_UR_USE_LEVEL_ZERO_V2="0")


@on_first_adapter
def test_the_first_adapter_never_has_one_list():
    in_child(NO_LIST)
    in_child(NO_LIST, UR_L0_USE_DRIVER_INORDER_LISTS="1")
    in_child(NO_LIST, UR_L0_USE_IMMEDIATE_COMMANDLISTS="0")


@on_one_rig
def test_a_queue_of_another_backend_is_refused():
    code = """
        import dpctl
        from dnnl_mem.drivers.level_zero import sycl
        queue = dpctl.SyclQueue("opencl:cpu")
        with pytest.raises(dm.UnsupportedError, match="OpenCL, not Level Zero"):
            sycl.native_queue(queue.addressof_ref())
    """
    in_child(code, **WITH_OPENCL)


@on_one_rig
def test_what_cannot_be_a_queue_is_refused():
    with pytest.raises(dm.InvalidArgumentError, match="0 is no SYCL queue"):
        sycl.native_queue(0)
    in_child("""
        from dnnl_mem.drivers.level_zero import sycl
        with pytest.raises(dm.UnsupportedError, match="no SYCL library is loaded"):
            sycl.native_queue(64)
    """)


@on_one_rig
@pytest.mark.parametrize(
    ("soname", "module", "message"),
    [
        ("libsycl.so.10", "sys", "libsycl.so.10 is an unknown version"),
        ("libsycl-preview.so.9", "sys", "libsycl-preview.so.9 is an unknown version"),
        ("libsycl.so.8", "sys", "libsycl.so.8 has no _ZN4sycl"),
        ("libsycl.so.8", "dpctl", "several SYCL libraries"),
    ],
)
def test_a_library_that_we_cannot_call_is_an_error_for_a_queue_and_a_warning_for_an_export(
    soname, module, message
):
    in_child(f"""
        from dnnl_mem.drivers.level_zero import sycl
        ctypes.CDLL({str(empty_library(soname))!r})
        import {module}
        with pytest.raises(dm.UnsupportedError, match={message!r}):
            sycl.native_queue(64)
        view = dm.Engine("level_zero").upload(DATA)
        with pytest.warns(RuntimeWarning, match={message!r}):
            assert view.__dlpack_device__() == (14, 0)
        assert view.__sycl_usm_array_interface__["syclobj"] == "level_zero:gpu:0"
    """)
