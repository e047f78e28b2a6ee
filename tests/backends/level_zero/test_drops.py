"""A finalizer may run on any thread while a borrowed list's lender appends, so it never uses that list."""

import contextlib
import gc
import threading
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers.level_zero import api, sycl
from tests.backends.level_zero.support import foreign_list, on_fakes

pytestmark = on_fakes

CALLS = ("zeCommandListAppendBarrier", "zeCommandListAppendMemoryCopy", "zeCommandListHostSynchronize")


class Owner:
    """What keeps borrowed memory valid. Its finalizer would make a collection wait for the work on that."""

    def __del__(self):
        pass


@pytest.fixture(params=["from_native", "from_stream"])
def stream(request, bench, monkeypatch):
    """A stream over a framework's list, which for `from_stream` is the service stream, as with `attach`."""
    flags = api.COMMAND_QUEUE_FLAG_IN_ORDER * bench.driver._device.platform.in_order_lists
    handle, (context, device, _) = foreign_list(bench, ordinal=1, flags=flags), bench.driver.native
    monkeypatch.setattr(sycl, "native_queue", lambda _: (context, device, handle))
    if request.param == "from_stream":
        engine = dm.Engine.from_stream(mock.NonCallableMock(["sycl_queue", "synchronize", "query"]))
        stream = engine.service_stream
    else:
        engine = dm.Engine.from_native("level_zero", context=context, device=device)
        stream = dm.Stream.from_native(engine, handle)
    with engine, stream:
        yield stream
        engine.trim()
        queue = stream._queue
    # The stand-in for torch's stream does not keep the list, so we must be done with it.
    queue.leave()


@contextlib.contextmanager
def untouched(stream):
    """Fail if any call in the block names the stream's list."""
    ze, handle, used = stream.engine._open_core().driver._ze, stream.native, []

    def spy(name, real):
        return lambda commands, *args: used.extend([name] * (commands == handle)) or real(commands, *args)

    with contextlib.ExitStack() as patches:
        for name in filter(ze.has, CALLS):
            patches.enter_context(mock.patch.object(ze, name, spy(name, getattr(ze, name))))
        yield
    assert used == []


def elsewhere(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


def here(function):
    function()


def unpooled(stream):
    with dm.Pool(stream.engine, max_poolable=0) as pool:
        storage = stream.engine.allocate(64, pool=pool, stream=stream)
    stream.fill(storage, 1)
    return storage


def declared_loan(stream):
    owner = Owner()
    owner.array = np.zeros(64, np.uint8)
    loan = stream.engine.wrap(owner.array.ctypes.data, 64, owner=owner, host_accessible=True)
    loan.use_on(stream)
    cycle = [loan]
    cycle.append(cycle)
    return cycle


def another_stream(stream):
    other = dm.Stream.from_native(stream.engine, stream.native, owner=Owner())
    other.fill(stream.engine.allocate(64, stream=other), 1)
    return other


@pytest.mark.parametrize("run", [here, elsewhere])
@pytest.mark.parametrize("make", [unpooled, declared_loan, another_stream])
def test_a_drop_leaves_a_borrowed_list_alone(stream, make, run):
    held = [make(stream)]
    with untouched(stream):
        run(lambda: (held.clear(), gc.collect()))


def test_the_memory_is_kept_until_the_work_ends_and_is_then_freed_by_later_calls(stream, fake):
    engine = stream.engine
    with fake.hold(stream.native):
        held = [unpooled(stream)]
        elsewhere(held.clear)
        assert engine.stats().reserved and fake.live()["allocation"]
    # Nothing waits for the list through us, as nothing would beside torch.
    assert any(engine.stats().reserved == 0 for _ in range(100))


def test_an_owner_that_refers_to_its_loan_is_not_finalized_under_the_work(stream, fake):
    owner, array = Owner(), np.zeros(64, np.uint8)
    owner.loan = stream.engine.wrap(array.ctypes.data, 64, owner=owner, host_accessible=True)
    owner.loan.use_on(stream)
    alive = weakref.ref(owner)
    del owner
    with untouched(stream):
        gc.collect()
    alive().loan.close()
    stream.wait()
    assert alive() is None


def test_an_owner_is_let_go_once_the_list_has_been_waited_for(stream):
    owner = Owner()
    array, alive = np.zeros(64, np.uint8), weakref.ref(owner)
    stream.engine.wrap(array.ctypes.data, 64, owner=owner, host_accessible=True).use_on(stream)
    del owner
    assert alive() is not None
    stream.wait()
    assert alive() is None


def test_another_threads_engine_does_not_finish_the_drop_on_the_list(stream):
    unpooled(stream)
    with untouched(stream):
        elsewhere(lambda: dm.Engine("cpu").service_stream.wait())


@pytest.mark.parametrize("access", ["read_write", "discard"])
@pytest.mark.parametrize("nbytes", [64, 9 << 20])
def test_a_dropped_map_is_written_back_at_once_on_another_list(stream, access, nbytes):
    view = stream.engine.empty(nbytes, np.uint8, stream=stream)
    stream.fill(view, 1)
    held = [view[::2].map(access=access).array]
    held[0][:] = 7
    with untouched(stream), warnings.catch_warnings(action="ignore", category=dm.UnmappedWarning):
        elsewhere(held.clear)
        assert stream.engine.map_manager.mappings() == []
    assert (view.download().reshape(-1, 2) == (7, 1)).all()


@pytest.mark.rig("fake_level_zero")
def test_a_trim_on_another_thread_frees_the_memory_without_the_list(stream, fake):
    with dm.Engine("level_zero:0") as rival:
        unpooled(stream)
        assert fake.live()["allocation"]
        with untouched(stream):
            elsewhere(rival.trim)
        assert "allocation" not in fake.live()
