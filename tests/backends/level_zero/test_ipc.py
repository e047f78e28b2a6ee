"""Sharing memory between processes as descriptors."""

import os
import subprocess
import sys

import pytest

from dnnl_mem.drivers.base import Kind
from dnnl_mem.errors import DriverError, InvalidArgumentError
from tests.backends.level_zero.support import FAKES, XE, on_fakes
from tests.support import ROOT, open_descriptors

IMPORTER = """
import contextlib, sys
from dnnl_mem.drivers.base import Kind
from tests.backends.level_zero.support import Bench
with contextlib.ExitStack() as stack:
    bench = Bench.open(stack)
    address = bench.driver.ipc.open(Kind(sys.argv[1]), 1 << 16, b"", int(sys.argv[2]))
    bench.write(address, bench.read(address, 5).upper())
    bench.driver.ipc.close(address)
"""


@pytest.mark.rig(*FAKES, *XE)
@pytest.mark.parametrize("kind", [Kind.HOST, Kind.DEVICE])
def test_another_process_edits_exported_memory(bench, kind):
    ipc = bench.driver.ipc
    address = ipc.allocate(kind, 1 << 16)
    bench.write(address, b"hello")
    _, descriptor = ipc.export(address, ipc.importer_id())
    command = [sys.executable, "-c", IMPORTER, kind, str(descriptor)]
    subprocess.run(command, cwd=ROOT, pass_fds=[descriptor], check=True, timeout=60)
    os.close(descriptor)
    assert bench.read(address, 5) == b"HELLO"
    ipc.free(address)


@on_fakes
def test_imports_outlive_the_exporter_and_no_descriptor_is_left(bench):
    ipc, before = bench.driver.ipc, open_descriptors()
    address = ipc.allocate(Kind.DEVICE, 1 << 16)
    bench.write(address, b"kept")
    imports = []
    for _ in range(20):
        payload, descriptor = ipc.export(address, 0)
        imports.append(ipc.open(Kind.DEVICE, 1 << 16, payload, descriptor))
        with pytest.raises(InvalidArgumentError, match="65536 bytes, not the 131072"):
            ipc.open(Kind.DEVICE, 1 << 17, payload, descriptor)
        os.close(descriptor)
    ipc.free(address)
    for imported in imports:
        assert bench.read(imported, 4) == b"kept"
        ipc.close(imported)
    assert open_descriptors() == before


@on_fakes
def test_a_descriptor_that_is_not_memory_is_refused_and_stays_open(bench):
    with open(os.devnull) as file:
        before = open_descriptors()
        with pytest.raises(DriverError, match="INVALID_ARGUMENT"):
            bench.driver.ipc.open(Kind.DEVICE, 1 << 16, b"", file.fileno())
        assert open_descriptors() == before
