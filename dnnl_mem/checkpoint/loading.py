"""Reading file tensors and arrays into new memory or into views.

Invariants:

- Every refusal, that of a file which has already changed too, comes before anything moves.
- Each file's tensors are read in the order of their offsets, whatever the order of their names.
- An array is read as it was before the call, even where it is among the views.
- An exception's traceback keeps no new memory: only lists that are cleared refer to it.
"""

from __future__ import annotations

import contextlib
import os
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from dnnl_mem.checkpoint import ties
from dnnl_mem.checkpoint.faults import show
from dnnl_mem.checkpoint.source import ArraySource, Source, check_files
from dnnl_mem.checkpoint.tensors import FileTensor, open_safetensors
from dnnl_mem.core.handles import Operand
from dnnl_mem.core.state import Core, core_of
from dnnl_mem.drivers.base import Direction
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.layout import dtypes, host
from dnnl_mem.layout.geometry import Shape
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.pools import reclaiming
from dnnl_mem.runtime import access
from dnnl_mem.runtime.queue import Queue
from dnnl_mem.transfer.cutter import cut
from dnnl_mem.transfer.ends import end_of, host_array
from dnnl_mem.transfer.scheduler import SMALLEST_BUFFER, running_total

_View = TypeVar("_View", bound=Operand)
_Tensors = str | os.PathLike[str] | Mapping[str, FileTensor | Array]
_Progress = Callable[[int, int], object] | None
_Source = Source | ArraySource
_Pass = tuple[Collection[_Source], Collection[Region]]


def load(
    core: Core,
    queue: Queue,
    path: _Tensors,
    empty: Callable[[str, int, DTypeLike, Shape], _View],
    progress: _Progress,
) -> dict[str, _View]:
    """Read each tensor into `empty(name, nbytes, dtype, shape)`, memory allocated on `queue`. Blocks."""
    access.check_can_wait(queue, "load a checkpoint on it")
    views: dict[str, _View] = {}
    regions: list[Region] = []

    def allocate() -> None:
        for name, tensor in tensors.items():
            views[name] = empty(name, tensor.nbytes, dtypes.native(tensor.dtype), tensor.shape)
            regions.append(views[name]._region)

    try:
        with _opened(path, progress) as found:
            tensors = _in_file_order(found, names := list(found))
            check_files(tensors.values())
            # During the transfer these driver calls would hold up the chunks. Beside a busy thread, each one
            # that gave up the GIL would wait a switch interval for it.
            core.driver.keep_gil(allocate)
            _move(core, queue, regions, [(tensors.values(), regions)], progress)
            check_files(tensors.values())
        return {name: views[name] for name in names}
    except BaseException:
        views.clear()
        raise
    finally:
        regions.clear()


def load_into(
    core: Core, queue: Queue | None, path: _Tensors, into: Mapping[str, _View], progress: _Progress
) -> dict[str, _View]:
    """Read the tensors that `into` names into its views, after the work on them and on `queue`. Blocks."""
    if not isinstance(into, Mapping):
        raise TypeError(f"into must be a mapping of names to views, not {type(into).__name__}")
    views = dict(into)
    with _opened(path, progress) as found:
        if missing := [name for name in views if name not in found]:
            raise InvalidArgumentError(
                f"the checkpoint has no tensor for {show(missing)}; leave those out of `into`, or load from "
                "a mapping that gives them one"
            )
        tensors = _in_file_order(found, views)
        parts = [
            ties.Part(name, tensor, _destination(core, name, views[name], tensor))
            for name, tensor in tensors.items()
        ]
        passes = [
            ([part.source for part in each], [part.region for part in each])
            for each in ties.reconcile(_apart(parts))
        ]
        check_files(tensors.values())
        _move(core, queue, [part.region for part in parts], passes, progress)
        check_files(tensors.values())
    return views


def _opened(
    path: _Tensors, progress: _Progress
) -> contextlib.AbstractContextManager[Mapping[str, FileTensor | Array]]:
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be callable, not {type(progress).__name__}")
    if isinstance(path, Mapping):
        return contextlib.nullcontext(path)
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            f"path must be a path or a mapping of names to file tensors or arrays, not {type(path).__name__}"
        )
    return open_safetensors(path)


