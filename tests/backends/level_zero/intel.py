"""Intel's real loader, validation layer and GPU driver, with no GPU.

The rigs run the driver over a stand-in for the kernel's driver, which is in `xe/`. A few tests start a child
in the driver's own no-hardware mode instead, which can pretend to be any product, but runs no commands.
The switches of both are debug keys, which a new release may change.
"""

import os
import re
import shlex
import subprocess
import sys
import zlib
from functools import partial
from pathlib import Path

from tests.backends.level_zero import host_kernels, intel_packages
from tests.rigs.base import BUILD, Rig, RigUnavailable, compile_library
from tests.support import ROOT

HERE = ROOT / "tests/backends/level_zero"
XE_SHIM = HERE / "xe/loader_shim.c"
LOADER = "libze_loader.so.1"
LEAK_CHECKER = "ZEL_ENABLE_BASIC_LEAK_CHECKER"

# With these, copies take the driver's CPU path, the only one that moves bytes here.
CPU_COPIES = ("ExperimentalCopyThroughLock", "ExperimentalForceCopyThroughLock")
NO_HARDWARE = {
    "NEOReadDebugKeys": "1",
    # A command stream that goes nowhere. Modes 2 and 4 would open a socket.
    "SetCommandStreamReceiver": "5",
    "UseAubStream": "0",
    "UseExternalAllocatorForSshAndDsh": "0",
    "HardwareInfoOverride": "1x4x8",
    **dict.fromkeys(CPU_COPIES, "1"),
}
ON_XE = {
    "NEOReadDebugKeys": "1",
    # The stand-in runs batches that the kernel is given, and no ring that the driver feeds by itself.
    "EnableDirectSubmission": "0",
    # The driver's own staging would make several copies of one append, which the shim cannot tell apart.
    "EnableCopyWithStagingBuffers": "0",
    # Lists take turns at this many queues on each engine. By default they all share one.
    "ContextGroupSize": "32",
}
VALIDATION = {"ZE_ENABLE_VALIDATION_LAYER": "1", "ZE_ENABLE_PARAMETER_VALIDATION": "1"}
DRIVER_POOLING = {"EnableDeviceUsmAllocationPool": "2", "EnableHostUsmAllocationPool": "2"}
# The subjects of the conformance suite in which lists that are not in-order, or no kernels, matter most.
ON_OLD_LOADER = (
    "assignments",
    "events",
    "fills",
    "host_arrays",
    "layouts",
    "maps",
    "rows",
    "self_check",
    "streams",
)


def python_on_xe(python=sys.executable, gpu="bmg", cards=1, loader=None):
    """Return a Python that runs on the driver over the stand-in for `xe`, and the variables that it needs.

    `python` is that of any virtual environment, beside which a wrapper is written. It starts that Python on
    the newer C library that the driver needs, and is its `sys.executable`, so children run there too.
    `gpu` is "bmg" or "lnl", and `loader` a folder with another loader to use.
    """
    shim = _shim(loader)
    wrapper = _wrap(python, [shim.parent, loader], compiler=True, preload=_stand_in())
    return wrapper, {**ON_XE, "XE_GPU": gpu, "XE_CARDS": str(cards), **_driver_settings()}


def python_without_hardware(product, *, compiler):
    """As `python_on_xe`, in the driver's no-hardware mode. Products from Battlemage on need the compiler."""
    wrapper = _wrap(Path(sys.executable).with_name("python"), [], compiler=compiler)
    return wrapper, {**NO_HARDWARE, "ProductFamilyOverride": product, **_driver_settings()}


def _libraries():
    return intel_packages.current() / intel_packages.LIBRARIES


def _driver_settings():
    cache = BUILD / "compiled-kernels"
    cache.mkdir(exist_ok=True)
    return {"ZE_ENABLE_ALT_DRIVERS": str(_libraries() / "libze_intel_gpu.so.1"), "NEO_CACHE_DIR": str(cache)}


