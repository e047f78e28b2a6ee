"""Copies between two devices are right for every kind, pool, layout and stream, whatever came before."""

import contextlib
import random

import numpy as np
import pytest

import dnnl_mem as dm
from tests.helpers import MIB, assert_same, noise, offers
from tests.layouts import DTYPES, random_shape, random_strides

PAGE = 2 * MIB
STEPS = 40


@pytest.fixture
def peer(engine):
    """An engine on another device of the backend. Each simulated device is one of its own."""
    backend, name = engine.info.backend, engine.info.name
    others = [each.name for each in dm.devices() if each.backend == backend and "." not in each.name]
    others = [each for each in others if each != name] or ["sim"] * (backend == "sim")
    if not others:
        pytest.skip(f"needs a second {backend} device")
    with dm.Engine(others[0]) as peer:
        yield peer


class Buffer:
    """A storage, and the bytes that it should hold."""

    def __init__(self, rng, side):
        self.side, engine = side, side.engine
        kind = rng.choice([kind for kind in ("device",) * 4 + ("host", "shared") if offers(engine, kind)])
        self.pool = rng.choice(side.pools)
        nbytes = rng.choice((100_000, PAGE + 100_000, 2 * PAGE + 100_000)) if kind == "device" else 100_000
        self.grows = kind == "device" and self.pool is side.pages and rng.random() < 0.5
        self.storage = engine.allocate(
            nbytes,
            kind,
            pool=self.pool,
            stream=rng.choice(side.streams),
            max_nbytes=16 * PAGE if self.grows else None,
            shareable=kind == "device" and self.pool is None and side.shares and rng.random() < 0.5,
        )
        self.rewrite(rng)

    def rewrite(self, rng):
        self.model = noise(self.storage.nbytes, rng.getrandbits(32)).copy()
        with self.storage.map(access="discard") as array:
            array[:] = self.model

    def pick(self, rng, shape, dtype, dense):
        """A view, which often lies across the end of a page, and the same elements of the model."""
        if dense:
            strides, offset, nbytes = None, 0, np.prod(shape) * np.dtype(dtype).itemsize
        else:
            nbytes = self.model.size + 1
            while nbytes > self.model.size:
                strides, offset, nbytes = random_strides(rng, shape, np.dtype(dtype).itemsize)
        start = rng.choice((0, PAGE - nbytes // 2, rng.randrange(self.model.size)))
        offset += int(max(0, min(start, self.model.size - nbytes)))
        view = self.storage.view(dtype, shape, strides=strides, offset=offset)
        return view, np.ndarray(shape, dtype, self.model, offset, strides)

    def check(self):
        assert_same(self.storage.view("u1").download(), self.model)


class Side:
    """One engine's streams, pools and buffers."""

    def __init__(self, rng, stack, engine):
        self.engine, self.shares = engine, "ipc" in engine.info.abilities
        self.streams = [engine.service_stream, stack.enter_context(dm.Stream(engine))]
        self.pools = [None, stack.enter_context(dm.Pool(engine, max_poolable=0))]
        self.pages = False
        if "virtual_memory" in engine.info.abilities:
            self.pages = stack.enter_context(dm.Pool(engine, virtual_memory=True))
            self.pools += [self.pages] * 3
        self.buffers = [Buffer(rng, self) for _ in range(3)]
        stack.callback(self.buffers.clear)

    def disturb(self, rng):
        """Change which memory lies at the addresses, and what it holds."""
        buffer, change = rng.choice(self.buffers), rng.choice(("sleep", "discard", "trim", "grow"))
        if change == "trim" or not self.pages:
            index = self.buffers.index(buffer)
            del buffer, self.buffers[index]
            self.engine.trim()
            self.buffers.append(Buffer(rng, self))
        elif change == "grow":
            for buffer in (each for each in self.buffers if each.grows and each.model.size < 4 * PAGE):
                buffer.storage.grow(buffer.model.size + PAGE)
                buffer.rewrite(rng)
        else:
            self.pages.sleep(keep=change == "sleep")
            self.pages.wake()
            for each in self.buffers:
                if each.pool is self.pages and (change == "discard" or rng.random() < 0.5):
                    each.rewrite(rng)


def copy_across(rng, dst, src):
    stream = rng.choice(dst.side.streams + src.side.streams)
    if rng.random() < 0.5:
        most = min(dst.model.size, src.model.size)
        shape, dtype, dense = (rng.choice((1, 4099, most // 2, most)),), "u1", (True, True)
    else:
        shape, dtype, dense = random_shape(rng, 60), rng.choice(DTYPES), (rng.random() < 0.3, False)
    dense = rng.sample(dense, 2)
    (target, written), (source, read) = (
        dst.pick(rng, shape, dtype, dense[0]),
        src.pick(rng, shape, dtype, dense[1]),
    )
    # Work that is still queued on either side must be followed.
    for buffer in (each for each in (dst, src) if rng.random() < 0.5):
        value = rng.randrange(256)
        rng.choice(buffer.side.streams).fill(buffer.storage.sub_storage(5, 50_000), value)
        buffer.model[5:50_005] = value
    if shape and rng.random() < 0.2:
        rows = rng.sample(range(shape[0]), min(shape[0], 3))
        stream.copy_rows(target, source, dst_rows=rows, src_rows=rows[::-1])
        written[rows] = read[rows[::-1]]
    else:
        stream.copy(target, source)
        written[...] = read


def copy_through_a_loan(rng, dst, src):
    """An engine that takes another device's memory by its address copies it right, or refuses it."""
    engine, nbytes = dst.side.engine, min(dst.model.size, src.model.size) - 3
    loan = engine.wrap(src.storage.data_handle + 3, nbytes, owner=src.storage)
    stream = rng.choice(dst.side.streams)
    refusal = pytest.raises(dm.MapError) if loan.kind is dm.Kind.UNKNOWN else contextlib.nullcontext()
    with refusal:
        stream.copy(dst.storage.sub_storage(0, nbytes), loan)
        dst.model[:nbytes] = src.model[3 : 3 + nbytes]


@pytest.mark.parametrize("seed", range(6))
def test_any_copy_between_two_devices_is_right(engine, peer, seed):
    rng = random.Random(seed)
    with contextlib.ExitStack() as stack:
        sides = [Side(rng, stack, each) for each in (engine, peer)]
        for _ in range(STEPS):
            if rng.random() < 0.3:
                rng.choice(sides).disturb(rng)
            dst, src = (rng.choice(side.buffers) for side in rng.sample(sides, 2))
            (copy_through_a_loan if rng.random() < 0.15 else copy_across)(rng, dst, src)
            dst.check()
            del dst, src
        for buffer in (buffer for side in sides for buffer in side.buffers):
            buffer.check()
        del buffer
