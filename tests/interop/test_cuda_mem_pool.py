"""The life of a MemPool on a real GPU. Each case could hang or abort, so it has a process of its own."""

import textwrap

import pytest

from tests.support import require, run_python

pytestmark = [pytest.mark.gpu, pytest.mark.frameworks, pytest.mark.slow]

SET_UP = """
import contextlib, faulthandler, gc, sys, threading, torch, dnnl_mem as dm
from dnnl_mem.interop.torch import mem_pool
from torch.cuda import use_mem_pool

faulthandler.dump_traceback_later(50, exit=True)
MIB = 1 << 20
engine = dm.Engine("cuda")
budget = dm.Pool(engine, limit=1024 * MIB)

def empty(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")

def held():
    return engine.stats().requested // MIB
"""


def run(code, settings=None):
    require("torch")
    env = {"PYTORCH_CUDA_ALLOC_CONF": settings, "PYTORCH_ALLOC_CONF": None}
    result = run_python(SET_UP + textwrap.dedent(code), env=env)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr


def test_growing_and_ending_beside_a_thread_that_reads_torchs_statistics():
    run("""
        def watch():
            while not done.is_set():
                torch.cuda.memory_allocated()

        torch.cuda.init()
        sys.setswitchinterval(1e-4)
        done = threading.Event()
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        for _ in range(10):
            with use_mem_pool(mem_pool(engine)):
                tensors = [empty(20) for _ in range(10)]
            del tensors
            torch.cuda.empty_cache()
        done.set()
        watcher.join()
        gc.collect()
        assert held() == 0
    """)


def test_the_users_allocator_settings_stay():
    run(
        """
        def settings():
            return torch.cuda.memory._snapshot()["allocator_settings"]

        torch.cuda.init()
        before = settings()
        mem_pool(engine), mem_pool(engine)
        changed = {key for key, value in settings().items() if value != before[key]}
        assert before["max_split_size"] == 128 * MIB
        assert changed == {"release_lock_on_cudamalloc", "PYTORCH_CUDA_ALLOC_CONF"}, changed
        """,
        "max_split_size_mb:128,garbage_collection_threshold:0.6,roundup_power2_divisions:[256:2,>:4]",
    )


def test_dropping_a_mem_pool_returns_its_segments():
    run("""
        pool = mem_pool(engine, pool=budget)
        with use_mem_pool(pool):
            empty(600)
        assert held() == 600
        del pool
        assert held() == torch.cuda.memory_reserved() == 0

        with use_mem_pool(mem_pool(engine, pool=budget)):
            survivor = empty(700).fill_(7)
        gc.collect()
        engine.service_stream.fill(engine.allocate(300 * MIB, pool=budget), 1)
        assert held() == 700 and survivor.min() == 7
        del survivor
        with use_mem_pool(mem_pool(engine, pool=budget)):
            assert empty(800).fill_(1).max() == 1
    """)


def test_segments_that_torch_drops_from_a_live_mem_pool_return():
    run(
        """
        with use_mem_pool(mem_pool(engine, pool=budget)):
            empty(600)
            # torch drops the idle segment, but asks again only if that was large enough.
            with contextlib.suppress(torch.OutOfMemoryError):
                empty(700)
            tensor = empty(700)
            assert held() == 700
        """,
        "max_split_size_mb:128",
    )


def test_a_graph_keeps_the_segments_that_it_replays_into():
    run("""
        graph, total = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
        pool = mem_pool(engine)
        with use_mem_pool(pool):
            total += torch.ones(5 * MIB, device="cuda").max()
        with torch.cuda.graph(graph, pool=pool.id):
            total += torch.ones(5 * MIB, device="cuda").max()
        del pool
        gc.collect()
        assert held() >= 20
        graph.replay()
        assert total.item() == 2
        del graph
        gc.collect()
        assert held() == 0, held()
    """)


def test_a_mem_pool_may_be_dropped_at_any_moment():
    run("""
        def used():
            with use_mem_pool(pool := mem_pool(engine)):
                empty(20)
            return pool

        try:
            (used(), 1 / 0)
        except ZeroDivisionError:
            assert held() == 0

        with use_mem_pool(mem_pool(engine)):
            used()
            assert held() == 0

        pools = [used()]
        thread = threading.Thread(target=pools.clear)
        thread.start()
        thread.join()
        assert held() == 0

        pools, graph, total = [used()], torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
        with torch.cuda.graph(graph):
            pools.clear()
            total += 1
        graph.replay()
        gc.collect()
        assert (total.item(), held()) == (1, 0)

        alive_at_exit, cycle = used(), [used()]
        cycle.append(cycle)
        with use_mem_pool(mem_pool(engine)):
            tensor_at_exit = empty(20)
    """)


