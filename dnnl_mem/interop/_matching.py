"""Which name of a checkpoint belongs to which parameter or buffer of a module."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch

import dnnl_mem as dm
from dnnl_mem.interop._adapters import adapter_targets
from dnnl_mem.interop._contents import has_bytes, is_dense, source_of
from dnnl_mem.interop._tensors import some, uncompiled

_RENAMED = (
    "If the framework renames or fuses this checkpoint's tensors, load a new model from it on the CPU, and "
    "give that one's state_dict()"
)


class IncompatibleKeys(NamedTuple):
    """What `load_module` did not load, as torch's `load_state_dict` tells it."""

    missing_keys: list[str]
    """The module's names that the source lacks."""
    unexpected_keys: list[str]
    """The source's names that the module lacks."""


def match(
    module: torch.nn.Module, names: Collection[str], strict: bool, path: str | None
) -> tuple[dict[str, torch.Tensor], IncompatibleKeys]:
    """The live tensor for each of the names that has one, and what is left over on each side."""
    live, computed = _targets(module)
    known = live | {uncompiled(name): tensor for name, tensor in live.items() if "_orig_mod" in name}
    if not known.keys() >= set(names):
        known |= adapter_targets(module, known, names, path)
    targets = {name: known[name] for name in names if name in known}
    loaded = set(map(id, targets.values()))
    if missing := [name for name, tensor in live.items() if id(tensor) not in loaded]:
        places = set(map(_place, targets.values()))
        missing = [name for name in missing if _place(live[name]) not in places]
    unexpected = [name for name in names if name not in targets]
    if unreachable := [name for name in computed if strict or name in names]:
        raise dm.InvalidArgumentError(
            f"cannot load {some(unreachable)}: the module computes that part of its state, and holds it in "
            "no parameter or buffer; use load_state_dict, or leave it out with strict=False"
        )
    if (missing or unexpected) if strict else (live and not targets):
        faults = [f"the source lacks {some(missing)}"] * bool(missing)
        faults += [f"the module has no place for {some(unexpected)}"] * bool(unexpected)
        partly = ". To load only the names that match, pass strict=False" * bool(targets)
        raise dm.InvalidArgumentError(f"nothing was loaded: {', and '.join(faults)}. {_RENAMED}{partly}")
    return targets, IncompatibleKeys([*missing, *computed], unexpected)


def _targets(module: torch.nn.Module) -> tuple[dict[str, torch.Tensor], list[str]]:
    """The parameters and persistent buffers, as the state dict names them; and the rest of its names."""
    held = {
        f"{prefix}.{name}" if prefix else name: tensor
        for prefix, each in module.named_modules(remove_duplicate=False)
        for name, tensor in [*each._parameters.items(), *each._buffers.items()]
        if tensor is not None and name not in each._non_persistent_buffers_set
    }
    state, identities = module.state_dict(keep_vars=True), set(map(id, held.values()))
    live = {name: tensor for name, tensor in state.items() if id(tensor) in identities}
    # A hook may also give a tensor detached, or leave it out.
    places = {_place(tensor): tensor for tensor in held.values()} if len(live) < len(state) else {}
    for name in state.keys() - live.keys():
        if isinstance(state[name], torch.Tensor) and _place(state[name]) in places:
            live[name] = state[name]
    named = set(map(id, live.values())) | {id(places.get(_place(each))) for each in live.values() if places}
    live |= {name: tensor for name, tensor in held.items() if id(tensor) not in named and name not in state}
    return live, [name for name in state if name not in live]


def _place(tensor: torch.Tensor) -> object:
    """Equal for two tensors if a load into either is a load into both."""
    if not (has_bytes(tensor) and tensor.numel()):
        return id(tensor)
    layout = None if is_dense(tensor) else (tensor.shape, tensor.stride())
    return source_of("", tensor).extent, tensor.dtype, layout
