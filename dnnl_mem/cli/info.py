"""`dnnl-mem info`, and the description of the machine and device that heads every report."""

from __future__ import annotations

import os
import platform
from typing import Any

import attrs
import numpy as np

from dnnl_mem import __version__
from dnnl_mem.cli.console import Console, size_text
from dnnl_mem.drivers import registry
from dnnl_mem.drivers.base import DeviceInfo
from dnnl_mem.errors import Error


def run(console: Console) -> None:
    software = introduce_software(console)
    devices, missing = [], {}
    for backend in registry.BACKENDS:
        try:
            found = registry.load(backend).list_devices()
        except Error as error:
            missing[backend] = str(error)
            console.line()
            console.line(f"{backend}: not available")
            console.line(f"  {error}")
        else:
            devices += [introduce_device(console, device) for device in found]
    console.document({**software, "devices": devices, "missing": missing})


def introduce_software(console: Console, prefixes: tuple[str, ...] = ()) -> dict[str, Any]:
    """Print the versions and our variables, with any under `prefixes`; return the same for JSON."""
    python, system = platform.python_version(), platform.platform()
    variables = {
        name: value for name, value in sorted(os.environ.items()) if name.startswith(("DNNL_MEM_", *prefixes))
    }
    console.line(f"dnnl_mem {__version__}, Python {python}, NumPy {np.__version__}, {system}")
    for name, value in variables.items():
        console.line(f"{name}={value}")
    return {
        "version": __version__,
        "python": python,
        "numpy": np.__version__,
        "platform": system,
        "variables": variables,
    }


def introduce_device(console: Console, device: DeviceInfo) -> dict[str, Any]:
    """Print what the device is and can do; return the same for JSON."""
    abilities = sorted(device.abilities)
    console.line()
    console.line(f"{device.name}: {device.product}")
    console.line(f"  driver     {device.driver_version}")
    console.line(
        f"  memory     {size_text(device.total_memory)}; largest allocation "
        f"{size_text(device.max_allocation)}; page {size_text(device.page_size)}"
    )
    console.line(f"  kinds      {', '.join(device.kinds)}")
    console.line(f"  abilities  {', '.join(abilities) or 'none'}")
    return {**attrs.asdict(device), "abilities": abilities}
