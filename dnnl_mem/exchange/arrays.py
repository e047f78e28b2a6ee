"""NumPy's array interface and the device's own. Neither names the consumer's stream, so each blocks."""

from __future__ import annotations

import numpy as np

from dnnl_mem.core import pins
from dnnl_mem.core.state import Core, core_of
from dnnl_mem.drivers.dialect import Elements
from dnnl_mem.exchange import capsule, handover
from dnnl_mem.layout import dtypes, host
from dnnl_mem.layout.region import Region
from dnnl_mem.runtime import access, undeclared


def as_array(region: Region) -> host.Array:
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
    return np.asarray(export)


def device_interface(core: Core, region: Region, name: str) -> dict[str, object]:
    """Get ready for a consumer of the interface `name`, or raise `AttributeError` if it would be untrue."""
    lease, dtype, dialect = region.lease, region.dtype, core.driver.dialect
    registered = pins.is_pinned(core.context, region.address)
    if name != dialect.array_interface or not dialect.describes(lease.origin.kind, registered):
        raise AttributeError(f"{lease.origin.kind} memory on {core.driver.info.name} has no {name}")
    if not capsule.is_plain(dtype):
        shown = dtypes.name_of(dtype) if dtype.isnative else dtype
        raise AttributeError(f"{name} cannot describe {shown}; use DLPack, or a view of another type")
    strides = handover.strides_of(region)
    if region.nbytes and any(offset % dtype.itemsize for offset in (region.address, *(strides or ()))):
        raise AttributeError(f"{name} cannot describe misaligned elements; export a copy()")
    access.check_usable(lease, region.nbytes, "export")
    if region.nbytes:
        handover.to_unknown_stream(core, lease)
    return dialect.describe(
        Elements(
            region.address,
            region.extent()[0],
            region.shape,
            strides,
            dtype.itemsize,
            dtype.str,
            region.read_only,
        )
    )
