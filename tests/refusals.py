"""Bad calls, each with the error that it must raise and what the message must mention."""

import numpy as np
import pytest

import dnnl_mem as dm
from tests.helpers import assert_holds, noise, store


class Scene:
    """The objects that the bad calls aim at."""

    def __init__(self, engine):
        self.engine = engine
        self.stream = engine.service_stream
        self.storage = store(engine, noise(96))
        self.other = store(engine, noise(96, seed=1))
        self.address = self.storage.data_handle
        self.view = self.storage.view(np.float32, (6, 4))
        self.other_view = self.other.view(np.float32, (6, 4))
        self.host = np.ones((6, 4), np.float32)
        self.stream.wait()

    def assert_unchanged(self):
        assert (self.storage.data_handle, self.storage.nbytes) == (self.address, 96)
        assert not self.engine.map_manager.mappings()
        assert self.engine.stats().requested == 192
        assert_holds(self.storage, noise(96))
        assert_holds(self.other, noise(96, seed=1))
        assert (self.host == 1).all()

    def assert_refused(self, call, error, mention):
        """Evaluate a call with our attributes as its names. It is text so that it can be its own test id."""
        with pytest.raises(error, match=mention):
            eval(call, {"np": np, "dm": dm, **vars(self)})


BAD_VALUES = {
    "engine.allocate(-1)": "-1",
    "engine.allocate(2**63)": str(2**63),
    "engine.allocate(2**64 + 5)": str(2**64 + 5),
    "engine.allocate(8, 'texture')": "texture",
    "engine.allocate(8, alignment=48)": "48",
    "engine.allocate(0, alignment=48)": "48",
    "engine.allocate(8, alignment=-64)": "-64",
    "engine.upload(host, 'texture')": "texture",
    "engine.stats('texture')": "texture",
    "engine.wrap(-8, 8)": "-8",
    "engine.wrap(0, 8)": "8",
    "engine.wrap(address, -1)": "-1",
    "engine.wrap(address, 97)": "97",
    "engine.wrap(2**64 - 4, 8)": None,
    "engine.wrap(2**64 + address, 8)": None,
    "engine.wrap(host[:, ::2])": "contiguous",
    "engine.pointer_info(-1)": "-1",
    "engine.pointer_info(2**64 + address)": None,
    "storage.sub_storage(-1, 8)": "-1",
    "storage.sub_storage(0, -1)": "-1",
    "storage.sub_storage(90, 7)": "96",
    "storage.sub_storage(97, 0)": "97",
    "storage.sub_storage(2**64, 8)": str(2**64),
    "storage.sub_storage(np.int32(2**31 - 1), np.int32(2**31 - 1))": str(2**31 - 1),
    "storage.sub_storage(8, 8).sub_storage(4, 5)": "5",
    "storage.set_data_handle(-1)": "-1",
    "storage.set_data_handle(other.data_handle + 1)": "96",
    "storage.set_data_handle(other.data_handle, -1)": "-1",
    "storage.map(access='append')": "append",
    "storage.map(np.float32, (5, 4))": "96",
    "storage.map(np.float32, (7, 4))": "96",
    "storage.map(np.float32, (-1, 5))": "5",
    "storage.map(np.float32, (-1, -1))": "-1",
    "storage.map(np.float32, (-4, -6))": "-4",
    "storage.map(np.uint8, (2**59 + 3, 32))": str(2**59 + 3),
    "storage.map(np.uint8, (np.int32(2**27 + 3), np.int32(32)))": str(2**27 + 3),
    "storage.sub_storage(0, 7).map(np.float32)": "7",
    "storage.view(np.float32, (2, 2, -1, -1))": "-1",
    "storage.view(np.float32, (0, -1))": "-1",
    "storage.view(np.float32, (5, 4))": "96",
    "storage.view('S0')": None,
    "view[::0]": None,
    "view.map(access='write')": "discard",
    "view.download(out=host[:5])": r"\(5, 4\)",
    "view.download(out=host.T)": r"\(4, 6\)",
    "view.download(out=host.view(np.int32))": "int32",
    "view.download(out=np.broadcast_to(host, (6, 4)))": "read-only",
    "stream.fill(storage, 256)": "256",
    "stream.fill(storage, -1)": "-1",
    "stream.fill(storage, b'')": None,
    "stream.fill(storage, b'12345')": "96",
    "stream.fill(storage.sub_storage(0, 6), np.float32(1))": "6",
    "stream.fill(storage.view(np.uint8), 300)": "300",
    "stream.copy(storage, other.sub_storage(0, 95))": "95",
    "stream.copy(storage, bytes(97))": "97",
    "stream.copy(host[:5], storage)": "80",
    "stream.copy(view, other.view(np.int32, (6, 4)))": "int32",
    "stream.copy(view, other.view(np.float32, (4, 6)))": r"\(4, 6\)",
    "stream.copy(view, host.astype(np.float64))": "float64",
    "stream.copy(view, host.reshape(-1))": r"\(24,\)",
    "stream.copy(view, host[0])": r"\(4,\)",
    "stream.copy(view, other_view[:1])": "copy_rows",
    "stream.copy_rows(view, host[:, 0])": r"\(6,\)",
    "stream.copy(view[0], host)": r"\(6, 4\)",
    "stream.copy(view[:1], other_view)": r"\(1, 4\)",
    "stream.copy(view, np.float64(1))": "float64",
    "stream.copy(view[1:].view(np.int32), view[:-1])": "int32",
    "stream.copy(storage.view(np.float32, (6, 4), strides=(4, 4)), other_view)": "overlap",
    "view.map_rows([0, 6], access='read')": "6",
    "view.map_rows([1, 1], access='read_write')": "1",
    "view.map_rows([5, -1])": "5",
    "view.map_rows([True, False], access='read')": "6",
    "view.map_rows([[0, 1], [2]], access='read')": None,
    "view.map_rows([0], access='write')": "discard",
    "view[0, 0].map_rows([0], access='read')": None,
    "stream.copy_rows(view, other_view, dst_rows=[0, 6], src_rows=[0, 1])": "6",
    "stream.copy_rows(view, other_view, dst_rows=[0, 1], src_rows=[0, -7])": "-7",
    "stream.copy_rows(view, view, dst_rows=[[0], [1]], src_rows=[1, 2])": r"\(2, 1, 4\)",
    "stream.copy_rows(view, other_view, dst_rows=[0, 1], src_rows=[0, 1, 2])": "3",
    "stream.copy_rows(view, other_view, src_rows=[0, 1])": "6",
    "stream.copy_rows(view, host[:, :3])": "3",
    "stream.copy_rows(view, host.view(np.int32))": "int32",
}
BAD_TYPES = [
    "engine.allocate(8.0)",
    "engine.allocate('8')",
    "engine.allocate(None)",
    "engine.allocate(8, alignment=64.0)",
    "engine.allocate(8, stream=0)",
    "engine.allocate(8, pool='default')",
    "engine.wrap(float(address), 8)",
    "engine.wrap(address)",
    "engine.wrap('text')",
    "engine.pin(address)",
    "engine.pointer_info(1.5)",
    "engine.load_safetensors(None)",
    "storage.sub_storage(0.0, 8)",
    "storage.sub_storage(0, np.float32(8))",
    "storage.set_data_handle(1.5)",
    "storage.map(np.float32, (6.0, 4))",
    "storage.map(stream=engine)",
    "storage.use_on(engine)",
    "stream.fill(storage, 1.5)",
    "stream.fill(storage, 'a')",
    "stream.fill(None, 0)",
    "stream.copy(storage, None)",
    "stream.copy(storage, address)",
    "stream.copy([0] * 96, storage)",
    "stream.wait_for(None)",
    "view.download(out=[])",
    "view.map_rows([1.0], access='read')",
    "dm.Stream.from_native(engine, 1.5)",
]

every_refusal = pytest.mark.parametrize(
    ("call", "error", "mention"),
    [pytest.param(call, dm.InvalidArgumentError, mention, id=call) for call, mention in BAD_VALUES.items()]
    + [pytest.param(call, TypeError, None, id=call) for call in BAD_TYPES],
)
