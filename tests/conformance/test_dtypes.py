"""Every plain dtype travels bit for bit, bfloat16 and the float8 types included."""

import numpy as np
import pytest

import dnnl_mem as dm
from tests.helpers import assert_holds, noise, store
from tests.support import require, run_python

NARROW_FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
REFUSED = (dm.InvalidArgumentError, TypeError)


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16", "M8[s]", "S3", "u1,f4"]
)
def test_numpy_dtypes_round_trip(engine, dtype):
    values = noise(np.dtype(dtype).itemsize * 35).view(dtype).reshape(5, 7)
    view = engine.upload(values)
    result = view.download()
    assert view.dtype == result.dtype == values.dtype
    assert result.tobytes() == values.tobytes()


@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_every_bit_pattern_of_a_narrow_float_survives(engine, name):
    dtype = np.dtype(getattr(require("ml_dtypes"), name))
    bits = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").reshape(16, -1)
    values = bits.view(dtype)

    view = engine.upload(values)
    assert view.dtype == view.download().dtype == dtype
    assert_holds(view.storage, bits)
    assert view[::2].download().tobytes() == bits[::2].tobytes()
    assert engine.upload(values.T).download().tobytes() == bits.T.tobytes()
    assert view.download(out=np.empty_like(values)).tobytes() == bits.tobytes()
    with view.map_rows([3, 1], access="read") as rows:
        assert (rows.dtype, rows.tobytes()) == (dtype, bits[[3, 1]].tobytes())
    assert_holds(engine.wrap(values), bits)
    for spelling in (name, dtype, dtype.type):
        with view.storage.map(spelling, access="read") as array:
            assert (array.dtype, array.tobytes()) == (dtype, bits.tobytes())
        assert view.storage.view(spelling).dtype == dtype


@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_narrow_floats_fill(engine, name):
    scalar = getattr(require("ml_dtypes"), name)
    storage = engine.allocate(64)
    count = 64 // np.dtype(scalar).itemsize
    engine.service_stream.fill(storage.view(name), 1.5)
    assert_holds(storage, np.full(count, 1.5, scalar).tobytes())
    engine.service_stream.fill(storage, scalar(-2))
    assert_holds(storage, np.full(count, -2, scalar).tobytes())


@pytest.mark.parametrize(
    ("first", "second"), [("bfloat16", "float16"), ("bfloat16", "uint16"), ("float8_e4m3fn", "float8_e5m2")]
)
def test_types_of_one_size_are_not_one_type(engine, first, second):
    require("ml_dtypes")
    with pytest.raises(dm.InvalidArgumentError, match=first):
        engine.service_stream.copy(engine.allocate(64).view(first), engine.allocate(64).view(second))


def test_names_work_without_ml_dtypes():
    result = run_python(
        """
import sys
sys.modules["ml_dtypes"] = None
import numpy as np, dnnl_mem as dm

with dm.Engine("sim") as engine, engine.allocate(4) as storage:
    with storage.view("bfloat16").view("uint16").map(access="discard") as array:
        array[:] = [0x3FC0, 0xC000]
    for name in ("bfloat16", "float8_e5m2"):
        bits = storage.view(name).download()
        print(bits.dtype, bits.tobytes().hex())
"""
    )
    assert (result.stdout, result.stderr) == ("uint16 c03f00c0\nuint8 c03f00c0\n", "")


def test_without_ml_dtypes_a_writing_map_is_refused_rather_than_edited_as_integers():
    result = run_python(
        """
import sys
sys.modules["ml_dtypes"] = None
import dnnl_mem as dm, pytest

engine = dm.Engine("sim")
view = engine.empty((2, 1), "bfloat16")
engine.service_stream.fill(view, 1.5)
for access in ("read_write", "discard"):
    for call, *arguments in ((view.map,), (view.map_rows, [1]), (view.storage.map, "float8_e5m2")):
        with pytest.raises(dm.UnsupportedError, match="pip install ml_dtypes"):
            call(*arguments, access=access)
with view.map(access="read") as bits:
    print(bits.tobytes().hex())
"""
    )
    assert (result.stdout, result.stderr) == ("c03fc03f\n", "")


@pytest.mark.parametrize("dtype", [object, "i8,O", np.dtypes.StringDType()], ids=str)
def test_dtypes_that_hold_pointers_are_refused(engine, dtype):
    values = np.zeros(4, dtype)
    storage = store(engine, noise(values.nbytes))
    for use in (
        lambda: engine.upload(values),
        lambda: engine.wrap(values),
        lambda: storage.view(dtype),
        lambda: storage.map(dtype),
        lambda: engine.service_stream.copy(storage, values),
        lambda: engine.service_stream.copy(values, storage),
    ):
        with pytest.raises(REFUSED, match=r"(?i)object"):
            use()


@pytest.mark.parametrize("name", ["int4", "uint4", "float4_e2m1fn"])
def test_types_narrower_than_a_byte_are_refused(engine, name):
    scalar = getattr(require("ml_dtypes"), name)
    storage = engine.allocate(64)
    for use in (
        lambda: storage.view(name),
        lambda: storage.map(scalar),
        lambda: engine.upload(np.zeros(4, scalar)),
    ):
        with pytest.raises(REFUSED, match="byte"):
            use()
