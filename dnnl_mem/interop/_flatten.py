"""Moving a torch module's weights into one storage.

Invariants:

- The module either works as before, or is refused and left unchanged. Whatever can fail comes before
  the first tensor is rebound, and an interrupted rebinding is undone.
- A tensor is rebound, never replaced, so its class, attributes, hooks and optimizer stay with it.
- No mode of the caller's, and no subclass's `__torch_function__`, sees or changes the work.
- Tensors that shared bytes still do, whether or not they shared a torch storage.
- Tensors share a torch storage exactly if they did. Serializers find ties that way, and cuDNN needs it.
- Each tensor is aligned for its dtype, wherever it lay before.
- Every byte that moves is either restored by a checkpoint, or kept by a discarding sleep.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
from collections.abc import Iterable
from typing import NoReturn

import numpy as np
import torch

import dnnl_mem as dm
from dnnl_mem.interop._contents import has_bytes, held_by, no_modes, saved_tensors, source_of
from dnnl_mem.interop._packing import ALIGNMENT, Arrangement, Range, Source, overlap_groups, pack, subtract
from dnnl_mem.interop._requirements import require_engine
from dnnl_mem.interop._tensors import (
    bytes_in,
    is_plain,
    outside_compilation,
    refuse_capture,
    strides_of,
    synchronize,
)

_DLPACK_CUDA = 2
_DLPACK_DEFAULT_STREAM = 1
_MOVES = ("to", "cuda", "cpu")


@outside_compilation
def flatten_module(
    module: torch.nn.Module,
    engine: dm.Engine,
    kind: str = "device",
    *,
    pool: dm.Pool | None = None,
    shareable: bool = False,
) -> tuple[dm.MemoryStorage, dict[str, dm.TensorView]]:
    """Move a module's parameters and buffers into one new storage; return it, and a view for each name.

    Tensors keep their identity, class, strides and values. Those that shared memory still do, as do plain
    tensor attributes that alias them. They keep the storage alive. The copies follow the work on torch's
    current stream, and the call blocks until they have ended. What `state_dict()` lacks survives the pool's
    `sleep(keep=False)`.

    A tensor that is not dense, or has no data, raises `InvalidArgumentError`. So does a change of device that
    a tensor or a module has code of its own for: call `module.to` first. Memory that torch cannot use raises
    `UnsupportedError`. On any failure the module is unchanged.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a Module, not {type(module).__name__}")
    require_engine(engine)
    null = engine.allocate(0, kind, pool=pool, shareable=shareable)
    named = dict(module.named_parameters(remove_duplicate=False))
    named.update(module.named_buffers(remove_duplicate=False))
    if not named:
        return null, {}

    with no_modes():
        for name, tensor in named.items():
            _check(name, tensor, null)
        tensors = named | _aliases(module, named)
        # One name for each tensor that moves into the storage. The others only move to its device.
        growing = _growing_buffers(module)
        names = {id(t): name for name, t in tensors.items() if t.numel() and id(t) not in growing}
        data = {name: tensors[name] for name in names.values()}
        cuda = _cuda_device(null)
        if cuda is not None:
            refuse_capture(cuda)
            data |= _packed_for_cudnn(module, data, cuda)
        sources = [source_of(name, tensor) for name, tensor in data.items()]
        arrangement = pack(sources)

        tag = type(module).__name__
        storage = engine.allocate(
            arrangement.nbytes, kind, alignment=ALIGNMENT, pool=pool, shareable=shareable, tag=tag
        )
        storage.keep_during_sleep(_unsaved(module, tensors, sources, arrangement, storage.data_handle).copy)
        engine.service_stream.fill(storage, 0)
        target = _as_torch_storage(storage, cuda)
        _check_change_of_device(module, tensors, target.device)
        _copy(list(data.values()), sources, arrangement, storage, target)

        parts = {key: target[part] for key, part in arrangement.storages.items()}
        offsets, replacements = {}, {}
        for source, offset in zip(sources, arrangement.offsets, strict=True):
            tensor, key = tensors[source.name], source.storage_id
            offsets[id(tensor)] = offset
            replacements[tensor] = _over(parts[key], offset - arrangement.storages[key].start, tensor)
        views = {
            name: storage.view(
                tensor.dtype, tensor.shape, strides=strides_of(tensor), offset=offsets.get(id(tensor), 0)
            )
            for name, tensor in named.items()
            if id(tensor) not in growing
        }
        gradients = [t.grad for t in tensors.values() if t.is_leaf and t.grad is not None]
        for tensor in [*tensors.values(), *gradients]:
            if tensor not in replacements:
                replacements[tensor] = _on_device(target.device, tensor)
        # The old memory may belong to other streams, which reuse it as soon as it is dropped.
        synchronize(target.device)
        _rebind(replacements)
    return storage, views


