"""Putting inherited objects right in a forked child, where only the forking thread survives."""

from __future__ import annotations

import os
from typing import Protocol

from dnnl_mem.runtime.roster import Roster


class Inheritable(Protocol):
    def _after_fork(self) -> None: ...


_inheritable: Roster[Inheritable] = Roster()
watch = _inheritable.add


def _in_child() -> None:
    for member in _inheritable:
        member._after_fork()


os.register_at_fork(after_in_child=_in_child)
