"""The peer access that we have enabled.

Access works only once both devices have enabled it. Huawei's kernel driver counts the calls of each process
in each direction, so undoing ours leaves a framework's in force. Each link stands for one call each way.
"""

from __future__ import annotations

import contextlib
import ctypes

from dnnl_mem.drivers.ascend.runtime import AscendContext

# Threads that race to link a pair each do, and so it may be here twice.
_links: list[tuple[AscendContext, AscendContext]] = []


def link(ours: AscendContext, theirs: AscendContext) -> bool:
    """Let `ours` copy directly to and from the device of `theirs`, and return whether it can."""
    if (ours, theirs) in _links:
        return True
    if not _enable(ours, theirs):
        return False
    if not _enable(theirs, ours):
        _disable(ours, theirs)
        return False
    _links.append((ours, theirs))
    return True


def unlink(ours: AscendContext, theirs: AscendContext) -> None:
    while _take((ours, theirs)):
        try:
            _disable(ours, theirs)
        finally:
            _disable(theirs, ours)


def is_linked(ours: AscendContext, device: str | None) -> bool:
    return any(asker is ours and owner.device_name == device for asker, owner in _links.copy())


def forget(context: AscendContext) -> None:
    """Drop the links of a context that is closing. Access stays, since the other may have copies queued."""
    for pair in _links.copy():
        if context in pair:
            _take(pair)


def _take(pair: tuple[AscendContext, AscendContext]) -> bool:
    with contextlib.suppress(ValueError):
        _links.remove(pair)
        return True
    return False


def _enable(context: AscendContext, peer: AscendContext) -> bool:
    possible = ctypes.c_int32()
    return (
        context.attempt("aclrtDeviceCanAccessPeer", possible, context.index, peer.index)
        and possible.value == 1
        and context.attempt("aclrtDeviceEnablePeerAccess", peer.index, 0)
    )


def _disable(context: AscendContext, peer: AscendContext) -> None:
    context.release("aclrtDeviceDisablePeerAccess", peer.index)
