"""Builds the fake Ascend runtime, and controls the copy that this process has loaded."""

import contextlib
import ctypes
import functools
import os
import threading
from ctypes import c_char_p, c_int64, c_long, c_void_p
from pathlib import Path

from tests.rigs.base import compile_library

VIOLATION = "fake_ascend violation"
_HANG_SECONDS = 20


def build(*flags, soname="libacl_rt.so"):
    return compile_library(Path(__file__).with_name("ascend.c"), soname, *flags)


class Request(ctypes.Structure):
    _fields_ = (("call", c_char_p), ("size", c_int64), ("policy", c_int64), ("module", c_int64))


class Fake:
    """`acl` is the bare library, for a test that plays a framework or breaks a rule on purpose."""

    def __init__(self, path):
        self.acl = ctypes.CDLL(path)

    def calls(self, name):
        return self.acl.fake_calls(name.encode())

    def fail_next(self, name, status):
        self.acl.fake_fail_next(name.encode(), status)

    @contextlib.contextmanager
    def refusing(self, name, status):
        self.acl.fake_fail_always(name.encode(), status)
        try:
            yield
        finally:
            self.acl.fake_fail_always(name.encode(), 0)

    def take_violations(self):
        return self.acl.fake_take_violations()

    def live(self):
        counts = (c_long * 5)()
        self.acl.fake_live(counts)
        return dict(zip(("memory", "streams", "events", "keys", "references"), counts, strict=True))

    @property
    def requests(self):
        """How many calls the allocators have had."""
        return c_long.in_dll(self.acl, "fake_requests").value

    @property
    def timeouts(self):
        """How many native waits have timed out."""
        return c_long.in_dll(self.acl, "fake_timeouts").value

    @property
    def peer_copies(self):
        """How many direct copies between the devices have run."""
        return c_long.in_dll(self.acl, "fake_peer_copies").value

    @property
    def peer_access(self):
        """For each device, how many times its access to the other stands enabled."""
        return [self.acl.fake_peer_access(device) for device in (0, 1)]

    @property
    def request(self):
        """The latest allocator call: its name, size, policy and module id, each -1 if absent."""
        request = Request.in_dll(self.acl, "fake_request")
        return request.call.decode(), request.size, request.policy, request.module

    def create(self, call, *arguments):
        """Make a call whose first parameter receives a handle or an address, and return that."""
        result = c_void_p()
        assert getattr(self.acl, call)(ctypes.byref(result), *arguments) == 0
        return result.value

    def current_context(self):
        context = c_void_p()
        self.acl.aclrtGetCurrentContext(ctypes.byref(context))
        return context.value

    @contextlib.contextmanager
    def hold(self, stream):
        self.acl.fake_hold(c_void_p(stream), 1)
        try:
            yield
        finally:
            self.acl.fake_hold(c_void_p(stream), 0)

    @contextlib.contextmanager
    def never_waiting_for(self, stream):
        """Hold a stream, and fail instead of hanging if the block waits for it."""
        rescued = threading.Event()

        def rescue():
            rescued.set()
            self.acl.fake_hold(c_void_p(stream), 0)

        watchdog = threading.Timer(_HANG_SECONDS, rescue)
        with self.hold(stream):
            watchdog.start()
            try:
                yield
            finally:
                watchdog.cancel()
                watchdog.join()
        assert not rescued.is_set(), "the call waited for the stream's earlier work"


@functools.cache
def loaded():
    return Fake(os.environ["FAKE_ASCEND_LIBRARY"])
