"""Letting the saves to a folder commit one at a time, without waiting for anything but each other.

Invariants:

- The lock is a read lock on one byte of the folder. Nobody can have a write lock on a folder, so taking it
  never blocks, and no `flock` conflicts with it. A save goes on when it finds that nobody else has one.
- A commit has a thread of its own, where no signal handler runs. So if a handler saves, or waits for a
  save, the commit that it interrupted still ends, and the handler's own save comes after it.
"""

from __future__ import annotations

import errno
import fcntl
import operator
import os
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

from dnnl_mem._interrupts import all_at_once, to_the_end
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.transfer.workers import Workers

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF, errno.EINVAL)
_FLOCK = struct.Struct("hhqqi4x")
# A commit is a few renames, but on an object store each of those may copy a shard.
_PATIENCE_SECONDS = 600
_LONGEST_PAUSE_SECONDS = 0.02


class _ThreadState(threading.local):
    commits = 0


_this_thread = _ThreadState()


def try_lock_file(descriptor: int) -> bool:
    """Lock a file exclusively. Return false if someone has it locked, and true if there are no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return True


def lock_folder(descriptor: int, folder: Path, check: Callable[[], object]) -> None:
    """Wait for the other saves' commits, if the system has locks. `check` may raise to end the wait."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not _try_lock_folder(descriptor):
        check()
        if _this_thread.commits > 1:
            raise InvalidArgumentError(
                f"cannot save to {str(folder)!r} from within another save's last step, as in a finalizer; "
                "save once that has returned"
            )
        if time.monotonic() > deadline:
            raise TimeoutError(
                errno.ETIMEDOUT,
                f"the folder has been locked for {_PATIENCE_SECONDS} s, as by a save whose process is "
                "stopped; continue or end that process, or save elsewhere",
                str(folder),
            )
        # Two saves may have stepped back at once, so the pause is random. `random` is left to the program.
        time.sleep(_LONGEST_PAUSE_SECONDS * os.urandom(1)[0] / 255)


def unlock(descriptor: int) -> None:
    """Give up a file's or a folder's lock. Closing would not, while a forked child shares the descriptor."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    with suppress(OSError):
        _byte_lock(descriptor, fcntl.F_OFD_SETLK, fcntl.F_UNLCK)


def run_on_thread(commit: Callable[[Callable[[], None]], object]) -> None:
    """Run a commit on another thread, if one can be had. The commit always ends before this call does.

    The commit is given a function that raises once the caller has been interrupted.
    """
    workers, running, results = Workers(), threading.Lock(), SimpleQueue[BaseException | None]()
    called_off = False

    def check() -> None:
        if called_off:
            raise InterruptedError

    def work() -> None:
        outer = _this_thread.commits
        with running:
            try:
                _this_thread.commits = outer + 1
                check()
                commit(check)
                results.put(None)
            except BaseException as error:
                results.put(error)
            finally:
                _this_thread.commits = outer

    wait_for_work = partial(all_at_once, (running.acquire, running.release))
    try:
        next(workers.senders(), operator.call)(work)
        if (error := _next_of(results)) is not None:
            raise error
    finally:
        called_off = True
        to_the_end(wait_for_work)
        # An exception's traceback keeps this frame, and must not keep the thread or itself with it.
        del workers
        error = None


def _next_of(results: SimpleQueue[BaseException | None]) -> BaseException | None:
    # A signal that comes just as a wait begins does not end it.
    while True:
        with suppress(Empty):
            return results.get(timeout=_LONGEST_PAUSE_SECONDS)


def _try_lock_folder(descriptor: int) -> bool:
    lock = partial(_byte_lock, descriptor)
    try:
        lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK)
        if lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK) == fcntl.F_UNLCK:
            return True
        lock(fcntl.F_OFD_SETLK, fcntl.F_UNLCK)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return True
    return False


def _byte_lock(descriptor: int, command: int, kind: int) -> int:
    return int(_FLOCK.unpack(fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, 0, 1, 0)))[0])
