"""timm and torchvision, kept where nothing else finds them.

timm imports torchvision, whose wheel on PyPI links to CUDA and fails to import beside a CPU build of torch.
transformers imports torchvision if it can find it, and then fails too. So the two packages are installed
in a folder of their own, and can be imported only within `timm()`.
"""

import contextlib
import functools
import importlib
import os
import subprocess
import sys
import tempfile
import tomllib
import zlib
from pathlib import Path

from tests.support import ROOT, require, unavailable

PACKAGES = ("timm", "torchvision")
hidden_modules = {}


def install():
    """The folder of pyproject.toml's `timm` group, which is installed on first use."""
    group = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["timm"]
    cache = ROOT / ".pytest_cache"
    folder = cache / f"timm-{sys.implementation.cache_tag}-{zlib.crc32(repr(group).encode()):08x}"
    if not folder.exists():
        cache.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
            result = subprocess.run([*pip, "--target", f"{scratch}/site", *group], capture_output=True)
            if result.returncode:
                unavailable(f"timm cannot be installed: {result.stderr.decode()}")
            try:
                os.rename(f"{scratch}/site", folder)
            except OSError:
                # Another of pytest's processes may have finished first.
                if not folder.exists():
                    raise
    return folder


@functools.cache
def prepare() -> Path:
    torch, folder = require("torch"), install()
    try:
        torch.ops.load_library(folder / "torchvision" / "_C.so")
    except OSError:
        # The import only needs these two operators to be declared. No classifier calls them.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou) -> Tensor")
    return folder


@contextlib.contextmanager
def timm():
    folder = str(prepare())
    sys.path.insert(0, folder)
    sys.modules.update(hidden_modules)
    try:
        yield importlib.import_module("timm")
    finally:
        sys.path.remove(folder)
        for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
            hidden_modules[name] = sys.modules.pop(name)
