"""A copy whose sides overlap joins a graph with its scratch memory, on the fake and on a GPU."""

import numpy as np
import pytest

import dnnl_mem as dm
from tests.backends.cuda.test_capture import framework, stream  # noqa: F401
from tests.helpers import assert_same

pytestmark = [pytest.mark.usefixtures("warm_context"), pytest.mark.parametrize("device_name", ["cuda:0"])]
SQUARE = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)


def test_each_replay_reads_the_source_before_it_writes(engine, framework, stream):  # noqa: F811
    view, expected = engine.upload(SQUARE), SQUARE.copy()
    with framework.capture(stream.native) as graph:
        stream.copy(view, view.T)
        stream.copy(view[1:], view[:-1])
        stream.copy_rows(view, view, dst_rows=[2, 1, 9, 7, 9], src_rows=[1, 2, 3, 9, 7])
    neighbours = [engine.upload(-SQUARE, stream=stream) for _ in range(3)]
    for _ in range(2):
        graph.replay(stream.native)
        expected[...] = expected.T
        expected[1:] = expected[:-1]
        expected[[2, 1, 9, 7, 9]] = expected[[1, 2, 3, 9, 7]]
        assert_same(view.download(), expected)
    for each in neighbours:
        assert_same(each.download(), -SQUARE)


def test_one_that_needs_the_host_is_refused_and_changes_nothing(engine, framework, stream):  # noqa: F811
    view = engine.upload(SQUARE)
    with framework.capture(stream.native) as graph:
        stream.fill(view[0, 0], 0)
        with pytest.raises(dm.UnsupportedError, match="through the host"):
            stream.copy(view[1:].view(">f4"), view[:-1])
    graph.replay(stream.native)
    assert_same(view.download(), SQUARE)
