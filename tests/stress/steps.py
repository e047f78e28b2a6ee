"""The steps of the state machine. Each makes one public call, and says what that does to the model."""

import gc
import weakref
from functools import partial
from typing import NamedTuple

import numpy as np

import dnnl_mem as dm
from tests.conformance.helpers import KIB, KINDS, MIB
from tests.stress.model import UNDEFINED, Lane, OpenMap, Operand, check_bytes

STEPS = {}
POOLS = (
    {"limit": 6 * MIB},
    {"limit": 16 * KIB, "min_slab": 4 * KIB},
    {"limit": 8 * MIB, "virtual_memory": False},
    {"max_poolable": 0},
    {"min_slab": 4 * KIB, "capacity": 1},
    {"max_idle": 0},
    {"zero_init": True, "min_slab": 8 * KIB},
)


def step(weight):
    def register(function):
        STEPS[function] = weight
        return function

    return register


class Owner:
    """Stands for a framework's tensor or stream, which is freed as it dies."""


class Foreign(NamedTuple):
    """A framework's stream, which the engine has not been given."""

    native: int


@step(26)
def allocate(world):
    rng, site = world.rng, world.site()
    lane = rng.choice(site.lanes)
    pool, settings = rng.choice(site.pools) if site.pools and world.chance(0.4) else (None, {})
    stream = None if lane is site.lanes[0] else lane.stream
    kind, alignment = rng.choice((*KINDS, "device", "device")), rng.choice((0, 0, 0, 0, 512))
    with world.short_of_memory():
        storage = site.engine.allocate(world.size(), kind, alignment=alignment, stream=stream, pool=pool)
        assert storage.data_handle % (alignment or 64) == 0
        zeroed = settings.get("zero_init")
        buffer = world.add(storage, site, lane, 0 if zeroed else UNDEFINED).buffer
        if zeroed:
            buffer.note_use(lane, True)
    if "limit" in settings:
        assert sum(pool.stats(kind).reserved for kind in KINDS) <= settings["limit"]


@step(5)
def borrow(world):
    site, nbytes, way = world.site(), world.size(), world.rng.choice(("wrap", "pin", "device"))
    if way == "device":
        with world.short_of_memory():
            owner, address = Owner(), world.foreign.allocate(dm.Kind.DEVICE, nbytes)
            weakref.finalize(owner, world.foreign.free, dm.Kind.DEVICE, address)
            world.add(site.engine.wrap(address, nbytes, owner=owner), site, site.lanes[0], pooled=False)
    else:
        array = world.device.host_array(world.noise(nbytes))
        world.add(getattr(site.engine, way)(array), site, site.lanes[0], array, pooled=False)


@step(4)
def alias(world):
    window = world.window(world.handle())
    storage, site = window.target, window.buffer.site
    if world.chance(0.3):
        storage = storage.clone()
    elif world.chance(0.5):
        storage = storage.view(np.uint8).storage
    elif window.buffer.pooled and not site.closed:
        storage = site.engine.wrap(storage.data_handle, storage.nbytes)
    world.add_alias(storage, window.buffer, window.values)


@step(4)
def rebind(world):
    storage, to = world.handle().target.clone(), world.handle()
    buffer = to.buffer
    if buffer.pooled and storage.engine is buffer.site.engine:
        storage.set_data_handle(to.target.data_handle, to.target.nbytes)
    elif not (buffer.pooled or buffer.declared) and len(to.values) == len(buffer.values):
        storage, buffer.rewrapped = to.target.clone(), True
        storage.set_data_handle(buffer.address, owner=Owner())
    else:
        return
    world.add_alias(storage, buffer, to.values)


@step(18)
def drop(world):
    handle = world.handles.pop(world.handles.index(world.handle()))
    if world.chance(0.3):
        handle.target.close()
    elif world.chance(0.1):
        cycle = [handle.target]
        cycle.append(cycle)


def write(world, lane, dst, values, call, *sources):
    """Queue `call`, which gives `dst` these values."""
    if not world.refused(call, (dst, True), *((source, False) for source in sources)):
        for source in sources:
            source.buffer.order(lane, False)
        dst.buffer.order(lane, True)
        dst.assign(values if world.attempt(call, dst, *sources) else UNDEFINED)


def copying(stream, dst, src):
    """The call that copies between two operands or arrays."""
    (to, dst_rows), (source, src_rows) = (
        (side.target, side.rows) if isinstance(side, Operand) else (side, None) for side in (dst, src)
    )
    if dst_rows is None and src_rows is None:
        return partial(stream.copy, to, source)
    return partial(stream.copy_rows, to, source, dst_rows=dst_rows, src_rows=src_rows)


