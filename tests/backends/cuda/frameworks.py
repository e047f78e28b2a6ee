"""What a test does with a framework: the real torch and CuPy on a GPU, and stand-ins on the fake library.

A tensor is `NBYTES` bytes. Work goes on the framework's current stream, and only `read` waits.
"""

import contextlib
import ctypes
import itertools
import sys
import threading
import warnings
from types import SimpleNamespace

import numpy as np

from dnnl_mem.core import owners
from tests.backends.cuda.graphs import Framework
from tests.capsules import Producer, read
from tests.support import require

NBYTES = 4096
CYCLES_A_SECOND = 2e9


def array_at(address):
    return np.frombuffer((ctypes.c_char * NBYTES).from_address(address), np.uint8)


class Storage:
    __module__ = "torch.storage"
    device = SimpleNamespace(index=0, type="cuda")

    def __init__(self, address):
        self.address, self.recorded = address, []

    def data_ptr(self):
        return self.address

    def resizable(self):
        return True

    def nbytes(self):
        return NBYTES if self.address else 0


class Tensor:
    """`keeps` is what holds its memory, and `order` puts an importer's stream after the current one."""

    order = None

    def __init__(self, address, keeps=None):
        self.address, self.keeps, self.storage = address, keeps, Storage(address)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, **arguments):
        if self.order is not None and stream != -1:
            self.order(stream)
        return Producer(array_at(self.address), device_type=2).__dlpack__(**arguments)


class StandIn(Framework):
    """A framework on the fake library, whose streams never end before the test does."""

    def __init__(self, engine, monkeypatch):
        super().__init__(engine)
        self.local = threading.local()
        monkeypatch.setitem(sys.modules, self.name, self.module())
        self.callback(self.check, "cuStreamSynchronize", 0)

    @property
    def current(self):
        return getattr(self.local, "current", (0, False))[0]

    @property
    def is_external(self):
        return getattr(self.local, "current", (0, False))[1]

    @contextlib.contextmanager
    def on(self, handle, is_external=True):
        before, self.local.current = (self.current, self.is_external), (handle, is_external)
        try:
            yield
        finally:
            self.local.current = before

    def side(self):
        return self.on(self.stream(), is_external=False)

    @contextlib.contextmanager
    def capturing(self):
        with self.side(), self.capture(self.current):
            yield

    def busy(self, handle=None, seconds=0.1):
        self.check("fake_spin", self.current if handle is None else handle)

    def is_busy(self):
        return self.cuda.fake_spinning() > 0

    def new(self, value):
        tensor = Tensor(self.create("cuMemAlloc_v2", NBYTES))
        tensor.order = self.order
        self.callback(self.check, "cuMemFree_v2", tensor.address)
        self.callback(self.check, "cuCtxSynchronize")
        self.fill(tensor, value)
        self.check("cuStreamSynchronize", self.current)
        return tensor

    def order(self, follower):
        self.check("cuEventRecord", event := self.event(), self.current)
        self.check("cuStreamWaitEvent", follower, event, 0)

    def take(self, view):
        on_host = view.__dlpack_device__() == (1, 0)
        capsule = view.__dlpack__(stream=None if on_host else self.current or 1)
        return Tensor(read(capsule).address, capsule)

    def from_numpy(self, array):
        return Tensor(array.ctypes.data, array)

    def fill(self, tensor, value):
        self.check("cuMemsetD8Async", tensor.address, value, NBYTES, self.current)

    def copy(self, dst, src):
        self.check("cuMemcpyAsync", dst.address, src.address, NBYTES, self.current)

    def read(self, tensor):
        array = np.empty(NBYTES, np.uint8)
        self.copy(self.from_numpy(array), tensor)
        self.check("cuStreamSynchronize", self.current)
        return set(array.tolist())


class FakeTorch(StandIn):
    name = "torch"

    def module(self):
        self.callback(self.destroy_followers)

        def over(storage, *_):
            return SimpleNamespace(record_stream=storage.recorded.append)

        cuda = SimpleNamespace(
            is_initialized=lambda: True,
            current_stream=lambda _: SimpleNamespace(stream_id=self.current if self.is_external else 35),
            ExternalStream=lambda handle, _: handle,
        )
        return SimpleNamespace(
            cuda=cuda,
            version=SimpleNamespace(cuda="13.0"),
            _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda _: self.current),
            get_device_module=lambda _: cuda,
            empty=lambda *_, **__: SimpleNamespace(set_=over),
            uint8=None,
        )

    def new(self, value):
        tensor = super().new(value)
        tensor.untyped_storage = itertools.repeat(tensor.storage).__next__
        return tensor

    def destroy_followers(self):
        while owners._followers:
            _, handle = owners._followers.popitem()
            self.check("cuStreamSynchronize", handle)
            self.check("cuStreamDestroy_v2", handle)

    def free_and_reuse(self, tensor, value):
        """As torch's allocator: the bytes go to a new tensor, unless a recorded stream is still busy."""
        tensor.storage.address = 0
        if all(self.call("cuStreamQuery", handle) == 0 for handle in tensor.storage.recorded):
            self.fill(tensor, value)
        self.check("cuStreamSynchronize", self.current)


