"""Values cross unchanged, or are refused with a message that names the cause."""

import copy
import datetime
import decimal
import pickle

import numpy as np
import pytest

import dnnl_mem as dm
from tests.helpers import assert_same
from tests.support import require

RECORD = np.dtype([("id", "u1"), ("name", "S3"), ("at", "M8[s]"), ("pair", "i2", (2,))])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("M8[ns]", np.datetime64("3000-01-01")),
        ("M8[ns]", "3000-01-01"),
        ("M8[ns]", "3000-01-01T00:00:00.000000001"),
        ("M8[ns]", datetime.datetime(3000, 1, 1)),
        ("M8[D]", np.datetime64("2020-01-01T12:00")),
        ("m8[ns]", np.timedelta64(1000 * 365, "D")),
        ("m8[s]", datetime.timedelta(milliseconds=1500)),
        ("m8[s]", np.uint64(1 << 63)),
        ("i8", np.datetime64(5, "ns")),
        ("u1,S3", (1.5, b"abc")),
        ("u1,S3", (1, b"abcdef")),
        ("u1,S3", (300, b"a")),
        ("u1,S3", (1,)),
        ("u1,f2", 1e9),
        ("u1,u1", np.array((300, 1), "i4,i4")[()]),
        (RECORD, (1, b"a", "2020-01-01", (1, 70000))),
        (RECORD, (1, b"a", "2020-01-01T00:00:00.5", 0)),
        ([("p", "u1,S3", (1,))], ([(1.5, b"abc")],)),
        ([("t", "M8[ns]", (1,))], (np.array(["3000-01-01"], "M8[D]"),)),
        ([("p", "i2", (2,))], ([1, 2, 3],)),
        ("m8[s]", np.float64(1.5)),
        ("m8[us]", datetime.timedelta.max),
        ("M8[ns]", b"3000-01-01T00:00:00.000000001"),
        ("f4", decimal.Decimal("1e400")),
        ("V3", b"abcd"),
        ("U2", "abc"),
        ("float8_e4m3fn", float("inf")),
    ],
    ids=str,
)
def test_a_fill_refuses_what_the_dtype_cannot_hold(engine, dtype, value):
    require("ml_dtypes")
    with pytest.raises(dm.InvalidArgumentError, match="cannot be held"):
        engine.service_stream.fill(engine.empty(4, dtype), value)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("M8[ns]", np.datetime64("2020-01-01")),
        (">M8[s]", "2020-01-01T00:00:01"),
        ("M8[D]", datetime.date(3000, 1, 1)),
        ("M8[s]", np.datetime64("NaT", "s")),
        ("M8[s]", 5),
        ("m8[ms]", datetime.timedelta(seconds=2)),
        ("u1,S3", (2.0, b"ab")),
        ("u1,>f4", 7),
        ("i4,i4", np.array((3, 1), "u1,u1")[()]),
        (RECORD, (1, "abc", "2020-01-01", (1, -2))),
        (RECORD, (1, b"", "2020-01-01", 4)),
        ([("t", "M8[s]", (1,))], (np.array(["2020-01-01"], "M8[ns]"),)),
        ([("p", "u1,S3", (2, 2))], ([(1, b"a"), (2, b"b")],)),
        ([("p", ("i2", (2,)), (2,))], ([1, 2],)),
        ("V3", b"ab"),
        ("S3", "ab"),
        ("f2", float("-inf")),
    ],
    ids=str,
)
def test_a_fill_takes_what_the_dtype_can_hold(engine, dtype, value):
    view = engine.empty(4, dtype)
    engine.service_stream.fill(view, value)
    actual, expected = view.download(), np.empty(4, dtype)
    expected[...] = value
    assert actual.tobytes() == expected.astype(actual.dtype).tobytes()


@pytest.mark.parametrize("count", [1, 4, 200_000])
def test_a_download_into_some_fields_leaves_the_others(engine, count):
    records = np.full(count, 7, "i4,i4,i4")
    view = engine.empty(count, records[["f0", "f2"]].dtype)
    engine.service_stream.fill(view, (1, 2))
    view.download(records[["f0", "f2"]])
    assert (records == np.array((1, 7, 2), records.dtype)).all()


