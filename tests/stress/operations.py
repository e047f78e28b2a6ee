"""Public operations to fail or interrupt, each on a fresh device with other work in flight.

An operation sets itself up and returns its call. The call can be made again after it has failed, and what
was passed to `Bench.expect` must hold once it has succeeded.
"""

import gc
import itertools
import os
import random
import tempfile
import weakref
from functools import partial

import numpy as np

import dnnl_mem as dm
from tests.helpers import KIB, MIB, assert_same, load, noise, store
from tests.stress.scale import PIPELINED_BYTES
from tests.stress.watchful import WatchfulDevice
from tests.support import require

DATA = noise(4 * KIB)
LARGE = noise(PIPELINED_BYTES)
SHAPE = (64, 64)
ROWS = [5, 1, 9, 40, 2]
OPERATIONS = {}


class Bench:
    def __init__(self):
        self.device = WatchfulDevice(random.Random(0), 16 * MIB, poison=False)
        self.engines = []
        self.engine = self.new_engine()
        self.side = dm.Stream(self.engine)
        self._expected = []
        self.expect(self.busy(), DATA)

    def new_engine(self, **settings):
        self.engines.append(self.device.engine(**settings))
        return self.engines[-1]

    def busy(self, data=DATA, kind="device", engine=None):
        """A storage whose bytes are still on their way, on a stream other than its own."""
        storage = (engine or self.engine).allocate(data.nbytes, kind)
        (dm.Stream(engine) if engine else self.side).copy(storage, data)
        return storage

    def expect(self, storage, data):
        self._expected.append((storage, data))
        return storage

    def verify(self):
        """New memory is handed out once, and all that was expected holds."""
        fresh = [store(self.engine, ~DATA, kind) for kind in ("device", "host") for _ in range(3)]
        storages = [*fresh, *(storage for storage, _ in self._expected)]
        spans = sorted((storage.data_handle, storage.nbytes) for storage in storages)
        assert all(start + size <= following for (start, size), (following, _) in itertools.pairwise(spans))
        for storage, data in self._expected:
            assert_same(load(storage), data.ravel())
        assert not any(engine.map_manager.mappings() for engine in self.engines)

    def close(self):
        """Close the engines, drop everything, and return the device."""
        device = self.device
        while self.engines:
            self.engines.pop().close()
        vars(self).clear()
        gc.collect()
        device.destroy_streams()
        return device


def operation(**variants):
    """Register an operation, once for each named dict of arguments."""

    def register(function):
        for name, arguments in (variants or {"": {}}).items():
            OPERATIONS[f"{function.__name__} {name}".strip()] = partial(function, **arguments)

    return register


def edited(key, data=DATA):
    """The data, with the bits of `key` of its grid flipped."""
    grid = data.reshape(SHAPE).copy()
    grid[key] = ~grid[key]
    return grid


@operation()
def open_engine(bench):
    return lambda: dm.Engine(bench.device).close()


@operation(
    cached={},
    pages={"nbytes": 5 * MIB},
    segment={"virtual_memory": False},
    unpooled={"max_poolable": 0},
    zeroed={"zero_init": True, "max_idle": 0},
)
def allocate(bench, nbytes=DATA.nbytes, **settings):
    pool = dm.Pool(bench.engine, **settings) if settings else None
    bench.engine.allocate(DATA.nbytes)
    return partial(bench.engine.allocate, nbytes, pool=pool)


@operation(moving_pages={"nbytes": 6 * MIB}, reclaiming={"nbytes": 8 * MIB, "kind": "shared"})
def allocate_when_full(bench, nbytes, kind="device"):
    parked = bench.engine.allocate(5 * MIB)
    bench.side.fill(parked.sub_storage(0, KIB), 1)
    bench.expect(bench.engine.upload(wall := noise(2 * MIB)).storage, wall)
    bench.engine.allocate(4 * MIB).use_on(bench.side)
    bench.expect(bench.busy(), DATA)
    return partial(bench.engine.allocate, nbytes, kind)


