"""Who has called us, as a warning that points at the user's line must know."""

from __future__ import annotations

import sys
import traceback
import warnings

_SKIPPED = ("dnnl_mem", "contextlib")


def warn(message: str) -> None:
    """Issue a `RuntimeWarning` from the nearest frame outside the package and its context managers."""
    frame, level = sys._getframe(1), 2
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _SKIPPED:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def is_within(*modules: str, skip: int = 0) -> bool:
    """Whether any of these modules or packages is among the callers, but for the `skip` nearest ones."""
    prefixes = tuple(f"{name}." for name in modules)
    frames = traceback.walk_stack(sys._getframe(skip + 1))
    return any(f"{frame.f_globals.get('__name__')}.".startswith(prefixes) for frame, _ in frames)
