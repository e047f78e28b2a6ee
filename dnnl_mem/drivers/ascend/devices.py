"""What the devices are and can do, as far as that is known without starting one."""

from __future__ import annotations

import ctypes
import os
import re

from dnnl_mem.drivers.ascend import bindings
from dnnl_mem.drivers.ascend.memory import is_capacity
from dnnl_mem.drivers.ascend.runtime import check
from dnnl_mem.drivers.base import DeviceInfo, Direction, Kind
from dnnl_mem.drivers.native import Library
from dnnl_mem.errors import DeviceNotFoundError, Error

_FIRST_910 = r"Ascend910(A|B|Pro[AB]|PremiumA)?$"

# The calls that each feature needs, and the chips that are documented to lack it.
_FEATURES = {
    "copy_2d": (("aclrtMemcpy2d", "aclrtMemcpy2dAsync"), None),
    "managed": (("aclrtMemAllocManaged",), rf"{_FIRST_910}|Ascend310|Ascend950"),
    "host_registration": (("aclrtHostRegisterV2", "aclrtHostUnregister"), rf"{_FIRST_910}|Ascend310"),
    "ipc": (
        (
            "aclrtDeviceGetBareTgid",
            "aclrtIpcMemGetExportKey",
            "aclrtIpcMemSetImportPid",
            "aclrtIpcMemImportByKey",
            "aclrtIpcMemClose",
        ),
        r"Ascend310B",
    ),
}


def count(acl: Library) -> int:
    """How many devices this process can see, which is at least one."""
    devices = ctypes.c_uint32()
    remedy = "check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES"
    try:
        check(acl, "aclrtGetDeviceCount", devices)
    except Error as error:
        raise DeviceNotFoundError(f"the Ascend runtime finds no device ({error}); {remedy}") from None
    if not devices.value:
        raise DeviceNotFoundError(f"the Ascend runtime finds no device; {remedy}")
    return devices.value


def describe(acl: Library, index: int) -> DeviceInfo:
    """Describe a device by what its chip and runtime should offer. Opening it tries each feature."""
    # The runtime names only the first device, but a machine's NPUs are all of one model.
    chip = acl.aclrtGetSocName() if acl.has("aclrtGetSocName") else None
    product = chip.decode(errors="replace") if chip else "Ascend NPU"
    features = {
        feature
        for feature, (calls, lacking) in _FEATURES.items()
        if all(map(acl.has, calls)) and not (lacking and re.match(lacking, product))
    }
    if not kernel_registers_pageable_memory():
        features.discard("host_registration")
    return DeviceInfo(
        name=f"ascend:{index}",
        backend="ascend",
        product=product,
        driver_version=_version(acl),
        total_memory=_total_memory(acl, index),
        max_allocation=None,
        page_size=None,
        kinds=(Kind.HOST, Kind.DEVICE, Kind.SHARED) if "managed" in features else (Kind.HOST, Kind.DEVICE),
        abilities=frozenset(features - {"managed"}),
        integrated=_runs_on_board(acl),
    )


def copy_2d_directions(info: DeviceInfo) -> list[Direction]:
    """The directions worth trying. Older chips are documented to lack the one within the device."""
    if "copy_2d" not in info.abilities:
        return []
    within = [] if re.match(rf"{_FIRST_910}|Ascend310", info.product) else [Direction.DEVICE_TO_DEVICE]
    return [Direction.HOST_TO_DEVICE, Direction.DEVICE_TO_HOST, *within]


def kernel_registers_pageable_memory() -> bool:
    """Up to Linux 5.10, the driver accepts ordinary memory and misbehaves later."""
    return [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]] > [5, 10]


def _version(acl: Library) -> str:
    parts = [ctypes.c_int32() for _ in range(3)]
    if not acl.has("aclrtGetVersion") or acl.aclrtGetVersion(*parts):
        return "unknown"
    return "AscendCL " + ".".join(str(part.value) for part in parts)


def _runs_on_board(acl: Library) -> bool:
    mode = ctypes.c_int32(bindings.HOST)
    return acl.has("aclrtGetRunMode") and not acl.aclrtGetRunMode(mode) and mode.value == bindings.DEVICE


def _total_memory(acl: Library, index: int) -> int | None:
    total = ctypes.c_int64()
    attribute = bindings.DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE
    if not acl.has("aclrtGetDeviceInfo") or acl.aclrtGetDeviceInfo(index, attribute, total):
        return None
    return total.value if is_capacity(total.value) else None
