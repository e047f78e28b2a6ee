"""Frameworks. `dnnl_mem.interop.torch` and `dnnl_mem.interop.cupy` are public, and each imports its own.

The other modules are the protocols behind storages and views, and need no framework.
"""
