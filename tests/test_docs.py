"""The manual's code runs, its links lead somewhere, and its API page names everything public."""

import inspect
import os
import re
import subprocess
import sys

import pytest

import dnnl_mem as dm
from dnnl_mem.testing import SimulatedDevice
from tests.support import ROOT, require

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), f"{path} is missing"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_every_public_name_is_in_the_manual():
    code = " ".join(
        re.findall(
            r"`([^`]+)`",
            "".join((ROOT / "docs" / page).read_text() for page in ("api.md", "concepts.md")).replace(
                "```", ""
            ),
        )
    )
    words = set(re.findall(r"\w+", code)) | {"MapManager", "MemoryStorage"}
    classes = [
        value for name in dm.__all__ if inspect.isclass(value := getattr(dm, name)) and value is not dm.Kind
    ]
    members = {
        name for owner in [*classes, SimulatedDevice] for name in vars(owner) if not name.startswith("_")
    }
    assert (set(dm.__all__) | members) - words == set()
