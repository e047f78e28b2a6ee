"""Rig marks for the tests of the Level Zero driver, and fixtures, which its rigs load as a plugin."""

import contextlib
import ctypes

import pytest

from dnnl_mem.drivers import level_zero
from dnnl_mem.drivers.base import Direction
from dnnl_mem.drivers.level_zero import api
from dnnl_mem.drivers.level_zero.loader import Loader
from tests.backends.level_zero.xe import Xe
from tests.support import run_python

FAKES = ("fake_level_zero", "fake_level_zero_old")
XE = ("xe_discrete", "xe_two_cards", "xe_integrated")
INTEL = (*XE, "xe_old_loader")
on_xe = pytest.mark.rig(*XE)
on_two_cards = pytest.mark.rig("xe_two_cards")
on_integrated = pytest.mark.rig("xe_integrated")
on_fakes = pytest.mark.rig(*FAKES)
on_intel = pytest.mark.rig(*INTEL)
everywhere = pytest.mark.rig(*FAKES, *INTEL)

MIB, GIB = 1 << 20, 1 << 30


class Bench:
    """A driver with a stream. What it hands out is released when `stack` unwinds."""

    def __init__(self, stack, driver):
        self.stack = stack
        self.driver = driver
        stack.callback(driver.close)
        self.streams = []
        self.stream = self.new_stream()

    @classmethod
    def open(cls, stack, name="level_zero:0", share=None):
        return cls(stack, level_zero.open_device(name, share and share.driver))

    @classmethod
    def apart(cls, stack):
        """The first GPU, in a context that nothing else uses."""
        return cls(stack, level_zero.adopt_device(**foreign_context(stack), driver=None))

    def new_stream(self):
        stream = self.driver.create_stream()
        self.streams.append(stream)
        self.stack.callback(self.driver.destroy_stream, stream)
        self.stack.callback(self.streams.remove, stream)
        self.stack.callback(self.driver.synchronize, stream, None)
        return stream

    def allocate(self, kind, nbytes):
        address = self.driver.allocate(kind, nbytes)
        self.stack.callback(self.driver.free, kind, address)
        self.stack.callback(self.wait)
        return address

    def wait(self):
        for stream in self.streams:
            assert self.driver.synchronize(stream, None)

    def write(self, address, data):
        source = ctypes.create_string_buffer(data)
        self.driver.copy(self.stream, address, ctypes.addressof(source), len(data), Direction.HOST_TO_DEVICE)
        assert self.driver.synchronize(self.stream, None)

    def read(self, address, nbytes):
        target = ctypes.create_string_buffer(nbytes)
        self.driver.copy(self.stream, ctypes.addressof(target), address, nbytes, Direction.DEVICE_TO_HOST)
        assert self.driver.synchronize(self.stream, None)
        return target.raw


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def bench(stack):
    return Bench.open(stack)


@pytest.fixture
def xe():
    """The controls of the stand-in for the kernel's driver."""
    controls = Xe()
    yield controls
    controls.corrupt_peer_copies(False)


def foreign_context(stack):
    """A context that a framework made, and the first GPU, as `Engine.from_native` takes them."""
    gpu = level_zero.discovery.devices()[0]
    ze = gpu.platform.ze
    context = ze.create("zeContextCreate", gpu.platform.handle, ctypes.byref(api.ContextDesc()))
    stack.callback(ze.call, "zeContextDestroy", context)
    return {"context": context, "device": gpu.handle}


def foreign_list(bench, device=None, **desc):
    """A command list that a framework made in the bench's context."""
    ze, native = Loader(), bench.driver.native
    desc = ctypes.byref(api.QueueDesc(**desc))
    handle = ze.create("zeCommandListCreateImmediate", native.context, device or native.device, desc)
    bench.stack.callback(ze.call, "zeCommandListDestroy", handle)
    return handle


def with_usual_names(code):
    """A program made of `code`, which is indented by eight spaces."""
    preamble = """
        import contextlib, os, pytest
        from dnnl_mem.drivers import level_zero
        from dnnl_mem.drivers.base import Direction, Kind
        from dnnl_mem.drivers.level_zero.api import Result
        from dnnl_mem.errors import *
        from tests.backends.level_zero.support import GIB, MIB, Bench
        from tests.backends.level_zero.fake import FakeLevelZero
        stack = contextlib.ExitStack()
    """
    return f"{preamble}\n{code}\n        stack.close()"


def in_child(code, **env):
    """Run `code` with the usual names; it must end well and quietly."""
    result = run_python(with_usual_names(code), env=env)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr


def borrowed_list(bench, device=None):
    """A framework's command list, which is not in-order, adopted by the bench's driver."""
    handle = foreign_list(bench, device, ordinal=bench.driver._device.ordinal)
    bench.driver.adopt_stream(handle)
    bench.stack.callback(bench.driver.disown_stream, handle)
    bench.stack.callback(bench.driver.synchronize, handle, None)
    return handle


def foreign_fill(stream, address, byte):
    """Append a fill of one byte, as a framework would."""
    Loader().call("zeCommandListAppendMemoryFill", stream, address, byte, 1, 1, None, 0, None)
