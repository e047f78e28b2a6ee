"""Waits and reuse on Intel's driver, and proof that these tests can fail.

Each case holds one stream until the host cannot go on without it, and returns the bytes that the program
then sees, which should all be `RIGHT`. It runs twice: as it is, and with the guard that it tests removed.
"""

import contextlib
from unittest import mock

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers.level_zero.events import Events
from dnnl_mem.drivers.level_zero.lists import CommandList
from dnnl_mem.pool import heap
from dnnl_mem.pool.reuse import Reuse
from dnnl_mem.runtime import ordering
from dnnl_mem.runtime.queue import Queue
from tests.backends.level_zero.support import MIB, on_xe

pytestmark = on_xe

# Small enough to be staged, and too large for the driver to copy on the CPU, after a wait of its own.
NBYTES = MIB
RIGHT, WRONG = 1, 2


class Program:
    """A stream that is late, one that is not, and a block in which the first is held."""

    def __init__(self, engine, late, prompt, hold):
        self.engine, self.late, self.prompt, self.hold = engine, late, prompt, hold

    def allocate(self, stream=None, kind="device"):
        return self.engine.allocate(NBYTES, kind, stream=stream).view(np.uint8)

    def filled(self, byte, stream=None, kind="device"):
        view, stream = self.allocate(stream, kind), stream or self.engine.service_stream
        stream.fill(view, byte)
        stream.wait()
        return view

    def read_at_last(self, view):
        self.prompt.wait()
        self.late.wait()
        return view.download()


def a_map_waits_for_a_fill(program):
    view = program.filled(WRONG, kind="host")
    with program.hold():
        program.late.fill(view, RIGHT)
        with view.map(access="read") as array:
            return array.copy()


def a_download_waits_for_its_own_copy(program):
    view = program.filled(RIGHT)
    program.filled(WRONG).download()
    with program.hold():
        return view.download(stream=program.late)


def the_host_waits_for_an_event(program):
    view = program.filled(WRONG, kind="host")
    array = np.asarray(view)
    with program.hold():
        program.late.fill(view, RIGHT)
        program.late.record().wait()
        return array.copy()


def copy_after(program, awaited):
    source, target = program.filled(WRONG), program.filled(0)
    with program.hold():
        program.late.fill(source, RIGHT)
        program.prompt.wait_for(awaited())
        program.prompt.copy(target, source)
        return program.read_at_last(target)


def a_stream_waits_for_a_stream(program):
    return copy_after(program, lambda: program.late)


def a_stream_waits_for_an_event(program):
    return copy_after(program, program.late.record)


def free_while_read(program, home):
    target, source = program.filled(0, home), program.filled(RIGHT, home)
    with program.hold():
        program.late.copy(target, source)
        del source
        # The pool looks at what a stream has freed when that stream next allocates.
        program.engine.allocate(4 * NBYTES, stream=home)
        for view in [program.allocate(program.prompt) for _ in range(4)]:
            program.prompt.fill(view, WRONG)
        return program.read_at_last(target)


def memory_that_a_guest_reads_is_not_reused(program):
    return free_while_read(program, program.prompt)


def memory_that_its_home_reads_is_not_given_to_another_stream(program):
    return free_while_read(program, program.late)


def a_guest_waits_for_the_work_on_the_memorys_last_life(program):
    old = program.filled(0, program.late)
    with program.hold():
        program.late.fill(old, WRONG)
        del old
        new = program.allocate(program.late)
        program.prompt.fill(new, RIGHT)
        return program.read_at_last(new)


def staging_that_an_upload_reads_is_not_reused(program):
    first, second = program.filled(0, program.late), program.filled(0, program.prompt)
    with program.hold():
        program.late.copy(first, np.full(NBYTES, RIGHT, np.uint8))
        program.prompt.copy(second, np.full(NBYTES, WRONG, np.uint8))
        return program.read_at_last(first)


# Each case, with the function that guards it and what that returns when it guards nothing.
GUARDS = {
    a_map_waits_for_a_fill: (CommandList, "synchronize", True),
    a_download_waits_for_its_own_copy: (CommandList, "synchronize", True),
    the_host_waits_for_an_event: (Events, "wait", True),
    a_stream_waits_for_a_stream: (CommandList, "wait_event", None),
    a_stream_waits_for_an_event: (CommandList, "wait_event", None),
    memory_that_a_guest_reads_is_not_reused: (heap, "end_use", []),
    memory_that_its_home_reads_is_not_given_to_another_stream: (Reuse, "is_idle", True),
    a_guest_waits_for_the_work_on_the_memorys_last_life: (ordering, "_follow_home", None),
    staging_that_an_upload_reads_is_not_reused: (Queue, "keep", None),
}
each_case = pytest.mark.parametrize("case", GUARDS, ids=lambda case: case.__name__)


def bytes_seen(case, engine, xe, change):
    with dm.Stream(engine) as late, dm.Stream(engine) as prompt:

        @contextlib.contextmanager
        def hold():
            with xe.hold(late.native, until_needed=True), change:
                yield
            late.wait()

        return set(case(Program(engine, late, prompt, hold)).tolist())


@each_case
def test_the_bytes_are_right(case, engine, xe):
    assert bytes_seen(case, engine, xe, contextlib.nullcontext()) == {RIGHT}


@each_case
def test_without_its_guard_the_bytes_are_wrong(case, engine, xe):
    owner, name, result = GUARDS[case]
    assert bytes_seen(case, engine, xe, mock.patch.object(owner, name, lambda *_, **__: result)) == {WRONG}
