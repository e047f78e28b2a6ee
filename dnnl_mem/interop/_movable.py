"""Which of a module's tensors can move to other memory, and which must move with them."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import NoReturn

import torch

import dnnl_mem as dm
from dnnl_mem.interop._contents import has_bytes, held_by, is_wrapper, source_of
from dnnl_mem.interop._packing import overlap_groups

_MOVES = ("to", "cuda", "cpu")


def check_values_are_bytes(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_conj() or tensor.is_neg():
        raise dm.InvalidArgumentError(
            f"{name} is lazily conjugated or negated; call resolve_conj() and resolve_neg() on it first"
        )


def check_change_of_device(
    module: torch.nn.Module, tensors: dict[str, torch.Tensor], device: torch.device
) -> None:
    """Refuse if `module.to` would run the module's own code. We do not run that, since we cannot undo it."""
    if all(tensor.device == device for tensor in tensors.values()):
        return
    moving = {id(tensor) for tensor in tensors.values()}

    def refuse(name: str, owner: object, reason: str) -> NoReturn:
        raise dm.InvalidArgumentError(
            f"{name or 'the module'} is a {type(owner).__name__}, which has its own way to move to {device}"
            f"{reason}; call module.to({str(device)!r}) first"
        )

    def check_leaves_nothing(name: str, owner: object, holders: Iterable[tuple[str, object]]) -> None:
        for path, each in held_by(holders, (torch.Tensor, torch.device)):
            if id(each) not in moving and getattr(each, "device", each) != device:
                refuse(name, owner, f", and {path} would stay behind")

    for name, tensor in tensors.items():
        if tensor.device != device:
            if moves_itself(tensor):
                refuse(name, tensor, "")
            # A subclass may also catch `to` in its `__torch_function__`.
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                check_leaves_nothing(name, tensor, [(name, tensor)])
    for name, each in module.named_modules():
        usual = torch.nn.RNNBase if isinstance(each, torch.nn.RNNBase) else torch.nn.Module
        if _overrides(each, usual, "_apply", *_MOVES):
            check_leaves_nothing(name, each, each.named_modules(prefix=name))


def moves_itself(tensor: torch.Tensor) -> bool:
    """Its own `to` may do anything; bitsandbytes' quantizes. A wrapper says what it consists of."""
    return _overrides(tensor, torch.Tensor, *_MOVES) and not is_wrapper(tensor)


def _overrides(instance: object, base: type, *methods: str) -> bool:
    # transformers and diffusers wrap torch's methods, to check the arguments.
    return any(inspect.unwrap(getattr(type(instance), name)) is not getattr(base, name) for name in methods)


def aliases_of(module: torch.nn.Module, named: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors among the attributes that share a torch storage, or bytes, with a named one."""
    known = {id(tensor) for tensor in named.values()}
    others = [
        (tensor, source_of(name, tensor))
        for name, tensor in held_by([*named.items(), *module.named_modules()], torch.Tensor)
        if id(tensor) not in known and has_bytes(tensor)
    ]
    sources = [source for _, source in others] + [source_of(name, tensor) for name, tensor in named.items()]
    groups = overlap_groups(
        {index: source.extent for index, source in enumerate(sources) if source.extent.nbytes}
    )
    links = [{sources[index].storage_id for index in group} for group in groups]
    moving = {source.storage_id for source in sources[len(others) :]}
    while linked := [link for link in links if link & moving and link - moving]:
        moving.update(*linked)

    aliases: dict[str, torch.Tensor] = {}
    for tensor, source in others:
        if source.storage_id in moving:
            check_values_are_bytes(source.name, tensor)
            # Paths may print alike, so each gets a number.
            aliases[f"{source.name} (attribute {len(aliases)})"] = tensor
    return aliases


def growing_buffers(module: torch.nn.Module) -> set[int]:
    """The ids of the buffers that torch will resize, which it can do only in memory of its own.

    Observers start with empty buffers, which stay torch's anyway. A per-channel fake quantizer starts with
    one scale and one zero point; torch.ao and torchao each have a class of their own for it.
    """
    return {
        id(buffer)
        for each in module.modules()
        if getattr(each, "is_per_channel", None) is True
        for name, buffer in each.named_buffers(recurse=False)
        if name in ("scale", "zero_point") and buffer.numel() == 1
    }
