"""Unified Runtime's variables for residency and allocation limits, read when a context is opened."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Mapping
from ctypes import CFUNCTYPE, byref, c_char_p, c_int, c_long, c_void_p

from dnnl_mem import _os
from dnnl_mem.drivers.base import Kind
from dnnl_mem.errors import InvalidArgumentError

PREFIXES = ("UR_L0_", "SYCL_PI_LEVEL_ZERO_")
RELAXED_LIMITS = "UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS"

# Unified Runtime adds the peers. That imports all memory into every other card, which can cost as much RAM.
_DEFAULT_RESIDENCY = 0x001
_strtol = CFUNCTYPE(c_long, c_char_p, c_void_p, c_int)(("strtol", _os.libc))


class Residency(enum.IntEnum):
    """The devices on which an allocation is made resident. For host memory, both mean all of them."""

    NONE = 0
    OWN = 1
    PEERS = 2


def residency(environ: Mapping[str, str]) -> dict[Kind, Residency]:
    """Read `USM_RESIDENT`, whose hexadecimal digits are for host, shared and device memory.

    Other libraries in the process read the same variable, so every spelling means what it means to them.
    """
    names = (f"{prefix}USM_RESIDENT" for prefix in PREFIXES)
    value = _c_int(next((environ[name] for name in names if name in environ), ""))
    if value is None:
        value = _DEFAULT_RESIDENCY
    digits = {Kind.HOST: value >> 8 & 0xF, Kind.SHARED: value >> 4 & 0xF, Kind.DEVICE: value & 0xF}
    return {kind: Residency(digit if digit <= Residency.PEERS else 0) for kind, digit in digits.items()}


def relaxed_limits(environ: Mapping[str, str]) -> bool:
    """Whether host and device allocations may exceed the device's maximum: yes, unless turned off."""
    text = environ.get(RELAXED_LIMITS, "").strip()
    if text and not re.fullmatch(r"[+-]?[0-9]+", text):
        raise InvalidArgumentError(f"{RELAXED_LIMITS} is {text!r}; set it to 0 or 1, or unset it")
    return not re.fullmatch(r"[+-]?0+", text)


def _c_int(text: str) -> int | None:
    """Read a hexadecimal, octal or decimal `int` as C does, ignoring whatever follows it."""
    start, rest = os.fsencode(text), c_char_p()
    value: int = _strtol(start, byref(rest), 0)
    return value if rest.value != start and -(2**31) <= value < 2**31 else None
