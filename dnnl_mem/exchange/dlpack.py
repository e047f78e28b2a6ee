"""DLPack in both directions, with the arguments that the array API standard defines.

Host-accessible memory is labelled as the CPU's, the one label that every consumer takes. Shared memory gets
the device's label when `dl_device` asks for it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from dnnl_mem.core.handles import Operand
from dnnl_mem.core.state import Core
from dnnl_mem.drivers import peers
from dnnl_mem.drivers.base import Kind
from dnnl_mem.drivers.dialect import HOST, HOST_TYPES, UNORDERED, Device
from dnnl_mem.exchange import capsule, frameworks, handover
from dnnl_mem.exchange.capsule import CapsuleType, ExchangeError, Received
from dnnl_mem.exchange.handover import Export
from dnnl_mem.exchange.torch_table import table_for
from dnnl_mem.layout import host
from dnnl_mem.layout.geometry import Shape
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.pools import new_array
from dnnl_mem.runtime import access, undeclared
from dnnl_mem.runtime.lease import Lease
from dnnl_mem.runtime.queue import Queue

_DEVICE = Kind.DEVICE
_BOOLEANS, _INTEGERS = (bool, np.bool_), (int, np.integer)
_LAZY_FLAGS = (("is_neg", "resolve_neg"), ("is_conj", "resolve_conj"))


class SupportsDLPack(Protocol):
    """A framework's tensor that has `__dlpack__` and `__dlpack_device__`."""

    @property
    def __dlpack__(self) -> Callable[..., object]:
        """The method that gives a capsule. Its parameters differ between frameworks."""

    def __dlpack_device__(self) -> tuple[int, int]:
        """The type and the number of the tensor's device."""


def device_of(core: Core, lease: Lease) -> Device:
    return HOST if lease.origin.host_accessible else core.driver.dialect.device


def export(
    core: Core, region: Region, stream: object, max_version: object, dl_device: object, copy: object
) -> CapsuleType:
    """Implement `__dlpack__` for a region."""
    lease, nbytes, dtype = region.lease, region.nbytes, region.dtype
    access.check_usable(lease, nbytes, "export")
    if copy is not None and not isinstance(copy, _BOOLEANS):
        raise TypeError(f"copy must be True, False or None, not {type(copy).__name__}")
    versioned = max_version is not None and _pair(max_version, "max_version")[0] >= 1
    code = capsule.type_code(dtype)
    device = device_of(core, lease)
    if dl_device is not None and (wanted := _pair(dl_device, "dl_device")) != device:
        device, copy = wanted, _must_copy(core, lease, wanted, copy)
    number = None if stream is None else _stream_number(core, device, stream)
    on_device, copied = device != HOST, bool(copy)

    strides, read_only = None, False
    if copied:
        access.check(region, False, "copy")
    else:
        strides, read_only = handover.strides_of(region), region.read_only
        if strides is not None:
            _check_strides(strides, dtype.itemsize)
        if on_device and nbytes and region.address % dtype.itemsize:
            raise ExchangeError(
                f"cannot export {dtype.itemsize}-byte items at {region.address:#x}: a device faults "
                "on misaligned ones; pass copy=True"
            )
        if read_only and not versioned:
            if not frameworks.consumer_only_reads():
                raise ExchangeError(
                    "this memory is read-only, which DLPack can say only from version 1.0; pass "
                    "max_version=(1, 0), or export a copy"
                )
            read_only = False

    if copied and not on_device:
        array = new_array(region.shape, dtype)
        core.router.move(core.queue_for(lease), region, array, False)
        holder, address = Export(core, None, array), host.address_of(array)
    else:
        if copied:
            region = core.duplicate(region, _DEVICE, core.default_pool, core.service)
        lease, address = region.lease, region.address
        if nbytes and on_device:
            handover.to_stream(core, lease, number)
        elif nbytes and number != UNORDERED:
            access.wait_for_users(lease)
        holder = handover.share(core, lease, stream, on_device) if nbytes else Export(core, lease)
        if nbytes and not on_device and number != UNORDERED:
            undeclared.share_on_host(lease, holder)
    if not nbytes:
        address = 0
        if on_device and not core.driver.dialect.empty_is_null:
            lease, address, _, _ = core.allocate(1, _DEVICE, core.default_pool, core.service)
            holder = Export(core, lease)
    return capsule.pack(
        holder, address, dtype, code, region.shape, strides, device, versioned, read_only, copied
    )


