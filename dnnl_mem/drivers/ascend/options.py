"""A pool's `options`: CANN's memory types, and the allocator and policy that serve each."""

from __future__ import annotations

import enum
import operator
from collections.abc import Mapping
from typing import NamedTuple, SupportsIndex

from dnnl_mem._caller import warn
from dnnl_mem.drivers.ascend import bindings
from dnnl_mem.errors import InvalidArgumentError

DEVICE_ALLOCATOR = "aclrtMallocWithCfg"
SCHEDULER_ALLOCATOR = "aclrtMallocForTaskScheduler"
HOST_ALLOCATOR = "aclrtMallocHostWithCfg"

_APPLICATION_MODULE = 33


class MemoryType(enum.IntEnum):
    """CANN's `RT_MEMORY_` codes. They are not bit flags."""

    DEFAULT = 0x00
    HBM = 0x02
    RDMA_HBM = 0x03
    DDR = 0x04
    SPM = 0x08
    P2P_HBM = 0x10
    P2P_DDR = 0x11
    DDR_NC = 0x20
    TS = 0x40
    TS_4G = 0x40
    HOST = 0x81


_ROUTES = {
    MemoryType.DEFAULT: (DEVICE_ALLOCATOR, bindings.MEM_TYPE_HIGH_BAND_WIDTH),
    MemoryType.HBM: (DEVICE_ALLOCATOR, bindings.MEM_TYPE_HIGH_BAND_WIDTH),
    MemoryType.RDMA_HBM: (DEVICE_ALLOCATOR, bindings.MEM_TYPE_HIGH_BAND_WIDTH),
    MemoryType.SPM: (DEVICE_ALLOCATOR, bindings.MEM_TYPE_HIGH_BAND_WIDTH),
    MemoryType.DDR: (DEVICE_ALLOCATOR, bindings.MEM_TYPE_LOW_BAND_WIDTH),
    MemoryType.DDR_NC: (DEVICE_ALLOCATOR, bindings.MEM_TYPE_LOW_BAND_WIDTH),
    MemoryType.P2P_HBM: (DEVICE_ALLOCATOR, bindings.MEM_MALLOC_HUGE_FIRST_P2P),
    MemoryType.P2P_DDR: (DEVICE_ALLOCATOR, bindings.MEM_MALLOC_HUGE_FIRST_P2P),
    MemoryType.TS: (SCHEDULER_ALLOCATOR, bindings.MEM_MALLOC_HUGE_FIRST),
    MemoryType.HOST: (HOST_ALLOCATOR, 0),
}


class Options(NamedTuple):
    """Where a pool's device memory comes from, and the label that it has in CANN's diagnostics."""

    memory_type: MemoryType = MemoryType.DEFAULT
    module_id: int = _APPLICATION_MODULE

    @property
    def route(self) -> tuple[str, int]:
        """The allocator to call, and the policy to give it."""
        return _ROUTES[self.memory_type]


def parse(options: Mapping[str, object]) -> Options:
    """Check what a user gave as `options`."""
    if unknown := [key for key in options if key not in Options._fields]:
        raise InvalidArgumentError(
            f"unknown Ascend pool options {unknown}; the options are 'memory_type' and 'module_id'"
        )
    module_id = _unsigned("module_id", options.get("module_id", _APPLICATION_MODULE), 16, "an integer")
    return Options(_memory_type(options.get("memory_type", MemoryType.DEFAULT)), module_id)


def _memory_type(value: object) -> MemoryType:
    names = ", ".join(member.name for member in MemoryType)
    if isinstance(value, str):
        name = value.strip().upper().replace("-", "_").removeprefix("RT_MEMORY_")
        if name not in MemoryType.__members__:
            raise InvalidArgumentError(
                f"unknown memory_type {value!r}; use an integer code or one of {names}"
            )
        return MemoryType[name]
    code = _unsigned("memory_type", value, 32, "a name or an integer code")
    if code not in _ROUTES:
        warn(f"unknown memory_type {code:#x} ({code}), so DEFAULT is used; the known ones are {names}")
        return MemoryType.DEFAULT
    return MemoryType(code)


def _unsigned(option: str, value: object, bits: int, expected: str) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{option} must be {expected}, not {type(value).__name__}")
    number = operator.index(value)
    if not 0 <= number < 1 << bits:
        raise InvalidArgumentError(f"{option} is {number}; it must be from 0 to {(1 << bits) - 1}")
    return number
