"""What the reference is made from: the docstrings, their examples and the annotations.

`make lint` checks that `docs/api.md` is not stale.
"""

import doctest
import inspect
import pkgutil
import typing

import griffe
import numpy as np
import pytest

import dnnl_mem as dm
from tests.public_api import OPERATORS, PACKAGE, SUBMODULES, load, members_of
from tests.support import require

PACKAGE_AS_READ = load(PACKAGE)
MODULES = [PACKAGE_AS_READ, *(PACKAGE_AS_READ[name] for name in SUBMODULES)]
EXPORTED = {name for module in MODULES for name in module.exports}
# The reference shows indexing, and none of the other operators.
UNLISTED = OPERATORS - {"__getitem__"}
MAIN_CALLS = {
    *("Engine.allocate", "Engine.empty", "Engine.upload", "Engine.from_dlpack", "Engine.load_safetensors"),
    *("MemoryStorage.map", "TensorView.map_rows", "TensorView.download", "Stream.copy", "Stream.fill"),
    *("Pool.__init__", "open_safetensors", "save_safetensors"),
    *(
        f"interop.torch.{name}"
        for name in ("attach", "flatten_module", "load_module", "save_module", "offload")
    ),
}


def public_objects():
    for module in MODULES:
        for name in module.exports:
            yield module[name]
            if module[name].is_class:
                yield from (each for each in members_of(module[name]).values() if each.name not in UNLISTED)


PUBLIC = {each.path.removeprefix("dnnl_mem."): each for each in public_objects()}
EXAMPLES = [name for name, each in PUBLIC.items() if each.has_docstring and ">>>" in each.docstring.value]


def cases(names):
    marks = {
        "interop.torch": [pytest.mark.frameworks],
        "interop.cupy": [pytest.mark.frameworks, pytest.mark.gpu],
    }
    return [pytest.param(name, marks=marks.get(".".join(name.split(".")[:2]), [])) for name in names]


def test_every_public_name_has_a_docstring():
    assert {"Engine.info", "Stats.cached", "typing.Array", "interop.cupy.allocator"} <= PUBLIC.keys()
    assert [name for name, each in PUBLIC.items() if not each.has_docstring] == []


def test_the_main_calls_have_examples():
    assert MAIN_CALLS - set(EXAMPLES) == set()


@pytest.mark.parametrize("name", cases(EXAMPLES))
def test_an_example_gives_what_it_shows(name, device_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"np": np, "dm": dm, "engine": dm.Engine(device_name)}
    if name.startswith("interop.torch"):
        names["torch"] = require("torch")
        exec("from dnnl_mem.interop.torch import *", names)
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].docstring.value, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def names_in_annotations(member):
    if member.is_class:
        return
    annotations = [each.annotation for each in member.parameters] if member.is_function else []
    is_alias = member.path.startswith("dnnl_mem.typing.") and member.is_attribute
    for expression in (*annotations, member.value if is_alias else member.annotation):
        if isinstance(expression, griffe.Expr):
            yield from (each for each in expression.iterate() if isinstance(each, griffe.ExprName))


def test_signatures_show_only_exported_types():
    shown = {each.canonical_path for member in PUBLIC.values() for each in names_in_annotations(member)}
    ours = {path.rpartition(".")[2] for path in shown if path.startswith("dnnl_mem.")}
    assert {"Engine", "ShapeLike", "Buffer"} <= ours
    # The capsule's type is Python's own.
    assert ours - EXPORTED - set(SUBMODULES) == {"CapsuleType"}


def test_only_arrays_have_a_vague_type():
    vague = [name for name, each in PUBLIC.items() if "Any" in map(str, names_in_annotations(each))]
    assert vague == ["typing.Array", "typing.DType"]


@pytest.mark.parametrize("name", cases(["", *SUBMODULES]))
def test_every_annotation_resolves(name):
    if name.startswith("interop."):
        require(name.removeprefix("interop."))
    module = pkgutil.resolve_name(f"dnnl_mem.{name}".rstrip("."))
    exported = [getattr(module, each) for each in module.__all__]
    classes = [each for each in exported if inspect.isclass(each)]
    members = [getattr(member, "fget", member) for each in classes for _, member in inspect.getmembers(each)]
    routines = [each for each in (*exported, *members) if inspect.isfunction(each) or inspect.ismethod(each)]
    ours = [each for each in routines if each.__module__.startswith("dnnl_mem")]
    hints = [typing.get_type_hints(each) for each in (*classes, *ours)]
    assert any(hints)
