"""Refusing a torch that is too old for a call."""

from __future__ import annotations

import re

import torch

import dnnl_mem as dm


def require_torch(oldest: str, user: str, *calls: str) -> None:
    """`calls` are names in `torch._C`, which a nightly build from before that release may still lack."""
    if _release(torch.__version__) < _release(oldest) or not all(hasattr(torch._C, name) for name in calls):
        raise dm.UnsupportedError(
            f"{user} needs torch {oldest} or later, and this is {torch.__version__}; upgrade torch"
        )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