def test_a_tuple_of_index_arrays_is_not_a_list_of_rows(engine):
    array = np.arange(32).reshape(4, 8)
    view = engine.upload(array)
    with pytest.raises(dm.InvalidArgumentError, match="tuple"):
        view.map_rows(([0, 1], [2, 3]))
    with pytest.raises(dm.InvalidArgumentError, match="tuple"):
        engine.service_stream.copy_rows(array.copy(), view, src_rows=np.nonzero([1, 1, 1, 1]))
    with view.map_rows((3, 1), access="read") as rows:
        assert_same(rows, array[[3, 1]])


@pytest.mark.parametrize("field", [(">i4", (2,)), ([("b", ">i2", (2,))],), ([("b", ">u2")], (2,))], ids=str)
def test_byte_order_is_native_at_any_depth(engine, field):
    array = np.frombuffer(bytes(range(48)), [("a", *field)])
    view = engine.upload(array)
    assert view.dtype == array.dtype.newbyteorder("=") != array.dtype
    assert view.view(np.uint8).download().tobytes() == array.astype(view.dtype).tobytes()


@pytest.mark.parametrize(
    ("shape", "strides"), [((1, 8, 4, 4), (128, 1, 32, 8)), ((2, 8, 1, 1), (8, 1, 8, 8))]
)
def test_an_export_keeps_the_strides_of_short_axes(engine, shape, strides):
    in_bytes = tuple(4 * stride for stride in strides)
    view = engine.allocate(512).view(np.float32, shape, strides=in_bytes)
    assert engine.from_dlpack(view).strides == in_bytes


def test_misaligned_device_memory_is_exported_only_as_a_copy(engine):
    view = engine.upload(np.arange(32, dtype=np.uint8)).storage.view(np.float32, 4, offset=6)
    if view.storage.is_host_accessible:
        assert np.from_dlpack(view).tobytes() == bytes(range(6, 22))
        return
    with pytest.raises(BufferError, match="misaligned"):
        view.__dlpack__()
    assert not hasattr(view, "__cuda_array_interface__")
    assert not hasattr(view, "__sycl_usm_array_interface__")
    assert engine.from_dlpack(view.__dlpack__(copy=True)).download().tobytes() == bytes(range(6, 22))


@pytest.mark.parametrize("kind", ["device", "host"])
def test_a_bare_capsule_is_imported_once_after_the_work_on_it(engine, kind):
    view = engine.upload(np.zeros(4), kind)
    engine.service_stream.fill(view, 2.0)
    capsule = view.__dlpack__()
    assert engine.from_dlpack(capsule).download().tolist() == [2] * 4
    with pytest.raises(BufferError, match="unused"):
        engine.from_dlpack(capsule)


def test_messages_name_the_argument_and_the_way(engine):
    class Tensor:
        def __dlpack__(self):
            raise NotImplementedError

        def __array__(self, dtype=None, copy=None):
            raise TypeError("Got unsupported ScalarType BFloat16")

    view, stream = engine.upload(np.zeros(4)), engine.service_stream
    for call in (lambda: stream.copy(view, Tensor()), lambda: engine.upload(Tensor())):
        with pytest.raises(TypeError, match="from_dlpack"):
            call()
    with pytest.raises(TypeError, match=r"^out .*stream\.copy"):
        view.download(view.copy())
    with pytest.raises(TypeError, match=r"^out "):
        view.download([0] * 4)
    with pytest.raises(dm.InvalidArgumentError, match="in a framework"):
        stream.copy(view, engine.empty(4, np.int64))


def test_what_stands_for_a_native_resource_is_not_duplicated(engine):
    storage = engine.allocate(64, shareable="ipc" in engine.info.abilities)
    stream, info = dm.Stream(engine), engine.pointer_info(storage.data_handle)
    with (mapping := storage.map()):
        for each in (engine, stream, stream.record(), info, info.pool, engine.map_manager, mapping):
            for duplicate in (copy.deepcopy, pickle.dumps):
                with pytest.raises(TypeError, match="native resource"):
                    duplicate(each)
    assert copy.copy(stream) is stream
