"""Opening and closing files so that Ctrl-C cannot lose a descriptor."""

from __future__ import annotations

import os
import resource
from collections.abc import Callable
from functools import partial
from pathlib import Path

from dnnl_mem._interrupts import pipe


def open_into(descriptors: list[int], path: str | Path, flags: int, mode: int = 0) -> int:
    """Open a file, append its descriptor to the list, and return that."""
    pipe(mode, partial(os.open, os.fspath(path), flags), descriptors.append)
    return descriptors[-1]


def closer(descriptors: list[int]) -> Callable[[], object]:
    """A function that closes whatever the list holds by then. It runs in C, so Ctrl-C cannot interrupt it."""
    return partial(list, map(os.close, descriptors))


def is_spare(descriptor: int) -> bool:
    """Whether it may stay open for long. The lowest free number is given out, so half stay for others."""
    return descriptor < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2


def through_proc(descriptor: int | str) -> str:
    """A path that opens the descriptor's file again, whatever has become of its name."""
    return f"/proc/self/fd/{descriptor}"
