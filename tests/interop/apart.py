"""Packages that are installed where nothing else finds them, since transformers imports them if it can.

timm imports torchvision, whose wheel on PyPI links to CUDA and fails to import beside a CPU build of torch.
torchao takes seconds to import, and writes warnings to stderr. So each has a folder of its own, and can be
imported only within `timm()` or `torchao()`.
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

hidden_modules = {}


def install(name) -> Path:
    """The folder of one of pyproject.toml's dependency groups, which is installed on first use."""
    group = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"][name]
    cache = ROOT / ".pytest_cache"
    folder = cache / f"{name}-{sys.implementation.cache_tag}-{zlib.crc32(repr(group).encode()):08x}"
    if not folder.exists():
        cache.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
            result = subprocess.run([*pip, "--target", f"{scratch}/site", *group], capture_output=True)
            if result.returncode:
                unavailable(f"{name} cannot be installed: {result.stderr.decode()}")
            try:
                os.rename(f"{scratch}/site", folder)
            except OSError:
                # Another of pytest's processes may have finished first.
                if not folder.exists():
                    raise
    return folder


@functools.cache
def prepare_timm():
    torch, folder = require("torch"), install("timm")
    try:
        torch.ops.load_library(folder / "torchvision" / "_C.so")
    except OSError:
        # The import only needs these two operators to be declared. No classifier calls them.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou) -> Tensor")
    return folder


@contextlib.contextmanager
def importing(module, folder, packages):
    sys.path.insert(0, str(folder))
    sys.modules.update(hidden := hidden_modules.setdefault(module, {}))
    try:
        yield importlib.import_module(module)
    finally:
        sys.path.remove(str(folder))
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            hidden[name] = sys.modules.pop(name)


def timm():
    return importing("timm", prepare_timm(), ("timm", "torchvision"))


def torchao():
    """Its quantization."""
    return importing("torchao.quantization", install("torchao"), ("torchao",))
