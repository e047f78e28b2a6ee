"""Copying torch tensors into a storage of ours, and rebinding them to it."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

import dnnl_mem as dm
from dnnl_mem.interop._packing import Arrangement, Range, Source, subtract
from dnnl_mem.interop._tensors import bytes_in

_DLPACK_CUDA = 2
_DLPACK_DEFAULT_STREAM = 1


class Packed(NamedTuple):
    """Tensors, where they lie now, and the places that they take in one new storage."""

    tensors: list[torch.Tensor]
    sources: list[Source]
    arrangement: Arrangement

    @property
    def nbytes(self) -> int:
        """Without the padding between torch storages."""
        return sum(part.stop - part.start for part in self.arrangement.storages.values())


Move = tuple[dm.MemoryStorage, torch.UntypedStorage, Packed]
"""A new storage, the same memory as torch has it, and what goes there."""


def cuda_device(storage: dm.MemoryStorage) -> torch.device | None:
    """The CUDA device that the module ends up on, if it does."""
    engine = storage.engine
    if engine.info.backend == "cuda" and storage.kind != "host" and torch.version.cuda:
        return torch.device("cuda", engine.native.device)
    return None


def as_torch_storage(storage: dm.MemoryStorage, stream: dm.Stream | None = None) -> torch.UntypedStorage:
    """The export is ordered on `stream`, which then counts among its users; by default, on torch's."""
    cuda, number, device = cuda_device(storage), None, None
    if cuda is not None:
        # Left to itself, torch takes shared memory for the CPU's.
        device = _DLPACK_CUDA, cuda.index
        number = torch.cuda.current_stream(cuda).cuda_stream or _DLPACK_DEFAULT_STREAM
    if stream is not None and storage.kind == "device":
        number = stream.native
    try:
        exported = storage if number is None else storage.__dlpack__(stream=number, dl_device=device)
        return torch.from_dlpack(exported).untyped_storage()
    except (BufferError, ImportError, RuntimeError) as error:
        raise dm.UnsupportedError(
            f"torch {torch.__version__} cannot use {storage.kind} memory on {storage.engine.info.name}; "
            'pass an engine on one of its devices, or to flatten_module, kind="host"'
        ) from error


def copy_bytes(engine: dm.Engine, moves: Iterable[Move]) -> None:
    """Copy bytes, not elements: the old ones may be misaligned, or of a type that torch cannot copy."""
    arrays: dict[str, Any] = {}
    views = {}
    for storage, target, (tensors, sources, arrangement) in moves:
        for index, extent, offset in arrangement.moves:
            old = bytes_in(tensors[index].untyped_storage(), extent.start, extent.nbytes)
            if old.device.type == "cpu":
                name = f"{sources[index].name} ({len(arrays)})"
                arrays[name], views[name] = (
                    np.from_dlpack(old),
                    storage.view("u1", (extent.nbytes,), offset=offset),
                )
            else:
                bytes_in(target, target.data_ptr() + offset, extent.nbytes).copy_(old)
    engine.load_safetensors(arrays, into=views)


def unsaved(packed: Packed, saved: Container[int], address: int) -> list[Range]:
    """The new addresses that no checkpoint restores, such as the zeros that cuDNN reads as biases."""
    tensors, sources, arrangement = packed
    placed = zip(tensors, sources, arrangement.offsets, strict=True)
    offsets = subtract(
        [(offset, offset + extent.nbytes) for _, extent, offset in arrangement.moves],
        [(at, at + source.extent.nbytes) for tensor, source, at in placed if id(tensor) in saved],
    )
    return [(address + start, address + end) for start, end in offsets]


def arranged_in(target: torch.UntypedStorage, packed: Packed) -> list[torch.Tensor]:
    """A tensor like each of these, at its new place."""
    tensors, sources, arrangement = packed
    parts = {key: target[part] for key, part in arrangement.storages.items()}
    return [
        over(parts[source.storage_id], offset - arrangement.storages[source.storage_id].start, tensor)
        for tensor, source, offset in zip(tensors, sources, arrangement.offsets, strict=True)
    ]


def over(storage: torch.UntypedStorage, offset: int, like: torch.Tensor) -> torch.Tensor:
    # Rebinding would pass on whether the replacement was made in inference mode.
    with torch.inference_mode(like.is_inference()):
        tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
        tensor.set_(storage, offset // like.itemsize, like.shape, like.stride())
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def on_device(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(tensor.is_inference()):
        return tensor.data.to(device)


def rebind(replacements: dict[torch.Tensor, torch.Tensor]) -> None:
    with contextlib.ExitStack() as undo:
        for tensor, replacement in replacements.items():
            undo.callback(setattr, tensor, "data", on_device(tensor.device, tensor))
            tensor.data = replacement
        undo.pop_all()
