"""Copying tensors into host memory, so that a save can go on after their owner has changed them.

Invariants:

- The caller has passed the gate with every tensor.
- One engine's tensors share one block of its snapshot pool. The block is pinned, so the device writes it at
  the speed of the link; and the pool keeps it for the next save, until a trim or a shortage takes it.
- A snapshot refers to no tensor, and needs no engine or gate to be read.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from itertools import accumulate

import numpy as np

from dnnl_mem.checkpoint.source import ArraySource, Source, check_files
from dnnl_mem.checkpoint.writing import Tensor
from dnnl_mem.core.state import Core, core_of
from dnnl_mem.drivers.base import Kind
from dnnl_mem.layout import dtypes, host
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.arena import round_up
from dnnl_mem.pool.pools import new_array
from dnnl_mem.runtime import access
from dnnl_mem.transfer.cutter import cut
from dnnl_mem.transfer.ends import End, HostEnd
from dnnl_mem.transfer.scheduler import Scheduler

_ALIGNMENT = 256
_BYTE = np.dtype(np.uint8)


def take(tensors: Collection[Tensor]) -> dict[int, Array]:
    """A packed copy of each tensor, in native byte order, by the tensor's id. Blocks."""
    groups: dict[Core | None, dict[int, Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(core_of(tensor.lease) if isinstance(tensor, Region) else None, {})[id(tensor)] = (
            tensor
        )
    images: dict[int, Array] = {}
    for core, group in groups.items():
        images |= zip(group, _copy(core, list(group.values())), strict=True)
    check_files(tensors)
    return images


def _copy(core: Core | None, tensors: list[Tensor]) -> list[Array]:
    *offsets, nbytes = accumulate((round_up(each.nbytes, _ALIGNMENT) for each in tensors), initial=0)
    block = None if core is None else _pinned_block(core, nbytes)
    memory = new_array((nbytes,), _BYTE) if block is None else block
    images = [
        host.array_at(host.address_of(memory) + offset, dtypes.native(each.dtype), each.shape, owner=memory)
        for each, offset in zip(tensors, offsets, strict=True)
    ]
    on_host: list[tuple[End, Source | ArraySource]] = []
    on_device: list[tuple[Region, Array]] = []
    for tensor, image in zip(tensors, images, strict=True):
        if isinstance(tensor, Source):
            on_host.append((HostEnd.of(image), tensor))
        elif not isinstance(tensor, Region):
            on_host.append((HostEnd.of(image), ArraySource(tensor)))
        elif tensor.lease.origin.maps_directly:
            on_host.append((HostEnd.of(image), ArraySource(tensor.host_array())))
        elif tensor.nbytes:
            on_device.append((tensor, image))
    if core is not None and on_device:
        _download(core, on_device, block is not None)
    sources = [source for _, source in on_host]
    in_order = any(source.needs_order() for source in sources)
    Scheduler().run(partial(cut, on_host), sum(each.nbytes for each in sources), None, (), in_order=in_order)
    return images


def _pinned_block(core: Core, nbytes: int) -> Array | None:
    """`None` if no more can be pinned, where ordinary memory may still serve."""
    pool = core.snapshot_pool
    try:
        lease, address, _, _ = core.allocate(nbytes, Kind.HOST, pool, core.side_queue)
    except MemoryError:
        return None
    finally:
        if core.context.engine_closed:
            pool.retire()
    access.wait_for_users(lease)
    return host.array_at(address, _BYTE, (nbytes,), owner=lease)


def _download(core: Core, pairs: list[tuple[Region, Array]], pinned: bool) -> None:
    # A queue of its own, since any other may be busy with a framework's work, or be captured.
    queue, router = core.queues.create(), core.router

    def download() -> None:
        for region, image in pairs:
            if pinned and region.dtype.isnative and router.packs(region):
                router.queue_packed(queue, region, host.address_of(image), False)
            else:
                router.move(queue, region, image, False)
        queue.wait()

    access.on_private_queues([queue], download, pairs)
