"""Finding every driver, GPU and sub-device. This is done once, since their handles last for the process."""

from __future__ import annotations

import os
import threading
from ctypes import byref, c_size_t, c_uint32
from typing import Any

import attrs

from dnnl_mem.drivers.base import DeviceInfo, Kind
from dnnl_mem.drivers.level_zero import api
from dnnl_mem.drivers.level_zero.budget import Budget
from dnnl_mem.drivers.level_zero.host_import import HostImport
from dnnl_mem.drivers.level_zero.loader import INSTALL, Loader, Watchdog
from dnnl_mem.errors import DeviceNotFoundError, Error

BACKEND = "level_zero"

_INTEL = 0x8086
# The driver's version is the vendor's to define. Intel adds its build number to this.
_INTEL_BASE_VERSION = 0x01030000
# Before this build, Intel's zeDeviceSynchronize may crash.
_FIRST_BUILD_THAT_SYNCHRONIZES = 36015
# From release 23.26 until 24.31, a kernel remembers every page of a reservation that it was ever given.
_BUILDS_WHOSE_KERNELS_KEEP_PAGES = range(26690, 30508)
_VIRTUAL_PAGE = 2 << 20


@attrs.frozen(eq=False, kw_only=True)
class Platform:
    """What Level Zero calls a driver: one vendor library, whose devices can share a context."""

    ze: Loader
    handle: int
    version: int
    default_context: int | None
    """The context that the driver keeps for the whole process, and SYCL 2026 uses from Battlemage on."""
    in_order_lists: bool
    """Lists can be created in-order, and be waited for directly."""
    offloads_copies: bool
    """An in-order list can be asked to make its copies on a copy engine."""
    reports_free_memory: bool
    host_import: HostImport | None
    host_budget: Budget
    devices: dict[int, Device] = attrs.Factory(dict)
    """Devices and sub-devices, by handle."""


@attrs.frozen(eq=False, kw_only=True)
class Device:
    """A GPU or one of its sub-devices."""

    platform: Platform
    handle: int
    index: int
    """The number of the GPU, which its sub-devices share."""
    parent: Device | None
    uuid: bytes
    info: DeviceInfo
    budget: Budget
    watchdog: Watchdog
    can_synchronize: bool
    """It is safe to try `zeDeviceSynchronize`."""
    kernels_keep_pages: bool
    """A kernel that was given pages goes on using them after they are freed."""
    ordinal: int
    """The queue group of our command lists."""
    fill_limits: tuple[int, ...]
    """The longest fill pattern of each queue group."""
    virtual_page_size: int | None
    shared_is_coherent: bool
    """Shared memory reaches the host without the driver's SIGSEGV handler."""


_lock = threading.RLock()
_found: list[Device] = []
_started_in: int | None = None


def devices() -> list[Device]:
    """Every GPU, each followed by its sub-devices. With none, raise `DeviceNotFoundError`."""
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise DeviceNotFoundError(
            "Level Zero was started before this process was forked, and does not survive that; "
            "start workers with the 'spawn' method"
        )
    with _lock:
        if not _found:
            ze = Loader()
            _started_in = os.getpid()
            try:
                _found[:] = _discover(ze)
            except Error as error:
                raise DeviceNotFoundError(f"Level Zero found no usable GPU ({error}); {INSTALL}") from None
        return _found


