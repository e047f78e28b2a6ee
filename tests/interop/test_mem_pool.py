"""The life of a MemPool, over a stand-in for torch's CUDA allocator."""

import _thread
import ctypes
import gc
import importlib
import operator
import signal
import sys
import threading
import time
import types
import weakref
from functools import partial
from unittest import mock

import pytest

import dnnl_mem as dm
from tests.helpers import KIB, MIB, assert_holds, live_bytes
from tests.interop.fake_torch_allocator import FakeAllocator
from tests.interop.test_flatten import MISFITS, MODULES, holding
from tests.stress.test_interrupts import interrupt
from tests.support import require

torch = require("torch")
mem_pool = importlib.import_module("dnnl_mem.interop.torch").mem_pool
pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.skipif(torch.version.cuda is not None, reason="this torch has the real allocator"),
]


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr("dnnl_mem.interop._mem_pool.cuda_index", lambda *_: 0)
    monkeypatch.setattr("dnnl_mem.interop._mem_pool.relaxed", operator.call)
    yield FakeAllocator(torch, monkeypatch)
    gc.collect()


@pytest.mark.parametrize("before", ["", "max_split_size_mb:128", "release_lock_on_cudamalloc:False"])
def test_torch_lets_go_of_its_lock_and_keeps_its_other_settings(fake, sim_engine, before):
    fake.settings = before
    mem_pool(sim_engine), mem_pool(sim_engine)
    assert fake.settings.split(",") == [*filter(None, [before]), "release_lock_on_cudamalloc:True"]


def test_another_allocator_is_refused_with_its_settings_untouched(fake, sim_engine):
    fake.backend = "cudaMallocAsync"
    with pytest.raises(dm.UnsupportedError, match="cudaMallocAsync"):
        mem_pool(sim_engine)
    assert fake.settings == ""


