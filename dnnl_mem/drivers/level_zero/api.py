"""The part of `ze_api.h` that we use. A constant's C name is its name here with `ZE_` in front."""

from __future__ import annotations

import ctypes
import enum
from ctypes import c_char, c_char_p, c_int, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any, ClassVar

SONAME = "libze_loader.so.1"

API_VERSION_1_7 = 0x10007
API_VERSION_1_14 = 0x1000E
STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2 = 0x20006
MAX_DEVICE_NAME = 256
MAX_EXTENSION_NAME = 256
INIT_FLAG_GPU_ONLY = 1
INIT_DRIVER_TYPE_FLAG_GPU = 1
DEVICE_TYPE_GPU = 1
DEVICE_PROPERTY_FLAG_INTEGRATED = 1
MEMORY_ACCESS_CAP_FLAG_RW = 1
MEMORY_ACCESS_CAP_FLAG_CONCURRENT = 4
MEMORY_ACCESS_ATTRIBUTE_READWRITE = 1
MEMORY_TYPE_HOST = 1
MEMORY_TYPE_DEVICE = 2
MEMORY_TYPE_SHARED = 3
MEMORY_TYPE_HOST_IMPORTED = 4
EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF = 2
RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE = 1
COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE = 1
COMMAND_QUEUE_FLAG_IN_ORDER = 2
COMMAND_QUEUE_FLAG_COPY_OFFLOAD_HINT = 4
COMMAND_QUEUE_MODE_ASYNCHRONOUS = 2
COMMAND_QUEUE_PRIORITY_NORMAL = 0
COMMAND_QUEUE_PRIORITY_PRIORITY_LOW = 1
COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH = 2
EVENT_POOL_FLAG_HOST_VISIBLE = 1
EVENT_SCOPE_FLAG_HOST = 4
MODULE_FORMAT_IL_SPIRV = 0

ZEL_HANDLE_DRIVER = 0
USABLE_MEMORY_EXTENSION = b"ZE_extension_device_usablemem_size_properties"


class Result(enum.IntEnum):
    """`ze_result_t`, without the statuses of images, graphs and linking."""

    SUCCESS = 0
    NOT_READY = 1
    ERROR_DEVICE_LOST = 0x70000001
    ERROR_OUT_OF_HOST_MEMORY = 0x70000002
    ERROR_OUT_OF_DEVICE_MEMORY = 0x70000003
    ERROR_MODULE_BUILD_FAILURE = 0x70000004
    ERROR_DEVICE_REQUIRES_RESET = 0x70000006
    ERROR_DEVICE_IN_LOW_POWER_STATE = 0x70000007
    ERROR_INSUFFICIENT_PERMISSIONS = 0x70010000
    ERROR_NOT_AVAILABLE = 0x70010001
    ERROR_DEPENDENCY_UNAVAILABLE = 0x70020000
    ERROR_UNINITIALIZED = 0x78000001
    ERROR_UNSUPPORTED_VERSION = 0x78000002
    ERROR_UNSUPPORTED_FEATURE = 0x78000003
    ERROR_INVALID_ARGUMENT = 0x78000004
    ERROR_INVALID_NULL_HANDLE = 0x78000005
    ERROR_HANDLE_OBJECT_IN_USE = 0x78000006
    ERROR_INVALID_NULL_POINTER = 0x78000007
    ERROR_INVALID_SIZE = 0x78000008
    ERROR_UNSUPPORTED_SIZE = 0x78000009
    ERROR_UNSUPPORTED_ALIGNMENT = 0x7800000A
    ERROR_INVALID_SYNCHRONIZATION_OBJECT = 0x7800000B
    ERROR_INVALID_ENUMERATION = 0x7800000C
    ERROR_UNSUPPORTED_ENUMERATION = 0x7800000D
    ERROR_INVALID_KERNEL_NAME = 0x78000011
    ERROR_INVALID_GROUP_SIZE_DIMENSION = 0x78000013
    ERROR_INVALID_KERNEL_ARGUMENT_SIZE = 0x78000016
    ERROR_OVERLAPPING_REGIONS = 0x7800001A
    ERROR_ADDRESS_NOT_FOUND = 0x78000021
    ERROR_UNKNOWN = 0x7FFFFFFE


class Tagged(ctypes.Structure):
    """A structure that starts with `stype` and `pNext`. It sets the first, and keeps `extension` alive."""

    structure_type: ClassVar[int]

    def __init__(self, extension: Tagged | None = None, **fields: int | bytes) -> None:
        following = None if extension is None else ctypes.addressof(extension)
        super().__init__(self.structure_type, following, **fields)
        self._extension = extension


def _tagged(name: str, structure_type: int, /, **fields: Any) -> type[Tagged]:
    layout = [("stype", c_uint32), ("pNext", c_void_p), *fields.items()]
    return type(name, (Tagged,), {"_fields_": layout, "structure_type": structure_type})


class ExtensionProperties(ctypes.Structure):
    _fields_ = (("name", c_char * MAX_EXTENSION_NAME), ("version", c_uint32))