def _in_file_order(found: Mapping[str, FileTensor | Array], names: Iterable[str]) -> dict[str, _Source]:
    files: dict[object, int] = {}

    def position(item: tuple[str, _Source]) -> tuple[int, int]:
        return files.setdefault(item[1].reader, len(files)), item[1].address

    return dict(sorted(((name, _source(found, name)) for name in names), key=position))


def _source(tensors: Mapping[str, FileTensor | Array], name: str) -> _Source:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a string, not {type(name).__name__}")
    if isinstance(tensor := tensors[name], FileTensor):
        return tensor._source
    if not isinstance(tensor, np.ndarray):
        raise TypeError(
            f"{show(name)} must be a tensor from open_safetensors or a NumPy array, not "
            f"{type(tensor).__name__}; a view goes by stream.copy()"
        )
    if tensor.itemsize > SMALLEST_BUFFER:
        raise InvalidArgumentError(f"the elements of {show(name)} are too large to load; upload() it")
    return ArraySource(host.as_array(tensor, show(name))[0])


def _apart(parts: list[ties.Part]) -> list[ties.Part]:
    """The same, with a copy in place of each array that the load may write to."""
    extents = sorted(part.region.extent() for part in parts if part.region.lease.origin.host_accessible)
    reaches = list(accumulate((end for _, end in extents), max))

    def apart(part: ties.Part) -> ties.Part:
        if isinstance(part.source, ArraySource):
            low, high = np.lib.array_utils.byte_bounds(array := part.source.array)
            if (before := bisect_left(extents, (high,))) and reaches[before - 1] > low:
                copy = access.on_host(None, [host_array(array)], 0, None, reclaiming, array.copy)
                return part._replace(source=ArraySource(copy))
        return part

    return list(map(apart, parts)) if extents else parts


def _destination(core: Core, name: str, view: object, tensor: _Source) -> Region:
    if not (isinstance(view, Operand) and view._typed):
        raise TypeError(
            f"into[{show(name)}] must be a TensorView, not {type(view).__name__}; "
            "make one with storage.view() or engine.from_dlpack()"
        )
    region = view._region
    owner = core_of(region.lease)
    action = f"load {show(name)} into"
    if owner is not core:
        raise InvalidArgumentError(
            f"cannot {action} a view of another engine (on {owner.driver.info.name}); load with that engine"
        )
    access.check(region, True, action)
    if region.shape != tensor.shape:
        raise InvalidArgumentError(
            f"cannot {action} shape {region.shape}: it has shape {tensor.shape}; slice one side, or "
            "reshape or transpose the view"
        )
    try:
        dtypes.require_same(region.dtype, tensor.dtype)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"cannot {action} its view: {error}") from None
    if not region.dtype.isnative:
        raise InvalidArgumentError(f"cannot {action} {region.dtype}: give a view in native byte order")
    return region


def _move(
    core: Core, queue: Queue | None, regions: list[Region], passes: Sequence[_Pass], progress: _Progress
) -> None:
    total = sum(source.nbytes for sources, _ in passes for source in sources)
    report = running_total(progress, total)
    direction = None if all(map(_is_read_in_place, regions)) else Direction.HOST_TO_DEVICE

    def read() -> None:
        for sources, targets in passes:
            ends = [end_of(region, _is_read_in_place(region)) for region in targets]
            core.router.scheduler.run(
                partial(cut, zip(ends, sources, strict=True)),
                # The number of workers goes by the bytes that are read, which for a thin slice are far more.
                sum(source.total_cost() for source in sources),
                direction,
                regions,
                report,
                from_disk=partial(any, (source.is_uncached() for source in sources)),
                in_order=any(source.needs_order() for source in sources),
            )

    arrays = [
        host_array(each.array) for sources, _ in passes for each in sources if isinstance(each, ArraySource)
    ]
    access.on_host(queue, [*regions, *arrays] if arrays else regions, len(regions), None, read)
    if not total:
        report(0)


def _is_read_in_place(region: Region) -> bool:
    """On a discrete device, shared memory goes by a copy, which leaves it where it will be used."""
    origin = region.lease.origin
    return not origin.on_device or (origin.maps_directly and origin.context.driver.info.integrated)
