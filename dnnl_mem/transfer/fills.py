"""Queueing fills of any layout, with patterns of any length."""

from __future__ import annotations

import numpy as np

from dnnl_mem.drivers.base import Direction, Walk
from dnnl_mem.layout import geometry, host, walks
from dnnl_mem.runtime import access
from dnnl_mem.runtime.queue import Queue
from dnnl_mem.transfer import ends, strided
from dnnl_mem.transfer.staging import Staging

_KERNEL_WIDTHS = (1, 2, 4, 8, 16)
_SEED_BYTES = 64 << 10
# Into and within host memory, and the same for the device's.
_DIRECTIONS = (
    (Direction.HOST_TO_HOST, Direction.HOST_TO_HOST),
    (Direction.HOST_TO_DEVICE, Direction.DEVICE_TO_DEVICE),
)
_PITCHED_SEED_BYTES = 512 << 10


class Fill:
    """One fill on one queue. `reachable` says that the driver allocated the memory, and so can fill it."""

    __slots__ = ("_driver", "_inwards", "_pattern", "_queue", "_reachable", "_staging", "_within")

    def __init__(
        self, queue: Queue, staging: Staging, pattern: bytes, on_device: bool, reachable: bool
    ) -> None:
        self._queue = queue
        self._driver = queue.context.driver
        self._staging = staging
        self._pattern = pattern
        self._reachable = reachable
        self._inwards, self._within = _DIRECTIONS[on_device]

    def queue(self, stream: int, address: int, walk: Walk) -> None:
        driver, pattern, width = self._driver, self._pattern, len(self._pattern)
        if not walk.shape and self._reachable and width in driver.traits.fill_widths and address % width == 0:
            driver.fill(stream, address, pattern, walk.run)
            return
        kernel = strided.kernel_of(driver, self._reachable)
        if kernel is not None and width in _KERNEL_WIDTHS:
            kernel.fill(stream, address, pattern, walk)
        elif not walk.shape:
            self._double(stream, address, walk.run)
        elif kernel is None and walk.run < strided.CALL_BYTES and self._has_pitched_copy(walk):
            self._scatter_seed(stream, address, walk, _PITCHED_SEED_BYTES)
        else:
            self._spread(stream, address, walk)

    def _has_pitched_copy(self, walk: Walk) -> bool:
        copy_2d = self._driver.copy_2d
        return copy_2d is not None and copy_2d.takes(walk.run, walk.dst_strides[-1], walk.run, self._inwards)

    def _double(self, stream: int, address: int, nbytes: int) -> None:
        """Copy in a seed, then double it in place."""
        done = min(nbytes, max(1, _SEED_BYTES // len(self._pattern)) * len(self._pattern))
        self._scatter_seed(stream, address, Walk(done, (), (), ()), done)
        while done < nbytes:
            step = min(done, nbytes - done)
            self._driver.copy(stream, address + done, address, step, self._within)
            done += step

    def _spread(self, stream: int, address: int, walk: Walk) -> None:
        """Fill the first run, then copy what is filled along one axis after another."""
        run, shape, strides, _ = walk
        self.queue(stream, address, Walk(run, (), (), ()))
        for axis in reversed(range(len(shape))):
            rest = (shape[axis] - 1, *shape[axis + 1 :])
            step, _, _ = walks.plan(rest, run, strides[axis:], (0, *strides[axis + 1 :]))
            strided.copy(
                stream, self._driver, address + strides[axis], address, step, self._within, self._reachable
            )

    def _scatter_seed(self, stream: int, address: int, walk: Walk, limit: int) -> None:
        """Repeat the pattern in at most `limit` bytes on the host, and copy those to each part of it."""
        runs = geometry.ghost(address, walk.run, walk.shape, walk.dst_strides)
        nbytes = min(runs.nbytes, limit // walk.run * walk.run)
        seed = np.frombuffer(self._pattern * (nbytes // len(self._pattern)), np.uint8)
        source, kept = host.address_of(seed), self._staging.take(nbytes) or seed
        # From pageable memory, a driver may wait for the queue.
        if not isinstance(kept, np.ndarray):
            host.move(kept.block.address, source, nbytes)
            source = kept.block.address
        packed = geometry.packed_strides(walk.shape, walk.run)

        def scatter() -> None:
            for key in walks.boxes(walk.shape, packed, walk.run, nbytes):
                part = runs[key]
                step = ends.to_image(part)
                strided.copy(stream, self._driver, host.address_of(part), source, step, self._inwards, False)

        access.keeping(self._queue, kept, nbytes, scatter)
