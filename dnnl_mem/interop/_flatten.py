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

import torch

import dnnl_mem as dm
from dnnl_mem.interop._contents import no_modes, saved_ids, source_of
from dnnl_mem.interop._movable import (
    aliases_of,
    check_change_of_device,
    check_values_are_bytes,
    growing_buffers,
)
from dnnl_mem.interop._moving import (
    Packed,
    arranged_in,
    as_torch_storage,
    copy_bytes,
    cuda_device,
    on_device,
    rebind,
    unsaved,
)
from dnnl_mem.interop._packing import ALIGNMENT, pack
from dnnl_mem.interop._requirements import require_engine, require_module
from dnnl_mem.interop._tensors import is_plain, outside_compilation, refuse_capture, strides_of, synchronize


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

    Tensors keep their identity, class, attributes, hooks, strides and values, and come out aligned. Those
    that shared memory or a torch storage still do, as do plain tensor attributes that alias them, also inside
    containers and other objects. They keep the storage alive. The copies follow the work on torch's current
    stream, and the call blocks until they have ended.

    On a CUDA engine, `device` and `shared` give a CUDA module, and `host` a CPU module in pinned memory.
    Gradients follow, but as with `module.to`, other tensors and an optimizer's state do not. Empty tensors
    stay in torch's memory, with an empty view. So do the scale and zero point of a per-channel fake quantizer
    that has not run, with no view; run one batch first to have them move.

    On any failure the module is unchanged. Memory that torch cannot use raises `UnsupportedError`, and these
    raise `InvalidArgumentError`:

    - meta, lazy, sparse, nested, quantized and lazily conjugated tensors, wrappers such as `DTensor`, and
      types narrower than a byte. Run a lazy module once, and flatten before sharding;
    - a change of device that a tensor or a module has code of its own for, as bitsandbytes' parameters do.
      Call `module.to` first.

    Examples:
        >>> model = torch.nn.Linear(4, 2)
        >>> storage, views = flatten_module(model, attach()[0])
        >>> views["weight"].data_handle == model.weight.data_ptr()
        True
    """
    require_module(module)
    require_engine(engine)
    null = engine.allocate(0, kind, pool=pool, shareable=shareable)
    named = dict(module.named_parameters(remove_duplicate=False))
    named.update(module.named_buffers(remove_duplicate=False))
    if not named:
        return null, {}

    with no_modes():
        for name, tensor in named.items():
            _check(name, tensor, null)
        tensors = named | aliases_of(module, named)
        # One name for each tensor that moves into the storage. The others only move to its device.
        growing = growing_buffers(module)
        names = {id(t): name for name, t in tensors.items() if t.numel() and id(t) not in growing}
        data = {name: tensors[name] for name in names.values()}
        cuda = cuda_device(null)
        if cuda is not None:
            refuse_capture(cuda)
            data |= _packed_for_cudnn(module, data, cuda)
        sources = [source_of(name, tensor) for name, tensor in data.items()]
        arrangement = pack(sources)

        tag = type(module).__name__
        storage = engine.allocate(
            arrangement.nbytes, kind, alignment=ALIGNMENT, pool=pool, shareable=shareable, tag=tag
        )
        moving = [tensors[name] for name in data]
        packed = Packed(moving, sources, arrangement)
        storage.keep_during_sleep(unsaved(packed, saved_ids(module), storage.data_handle).copy)
        engine.service_stream.fill(storage, 0)
        target = as_torch_storage(storage)
        check_change_of_device(module, tensors, target.device)
        copy_bytes(engine, [(storage, target, packed._replace(tensors=list(data.values())))])

        replacements = dict(zip(moving, arranged_in(target, packed), strict=True))
        offsets = dict(zip(map(id, moving), arrangement.offsets, strict=True))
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
                replacements[tensor] = on_device(target.device, tensor)
        # The old memory may belong to other streams, which reuse it as soon as it is dropped.
        synchronize(target.device)
        rebind(replacements)
    return storage, views


def _check(name: str, tensor: torch.Tensor, null: dm.MemoryStorage) -> None:
    if not is_plain(tensor):
        raise dm.InvalidArgumentError(
            f"{name} is not a plain dense tensor with data; materialize it before flattening the module"
        )
    check_values_are_bytes(name, tensor)
    try:
        null.view(tensor.dtype)
    except dm.InvalidArgumentError as error:
        raise dm.InvalidArgumentError(f"{name} cannot be flattened: {error}") from None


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
