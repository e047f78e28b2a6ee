"""The part of the AscendCL runtime's ABI that we use, on 64-bit Linux."""

from __future__ import annotations

import ctypes
import enum
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

MEM_MALLOC_HUGE_FIRST = 0
MEM_MALLOC_HUGE_FIRST_P2P = 3
MEM_TYPE_LOW_BAND_WIDTH = 0x100
MEM_TYPE_HIGH_BAND_WIDTH = 0x1000
RT_MEM_ATTR_MODULE_ID = 1
RT_MEM_ATTACH_GLOBAL = 1
HBM_MEM = 1
DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE = 301

# The run modes say where this program runs.
DEVICE = 0
HOST = 1

MEM_LOCATION_TYPE_HOST = 0
MEM_LOCATION_TYPE_DEVICE = 1
MEM_LOCATION_TYPE_MANAGED = 3
MEM_LOCATION_TYPE_HOST_NUMA = 4

MEMCPY_HOST_TO_DEVICE = 1
MEMCPY_DEVICE_TO_HOST = 2
MEMCPY_DEVICE_TO_DEVICE = 3

# "Complete" is 0 for a stream, but 1 for an event.
STREAM_STATUS_COMPLETE = 0
EVENT_RECORDED_STATUS_COMPLETE = 1
EVENT_SYNC = 0x1
EVENT_TIME_LINE = 0x8
STREAM_PERSISTENT = 0x4
STREAM_CPU_SCHEDULE = 0x10
STREAM_DEVICE_USE_ONLY = 0x20

HOST_REG_MAPPED = 0x2
HOST_REG_PINNED = 0x10000000

RT_IPC_MEM_EXPORT_FLAG_DEFAULT = 0
RT_IPC_MEM_IMPORT_FLAG_DEFAULT = 0


class Status(enum.IntEnum):
    """The failures that we act on or name, without their `ACL_ERROR_` prefix."""

    INVALID_PARAM = 100000
    UNINITIALIZE = 100001
    REPEAT_INITIALIZE = 100002
    COMPILING_STUB_MODE = 100039
    RT_PARAM_INVALID = 107000
    RT_INVALID_DEVICEID = 107001
    RT_CONTEXT_NULL = 107002
    RT_STREAM_CONTEXT = 107003
    RT_EVENT_TIMESTAMP_INVALID = 107006
    RT_EVENT_TIMESTAMP_REVERSAL = 107007
    RT_ADDR_UNALIGNED = 107008
    RT_INVALID_MEMORY_TYPE = 107016
    RT_INVALID_HANDLE = 107017
    RT_DEVICE_TASK_ABORT = 107022
    RT_EVENT_CAPTURED = 107028
    BAD_ALLOC = 200000
    API_NOT_SUPPORT = 200001
    FEATURE_UNSUPPORTED = 200006
    RT_FEATURE_NOT_SUPPORT = 207000
    RT_MEMORY_ALLOCATION = 207001
    RT_MEMORY_FREE = 207002
    RT_NO_DEVICE = 207004
    RT_NO_PERMISSION = 207006
    RT_NO_EVENT_RESOURCE = 207007
    RT_NO_STREAM_RESOURCE = 207008
    RT_DEVICE_OOM = 207018
    INTERNAL_ERROR = 500000
    RT_INTERNAL_ERROR = 507000
    RT_CONTEXT_RELEASE_ERROR = 507007
    RT_LOST_HEARTBEAT = 507010
    RT_SYS_DMA = 507013
    RT_DEV_SETUP_ERROR = 507033
    RT_STREAM_SYNC_TIMEOUT = 507046
    RT_DEVICE_MEM_ERROR = 507053
    RT_HBM_MULTI_BIT_ECC_ERROR = 507054
    RT_DRV_INTERNAL_ERROR = 507899
    RT_SOCKET_CLOSE = 507901
    HOST_MEMORY_ALREADY_REGISTERED = 507910
    HOST_MEMORY_NOT_REGISTERED = 507911


class MallocAttrValue(ctypes.Union):
    # Eight bytes, but aligned to four: padding with a 64-bit member would move the whole union.
    _fields_ = (("moduleId", ctypes.c_uint16), ("deviceId", c_uint32), ("rsv", ctypes.c_uint8 * 8))


class MallocAttribute(ctypes.Structure):
    _fields_ = (("attr", c_int32), ("value", MallocAttrValue))


class MallocConfig(ctypes.Structure):
    _fields_ = (("attrs", POINTER(MallocAttribute)), ("numAttrs", c_size_t))


class MemLocation(ctypes.Structure):
    _fields_ = (("id", c_uint32), ("type", c_int32))


class PtrAttributes(ctypes.Structure):
    _fields_ = (("location", MemLocation), ("pageSize", c_uint32), ("rsv", c_uint32 * 4))


