"""Signatures as text, in the form that the manual uses."""

import ast
import enum
import inspect
from typing import NamedTuple

# Only the library makes these, so the parameters of their constructors are private.
NOT_CONSTRUCTED = {
    "Checkpoint",
    "FileTensor",
    "Event",
    "IpcHandle",
    "MapManager",
    "Mapping",
    "MemoryStorage",
    "TensorView",
}


class Parameter(NamedTuple):
    name: str
    kind: str
    """The field of `ast.arguments` that holds it."""
    default: str | None = None
    """Its source text."""


class Source(str):
    """Text that a signature prints without quotes."""

    __repr__ = str.__str__


def source_of(value):
    if inspect.isclass(value):
        return f"{value.__module__}.{value.__qualname__}"
    text = repr(value.value if isinstance(value, enum.Enum) else value)
    # A sentinel's repr holds its address.
    return "..." if text.startswith("<") else text


def signature_of(function, *, drop_self=False):
    """Such as `(nbytes, kind='device', *, tag=None)`, without annotations."""
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.empty if each.default is each.empty else Source(source_of(each.default)),
        )
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters[drop_self:]))


def signature_of_method(owner, name):
    """As its caller sees it, with no `self` or `cls`."""
    on_the_class = isinstance(inspect.getattr_static(owner, name), classmethod | staticmethod)
    return signature_of(getattr(owner, name), drop_self=not on_the_class)


def parse(signature):
    """The parameters, in order. Raises `SyntaxError`."""
    found = ast.parse(f"def function{signature}: pass").body[0].args
    padding = [None] * (len(found.posonlyargs) + len(found.args) - len(found.defaults))
    defaults = iter([*padding, *found.defaults, *found.kw_defaults])
    parameters = []
    for kind in ("posonlyargs", "args", "vararg", "kwonlyargs", "kwarg"):
        held = getattr(found, kind)
        if isinstance(held, list):
            for each in held:
                default = next(defaults)
                parameters.append(Parameter(each.arg, kind, default and ast.unparse(default)))
        elif held:
            parameters.append(Parameter(held.arg, kind))
    return parameters