def test_a_pool_without_virtual_memory_serves_torch_multiprocessing():
    run("""
        import torch.multiprocessing

        with use_mem_pool(mem_pool(engine, pool=dm.Pool(engine, virtual_memory=False))):
            tensors = [torch.ones(size, device="cuda") for size in (100, 300_000, 5 * MIB)]
        torch.cuda.synchronize()
        context = torch.multiprocessing.get_context("spawn")
        with context.Pool(1) as workers:
            work = "import torch; torch._foreach_add_(tensors, 1); torch.cuda.synchronize(); tensors.clear()"
            workers.apply(exec, (work, {"tensors": tensors}))
            workers.close()
            workers.join()
        assert all((tensor == 2).all() for tensor in tensors)
        tensors.clear()
        gc.collect()
        torch.cuda.ipc_collect()
    """)


def test_tensors_sleep_with_their_pool_after_the_work_on_any_stream():
    run("""
        pool, side = mem_pool(engine, pool=budget), torch.cuda.Stream()
        with use_mem_pool(pool):
            tensor = empty(512)
        address, imported = tensor.data_ptr(), engine.from_dlpack(tensor)
        with torch.cuda.stream(side):
            torch.cuda._sleep(500_000_000)
            tensor.fill_(7)
        before = torch.cuda.mem_get_info()[0]
        budget.sleep()
        assert budget.stats().reserved == 0
        assert torch.cuda.mem_get_info()[0] > before + 256 * MIB
        try:
            imported.download()
        except dm.InvalidArgumentError:
            budget.wake()
        assert not budget.asleep
        assert tensor.data_ptr() == address
        assert (tensor.min().item(), tensor.max().item()) == (7, 7)
    """)


@pytest.mark.parametrize("keep", [True, False])
def test_a_graph_captured_before_a_sleep_replays_after_the_wake(keep):
    run(f"""
        pool, graph = mem_pool(engine, pool=budget), torch.cuda.CUDAGraph()
        with use_mem_pool(pool):
            weights, x = torch.full((MIB,), 3.0, device="cuda"), torch.zeros(MIB, device="cuda")
        weights * x + 1
        with torch.cuda.graph(graph, pool=pool.id):
            y = weights * x + 1
        assert engine.pointer_info(y.data_ptr()).pool is budget
        for value in (2.0, 5.0):
            budget.sleep(keep={keep})
            assert budget.stats().reserved == 0
            budget.wake()
            if not {keep}:
                weights.fill_(3.0)
            x.fill_(value)
            graph.replay()
            assert (y == 3 * value + 1).all()
    """)


def test_what_a_state_dict_lacks_survives_a_discarding_sleep():
    run("""
        budget = dm.Pool(engine, zero_init=True)
        pool, module = mem_pool(engine, pool=budget), torch.nn.Linear(64, 64)
        module.register_buffer("frequencies", torch.arange(5000.0), persistent=False)
        with use_mem_pool(pool):
            module.cuda()
            module.mask, cache = empty(3).fill_(1), empty(20).fill_(1)
        budget.sleep(keep=False)
        assert budget.stats().reserved == 0
        budget.wake()
        assert module.frequencies.tolist() == list(range(5000)) and module.mask.min() == 1
        assert not module.weight.any() and not cache.any()
    """)


def test_ctrl_c_while_it_grows_comes_out_of_torchs_call():
    run("""
        import _thread, operator, signal
        from functools import partial

        signal.signal(signal.SIGINT, signal.default_int_handler)
        pool, results = mem_pool(engine, pool=budget), []
        grow = partial(torch.empty, 20 * MIB, dtype=torch.uint8, device="cuda")
        grow()
        try:
            with use_mem_pool(pool):
                # No Python runs between these two, so the signal is pending as torch calls us.
                results.extend(map(operator.call, [_thread.interrupt_main, grow]))
        except KeyboardInterrupt:
            results.append("interrupted")
        _, tensor, outcome = results
        assert outcome == "interrupted" and engine.pointer_info(tensor.data_ptr()).pool is budget
        assert tensor.fill_(7).min() == 7
        assert engine.pointer_info(empty(30).data_ptr()).pool is None
    """)


def test_the_driver_describes_a_whole_segment_but_only_one_page():
    """NCCL registers the range that this call gives."""
    run("""
        import ctypes

        def described(pool):
            with use_mem_pool(mem_pool(engine, pool=pool)):
                tensor, size = empty(600), ctypes.c_size_t()
            call = ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2
            assert call(None, ctypes.byref(size), ctypes.c_uint64(tensor.fill_(1).data_ptr())) == 0
            return size.value

        assert described(budget) <= 256 * MIB
        assert described(dm.Pool(engine, virtual_memory=False)) >= 600 * MIB
    """)