class GroupCount(ctypes.Structure):
    _fields_ = tuple((f"groupCount{axis}", c_uint32) for axis in "XYZ")


class CopyRegion(ctypes.Structure):
    _fields_ = tuple(
        (name, c_uint32) for name in ("originX", "originY", "originZ", "width", "height", "depth")
    )


InitDriverTypeDesc = _tagged("ze_init_driver_type_desc_t", 0x20021, flags=c_uint32)
DriverProperties = _tagged("ze_driver_properties_t", 0x1, uuid=c_uint8 * 16, driverVersion=c_uint32)
DeviceProperties = _tagged(
    "ze_device_properties_t",
    0x3,
    type=c_uint32,
    vendorId=c_uint32,
    deviceId=c_uint32,
    flags=c_uint32,
    subdeviceId=c_uint32,
    coreClockRate=c_uint32,
    maxMemAllocSize=c_uint64,
    maxHardwareContexts=c_uint32,
    maxCommandQueuePriority=c_uint32,
    numThreadsPerEU=c_uint32,
    physicalEUSimdWidth=c_uint32,
    numEUsPerSubslice=c_uint32,
    numSubslicesPerSlice=c_uint32,
    numSlices=c_uint32,
    timerResolution=c_uint64,
    timestampValidBits=c_uint32,
    kernelTimestampValidBits=c_uint32,
    uuid=c_uint8 * 16,
    name=c_char * MAX_DEVICE_NAME,
)
QueueGroupProperties = _tagged(
    "ze_command_queue_group_properties_t",
    0x6,
    flags=c_uint32,
    maxMemoryFillPatternSize=c_size_t,
    numQueues=c_uint32,
)
MemoryProperties = _tagged(
    "ze_device_memory_properties_t",
    0x7,
    flags=c_uint32,
    maxClockRate=c_uint32,
    maxBusWidth=c_uint32,
    totalSize=c_uint64,
    name=c_char * MAX_DEVICE_NAME,
)
MemoryAccessProperties = _tagged(
    "ze_device_memory_access_properties_t",
    0x8,
    hostAllocCapabilities=c_uint32,
    deviceAllocCapabilities=c_uint32,
    sharedSingleDeviceAllocCapabilities=c_uint32,
    sharedCrossDeviceAllocCapabilities=c_uint32,
    sharedSystemAllocCapabilities=c_uint32,
)
ExternalMemoryProperties = _tagged(
    "ze_device_external_memory_properties_t",
    0xC,
    memoryAllocationImportTypes=c_uint32,
    memoryAllocationExportTypes=c_uint32,
    imageImportTypes=c_uint32,
    imageExportTypes=c_uint32,
)
UsableMemory = _tagged("ze_device_usablemem_size_ext_properties_t", 0x20041, currUsableMemSize=c_uint64)
ContextDesc = _tagged("ze_context_desc_t", 0xD, flags=c_uint32)
QueueDesc = _tagged(
    "ze_command_queue_desc_t",
    0xE,
    ordinal=c_uint32,
    index=c_uint32,
    flags=c_uint32,
    mode=c_uint32,
    priority=c_uint32,
)
EventPoolDesc = _tagged("ze_event_pool_desc_t", 0x10, flags=c_uint32, count=c_uint32)
EventDesc = _tagged("ze_event_desc_t", 0x11, index=c_uint32, signal=c_uint32, wait=c_uint32)
DeviceAllocDesc = _tagged("ze_device_mem_alloc_desc_t", 0x15, flags=c_uint32, ordinal=c_uint32)
HostAllocDesc = _tagged("ze_host_mem_alloc_desc_t", 0x16, flags=c_uint32)
AllocationProperties = _tagged(
    "ze_memory_allocation_properties_t", 0x17, type=c_uint32, id=c_uint64, pageSize=c_uint64
)
ExportDesc = _tagged("ze_external_memory_export_desc_t", 0x18, flags=c_uint32)
ImportFd = _tagged("ze_external_memory_import_fd_t", 0x19, flags=c_uint32, fd=c_int)
ExportFd = _tagged("ze_external_memory_export_fd_t", 0x1A, flags=c_uint32, fd=c_int)
ModuleDesc = _tagged(
    "ze_module_desc_t",
    0x1B,
    format=c_uint32,
    inputSize=c_size_t,
    pInputModule=c_char_p,
    pBuildFlags=c_char_p,
    pConstants=c_void_p,
)
KernelDesc = _tagged("ze_kernel_desc_t", 0x1D, flags=c_uint32, pKernelName=c_char_p)
PhysicalMemDesc = _tagged("ze_physical_mem_desc_t", 0x20, flags=c_uint32, size=c_size_t)
RelaxedLimitsDesc = _tagged("ze_relaxed_allocation_limits_exp_desc_t", 0x20001, flags=c_uint32)

