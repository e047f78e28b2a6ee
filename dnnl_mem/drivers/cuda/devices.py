"""Finding and describing CUDA devices, which needs no context. A `CUdevice` is the device's ordinal."""

from __future__ import annotations

from ctypes import byref, c_int, c_size_t, create_string_buffer

from dnnl_mem.drivers.base import DeviceInfo, ForkedError, Kind
from dnnl_mem.drivers.cuda import bindings
from dnnl_mem.drivers.cuda.bindings import CUmemAllocationProp, CUmemLocation, DeviceAttribute, Status, load
from dnnl_mem.drivers.cuda.status import ask, describe, error_for
from dnnl_mem.errors import DeviceNotFoundError

_OLDEST_VERSION = 11020
_UUID_BYTES = 16

_INIT_REMEDIES: dict[int, str] = {
    Status.NO_DEVICE: "check nvidia-smi and CUDA_VISIBLE_DEVICES",
    Status.NOT_INITIALIZED: "if this process was forked from one that used CUDA, spawn it instead",
    Status.STUB_LIBRARY: (
        "this libcuda.so.1 is the toolkit's stub, which is only for linking; take its `stubs` folder off "
        "LD_LIBRARY_PATH, and in a container ask for the GPU"
    ),
}

_ABILITY_NEEDS = {
    "row_kernel": (),
    "strided_kernel": (),
    "copy_2d": (),
    "virtual_memory": (DeviceAttribute.VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,),
    "ipc": (
        DeviceAttribute.VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
        DeviceAttribute.HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
    ),
    "host_registration": (
        DeviceAttribute.HOST_REGISTER_SUPPORTED,
        DeviceAttribute.CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
    ),
}


def count_devices() -> int:
    """Start CUDA and count its devices. With none, raise `DeviceNotFoundError` saying why."""
    cuda = load()
    status = cuda.cuInit(0)
    count = 0 if status else ask(c_int, cuda.cuDeviceGetCount)
    if not count:
        status = status or Status.NO_DEVICE
        remedy = _INIT_REMEDIES.get(status, "check NVIDIA's driver with nvidia-smi")
        refusal = ForkedError if status == Status.NOT_INITIALIZED else DeviceNotFoundError
        raise refusal(f"CUDA did not start: {describe(status)}; {remedy}")
    version = ask(c_int, cuda.cuDriverGetVersion)
    if version < _OLDEST_VERSION:
        raise DeviceNotFoundError(
            f"NVIDIA's driver has CUDA {_dotted(version)}; update it to {_dotted(_OLDEST_VERSION)} or later"
        )
    return count


def device_name(device: int) -> str:
    return f"cuda:{device}"


def uuid_of(device: int) -> bytes:
    """It is the same in every process, unlike the ordinal."""
    cuda, uuid = load(), create_string_buffer(_UUID_BYTES)
    if status := cuda.cuDeviceGetUuid(uuid, device):
        raise error_for(cuda.cuDeviceGetUuid, status)
    return uuid.raw


def read_attribute(device: int, attribute: DeviceAttribute) -> int:
    return ask(c_int, load().cuDeviceGetAttribute, attribute, device)


def supports(device: int, *attributes: DeviceAttribute) -> bool:
    return all(read_attribute(device, attribute) for attribute in attributes)


def peers_of(device: int) -> list[int]:
    """The other devices that could touch this one's memory."""
    others = (other for other in range(count_devices()) if other != device)
    return [other for other in others if ask(c_int, load().cuDeviceCanAccessPeer, other, device)]


def location(device: int) -> CUmemLocation:
    return CUmemLocation(bindings.CU_MEM_LOCATION_TYPE_DEVICE, device)


def page_properties(device: int, handle_types: int = bindings.CU_MEM_HANDLE_TYPE_NONE) -> CUmemAllocationProp:
    properties = CUmemAllocationProp(bindings.CU_MEM_ALLOCATION_TYPE_PINNED, handle_types, location(device))
    # Network cards can reach memory from cuMemAlloc unasked, but pages only with this flag.
    rdma = supports(device, DeviceAttribute.GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)
    properties.allocFlags.gpuDirectRDMACapable = rdma
    return properties


def describe_device(device: int) -> DeviceInfo:
    cuda = load()
    product = create_string_buffer(256)
    if status := cuda.cuDeviceGetName(product, len(product), device):
        raise error_for(cuda.cuDeviceGetName, status)
    abilities = frozenset(name for name, needs in _ABILITY_NEEDS.items() if supports(device, *needs))
    page_size = None
    if "virtual_memory" in abilities:
        page_size = ask(
            c_size_t,
            cuda.cuMemGetAllocationGranularity,
            byref(page_properties(device)),
            bindings.CU_MEM_ALLOC_GRANULARITY_MINIMUM,
        )
    shared = (Kind.SHARED,) if supports(device, DeviceAttribute.MANAGED_MEMORY) else ()
    return DeviceInfo(
        name=device_name(device),
        backend="cuda",
        product=product.value.decode(errors="replace"),
        driver_version=_dotted(ask(c_int, cuda.cuDriverGetVersion)),
        total_memory=ask(c_size_t, cuda.cuDeviceTotalMem_v2, device),
        max_allocation=None,
        page_size=page_size,
        kinds=(Kind.HOST, Kind.DEVICE, *shared),
        abilities=abilities | {"capture"},
        integrated=supports(device, DeviceAttribute.INTEGRATED),
    )


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
