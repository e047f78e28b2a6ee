"""Loading a checkpoint into a torch module's live parameters and buffers.

Invariants:

- Every refusal comes before anything moves.
- A source is read as it was before the call, even where it is the module's own memory.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

import dnnl_mem as dm
from dnnl_mem.interop._casting import Load, agree, cast_on_host
from dnnl_mem.interop._contents import no_modes, source_of, span
from dnnl_mem.interop._matching import IncompatibleKeys, match
from dnnl_mem.interop._packing import Extent, overlap_groups
from dnnl_mem.interop._requirements import require_module
from dnnl_mem.interop._tensors import Importer, check_plain, layout_of, native, outside_compilation
from dnnl_mem.interop._writing import write


@outside_compilation
def load_module(
    module: torch.nn.Module,
    engine: dm.Engine,
    source: str
    | os.PathLike[str]
    | Mapping[str, dm.FileTensor | dm.TensorView | dm.typing.Array | torch.Tensor],
    *,
    strict: bool = True,
    progress: Callable[[int, int], object] | None = None,
) -> IncompatibleKeys:
    """Do `load_state_dict` into the module's parameters and persistent buffers, wherever they lie.

    `source` is what `open_safetensors` opens, or a mapping of names to file tensors, views, arrays or torch
    tensors. No address changes. Floats are cast, through at most 256 MiB of torch's memory, or less if the
    device is full. A tied weight may come under any of its names. The load follows all work on the memory and
    on torch's current stream, and blocks until it has ended. `progress(done, total)` gets the source's bytes,
    on the calling thread.

    It gives the names that are missing and those that are unexpected. These raise `InvalidArgumentError`,
    before anything moves:

    - any such name, unless `strict` is false; and a source of which no name matches;
    - another shape, a difference of type other than between floats, or tied weights that differ;
    - meta, quantized and wrapped tensors, and state that a module computes, such as `get_extra_state`'s. Its
      hooks for loading do not run, so use `load_state_dict` for these;
    - a peft adapter's file, if the active adapter is merged, has other layers or ranks, or is scaled
      otherwise than the `adapter_config.json` beside the path says.

    If a file fails half-way, `progress` raises or Ctrl-C comes, the module is left partly written.

    Examples:
        >>> model = torch.nn.Linear(2, 2)
        >>> load_module(model, attach()[0], {"bias": np.ones(2)}, strict=False)
        IncompatibleKeys(missing_keys=['weight'], unexpected_keys=[])
        >>> model.bias.tolist()
        [1.0, 1.0]
    """
    require_module(module)
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False, not {strict!r:.80}")
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be callable, not {type(progress).__name__}")
    importer = Importer(engine)
    with _opened(source) as tensors:
        path = None if isinstance(source, Mapping) else os.fspath(source)
        targets, left_over = match(module, tensors.keys(), strict, path)
        # Only in this mode may torch write to any tensor, whichever mode made it.
        with no_modes(), torch.inference_mode():
            loads = _distinct(
                [_load(name, tensors[name], target, importer) for name, target in targets.items()]
            )
            loads = _apart(_comparable([load for load in loads if load.nbytes]), importer)
            write(loads, importer, progress)
    return left_over


def _opened(source: object) -> contextlib.AbstractContextManager[Mapping[str, Any]]:
    if isinstance(source, Mapping):
        return contextlib.nullcontext(source)
    if not isinstance(source, str | os.PathLike):
        advice = "; give its state_dict()" if isinstance(source, torch.nn.Module) else ""
        raise TypeError(
            f"source must be a path or a mapping of names to tensors, not {type(source).__name__}{advice}"
        )
    return dm.open_safetensors(source)


def _load(name: str, source: Any, target: torch.Tensor, importer: Importer) -> Load:
    check_plain(name, target, "load the module with load_state_dict")
    repeats = not target.is_contiguous() and span(target) < target.nbytes
    if target.is_conj() or target.is_neg() or repeats:
        raise dm.InvalidArgumentError(
            f"{name!r} is expanded, or lazily conjugated or negated; clone it first"
        )
    if isinstance(source, dm.TensorView):
        source = _from_view(source)
    if isinstance(source, np.generic):
        source = np.asarray(source)
    if isinstance(source, dm.FileTensor | np.ndarray):
        dtype = _torch_dtype(name, source, target.dtype, importer)
    else:
        check_plain(name, source, "give a file tensor, a view, an array or a plain torch tensor")
        source, dtype = source.detach().resolve_conj().resolve_neg(), source.dtype
        # This raises if the source is in a pool that sleeps, before torch reads it.
        importer.view(name, source)
    if tuple(source.shape) != tuple(target.shape):
        raise dm.InvalidArgumentError(
            f"{name!r} has shape {tuple(source.shape)} in the source, but {tuple(target.shape)} in the "
            "module; build that from this checkpoint's configuration"
        )
    if dtype != target.dtype and not (dtype.is_floating_point and target.is_floating_point()):
        raise dm.InvalidArgumentError(
            f"{name!r} is {dtype} in the source, but {target.dtype} in the module, and only floats are cast; "
            "convert it first"
        )
    return Load(name, source, dtype, target)


def _from_view(view: dm.TensorView) -> object:
    if view.storage.is_host_accessible:
        return np.asarray(view)
    try:
        return torch.from_dlpack(view)
    except (BufferError, ImportError, RuntimeError):
        return view.download()


def _torch_dtype(name: str, source: Any, likely: torch.dtype, importer: Importer) -> torch.dtype:
    """Without `ml_dtypes`, only its metadata tells a narrow float from an unsigned integer."""
    ours = native(source.dtype)
    for dtype in (likely, *_all_dtypes()):
        with contextlib.suppress(dm.InvalidArgumentError):
            if (found := importer.dtype(name, dtype)) == ours and found.metadata == ours.metadata:
                return dtype
    raise dm.InvalidArgumentError(f"{name!r} has {source.dtype}, which torch lacks; convert it first")


@functools.cache
def _all_dtypes() -> list[torch.dtype]:
    return [each for each in vars(torch).values() if isinstance(each, torch.dtype)]


def _distinct(loads: list[Load]) -> list[Load]:
    """One load for each tensor. Raises if the names of a tied one have different values."""
    firsts: dict[object, Load] = {}
    for load in loads:
        first = firsts.setdefault(layout_of(load.target), load)
        same = first.source is load.source or (
            isinstance(first.source, torch.Tensor)
            and isinstance(load.source, torch.Tensor)
            and layout_of(first.source) == layout_of(load.source)
        )
        if not (same or agree(first, load)):
            raise dm.InvalidArgumentError(
                f"{first.name!r} and {load.name!r} are tied in the module, but have different values in the "
                "source; untie them, or leave one out"
            )
    return list(firsts.values())


def _comparable(loads: list[Load]) -> list[Load]:
    """Where targets share bytes, cast their sources first. The transfer then refuses any that disagree."""
    if all(isinstance(load.source, dm.FileTensor) and load.dtype == load.target.dtype for load in loads):
        return loads
    groups = overlap_groups({at: _extent(load.target) for at, load in enumerate(loads)})
    shared = {at for group in groups if len(group) > 1 for at in group}
    return [
        load._replace(source=cast_on_host(load), dtype=load.target.dtype) if at in shared else load
        for at, load in enumerate(loads)
    ]


def _apart(loads: list[Load], importer: Importer) -> list[Load]:
    """Leave out what is in place already, copy what would be overwritten, and take host tensors as arrays."""
    loads = [
        load
        for load in loads
        if not (isinstance(load.source, torch.Tensor) and layout_of(load.source) == layout_of(load.target))
    ]
    if all(isinstance(load.source, dm.FileTensor) for load in loads):
        return loads
    extents = {~at: _extent(load.target) for at, load in enumerate(loads)}
    extents |= {
        at: _extent(load.source)
        for at, load in enumerate(loads)
        if not isinstance(load.source, dm.FileTensor)
    }
    overwritten = {at for group in overlap_groups(extents) if min(group) < 0 for at in group}
    apart = []
    for at, load in enumerate(loads):
        source = load.source
        if isinstance(source, torch.Tensor) and source.device.type == "cpu":
            source = importer.array(load.name, source)
        if at in overwritten:
            source = source.clone() if isinstance(source, torch.Tensor) else source.copy()
        apart.append(load._replace(source=source))
    return apart


def _extent(tensor: Any) -> Extent:
    if isinstance(tensor, torch.Tensor):
        return source_of("", tensor).extent
    return Extent("cpu", *np.lib.array_utils.byte_bounds(tensor))
