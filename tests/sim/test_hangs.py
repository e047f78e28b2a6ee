"""Large transfers and first uses, at the worst of times. Each runs in a child, whose hang is a timeout."""

import pytest

from tests.support import run_python

PRELUDE = """
        import ctypes, gc, os, sys, threading, time, numpy as np, dnnl_mem as dm
        from dnnl_mem.transfer import lanes, workers
        os.sched_getaffinity = {0: {0, 1}}.get
        os.sched_setaffinity = slice
        engine = dm.Engine("sim", staging_limit=8 << 20)
        view = engine.upload(np.ones(16 << 20, np.uint8))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(view))  # Or it would be garbage too, at exit.

        class Saves:
            def __del__(self, view=view, write=os.write):
                write(1, b"%d " % view.download()[-1])
"""


def output_of(code):
    result = run_python(PRELUDE + code, timeout=30)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def test_a_finalizer_moves_much_at_exit():
    assert output_of("        saves = Saves()") == ["1"]


def test_a_generator_is_left_inside_a_pageable_map_at_exit():
    assert output_of("""
        def editing(view=view, write=os.write):
            try:
                with view.map():
                    yield
            finally:
                write(1, b"unmapped")
        next(generator := editing())
    """) == ["unmapped"]


def test_the_collector_runs_such_a_finalizer_on_a_worker():
    assert output_of("""
        gc.disable()
        cycle = Saves()
        cycle.itself = cycle
        del cycle
        move = lanes.Lanes._move_on_host
        lanes.Lanes._move_on_host = lambda *arguments: (gc.collect(0), move(*arguments))[1]
        print(view.download()[0])
    """) == ["1", "1"]


def test_two_threads_download_from_a_closed_engine():
    assert output_of("""
        engine.close()
        stop, started = workers._stop, threading.Event()
        def late_stop(threads):
            started.set()
            time.sleep(0.02)
            stop(threads)
        workers._stop = late_stop
        sys.setswitchinterval(1e-5)
        threads = [threading.Thread(target=lambda: [view.download() for _ in range(5)]) for _ in range(2)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(started.is_set())
    """) == ["True"]


@pytest.mark.parametrize(
    ("module", "use"),
    [
        ("dnnl_mem.ipc.server", "cpu.allocate(64, shareable=True).export_ipc()"),
        ("dnnl_mem.ipc.handle", "dm.IpcHandle"),
        ("ml_dtypes.*", "cpu.empty(1, 'bfloat16')"),
        ("dnnl_mem.checkpoint.files", "pytest.raises(OSError, cpu.load_safetensors, '/missing')"),
    ],
)
def test_a_fork_during_another_threads_first_use(module, use):
    assert output_of(f"""
        import pytest, re, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        cpu, importing, parent = dm.Engine("cpu"), threading.Event(), os.getpid()
        class Slow:
            def find_spec(self, name, *_):
                if re.fullmatch({module!r}, name) and os.getpid() == parent:
                    importing.set()
                    time.sleep(0.2)
        sys.meta_path.insert(0, Slow())
        threading.Thread(target=lambda: {use}).start()
        assert importing.wait(10)
        if not (child := os.fork()):
            __import__("signal").alarm(10)
            {use}
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """) == ["0"]


def test_a_child_is_told_that_it_lost_its_parents_devices():
    assert output_of("""
        import pytest, warnings
        from dnnl_mem.drivers import registry
        registry.BACKENDS = {"sim": registry.BACKENDS["cuda"], "cpu": registry.BACKENDS["cpu"]}
        os.environ.pop("DNNL_MEM_DEVICE", None)
        print(dm.devices()[0].name, flush=True)
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (child := os.fork()):
            with pytest.warns(RuntimeWarning, match="spawn"):
                print(dm.Engine().info.name, flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """) == ["sim:0", "cpu:0", "0"]
