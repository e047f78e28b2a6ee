"""Intel's GPU driver, the loaders and their headers, unpacked from Debian. Nothing is installed."""

import fcntl
import os
import platform
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.rigs.base import BUILD, RigUnavailable

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
LIBRARIES = "usr/lib/x86_64-linux-gnu"
# Only sid has the driver, which needs sid's C and C++ runtimes too.
CURRENT = ("libze-intel-gpu1", "libze1", "libze-dev", "libigdgmm12", "libc6", "libstdc++6", "libgcc-s1")


def current():
    """The root of the driver, the current loader and the headers."""
    return _unpacked("sid", CURRENT)


def compiler():
    """The root of the compiler that turns SPIR-V into GPU code."""
    return _unpacked("sid", ("libigc2", "zlib1g"), "sid-compiler")


def kernel_headers():
    """An include folder with `xe_drm.h`."""
    return _unpacked("sid", ("linux-libc-dev",), "sid-kernel") / "usr/include/drm"


def old_loader():
    """The root of loader 1.8, from Debian 12."""
    return _unpacked("bookworm", ("libze1",))


def headers():
    """An include folder with a current `level_zero/ze_api.h`: the machine's own, or else Debian's."""
    installed = Path("/usr/include/level_zero/ze_api.h")
    if installed.exists() and "ze_device_usablemem_size_ext_properties_t" in installed.read_text():
        return installed.parents[1]
    return current() / "usr/include"


def _unpacked(suite, packages, name=None):
    root = BUILD / f"debian-{name or suite}"
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(f"{root}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            # Renamed at the end, so that an interrupted download does not pass for a cached one.
            with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
                for package in _download(suite, packages, Path(scratch)):
                    _run("dpkg-deb", "--extract", package, Path(scratch, "root"))
                Path(scratch, "root").rename(root)
    return root


def _download(suite, packages, scratch):
    """Run apt with package lists of its own, which needs no privileges and keeps the machine's proxies."""
    if platform.machine() != "x86_64" or not shutil.which("apt-get") or not KEYRING.exists():
        raise RigUnavailable("Intel's driver and headers are fetched with apt, which needs x86-64 Debian")
    for folder in ("lists/partial", "cache/archives/partial", "empty"):
        (scratch / folder).mkdir(parents=True)
    (scratch / "status").touch()
    (scratch / "sources.list").write_text(f"deb [arch=amd64 signed-by={KEYRING}] {_mirror()} {suite} main\n")
    # The machine's hooks expect root and its real package lists. A file read last can clear them.
    hooks = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success")
    (scratch / "apt.conf").write_text("".join(f"#clear APT::Update::{hook};\n" for hook in hooks))
    options = {
        "Dir::State::lists": scratch / "lists",
        "Dir::State::status": scratch / "status",
        "Dir::Cache": scratch / "cache",
        "Dir::Etc::sourcelist": scratch / "sources.list",
        "Dir::Etc::sourceparts": scratch / "empty",
        "Dir::Etc::preferencesparts": scratch / "empty",
        "APT::Default-Release": "",
        "APT::Update::Error-Mode": "any",
        "Acquire::Languages": "none",
        "Acquire::Retries": 2,
    }
    if os.getuid() == 0:
        # Root's apt would download as another user, who cannot write here.
        options["APT::Sandbox::User"] = pwd.getpwuid(0).pw_name
    apt = [
        "apt-get",
        "-qq",
        "-c",
        scratch / "apt.conf",
        *(f"-o{key}={value}" for key, value in options.items()),
    ]
    _run(*apt, "update")
    _run(*apt, "download", *packages, cwd=scratch)
    return sorted(scratch.glob("*.deb"))


def _mirror():
    """The machine's main Debian archive. This reads the sources, so it works before any `apt-get update`."""
    listing = _run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE)")
    sources = [line.split() for line in listing.splitlines() if len(line.split()) == 2]
    codename = platform.freedesktop_os_release().get("VERSION_CODENAME")
    for uri, release in sorted(sources, key=lambda source: not source[0].endswith("/debian/")):
        if release in (codename, "stable", "testing", "unstable", "sid"):
            return uri
    raise RigUnavailable("apt's sources name no Debian archive to fetch Intel's driver and headers from")


def _run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise RigUnavailable(f"{command[0]} could not fetch Intel's driver: {result.stderr.strip()}")
    return result.stdout