@step(16)
def fill(world):
    dst = world.operand(True)
    if dst.rows is not None:
        dst.rows = None
    lane, nbytes = world.lane(dst), dst.values.size
    if dst.values.ndim == 2:
        pattern = values = world.rng.randrange(256)
    else:
        data = world.noise(world.rng.choice([width for width in (1, 2, 3, 4, 5, 8) if nbytes % width == 0]))
        pattern, values = data.tobytes(), np.tile(data, nbytes // len(data))
    write(world, lane, dst, values, partial(lane.stream.fill, dst.target, pattern))


@step(16)
def upload(world):
    dst = world.operand(True)
    lane, values = world.lane(dst), world.noise(dst.shape)
    array = world.device.host_array(values)
    if world.chance(0.2):
        array, values = array[::-1], values[::-1]
    write(world, lane, dst, values, copying(lane.stream, dst, array))
    array[...] = 0


@step(22)
def copy(world):
    to, source, shape = world.handle(), world.rng.choice(world.handles), world.shape()
    if world.chance(0.5):
        to, source = source, to
    dst, src = world.grid(to, shape, True), world.grid(source, shape, False)
    if not (dst and src and world.chance(0.3)):
        nbytes = min(len(to.values), len(source.values))
        dst, src = world.window(to, nbytes), world.window(source, nbytes)
    if dst.overlaps(src):
        return
    lane = world.lane(world.rng.choice((dst, src)))
    call = copying(lane.stream, dst, src)
    if dst.buffer.site is src.buffer.site:
        write(world, lane, dst, src.expected(), call, src)
    elif not world.refused(call, (dst, True), (src, False)):
        # Between engines the call blocks, and sees all work on its source as a download does.
        src.buffer.finish_strays()
        dst.buffer.finish_strays()
        writer = lane if lane in dst.buffer.site.lanes else dst.buffer.home
        for other in dst.buffer.busy_lanes(True):
            if other is not writer:
                (other.stream or other.end).wait()
        dst.assign(src.expected() if world.attempt(call, dst, src) else UNDEFINED)


@step(3)
def duplicate(world):
    src = world.window(world.handle())
    buffer, lane = src.buffer, src.buffer.default_lane()
    if not (buffer.site.closed or world.refused(src.target.copy, (src, False))):
        buffer.finish_strays()
        with world.short_of_memory():
            world.add(src.target.copy(), buffer.site, lane, src.values).buffer.note_use(lane, True)
            buffer.note_use(lane, False)


@step(10)
def download(world):
    src = world.operand(False)
    array = world.device.host_array(np.zeros(src.shape, np.uint8))[:: world.rng.choice((1, 1, 1, -1))]
    call = copying(world.lane(src).stream, array, src)
    if not world.refused(call, (src, False)):
        src.buffer.finish_strays()
        if world.attempt(call, src):
            src.check(array)


@step(12)
def open_map(world):
    access = world.rng.choice(("read", "read_write", "discard"))
    writing, opened = access != "read", []
    operand = world.operand(writing)
    method = operand.target.map if operand.rows is None else partial(operand.target.map_rows, operand.rows)
    stream = world.lane(operand).stream if world.chance(0.5) else None

    def call():
        opened.append(method(access=access, stream=stream))

    operand.buffer.finish_strays()
    if world.refused(call, (operand, writing)) or not world.attempt(call, operand):
        return
    operand.buffer.uses.clear()
    array = opened[0].array
    if array.flags.c_contiguous:
        world.device.note_host(array.ctypes.data, array.nbytes, writing, "a map opened")
    if access != "discard":
        operand.check(array)
    if writing:
        part = slice(None, None, 1 if access == "discard" else 2)
        values = operand.expected()
        array[part] = values[part] = world.noise(values[part].shape)
        operand.assign(values)
    world.maps.append(OpenMap(opened.pop(), operand.without_target(), access))
    if len(world.maps) > 8 or world.chance(0.6):
        close_map(world, world.maps[-1])


@step(4)
def unmap(world):
    if world.maps:
        close_map(world, world.rng.choice(world.maps))


def close_map(world, opened):
    mapping, operand = opened.mapping, opened.operand
    array, direct = mapping.array, "direct" in repr(mapping)
    operand.check(array)
    if not world.attempt(mapping.unmap, operand):
        assert mapping in operand.buffer.site.engine.map_manager.mappings()
        if opened.access != "discard":
            return
        mapping.__exit__(RuntimeError, RuntimeError(), None)
        operand.assign(UNDEFINED)
    world.maps.remove(opened)
    if world.chance(0.25):
        keep(
            world,
            partial(check_alias, world, operand, array) if direct else partial(check_bytes, array, array + 0),
        )


def keep(world, check):
    """Hold on to something for a while, and then call `check`."""
    world.leftovers.append(check)
    if len(world.leftovers) > 4:
        world.take(world.leftovers)()


def check_alias(world, operand, array):
    if not (operand.buffer.busy_lanes(False) or operand.buffer.strays or world.is_mapped(operand, False)):
        operand.check(array)


@step(14)
def launch(world):
    """A foreign kernel checks its bytes whenever it runs, and may write new ones."""
    operand, writing = world.window(world.handle()), world.chance(0.5)
    storage, buffer, lane = operand.target, operand.buffer, world.lane(operand)
    if storage.kind == "unknown" or buffer.rewrapped or world.is_mapped(operand, writing):
        return
    buffer.order(lane, writing)
    if buffer.pooled and world.chance(0.03):
        lane.stream.use_all_allocations()
    elif not (buffer.pooled and lane is buffer.home):
        storage.use_on(lane.stream)
    buffer.declared = True
    run_kernel(world, lane.stream, operand, writing)


def run_kernel(world, stream, operand, writing):
    device, expected = world.device, operand.expected()
    address, nbytes, values = operand.target.data_handle, len(expected), world.noise(len(expected))

    def kernel(memory):
        try:
            check_bytes(memory[:nbytes], expected)
        except AssertionError as error:
            device._violations.append(f"in a kernel, {error}")
        if writing:
            memory[:nbytes] = values

    device.launch(stream, kernel, address)
    device.note(stream.native, address, nbytes, writing)
    if writing:
        operand.assign(values)


@step(5)
def export(world):
    """A DLPack consumer reads at once, on the host or on its own stream, with no ordering of its own."""
    operand, device = world.window(world.handle()), world.device
    storage, buffer = operand.target, operand.buffer
    if buffer.rewrapped or world.is_mapped(operand, False):
        return
    buffer.finish_strays()
    if storage.is_host_accessible:
        array = np.from_dlpack(storage)
        operand.check(array)
        keep(world, partial(check_alias, world, operand.without_target(), array))
        return
    lane, buffer.declared = world.lane(operand), True
    if world.chance(0.3) and not buffer.site.closed:
        view = buffer.site.engine.from_dlpack(storage, stream=lane.stream)
        world.add_alias(view.storage, buffer, operand.values)
    else:
        if world.chance(0.4):
            lane = Lane(Foreign(world.rng.choice((device.default_stream, device.other_stream))))
        capsule = storage.__dlpack__(stream=lane.stream.native)
        if world.chance(0.3):
            keep(world, partial(id, capsule))
    run_kernel(world, lane.stream, operand, False)
    if isinstance(lane.stream, Foreign):
        buffer.strays.append(device.unfinished(lane.stream.native)[-1].work)
    else:
        buffer.note_use(lane, False)


@step(2)
def wait(world):
    lane = world.rng.choice(world.site().lanes)
    if world.chance(0.5):
        lane.stream.wait()
    elif world.chance(0.5):
        lane.stream.record().wait()
    elif not lane.stream.record().done():
        return
    assert not world.device.unfinished(lane.stream.native)
    lane.waits += 1


@step(3)
def make_progress(world):
    world.device.make_progress()


@step(2)
def replace_stream(world):
    site = world.site()
    if len(site.lanes) > 3:
        lane = site.lanes.pop(world.rng.randrange(1, len(site.lanes)))
        if world.chance(0.5):
            lane.end = lane.stream.record()
        else:
            handle = lane.stream.native
            lane.stream.close()
            assert not world.device.unfinished(handle)
            lane.waits += 1
            if lane.destroy:
                lane.destroy()
        lane.stream = None
    if world.chance(0.7):
        site.lanes.append(Lane(dm.Stream(site.engine)))
    else:
        owner, handle = Owner(), world.foreign.create_stream()
        destroy = weakref.finalize(owner, destroy_stream, world.foreign, handle)
        site.lanes.append(Lane(dm.Stream.from_native(site.engine, handle, owner=owner), destroy=destroy))


def destroy_stream(driver, handle):
    driver.synchronize(handle, None)
    driver.destroy_stream(handle)


@step(2)
def replace_pool(world):
    site, settings = world.site(), world.rng.choice(POOLS)
    if len(site.pools) > 1:
        pool, _ = world.take(site.pools)
        if world.chance(0.5):
            pool.close()
    site.pools.append((dm.Pool(site.engine, **settings), settings))


@step(1)
def trim(world):
    site = world.site()
    if world.chance(0.3):
        gc.collect(1)
    elif site.pools and world.chance(0.5):
        world.rng.choice(site.pools)[0].trim()
    else:
        site.engine.trim()
        # Only whole segments and pages go back, but nothing may be left waiting for a stream.
        assert not any(site.engine.stats(kind).pending for kind in KINDS)


@step(0.3)
def replace_engine(world):
    """The old engine's storages, streams and maps stay in play."""
    site = world.sites.pop(world.chance(0.5))
    site.engine.close()
    site.closed = True
    for lane in site.lanes:
        assert not world.device.unfinished(lane.stream.native)
        lane.waits += 1
    world.sites.append(world.new_site())
