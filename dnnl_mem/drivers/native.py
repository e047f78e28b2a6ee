"""What ctypes drivers share: a library bound on demand, a wait that Ctrl-C can end, and safe releases."""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from dnnl_mem.errors import DeviceNotFoundError, Error, UnsupportedError

_SPIN_SECONDS = 0.002
_NAP_FRACTION = 1 / 64
_LONGEST_NAP_SECONDS = 0.005

K = TypeVar("K")
V = TypeVar("V")


class Library:
    """A shared library whose functions are attributes, each bound when it is first used.

    `signatures` maps a symbol to its argument types. A function returns `status` unless `results` gives it
    another type. A bound function is the bare ctypes object, and releases the GIL while it runs.
    """

    def __init__(
        self,
        soname: str,
        signatures: Mapping[str, Sequence[Any]],
        *,
        remedy: str,
        status: Any = ctypes.c_int,
        results: Mapping[str, Any] | None = None,
    ) -> None:
        """Load `soname` through the system's search path, or raise `DeviceNotFoundError` with `remedy`."""
        self._soname = soname
        self._signatures = signatures
        self._status = status
        self._results = results or {}
        self._twins: dict[str, Any] = {}
        try:
            self._handle = ctypes.CDLL(soname)
        except OSError as error:
            raise DeviceNotFoundError(f"{soname} could not be loaded ({error}); {remedy}") from None

    def has(self, name: str) -> bool:
        """Whether the installed version exports this symbol."""
        return hasattr(self._handle, name)

    def unchecked(self, name: str, keeps_gil: bool = False) -> Any:
        """Bind a function without argument types, which saves their conversion on a hot path.

        Every argument that is not a C `int` must then be a ctypes object: a bare integer is cut to 32 bits.
        """
        if not self.has(name):
            raise UnsupportedError(f"the installed {self._soname} has no {name}; update the driver")
        library = ctypes.PyDLL(self._soname, handle=self._handle._handle) if keeps_gil else self._handle
        function = library[name]
        function.restype = self._results.get(name, self._status)
        return function

    def keeping_gil(self, function: Any) -> Any:
        """The twin of a bound function that does not release the GIL."""
        name = function.__name__
        if (twin := self._twins.get(name)) is None:
            twin = self.unchecked(name, keeps_gil=True)
            twin.argtypes = self._signatures[name]
            self._twins[name] = twin
        return twin

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._signatures:
            raise AttributeError(name)
        function = self.unchecked(name)
        function.argtypes = self._signatures[name]
        # Later look-ups find it in the instance and never come here.
        setattr(self, name, function)
        return function


def poll(done: Callable[[], bool], timeout: float | None) -> bool:
    """Call `done` until it is true or `timeout` seconds have passed, and return its last answer.

    A short wait spins. A long one sleeps for a small part of the time so far, which bounds both the delay
    that it adds and the processor time that it burns.
    """
    start = time.monotonic()
    while not done():
        elapsed = time.monotonic() - start
        if timeout is not None and elapsed >= timeout:
            return False
        if elapsed > _SPIN_SECONDS:
            time.sleep(min(elapsed * _NAP_FRACTION, _LONGEST_NAP_SECONDS))
    return True


@contextlib.contextmanager
def removing(table: dict[K, V], key: K) -> Iterator[V | None]:
    """Take out the entry, if any, of something that is being released, and restore it if that is refused.

    The entry goes first because another thread may be given the same handle or address once it is free.
    """
    entry = table.pop(key, None)
    try:
        yield entry
    except Error:
        if entry is not None:
            table[key] = entry
        raise
