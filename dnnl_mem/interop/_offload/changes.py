"""Noticing, quickly enough to do so before every call, that a module must be placed again."""

from __future__ import annotations

from itertools import chain
from operator import attrgetter, is_, methodcaller

import torch

from dnnl_mem.interop._offload.survey import Survey
from dnnl_mem.interop._offload.wrappers import wrappers_in

# `layout_of` for a whole list, with no Python code for each tensor.
_LAYOUT = (torch.Tensor.data_ptr, torch.Tensor.size, torch.Tensor.stride, attrgetter("dtype"))
_values = methodcaller("values")
_call_of = attrgetter("_compiled_call_impl")


class Snapshot:
    """A module's submodules and parameters as they are now, and where each parameter lies.

    A call may replace a buffer, as a rotary embedding does when it grows. That is no change while the new
    buffer is on the device.
    """

    def __init__(self, survey: Survey, intercepted: list[torch.nn.Module], device: torch.device) -> None:
        modules, buffers = list(survey.module.modules()), set(map(id, survey.module.buffers()))
        self._registries = [each for module in modules for each in (module._modules, module._parameters)]
        # `module.to` gives a wrapper another dictionary.
        self._wrappers = [each for wrapper in survey.wrappers.values() for each in wrappers_in(wrapper)]
        self._buffers = [module._buffers for module in modules]
        self._left_to_torch = list(survey.left_to_torch.values())
        self._tensors = [tensor for tensor in survey.ours().values() if id(tensor) not in buffers]
        self._intercepted, self._device = intercepted, device
        self._members, self._layouts = self._find_members(), self._find_layouts()

    def is_current(self) -> bool:
        members = self._find_members()
        buffers = chain.from_iterable(map(_values, self._buffers))
        return (
            len(members) == len(self._members)
            and all(map(is_, members, self._members))
            and self._find_layouts() == self._layouts
            and all(each is None or each.device == self._device for each in buffers)
        )

    def _find_members(self) -> list[object]:
        registries = chain(self._registries, map(vars, self._wrappers))
        return [*chain.from_iterable(map(_values, registries)), *map(_call_of, self._intercepted)]

    def _find_layouts(self) -> list[list[object]]:
        devices = [tensor.device for tensor in self._left_to_torch]
        return [*(list(map(part, self._tensors)) for part in _LAYOUT), devices]
