"""The former names of what is in `accesses`, for the modules that still import them."""

from dnnl_mem.drivers.sim.accesses import Access, access, meet

__all__ = ["Footprint", "footprint", "meet"]

Footprint = Access
footprint = access
