"""The aliases and protocols that public signatures show, for use in your own annotations."""

from dnnl_mem._checks import ShapeLike
from dnnl_mem.exchange.dlpack import SupportsDLPack
from dnnl_mem.layout.dtypes import DType, DTypeLike, TorchDType
from dnnl_mem.layout.host import Array, Buffer, HostData, Indices
from dnnl_mem.layout.indices import Index
from dnnl_mem.runtime.lease import Ranges
from dnnl_mem.stream import FrameworkStream

__all__ = [
    "Array",
    "Buffer",
    "DType",
    "DTypeLike",
    "FrameworkStream",
    "HostData",
    "Index",
    "Indices",
    "Ranges",
    "ShapeLike",
    "SupportsDLPack",
    "TorchDType",
]
