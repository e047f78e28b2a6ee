"""The protocols through which frameworks take a storage or a view without a copy.

NumPy's array interface and the device's own do not name the consumer's stream, so both of them block.
"""

from __future__ import annotations

from typing import NoReturn

import numpy as np
from numpy.typing import DTypeLike

from dnnl_mem.core import pins
from dnnl_mem.core.handles import Operand
from dnnl_mem.core.state import core_of
from dnnl_mem.drivers.dialect import Elements
from dnnl_mem.exchange import capsule, dlpack, handover
from dnnl_mem.exchange.capsule import CapsuleType
from dnnl_mem.layout import dtypes, host
from dnnl_mem.layout.host import Array
from dnnl_mem.runtime import access, undeclared
from dnnl_mem.runtime.lease import Holder, Lease


class Exchangeable(Operand):
    """The base of `MemoryStorage`, which frameworks see as bytes, and `TensorView`."""

    __slots__ = ("_lent",)

    _lent: dict[Lease, Holder]
    """Unset until an array interface is read. Its consumer holds only this object, which may be closed."""

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> CapsuleType:
        """A DLPack capsule, whose consumer keeps the memory alive. The arguments are the array API's.

        The consumer's `stream` is ordered after the work on the memory, and the memory is not reused before
        that stream has finished with it. This blocks for a consumer on the host, and for a stream that the
        driver cannot order. A `stream` of -1 orders nothing, and later maps and reuse then wait for the whole
        device.

        Strides are kept, those of size-1 axes too. Shared memory gets the device's label, with no copy, when
        `dl_device` asks. Any other change of device copies, unless `copy=False` forbids it. Negative strides,
        on which PyTorch aborts, and misaligned device memory need `copy=True`. Read-only memory needs a
        versioned capsule, except for JAX; PyTorch ignores the flag. What cannot be exported as asked raises
        `BufferError`.
        """
        region = self._region
        return dlpack.export(core_of(region.lease), region, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The CPU for host-accessible memory, else the engine's device."""
        lease = self._region.lease
        return dlpack.device_of(core_of(lease), lease)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """An array over host-accessible memory, which it keeps alive. Blocks until the work so far has ended.

        Unlike a map, it does not exclude later copies and fills. Device memory raises `TypeError`.
        """
        region = self._region
        lease, core = region.lease, core_of(region.lease)
        if not lease.origin.host_accessible:
            raise TypeError(
                f"NumPy cannot reach {lease.origin.kind} memory on {core.driver.info.name}; "
                "use map() to work on it, or a view's download() for a copy"
            )
        access.check_usable(lease, region.nbytes, "export")
        access.wait_for_users(lease)
        export = handover.share(core, lease, is_array=True)
        if not lease.origin.maps_directly:
            undeclared.share_on_host(lease, export)
        export.__array_interface__ = host.interface(
            region.address, region.dtype, region.shape, region.strides, region.read_only
        )
        return np.array(np.asarray(export), dtype, copy=copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        """Only on CUDA device and shared memory, aligned and of one of NumPy's own number types. Blocks.

        The memory then lives as long as this object, even if that is closed. Negative strides are called
        read-only, which CuPy takes and torch refuses.
        """
        return self._lend("__cuda_array_interface__")

    @property
    def __sycl_usm_array_interface__(self) -> dict[str, object]:
        """Only on Level Zero memory. Its types, blocking and lifetime are those of the CUDA interface."""
        return self._lend("__sycl_usm_array_interface__")

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be pickled or deep-copied; download() a view's values, or use "
            "a storage's export_ipc(), clone() or copy()"
        )

    def _lend(self, name: str) -> dict[str, object]:
        """The device's array interface `name`. Raises `AttributeError` if it cannot describe this memory."""
        region = self._region
        lease, dtype, core = region.lease, region.dtype, core_of(region.lease)
        dialect, registered = core.driver.dialect, pins.is_pinned(core.context, region.address)
        if name != dialect.array_interface or not dialect.describes(lease.origin.kind, registered):
            raise AttributeError(f"{lease.origin.kind} memory on {core.driver.info.name} has no {name}")
        if not capsule.is_plain(dtype):
            shown = dtypes.name_of(dtype) if dtype.isnative else dtype
            raise AttributeError(f"{name} cannot describe {shown}; use DLPack, or a view of another type")
        address, strides = region.address, handover.strides_of(region)
        if region.nbytes and any(offset % dtype.itemsize for offset in (address, *(strides or ()))):
            raise AttributeError(f"{name} cannot describe misaligned elements; export a copy()")
        access.check_usable(lease, region.nbytes, "export")
        if region.nbytes:
            handover.to_unknown_stream(core, lease)
        lowest = region.extent()[0]
        interface = dialect.describe(
            Elements(address, lowest, region.shape, strides, dtype.itemsize, dtype.str, region.read_only)
        )
        export = handover.share(core, lease, interface, on_device=True)
        self._lent = {**getattr(self, "_lent", {}), lease: export}
        return interface
