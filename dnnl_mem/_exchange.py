"""The protocols through which frameworks take a storage or a view without a copy."""

from __future__ import annotations

from dnnl_mem._core import Core
from dnnl_mem.transfer.region import Region


class Exchangeable:
    """The base of `MemoryStorage` and `TensorView`."""

    __slots__ = ()

    def _locate(self) -> tuple[Core, Region]:
        """The engine's core and this object's elements. Raises if it is closed."""
        raise NotImplementedError
