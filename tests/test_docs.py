"""The manual's code runs, with only the packages that it names, and its links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest

from tests.manual import BLOCKS, PAGES
from tests.support import ROOT, require


def cases():
    for block in BLOCKS:
        marks = [pytest.mark.frameworks] if block.packages - {"pytest"} else []
        marks += [pytest.mark.gpu] if block.needs_a_gpu else []
        for device in [""] if marks else ["", "sim"]:
            yield pytest.param(block, device, id=f"{block.name}-{device or 'default'}", marks=marks)


@pytest.mark.parametrize(("block", "device"), list(cases()))
def test_a_block_runs_as_a_script(block, device, tmp_path):
    for package in block.packages:
        require(package)
    script = tmp_path / "block.py"
    script.write_text(block.code)
    env = os.environ | {"PYTHONPATH": str(ROOT), "DNNL_MEM_DEVICE": device}
    result = subprocess.run([sys.executable, script], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.name)
def test_a_block_names_the_packages_that_it_imports(block):
    imported = set(re.findall(r"^(?:import|from) (\w+)", block.code, re.M))
    assert imported - {"dnnl_mem", "numpy", *sys.stdlib_module_names} == block.packages


BESIDE_BUSY_KERNELS = """
import runpy, sys, threading, torch

def stay_busy():
    while not done.is_set():
        torch.cuda._sleep(20_000_000)
        torch.cuda._sleep(20_000_000)
        torch.cuda.current_stream().synchronize()

done, thread = threading.Event(), threading.Thread(target=stay_busy)
torch.cuda._sleep(1_000_000_000)
thread.start()
try:
    runpy.run_path(sys.argv[1])
finally:
    done.set()
    thread.join()
"""


@pytest.mark.gpu
@pytest.mark.frameworks
@pytest.mark.parametrize(
    "block",
    [each for each in BLOCKS if each.name.startswith(("README", "guide"))],
    ids=lambda block: block.name,
)
def test_a_block_runs_beside_busy_torch_kernels(block, tmp_path):
    code = block.code
    assert "attach(" not in re.sub("#.*", "", code) and not re.search(r"synchronize|\.wait\(", code)
    script = tmp_path / "block.py"
    script.write_text(code)
    env, command = os.environ | {"PYTHONPATH": str(ROOT)}, [sys.executable, "-c", BESIDE_BUSY_KERNELS, script]
    result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), f"{path} is missing"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
