"""The protocols through which frameworks take a storage or a view without a copy."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from dnnl_mem.core.handles import Operand
from dnnl_mem.core.state import core_of
from dnnl_mem.exchange import arrays, dlpack, handover
from dnnl_mem.layout.host import Array
from dnnl_mem.runtime.lease import Holder, Lease

if TYPE_CHECKING:
    from typing_extensions import CapsuleType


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
        driver cannot order. What cannot be exported as asked raises `BufferError`.
        """
        region = self._region
        core = core_of(region.lease)
        return dlpack.export(core, region, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The CPU for host-accessible memory, else the engine's device."""
        region = self._region
        core = core_of(region.lease)
        return dlpack.device_of(core, region.lease)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """An array over host-accessible memory, which it keeps alive. Blocks until the work so far has ended.

        Unlike a map, it does not exclude later copies and fills. Device memory raises `TypeError`.
        """
        return np.array(arrays.as_array(self._region), dtype, copy=copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        """Only on CUDA device and shared memory. Blocks; the memory then lives as long as this object."""
        return self._lend("__cuda_array_interface__")

    @property
    def __sycl_usm_array_interface__(self) -> dict[str, object]:
        """Only on Level Zero memory. Blocks; the memory then lives as long as this object."""
        return self._lend("__sycl_usm_array_interface__")

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be pickled or deep-copied; download() a view's values, or use "
            "a storage's export_ipc(), clone() or copy()"
        )

    def _lend(self, name: str) -> dict[str, object]:
        region = self._region
        core = core_of(region.lease)
        interface = arrays.device_interface(core, region, name)
        export = handover.share(core, region.lease, interface, on_device=True)
        self._lent = {**getattr(self, "_lent", {}), region.lease: export}
        return interface
