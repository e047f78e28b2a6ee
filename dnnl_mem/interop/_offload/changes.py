"""Noticing that a module must be placed again. Every call asks, so this must be quick."""

from __future__ import annotations

from itertools import chain
from operator import attrgetter, is_

import torch

from dnnl_mem.interop._offload.placement import Placed
from dnnl_mem.interop._offload.survey import Survey
from dnnl_mem.interop._offload.wrappers import wrappers_in

_address, _device = torch.Tensor.data_ptr, attrgetter("device")
_LAYOUT = (torch.Tensor.size, torch.Tensor.stride, attrgetter("dtype"))
_call_of = attrgetter("_compiled_call_impl")


class Snapshot:
    """A module's submodules and parameters as they are now, and where each parameter lies.

    A call may replace a buffer, as a rotary embedding does when it grows. That is no change while the new
    buffer is on the device.
    """

    def __init__(
        self, survey: Survey, placed: Placed, intercepted: list[torch.nn.Module], device: torch.device
    ) -> None:
        modules, buffers = list(survey.module.modules()), set(map(id, survey.module.buffers()))
        registries = [each for module in modules for each in (module._modules, module._parameters)]
        self._empty = [each for each in chain(registries, map(attrgetter("_buffers"), modules)) if not each]
        # A dictionary's view follows its changes.
        self._registered = [each.values() for each in registries if each]
        self._buffers = [module._buffers.values() for module in modules if module._buffers]
        # `module.to` gives a wrapper another dictionary.
        self._wrappers = [each for wrapper in survey.wrappers.values() for each in wrappers_in(wrapper)]
        self._left_to_torch = list(survey.left_to_torch.values())
        self._placed = [tensor for tensor in survey.ours().values() if id(tensor) not in buffers]
        self._streamed = [tensor for block in placed.streamed for tensor in block.packed.tensors]
        self._intercepted, self._device = intercepted, device
        self._members, self._places = self._find_members(), self._find_places()

    def is_current(self) -> bool:
        members = self._find_members()
        return (
            len(members) == len(self._members)
            and all(map(is_, members, self._members))
            and not any(self._empty)
            and self._find_places() == self._places
            and all(each is None or each.device == self._device for each in chain(*self._buffers))
        )

    def _find_members(self) -> list[object]:
        attributes = [vars(each).values() for each in self._wrappers]
        return [*chain(*self._registered, *attributes), *map(_call_of, self._intercepted)]

    def _find_places(self) -> list[list[object]]:
        layouts = [list(map(part, self._streamed)) for part in _LAYOUT]
        return [list(map(_address, self._placed)), list(map(_device, self._left_to_torch)), *layouts]
