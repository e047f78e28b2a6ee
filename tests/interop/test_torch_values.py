"""Real torch tensors whose bytes are not what they seem, or do not stay where they were."""

import gc
import weakref
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest

import dnnl_mem as dm
from tests.support import require, run_python

torch = require("torch")
pytestmark = pytest.mark.frameworks

MOVES = {
    "share_memory_": lambda tensor: tensor.share_memory_(),
    "resize_": lambda tensor: tensor.resize_(1 << 20),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
}
BORROWS = {
    "from_dlpack": lambda engine, tensor: engine.from_dlpack(tensor[1:]),
    "owner": lambda engine, tensor: engine.wrap(
        tensor.data_ptr(), 64, owner=tensor, host_accessible=True
    ).view("f4"),
    "storage as owner": lambda engine, tensor: engine.wrap(
        tensor.data_ptr(), 64, owner=tensor.untyped_storage(), host_accessible=True
    ).view("f4"),
    "imported twice": lambda engine, tensor: engine.from_dlpack(engine.from_dlpack(tensor)),
}


@pytest.mark.parametrize("nbytes", [0, 16])
def test_a_subclass_whose_storage_was_freed_or_shrunk_is_refused(engine, nbytes):
    """It comes through `__dlpack__`, as every tensor does from a torch without the C exchange API."""
    tensor = torch.ones(64)[8:].as_subclass(Subclass)
    tensor.untyped_storage().resize_(nbytes)
    with pytest.raises(BufferError, match=r"does not fit in its storage|cannot lie at address"):
        engine.from_dlpack(tensor)


@pytest.mark.parametrize("lazy", [lambda z: z.conj().imag, lambda z: z.conj()], ids=["neg", "conj"])
def test_a_lazy_tensor_is_refused(engine, lazy):
    tensor = lazy(torch.tensor([1 + 2j, 3 + 4j]))
    with pytest.raises(BufferError, match="resolve_"):
        engine.from_dlpack(tensor)
    with pytest.raises(TypeError, match="resolve_"):
        engine.upload(tensor)
    assert engine.from_dlpack(tensor.resolve_conj().resolve_neg()).download().tolist() == tensor.tolist()


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("borrow", BORROWS)
def test_a_tensor_that_moved_its_bytes_raises_at_the_next_use(engine, borrow, move):
    tensor, stream = torch.ones(16), engine.service_stream
    view = BORROWS[borrow](engine, tensor)
    storage, other = view.storage, engine.empty(view.shape, view.dtype)
    MOVES[move](tensor)
    uses = [view.download, view.map, view.copy, view.__dlpack__, storage.clone, lambda: view.data_handle]
    for use in [
        *uses,
        lambda: stream.fill(view, 0),
        lambda: stream.copy(other, view),
        lambda: np.asarray(view),
    ]:
        with pytest.raises(dm.InvalidArgumentError, match="moved"):
            use()
    storage.set_data_handle(0)


def test_an_array_over_such_a_tensor_raises_too(engine):
    tensor = torch.ones(16)
    storage = engine.wrap(tensor.numpy()[2:])
    tensor.share_memory_()
    with pytest.raises(dm.InvalidArgumentError, match="moved"):
        storage.map()


def test_a_tensor_that_is_given_other_data_leaves_us_the_old(engine):
    tensor = torch.ones(1 << 20)
    view = engine.from_dlpack(tensor)
    tensor.data = torch.zeros(4)
    _overwrites = [torch.full((1 << 20,), 7.0) for _ in range(3)]
    assert (view.download() == 1).all()


def test_a_batch_of_one_stays_channels_last(engine):
    tensor = torch.zeros(1, 8, 4, 4).contiguous(memory_format=torch.channels_last)
    back = torch.from_dlpack(engine.from_dlpack(tensor))
    assert back.stride() == tensor.stride()
    assert torch.nn.Conv2d(8, 8, 1)(back).is_contiguous(memory_format=torch.channels_last)


def test_a_capsule_of_torchs_is_imported(engine):
    capsule = torch.utils.dlpack.to_dlpack(torch.arange(4))
    assert engine.from_dlpack(capsule).download().tolist() == [0, 1, 2, 3]


@pytest.mark.gpu
def test_torch_gets_an_exception_for_negative_strides_and_cupy_the_values():
    with dm.Engine("cuda") as engine:
        view = engine.upload(np.arange(4))[::-1]
        with pytest.raises(TypeError, match="read only"):
            torch.as_tensor(view, device="cuda")
        assert require("cupy").asarray(view).tolist() == [3, 2, 1, 0]


@pytest.mark.gpu
def test_staging_outlasts_torchs_asynchronous_read():
    from dnnl_mem.interop.torch import attach

    engine, _ = attach()
    view = engine.upload(np.ones(1024, np.float32))
    with view.map(access="read") as array:
        torch.cuda._sleep(200_000_000)
        tensor = torch.from_dlpack(array).cuda(non_blocking=True)
    del array
    engine.upload(np.zeros(1024, np.float32))
    assert tensor.sum().item() == 1024


def send_to_worker(tensor):
    ForkingPickler.dumps(tensor)


ARRAYS = {
    "map": lambda view: view.map(access="read").array,
    "asarray": np.asarray,
    "export": np.from_dlpack,
}