class FakeCupy(StandIn):
    name = "cupy"

    class Stream(SimpleNamespace):
        pass

    class ExternalStream(SimpleNamespace):
        pass

    def module(self):
        def get_current_stream(_):
            return (self.ExternalStream if self.is_external else self.Stream)(ptr=self.current)

        cuda = SimpleNamespace(get_current_stream=get_current_stream, ExternalStream=self.ExternalStream)
        return SimpleNamespace(cuda=cuda)


class Torch(Framework):
    name = "torch"

    def __init__(self, engine, monkeypatch):
        super().__init__(engine)
        self.torch = require("torch")
        self.callback(self.torch.cuda.synchronize)
        # The first launch of a kernel loads it, which waits for the device.
        self.torch.cuda._sleep(1)
        self.read(self.new(0))

    @property
    def current(self):
        return self.torch.cuda.current_stream().cuda_stream

    def on(self, handle):
        return self.torch.cuda.stream(self.torch.cuda.ExternalStream(handle))

    def side(self):
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    @contextlib.contextmanager
    def capturing(self):
        tensor = self.new(0)
        with self.torch.cuda.graph(self.torch.cuda.CUDAGraph()):
            tensor.fill_(1)
            yield

    def busy(self, handle=None, seconds=0.1):
        with Torch.on(self, handle) if handle else contextlib.nullcontext():
            self.torch.cuda._sleep(int(seconds * CYCLES_A_SECOND))
            self.end = self.torch.cuda.current_stream().record_event()

    def is_busy(self):
        return not self.end.query()

    def new(self, value):
        tensor = self.torch.full((NBYTES,), value, dtype=self.torch.uint8, device="cuda")
        self.torch.cuda.current_stream().synchronize()
        return tensor

    def take(self, view):
        return self.torch.from_dlpack(view)

    def from_numpy(self, array):
        return self.torch.from_numpy(array)

    def fill(self, tensor, value):
        tensor.fill_(value)

    def copy(self, dst, src):
        dst.copy_(src, non_blocking=True)

    def read(self, tensor):
        return set(tensor.tolist())

    def free_and_reuse(self, tensor, value):
        tensor.untyped_storage().resize_(0)
        self.others = [self.new(value) for _ in range(50)]


class Cupy(Torch):
    """torch only supplies the long kernel."""

    name = "cupy"

    def __init__(self, engine, monkeypatch):
        self.cupy = require("cupy")
        super().__init__(engine, monkeypatch)

    @property
    def current(self):
        return self.cupy.cuda.get_current_stream().ptr

    def on(self, handle):
        with warnings.catch_warnings(action="ignore"):
            return self.cupy.cuda.ExternalStream(handle)

    def side(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    @contextlib.contextmanager
    def capturing(self):
        # A blocking stream, whose capture forbids any use of the default one.
        with self.cupy.cuda.Stream() as stream:
            stream.begin_capture()
            try:
                yield
            finally:
                stream.end_capture()

    def busy(self, handle=None, seconds=0.1):
        super().busy(handle or self.current, seconds)

    def new(self, value):
        array = self.cupy.full(NBYTES, value, np.uint8)
        self.cupy.cuda.get_current_stream().synchronize()
        return array

    def take(self, view):
        return np.from_dlpack(view) if view.__dlpack_device__() == (1, 0) else self.cupy.from_dlpack(view)

    def from_numpy(self, array):
        return array

    def fill(self, tensor, value):
        tensor.fill(value)

    def copy(self, dst, src):
        ends = [each.ctypes.data if isinstance(each, np.ndarray) else each.data.ptr for each in (dst, src)]
        runtime = self.cupy.cuda.runtime
        runtime.memcpyAsync(*ends, NBYTES, runtime.memcpyDefault, self.current)

    def read(self, tensor):
        return set(tensor.get().tolist())
