"""Getting between a module and its callers.

A module keeps its class, its hooks and its `forward`. We take the attribute in which `module.compile()` puts
its result, since torch calls that around all of those. So a block's compiled code runs within ours.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from dnnl_mem.interop._offload.placement import StreamedBlock

_ATTRIBUTE = "_compiled_call_impl"

Call = Callable[..., Any]
Convert = Callable[[torch.Tensor], torch.Tensor]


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


class _Conversions(functools.partial[Any]):
    """A closure in place of a module's `_apply`, through which `to`, `cuda` and `half` all go."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle gets torch's own."""
        (module,) = self.args
        return functools.partial, (type(module)._apply, module)


def intercept_conversions(
    module: torch.nn.Module, around: Callable[[Convert, Callable[[Convert], object]], object]
) -> None:
    """`around` gets the function that converts a tensor, and one that applies such a function to them all."""

    def apply(module: Any, convert: Convert, *args: Any, **kwargs: Any) -> Any:
        around(convert, lambda each: type(module)._apply(module, each, *args, **kwargs))
        return module

    vars(module)["_apply"] = _Conversions(apply, module)


def restore_conversions(module: torch.nn.Module) -> None:
    vars(module).pop("_apply", None)


def convert_in_place(convert: Convert, tensor: torch.Tensor) -> torch.Tensor:
    """Change the tensor's type and memory format as `convert` does, but not its device."""
    sample = torch.empty((2,) * tensor.ndim, dtype=tensor.dtype, device="cpu")
    converted = convert(sample)
    only_moves = (converted.dtype, converted.stride()) == (sample.dtype, sample.stride())
    return tensor if only_moves else convert(tensor).to(tensor.device)


def inside(block: StreamedBlock) -> list[torch.nn.Module]:
    """The block and those of its submodules that hold streamed weights."""
    streamed, skipped = {id(each.parameter) for each in block.weights}, set(map(id, _compiled(block.module)))
    return [
        each
        for each in block.module.modules()
        if id(each) not in skipped and not streamed.isdisjoint(map(id, each.parameters()))
    ]


def outside(root: torch.nn.Module, blocks: Collection[torch.nn.Module]) -> list[torch.nn.Module]:
    """The root, and the other modules with parameters that are not within a block. A block itself counts."""
    block_ids = set(map(id, blocks))
    parts = [child for block in blocks for child in block.children()]
    parts += [each for each in _compiled(root) if block_ids.isdisjoint(map(id, each.modules()))]
    skipped = {id(each) for part in parts for each in part.modules()}
    return [
        each
        for each in root.modules()
        if each is root or (id(each) not in skipped and next(each.parameters(), None) is not None)
    ]


def _compiled(root: torch.nn.Module) -> list[torch.nn.Module]:
    """What `torch.compile` has wrapped. Its wrapper is intercepted instead, or our call would be compiled."""
    return [child for each in root.modules() for name, child in each.named_children() if name == "_orig_mod"]
