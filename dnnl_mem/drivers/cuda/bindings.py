"""The part of `cuda.h` that we use. A constant's C name is its class's prefix followed by its own name."""

from __future__ import annotations

import enum
import functools
from ctypes import Structure, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_ushort, c_void_p
from typing import Any

from dnnl_mem.drivers.native import Library


class Status(enum.IntEnum):
    """`CUDA_ERROR_`. Success is 0."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    DEINITIALIZED = 4
    STUB_LIBRARY = 34
    NO_DEVICE = 100
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    ECC_UNCORRECTABLE = 214
    PEER_ACCESS_UNSUPPORTED = 217
    NVLINK_UNCORRECTABLE = 220
    JIT_COMPILER_NOT_FOUND = 221
    UNSUPPORTED_PTX_VERSION = 222
    JIT_COMPILATION_DISABLED = 223
    CONTAINED = 226
    OPERATING_SYSTEM = 304
    INVALID_HANDLE = 400
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    LAUNCH_TIMEOUT = 702
    PEER_ACCESS_ALREADY_ENABLED = 704
    PEER_ACCESS_NOT_ENABLED = 705
    CONTEXT_IS_DESTROYED = 709
    ASSERT = 710
    TOO_MANY_PEERS = 711
    HARDWARE_STACK_ERROR = 714
    ILLEGAL_INSTRUCTION = 715
    MISALIGNED_ADDRESS = 716
    INVALID_ADDRESS_SPACE = 717
    INVALID_PC = 718
    LAUNCH_FAILED = 719
    TENSOR_MEMORY_LEAK = 721
    NOT_SUPPORTED = 801
    MPS_CLIENT_TERMINATED = 810
    STREAM_CAPTURE_IMPLICIT = 906
    EXTERNAL_DEVICE = 911


class DeviceAttribute(enum.IntEnum):
    """`CU_DEVICE_ATTRIBUTE_`."""

    MAX_PITCH = 11
    MULTIPROCESSOR_COUNT = 16
    INTEGRATED = 18
    MANAGED_MEMORY = 83
    CONCURRENT_MANAGED_ACCESS = 89
    CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91
    HOST_REGISTER_SUPPORTED = 99
    VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102
    HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED = 103
    GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED = 110


class PointerAttribute(enum.IntEnum):
    """`CU_POINTER_ATTRIBUTE_`."""

    CONTEXT = 1
    MEMORY_TYPE = 2
    IS_MANAGED = 8
    DEVICE_ORDINAL = 9
    RANGE_START_ADDR = 11
    RANGE_SIZE = 12
    MEMPOOL_HANDLE = 17


CU_EVENT_DEFAULT = 0
CU_EVENT_DISABLE_TIMING = 2
CU_GRAPH_USER_OBJECT_MOVE = 1
CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3
CU_MEM_ADVISE_SET_READ_MOSTLY = 1
CU_MEM_ALLOC_GRANULARITY_MINIMUM = 0
CU_MEM_ALLOCATION_TYPE_PINNED = 1
CU_MEM_ATTACH_GLOBAL = 1
CU_MEM_HANDLE_TYPE_NONE = 0
CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1
CU_MEM_LOCATION_TYPE_DEVICE = 1
CU_MEMHOSTALLOC_DEVICEMAP = 2
CU_MEMHOSTALLOC_PORTABLE = 1
CU_MEMHOSTREGISTER_DEVICEMAP = 2
CU_MEMHOSTREGISTER_PORTABLE = 1
CU_MEMHOSTREGISTER_READ_ONLY = 8
CU_MEMORYTYPE_HOST = 1
CU_MEMORYTYPE_UNIFIED = 4
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_STREAM_CAPTURE_STATUS_ACTIVE = 1
CU_STREAM_LEGACY = 1
CU_STREAM_NON_BLOCKING = 1
CU_STREAM_PER_THREAD = 2
CU_USER_OBJECT_NO_DESTRUCTOR_SYNC = 1


class CUmemLocation(Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _AllocFlags(Structure):
    _fields_ = (("compressionType", c_ubyte), ("gpuDirectRDMACapable", c_ubyte), ("_rest", c_ubyte * 6))


class CUmemAllocationProp(Structure):
    _fields_ = (
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", CUmemLocation),
        ("win32HandleMetaData", c_void_p),
        ("allocFlags", _AllocFlags),
    )


class CUmemAccessDesc(Structure):
    _fields_ = (("location", CUmemLocation), ("flags", c_int))


def _side_2d(side: str) -> list[tuple[str, Any]]:
    types: dict[str, Any] = {"XInBytes": c_size_t, "Y": c_size_t, "MemoryType": c_int}
    types |= {"Host": c_void_p, "Device": c_void_p, "Array": c_void_p, "Pitch": c_size_t}
    return [(side + name, field_type) for name, field_type in types.items()]


class CUDA_MEMCPY2D(Structure):
    _fields_ = (*_side_2d("src"), *_side_2d("dst"), ("WidthInBytes", c_size_t), ("Height", c_size_t))


# Any 64-bit argument: a pointer, a handle, a device address or a size. Of the ctypes types that are this
# wide, `c_void_p` converts a Python integer fastest.
_WORD = c_void_p

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_WORD,),
    "cuGetErrorName": (c_int, _WORD),
    "cuGetErrorString": (c_int, _WORD),
    "cuDeviceGetCount": (_WORD,),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetUuid": (c_char_p, c_int),
    "cuDeviceGetAttribute": (_WORD, c_int, c_int),
    "cuDeviceTotalMem_v2": (_WORD, c_int),
    "cuDeviceCanAccessPeer": (_WORD, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_WORD, c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxGetCurrent": (_WORD,),
    "cuCtxSetCurrent": (_WORD,),
    "cuCtxGetDevice": (_WORD,),
    "cuCtxSynchronize": (),
    "cuCtxEnablePeerAccess": (_WORD, c_uint),
    "cuCtxDisablePeerAccess": (_WORD,),
    "cuMemGetInfo_v2": (_WORD, _WORD),
    "cuMemAlloc_v2": (_WORD, _WORD),
    "cuMemAllocManaged": (_WORD, _WORD, c_uint),
    "cuMemAdvise": (_WORD, _WORD, c_int, c_int),
    "cuMemFree_v2": (_WORD,),
    "cuMemHostAlloc": (_WORD, _WORD, c_uint),
    "cuMemFreeHost": (_WORD,),
    "cuMemHostRegister_v2": (_WORD, _WORD, c_uint),
    "cuMemHostUnregister": (_WORD,),
    "cuPointerGetAttributes": (c_uint, _WORD, _WORD, _WORD),
    "cuMemGetAllocationGranularity": (_WORD, _WORD, c_int),
    "cuMemAddressReserve": (_WORD, _WORD, _WORD, _WORD, _WORD),
    "cuMemAddressFree": (_WORD, _WORD),
    "cuMemCreate": (_WORD, _WORD, _WORD, _WORD),
    "cuMemRelease": (_WORD,),
    "cuMemMap": (_WORD, _WORD, _WORD, _WORD, _WORD),
    "cuMemUnmap": (_WORD, _WORD),
    "cuMemSetAccess": (_WORD, _WORD, _WORD, _WORD),
    "cuMemExportToShareableHandle": (_WORD, _WORD, c_int, _WORD),
    "cuMemImportFromShareableHandle": (_WORD, _WORD, c_int),
    "cuCtxGetStreamPriorityRange": (_WORD, _WORD),
    "cuStreamCreateWithPriority": (_WORD, c_uint, c_int),
    "cuStreamDestroy_v2": (_WORD,),
    "cuStreamGetCtx": (_WORD, _WORD),
    "cuStreamQuery": (_WORD,),
    "cuStreamSynchronize": (_WORD,),
    "cuStreamWaitEvent": (_WORD, _WORD, c_uint),
    "cuEventCreate": (_WORD, c_uint),
    "cuEventDestroy_v2": (_WORD,),
    "cuEventRecord": (_WORD, _WORD),
    "cuEventQuery": (_WORD,),
    "cuEventSynchronize": (_WORD,),
    "cuEventElapsedTime": (_WORD, _WORD, _WORD),
    "cuThreadExchangeStreamCaptureMode": (_WORD,),
    "cuStreamIsCapturing": (_WORD, _WORD),
    "cuStreamGetCaptureInfo_v2": (_WORD,) * 6,
    "cuUserObjectCreate": (_WORD, _WORD, _WORD, c_uint, c_uint),
    "cuGraphRetainUserObject": (_WORD, _WORD, c_uint, c_uint),
    "cuMemcpyAsync": (_WORD, _WORD, _WORD, _WORD),
    "cuMemcpy2DAsync_v2": (_WORD, _WORD),
    "cuMemsetD8Async": (_WORD, c_ubyte, _WORD, _WORD),
    "cuMemsetD16Async": (_WORD, c_ushort, _WORD, _WORD),
    "cuMemsetD32Async": (_WORD, c_uint, _WORD, _WORD),
    "cuModuleLoadData": (_WORD, c_char_p),
    "cuModuleGetFunction": (_WORD, _WORD, c_char_p),
    "cuModuleUnload": (_WORD,),
    "cuLaunchKernel": (_WORD, *[c_uint] * 7, _WORD, _WORD, _WORD),
}


@functools.cache
def load() -> Library:
    """The driver library, which may not be initialised yet."""
    return Library("libcuda.so.1", SIGNATURES, remedy="install NVIDIA's GPU driver; no toolkit is needed")
