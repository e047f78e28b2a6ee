"""How much memory this process may pin before the host, or its container, runs short."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# What stays available: a fifth of the memory, but on a large host no more than 8 GiB.
_RESERVED_SHARE, _MOST_RESERVED = 5, 8 << 30
# For each version of control groups: where it is mounted, its limits, its usage, and its page cache.
_VERSION_2 = ("", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))
_VERSION_1 = (
    "memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def spare_bytes(root: Path = Path("/")) -> int:
    """Linux cannot reclaim pinned memory, and meets a shortage by killing a process, not by refusing."""
    host = _fields(root / "proc/meminfo")
    limits = [(host["MemTotal:"] << 10, host["MemAvailable:"] << 10), *_control_groups(root)]
    return min(available - min(total // _RESERVED_SHARE, _MOST_RESERVED) for total, available in limits)


def _control_groups(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit on this process's group or on one above it, and what is available under that limit."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text(errors="surrogateescape").splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limits, usage, cache = _VERSION_1 if controllers else _VERSION_2
        # A container may see its own group at the top, whatever its path says.
        for group in (own := PurePosixPath(path.lstrip("/")), *own.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            for limit in limits:
                # A group with no limit lacks the file, or has "max" in it.
                with contextlib.suppress(OSError, ValueError):
                    total, used = (int((folder / name).read_text()) for name in (limit, usage))
                    stat = _fields(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
                    yield total, total - used + sum(stat.get(name, 0) for name in cache)


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