def import_region(core: Core, x: Any, queue: Queue) -> Region:
    """The elements of a producer's tensor, with its queued work ordered before `queue`."""
    table = table_for(type(x))  # type: ignore[arg-type]
    tensor: Any = None
    if table is not None and (described := table.take(core, x, queue)) is not None:
        on_host = described[0] == HOST
        read_only, ordered, labelled = False, True, not on_host
    else:
        tensor, on_host, ordered = _receive(core, x, queue)
        described, dialect = tensor.described, core.driver.dialect
        read_only = tensor.read_only or frameworks.is_immutable(x)
        # A producer that shares our stream numbers shares our addresses too, so we can trust its label.
        labelled = not on_host and dialect.default_stream is not None and described[0] == dialect.device
        x = x._region.lease if isinstance(x, Operand) else x
    _, address, (dtype, shape, strides, low, nbytes) = described
    if not nbytes:
        lease, address, _, _ = core.addresses.null(Kind.HOST if on_host else _DEVICE)
        return Region(lease, address, read_only, dtype, shape, strides)
    start = address + low
    if start <= 0:
        if table is not None:
            _require_own_bytes(x)
        raise ExchangeError(f"a tensor of shape {shape} cannot lie at address {address:#x}")
    kind = _DEVICE if labelled else None
    owner = x if hasattr(x, "is_neg") else None
    lease = core.addresses.wrap(start, nbytes, owner, on_host, False, kind, x, tensor)[0]
    origin = lease.origin
    is_new = not origin.pooled and origin.keeper is None
    if is_new and owner is not None and origin.movable is None and address == x.data_ptr():
        raise ExchangeError(
            f"a tensor of shape {shape} does not fit in its storage, which may have been freed"
        )
    if not (on_host or labelled):
        _check_reachable(core, lease, start)
    queues = () if ordered or on_host else frameworks.queues_of_producer(core.frameworks, x)
    if queues or lease.block.undeclared is None or not is_new:
        undeclared.share(lease, queues)
    if on_host and is_new and origin.movable is None:
        undeclared.share_on_host(lease, lease)
    elif not (on_host or ordered):
        for each in (*core.frameworks.current(), *queues):
            each.try_wait()
        core.unknown_queues.wait()
    if is_new:
        origin.home = queue
    if not is_new or origin.base is not None:
        handover.to_queue(queue, lease)
    elif queue is not core.service:
        access.declare(queue, lease)
    return Region(lease, address, read_only, dtype, shape, strides)


def _receive(core: Core, x: Any, queue: Queue) -> tuple[Received, bool, bool]:
    """The tensor in a capsule, whether it is on the host, and whether its producer has ordered `queue`."""
    try:
        hand_over, locate = x.__dlpack__, x.__dlpack_device__
    except AttributeError:
        if type(x).__name__ != "PyCapsule":
            raise TypeError(
                f"from_dlpack takes a tensor with __dlpack__ and __dlpack_device__, or a capsule, not "
                f"{type(x).__name__}; use wrap() for a buffer"
            ) from None
        tensor = Received(x)
        return tensor, _is_host(core, tensor.described[0]), False
    if hasattr(x, "is_neg"):
        _require_own_bytes(x)
    dialect = core.driver.dialect
    on_host = _is_host(core, announced := locate())
    # Where DLPack gives stream numbers no meaning, only our own exports understand them.
    ordered = not on_host and (dialect.default_stream is not None or isinstance(x, Operand))
    stream = dialect.stream_number(queue.expose()) if ordered else None
    if ordered and not frameworks.is_immutable(x) and access.follow_around_capture(queue, core.frameworks):
        stream = UNORDERED
    try:
        packed = hand_over(stream=stream, max_version=capsule.VERSION)
    except TypeError:
        packed = hand_over(stream=stream) if ordered else hand_over()
    tensor = Received(packed)
    device = tensor.described[0]
    return tensor, on_host if device == announced else _is_host(core, device), ordered