# Handles, addresses and pointers to structures alike. It is unsigned: device addresses use the top bit.
_P = c_void_p

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "zeInit": (c_uint32,),
    "zeInitDrivers": (_P, _P, _P),
    "zeDriverGet": (_P, _P),
    "zeDriverGetApiVersion": (_P, _P),
    "zeDriverGetProperties": (_P, _P),
    "zeDriverGetDefaultContext": (_P,),
    "zeDriverGetExtensionProperties": (_P, _P, _P),
    "zeDriverGetExtensionFunctionAddress": (_P, c_char_p, _P),
    "zelLoaderTranslateHandle": (c_uint32, _P, _P),
    "zeDeviceGet": (_P, _P, _P),
    "zeDeviceGetSubDevices": (_P, _P, _P),
    "zeDeviceGetProperties": (_P, _P),
    "zeDeviceGetMemoryProperties": (_P, _P, _P),
    "zeDeviceGetMemoryAccessProperties": (_P, _P),
    "zeDeviceGetExternalMemoryProperties": (_P, _P),
    "zeDeviceGetCommandQueueGroupProperties": (_P, _P, _P),
    "zeDeviceCanAccessPeer": (_P, _P, _P),
    "zeDeviceGetStatus": (_P,),
    "zeDeviceSynchronize": (_P,),
    "zeContextCreate": (_P, _P, _P),
    "zeContextDestroy": (_P,),
    "zeContextMakeMemoryResident": (_P, _P, _P, c_size_t),
    "zeMemAllocHost": (_P, _P, c_size_t, c_size_t, _P),
    "zeMemAllocDevice": (_P, _P, c_size_t, c_size_t, _P, _P),
    "zeMemAllocShared": (_P, _P, _P, c_size_t, c_size_t, _P, _P),
    "zeMemFree": (_P, _P),
    "zeMemGetAllocProperties": (_P, _P, _P, _P),
    "zeMemGetAddressRange": (_P, _P, _P, _P),
    "zeVirtualMemQueryPageSize": (_P, _P, c_size_t, _P),
    "zeVirtualMemReserve": (_P, _P, c_size_t, _P),
    "zeVirtualMemFree": (_P, _P, c_size_t),
    "zeVirtualMemMap": (_P, _P, c_size_t, _P, c_size_t, c_uint32),
    "zeVirtualMemUnmap": (_P, _P, c_size_t),
    "zeVirtualMemGetAccessAttribute": (_P, _P, c_size_t, _P, _P),
    "zePhysicalMemCreate": (_P, _P, _P, _P),
    "zePhysicalMemDestroy": (_P, _P),
    "zeCommandListCreateImmediate": (_P, _P, _P, _P),
    "zeCommandListDestroy": (_P,),
    "zeCommandListIsImmediate": (_P, _P),
    "zeCommandListImmediateGetFlags": (_P, _P),
    "zeCommandListGetContextHandle": (_P, _P),
    "zeCommandListGetDeviceHandle": (_P, _P),
    "zeCommandListGetOrdinal": (_P, _P),
    "zeCommandListHostSynchronize": (_P, c_uint64),
    "zeCommandListAppendBarrier": (_P, _P, c_uint32, _P),
    "zeCommandListAppendMemoryCopy": (_P, _P, _P, c_size_t, _P, c_uint32, _P),
    "zeCommandListAppendMemoryFill": (_P, _P, _P, c_size_t, c_size_t, _P, c_uint32, _P),
    "zeCommandListAppendMemoryCopyRegion": (_P, *2 * (_P, _P, c_uint32, c_uint32), _P, c_uint32, _P),
    "zeCommandListAppendLaunchKernel": (_P, _P, _P, _P, c_uint32, _P),
    "zeCommandListAppendWriteGlobalTimestamp": (_P, _P, _P, c_uint32, _P),
    "zeModuleCreate": (_P, _P, _P, _P, _P),
    "zeModuleDestroy": (_P,),
    "zeModuleBuildLogGetString": (_P, _P, _P),
    "zeModuleBuildLogDestroy": (_P,),
    "zeKernelCreate": (_P, _P, _P),
    "zeKernelDestroy": (_P,),
    "zeKernelSetGroupSize": (_P, c_uint32, c_uint32, c_uint32),
    "zeKernelSetArgumentValue": (_P, c_uint32, c_size_t, _P),
    "zeEventPoolCreate": (_P, _P, c_uint32, _P, _P),
    "zeEventPoolDestroy": (_P,),
    "zeEventPoolGetContextHandle": (_P, _P),
    "zeEventPoolGetFlags": (_P, _P),
    "zeEventCreate": (_P, _P, _P),
    "zeEventDestroy": (_P,),
    "zeEventGetEventPool": (_P, _P),
    "zeEventGetSignalScope": (_P, _P),
    "zeEventHostReset": (_P,),
    "zeEventHostSynchronize": (_P, c_uint64),
}

RESULTS = {"zeDriverGetDefaultContext": _P}
"""The functions that return something other than a status."""

DRIVER_EXTENSIONS = {
    "zexDriverImportExternalPointer": ctypes.CFUNCTYPE(c_uint32, _P, _P, c_size_t),
    "zexDriverReleaseImportedPointer": ctypes.CFUNCTYPE(c_uint32, _P, _P),
    "zexDriverGetHostPointerBaseAddress": ctypes.CFUNCTYPE(c_uint32, _P, _P, _P),
}
"""Intel's own functions, which the loader does not export: a driver gives their addresses on request."""
