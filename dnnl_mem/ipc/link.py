"""The importer's side: one connection to each exporter, however many of its allocations are open.

Invariants:

- Each live import refers to its link, and nothing else does for long. So the connection closes with the
  last import, or with the process.
- `release` is called by finalizers. It takes no lock, never blocks and never raises.
- No call waits longer than `TIMEOUT_SECONDS` for the exporter.
"""

from __future__ import annotations

import _thread
import contextlib
import errno
import itertools
import select
import time
from collections import deque
from collections.abc import Callable, Iterator
from weakref import WeakValueDictionary

from dnnl_mem import _os
from dnnl_mem.errors import DriverError, Error, UnsupportedError
from dnnl_mem.ipc import wire
from dnnl_mem.ipc.handle import Key

TIMEOUT_SECONDS = 5.0
_RETRY_SECONDS = 0.005

_links: WeakValueDictionary[bytes, Link] = WeakValueDictionary()
_os.after_fork(_links.clear)


class Link:
    """The connection to one exporter, which all imports from it share."""

    def __init__(self, server: bytes, deadline: float) -> None:
        self.numbers = itertools.count()
        self._unsent: deque[int] = deque()
        self._flushing = _thread.allocate_lock()
        with _translated("connect"):
            self._socket = wire.Socket()
            try:
                _persist(deadline, self._socket.connect, wire.address_of(server))
                if not self._socket.peer_is_us():
                    raise UnsupportedError(
                        "this IPC handle leads to another user's process; run both as the same user"
                    )
            except BaseException:
                self._socket.close()
                raise

    def check_exporter(self) -> None:
        """Raise if the exporter has gone."""
        # The exporter never writes to this connection, so it is readable only once it has ended.
        if self._is_ready(select.POLLIN, 0):
            raise _gone()

    @contextlib.contextmanager
    def request(
        self, number: int, key: Key, importer: int, deadline: float
    ) -> Iterator[tuple[wire.Grant, int | None]]:
        """Have an allocation held until `release(number)`, which must follow even if this raises."""
        message = wire.REQUEST.pack(wire.OPEN, number, importer, key.allocation, key.token)
        with contextlib.ExitStack() as stack:
            with _translated("sendmsg"):
                ours, theirs = map(stack.enter_context, wire.socket_pair())
                _persist(deadline, self._socket.post, message, theirs.fileno())
                theirs.close()
            with _translated("recvmsg"):
                ours.settimeout(max(deadline - time.monotonic(), _RETRY_SECONDS))
                reply, descriptor = stack.enter_context(ours.collect())
            if not reply:
                if self._is_ready(select.POLLIN, 100):
                    raise _gone()
                raise DriverError(
                    "the exporting process could not answer; it may be out of file descriptors, so raise "
                    "its limit with `ulimit -n`",
                    "recvmsg",
                    errno.ECONNRESET,
                )
            yield wire.decode(reply), descriptor

    def release(self, number: int) -> None:
        if not self._send_release(number):
            self._unsent.append(number)
            # The exporter is slow or stopped, and we may never be called again. Unlike `threading`,
            # this way to start a thread takes no lock. It fails only when the process is ending anyway.
            if self._flushing.acquire(blocking=False):
                try:
                    _thread.start_new_thread(self._flush, ())
                except RuntimeError:
                    self._flushing.release()

    def _flush(self) -> None:
        while True:
            while self._unsent:
                if self._send_release(self._unsent[0]):
                    self._unsent.popleft()
                else:
                    self._is_ready(select.POLLOUT, 1000)
            self._flushing.release()
            if not (self._unsent and self._flushing.acquire(blocking=False)):
                return

    def _send_release(self, number: int) -> bool:
        """Return false if it must be sent again. A connection that has ended holds nothing to release."""
        try:
            self._socket.post(wire.REQUEST.pack(wire.RELEASE, number, 0, b"", b""))
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def _is_ready(self, event: int, milliseconds: int) -> bool:
        poll = select.poll()
        poll.register(self._socket, event)
        return bool(poll.poll(milliseconds))


def link_to(server: bytes, deadline: float) -> Link:
    return _links.get(server) or _links.setdefault(server, Link(server, deadline))


def _persist(deadline: float, call: Callable[..., object], *args: object) -> None:
    """Repeat a call while the exporter's queue is full, which for `connect` cannot be polled."""
    while True:
        try:
            call(*args)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError from None
            time.sleep(_RETRY_SECONDS)


@contextlib.contextmanager
def _translated(call: str) -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        raise _gone() from None
    except TimeoutError:
        raise DriverError(
            f"the exporting process did not answer within {TIMEOUT_SECONDS:g} seconds: it is stopped, out "
            "of file descriptors, or in a long call that holds the GIL; open the handle again later",
            call,
            errno.ETIMEDOUT,
        ) from None
    except OSError as error:
        raise wire.system_error(call, error) from None


def _gone() -> Error:
    return wire.stale("its exporter has exited, or is on another machine or in another network namespace")
