"""Device names, mangled at random: each opens a device or raises one of our own errors."""

import random

import pytest

import dnnl_mem as dm
from dnnl_mem.drivers import registry
from tests.stress.scale import SCALE

NAMES = ("cpu", "cpu:0", "sim", "sim:0", "cuda:1", "level_zero:0.1", "level-zero", "ascend:7")
PIECES = (
    *" \t\n\0:.-_'\"+0189x%{}\\",
    "\u0663",
    "\u00b2",
    "\u212a",
    "\ud800",
    "9" * 5000,
    ".1" * 5000,
    " " * 5000,
)


def mangled(rng):
    name = rng.choice(NAMES)
    for _ in range(rng.randrange(4)):
        at = rng.randint(0, len(name))
        name = name[:at] + rng.choice((*PIECES, *NAMES, "")) + name[at + rng.randrange(2) :]
    return name.upper() if rng.random() < 0.2 else name


@pytest.mark.parametrize("through", ["argument", "variable"])
def test_any_name_opens_or_is_refused_briefly(monkeypatch, through):
    rng, opened, refused = random.Random(through), set(), 0
    for _ in range(1500 * SCALE):
        name = mangled(rng)
        if through == "variable":
            if "\0" in name or "\ud800" in name or not name.strip():
                continue
            monkeypatch.setenv("DNNL_MEM_DEVICE", name)
        try:
            with dm.Engine(name if through == "argument" else None) as engine:
                assert engine.info.name == registry.parse_name(name)[1]
                assert engine.info.backend in name.lower().replace("-", "_")
                opened.add(engine.info.name)
        except (dm.InvalidArgumentError, dm.DeviceNotFoundError) as error:
            assert 0 < len(str(error).encode()) < 2000
            refused += 1
    assert refused
    assert opened >= {"cpu:0", "sim:0"}
