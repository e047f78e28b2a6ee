"""Reading the call stack, to point a warning at the user's line, or to learn who called us."""

from __future__ import annotations

import functools
import sys
import traceback
import warnings
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TypeVar

_Function = TypeVar("_Function", bound=Callable[..., object])

_finalizers: set[CodeType] = set()


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Issue a warning that points at the nearest line outside the package and its context managers."""
    warnings.warn(message, category, stacklevel=_users_frame()[1])


def warning_from_here() -> Callable[[str], None]:
    """A function that issues a `RuntimeWarning` at the same line as `warn` would now, from any thread."""
    frame = _users_frame()[0]
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__")
    return lambda message: warnings.warn_explicit(message, RuntimeWarning, *place)


def finalizer(function: _Function) -> _Function:
    """Mark a function that the death of an object calls, for `in_finalizer`. It costs a call nothing."""
    _finalizers.add(function.__code__)
    return function


def in_finalizer() -> bool:
    """Whether the package was entered through one of its finalizers, and not by a call of the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_ours(frame.f_globals.get("__name__", "")):
        if frame.f_code in _finalizers:
            return True
        frame = frame.f_back
    return False


@functools.cache
def is_ours(module: str) -> bool:
    """Whether to skip a module's frames when looking for the user's call."""
    return str(module).partition(".")[0] in ("dnnl_mem", "contextlib")


def is_within(*modules: str, skip: int = 0) -> bool:
    """Whether any of these modules or packages is among the callers, leaving out the `skip` nearest."""
    return _leads_to(sys._getframe(skip + 1), modules)


def any_thread_is_within(*modules: str) -> bool:
    return any(_leads_to(frame, modules) for frame in sys._current_frames().values())


def _users_frame() -> tuple[FrameType, int]:
    """The nearest frame outside the package, and its stack level as our caller counts."""
    # `skip_file_prefixes` would do this for a warning, but needs Python 3.12.
    frame, level = sys._getframe(2), 2
    while frame.f_back is not None and is_ours(frame.f_globals.get("__name__", "")):
        frame, level = frame.f_back, level + 1
    return frame, level


def _leads_to(innermost: FrameType, modules: tuple[str, ...]) -> bool:
    prefixes = tuple(f"{name}." for name in modules)
    frames = traceback.walk_stack(innermost)
    return any(f"{frame.f_globals.get('__name__')}.".startswith(prefixes) for frame, _ in frames)
