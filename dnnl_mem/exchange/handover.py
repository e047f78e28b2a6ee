"""Handing memory to a consumer: keeping it alive, and ordering the consumer's work against ours.

Invariants:

- A consumer starts after all the work that we know of on the memory, unless it asks not to.
- A consumer on the device becomes a user of the lease, so maps and reuse wait for it.
- A framework may go on to use the memory on other streams, so each export is shared with the frameworks.
- We keep a consumer's stream only if it is known to stay valid. Any other may be destroyed as soon as the
  export returns, so a wait for the whole device stands in for it. Finalizers may not make that wait,
  so the next such export makes it for them.
- A consumer's stream that is being captured gives the lease to its graph.
"""

from __future__ import annotations

from dnnl_mem.core.state import Core
from dnnl_mem.drivers.dialect import UNORDERED
from dnnl_mem.exchange import frameworks
from dnnl_mem.layout.geometry import Shape, packed_strides
from dnnl_mem.layout.host import Carrier
from dnnl_mem.layout.region import Region
from dnnl_mem.runtime import access, undeclared
from dnnl_mem.runtime.lease import Lease
from dnnl_mem.runtime.queue import Queue, Relay


class Export(Carrier):
    """A consumer's hold on a lease, or on some other `owner` of the bytes."""

    __slots__ = ("__weakref__", "lease", "role")

    def __init__(self, core: Core, lease: Lease | None, owner: object = None) -> None:
        self.lease = lease
        self.role = "export"
        self.owner = owner
        core.holders.add(self)


def share(
    core: Core, lease: Lease, named: object = None, on_device: bool = False, is_array: bool = False
) -> Export:
    """Return a consumer's hold, once it has been ordered. `named` is its DLPack stream or array interface."""
    export, known = Export(core, lease), core.frameworks
    undeclared.share(lease, frameworks.queues_of_consumer(known, named) if on_device else ())
    use = lease.block.undeclared
    if not on_device and use is not None and Relay in map(type, use.noted):
        # The consumer will copy on a stream that may be destroyed before we can ask about it.
        access.declare(core.unknown_queues, lease)
    # A NumPy array may be passed on to anyone.
    may_be_read = is_array or (known.readers.current() and frameworks.consumer_only_reads())
    access.hand_out(lease, (), export if may_be_read else None)
    return export


def strides_of(region: Region) -> Shape | None:
    """The strides to tell a consumer, or `None` for those of packed elements."""
    if region.dense and 1 not in region.shape:
        return None
    itemsize = region.dtype.itemsize
    if not region.nbytes or region.strides == packed_strides(region.shape, itemsize):
        return None
    # The stride of an axis with one element moves nothing, but frameworks read the memory format from it.
    axes = zip(region.shape, region.strides, strict=True)
    return tuple(
        step if extent > 1 or (step >= 0 and step % itemsize == 0) else itemsize for extent, step in axes
    )


def to_unknown_stream(core: Core, lease: Lease) -> None:
    """Block until the work on the lease has ended, for a consumer on the device that names no stream."""
    core.unknown_queues.settle()
    to_framework_pool(core, lease)


def to_framework_pool(core: Core, lease: Lease) -> None:
    """Like `to_unknown_stream`, but never waits for the whole device, as a pool may grow during a capture."""
    access.wait_for_users(lease)
    access.declare(core.unknown_queues, lease)


def to_queue(queue: Queue, lease: Lease) -> None:
    access.order_after_users(queue, lease)
    access.declare(queue, lease, ordered=True)


def to_stream(core: Core, lease: Lease, stream: int | None) -> None:
    """Hand over to a consumer on the device, given its DLPack stream number."""
    default = core.driver.dialect.default_stream
    handle = default if stream is None else stream
    if handle == UNORDERED:
        core.unknown_queues.settle()
        access.declare(core.unknown_queues, lease)
    elif handle is not None and (queue := _stream_of_ours(core, handle)) is not None:
        to_queue(queue, lease)
    elif handle is None or default is None:
        to_unknown_stream(core, lease)
    elif (queue := _current_queue(core, handle)) is not None:
        # We do not declare this queue. `share` notes it instead, so that newer queues can take its place.
        access.order_after_users(queue, lease)
        access.keep_if_captured(queue, lease)
    else:
        if not access.hand_to_native(handle, lease):
            core.unknown_queues.settle()
        access.declare(core.unknown_queues, lease)


def _stream_of_ours(core: Core, handle: int) -> Queue | None:
    """The queue of a `Stream` that has this handle. Another engine's will do."""
    service, dialect = core.service, core.driver.dialect
    if handle == dialect.stream_number(service.handle) and not service.closed:
        return service
    if handle == dialect.default_stream:
        return None
    usable = [queue for queue in core.queues.named(handle) if not queue.is_frameworks]
    return min(usable, key=lambda queue: queue.peers is not core.queues, default=None)


def _current_queue(core: Core, handle: int) -> Queue | None:
    return next((each for each in core.frameworks.current() if each.borrowed and each.handle == handle), None)