@operation(small={}, large={"data": LARGE}, unstaged={"staging_limit": 0})
def upload(bench, data=DATA, **settings):
    engine = bench.new_engine(**settings)
    storage = bench.expect(engine.allocate(data.nbytes), data)
    return lambda: engine.service_stream.copy(storage, bench.device.host_array(data))


@operation(small={}, large={"data": LARGE}, unstaged={"staging_limit": 0})
def download(bench, data=DATA, **settings):
    view = bench.busy(data, engine=bench.new_engine(**settings)).view(np.uint8)
    return lambda: assert_same(view.download(bench.device.host_array(~data)), data)


@operation(device={}, host={"kind": "host"})
def copy(bench, kind="device"):
    return partial(
        bench.side.copy, bench.expect(bench.engine.allocate(DATA.nbytes, kind), DATA), bench.busy()
    )


@operation()
def copy_with_overlap(bench):
    data = np.tile(DATA[:64], 64)  # All rows are equal, so that a second try changes nothing.
    grid = bench.expect(bench.busy(data), data).view(np.uint8, SHAPE)
    return partial(bench.side.copy, grid[1:], grid[:-1])


@operation(peers={}, through_host={"kind": "host"})
def copy_between_engines(bench, kind="device"):
    source = bench.busy(kind=kind, engine=bench.new_engine())
    return partial(bench.side.copy, bench.expect(bench.engine.allocate(DATA.nbytes), DATA), source)


@operation()
def copy_rows(bench):
    to = bench.expect(bench.busy(), edited(ROWS)).view(np.uint8, SHAPE)
    return partial(bench.side.copy_rows, to, ~DATA.reshape(SHAPE)[ROWS], dst_rows=ROWS)


@operation()
def duplicate(bench):
    source = bench.busy()
    return lambda: assert_same(source.copy().view(np.uint8).download(), DATA)


