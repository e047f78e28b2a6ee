"""Writing the values of a checked load into torch's tensors.

Invariants:

- A tensor's bytes are written where they lie. It is never rebound, so graphs, optimizers and views stay good.
- What needs no cast and comes from a file or the host moves in one transfer for each device. torch copies the
  rest, after that transfer has waited for all work on it.
- Whatever can be refused is, before the first byte moves.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import dnnl_mem as dm
from dnnl_mem.interop._casting import Load, load_and_cast, new_scratch
from dnnl_mem.interop._tensors import Importer, synchronize


class _Tally:
    """Adds up the bytes of several transfers for the user's `progress`."""

    def __init__(self, progress: Callable[[int, int], object] | None, total: int) -> None:
        self._progress, self._done, self._total = progress, 0, total

    def add(self, nbytes: int) -> None:
        self._done += nbytes
        if self._progress is not None and nbytes:
            self._progress(self._done, self._total)

    def follower(self) -> Callable[[int, int], None]:
        """The `progress` of the next transfer."""
        before = self._done
        return lambda done, _: self.add(before + done - self._done)


class _Transfers:
    """One `load_safetensors` for each engine."""

    def __init__(self) -> None:
        self._sources: dict[str, Any] = {}
        self._views: dict[dm.Engine, dict[str, dm.TensorView]] = {}

    def add(self, name: str, view: dm.TensorView, source: object) -> None:
        self._sources[name] = source
        self._views.setdefault(view.storage.engine, {})[name] = view

    def await_work_on(self, name: str, view: dm.TensorView) -> None:
        """An empty part of the view joins the transfer, which then waits for all work on it."""
        self.add(name, view[None][:0], np.empty((0, *view.shape), view.dtype))

    def run(self, tally: _Tally) -> None:
        for engine, views in self._views.items():
            engine.load_safetensors(self._sources, into=views, progress=tally.follower())


def write(loads: list[Load], importer: Importer, progress: Callable[[int, int], object] | None) -> None:
    """Each source is a file tensor, an array, or a torch tensor on a device. Blocks."""
    transfers, tally = _Transfers(), _Tally(progress, sum(load.nbytes for load in loads))
    from_devices: list[Load] = []
    casts: dict[tuple[torch.device, dm.Engine], list[Load]] = {}
    for load in loads:
        view = importer.view(load.name, load.target)
        if isinstance(load.source, torch.Tensor):
            from_devices.append(load)
            transfers.await_work_on(f"the source of {load.name}", importer.view(load.name, load.source))
        elif load.dtype != load.target.dtype:
            casts.setdefault((load.target.device, view.storage.engine), []).append(load)
        else:
            transfers.add(load.name, view, load.source)
            continue
        _check_for_torch(load, view)
        transfers.await_work_on(load.name, view)
    scratches = [new_scratch(each, engine) for (_, engine), each in casts.items()]

    # A backward pass that has saved the old values now raises, as it does after `load_state_dict`.
    for load in loads:
        if not load.target.is_inference():
            torch.autograd.graph.increment_version(load.target)
    transfers.run(tally)
    for each, scratch in zip(casts.values(), scratches, strict=True):
        load_and_cast(each, scratch, importer, tally.add)
    for load in from_devices:
        load.target.copy_(load.source)
        tally.add(load.nbytes)
    for device in dict.fromkeys(load.target.device for load in from_devices):
        synchronize(device)


def _check_for_torch(load: Load, view: dm.TensorView) -> None:
    """Raise what a transfer would: for an open map, and for a file that has been closed or changed."""
    if view.storage.engine.map_manager.mappings():
        view.view(f"V{view.dtype.itemsize}").map().unmap()
    if isinstance(load.source, dm.FileTensor):
        np.asarray(load.source[None][:0])
