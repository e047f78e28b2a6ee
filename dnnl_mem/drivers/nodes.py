"""Which accelerators the machine has, told by their device nodes, so that no vendor's library is needed.

Nodes, unlike the PCI bus, leave out the cards that a container was not given.
"""

from __future__ import annotations

import errno
import os
from pathlib import Path
from typing import NamedTuple

DEVICES, SYSFS = Path("/dev"), Path("/sys")

_RENDER_MINORS = range(128, 192)
_INTEL = "0x8086"
_INTEL_INTEGRATED_SLOT = "0000:00:02.0"


class Node(NamedTuple):
    path: Path
    integrated: bool = False

    def denial(self) -> str | None:
        """Why this process may not open the node, and what to do about it."""
        try:
            os.close(os.open(self.path, os.O_RDWR))
        except OSError as error:
            # A scheduler that keeps a card from us gives EPERM, which no group mends.
            if error.errno == errno.EACCES:
                return f"this user has no permission to open {self.path}; {_remedy(self.path)}"
        return None


def intel() -> list[Node]:
    """Intel's GPUs. Where sysfs does not name a render node's vendor, a refusal to open it counts."""
    found = []
    for name in (f"renderD{minor}" for minor in _RENDER_MINORS):
        card, path = SYSFS / "class/drm" / name / "device", DEVICES / "dri" / name
        if not card.exists():
            found += [Node(path)] if Node(path).denial() else []
        elif path.exists() and (card / "vendor").exists() and (card / "vendor").read_text().strip() == _INTEL:
            found.append(Node(path, card.resolve().name == _INTEL_INTEGRATED_SLOT))
    return found


def numbered(prefix: str) -> list[Node]:
    """Those such as `/dev/nvidia0`."""
    return [Node(path) for path in sorted(DEVICES.glob(f"{prefix}[0-9]*"))]


def _remedy(path: Path) -> str:
    try:
        group = path.group()
    except (OSError, KeyError):
        group = "render"
    if group == "root":
        return "ask an administrator to give it to a group such as render, and to add you to that"
    return (
        f"join the {group} group with `sudo usermod -aG {group} $USER` and log in again, or give a container "
        "`--group-add`"
    )