def _wrap(python, first_folders, *, compiler, preload=None):
    python = Path(python).absolute()
    prefix = python.parents[1]
    if not (prefix / "pyvenv.cfg").exists() or not os.access(python.parent, os.W_OK):
        raise RigUnavailable(f"{python} is not in a writable virtual environment; `make test` builds one")
    folders = [*filter(None, first_folders), _libraries(), prefix / "lib"]
    if compiler:
        folders.append(intel_packages.compiler() / intel_packages.LIBRARIES)
    search_path = os.pathsep.join(map(str, folders))
    wrapper = python.with_name(f"python-ze-{zlib.crc32(f'{python}{search_path}{preload}'.encode()):08x}")
    # Arguments, unlike LD_PRELOAD and LD_LIBRARY_PATH, do not reach the machine's own programs.
    start = [_libraries() / "ld-linux-x86-64.so.2", "--argv0", wrapper]
    start += ["--preload", preload] if preload else []
    search = f'--library-path {shlex.quote(search_path)}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"'
    draft = wrapper.with_name(f".{wrapper.name}.{os.getpid()}")
    command = f'{shlex.join(map(str, start))} {search} {shlex.quote(str(python))} "$@"'
    draft.write_text(f"#!/bin/sh\nexec {command}\n")
    draft.chmod(0o755)
    draft.replace(wrapper)
    return str(wrapper)


def _stand_in():
    first, *others = sorted(set(XE_SHIM.parent.glob("*.c")) - {XE_SHIM})
    flags = ("-O2", "-fvisibility=hidden", f"-isystem{intel_packages.kernel_headers()}")
    return compile_library(first, "libxe.so", *flags, others=others)


def _shim(loader):
    real_loader = ((loader or _libraries()) / LOADER).resolve()
    flags = ("-O2", f"-I{intel_packages.headers()}", f'-DREAL_LOADER="{real_loader.name}"')
    flags += host_kernels.compiler_flags()
    # Linking to the real loader would record its soname, which is ours too. A stub records its file name.
    stub = compile_library(XE_SHIM, real_loader.name, *flags, "-O0")
    return compile_library(XE_SHIM, LOADER, *flags, "-Wl,-Bsymbolic,--no-as-needed", str(stub), "-ldl")


def complain_of_leaks(output):
    """The checker prints a table at exit, and leaves the exit status alone."""
    if not re.search(r"zeContextCreate = \d+", output):
        return "the loader's leak checker printed no report"
    leaks = [line.strip() for line in output.splitlines() if "LEAK" in line and "--->" in line]
    return f"the loader's leak checker found: {'; '.join(leaks)}" if leaks else None


def prepare(gpu, cards=1, settings=None):
    python, env = python_on_xe(gpu=gpu, cards=cards)
    env = _checked(python, env | (settings or {}))
    return Rig(f"level_zero:{cards - 1}", {**env, LEAK_CHECKER: "1"}, python, complain_of_leaks)


def prepare_old_loader():
    """This loader has no leak checker. Its lists share one queue, as they do on a real card."""
    python, env = python_on_xe(loader=intel_packages.old_loader() / intel_packages.LIBRARIES)
    env = _checked(python, env | {"ContextGroupSize": "0", "XE_NO_COMPILER": "1"})
    conformance = [f"tests/conformance/test_{subject}.py" for subject in ON_OLD_LOADER]
    return Rig("level_zero:0", env, python, suites=(*conformance, str(HERE.relative_to(ROOT))))


def _checked(python, env):
    """The variables for a run of pytest, once the driver has been seen to start with them."""
    env = {
        **env,
        **VALIDATION,
        "PYTEST_PLUGINS": "tests.backends.level_zero.intel_plugin,tests.backends.level_zero.support",
    }
    probe = [python, "-c", "from dnnl_mem.drivers import level_zero; level_zero.list_devices()"]
    result = subprocess.run(
        probe, cwd=ROOT, env=os.environ | env, capture_output=True, text=True, timeout=120
    )
    if result.returncode:
        reason = (result.stderr.strip().splitlines() or [f"exit status {result.returncode}"])[-1]
        raise RuntimeError(f"Intel's driver did not start: {reason}")
    return env


RIGS = {
    "xe_discrete": partial(prepare, "bmg", settings=DRIVER_POOLING),
    "xe_two_cards": partial(prepare, "bmg", cards=2),
    "xe_integrated": partial(prepare, "lnl"),
    "xe_old_loader": prepare_old_loader,
}
