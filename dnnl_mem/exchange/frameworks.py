"""What we know of each framework: where it queues its work, and what its tensors do not tell DLPack.

A framework is looked at only once the user's program has imported it, and is never made to start its device.
`runtime/undeclared.py` says what follows from these queues.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Hashable
from functools import partial
from typing import Any

from dnnl_mem import _checks, _os
from dnnl_mem._caller import any_thread_is_within, is_within
from dnnl_mem.drivers import registry
from dnnl_mem.drivers.base import CapturedError, Driver
from dnnl_mem.errors import UnsupportedError
from dnnl_mem.runtime import undeclared
from dnnl_mem.runtime.frameworks import Ask, Framework, Frameworks
from dnnl_mem.runtime.lease import Lease
from dnnl_mem.runtime.queue import Queue

_PER_THREAD_STREAM = 2
_JAX_BACKENDS = "jax._src.xla_bridge"
_JAX_CALLBACKS = ("jax._src.callback", "jax._src.debugging")
_POLL_SECONDS, _STUCK_SECONDS = 0.0002, 1.0
# These frameworks' tensors never change, but their DLPack capsules cannot say so.
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")

_jax_was_inherited = False


def _connect_torch_cuda(torch: Any, driver: Driver) -> Ask | None:
    if not (torch.cuda.is_initialized() and torch.version.cuda):
        return None
    return partial(torch._C._cuda_getCurrentRawStream, driver.dialect.device[1])


def _find_torch_cuda(frameworks: Frameworks, torch: Any, handle: int) -> Queue | None:
    """torch never destroys a stream of its own. We can tell an external one because its id is its handle."""
    index = frameworks.driver.dialect.device[1]
    is_external = handle and torch.cuda.current_stream(index).stream_id == handle
    return _cuda_stream(frameworks, handle, None, bool(is_external))


def _connect_cupy(cupy: Any, driver: Driver) -> Ask:
    ask = partial(cupy.cuda.get_current_stream, driver.dialect.device[1])
    try:
        ask()
    except RuntimeError:
        # Its runtime cannot start, as when it is newer than the driver. So it has no work.
        return bool
    return ask


def _find_cupy(frameworks: Frameworks, cupy: Any, stream: Any) -> Queue | None:
    """A stream lives as long as its object, unless it is an external one, or that of the calling thread."""
    if stream is False:
        return None
    is_external = stream.ptr == _PER_THREAD_STREAM or isinstance(stream, cupy.cuda.ExternalStream)
    return _cuda_stream(frameworks, stream.ptr, stream, is_external)


def _cuda_stream(frameworks: Frameworks, handle: int, owner: object, is_external: bool) -> Queue | None:
    if not (handle and registry.shares_streams(frameworks.driver)):
        return None
    if (queue := frameworks.seen.get(handle)) is not None:
        return queue
    return frameworks.relay(handle) if is_external else frameworks.borrow(handle, owner)


def _connect_torch_xpu(torch: Any, driver: Driver) -> Ask | None:
    """torch numbers the GPUs in its own way, so ours is found by its native handle."""
    if not torch.xpu.is_initialized():
        return None
    with _os.import_lock:
        from dnnl_mem.drivers.level_zero import sycl

    asks = [partial(torch.xpu.current_stream, index) for index in range(torch.xpu.device_count())]
    if len(asks) != 1:
        asks = [ask for ask in asks if sycl.native_queue(ask().sycl_queue).device == driver.native.device]
    return asks[0] if asks else bool


def _find_torch_xpu(frameworks: Frameworks, torch: Any, stream: Any) -> Queue | None:
    return _queue_of(frameworks, stream, torch.xpu)


def _connect_torch_npu(torch: Any, driver: Driver) -> Ask | None:
    return partial(torch.npu.current_stream, driver.dialect.device[1]) if torch.npu.is_initialized() else None


def _find_torch_npu(frameworks: Frameworks, torch: Any, stream: Any) -> Queue:
    """Operators wait in a queue on the host, which only torch_npu's own calls empty."""
    npu, index = torch.npu, frameworks.driver.dialect.device[1]

    def is_idle() -> bool:
        return bool(stream.query() and npu.default_stream(index).query())

    return _on_host(frameworks, stream, partial(npu.synchronize, index), is_idle, npu)


def _connect_jax(bridge: Any, driver: Driver) -> Ask | None:
    return bool if bridge._backends else None


def _find_jax(frameworks: Frameworks, bridge: Any, _: object) -> Queue:
    """JAX shows no queue. Its arrays never change, and it holds an input until the computation has ended."""
    return frameworks.on_host("jax", partial(_wait_for_jax, bridge))


def _wait_for_jax(bridge: Any) -> None:
    for backend in () if _jax_was_inherited else list(bridge._backends.values()):
        for array in backend.live_arrays():
            try:
                if not (array.is_ready() or _wait_unless_stuck(array)):
                    return
            except RuntimeError:
                # A failed computation has ended too, and its error is for whoever asks for its result.
                continue


def _wait_unless_stuck(array: Any) -> bool:
    """Wait for an array, but not inside a JAX callback or behind a stuck one, which may be waiting for us."""
    if is_within(*_JAX_CALLBACKS):
        return False
    moving = time.monotonic()
    while not array.is_ready():
        if not any_thread_is_within(*_JAX_CALLBACKS):
            moving = time.monotonic()
        elif time.monotonic() > moving + _STUCK_SECONDS:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _note_fork() -> None:
    # JAX's threads are gone, so what it had begun never ends.
    global _jax_was_inherited
    with contextlib.suppress(KeyError, AttributeError):
        _jax_was_inherited = bool(sys.modules[_JAX_BACKENDS]._backends)


