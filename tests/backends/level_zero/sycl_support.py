"""Rig marks for the tests that need a SYCL runtime, and what they and their child processes share."""

import contextlib
import ctypes
import importlib
import importlib.util
import sys
import textwrap
import threading

import pytest

from tests.backends.level_zero import intel
from tests.backends.level_zero.xe import Xe
from tests.rigs.base import compile_library
from tests.support import ROOT, run_python

HERE = ROOT / "tests/backends/level_zero"

on_first_adapter = pytest.mark.rig("sycl_first_adapter")
on_second_adapter = pytest.mark.rig("sycl_second_adapter", "sycl_integrated")
on_both_adapters = pytest.mark.rig("sycl_first_adapter", "sycl_second_adapter")
on_one_rig = pytest.mark.rig("sycl_first_adapter")
everywhere = pytest.mark.rig("sycl_first_adapter", "sycl_second_adapter", "sycl_integrated")

WITH_OPENCL = {"OCL_ICD_FILENAMES": f"{sys.prefix}/lib/libintelocl.so"}
TWO_GPUS = {"XE_CARDS": "2"}
# Only the driver's no-hardware mode has sub-devices. It refuses the residency that the second adapter needs.
TWO_TILES = {
    **intel.NO_HARDWARE,
    "ProductFamilyOverride": "pvc",
    "CreateMultipleSubDevices": "2",
    "ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE",
}


def empty_library(soname):
    return compile_library(HERE / "sycl_empty.c", soname)


def dpnp_tensors():
    # dpnp's own `__init__` needs MKL, which its tensors do not.
    importlib.import_module("dpctl")
    sys.modules.setdefault("dpnp", importlib.util.module_from_spec(importlib.util.find_spec("dpnp")))
    return importlib.import_module("dpnp.tensor")


def handle_of(thing):
    """The native handle of a dpctl context or device, found without the code under test."""
    member = {"SyclContext": "7context", "SyclDevice": "6device"}[type(thing).__name__]
    function = ctypes.CDLL("libsycl.so.9")[f"_ZNK4sycl3_V1{member}9getNativeEv"]
    function.restype = ctypes.c_size_t
    return function(ctypes.c_void_p(thing.addressof_ref()))


def list_of(queue_address, library="libsycl.so.9"):
    """A list for a queue's kernels and its copies within the device. An in-order queue has just one."""
    function = ctypes.CDLL(library)["_ZNK4sycl3_V15queue9getNativeERi"]
    function.restype = ctypes.c_size_t
    return function(ctypes.c_void_p(queue_address), ctypes.byref(ctypes.c_int32()))


def delay(commands):
    """Hold a list for a moment from now, so that whatever does not wait for its work runs first."""
    hold = contextlib.ExitStack()
    hold.enter_context(Xe().hold(commands))
    threading.Timer(0.1, hold.close).start()


@contextlib.contextmanager
def held_back(*lists):
    """Hold lists within the block, and for a moment after it."""
    with contextlib.ExitStack() as holds:
        for commands in lists:
            holds.enter_context(Xe().hold(commands))
        yield
        for commands in lists:
            delay(commands)


def usm_at(queue, address, nbytes):
    """dpctl's object for a bare address, which we do not learn that it has."""
    interface = {
        "version": 1,
        "data": (address, False),
        "shape": (nbytes,),
        "typestr": "|u1",
        "syclobj": queue,
    }
    described = type("Bare", (), {"__sycl_usm_array_interface__": interface})
    return importlib.import_module("dpctl.memory").as_usm_memory(described())


def copy_late(queue, target, source):
    """Queue a copy between two of dpctl's memories, which is still held back when this returns."""
    # An out-of-order queue takes turns among four lists, and names the next one each time that it is asked.
    with held_back(*{list_of(queue.addressof_ref()) for _ in range(4)}):
        event = queue.memcpy_async(target, source, source.nbytes)
        assert event.execution_status.name != "complete"


def in_child(code, **env):
    """Run `code` with the usual names, where a warning is an error; it must end well and quietly."""
    preamble = """
        import ctypes, gc, warnings
        from pathlib import Path
        import numpy as np, pytest
        import dnnl_mem as dm
        from tests.backends.level_zero.sycl_support import dpnp_tensors, handle_of
        warnings.simplefilter("error", RuntimeWarning)
        DATA = np.arange(8, dtype=np.float32)
    """
    result = run_python(textwrap.dedent(preamble) + textwrap.dedent(code), env=env)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
