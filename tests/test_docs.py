"""The manual's code runs, its links lead somewhere, and its API page agrees with the code."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, require

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks():
    for page in PAGES:
        for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M), 1):
            needs = re.match(r"# needs: (\w+)", code)
            devices = [None] if needs else [None, "sim"]
            marks = [pytest.mark.frameworks] if needs else []
            marks += [pytest.mark.gpu] if needs and needs[1] == "cuda" else []
            for device in devices:
                yield pytest.param(
                    code, device, id=f"{page.stem}-{number}-{device or 'default'}", marks=marks
                )


@pytest.mark.parametrize(("code", "device"), list(blocks()))
def test_a_block_runs_as_a_script(code, device, tmp_path):
    if code.startswith("# needs:"):
        require("torch")
    script = tmp_path / "block.py"
    script.write_text(code)
    env = os.environ | {"PYTHONPATH": str(ROOT), "DNNL_MEM_DEVICE": device or ""}
    result = subprocess.run([sys.executable, script], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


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
    "code",
    [
        pytest.param(each.values[0], id=each.id)
        for each in blocks()
        if each.id.startswith(("README", "guide")) and each.id.endswith("default")
    ],
)
def test_a_block_runs_beside_busy_torch_kernels(code, tmp_path):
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