_os.after_fork(_note_fork)


def known_on(driver: Driver) -> list[Framework]:
    by_backend = {
        "cuda": [
            Framework("torch", _connect_torch_cuda, _find_torch_cuda),
            Framework("cupy", _connect_cupy, _find_cupy),
        ],
        "level_zero": [Framework("torch", _connect_torch_xpu, _find_torch_xpu)],
        "ascend": [Framework("torch", _connect_torch_npu, _find_torch_npu)],
    }
    jax = Framework(_JAX_BACKENDS, _connect_jax, _find_jax, only_reads=True)
    return [*by_backend.get(driver.info.backend, []), jax]


def open_device_of(stream: Any) -> tuple[Driver, int | None]:
    """A driver in the context of a framework's stream, and the stream's native handle if it has just one."""
    is_stream = hasattr(stream, "synchronize")
    if is_stream and hasattr(stream, "sycl_queue"):
        with _os.import_lock:
            from dnnl_mem.drivers.level_zero import sycl

        context, device, handle = sycl.native_queue(stream.sycl_queue)
        return registry.load("level_zero").adopt_device(context, device, None), handle
    if is_stream and hasattr(stream, "cuda_stream"):
        index, number = stream.device_index, stream.cuda_stream
    elif is_stream and hasattr(stream, "device_id") and hasattr(stream, "ptr"):
        # CuPy's default stream is that of whichever device is current.
        index = stream.device_id if stream.device_id >= 0 else sys.modules["cupy"].cuda.runtime.getDevice()
        number = stream.ptr
    else:
        raise TypeError(
            f"stream must be a CUDA or XPU stream of PyTorch or CuPy, not {type(stream).__name__}"
        )
    handle = _checks.handle(number, "the stream's handle")
    return registry.open_device(f"cuda:{index}", None), handle


def _queue_of(frameworks: Frameworks, queue: Any, device_module: Any = None) -> Queue | None:
    """Our queue for an object such as `dpctl.SyclQueue` or `torch.xpu.Stream`; `None` for anything else."""
    if (wait := getattr(queue, "synchronize", None) or getattr(queue, "wait", None)) is None:
        return None
    return _on_host(frameworks, queue, wait, getattr(queue, "query", bool), device_module)


def _on_host(frameworks: Frameworks, name: Hashable, wait: Ask, is_idle: Ask, device_module: Any) -> Queue:
    """A queue that the host waits for. It is left alone while torch's `device_module` captures a graph."""
    is_capturing = getattr(device_module, "is_current_stream_capturing", bool)

    def wait_unless_capturing() -> None:
        if is_capturing():
            raise CapturedError(
                "torch is capturing a graph, so we cannot wait for it; do that before or after"
            )
        wait()

    return frameworks.on_host(name, wait_unless_capturing, lambda: not is_capturing() and is_idle())


def queues_of_producer(frameworks: Frameworks, tensor: object) -> tuple[Queue, ...]:
    """The queue that a tensor on the device keeps for life, as SYCL's do."""
    queue = _queue_of(frameworks, getattr(tensor, "sycl_queue", None))
    return () if queue is None else (queue,)


def queues_of_consumer(frameworks: Frameworks, named: Any) -> tuple[Queue, ...]:
    """The queue that an export's DLPack `stream` or array interface names, or else dpctl's default."""
    dpctl = sys.modules.get("dpctl")
    if dpctl is not None and frameworks.driver.info.backend == "level_zero":
        # dpctl cannot take memory on a device that SYCL hides.
        with contextlib.suppress(dpctl.SyclDeviceCreationError, UnsupportedError):
            if named is None:
                named = _default_sycl_queue(dpctl, frameworks.driver.dialect.device[1])
            elif isinstance(named, dict) and not isinstance(ours := named["syclobj"], str):
                named = dpctl.SyclQueue(ours._get_capsule())
    queue = _queue_of(frameworks, named)
    return () if queue is None else (queue,)


@functools.cache
def _default_sycl_queue(dpctl: Any, index: int) -> object:
    device = dpctl.SyclDevice(str(index))
    return dpctl.get_device_cached_queue((device.sycl_platform.default_context, device))


class Attached:
    """Shares every new allocation with a framework's queue, whose kernels may be given bare addresses."""

    def __init__(self, frameworks: Frameworks, queue: object) -> None:
        frameworks.attach(_queue_of(frameworks, queue))

    def allocated(self, lease: Lease, pool: str, offset: int = 0) -> None:
        undeclared.share(lease)


def is_immutable(tensor: object) -> bool:
    return type(tensor).__module__.partition(".")[0] in _IMMUTABLE


def is_wrapper(tensor: Any) -> bool:
    """Whether a torch tensor merely wraps others, so that its storage has a size and no address."""
    try:
        storage = tensor.untyped_storage()
        return storage.device.type != "meta" and bool(storage.nbytes() and not storage.data_ptr())
    except (AttributeError, NotImplementedError):
        # It is not torch's, or has no storage at all, as a sparse one. Its own `__dlpack__` says so.
        return False
    except RuntimeError:
        return True


def consumer_only_reads() -> bool:
    """Whether an export is for JAX, which never writes, and takes only legacy capsules."""
    return is_within("jax")
