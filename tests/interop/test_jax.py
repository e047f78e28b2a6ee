"""JAX, on its default device. It runs in a child, because its threads would upset the tests that fork."""

import pytest

from tests.support import require, run_python


@pytest.mark.frameworks
def test_both_ways_with_no_copy():
    require("jax")
    result = run_python("""
        import jax, jax.numpy as jnp, numpy as np, dnnl_mem as dm

        engine = dm.Engine("cuda" if jax.default_backend() == "gpu" else "cpu")
        for dtype in (jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn):
            data = np.arange(12).reshape(3, 4).astype(dtype)
            view = engine.allocate(data.nbytes, alignment=256).view(dtype, data.shape)
            engine.service_stream.copy(view, data)
            array = jnp.from_dlpack(view)
            assert array.unsafe_buffer_pointer() == view.storage.data_handle
            negated = -array
            back = engine.from_dlpack(negated)
            assert back.storage.data_handle == negated.unsafe_buffer_pointer()
            del negated
            assert back.download().tobytes() == (-data).tobytes()
            print(back.dtype)
    """)
    assert result.stdout.split() == ["float32", "bfloat16", "float8_e4m3fn"], result.stderr


@pytest.mark.frameworks
def test_its_arrays_stay_as_they_are():
    require("jax")
    result = run_python("""
        import jax, jax.numpy as jnp, numpy as np, pytest, dnnl_mem as dm

        engine, array = dm.Engine("cuda" if jax.default_backend() == "gpu" else "cpu"), jnp.arange(64.0)
        view = engine.from_dlpack(array)
        wrapped = engine.wrap(array.unsafe_buffer_pointer(), array.nbytes, owner=array)
        rebound = engine.allocate(array.nbytes)
        rebound.set_data_handle(array.unsafe_buffer_pointer(), owner=array)
        for write in (view.map, wrapped.map, rebound.map, lambda: engine.service_stream.fill(view, 0)):
            with pytest.raises(dm.InvalidArgumentError, match="read-only"):
                write()
        with view.copy().map() as copy:
            copy += 1
        print(array.sum(), jnp.from_dlpack(view).sum(), view.download().sum())
    """)
    assert result.stdout.split() == ["2016.0"] * 3, result.stderr


@pytest.mark.frameworks
def test_a_refill_spares_the_step_that_is_still_computing():
    require("jax")
    result = run_python("""
        import jax, jax.numpy as jnp, numpy as np, dnnl_mem as dm

        on_gpu = jax.default_backend() == "gpu"
        engine, slow = dm.Engine("cuda" if on_gpu else "cpu"), jnp.ones((4000 if on_gpu else 400,) * 2)

        @jax.jit
        def step(batch, slow):
            late = jax.lax.fori_loop(0, 30, lambda _, x: jnp.tanh(x @ x), slow)
            return (batch * late[0, 0]).max()

        def by_map(view):
            with view.map(access="discard") as array:
                array[:] = 2

        def from_a_map(view):
            with view.map() as array:
                return jax.device_put(array)

        takes = [jnp.from_dlpack] + [from_a_map, lambda view: jax.device_put(np.asarray(view))] * (not on_gpu)
        refills = [
            by_map,
            lambda view: engine.service_stream.fill(view, 2),
            lambda view: engine.service_stream.copy(view, np.full(view.shape, 2, np.float32)),
        ]
        for take in takes:
            for refill in refills:
                view = engine.empty(1 << 16, np.float32, alignment=256)
                engine.service_stream.fill(view, 1)
                result = step(take(view), slow)
                refill(view)
                print(float(result), view.download().max())
    """)
    assert set(result.stdout.splitlines()) == {"1.0 2.0"} and not result.returncode, result.stderr


@pytest.mark.frameworks
def test_a_callback_of_its_own_may_refill_an_export():
    require("jax")
    result = run_python("""
        import jax, jax.numpy as jnp, numpy as np, dnnl_mem as dm
        from jax.experimental import io_callback

        engine = dm.Engine("cpu")
        view = engine.empty(64, np.float32)
        export = np.asarray(view)

        def refill(x):
            engine.service_stream.fill(view, 3)
            return export[0]

        step = jax.jit(lambda x: io_callback(refill, jax.ShapeDtypeStruct((), np.float32), (x @ x).sum()))
        print(step(jnp.ones((900, 900))))
    """)
    assert result.stdout.split() == ["3.0"], result.stderr


@pytest.mark.frameworks
def test_a_loader_that_feeds_a_callback_does_not_hang():
    require("jax")
    result = run_python("""
        import queue, threading, jax, jax.numpy as jnp, numpy as np, dnnl_mem as dm
        from jax.experimental import io_callback

        view, batches, asked = dm.Engine("cpu").empty(64, np.float32), queue.Queue(), threading.Event()
        export = np.asarray(view)

        def load():
            asked.wait()
            view.engine.service_stream.fill(view, 3)
            batches.put(export[0])

        def fetch(_):
            asked.set()
            return batches.get()

        threading.Thread(target=load).start()
        step = jax.jit(lambda x: io_callback(fetch, jax.ShapeDtypeStruct((), np.float32), (x @ x).sum()))
        print(step(jnp.ones((900, 900))))
    """)
    assert result.stdout.split() == ["3.0"], result.stderr


@pytest.mark.frameworks
def test_memory_that_it_was_not_given_does_not_wait_for_it():
    require("jax")
    result = run_python("""
        import jax.numpy as jnp, numpy as np, dnnl_mem as dm
        from dnnl_mem.exchange import frameworks

        waits, real = [], frameworks._wait_for_jax
        frameworks._wait_for_jax = lambda bridge: waits.append(real(bridge))
        view = dm.Engine("cpu").empty(64, np.float32)
        jnp.ones(1)
        export = np.from_dlpack(view)
        for _ in range(3):
            with view.map() as array:
                array[:] = 1
        print(len(waits))
        export = jnp.from_dlpack(view)
        view.map().unmap()
        print(len(waits))
    """)
    assert result.stdout.split() == ["0", "1"], result.stderr
