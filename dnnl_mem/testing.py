"""Tools for testing code that uses dnnl_mem, on machines with no accelerator."""

from dnnl_mem.drivers.sim import SimulatedDevice

__all__ = ["SimulatedDevice"]
