"""Private: one narrow interface to devices, and a driver for each backend."""

from dnnl_mem import _require_linux

# Every way into the package's modules leads through here.
_require_linux()
