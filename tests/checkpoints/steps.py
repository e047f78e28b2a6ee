"""Stopping a save at each of its calls to the file system, and telling what that left."""

import contextlib
import errno
import fcntl
import itertools
import os
import re
import shutil
import signal
import sys
import threading
from unittest import mock

import numpy as np

import dnnl_mem as dm
from tests.checkpoints.support import INDEX, contents
from tests.support import run_python

PACKAGE = os.path.dirname(dm.__file__)
SINGLE = "model.safetensors"
CALLS = ("open", "mkdir", "fchmod", "pwrite", "fsync", "link", "replace", "unlink")
# How each way of saving differs, for four tensors of 24 bytes.
FORMS = {"none": None, "file": None, "one": 96, "two": 48, "four": 24}


def weights(value):
    return {name: np.full(6, value, np.float32) for name in "abcd"}


def save(folder, form, value):
    if form != "none":
        path = folder / SINGLE if form == "file" else folder
        dm.save_safetensors(path, weights(value), max_shard_bytes=FORMS[form])


def files_of(form):
    count = {"two": 2, "four": 4}.get(form)
    if count is None:
        return set() if form == "none" else {SINGLE}
    return {INDEX, *(f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count))}


def value_in(folder):
    """The one value that the folder's weights all have, or `None` if it is refused."""
    try:
        tensors = contents(folder)
    except dm.InvalidArgumentError:
        return None
    assert set(tensors) == set("abcd")
    (value,) = set(np.frombuffer(b"".join(data for _, _, data in tensors.values()), np.float32))
    return value


@contextlib.contextmanager
def before_each_call(hook):
    """Call `hook(name, *arguments)` before each call to the file system."""

    def wrap(name, real):
        def call(*arguments, **options):
            hook(name, *arguments)
            return real(*arguments, **options)

        return call

    with (
        mock.patch.multiple(os, **{name: wrap(name, getattr(os, name)) for name in CALLS}),
        mock.patch.object(fcntl, "flock", wrap("flock", fcntl.flock)),
    ):
        yield


def file_system(kind):
    """Makes ours refuse what NFS does. FAT, an rclone mount and Mountpoint for S3 each refuse more."""
    level = ["local", "nfs", "fat", "rclone", "s3"].index(kind)

    def refuse(name, *arguments):
        if level >= 1 and name == "open" and arguments[1] & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "no unnamed files")
        if level >= 2 and name in ("link", "fchmod"):
            raise OSError(errno.EPERM, "no links or modes")
        if level >= 3 and name == "pwrite" and arguments[2] != os.fstat(arguments[0]).st_size:
            raise OSError(errno.EINVAL, "no writes out of order")
        if level >= 4 and name == "replace":
            raise OSError(errno.ENOSYS, "no renames")

    return before_each_call(refuse)


def interrupted(call, point):
    """Raise Ctrl-C at one of the places where CPython runs signal handlers; return how many were passed."""
    places = itertools.count()

    def hook(frame, event, _):
        file = (frame.f_back if event == "call" else frame).f_code.co_filename
        # A driver call is one step, as is a wrapped call to the file system.
        ours = re.search(f"^{re.escape(PACKAGE)}/(?!drivers)|pathlib", file)
        if (
            ours
            and event in ("call", "c_return")
            and frame.f_code.co_name != "call"
            and next(places) == point
        ):
            raise KeyboardInterrupt

    with mock.patch.object(sys, "unraisablehook"), contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(hook)
        try:
            call()
        finally:
            sys.setprofile(None)
    return next(places)


def without_threads():
    """As when the process has reached its limit. A commit then runs on the caller's thread."""
    return mock.patch.object(threading.Thread, "start", side_effect=RuntimeError)


def kill_at_each_step(template, saving, kind="local"):
    """Copies of the folder `template`, in each of which a process was killed one step later than before.

    `saving` is code that saves to `folder`. In the last copy it has run to its end.
    """
    result = run_python(
        f"""
        from pathlib import Path
        import dnnl_mem as dm
        from tests.checkpoints.steps import _kill_children, save
        dm.save_safetensors
        _kill_children(Path({str(template)!r}), lambda folder: {saving}, {kind!r})
    """,
        env={"OPENBLAS_NUM_THREADS": "1"},
    )
    assert (result.returncode, result.stderr) == (0, "")
    return [template.with_name(f"step {step}") for step in range(int(result.stdout) + 1)]


def _kill_children(template, saving, kind):
    for step in itertools.count():
        folder = shutil.copytree(template, template.with_name(f"step {step}"))
        if (child := os.fork()) == 0:
            _save_until(step, saving, folder, kind)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            assert status == 0
            print(step)
            return


def _save_until(step, saving, folder, kind):
    steps = itertools.count()

    def kill(*_):
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    with file_system(kind), before_each_call(kill):
        saving(folder)
    os._exit(0)
