"""Reading the call stack, to point a warning at the user's line or to learn which library called us."""

from __future__ import annotations

import sys
import traceback
import warnings
from types import FrameType

_SKIPPED = ("dnnl_mem", "contextlib")


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Issue a warning that points at the nearest line outside the package and its context managers."""
    # `skip_file_prefixes` would do this, but needs Python 3.12.
    frame, level = sys._getframe(1), 2
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _SKIPPED:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def is_within(*modules: str, skip: int = 0) -> bool:
    """Whether any of these modules or packages is among the callers, leaving out the `skip` nearest."""
    return _leads_to(sys._getframe(skip + 1), modules)


def any_thread_is_within(*modules: str) -> bool:
    return any(_leads_to(frame, modules) for frame in sys._current_frames().values())


def _leads_to(innermost: FrameType, modules: tuple[str, ...]) -> bool:
    prefixes = tuple(f"{name}." for name in modules)
    frames = traceback.walk_stack(innermost)
    return any(f"{frame.f_globals.get('__name__')}.".startswith(prefixes) for frame, _ in frames)
