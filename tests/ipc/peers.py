"""Spawned processes that tests steer, and the functions that they run.

A function sent to a peer gets a namespace that lasts between calls, with the peer's `engine` in it.
"""

import gc
import multiprocessing
import os
import signal
import time
from types import SimpleNamespace

import dnnl_mem as dm
from tests.helpers import load, noise, store
from tests.support import open_descriptors

PATIENCE = 60


def obey(pipe, device):
    state = SimpleNamespace(engine=dm.Engine(device), kept=[])
    while order := pipe.recv():
        function, args = order
        try:
            pipe.send((function(state, *args), None))
        except Exception as error:
            pipe.send((None, error))


class Peer:
    def __init__(self, device):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=obey, args=(theirs, device), daemon=True)
        self.process.start()
        theirs.close()

    def __call__(self, function, *args):
        """Run `function(state, *args)` there, and return or raise what it did."""
        self._pipe.send((function, args))
        assert self._pipe.poll(PATIENCE), "the peer did not answer"
        result, error = self._pipe.recv()
        if error is not None:
            raise error
        return result

    def exit(self):
        """Let it end by itself, with all that it holds, and return its exit code."""
        self._pipe.send(None)
        self.process.join(PATIENCE)
        return self.process.exitcode

    def kill(self):
        self.process.kill()
        self.process.join()

    def pause(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._pipe.close()


def eventually(condition):
    """Wait for what the exporter's thread does in its own time."""
    deadline = time.monotonic() + PATIENCE / 3
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def descriptors(state=None):
    gc.collect()
    return open_descriptors()


def in_use(state):
    return state.engine.stats().requested


def export_noise(state, nbytes, seed=0, kind="device"):
    state.kept.append(store(state.engine, noise(nbytes, seed), kind, shareable=True))
    return state.kept[-1].export_ipc()


def keep(state, handle):
    state.kept.append(state.engine.open_ipc(handle))


def read(state, handle):
    with state.engine.open_ipc(handle) as storage:
        return load(storage)


def read_kept(state):
    return load(state.kept[-1])


def fill(state, handle, byte):
    with state.engine.open_ipc(handle) as storage:
        state.engine.service_stream.fill(storage, byte)
        state.engine.service_stream.wait()


def drop_all(state):
    state.kept.clear()
    gc.collect()


def drop_last(state):
    state.kept.pop()