@operation(byte={"pattern": b"a"}, long={"pattern": b"abcdefgh"})
def fill(bench, pattern):
    expected = np.frombuffer(pattern * (256 * KIB // len(pattern)), np.uint8)
    return partial(bench.side.fill, bench.expect(bench.engine.allocate(256 * KIB), expected), pattern)


def mapper(storage, rows):
    return (
        partial(storage.view(np.uint8, SHAPE).map_rows, rows) if rows else partial(storage.map, "u1", SHAPE)
    )


MAPS = {"staged": {}, "direct": {"kind": "host"}, "rows": {"rows": ROWS}, "unstaged": {"staging_limit": 0}}


@operation(**MAPS)
def map_to_read(bench, kind="device", rows=None, **settings):
    open_map = mapper(bench.busy(kind=kind, engine=bench.new_engine(**settings)), rows)

    def call():
        mapping = open_map(access="read")
        assert_same(mapping.array, DATA.reshape(SHAPE)[rows or ...])
        mapping.unmap()

    return call


@operation(**MAPS)
def unmap(bench, kind="device", rows=None, **settings):
    storage = bench.busy(kind=kind, engine=bench.new_engine(**settings))
    mapping = mapper(bench.expect(storage, edited(rows or ...)), rows)()
    np.invert(mapping.array, out=mapping.array)
    return mapping.unmap


@operation(wrapped={"way": "wrap"}, pinned={"way": "pin"})
def copy_borrowed(bench, way):
    to = bench.expect(bench.engine.allocate(DATA.nbytes), DATA)
    return lambda: bench.side.copy(to, getattr(bench.engine, way)(bench.device.host_array(DATA)))


@operation(device={}, host={"kind": "host"})
def load_checkpoint(bench, kind="device"):
    descriptor, path = tempfile.mkstemp(".safetensors")
    os.close(descriptor)
    weakref.finalize(bench, os.remove, path)
    require("safetensors.numpy").save_file({"large": LARGE, "small": DATA}, path)

    def call():
        tensors = bench.engine.load_safetensors(path, kind=kind)
        assert_same(tensors["large"].download(), LARGE)

    return call


@operation()
def exchange_by_dlpack(bench):
    source, consumer = bench.busy(), dm.Stream(bench.engine)
    return lambda: assert_same(bench.engine.from_dlpack(source, stream=consumer).download(), DATA)


@operation()
def share(bench):
    importer = bench.new_engine()

    def call():
        shared = bench.engine.allocate(DATA.nbytes, shareable=True)
        bench.side.copy(shared, DATA)
        assert_same(importer.open_ipc(shared.export_ipc()).view(np.uint8).download(), DATA)

    return call


@operation()
def inspect(bench):
    array = DATA.copy()
    return lambda: (
        bench.engine.pointer_info(array.ctypes.data),
        bench.engine.stats(),
        bench.engine.snapshot(),
    )


@operation()
def order_streams(bench):
    storage = bench.busy()

    def call():
        stream = dm.Stream(bench.engine)
        stream.wait_for(bench.side)
        storage.use_on(stream)
        event = stream.record()
        bench.side.wait_for(event)
        event.wait()
        stream.close()

    return call


@operation()
def borrow_stream(bench):
    storage = bench.expect(bench.engine.allocate(DATA.nbytes), DATA)
    theirs = dm.Stream(bench.new_engine())

    def call():
        with dm.Stream.from_native(bench.engine, theirs.native, owner=theirs) as stream:
            stream.copy(storage, DATA)

    return call


@operation(engine={}, pool={"own": True})
def trim(bench, own=False):
    pool = dm.Pool(bench.engine) if own else None
    for kind in ("device", "host"):
        bench.side.fill(bench.engine.allocate(3 * MIB, kind, pool=pool).sub_storage(0, KIB), 1)
    return pool.close if own else bench.engine.trim


def sleeper(bench):
    """A pool with work in flight on small, large, growable and dropped blocks."""
    pool = dm.Pool(bench.engine)
    for data, options in ((DATA, {}), (LARGE, {}), (DATA, {"max_nbytes": 4 * MIB})):
        bench.side.copy(bench.expect(bench.engine.allocate(data.nbytes, pool=pool, **options), data), data)
    bench.side.fill(bench.engine.allocate(3 * MIB, pool=pool).sub_storage(0, KIB), 1)
    return pool


@operation()
def sleep_and_wake(bench):
    pool = sleeper(bench)
    return lambda: (pool.sleep(), pool.wake())


@operation()
def wake_when_full(bench):
    pool = sleeper(bench)
    pool.sleep()
    bench.new_engine().allocate(12 * MIB)
    return pool.wake


@operation(plain={}, zeroed={"zero_init": True})
def grow(bench, **settings):
    storage = bench.engine.allocate(DATA.nbytes, pool=dm.Pool(bench.engine, **settings), max_nbytes=16 * MIB)
    bench.side.copy(bench.expect(storage.clone(), DATA), DATA)
    bench.engine.allocate(8 * MIB)

    def call():
        storage.grow(6 * MIB + KIB)
        bench.side.fill(storage.sub_storage(6 * MIB, KIB), 1)

    return call


@operation()
def allocate_growable(bench):
    return lambda: bench.side.fill(bench.engine.allocate(DATA.nbytes, max_nbytes=4 * MIB), 1)


@operation()
def drop(bench):
    engine = bench.new_engine()
    stream, pool = dm.Stream(engine), dm.Pool(engine, max_poolable=0)
    doomed = [
        engine.allocate(KIB, pool=pool),
        engine.allocate(KIB, stream=stream),
        engine.pin(bytearray(KIB)),
    ]
    for storage in doomed:
        stream.fill(storage, 1)
    doomed += [stream, pool]
    return doomed.clear


@operation()
def close_engine(bench):
    engine = bench.new_engine()
    bench.expect(bench.busy(engine=engine), DATA)
    bench.busy(kind="host", engine=engine)
    return engine.close