def _discover(ze: Loader) -> list[Device]:
    host_budget = Budget("host memory", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    found: list[Device] = []
    problem: Error = DeviceNotFoundError("no driver lists one")
    for driver in _start_drivers(ze):
        try:
            platform = _describe_platform(ze, driver, host_budget)
            _describe_devices(platform, first_index=found[-1].index + 1 if found else 0)
        except Error as error:
            # One broken driver must not hide the GPUs of the others.
            problem = error
        else:
            found += platform.devices.values()
    if not found:
        raise problem
    return found


def _start_drivers(ze: Loader) -> list[int]:
    try:
        wanted = api.InitDriverTypeDesc(flags=api.INIT_DRIVER_TYPE_FLAG_GPU)
        drivers = ze.gather("zeInitDrivers", last=(byref(wanted),))
    except Error:
        # The loader or the driver is older than this function.
        drivers = []
    if drivers:
        return drivers
    ze.call("zeInit", api.INIT_FLAG_GPU_ONLY)
    return ze.gather("zeDriverGet")


def _describe_platform(ze: Loader, driver: int, host_budget: Budget) -> Platform:
    api_version = c_uint32()
    ze.call("zeDriverGetApiVersion", driver, byref(api_version))
    extensions = ze.gather("zeDriverGetExtensionProperties", driver, item=api.ExtensionProperties)
    has_default = api_version.value >= api.API_VERSION_1_14 and ze.has("zeDriverGetDefaultContext")
    return Platform(
        ze=ze,
        handle=driver,
        version=ze.describe("zeDriverGetProperties", driver, api.DriverProperties()).driverVersion,
        default_context=ze.zeDriverGetDefaultContext(driver) if has_default else None,
        # An older driver may take the in-order flag and ignore it.
        in_order_lists=api_version.value >= api.API_VERSION_1_7 and ze.has("zeCommandListHostSynchronize"),
        offloads_copies=api_version.value >= api.API_VERSION_1_14,
        reports_free_memory=any(extension.name == api.USABLE_MEMORY_EXTENSION for extension in extensions),
        host_import=HostImport.find(ze, driver),
        host_budget=host_budget,
    )


def _describe_devices(platform: Platform, first_index: int) -> None:
    ze = platform.ze
    gpus = [
        h for h in ze.gather("zeDeviceGet", platform.handle) if _properties(ze, h).type == api.DEVICE_TYPE_GPU
    ]
    if not gpus:
        return
    # Only a context can be asked for page sizes.
    context = ze.create("zeContextCreate", platform.handle, byref(api.ContextDesc()))
    try:
        for index, handle in enumerate(gpus, first_index):
            gpu = _add_device(platform, context, handle, f"{BACKEND}:{index}", index, None)
            for part, part_handle in enumerate(ze.gather("zeDeviceGetSubDevices", handle)):
                _add_device(platform, context, part_handle, f"{gpu.info.name}.{part}", index, gpu)
    finally:
        ze.release("zeContextDestroy", context)


def _add_device(
    platform: Platform, context: int, handle: int, name: str, index: int, parent: Device | None
) -> Device:
    ze = platform.ze
    properties = _properties(ze, handle)
    memories = ze.gather("zeDeviceGetMemoryProperties", handle, item=api.MemoryProperties)
    groups = ze.gather("zeDeviceGetCommandQueueGroupProperties", handle, item=api.QueueGroupProperties)
    access = ze.describe("zeDeviceGetMemoryAccessProperties", handle, api.MemoryAccessProperties())
    capabilities = {
        Kind.HOST: access.hostAllocCapabilities,
        Kind.DEVICE: access.deviceAllocCapabilities,
        Kind.SHARED: access.sharedSingleDeviceAllocCapabilities,
    }
    virtual_page_size = _virtual_page_size(ze, context, handle, _VIRTUAL_PAGE)
    build = _intel_build(platform.version, properties.vendorId)
    integrated = bool(properties.flags & api.DEVICE_PROPERTY_FLAG_INTEGRATED)
    abilities = {
        "virtual_memory": virtual_page_size is not None,
        "host_registration": platform.host_import is not None,
        "ipc": _shares_descriptors(ze, handle),
        **dict.fromkeys(("strided_kernel", "row_kernel", "copy_2d"), True),
    }
    info = DeviceInfo(
        name=name,
        backend=BACKEND,
        product=properties.name.decode(errors="replace"),
        driver_version=str(platform.version) if build is None else f"build {build}",
        # We allocate from the first of a device's memories.
        total_memory=(memories[0].totalSize or None) if memories else None,
        max_allocation=properties.maxMemAllocSize or None,
        page_size=_virtual_page_size(ze, context, handle, 1) or _allocation_page_size(ze, context, handle),
        kinds=tuple(kind for kind, flags in capabilities.items() if flags & api.MEMORY_ACCESS_CAP_FLAG_RW),
        abilities=frozenset(ability for ability, present in abilities.items() if present),
        integrated=integrated,
    )
    computes = (i for i, g in enumerate(groups) if g.flags & api.COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE)
    # An integrated GPU's memory is the host's.
    larger_budget = parent.budget if parent else platform.host_budget if integrated else None
    device = platform.devices[handle] = Device(
        platform=platform,
        handle=handle,
        index=index,
        parent=parent,
        uuid=bytes(properties.uuid),
        info=info,
        budget=Budget(name, info.total_memory, larger_budget),
        watchdog=Watchdog(ze, handle),
        can_synchronize=build is None or build >= _FIRST_BUILD_THAT_SYNCHRONIZES,
        kernels_keep_pages=build in _BUILDS_WHOSE_KERNELS_KEEP_PAGES,
        ordinal=next(computes, 0),
        fill_limits=tuple(group.maxMemoryFillPatternSize for group in groups) or (1,),
        virtual_page_size=virtual_page_size and max(virtual_page_size, _VIRTUAL_PAGE),
        shared_is_coherent=integrated
        or bool(capabilities[Kind.SHARED] & api.MEMORY_ACCESS_CAP_FLAG_CONCURRENT),
    )
    return device


def _properties(ze: Loader, device: int) -> Any:
    return ze.describe("zeDeviceGetProperties", device, api.DeviceProperties())


def _intel_build(version: int, vendor: int) -> int | None:
    return version - _INTEL_BASE_VERSION if vendor == _INTEL and version >= _INTEL_BASE_VERSION else None


def _shares_descriptors(ze: Loader, device: int) -> bool:
    external = api.ExternalMemoryProperties()
    ze.attempt("zeDeviceGetExternalMemoryProperties", device, byref(external))
    both_ways = external.memoryAllocationImportTypes & external.memoryAllocationExportTypes
    return bool(both_ways & api.EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF)


def _virtual_page_size(ze: Loader, context: int, device: int, nbytes: int) -> int | None:
    return ze.ask(c_size_t, "zeVirtualMemQueryPageSize", context, device, nbytes) or None


def _allocation_page_size(ze: Loader, context: int, device: int) -> int | None:
    """The page size of the smallest allocation, or `None` on a device too full to make it."""
    try:
        address = ze.create("zeMemAllocDevice", context, byref(api.DeviceAllocDesc()), 1, 0, device)
    except MemoryError:
        return None
    try:
        properties = api.AllocationProperties()
        ze.call("zeMemGetAllocProperties", context, address, byref(properties), None)
        return properties.pageSize or None
    finally:
        ze.release("zeMemFree", context, address)