@pytest.mark.parametrize("version", ["2.8.0+cu128", "2.9.1", "2.10.0a0+b558c986e8"])
def test_an_old_torch_is_told_the_oldest_that_works(fake, sim_engine, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.delattr(torch._C, "_accelerator_setAllocatorSettings")
    with pytest.raises(dm.UnsupportedError, match=r"mem_pool needs torch 2\.10 or later"):
        mem_pool(sim_engine)


def test_a_free_does_not_wait_for_the_gil(fake, sim_engine):
    pool = mem_pool(sim_engine)
    libc, thread = ctypes.PyDLL(None), ctypes.c_ulong()  # Its calls keep the GIL.
    deadline = (ctypes.c_long * 2)(int(time.time()) + 20, 0)
    assert libc.pthread_create(ctypes.byref(thread), None, fake.pools[pool.id].free, None) == 0
    assert libc.pthread_timedjoin_np(thread, None, deadline) == 0


def test_dropping_it_returns_idle_segments_at_once_and_the_rest_later(fake, sim_engine):
    pool = mem_pool(sim_engine)
    books = fake.pools[pool.fake_id]
    idle, used = books.grow(2 * MIB), books.grow(4 * MIB)
    books.drop_tensor(idle)
    assert live_bytes(sim_engine) == 6 * MIB
    del pool
    assert sim_engine.stats().requested == 4 * MIB
    assert (live_bytes(sim_engine), fake.times_emptied) == (4 * MIB, 1)
    books.drop_tensor(used)
    assert live_bytes(sim_engine) == 0


def test_an_engine_reclaims_them_before_it_runs_out(fake, sim_engine):
    budget = dm.Pool(sim_engine, limit=10 * MIB)
    pool = mem_pool(sim_engine, pool=budget)
    books = fake.pools[pool.fake_id]
    address = books.grow(6 * MIB)
    assert books.grow(8 * MIB) is None
    del pool
    books.drop_tensor(address)
    assert sim_engine.allocate(8 * MIB, pool=budget).nbytes == 8 * MIB


def test_segments_that_torch_drops_from_a_live_pool_are_reused(fake, sim_engine):
    pool = mem_pool(sim_engine, pool=dm.Pool(sim_engine, limit=10 * MIB))
    books = fake.pools[pool.id]
    books.drop_tensor(books.grow(6 * MIB))
    books.drop_idle_segments()
    books.drop_tensor(books.grow(8 * MIB))
    assert live_bytes(sim_engine) == 8 * MIB


def test_a_segment_on_its_way_to_torch_is_not_taken_for_dropped(fake, sim_engine):
    pool = mem_pool(sim_engine, pool=dm.Pool(sim_engine, limit=10 * MIB))
    books = fake.pools[pool.id]
    thread = threading.Thread(target=books.allocate, args=(6 * MIB, 0, None))
    thread.start()
    thread.join()
    assert books.grow(8 * MIB) is None


@pytest.mark.parametrize("holder", ["graph", "id", "capture"])
def test_it_ends_only_once_nothing_needs_it(fake, sim_engine, holder):
    pool = mem_pool(sim_engine)
    books = fake.pools[pool.fake_id]
    books.drop_tensor(books.grow(2 * MIB))
    ids = [pool.id] if holder == "id" else []
    books.users += holder == "graph"
    fake.capturing = holder == "capture"
    del pool
    assert (live_bytes(sim_engine), fake.times_emptied) == (2 * MIB, 0)
    ids.clear()
    books.users -= holder == "graph"
    fake.capturing = False
    assert (live_bytes(sim_engine), books.users) == (0, 0)


def test_a_pool_in_a_cycle_leaves_its_tensors_their_memory(fake, sim_engine):
    pool = mem_pool(sim_engine)
    books = fake.pools[pool.fake_id]
    address, pool.itself = books.grow(2 * MIB), pool
    del pool
    assert (live_bytes(sim_engine), books.users) == (2 * MIB, 0)
    books.drop_tensor(address)


def test_it_may_be_dropped_during_an_exception_and_lets_go_of_its_engine(fake):
    def used():
        engine = dm.Engine("sim")
        engines.append(weakref.ref(engine))
        pool = mem_pool(engine)
        fake.pools[pool.id].drop_tensor(fake.pools[pool.id].grow(2 * MIB))
        return pool

    engines = []
    with pytest.raises(ZeroDivisionError):
        (used(), 1 / 0)
    gc.collect()
    assert engines[0]() is None


def test_tensors_sleep_with_their_pool_after_torchs_work_on_any_stream(fake, sim, sim_engine):
    budget = dm.Pool(sim_engine)
    pool = mem_pool(sim_engine, pool=budget)
    books = fake.pools[pool.id]
    address = books.grow(2 * MIB)
    tensor = sim_engine.wrap(address, KIB)
    with dm.Engine(sim) as torchs:
        # A stream that the pool's engine has never heard of.
        sim.launch(torchs.service_stream, lambda memory: memory[:KIB].fill(7), address)
        budget.sleep()
        assert sim.used_bytes() == 0
    with pytest.raises(dm.InvalidArgumentError, match="asleep"):
        tensor.map()
    assert books.grow(2 * MIB) is None
    budget.wake()
    assert_holds(tensor, 7)
    with tensor.map(), pytest.raises(dm.MapError):
        budget.sleep()
    books.drop_tensor(address)


def test_it_may_be_dropped_while_its_pool_sleeps(fake, sim, sim_engine):
    pool = mem_pool(sim_engine)
    books = fake.pools[pool.fake_id]
    address = books.grow(2 * MIB)
    sim_engine.default_pool.sleep()
    books.drop_tensor(address)
    del pool
    assert live_bytes(sim_engine) == 0
    sim_engine.default_pool.wake()
    assert sim.used_bytes() == 0


@pytest.fixture
def send_signal():
    """Makes a signal pending, as one is that arrives while C runs. Its handler exits with status 3."""
    previous = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
    yield partial(_thread.interrupt_main, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)


def call_as_torch_does(results, *calls):
    """With no Python between the calls, and the results in place before any runs again."""
    results.extend(map(operator.call, calls))


def test_a_signal_that_is_pending_as_it_grows_is_raised_once_torch_has_its_segments(
    fake, sim_engine, send_signal
):
    pool = mem_pool(sim_engine)
    grow = partial(fake.pools[pool.id].allocate, 2 * MIB, 0, None)
    for _ in range(2):
        results = []
        with pytest.raises(SystemExit, match="3"):
            call_as_torch_does(results, send_signal, grow, grow)
        assert [sim_engine.pointer_info(address).nbytes for address in results[1:]] == [2 * MIB] * 2


@pytest.mark.parametrize("times", [1, 2])
def test_ctrl_c_while_it_grows_is_raised_and_a_second_one_gives_up(fake, sim_engine, times):
    pool, results = mem_pool(sim_engine), []
    segment = sim_engine.allocate(2 * MIB)
    with (
        mock.patch.object(dm.Engine, "allocate", side_effect=[*[KeyboardInterrupt] * times, segment]),
        pytest.raises(KeyboardInterrupt),
    ):
        call_as_torch_does(results, partial(fake.pools[pool.id].allocate, 2 * MIB, 0, None))
    assert results == [segment.data_handle if times == 1 else None]


def test_ctrl_c_at_any_point_gives_torch_a_segment_or_null(fake, sim_engine):
    pool = mem_pool(sim_engine)
    grow = partial(fake.pools[pool.id].allocate, KIB, 0, None)
    grow()
    for point in range(1, len(interrupt(grow, 0)) + 1):
        results = []
        interrupt(partial(call_as_torch_does, results, grow), point)
        (address,) = results
        assert address is None or sim_engine.pointer_info(address).base == address, point


def test_threads_that_grow_it_at_once_each_get_their_own_segment(fake, sim_engine):
    def grow(nbytes):
        sizes[nbytes] = {sim_engine.pointer_info(books.allocate(nbytes, 0, None)).nbytes for _ in range(50)}

    pool, sizes = mem_pool(sim_engine), {}
    books = fake.pools[pool.id]
    threads = [threading.Thread(target=grow, args=(nbytes,)) for nbytes in (KIB, 2 * KIB)]
    for thread in threads:
        thread.start()
    grow(3 * KIB)
    for thread in threads:
        thread.join()
    assert sizes == {nbytes: {nbytes} for nbytes in (KIB, 2 * KIB, 3 * KIB)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("frozen", [False, True])
def test_what_a_state_dict_lacks_survives_a_discarding_sleep(fake, frozen):
    def ones(offset):
        floats = (ctypes.c_float * 100).from_address(address + offset * KIB)
        return torch.frombuffer(floats, dtype=torch.float32).fill_(1)

    engine = dm.Engine("cpu")
    budget = dm.Pool(engine, zero_init=True)
    pool = mem_pool(engine, pool=budget)
    books = fake.pools[pool.id]
    address = books.grow(2 * MIB)
    module, cache = torch.nn.Module(), ones(0)
    module.weight = torch.nn.Parameter(ones(1), requires_grad=False)
    module.weight.state = types.SimpleNamespace(scales=ones(2))
    module.register_buffer("frequencies", ones(3), persistent=False)
    module.tables = {"row": module.weight[:10], "mask": [ones(4)]}
    # The search for modules meets every other that the process has.
    others = [build() for name, build in MODULES.items() if name != "compiled"]
    others += [object.__new__(torch.nn.Linear), *(holding(misfit=build()) for build in MISFITS.values())]
    (gc.freeze if frozen else gc.unfreeze)()
    budget.sleep(keep=False)
    gc.unfreeze()
    budget.wake()
    for tensor in (module.weight.state.scales, module.frequencies, module.tables["mask"][0]):
        assert (tensor == 1).all()
    # Frozen modules cannot be found, so then nothing may be discarded.
    assert (module.weight == frozen).all()
    assert (cache == frozen).all()
    books.drop_tensor(address)
