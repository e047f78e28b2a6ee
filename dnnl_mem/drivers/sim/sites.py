"""Which call of the user's has queued some work."""

from __future__ import annotations

import functools
import sys
from types import CodeType

Site = tuple[CodeType, CodeType, int, str]
"""Our function that the user called, and the user's code, line and module. It keeps no frame alive."""


@functools.cache
def _is_ours(module: str) -> bool:
    """Whether to skip a module's frames when looking for the user's call."""
    return str(module).partition(".")[0] in ("dnnl_mem", "contextlib")


def find_site(depth: int) -> Site:
    """The innermost call from the user into the package. The search skips `depth` frames, which are ours."""
    entry = sys._getframe(depth)
    while (frame := entry.f_back) is not None:
        if not _is_ours(module := frame.f_globals.get("__name__", "")):
            return entry.f_code, frame.f_code, frame.f_lineno, module
        entry = frame
    return entry.f_code, entry.f_code, entry.f_lineno, __name__


def describe(site: Site) -> str:
    entry, code, line, _ = site
    return f"{entry.co_qualname} at {code.co_filename}:{line}"
