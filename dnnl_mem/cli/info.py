"""`dnnl-mem info`, and the description of the machine and device that heads every report."""

from __future__ import annotations

import os
import platform
from typing import Any

import attrs
import numpy as np

import dnnl_mem as dm
from dnnl_mem.cli.console import Console, size_text

# In order of preference, as `Engine` takes them.
BACKENDS = ("level_zero", "cuda", "ascend", "cpu", "sim")
# The environment variables of other libraries that a backend reads.
_VENDOR_PREFIXES = {"level_zero": ("UR_L0_", "SYCL_PI_LEVEL_ZERO_")}


def run(console: Console) -> None:
    software = introduce_software(console)
    present, devices, missing = dm.devices(), [], {}
    for backend in BACKENDS:
        try:
            # Opening a backend that lists no device either says why, or gives the simulated device.
            found = [device for device in present if device.backend == backend] or [dm.Engine(backend).info]
        except dm.Error as error:
            missing[backend] = str(error)
            console.line()
            console.line(f"{backend}: not available")
            console.line(f"  {error}")
        else:
            devices += [introduce_device(console, device) for device in found]
    console.document({**software, "devices": devices, "missing": missing})


def introduce_software(console: Console, backend: str = "") -> dict[str, Any]:
    """Print the versions, and the environment variables that we and `backend` read. Return them for JSON."""
    prefixes = ("DNNL_MEM_", *_VENDOR_PREFIXES.get(backend, ()))
    python, system = platform.python_version(), platform.platform()
    variables = {name: value for name, value in sorted(os.environ.items()) if name.startswith(prefixes)}
    console.line(f"dnnl_mem {dm.__version__}, Python {python}, NumPy {np.__version__}, {system}")
    for name, value in variables.items():
        console.line(f"{name}={value}")
    return {
        "version": dm.__version__,
        "python": python,
        "numpy": np.__version__,
        "platform": system,
        "variables": variables,
    }


def introduce_device(console: Console, device: dm.DeviceInfo) -> dict[str, Any]:
    """Print what the device is and can do. Return the same for JSON."""
    abilities, whose = sorted(device.abilities), ", the host's" if device.integrated else ""
    console.line()
    console.line(f"{device.name}: {device.product}")
    console.line(f"  driver     {device.driver_version}")
    console.line(
        f"  memory     {size_text(device.total_memory)}{whose}; largest allocation "
        f"{size_text(device.max_allocation)}; page {size_text(device.page_size)}"
    )
    console.line(f"  kinds      {', '.join(device.kinds)}")
    console.line(f"  abilities  {', '.join(abilities) or 'none'}")
    return {**attrs.asdict(device), "abilities": abilities}
