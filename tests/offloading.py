"""A model for the schedule of `offload` that needs no framework: each block's compute copies its slot out."""

import numpy as np

import dnnl_mem as dm
from dnnl_mem.interop._offload.schedule import Schedule, Slot
from tests.helpers import noise

SIZES = [4096, 65536, 512, 65536, 20480, 65536]
USUAL = list(range(len(SIZES)))
ORDERS = {
    "usual": USUAL,
    "reversed": USUAL[::-1],
    "skipping": [0, 3, 5],
    "repeating": [0, 0, 1, 0, 2, 2, 2, 1, 0, 1],
    "twice": USUAL * 2,
    "none": [],
}


class Model:
    def __init__(self, engine, slots=2, unpinned=(), pool=None):
        self.engine, self.stream = engine, dm.Stream(engine)
        self.arrays, blocks = [], []
        for block, size in enumerate(SIZES):
            if block in unpinned:
                self.arrays.append(array := np.empty(size, np.uint8))
                blocks.append([(0, array[:256]), (256, array[256:])])
            else:
                blocks.append(engine.allocate(size, "host"))
                self.arrays.append(np.asarray(blocks[-1]))
        self.slots = [Slot(engine, max(SIZES), 512, pool) for _ in range(slots)]
        self.schedule = Schedule(blocks, self.slots)
        self.edit(0)

    def edit(self, seed):
        """As a framework would, with no word to the engine."""
        for block, array in enumerate(self.arrays):
            array[:] = noise(array.size, 100 * seed + block)

    def call(self, order, stream=None, caller="root"):
        """Each use's result, not waited for, and what it should be."""
        stream = stream or self.stream
        results = [self.engine.empty(SIZES[block], np.uint8, stream=stream) for block in order]
        self.schedule.begin(stream, caller, USUAL)
        for block, result in zip(order, results, strict=True):
            slot = self.schedule.acquire(block, stream)
            stream.copy(result, slot.storage.sub_storage(0, SIZES[block]))
            self.schedule.release(slot, stream)
        self.schedule.end(stream)
        return [(result, self.arrays[block].copy()) for block, result in zip(order, results, strict=True)]


def are_right(results):
    return all(np.array_equal(result.download(), expected) for result, expected in results)
