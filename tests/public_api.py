"""The documented API as a stub, which griffe compares with the last release's in `released_api.txt`.

The stub leaves out where each name is defined, so private modules and bases may change freely. It is
committed because a checkout may have no git history. `make released-api` writes it.
"""

import builtins
import sys
import textwrap
from pathlib import Path

import griffe

import dnnl_mem as dm
from tests.support import ROOT

PACKAGE = Path(dm.__file__).parent
RELEASED = Path(__file__).with_name("released_api.txt")
# Python calls these by position, so their parameters' names are private.
OPERATORS = {"__enter__", "__exit__", "__len__", "__getitem__", "__iter__", "__eq__", "__hash__"}
PROTOCOLS = {"__init__", "__array__", "__dlpack__", "__dlpack_device__", "__cuda_stream__"}
PROTOCOLS |= {"__cuda_array_interface__", "__sycl_usm_array_interface__"}
SUBMODULES = ("testing", "typing", "interop.cupy", "interop.torch")


def load(package):
    """The source is only read, so this needs no framework. As in the reference, private constructors go."""
    extensions = griffe.load_extensions(ROOT / "docs/griffe_extension.py")
    return griffe.load(
        package.name, search_paths=[package.parent], try_relative_path=False, extensions=extensions
    )


def members_of(owner):
    return {
        name: each
        for name, each in owner.all_members.items()
        if name[0] != "_" or name in OPERATORS | PROTOCOLS
    }


def stub_of(package):
    """Each submodule is written as a class."""
    root = load(package)

    def exports(module):
        return "".join(declare(module[name], root.exports) for name in sorted(module.exports))

    blocks = [block(f"class {name.replace('.', '_')}", exports(root[name])) for name in SUBMODULES]
    return "".join([exports(root), *blocks])


def block(head, body):
    return f"{head}:\n{textwrap.indent(body, '    ')}" if body else f"{head}: ...\n"


def declare(member, public):
    name = member.name
    if member.is_class:
        # An error has all its ancestors for bases, so that losing any of them shows.
        bases = {str(base) for each in [member, *member.mro()] for base in each.bases}
        bases = sorted(base for base in bases if base in public or base in vars(builtins))
        body = "".join(declare(each, public) for _, each in sorted(members_of(member).items()))
        return block(f"class {name}({', '.join(bases)})".removesuffix("()"), body)
    if member.is_function and name not in OPERATORS:
        return f"def {name}({', '.join(parameters_of(member))}): ...\n"
    return f"{name}: ...\n"


def parameters_of(function):
    kinds, starred = griffe.ParameterKind, False
    for each in function.parameters:
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        if each.kind is kinds.keyword_only and not starred:
            yield "*"
        starred = starred or each.kind in (kinds.keyword_only, kinds.var_positional)
        yield stars + each.name if stars or each.default is None else f"{each.name}={each.default}"


def breaking_changes(package):
    """What would break a program that was written against the last release."""
    old, new = (griffe.visit("dnnl_mem", RELEASED, stub) for stub in (RELEASED.read_text(), stub_of(package)))
    return [
        f"{change.obj.path}: {change.kind.value} ({change.old_value})"
        for change in griffe.find_breaking_changes(old, new)
    ]


if __name__ == "__main__":
    RELEASED.write_text(stub_of(Path(sys.argv[1]) if sys.argv[1:] else PACKAGE))
