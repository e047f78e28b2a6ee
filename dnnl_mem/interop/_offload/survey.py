"""Finding a module's blocks, and which of its tensors may be streamed. This changes nothing.

Invariants:

- A parameter may be streamed only if one block alone has it, only as a parameter, and with bytes of its own.
- Buffers stay resident, since kernels such as batch normalization update them and leave no trace.
- So does the module's first parameter, from which frameworks take the model's device.
- A submodule that has a `weight` is one layer. So an adapter lies where its base does, and can be merged.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from types import SimpleNamespace
from typing import NamedTuple

import torch

import dnnl_mem as dm
from dnnl_mem.interop._contents import held_by, is_wrapper, source_of
from dnnl_mem.interop._movable import aliases_of, check_change_of_device, growing_buffers, moves_itself
from dnnl_mem.interop._offload.wrappers import inner_tensors
from dnnl_mem.interop._packing import overlap_groups
from dnnl_mem.interop._tensors import is_plain

# A member of a list that is this many times smaller than the largest is no block by default. It would hold a
# slot for almost no compute, and is often a table that its parent reads without calling it.
_NEGLIGIBLE = 16


class Weight(NamedTuple):
    """A parameter, each module and name that it is registered under, and the tensors that hold its bytes."""

    parameter: torch.Tensor
    places: list[tuple[torch.nn.Module, str]]
    tensors: dict[str, torch.Tensor]


Layer = list[Weight]


class _Place(NamedTuple):
    parameter: torch.Tensor
    owner: torch.nn.Module
    name: str
    block: int | None
    layer: int


class Survey:
    """Each of a module's tensors is in one of `layers`, `fixed`, `left_to_torch` and `wrappers`."""

    blocks: list[torch.nn.Module]
    layers: list[list[Layer]]
    """For each block, what may be streamed."""
    fixed: dict[str, torch.Tensor]
    """What stays resident in our memory."""
    left_to_torch: dict[str, torch.Tensor]
    """What stays resident in torch's memory, since it is more than its bytes, or torch will reallocate it."""
    wrappers: dict[str, torch.Tensor]

    def __init__(self, module: torch.nn.Module, paths: Collection[str] | None) -> None:
        """The blocks are the submodules at `paths`, or by default the members of the outermost lists."""
        self.module = module
        found = _default_blocks(module) if paths is None else _at(module, paths)
        self.blocks = list({id(block): block for block in found}.values())
        named = dict([*module.named_parameters(), *module.named_buffers()])
        self.wrappers = {name: tensor for name, tensor in named.items() if is_wrapper(tensor)}
        inner = {id(tensor): inner_tensors(name, tensor) for name, tensor in named.items()}
        tensors = {name: tensor for each in inner.values() for name, tensor in each.items()}
        unfit = _reallocated_by_torch(module) | {id(each) for each in tensors.values() if not _is_bytes(each)}
        self.left_to_torch = {name: tensor for name, tensor in tensors.items() if id(tensor) in unfit}
        ours = {name: tensor for name, tensor in tensors.items() if id(tensor) not in unfit}
        ours |= {name: tensor for name, tensor in aliases_of(module, ours).items() if tensor.numel()}

        unshared = {name for group in sharing_bytes(ours) if len(group) == 1 for name in group}
        self.layers = self._streamable(inner, unshared)
        streamable = tensors_in(chain(*self.layers))
        distinct = {id(tensor): name for name, tensor in ours.items() if name not in streamable}
        self.fixed = {name: ours[name] for name in distinct.values()}

    def ours(self) -> dict[str, torch.Tensor]:
        """All the tensors that we place."""
        return self.fixed | tensors_in(chain(*self.layers))

    def check(self, device: torch.device) -> None:
        """Raise if the module cannot be moved to the device."""
        for name, tensor in self.left_to_torch.items():
            if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise dm.InvalidArgumentError(
                    f"{name} has no data; load the whole model on the CPU, with no device_map, and run a "
                    "lazy module once, before offloading it"
                )
        for name, parameter in self.module.named_parameters():
            if not isinstance(parameter, torch.nn.Parameter):
                raise dm.InvalidArgumentError(
                    f"{name} is a {type(parameter).__name__}, not a Parameter; a module cannot be offloaded "
                    "under functional_call"
                )
        check_change_of_device(self.module, self.ours() | self.left_to_torch | self.wrappers, device)

    def _streamable(self, inner: dict[int, dict[str, torch.Tensor]], unshared: set[str]) -> list[list[Layer]]:
        """`inner` has the tensors that hold each parameter's bytes, by the parameter's id."""
        staying = [
            *islice(self.module.parameters(), 1),
            *self.module.buffers(),
            *_held_otherwise(self.blocks),
        ]
        staying_ids, found = set(map(id, staying)), defaultdict(list)
        for place in _places_in(self.module, {id(block): at for at, block in enumerate(self.blocks)}):
            found[id(place.parameter)].append(place)
        layers: list[dict[int, Layer]] = [{} for _ in self.blocks]
        fixed_layers = set()
        for key, places in found.items():
            parameter, _, _, block, layer = places[0]
            is_in_one_block = all(place.block == block for place in places)
            if (
                block is not None
                and is_in_one_block
                and key not in staying_ids
                and inner[key].keys() <= unshared
            ):
                weight = Weight(parameter, [(place.owner, place.name) for place in places], inner[key])
                layers[block].setdefault(layer, []).append(weight)
            else:
                fixed_layers |= {place.layer for place in places}
        return [[each for key, each in block.items() if key not in fixed_layers] for block in layers]


