"""Torch tensors as our views and as NumPy arrays. They cross by address, which serves for any dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

import dnnl_mem as dm
from dnnl_mem.interop._contents import has_bytes, span
from dnnl_mem.interop._requirements import require_engine

_NAMES_SHOWN = 5

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# They live as long as the user's engine, so that their staging and their snapshots are reused.
_other_engines: WeakKeyDictionary[dm.Engine, dict[torch.device, dm.Engine | None]] = WeakKeyDictionary()


def outside_compilation(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """As `torch.compiler.disable`, but with no import of the compiler unless that is running."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        eager = torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
        return eager(*args, **kwargs)

    return call


def some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more


def uncompiled(name: str) -> str:
    """A name as it was before `torch.compile` wrapped a module on its path."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def is_plain(tensor: torch.Tensor) -> bool:
    return has_bytes(tensor) and not tensor.is_quantized


def check_plain(name: str, tensor: object, remedy: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise dm.InvalidArgumentError(f"{name!r} is a {type(tensor).__name__}, not a tensor; {remedy}")
    if not is_plain(tensor):
        raise dm.InvalidArgumentError(
            f"{name!r} is not a plain dense tensor with data, but a meta, lazy, sparse, quantized or wrapped "
            f"one; {remedy}"
        )


def bytes_in(storage: torch.UntypedStorage, address: int, nbytes: int) -> torch.Tensor:
    flat = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return flat.set_(storage, address - storage.data_ptr(), (nbytes,))


def synchronize(device: torch.device) -> None:
    """Wait for torch's current stream."""
    if device.type != "cpu":
        torch.get_device_module(device).current_stream(device).synchronize()


def is_capturing(device: torch.device) -> bool:
    """Whether torch's current stream is being captured into a graph."""
    return (
        device.type != "cpu"
        and getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)()
    )


def refuse_capture(device: torch.device) -> None:
    """Our calls wait for torch's stream, which would break its capture half-way through them."""
    if is_capturing(device):
        raise dm.UnsupportedError(
            "torch is capturing a graph, so we cannot wait for it; do this before or after"
        )


class Importer:
    """Imports one call's tensors into an engine, or if that cannot reach them, into one on their device."""

    def __init__(self, engine: dm.Engine) -> None:
        require_engine(engine)
        self._null = engine.allocate(0)
        self._dtypes: dict[torch.dtype, np.dtype[Any]] = {}
        self._engines: dict[torch.device, dm.Engine] = {}

    def dtype(self, name: str, dtype: torch.dtype) -> np.dtype[Any]:
        if dtype not in self._dtypes:
            try:
                self._dtypes[dtype] = self._null.view(dtype).dtype
            except dm.InvalidArgumentError as error:
                raise dm.InvalidArgumentError(f"{name!r} has {dtype}: {error}") from None
        return self._dtypes[dtype]

    def view(self, name: str, tensor: torch.Tensor) -> dm.TensorView:
        """Our waits for it cover torch's current stream, as for any memory that a framework has."""
        dtype, device, nbytes = self.dtype(name, tensor.dtype), tensor.device, span(tensor)
        if (engine := self._engines.get(device)) is None:
            engine = self._engines[device] = self._engine_for(device)
        address = tensor.data_ptr() if nbytes else 0
        storage = engine.wrap(address, nbytes, owner=tensor, host_accessible=tensor.is_cpu)
        return storage.view(dtype, tuple(tensor.shape), strides=strides_of(tensor))

    def array(self, name: str, tensor: torch.Tensor) -> NDArray[Any]:
        """An array over a tensor on the CPU, not empty. Unlike `numpy()`, it leaves the tensor resizable."""
        flat = np.from_dlpack(bytes_in(tensor.untyped_storage(), tensor.data_ptr(), span(tensor)))
        return np.ndarray(tuple(tensor.shape), self.dtype(name, tensor.dtype), flat, 0, strides_of(tensor))

    def _engine_for(self, device: torch.device) -> dm.Engine:
        refuse_capture(device)
        engine = self._null.engine
        others = _other_engines.setdefault(engine, {})
        if device.type != "cpu" and device not in others:
            torchs = torch.get_device_module(device)
            try:
                # torch exports only from its current device.
                with torchs.device(device):
                    engine.from_dlpack(torch.empty(1, device=device))
                others[device] = None
            except BufferError:
                others[device] = dm.Engine.from_stream(torchs.current_stream(device))
        return others.get(device) or engine


def layout_of(tensor: torch.Tensor) -> object:
    """Equal for two tensors if they have the same elements at the same addresses."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def strides_of(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(step * tensor.itemsize for step in tensor.stride())
