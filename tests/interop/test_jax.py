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
