"""JAX's oneAPI plug-in on Level Zero memory. `make test-jax` runs these.

The rig runs no GPU machine code, so JAX computes nothing here. Its queued work is copies.
"""

import ctypes
import gc
import importlib
import logging

import numpy as np
import pytest

import dnnl_mem as dm
from tests.backends.level_zero.sycl_support import TWO_GPUS, WITH_OPENCL, held_back, in_child, list_of
from tests.helpers import assert_same
from tests.interop.helpers import assert_drops_cleanly

pytestmark = pytest.mark.rig("jax_oneapi")
MATRIX = np.arange(1 << 16, dtype=np.float32).reshape(256, 256)


def start_jax():
    # The plug-in links to the loader's tracing layer, whose symbols would come before those of the real
    # loader, since that is only a dependency of the rig's shim. So the loader must be there first.
    ctypes.CDLL("libze_loader.so.1")
    # It warns that the platform is experimental, and children must end quietly.
    logging.getLogger("jax._src.xla_bridge").setLevel(logging.ERROR)
    return importlib.import_module("jax")


@pytest.fixture(scope="module")
def jax():
    module = start_jax()
    assert "oneapi" in module.devices()[0].client.platform_version
    return module


def test_jax_takes_our_memory_where_it_lies(engine, jax):
    view = engine.upload(MATRIX)
    array = jax.dlpack.from_dlpack(view[1:])
    assert array.device == jax.devices()[0]
    assert array.unsafe_buffer_pointer() == view.storage.data_handle + MATRIX.strides[0]
    assert_same(np.asarray(array), MATRIX[1:])


def test_we_take_jaxs_memory_where_it_lies(engine, jax):
    array = jax.device_put(MATRIX)
    view = engine.from_dlpack(array)
    assert (view.storage.kind, view.storage.data_handle) == ("device", array.unsafe_buffer_pointer())
    assert_same(view.download(), MATRIX)
    assert_same(view.T.copy().download(), MATRIX.T)


@pytest.mark.parametrize("kind", ["host", "shared"])
def test_memory_that_the_host_can_reach_becomes_an_array_on_the_cpu(engine, jax, kind):
    view = engine.upload(MATRIX, kind)
    array = jax.dlpack.from_dlpack(view)
    assert (array.device.platform, array.unsafe_buffer_pointer()) == ("cpu", view.storage.data_handle)
    assert_same(np.asarray(array), MATRIX)


def test_empty_tensors_cross_both_ways(engine, jax):
    assert jax.dlpack.from_dlpack(engine.upload(MATRIX[:0])).shape == (0, 256)
    assert engine.from_dlpack(jax.device_put(MATRIX[:0])).shape == (0, 256)


def test_jaxs_arrays_are_read_only(engine, jax):
    array = jax.device_put(MATRIX)
    view = engine.from_dlpack(array)
    with pytest.raises(dm.InvalidArgumentError, match="read-only"):
        engine.service_stream.fill(view.storage, 0)
    with pytest.raises(dm.InvalidArgumentError, match="read-only"), view.map():
        pass
    assert_same(np.asarray(jax.dlpack.from_dlpack(view)), MATRIX)


def test_our_memory_lives_as_long_as_jaxs_array(engine, jax):
    view = engine.upload(MATRIX)
    array = jax.dlpack.from_dlpack(view)
    view.storage.close()
    del view
    engine.trim()
    other = engine.upload(-MATRIX)
    assert engine.stats("device").requested == 2 * MATRIX.nbytes
    assert_same(np.asarray(array), MATRIX)
    del array
    gc.collect()
    assert engine.stats("device").requested == other.nbytes


def test_our_memory_outlives_jaxs_array(engine, jax):
    view = engine.upload(MATRIX)
    jax.dlpack.from_dlpack(view).delete()
    engine.trim()
    assert_same(view.download(), MATRIX)


def test_jaxs_memory_lives_as_long_as_our_view(engine, jax):
    def in_use():
        gc.collect()
        return jax.devices()[0].memory_stats()["bytes_in_use"]

    before = in_use()
    view = engine.from_dlpack(jax.device_put(MATRIX))
    other = jax.device_put(-MATRIX).block_until_ready()
    assert in_use() == before + 2 * MATRIX.nbytes
    assert_same(view.download(), MATRIX)
    del view
    engine.trim()
    assert in_use() == before + other.nbytes


def test_jaxs_array_outlives_our_view_and_engine(jax):
    array = jax.device_put(MATRIX)
    with dm.Engine("level_zero") as engine:
        engine.from_dlpack(array).storage.close()
    del engine
    gc.collect()
    assert_same(np.asarray(array), MATRIX)


def test_jaxs_array_may_die_at_any_time():
    assert_drops_cleanly("""
        from tests.backends.level_zero.test_jax_oneapi import start_jax
        jax, engine = start_jax(), dm.Engine("level_zero")
        def make():
            return jax.dlpack.from_dlpack(engine.upload(np.ones(16, np.float32)))
    """)


def test_jax_sees_our_pending_write(engine, jax):
    view = engine.upload(MATRIX)
    with dm.Stream(engine) as stream:
        with held_back(stream.native):
            stream.fill(view.storage, 0)
        assert_same(np.asarray(jax.dlpack.from_dlpack(view)), 0 * MATRIX)


def copy_late(jax, array):
    """JAX's copy of an array within the device, which is still held back when this returns.

    JAX shows only the four queues on which its imports become ready. So it copies an import of the array.
    """
    array.block_until_ready()
    queues = {array.device.get_stream_for_external_ready_events() for _ in range(4)}
    with held_back(*(list_of(queue, "libsycl.so.8") for queue in queues)):
        copy = jax.device_put(jax.dlpack.from_dlpack(array), array.device, may_alias=False)
        assert not copy.is_ready()
    return copy


def test_we_see_jaxs_pending_write(engine, jax):
    copy = copy_late(jax, jax.device_put(MATRIX + 1))
    assert_same(engine.from_dlpack(copy).download(), MATRIX + 1)


@pytest.mark.parametrize("write", ["fill", "map"])
def test_our_write_waits_for_jaxs_pending_read(engine, jax, write):
    view = engine.upload(MATRIX)
    copy = copy_late(jax, jax.dlpack.from_dlpack(view))
    if write == "fill":
        engine.service_stream.fill(view.storage, 0)
    else:
        with view.map(access="discard") as mapped:
            mapped[:] = 0
    assert_same(view.download(), 0 * MATRIX)
    assert_same(np.asarray(copy), MATRIX)


def test_freed_memory_is_not_reused_before_jax_has_read_it(engine, jax):
    copy = copy_late(jax, jax.dlpack.from_dlpack(engine.upload(MATRIX)))
    engine.upload(0 * MATRIX).download()
    assert_same(np.asarray(copy), MATRIX)


def test_each_of_two_gpus_is_the_same_one_to_both():
    code = """
        from tests.backends.level_zero.test_jax_oneapi import start_jax
        jax = start_jax()
        engines = dm.Engine("level_zero:0"), dm.Engine("level_zero:1")
        for device, engine, other in zip(jax.devices(), engines, engines[::-1], strict=True):
            ours = jax.dlpack.from_dlpack(engine.upload(DATA))
            assert (ours.device, np.asarray(ours).tolist()) == (device, DATA.tolist())
            theirs = jax.device_put(DATA, device)
            assert engine.from_dlpack(theirs).download().tolist() == DATA.tolist()
            with pytest.raises(BufferError, match="use an engine on that device"):
                other.from_dlpack(theirs)
    """
    in_child(code, **TWO_GPUS, **WITH_OPENCL)
