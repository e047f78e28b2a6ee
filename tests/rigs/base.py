"""What a rig is, and how its C libraries are built."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from tests.support import ROOT

BUILD = ROOT / "build" / "rigs"


class Rig(NamedTuple):
    """An environment in which pytest is run again."""

    devices: str
    """The comma list of devices for the `engine` fixture."""
    env: dict[str, str]
    """Laid over the runner's own environment."""
    python: str = sys.executable
    check_output: Callable[[str], str | None] | None = None
    """Returns a complaint about the run's stdout and stderr, if it has one."""
    suites: tuple[str, ...] = ("tests/conformance", "tests/backends")
    """Where its tests are, unless the arguments name paths."""


class RigUnavailable(Exception):
    """This machine cannot set the rig up. The message says what it lacks."""


def compile_library(source: str | Path, soname: str, *flags: str, others: Iterable[Path] = ()) -> Path:
    """Build a C file, with any `others`, as a shared library, and return its path.

    The library lies alone in its folder, which can therefore go on `LD_LIBRARY_PATH`. It is rebuilt only
    when the flags, a source or a header beside the first source have changed.
    """
    source = Path(source).resolve()
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(compiler[0]):
        raise RigUnavailable(f"{source.name} needs a C compiler; install gcc or set CC")
    command = [*compiler, "-shared", "-fPIC", "-pthread", "-O1", "-g", "-Wall", f"-Wl,-soname,{soname}"]
    sources = [source, *others]
    command += [*map(str, sources), *flags]
    digest = hashlib.sha256(repr(command).encode())
    for path in [*sources, *sorted(source.parent.glob("*.h"))]:
        digest.update(path.read_bytes())

    folder = BUILD / f"{source.stem}-{digest.hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / soname
    with open(folder / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            # An interrupted build must not pass for a cached one.
            partial = folder / ".partial"
            result = subprocess.run([*command, "-o", str(partial)], capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"{shlex.join(command)} failed:\n{result.stderr}")
            partial.rename(library)
    return library
