"""`Engine.from_stream` with a stand-in for an XPU stream. `test_sycl_attach.py` has real SYCL queues."""

from unittest import mock

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers.level_zero import sycl

pytestmark = pytest.mark.rig("fake_level_zero")


@pytest.mark.parametrize("has_one_list", [True, False])
def test_the_engine_is_in_the_streams_context_and_in_order_with_it(monkeypatch, has_one_list):
    with dm.Engine("level_zero:1") as framework, dm.Stream(framework) as queue:
        native = (*framework.native[:2], queue.native if has_one_list else None)
        monkeypatch.setattr(sycl, "native_queue", {0x1234: native}.get)
        stream = mock.NonCallableMock(["sycl_queue", "synchronize", "query"], sycl_queue=0x1234)
        with dm.Engine.from_stream(stream) as engine:
            assert (engine.info.name, engine.native[:2]) == ("level_zero:1", native[:2])
            assert (engine.service_stream.native == queue.native) is has_one_list
            view = engine.upload(np.arange(8))
            stream.synchronize.reset_mock()
            assert view.download().tolist() == list(range(8))
            assert stream.synchronize.called is not has_one_list
