"""dpctl and dpnp on Level Zero memory. `make test-dpctl` runs these."""

import importlib

import numpy as np
import pytest

import dnnl_mem as dm
from tests.backends.level_zero.sycl_support import (
    copy_late,
    delay,
    dpnp_tensors,
    everywhere,
    held_back,
    usm_at,
)
from tests.helpers import KINDS, assert_same
from tests.interop.helpers import assert_drops_cleanly, run_example

pytestmark = everywhere
MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)
WAYS = ["DLPack", "the array interface", "an import", "a queue of the user's"]


@pytest.fixture(scope="module")
def usm():
    return importlib.import_module("dpctl.memory")


@pytest.fixture(scope="module")
def tensors():
    return dpnp_tensors()


def test_the_example():
    assert run_example("dpctl_exchange.py").splitlines() == [
        "dpctl read and wrote our device memory",
        "we read and wrote dpctl's device memory",
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_dpctl_shares_our_memory_and_keeps_it_past_close(engine, usm, kind):
    storage = engine.upload(MATRIX, kind).storage
    seen = usm.as_usm_memory(storage)
    assert (seen.get_usm_type(), seen._pointer) == (kind, storage.data_handle)
    storage.close()
    assert engine.stats(kind).requested == MATRIX.nbytes
    assert seen.copy_to_host().tobytes() == MATRIX.tobytes()


@pytest.mark.parametrize("kind", KINDS)
def test_we_detect_and_edit_dpctls_memory(engine, usm, kind):
    theirs = getattr(usm, f"MemoryUSM{kind.title()}")(64)
    storage = engine.wrap(theirs._pointer, 64, owner=theirs)
    assert storage.kind == kind
    with storage.map(access="discard") as array:
        array[:] = range(64)
    assert theirs.copy_to_host().tolist() == list(range(64))


def test_dpnp_takes_our_dlpack(engine, tensors):
    view = engine.upload(MATRIX)
    tensor = tensors.from_dlpack(view[1:])
    assert tensor._pointer == view.storage.data_handle + 16
    assert_same(tensors.asnumpy(tensor), MATRIX[1:])


def test_an_empty_export_points_to_device_memory_as_torch_needs(engine, tensors):
    tensor = tensors.from_dlpack(engine.upload(MATRIX[:0]))
    assert tensor.shape == (0, 4)
    found = engine.pointer_info(tensor.usm_data._pointer)
    assert (found.kind, found.pool) == ("device", engine.default_pool)


def test_strides_and_offsets_count_elements(engine, usm, tensors):
    view = engine.upload(MATRIX)
    assert_same(tensors.asnumpy(tensors.asarray(view[1:, ::2])), MATRIX[1:, ::2])
    # dpnp ignores the offset that negative strides need; dpctl does not.
    assert usm.as_usm_memory(view[::-1]).copy_to_host().tobytes() == MATRIX.tobytes()


def test_we_take_dpnps_dlpack(engine, tensors):
    tensor = tensors.asarray(MATRIX)
    with engine.from_dlpack(tensor[1:, ::2]).map() as array:
        array *= -1
    expected = MATRIX.copy()
    expected[1:, ::2] *= -1
    assert_same(tensors.asnumpy(tensor), expected)


def share(engine, tensors, way):
    """A view of ours and a tensor of dpnp's over the same copy of `MATRIX`."""
    if way in ("DLPack", "the array interface"):
        view = engine.upload(MATRIX)
        return view, (tensors.from_dlpack if way == "DLPack" else tensors.asarray)(view)
    queue = None if way == "an import" else importlib.import_module("dpctl").SyclQueue("level_zero:gpu")
    tensor = tensors.asarray(MATRIX, sycl_queue=queue)
    return engine.from_dlpack(tensor), tensor


@pytest.mark.parametrize("way", WAYS)
def test_a_download_waits_for_a_write_on_the_tensors_own_queue(engine, tensors, way):
    view, tensor = share(engine, tensors, way)
    source = tensors.asarray(-MATRIX, sycl_queue=tensor.sycl_queue)
    copy_late(tensor.sycl_queue, tensor.usm_data, source.usm_data)
    # After an export we also wait for the whole device, if the loader can. That would hide a missing wait.
    ours = engine._open_core().frameworks.seen[tensor.sycl_queue]
    waited = ours.backlog.completed
    assert_same(view.download(), -MATRIX)
    assert ours.backlog.completed > waited


@pytest.mark.parametrize("way", WAYS)
def test_a_fill_waits_for_the_tensors_earlier_read(engine, tensors, way):
    view, tensor = share(engine, tensors, way)
    earlier = tensors.asarray(-MATRIX, sycl_queue=tensor.sycl_queue)
    copy_late(tensor.sycl_queue, earlier.usm_data, tensor.usm_data)
    engine.service_stream.fill(view.storage, 0)
    engine.service_stream.wait()
    tensor.sycl_queue.wait()
    assert_same(tensors.asnumpy(earlier), MATRIX)


@pytest.mark.parametrize("way", WAYS)
def test_the_tensors_later_read_sees_a_fill(engine, tensors, way):
    view, tensor = share(engine, tensors, way)
    delay(engine.service_stream.native)
    engine.service_stream.fill(view.storage, 0)
    assert_same(tensors.asnumpy(tensor), 0 * MATRIX)


def test_an_import_waits_for_the_producers_write(engine, tensors):
    tensor, source = tensors.asarray(MATRIX), tensors.asarray(-MATRIX)
    with dm.Stream(engine) as stream:
        target = engine.allocate(MATRIX.nbytes, stream=stream).view(MATRIX.dtype, MATRIX.shape)
        copy_late(tensor.sycl_queue, tensor.usm_data, source.usm_data)
        stream.copy(target, engine.from_dlpack(tensor, stream=stream))
        stream.wait()
        assert_same(target.download(), -MATRIX)


@pytest.mark.parametrize("way", ["from_dlpack", "asarray"])
def test_an_export_waits_for_our_write(engine, tensors, way):
    view = engine.upload(MATRIX)
    # The first export starts SYCL, which would outlast the hold.
    getattr(tensors, way)(engine.upload(MATRIX))
    with dm.Stream(engine) as stream:
        with held_back(stream.native):
            stream.fill(view.storage, 0)
        assert_same(tensors.asnumpy(getattr(tensors, way)(view)), 0 * MATRIX)


def test_freed_memory_is_not_reused_before_the_consumer_has_read_it(engine, tensors):
    view, tensor = share(engine, tensors, "DLPack")
    queue, address = tensor.sycl_queue, tensor._pointer
    read = tensors.asarray(-MATRIX, sycl_queue=queue)
    copy_late(queue, read.usm_data, usm_at(queue, address, MATRIX.nbytes))
    del view, tensor
    engine.upload(0 * MATRIX).download()
    queue.wait()
    assert_same(tensors.asnumpy(read), MATRIX)


def test_dpctl_memory_may_die_at_any_time():
    assert_drops_cleanly("""
        import dpctl.memory
        engine = dm.Engine("level_zero")
        def make():
            return dpctl.memory.as_usm_memory(engine.allocate(64))
    """)
