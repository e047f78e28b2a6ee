"""Torch tensors as our views and as NumPy arrays. They cross as bytes, which every dtype and release can."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

import dnnl_mem as dm
from dnnl_mem.interop._contents import has_bytes, source_of

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def outside_compilation(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """As `torch.compiler.disable`, but with no import of the compiler unless that is running."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        eager = torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
        return eager(*args, **kwargs)

    return call


def check_plain(name: str, tensor: object, remedy: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise dm.InvalidArgumentError(f"{name!r} is a {type(tensor).__name__}, not a tensor; {remedy}")
    if not has_bytes(tensor) or tensor.is_quantized:
        raise dm.InvalidArgumentError(
            f"{name!r} is not a plain dense tensor with data, but a meta, lazy, sparse, quantized or wrapped "
            f"one; {remedy}"
        )


def bytes_in(storage: torch.UntypedStorage, address: int, nbytes: int) -> torch.Tensor:
    flat = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return flat.set_(storage, address - storage.data_ptr(), (nbytes,))


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes from a tensor's first element to its last."""
    extent = source_of("", tensor).extent
    if not extent.nbytes:
        return torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return bytes_in(tensor.untyped_storage(), extent.start, extent.nbytes)


def view_like(tensor: torch.Tensor, storage: dm.MemoryStorage, offset: int = 0) -> dm.TensorView:
    return storage.view(tensor.dtype, tuple(tensor.shape), strides=_strides(tensor), offset=offset)


def synchronize(device: torch.device) -> None:
    """Wait for torch's current stream."""
    if device.type != "cpu":
        torch.get_device_module(device).current_stream(device).synchronize()


class Importer(contextlib.ExitStack):
    """Imports tensors into an engine, or where that cannot reach them, into one on their own device."""

    def __init__(self, engine: dm.Engine) -> None:
        super().__init__()
        if not isinstance(engine, dm.Engine):
            raise TypeError(f"engine must be an Engine, not {type(engine).__name__}")
        self._null = engine.allocate(0)
        self._engines: dict[torch.device, dm.Engine] = {}

    def dtype(self, name: str, dtype: torch.dtype) -> np.dtype[Any]:
        try:
            return self._null.view(dtype).dtype
        except dm.InvalidArgumentError as error:
            raise dm.InvalidArgumentError(f"{name!r} has {dtype}: {error}") from None

    def view(self, name: str, tensor: torch.Tensor) -> dm.TensorView:
        self.dtype(name, tensor.dtype)
        flat, device = bytes_of(tensor), tensor.device
        if device.type == "cpu":
            return view_like(tensor, self._null.engine.from_dlpack(flat).storage)
        torchs = torch.get_device_module(device)
        # torch exports only from its current device.
        with torchs.device(device):
            if device not in self._engines:
                self._engines[device] = self._engine_for(device)
            return view_like(tensor, self._engines[device].from_dlpack(flat).storage)

    def array(self, name: str, tensor: torch.Tensor) -> NDArray[Any]:
        """An array over a tensor on the CPU. Unlike `numpy()`, this leaves the tensor resizable."""
        dtype, flat = self.dtype(name, tensor.dtype), np.from_dlpack(bytes_of(tensor))
        return np.ndarray(tuple(tensor.shape), dtype, flat, 0, _strides(tensor) if flat.size else None)

    def _engine_for(self, device: torch.device) -> dm.Engine:
        try:
            self._null.engine.from_dlpack(torch.empty(1, device=device))
        except BufferError:
            stream = torch.get_device_module(device).current_stream(device)
            return self.enter_context(dm.Engine.from_stream(stream))
        return self._null.engine


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(step * tensor.itemsize for step in tensor.stride())
