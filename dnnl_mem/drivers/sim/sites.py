"""Which call of the user's has queued some work."""

from __future__ import annotations

import sys
from types import CodeType

from dnnl_mem._caller import is_ours

Site = tuple[CodeType, CodeType, int, str]
"""Our function that the user called, and the user's code, line and module. It keeps no frame alive."""


def find_site(depth: int) -> Site:
    """The innermost call from the user into the package. The search skips `depth` frames, which are ours."""
    entry = sys._getframe(depth)
    while (frame := entry.f_back) is not None:
        if not is_ours(module := frame.f_globals.get("__name__", "")):
            return entry.f_code, frame.f_code, frame.f_lineno, module
        entry = frame
    return entry.f_code, entry.f_code, entry.f_lineno, __name__


def describe(site: Site) -> str:
    entry, code, line, _ = site
    return f"{entry.co_qualname} at {code.co_filename}:{line}"