def tensors_in(layers: Iterable[Layer]) -> dict[str, torch.Tensor]:
    return {name: tensor for layer in layers for weight in layer for name, tensor in weight.tensors.items()}


def sharing_bytes(tensors: dict[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    """Group the tensors by chains of overlap."""
    names = list(tensors)
    groups = overlap_groups({at: source_of(name, tensors[name]).extent for at, name in enumerate(names)})
    return [{names[at]: tensors[names[at]] for at in sorted(group)} for group in groups]


def _places_in(
    module: torch.nn.Module, blocks: dict[int, int], block: int | None = None, layer: int | None = None
) -> Iterator[_Place]:
    """Each path to a parameter, with the outermost block and layer on it."""
    block = blocks.get(id(module)) if block is None else block
    if block is not None and layer is None and _has_weight(module):
        layer = id(module)
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield _Place(parameter, module, name, block, layer or id(parameter))
    for child in module.children():
        yield from _places_in(child, blocks, block, layer)


def _at(module: torch.nn.Module, paths: Collection[str]) -> list[torch.nn.Module]:
    """A block is known by its path, since adapters and `torch.compile` put other modules in its place."""
    return [each for path, each in module.named_modules(remove_duplicate=False) if path in paths]


def _default_blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    members = list(_members_of_lists(module))
    sizes = [
        sum(0 if torch.nn.parameter.is_lazy(each) else each.numel() for each in member.parameters())
        for member in members
    ]
    least = max(sizes, default=0) / _NEGLIGIBLE
    return [member for member, size in zip(members, sizes, strict=True) if size >= least]


def _members_of_lists(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if _computes_weight(module):
        return
    members = [each for each in module.children() if next(each.parameters(), None) is not None]
    if isinstance(module, torch.nn.ModuleList):
        is_list = len(members) > 1
    else:
        # These also hold a model's unlike parts, such as a stem, a list of stages and a head.
        is_list = isinstance(module, torch.nn.Sequential | torch.nn.ModuleDict)
        is_list = is_list and len(set(map(type, members))) < len(members)
    for member in members:
        yield from [member] if is_list else _members_of_lists(member)


def _has_weight(module: torch.nn.Module) -> bool:
    return "weight" in module._parameters or _computes_weight(module)


def _computes_weight(module: torch.nn.Module) -> bool:
    """As a layer does that has adapters or a parametrization."""
    return isinstance(getattr(type(module), "weight", None), property)


def _is_bytes(tensor: torch.Tensor) -> bool:
    is_unresolved = tensor.is_conj() or tensor.is_neg()
    return bool(is_plain(tensor) and tensor.numel() and not (is_unresolved or moves_itself(tensor)))


def _reallocated_by_torch(module: torch.nn.Module) -> set[int]:
    """An RNN packs its weights for cuDNN whenever it sees fit."""
    rnns = [each for each in module.modules() if isinstance(each, torch.nn.RNNBase)]
    return growing_buffers(module) | {id(weight) for rnn in rnns for weight in rnn.parameters()}


def _held_otherwise(blocks: list[torch.nn.Module]) -> Iterator[torch.Tensor]:
    """What the blocks would reach without looking in a module's parameters, and so miss the stand-in."""
    modules = [each for block in blocks for each in block.modules()]
    attributes = [("", SimpleNamespace(**vars(each) | {"_parameters": None})) for each in modules]
    yield from (tensor for _, tensor in held_by(attributes, torch.Tensor))
    for each in modules:
        if isinstance(each, torch.jit.ScriptModule):
            yield from each.parameters()
