"""Saving a torch module's state, or any tensors of torch's."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Literal, overload

import torch

import dnnl_mem as dm
from dnnl_mem.interop._contents import no_modes
from dnnl_mem.interop._tensors import Importer, check_plain, layout_of, outside_compilation, uncompiled

_REMEDY = "save a flat mapping of names to plain tensors, and give anything else as metadata"


@overload
def save_module(
    module: torch.nn.Module | Mapping[str, torch.Tensor],
    engine: dm.Engine,
    path: str | os.PathLike[str],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int | None = None,
    progress: Callable[[int, int], object] | None = None,
    wait: Literal[False],
) -> Future[None]: ...
@overload
def save_module(
    module: torch.nn.Module | Mapping[str, torch.Tensor],
    engine: dm.Engine,
    path: str | os.PathLike[str],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int | None = None,
    progress: Callable[[int, int], object] | None = None,
    wait: bool = True,
) -> Future[None] | None: ...
@outside_compilation
def save_module(
    module: torch.nn.Module | Mapping[str, torch.Tensor],
    engine: dm.Engine,
    path: str | os.PathLike[str],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int | None = None,
    progress: Callable[[int, int], object] | None = None,
    wait: bool = True,
) -> Future[None] | None:
    """Do `save_safetensors` of a module's `state_dict()`, or of a mapping of names to torch tensors.

    The tensors may lie anywhere, and stay torch's. The save follows the work on torch's current stream. It
    blocks until they are on disk; or, with `wait=False`, until they are in host memory, and gives a future.
    What is not a plain dense tensor raises `InvalidArgumentError`, before anything is written.

    A module's tied weights are written once, under the name that transformers looks for, or else the first. A
    mapping's are written under every name. Names lose the `_orig_mod` of `torch.compile`, and `load_module`
    takes either form. The metadata has `"format": "pt"` unless another is given.

    Examples:
        >>> save_module(torch.nn.Linear(4, 2), attach()[0], "linear.safetensors")
        >>> sorted(dm.open_safetensors("linear.safetensors"))
        ['bias', 'weight']
    """
    if not isinstance(module, torch.nn.Module | Mapping):
        raise TypeError(
            f"module must be a Module or a mapping of names to tensors, not {type(module).__name__}"
        )
    importer = Importer(engine)
    state = dict(module.state_dict() if isinstance(module, torch.nn.Module) else module)
    with no_modes():
        for name, tensor in state.items():
            check_plain(name, tensor, _REMEDY)
        if isinstance(module, torch.nn.Module):
            state = {uncompiled(name): tensor for name, tensor in _without_ties(module, state).items()}
        views = {name: importer.view(name, each.resolve_conj().resolve_neg()) for name, each in state.items()}
    if metadata is None or isinstance(metadata, Mapping):
        # Version 4 of transformers refuses a file that does not name a framework.
        metadata = {"format": "pt", **(metadata or {})}
    return dm.save_safetensors(
        path, views, metadata=metadata, max_shard_bytes=max_shard_bytes, progress=progress, wait=wait
    )


def _without_ties(module: torch.nn.Module, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Keep the first name of each tensor that transformers does not restore from another, else the first."""
    names: dict[object, list[str]] = {}
    for name, tensor in state.items():
        same = (layout_of(tensor), tensor.is_conj(), tensor.is_neg()) if tensor.numel() else name
        names.setdefault(same, []).append(name)
    restored = [
        re.escape(uncompiled(f"{prefix}.").lstrip(".")) + f"(?:.*\\.)?(?:{pattern.removeprefix('^')})"
        for prefix, each in module.named_modules(remove_duplicate=False)
        for pattern in inspect.getattr_static(each, "_tied_weights_keys", None) or ()
    ]

    def is_restored(name: str) -> bool:
        return any(re.match(pattern, uncompiled(name)) for pattern in restored)

    kept = {min(tied, key=is_restored) if len(tied) > 1 else tied[0] for tied in names.values()}
    return {name: tensor for name, tensor in state.items() if name in kept}