def _check(name: str, tensor: torch.Tensor, null: dm.MemoryStorage) -> None:
    if not is_plain(tensor):
        raise dm.InvalidArgumentError(
            f"{name} is not a plain dense tensor with data; materialize it before flattening the module"
        )
    _check_values_are_bytes(name, tensor)
    try:
        null.view(tensor.dtype)
    except dm.InvalidArgumentError as error:
        raise dm.InvalidArgumentError(f"{name} cannot be flattened: {error}") from None


def _check_values_are_bytes(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_conj() or tensor.is_neg():
        raise dm.InvalidArgumentError(
            f"{name} is lazily conjugated or negated; call resolve_conj() and resolve_neg() on it before "
            "flattening the module"
        )


def _check_change_of_device(
    module: torch.nn.Module, tensors: dict[str, torch.Tensor], device: torch.device
) -> None:
    """Refuse if `module.to` would run the module's own code. We do not run that, since we cannot undo it."""
    if all(tensor.device == device for tensor in tensors.values()):
        return
    moving = {id(tensor) for tensor in tensors.values()}

    def refuse(name: str, owner: object, reason: str) -> NoReturn:
        raise dm.InvalidArgumentError(
            f"{name or 'the module'} is a {type(owner).__name__}, which has its own way to move to {device}"
            f"{reason}; call module.to({str(device)!r}) first, and then flatten it"
        )

    def check_leaves_nothing(name: str, owner: object, holders: Iterable[tuple[str, object]]) -> None:
        for path, each in held_by(holders, (torch.Tensor, torch.device)):
            if id(each) not in moving and getattr(each, "device", each) != device:
                refuse(name, owner, f", and {path} would stay behind")

    for name, tensor in tensors.items():
        if tensor.device != device:
            # Such a method may do anything. That of bitsandbytes quantizes the tensor.
            if _overrides(tensor, torch.Tensor, *_MOVES):
                refuse(name, tensor, "")
            # A subclass may also catch `to` in its `__torch_function__`.
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                check_leaves_nothing(name, tensor, [(name, tensor)])
    for name, each in module.named_modules():
        usual = torch.nn.RNNBase if isinstance(each, torch.nn.RNNBase) else torch.nn.Module
        if _overrides(each, usual, "_apply", *_MOVES):
            check_leaves_nothing(name, each, each.named_modules(prefix=name))


def _overrides(instance: object, base: type, *methods: str) -> bool:
    # transformers and diffusers wrap torch's methods, to check the arguments.
    return any(inspect.unwrap(getattr(type(instance), name)) is not getattr(base, name) for name in methods)


def _unsaved(
    module: torch.nn.Module,
    tensors: dict[str, torch.Tensor],
    sources: list[Source],
    arrangement: Arrangement,
    address: int,
) -> list[Range]:
    """The new addresses that no checkpoint restores, such as the zeros that cuDNN reads as biases."""
    saved = {id(tensor) for tensor in saved_tensors(list(module.modules()))}
    placed = zip(sources, arrangement.offsets, strict=True)
    offsets = subtract(
        [(offset, offset + extent.nbytes) for _, extent, offset in arrangement.moves],
        [(at, at + source.extent.nbytes) for source, at in placed if id(tensors[source.name]) in saved],
    )
    return [(address + start, address + end) for start, end in offsets]


def _aliases(module: torch.nn.Module, named: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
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
            _check_values_are_bytes(source.name, tensor)
            # Paths may print alike, so each gets a number.
            aliases[f"{source.name} (attribute {len(aliases)})"] = tensor
    return aliases


def _growing_buffers(module: torch.nn.Module) -> set[int]:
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


def _cuda_device(storage: dm.MemoryStorage) -> torch.device | None:
    """The CUDA device that the module ends up on, if it does."""
    engine = storage.engine
    if engine.info.backend == "cuda" and storage.kind != "host" and torch.version.cuda:
        return torch.device("cuda", engine.native.device)
    return None


def _packed_for_cudnn(
    module: torch.nn.Module, data: dict[str, torch.Tensor], device: torch.device
) -> dict[str, torch.Tensor]:
    """Copies of the weights of RNNs that come from another device, packed as `module.to` would pack them."""
    names = {id(tensor): name for name, tensor in data.items()}
    users = collections.Counter(tensor.untyped_storage()._cdata for tensor in data.values())
    packed: dict[str, torch.Tensor] = {}
    for rnn in module.modules():
        if not isinstance(rnn, torch.nn.RNNBase):
            continue
        weights = [rnn._parameters.get(name) for name in rnn._flat_weights_names]
        if not all(id(w) in names and w.device != device and w.is_contiguous() for w in weights):
            continue
        # Packing would cut a tie to a tensor outside the RNN.
        own = collections.Counter(weight.untyped_storage()._cdata for weight in weights)
        if all(users[key] == count for key, count in own.items()):
            twin = object.__new__(torch.nn.RNNBase)
            vars(twin).update(vars(rnn), _flat_weights=[weight.detach().to(device) for weight in weights])
            twin.flatten_parameters()
            packed |= {names[id(old)]: new for old, new in zip(weights, twin._flat_weights, strict=True)}
    return packed


def _as_torch_storage(storage: dm.MemoryStorage, cuda: torch.device | None) -> torch.UntypedStorage:
    try:
        if cuda is None:
            return torch.from_dlpack(storage).untyped_storage()
        # Left to itself, torch takes shared memory for the CPU's.
        stream = torch.cuda.current_stream(cuda).cuda_stream or _DLPACK_DEFAULT_STREAM
        capsule = storage.__dlpack__(stream=stream, dl_device=(_DLPACK_CUDA, cuda.index))
        return torch.from_dlpack(capsule).untyped_storage()
    except (BufferError, ImportError, RuntimeError) as error:
        raise dm.UnsupportedError(
            f"torch {torch.__version__} cannot use {storage.kind} memory on {storage.engine.info.name}; "
            'pass kind="host", or an engine on one of its devices'
        ) from error


def _copy(
    tensors: list[torch.Tensor],
    sources: list[Source],
    arrangement: Arrangement,
    storage: dm.MemoryStorage,
    target: torch.UntypedStorage,
) -> None:
    """Copy bytes, not elements: the old ones may be misaligned, or of a type that torch cannot copy."""
    arrays, views = {}, {}
    for number, (index, extent, offset) in enumerate(arrangement.moves):
        old = bytes_in(tensors[index].untyped_storage(), extent.start, extent.nbytes)
        if old.device.type == "cpu":
            name = f"{sources[index].name} ({number})"
            arrays[name], views[name] = (
                np.from_dlpack(old),
                storage.view("u1", (extent.nbytes,), offset=offset),
            )
        else:
            bytes_in(target, target.data_ptr() + offset, extent.nbytes).copy_(old)
    storage.engine.load_safetensors(arrays, into=views)


def _over(storage: torch.UntypedStorage, offset: int, like: torch.Tensor) -> torch.Tensor:
    # Rebinding would pass on whether the replacement was made in inference mode.
    with torch.inference_mode(like.is_inference()):
        tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
        return tensor.set_(storage, offset // like.itemsize, like.shape, like.stride())


def _on_device(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(tensor.is_inference()):
        return tensor.data.to(device)


def _rebind(replacements: dict[torch.Tensor, torch.Tensor]) -> None:
    with contextlib.ExitStack() as undo:
        for tensor, replacement in replacements.items():
            undo.callback(setattr, tensor, "data", _on_device(tensor.device, tensor))
            tensor.data = replacement
        undo.pop_all()
