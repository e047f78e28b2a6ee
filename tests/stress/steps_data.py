"""The steps that read and write bytes. Each makes one call, and says what it does to the model."""

from functools import partial
from typing import NamedTuple

import numpy as np

from tests.helpers import load
from tests.stress.model import UNDEFINED, Lane, OpenMap, Operand, check_bytes
from tests.stress.world import step


class Foreign(NamedTuple):
    """A framework's stream, which the engine has not been given."""

    native: int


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
                lane.stream.wait_for(other.stream or other.end)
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
    lane = world.lane(operand) if world.chance(0.5) else None
    stream = lane and lane.stream

    def call():
        opened.append(method(access=access, stream=stream))

    operand.buffer.finish_strays()
    if world.refused(call, (operand, writing)) or not world.attempt(call, operand):
        return
    array = opened[0].array
    if array.flags.c_contiguous:
        world.device.note_host(array.ctypes.data, array.nbytes, writing, "a map opened")
    if access != "discard":
        operand.check(array)
        operand.buffer.uses.clear()
    if writing:
        part = slice(None, None, 1 if access == "discard" else 2)
        values = operand.expected()
        array[part] = values[part] = world.noise(values[part].shape)
        operand.assign(values)
    world.maps.append(OpenMap(opened.pop(), operand.without_target(), access, lane))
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
    if opened.lane is not None and opened.lane.stream and world.chance(0.3) and not direct:
        read_later(world, opened.lane.stream, array)
    if world.chance(0.25):
        keep(
            world,
            partial(check_alias, world, operand, array) if direct else partial(check_bytes, array, array + 0),
        )


def read_later(world, stream, array):
    """A framework queues a copy from a pinned array, and lets go of the array at once."""
    if array.size and world.foreign.query(array.ctypes.data).kind == "host":
        world.device.expect_unchanged(stream.native, array.ctypes.data, array.nbytes)
        world.outcomes["foreign reader"] += 1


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
    if storage.kind == "unknown" or world.is_mapped(operand, writing):
        return
    buffer.order(lane, writing)
    if lane in buffer.declared or (buffer.pooled and lane is buffer.home):
        pass
    elif buffer.pooled and world.chance(world.indirect_share):
        lane.stream.use_all_allocations()
    else:
        storage.use_on(lane.stream)
    buffer.declared.add(lane)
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

    device.launch(stream, kernel, address, **{"writes" if writing else "reads": [operand.target]})
    if writing:
        operand.assign(values)


@step(8)
def use_through_other_engine(world):
    """The other engine on the device wraps the memory, uses it, and drops its storage."""
    operand = world.window(world.handle())
    storage, buffer = operand.target, operand.buffer
    site = world.sites[world.sites[0] is buffer.site]
    # Memory of a pool is kept by the alias itself.
    owner = None if buffer.pooled else storage
    alias = site.engine.wrap(
        storage.data_handle, storage.nbytes, owner=owner, host_accessible=storage.is_host_accessible
    )
    operand, lane = Operand(alias, buffer, operand.values), world.rng.choice(site.lanes)
    buffer.finish_strays()
    if world.chance(0.5):
        value = world.rng.randrange(256)
        write(world, lane, operand, value, partial(lane.stream.fill, alias, value))
    elif not world.refused(partial(load, alias), (operand, False)):
        operand.check(load(alias))


@step(5)
def export(world):
    """A DLPack consumer reads at once, on the host or on its own stream, with no ordering of its own."""
    operand, device = world.window(world.handle()), world.device
    storage, buffer = operand.target, operand.buffer
    if world.is_mapped(operand, False):
        return
    buffer.finish_strays()
    if storage.is_host_accessible:
        array = np.from_dlpack(storage)
        operand.check(array)
        keep(world, partial(check_alias, world, operand.without_target(), array))
        return
    lane = world.lane(operand)
    if world.chance(0.3) and buffer.pooled and not buffer.site.closed:
        view = buffer.site.engine.from_dlpack(storage, stream=lane.stream)
        world.add_alias(view.storage, buffer, operand.values)
    else:
        if world.chance(0.4):
            lane = Lane(Foreign(world.rng.choice((device.default_stream, device.other_stream))))
        if unordered := world.chance(0.2):
            operand.check(load(storage))
        capsule = storage.__dlpack__(stream=-1 if unordered else lane.stream.native)
        if world.chance(0.3):
            keep(world, partial(id, capsule))
    buffer.declared.add("by export")
    before = device.positions()
    run_kernel(world, lane.stream, operand, False)
    if isinstance(lane.stream, Foreign):
        buffer.strays += device.waits_since(before)
    else:
        buffer.note_use(lane, False)
