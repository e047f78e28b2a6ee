"""Making large transfers find the GIL contended, with no busy thread and no clock."""

import contextlib
import itertools
from unittest import mock

from dnnl_mem.transfer import contention


@contextlib.contextmanager
def contended(after=None):
    """Each transfer expects contention; or, given a number, finds it once so many chunks have moved."""

    class Watch:
        def __init__(self):
            self.steps = itertools.count()

        def finds_contention(self):
            return next(self.steps) == after

        def step(self):
            pass

        judge = step

    with mock.patch.multiple(contention, Watch=Watch, expected=lambda: after is None):
        yield