def _require_own_bytes(x: Any) -> None:
    """A torch tensor may wrap others, or leave a negation or conjugation undone. DLPack cannot say so."""
    if frameworks.is_wrapper(x):
        raise ExchangeError(
            f"this {type(x).__name__} has no bytes of its own; import the plain tensor that it wraps, as a "
            "DTensor's to_local() gives it"
        )
    for flag, remedy in _LAZY_FLAGS:
        if (is_set := getattr(x, flag, None)) is not None and is_set() is True:
            raise ExchangeError(f"the tensor's bytes are not its values ({flag}); import its {remedy}()")


def _pair(value: Any, name: str) -> tuple[int, int]:
    try:
        first, second = value
        return first.__index__(), second.__index__()
    except (TypeError, ValueError, AttributeError):
        raise TypeError(f"{name} must be a pair of integers or None, not {value!r:.80}") from None


def _must_copy(core: Core, lease: Lease, wanted: Device, copy: object) -> bool:
    """Whether to copy for a device other than the one that the memory is labelled with."""
    ours = core.driver.dialect.device
    if wanted not in (HOST, ours):
        raise ExchangeError(
            f"memory on {core.driver.info.name} cannot go to DLPack device {wanted}; "
            f"ask for {' or '.join(map(str, sorted({HOST, ours})))}"
        )
    if lease.origin.kind is Kind.SHARED:
        return bool(copy)
    if copy is not None and not copy:
        raise ExchangeError(
            f"{lease.origin.kind} memory on {core.driver.info.name} reaches DLPack device {wanted} only "
            "by a copy; leave out copy=False"
        )
    return True


def _stream_number(core: Core, device: Device, stream: object) -> int | None:
    dialect = core.driver.dialect
    if not isinstance(stream, _INTEGERS) or isinstance(stream, bool):
        if dialect.default_stream is not None or device == HOST:
            raise TypeError(f"stream must be an integer or None, not {type(stream).__name__}")
        # A framework's own queue object, which we cannot order, so the export waits on the host.
        return None
    number = int(stream)
    if number == UNORDERED:
        return number
    if device == HOST:
        raise ExchangeError(f"a consumer on the host has no streams, but got {number}; pass stream=None")
    if not dialect.is_stream(number):
        raise ExchangeError(f"{number} is not a DLPack stream; {dialect.stream_advice}")
    return number


def _check_strides(strides: Shape, itemsize: int) -> None:
    # DLPack allows negative strides, but PyTorch aborts the process on them.
    if any(stride < 0 or stride % itemsize for stride in strides):
        raise ExchangeError(
            f"cannot export strides {strides}: consumers need multiples of the item size, "
            f"{itemsize}, that are not negative; pass copy=True"
        )


def _is_host(core: Core, device: Device) -> bool:
    """Whether a producer's memory is the host's rather than this device's. Raises if it is neither."""
    family, index = device
    if family in HOST_TYPES:
        return True
    if not core.driver.dialect.accepts(device):
        ours = core.driver.dialect.device
        raise ExchangeError(
            f"the tensor is on DLPack device {(int(family), index)}, but {core.driver.info.name} is {ours}; "
            "use an engine on the tensor's device, or move the tensor"
        )
    return False


def _check_reachable(core: Core, lease: Lease, address: int) -> None:
    driver, name, kind = core.driver, core.driver.info.name, lease.origin.kind
    if kind is Kind.UNKNOWN or (kind is Kind.DEVICE and not driver.dialect.exact_index):
        if peers.is_on_another_device(driver, owner := driver.query(address).device):
            raise ExchangeError(f"the tensor is on {owner}, not {name}; use an engine on that device")
    if kind is Kind.UNKNOWN:
        raise ExchangeError(
            f"{name} does not know the tensor's memory at {address:#x}, so it belongs to another device or "
            "context; borrow the framework's context with Engine.from_native"
        )