@pytest.mark.parametrize("move", [*MOVES, "sent to a worker"])
@pytest.mark.parametrize("array_of", ARRAYS)
def test_an_array_over_an_import_outlives_the_tensors_move(engine, array_of, move):
    # Large enough for the C library to unmap it when it is freed.
    tensor = torch.ones(9 << 20)
    view, earlier = engine.from_dlpack(tensor), engine.from_dlpack(tensor)
    array = ARRAYS[array_of](view)
    del view, earlier
    (MOVES | {"resize_": lambda each: each.resize_(10 << 20)}).get(move, send_to_worker)(tensor)
    assert tensor.untyped_storage().data_ptr() != array.ctypes.data
    assert array.sum() == 9 << 20


@pytest.mark.parametrize("moved", [False, True])
def test_the_bytes_are_freed_once_with_the_last_of_the_tensor_and_its_imports(engine, moved):
    memory = np.ones(16, np.float32)
    tensor, alive = torch.from_numpy(memory), weakref.ref(memory)
    views = [engine.from_dlpack(tensor), engine.from_dlpack(tensor[2:])]
    del memory
    if moved:
        tensor.share_memory_()
    views.pop()
    assert alive() is not None
    views.pop()
    assert (alive() is None) == moved
    assert tensor.sum() == 16
    del tensor
    assert alive() is None


def test_a_shared_tensor_stays_shared_and_cannot_be_freed_under_a_map(engine):
    tensor = torch.ones(16).share_memory_()
    with engine.from_dlpack(tensor).map() as array:
        assert tensor.is_shared()
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)
        array += 1
    assert tensor.sum() == 32


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("rows", [None, [3, 1]])
def test_a_writing_map_of_a_tensor_that_moves_ends_and_raises(engine, move, rows):
    tensor = torch.ones(16)
    view = engine.from_dlpack(tensor)
    with pytest.raises(dm.InvalidArgumentError, match="moved its bytes"):
        with view.map() if rows is None else view.map_rows(rows) as array:
            MOVES[move](tensor)
            array[:] = 7
    assert not engine.map_manager.mappings()
    assert (array == 7).all()


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
def test_a_tensor_that_keeps_its_own_import_is_collected(engine, kind):
    memory = np.ones(16, np.float32)
    tensor, alive, stream = torch.from_numpy(memory).as_subclass(kind), weakref.ref(memory), dm.Stream(engine)
    tensor.ours = engine.from_dlpack(tensor, stream=stream)
    tensor.ours.use_on(stream)
    del tensor, memory
    gc.collect()
    engine.trim()
    assert alive() is None


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, offset):
        return torch.Tensor._make_wrapper_subclass(cls, (4,), strides=(1,), storage_offset=offset)

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        return NotImplemented


@pytest.mark.parametrize("offset", [0, 2])
def test_a_wrapper_with_no_bytes_is_refused(engine, offset):
    with pytest.raises(BufferError, match=r"Wrapper has no bytes.*to_local"):
        engine.from_dlpack(Wrapper(offset))


@pytest.mark.parametrize("make", [lambda t: t.to("meta"), torch.Tensor.to_sparse])
def test_a_tensor_that_wraps_nothing_is_not_told_to_unwrap(engine, make):
    with pytest.raises((BufferError, ValueError), match=r"(?i)meta|strided"):
        engine.from_dlpack(make(torch.ones(2, 2)))


def test_a_dtensor_is_refused_and_its_local_part_taken():
    result = run_python("""
        import pytest, torch, dnnl_mem as dm
        from torch.distributed.tensor import distribute_tensor, init_device_mesh
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        tensor, engine = distribute_tensor(torch.arange(4), init_device_mesh("cpu", (1,))), dm.Engine("cpu")
        with pytest.raises(BufferError, match="to_local"):
            engine.from_dlpack(tensor)
        print(engine.from_dlpack(tensor.to_local()).download().tolist())
    """)
    assert result.stdout.splitlines()[-1:] == ["[0, 1, 2, 3]"], result.stderr


@pytest.mark.parametrize("way", ["exported", "imported", "pinned", "wrapped"])
def test_a_tensor_on_the_host_is_in_order_with_the_service_stream(engine, way):
    stream, target = engine.service_stream, engine.empty(1 << 20, np.float32)
    if way == "exported":
        tensor = torch.from_dlpack(view := engine.empty(1 << 20, np.float32, "host"))
    elif way != "imported":
        borrow = engine.pin if way == "pinned" else engine.wrap
        view = borrow((tensor := torch.empty(1 << 20)).numpy()).view(np.float32)
    else:
        view = engine.from_dlpack(tensor := torch.empty(1 << 20, pin_memory=torch.cuda.is_available()))
    stream.fill(view, 7)
    assert tensor[-1] == 7
    stream.copy(target, view)
    tensor.fill_(8)
    assert (target.download() == 7).all()


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="needs torch 2.13")
def test_bytes_that_torch_has_passed_to_another_storage_are_not_freed(engine):
    tensor, other = torch.ones(9 << 20), torch.zeros(9 << 20)
    view = engine.from_dlpack(tensor)
    tensor.untyped_storage()._swap_data_ptr_(other.untyped_storage())
    del view
    assert other.sum() == 9 << 20


def test_the_old_bytes_go_with_the_last_import(engine):
    def is_mapped(address):
        ranges = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
        return any(int(low, 16) <= address < int(high, 16) for low, high in ranges)

    # Larger than any hole that earlier tests leave in malloc's heap, so that it has a mapping of its own.
    tensor = torch.empty(2 << 30, dtype=torch.uint8)
    view, address = engine.from_dlpack(tensor), tensor.data_ptr() + (40 << 20)
    tensor.untyped_storage().resize_(0)
    assert is_mapped(address)
    del view
    assert not is_mapped(address)
