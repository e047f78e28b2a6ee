"""Getting between a module and its callers.

A module keeps its class, its hooks and its `forward`. We take the attribute in which `module.compile()` puts
its result, since torch calls that around all of those. So a block's compiled code runs within ours.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from dnnl_mem.interop._offload.placement import StreamedBlock

_ATTRIBUTE = "_compiled_call_impl"

Call = Callable[..., Any]


class _Interceptor(functools.partial[Any]):
    """A closure in place of a module's call. `held_by` does not look inside it, and so finds no slot."""

    compiled: Call | None

    def __bool__(self) -> bool:
        # peft asks this to learn whether the module is compiled.
        return self.compiled is not None

    def __deepcopy__(self, memo: object) -> None:
        """torch leaves the attribute out of a copy too, unless the module is parametrized."""


def intercept(module: torch.nn.Module, around: Callable[[Call | None], Call]) -> None:
    """Replace the module's call with `around(compiled)`, unless that was done since its last `compile`."""
    if not isinstance(compiled := vars(module).get(_ATTRIBUTE), _Interceptor):
        interceptor = _Interceptor(around(compiled))
        interceptor.compiled = compiled
        vars(module)[_ATTRIBUTE] = interceptor


def restore(module: torch.nn.Module) -> None:
    if isinstance(interceptor := vars(module).get(_ATTRIBUTE), _Interceptor):
        if interceptor.compiled is None:
            del vars(module)[_ATTRIBUTE]
        else:
            vars(module)[_ATTRIBUTE] = interceptor.compiled


def inside(block: StreamedBlock) -> list[torch.nn.Module]:
    """The block and those of its submodules that hold streamed weights."""
    streamed = {id(weight.parameter) for weight in block.weights}
    return [each for each in _callable(block.module) if not streamed.isdisjoint(map(id, each.parameters()))]


def outside(root: torch.nn.Module, blocks: Collection[torch.nn.Module]) -> list[torch.nn.Module]:
    """The root, and the other modules with parameters that are not within a block. A block itself counts."""
    within = {id(each) for block in blocks for child in block.children() for each in child.modules()}
    return [
        each
        for each in root.modules()
        if each is root or (id(each) not in within and next(each.parameters(), None) is not None)
    ]


def _callable(block: torch.nn.Module) -> Iterable[torch.nn.Module]:
    """Not what `torch.compile` has wrapped: it would start on our call, the same code for every block."""
    wrapped = {
        id(child) for each in block.modules() for name, child in each.named_children() if name == "_orig_mod"
    }
    return (each for each in block.modules() if id(each) not in wrapped)
