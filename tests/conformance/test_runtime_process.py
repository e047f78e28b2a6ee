"""Import, exit and fork, each in a child process, since a mistake here crashes or hangs."""

import textwrap

import pytest

from tests.support import run_python

PRELUDE = """
import atexit, faulthandler, gc, os, signal, sys, threading, warnings
import numpy as np
import dnnl_mem as dm

faulthandler.enable()
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
DEVICE = os.environ["DEVICE"]

def in_a_fork(function):
    if (pid := os.fork()) == 0:
        signal.alarm(20)
        function()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
"""


def run_quietly(code, device):
    result = run_python(PRELUDE + textwrap.dedent(code) + "print('done')", env={"DEVICE": device})
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("done\n")
    return result.stdout


def test_import_starts_no_driver_thread_or_signal_handler():
    run_quietly(
        """
        libraries = open("/proc/self/maps").read()
        assert not [name for name in ("libcuda", "libze_", "libascendcl") if name in libraries]
        assert threading.active_count() == 1
        assert signal.getsignal(signal.SIGINT) in (signal.default_int_handler, signal.SIG_IGN)
        """,
        "",
    )


def test_exit_with_everything_alive_and_a_busy_thread(device_name):
    output = run_quietly(
        """
        # Registered first, so it runs after any hook that the engine might add.
        atexit.register(lambda: print(view.download().sum(), engine.upload(np.ones(5, int)).download().sum()))
        engine = dm.Engine(DEVICE)
        stream, pool = dm.Stream(engine), dm.Pool(engine, max_poolable=0)
        view = engine.upload(np.arange(10), pool=pool)
        large = engine.upload(np.ones(12 << 20, np.uint8))
        mapping = engine.allocate(64).map()
        array = engine.allocate(64, "host").map().array
        capsule = engine.allocate(64).__dlpack__()
        cycle = [engine.allocate(64, stream=stream), stream.record()]
        cycle.append(cycle)
        stream.copy(cycle[0], engine.wrap(bytearray(64)))
        started = threading.Event()

        def keep_busy():
            while True:
                with engine.allocate(4096, pool=pool).map() as bytes_:
                    bytes_[:] = 1
                started.set()

        threading.Thread(target=keep_busy, daemon=True).start()
        started.wait()
        """,
        device_name,
    )
    assert output == "done\n45 5\n"


def test_a_forked_child_is_refused_or_served_and_never_harms_its_parent(device_name):
    run_quietly(
        """
        engine = dm.Engine(DEVICE)
        stream, pool = dm.Stream(engine), dm.Pool(engine, max_poolable=0)
        view, edited = engine.upload(np.arange(1000), pool=pool), engine.upload(np.zeros(8, int))
        engine.upload(np.ones(12 << 20, np.uint8))
        engine.allocate(64)
        mapping = edited.map()
        mapping.array[:] = 7
        event = stream.record()

        def use():
            calls = [
                lambda: engine.allocate(64), lambda: engine.upload(np.ones(12 << 20, np.uint8)),
                lambda: view.map(access="read").unmap(), view.download, view.storage.copy, view.__dlpack__,
                lambda: stream.fill(view, 0), lambda: dm.Stream(engine), stream.wait, event.wait,
                mapping.unmap, engine.stats, engine.trim, pool.trim,
            ]
            for call in calls:
                try:
                    call()
                except dm.UnsupportedError as error:
                    assert "spawn" in str(error) and engine.info.backend != "cpu"
                else:
                    assert engine.info.backend == "cpu", call
            assert dm.Engine("cpu").upload(np.arange(4)).download().sum() == 6

        def drop_everything():
            global engine, stream, pool, view, edited, mapping, event
            warnings.simplefilter("ignore", dm.UnmappedWarning)
            for thing in (view.storage, stream, pool, engine):
                thing.close()
            del engine, stream, pool, view, edited, mapping, event, thing
            gc.collect()

        for child in (use, drop_everything):
            in_a_fork(lambda: (warnings.simplefilter("ignore", dm.UnmappedWarning), child()))
        mapping.unmap()
        assert (edited.download() == 7).all() and (view.download() == np.arange(1000)).all()
        """,
        device_name,
    )


def test_a_forked_child_makes_no_driver_call():
    run_quietly(
        """
        from dnnl_mem.testing import SimulatedDevice

        device = SimulatedDevice()
        engine = dm.Engine(device)
        stream = dm.Stream(engine)
        things = [engine.allocate(64, pool=dm.Pool(engine, max_poolable=0)), engine.pin(bytearray(64))]
        stream.copy(*things)
        things += [engine.allocate(64).map(), stream.record(), stream, engine]
        del stream, engine

        def drop_everything():
            calls = device.calls.copy()
            things.clear()
            gc.collect()
            assert device.calls == calls, device.calls - calls

        in_a_fork(drop_everything)
        things[2].unmap()
        """,
        "sim",
    )


def test_the_cpu_engine_survives_a_fork_at_any_moment_of_another_threads_work():
    run_quietly(
        """
        engine, pinned = dm.Engine("cpu"), bytearray(4096)
        stream, kept = dm.Stream(engine), engine.upload(np.arange(100))
        pool = dm.Pool(engine, max_poolable=0)

        def work():
            storage = engine.allocate(300, pool=pool)
            stream.fill(storage, 3)
            with storage.map() as array:
                assert (array == 3).all()
            engine.pin(pinned), engine.allocate(5000)

        paused, resume = threading.Semaphore(0), threading.Semaphore(0)

        def pause_under_locks(frame, event, _):
            if event == "call" and frame.f_code.co_name in ("_begin", "_admit", "check", "_hold_range_at"):
                paused.release()
                resume.acquire()

        def worker():
            sys.setprofile(pause_under_locks)
            work()
            sys.setprofile(None)
            finished.append(True)
            paused.release()

        def child():
            work()
            assert kept.download().sum() == 4950
            os._exit(0)

        finished, forks = [], 0
        threading.Thread(target=worker, daemon=True).start()
        while paused.acquire() and not finished:
            in_a_fork(child)
            forks += 1
            resume.release()
        assert forks >= 4
        """,
        "cpu",
    )


@pytest.mark.parametrize(
    "call", ["stream.wait", "event.wait", "view.map", "view.download", "engine.trim", "engine.close"]
)
def test_ctrl_c_from_outside_ends_a_wait_that_would_never_end(call):
    run_quietly(
        f"""
        from dnnl_mem.testing import SimulatedDevice

        signal.signal(signal.SIGINT, signal.default_int_handler)
        device = SimulatedDevice()
        engine = dm.Engine(device)
        stream, view = dm.Stream(engine), engine.allocate(64).view(np.uint8)
        with device.hold(stream):
            stream.fill(view, 5)
            stream.fill(engine.allocate(64), 6)
            event = stream.record()
            try:
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                {call}()
                sys.exit("the wait ended by itself")
            except KeyboardInterrupt:
                pass
        assert (view.download() == 5).all() and not device._violations
        """,
        "sim",
    )
