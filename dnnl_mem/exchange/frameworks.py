"""Each framework's habits: where it queues its work, and what it means by a tensor.

A framework is looked at only once the user's program has imported it, and is never made to start its device.
`runtime/frameworks.py` says what follows from these queues.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from functools import partial
from typing import Any

from dnnl_mem.drivers import importing, registry
from dnnl_mem.drivers.base import Driver
from dnnl_mem.errors import UnsupportedError
from dnnl_mem.runtime import ordering
from dnnl_mem.runtime.caller import is_within
from dnnl_mem.runtime.frameworks import Framework, Frameworks
from dnnl_mem.runtime.lease import Lease
from dnnl_mem.runtime.queue import Queue

_PER_THREAD_STREAM = 2
_JAX_BACKENDS = "jax._src.xla_bridge"
# Their tensors never change, which the capsules that they make cannot say.
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")

_jax_was_inherited = False


def _torch_cuda(frameworks: Frameworks, torch: Any) -> Queue | None:
    """torch never destroys a stream of its own. One that it was given has its handle for an id."""
    index = frameworks.index
    if not (torch.cuda.is_initialized() and (handle := torch._C._cuda_getCurrentRawStream(index))):
        return None
    if (queue := frameworks.seen.get(handle)) is not None:
        return queue
    if not (torch.version.cuda and registry.shares_streams(frameworks.driver)):
        return None
    is_external = torch.cuda.current_stream(index).stream_id == handle
    return frameworks.relay(handle) if is_external else frameworks.borrow(handle)


def _cupy(frameworks: Frameworks, cupy: Any) -> Queue | None:
    """A stream lives as long as its object, unless it is an external one, or that of the calling thread."""
    stream = cupy.cuda.get_current_stream(frameworks.index)
    if not (handle := stream.ptr):
        return None
    if (queue := frameworks.seen.get(handle)) is not None:
        return queue
    if not registry.shares_streams(frameworks.driver):
        return None
    is_external = handle == _PER_THREAD_STREAM or isinstance(stream, cupy.cuda.ExternalStream)
    return frameworks.relay(handle) if is_external else frameworks.borrow(handle, stream)


def _torch_xpu(frameworks: Frameworks, torch: Any) -> Queue | None:
    """torch has its own numbers for the GPUs."""
    if torch.xpu.is_initialized():
        count = torch.xpu.device_count()
        for stream in map(torch.xpu.current_stream, range(count)):
            if count == 1 or _device_of(stream.sycl_queue) == frameworks.driver.native.device:
                return _queue_of(frameworks, stream)
    return None


@functools.lru_cache(256)
def _device_of(sycl_queue: int) -> int:
    with importing.lock:
        from dnnl_mem.drivers.level_zero import sycl

    return sycl.native_queue(sycl_queue).device


def _torch_npu(frameworks: Frameworks, torch: Any) -> Queue | None:
    """Operators wait in a queue on the host, which only torch_npu's own calls empty."""
    npu, index = torch.npu, frameworks.index
    if not npu.is_initialized():
        return None

    def is_idle() -> bool:
        return bool(npu.current_stream(index).query() and npu.default_stream(index).query())

    return frameworks.on_host(npu.__name__, partial(npu.synchronize, index), is_idle)


def _jax(frameworks: Frameworks, bridge: Any) -> Queue | None:
    """JAX shows no queue. Its arrays never change, and it holds an input until the computation has ended."""
    if _jax_was_inherited or not bridge._backends:
        return None
    return frameworks.on_host(_JAX_BACKENDS, partial(_wait_for_jax, bridge))


def _wait_for_jax(bridge: Any) -> None:
    for backend in list(bridge._backends.values()):
        for array in backend.live_arrays():
            # A failed computation has ended too, and its error is for whoever asks for its result.
            with contextlib.suppress(RuntimeError):
                if not array.is_ready():
                    # A callback would wait for the computation that it is a part of.
                    if is_within("jax._src.callback", "jax._src.debugging"):
                        return
                    array.block_until_ready()


def _note_fork() -> None:
    # JAX's threads are gone, so what it had begun never ends.
    global _jax_was_inherited
    with contextlib.suppress(KeyError, AttributeError):
        _jax_was_inherited = bool(sys.modules[_JAX_BACKENDS]._backends)


os.register_at_fork(after_in_child=_note_fork)

_BY_BACKEND = {
    "cuda": (Framework("torch", _torch_cuda), Framework("cupy", _cupy)),
    "level_zero": (Framework("torch", _torch_xpu),),
    "ascend": (Framework("torch", _torch_npu),),
}


def known_on(driver: Driver) -> tuple[Framework, ...]:
    return (*_BY_BACKEND.get(driver.info.backend, ()), Framework(_JAX_BACKENDS, _jax, only_reads=True))


def _queue_of(frameworks: Frameworks, queue: Any) -> Queue | None:
    """Ours for a framework's queue object, such as `dpctl.SyclQueue` or `torch.xpu.Stream`, if it is one."""
    wait = getattr(queue, "synchronize", None) or getattr(queue, "wait", None)
    return None if wait is None else frameworks.on_host(queue, wait, getattr(queue, "query", bool))


def queues_of_producer(frameworks: Frameworks, tensor: object) -> list[Queue]:
    """The queue that a tensor on the device keeps for life, as SYCL's do."""
    queue = _queue_of(frameworks, getattr(tensor, "sycl_queue", None))
    return [] if queue is None else [queue]


def queues_of_consumer(frameworks: Frameworks, named: Any) -> list[Queue]:
    """The same for an export, given its DLPack `stream` or its array interface. dpctl has a default."""
    dpctl = sys.modules.get("dpctl")
    if dpctl is not None and frameworks.driver.info.backend == "level_zero":
        # dpctl cannot take memory on a device that SYCL hides.
        with contextlib.suppress(dpctl.SyclDeviceCreationError, UnsupportedError):
            if named is None:
                named = _default_sycl_queue(dpctl, frameworks.index)
            elif isinstance(named, dict) and not isinstance(ours := named["syclobj"], str):
                named = dpctl.SyclQueue(ours._get_capsule())
    queue = _queue_of(frameworks, named)
    return [] if queue is None else [queue]


@functools.cache
def _default_sycl_queue(dpctl: Any, index: int) -> object:
    device = dpctl.SyclDevice(str(index))
    return dpctl.get_device_cached_queue((device.sycl_platform.default_context, device))


class Attached:
    """Shares every new allocation with a framework's queue, whose kernels may be given bare addresses."""

    def __init__(self, frameworks: Frameworks, queue: object) -> None:
        self._frameworks = frameworks
        frameworks.default = tuple(filter(None, [_queue_of(frameworks, queue)]))

    def allocated(self, lease: Lease, pool: str, offset: int = 0) -> None:
        ordering.share(self._frameworks, lease)


def is_immutable(tensor: object) -> bool:
    return type(tensor).__module__.partition(".")[0] in _IMMUTABLE


def has_bytes(tensor: Any) -> bool:
    """Whether a torch tensor is not a mere wrapper, whose storage has a size and no address."""
    try:
        storage = tensor.untyped_storage()
        return storage.device.type != "meta" and bool(storage.data_ptr() or not storage.nbytes())
    except RuntimeError:
        return False
    except AttributeError:
        return True


def consumer_only_reads() -> bool:
    """Whether an export is for a framework that never writes, but takes only legacy capsules."""
    return is_within("jax._src.dlpack")
