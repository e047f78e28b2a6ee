"""Having torch cast file tensors and arrays on their way into its tensors, a bounded piece at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import dnnl_mem as dm
from dnnl_mem.interop._packing import ALIGNMENT, padded
from dnnl_mem.interop._tensors import Importer, native, synchronize

# Each batch pays for starting and ending a transfer, which is about what 30 MiB cost.
_SCRATCH_BYTES = 256 << 20
_LEAST_SCRATCH_BYTES = 1 << 20
_COMPARED_BYTES = 16 << 20

Stored = dm.FileTensor | NDArray[Any]
_Key = tuple[int | slice | EllipsisType, ...]


class Load(NamedTuple):
    """One tensor of the source, with its dtype as torch has it, and where it goes."""

    name: str
    source: Any
    dtype: torch.dtype
    target: torch.Tensor

    @property
    def nbytes(self) -> int:
        return int(self.target.numel() * self.dtype.itemsize)


def load_and_cast(
    loads: Sequence[Load], scratch: torch.Tensor, importer: Importer, report: Callable[[int], object]
) -> None:
    """Load into scratch memory on the targets' one device, from which torch copies. Blocks."""
    storage = importer.view("scratch", scratch).storage
    try:
        for batch in _batches(loads, len(scratch)):
            sources = {str(offset): load.source[key] for load, key, offset in batch}
            views = {
                name: storage.view(each.dtype, each.shape, offset=int(name)) for name, each in sources.items()
            }
            storage.engine.load_safetensors(sources, into=views)
            for (load, key, offset), view in zip(batch, views.values(), strict=True):
                load.target[key].copy_(
                    scratch[offset : offset + view.nbytes].view(load.dtype).view(view.shape)
                )
            report(sum(view.nbytes for view in views.values()))
    finally:
        synchronize(scratch.device)


def agree(first: Load, second: Load) -> bool:
    """Whether two loads into one tensor would leave it with the same bits."""
    itemsize = max(first.dtype.itemsize, second.dtype.itemsize)
    return all(
        torch.equal(*(cast_on_host(load, key).reshape(-1).view(torch.uint8) for load in (first, second)))
        for key in _pieces(tuple(first.target.shape), itemsize, _COMPARED_BYTES)
    )


def cast_on_host(load: Load, key: _Key = (...,)) -> torch.Tensor:
    """A part of the source, as the target would hold it."""
    piece = load.source[key]
    if not isinstance(piece, torch.Tensor):
        array = np.asarray(piece)
        array = array.astype(native(array.dtype), "C")
        piece = torch.from_numpy(array.reshape(-1).view(np.uint8)).view(load.dtype).view(array.shape)
    return piece.to("cpu", load.target.dtype).contiguous()


def new_scratch(loads: Sequence[Load], engine: dm.Engine) -> torch.Tensor:
    """From torch, whose cache may hold all that the device has left."""
    nbytes, trimmed = min(sum(padded(load.nbytes) for load in loads), _SCRATCH_BYTES), False
    while True:
        try:
            return torch.empty(nbytes, dtype=torch.uint8, device=loads[0].target.device)
        except torch.OutOfMemoryError as error:
            if nbytes > _LEAST_SCRATCH_BYTES:
                nbytes = padded(nbytes // 4)
            elif trimmed:
                raise dm.OutOfMemoryError(f"a cast needs {nbytes} bytes of scratch memory: {error}") from None
            else:
                engine.trim()
                trimmed = True


def _batches(loads: Sequence[Load], room: int) -> Iterator[list[tuple[Load, _Key, int]]]:
    """Pieces that fit in the scratch memory together, each with its offset there."""
    batch: list[tuple[Load, _Key, int]] = []
    used = 0
    for load in loads:
        # Smaller pieces leave less of the scratch memory unused.
        for key in _pieces(tuple(load.target.shape), load.dtype.itemsize, max(room // 8, ALIGNMENT)):
            nbytes = padded(load.target[key].numel() * load.dtype.itemsize)
            if used + nbytes > room:
                yield batch
                batch, used = [], 0
            batch.append((load, key, used))
            used += nbytes
    yield batch


def _pieces(shape: tuple[int, ...], itemsize: int, most: int) -> Iterator[_Key]:
    """Indices that cut a tensor into runs of at most `most` bytes."""
    if not shape:
        yield (...,)
    elif (row := math.prod(shape[1:]) * itemsize) > most:
        yield from ((at, *key) for at in range(shape[0]) for key in _pieces(shape[1:], itemsize, most))
    elif row:
        yield from ((slice(at, at + most // row),) for at in range(0, shape[0], most // row))