_OUT = POINTER(c_void_p)
_INT_OUT = POINTER(c_int32)
_SIZE_OUT = POINTER(c_size_t)
_CONFIG = POINTER(MallocConfig)
_COPY = (c_void_p, c_size_t, c_void_p, c_size_t, c_int32)
_COPY_2D = (c_void_p, c_size_t, c_void_p, c_size_t, c_size_t, c_size_t, c_int32)

RESULTS: dict[str, Any] = {"aclGetRecentErrMsg": c_char_p, "aclrtGetSocName": c_char_p}

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "aclInit": (c_char_p,),
    "aclGetRecentErrMsg": (),
    "aclrtGetSocName": (),
    "aclrtGetVersion": (_INT_OUT, _INT_OUT, _INT_OUT),
    "aclrtGetRunMode": (_INT_OUT,),
    "aclrtGetDeviceCount": (POINTER(c_uint32),),
    "aclrtGetDeviceInfo": (c_uint32, c_int32, POINTER(c_int64)),
    "aclrtSetDevice": (c_int32,),
    "aclrtResetDevice": (c_int32,),
    "aclrtGetDevice": (_INT_OUT,),
    "aclrtSynchronizeDevice": (),
    "aclrtDeviceCanAccessPeer": (_INT_OUT, c_int32, c_int32),
    "aclrtDeviceEnablePeerAccess": (c_int32, c_uint32),
    "aclrtDeviceDisablePeerAccess": (c_int32,),
    "aclrtGetCurrentContext": (_OUT,),
    "aclrtSetCurrentContext": (c_void_p,),
    "aclrtGetMemInfo": (c_int32, _SIZE_OUT, _SIZE_OUT),
    "aclrtCreateStream": (_OUT,),
    "aclrtCreateStreamWithConfig": (_OUT, c_uint32, c_uint32),
    "aclrtDestroyStream": (c_void_p,),
    "aclrtSynchronizeStream": (c_void_p,),
    "aclrtSynchronizeStreamWithTimeout": (c_void_p, c_int32),
    "aclrtStreamQuery": (c_void_p, _INT_OUT),
    "aclrtStreamGetFlags": (c_void_p, POINTER(c_uint32)),
    "aclrtStreamWaitEvent": (c_void_p, c_void_p),
    "aclrtCreateEvent": (_OUT,),
    "aclrtCreateEventExWithFlag": (_OUT, c_uint32),
    "aclrtRecordEvent": (c_void_p, c_void_p),
    "aclrtQueryEventStatus": (c_void_p, _INT_OUT),
    "aclrtSynchronizeEvent": (c_void_p,),
    "aclrtEventElapsedTime": (POINTER(c_float), c_void_p, c_void_p),
    "aclrtEventGetTimestamp": (c_void_p, POINTER(c_uint64)),
    "aclrtDestroyEvent": (c_void_p,),
    "aclrtMalloc": (_OUT, c_size_t, c_int32),
    "aclrtMallocWithCfg": (_OUT, c_size_t, c_int32, _CONFIG),
    "aclrtMallocForTaskScheduler": (_OUT, c_size_t, c_int32, _CONFIG),
    "aclrtMallocHost": (_OUT, c_size_t),
    "aclrtMallocHostWithCfg": (_OUT, c_uint64, _CONFIG),
    "aclrtMemAllocManaged": (_OUT, c_uint64, c_uint32),
    "aclrtFree": (c_void_p,),
    "aclrtFreeHost": (c_void_p,),
    "aclrtMemcpy": _COPY,
    "aclrtMemcpyAsync": (*_COPY, c_void_p),
    "aclrtMemcpy2d": _COPY_2D,
    "aclrtMemcpy2dAsync": (*_COPY_2D, c_void_p),
    "aclrtMemset": (c_void_p, c_size_t, c_int32, c_size_t),
    "aclrtMemsetAsync": (c_void_p, c_size_t, c_int32, c_size_t, c_void_p),
    "aclrtPointerGetAttributes": (c_void_p, POINTER(PtrAttributes)),
    "aclrtMemGetAddressRange": (c_void_p, _OUT, _SIZE_OUT),
    "aclrtHostRegisterV2": (c_void_p, c_uint64, c_uint32),
    "aclrtHostUnregister": (c_void_p,),
    "aclrtDeviceGetBareTgid": (_INT_OUT,),
    "aclrtIpcMemGetExportKey": (c_void_p, c_size_t, c_char_p, c_size_t, c_uint64),
    "aclrtIpcMemSetImportPid": (c_char_p, _INT_OUT, c_size_t),
    "aclrtIpcMemImportByKey": (_OUT, c_char_p, c_uint64),
    "aclrtIpcMemClose": (c_char_p,),
}
