"""The manual's pages and their Python blocks. A block's first line may say what it needs beyond NumPy."""

import re
from typing import NamedTuple

from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
GPU = "an NVIDIA GPU"


class Block(NamedTuple):
    name: str
    code: str
    packages: set[str]
    needs_a_gpu: bool


def blocks_of(page):
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M), 1):
        needs = set(listed[1].split(", ")) if (listed := re.match(r"# needs: (.*)", code)) else set()
        yield Block(f"{page.stem}-{number}", code, needs - {GPU}, GPU in needs)


# The reference's blocks are signatures. Its examples run from their docstrings.
BLOCKS = [block for page in PAGES if page.name != "api.md" for block in blocks_of(page)]
