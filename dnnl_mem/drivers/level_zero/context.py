"""A context, and what the drivers in it share: command lists, events, kernels, peers and residency.

Each native handle has one `LevelZeroContext`, however we came by it, so that a list has one lock. It lives
while any driver is open in it, and then destroys the native context if we created that.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from ctypes import byref, c_uint8
from typing import NamedTuple

from dnnl_mem.drivers.base import Kind
from dnnl_mem.drivers.level_zero import api, settings
from dnnl_mem.drivers.level_zero.borrowed_events import BorrowedEvents
from dnnl_mem.drivers.level_zero.discovery import Device, Platform
from dnnl_mem.drivers.level_zero.events import Events
from dnnl_mem.drivers.level_zero.list_source import ListSource
from dnnl_mem.drivers.level_zero.lists import CommandList
from dnnl_mem.drivers.level_zero.loader import OUT_OF_MEMORY, failure
from dnnl_mem.drivers.level_zero.module import Module
from dnnl_mem.drivers.level_zero.settings import Residency
from dnnl_mem.drivers.native import removing
from dnnl_mem.errors import Error, InvalidArgumentError

_lock = threading.RLock()
_contexts: dict[int, LevelZeroContext] = {}
# The context of each piece of device or shared memory that we made, by its first address.
_allocated_in: dict[int, LevelZeroContext] = {}


class _Resident(NamedTuple):
    kind: Kind
    source: Device
    nbytes: int
    residency: Residency


class LevelZeroContext:
    """One native context. `members` has the device of each driver that is open in it."""

    def __init__(self, platform: Platform, handle: int | None) -> None:
        self.relaxed_limits = settings.relaxed_limits(os.environ)
        self._residency = settings.residency(os.environ)
        self.platform = platform
        self.ze = platform.ze
        self._owned = handle is None
        self.handle = handle or self.ze.create("zeContextCreate", platform.handle, byref(api.ContextDesc()))
        self.is_default = self.handle == platform.default_context
        self.members: list[Device] = []
        self._closing = False
        # We have mapped pages, or have been given the address of another library's.
        self.has_pages = False
        self.lists: dict[int, CommandList] = {}
        self.events = Events(self.ze, self.handle)
        self.list_source = ListSource(self.ze, self.events)
        self.borrowed_events = BorrowedEvents(self.events, self.list_source)
        self._modules: dict[Device, Module] = {}
        self._peers: dict[tuple[Device, Device], bool] = {}
        self._resident: dict[int, _Resident] = {}

    @classmethod
    def join(cls, device: Device, handle: int | None) -> LevelZeroContext:
        """Add `device` to the context with this handle, or to a new one. Undo it with `leave`."""
        with _lock:
            context = _contexts.get(handle) if handle else None
            if context is not None:
                if context.platform is not device.platform:
                    raise InvalidArgumentError(
                        f"{device.info.name} has another Level Zero driver than context {context.handle:#x}, "
                        "so it cannot be in that context; give it one of its own"
                    )
                context.members.append(device)
            # A finalizer may have taken the last member away just before we joined.
            if context is None or _contexts.get(context.handle) is not context:
                context = cls(device.platform, handle)
                context.members.append(device)
                _contexts[context.handle] = context
        try:
            context._extend_residency(device)
        except BaseException:
            context.leave(device)
            raise
        return context

    def leave(self, device: Device) -> None:
        with _lock:
            self.members.remove(device)
            if self.members or self._closing:
                return
            self._closing = True
            if _contexts.get(self.handle) is self:
                del _contexts[self.handle]
        # A borrowed list may still signal our events, so leak them instead of destroying them.
        if not self.events.wait_for_released():
            return
        try:
            self.events.destroy()
            self.list_source.destroy()
            for module in self._modules.values():
                module.destroy()
            if self._owned:
                self.ze.release("zeContextDestroy", self.handle)
        except Error:
            # The caller may try again.
            self.members.append(device)
            self._closing = False
            raise

    def module(self, device: Device) -> Module:
        return self._modules.get(device) or self._modules.setdefault(device, Module(self.handle, device))

    def use_list(self, handle: int, describe: Callable[[], CommandList]) -> None:
        """Count one more use of a list. `describe` is called if it is the first."""
        with _lock:
            commands = self.lists.get(handle) or describe()
            commands.users.append(None)
            self.lists[handle] = commands

    def drop_list(self, handle: int, *, busy: bool = False) -> None:
        """Undo one `use_list`, and close the list if that was its last use. A `busy` one may have work."""
        with _lock:
            commands = self.lists[handle]
            commands.users.pop()
            if commands.users or self.lists.pop(handle, None) is None:
                return
        try:
            if busy:
                # The context waits for its released events before it destroys the lists.
                self.events.release(commands.record())
            commands.close()
        except Error:
            self.use_list(handle, lambda: commands)
            raise

    @contextlib.contextmanager
    def exclusive(self, handle: int) -> Iterator[None]:
        """An exclusive section counts as a use of its list, since another thread may close the stream."""
        commands = self.lists[handle]
        self.use_list(handle, lambda: commands)
        try:
            with commands.exclusive():
                yield
        finally:
            self.drop_list(handle, busy=True)

    def synchronize(self) -> None:
        """Wait for the members' GPUs or, where the driver cannot, for every list that we know."""
        # A GPU and its sub-devices share memory, but a wait for one does not cover the others.
        gpus = {member.index for member in self.members.copy()}
        devices = [device for device in self.platform.devices.values() if device.index in gpus]
        if all(
            each.can_synchronize and self.ze.attempt("zeDeviceSynchronize", each.handle) for each in devices
        ):
            return
        for commands in self.lists.copy().values():
            if (event := commands.record_if_usable()) is not None:
                try:
                    self.events.wait(event, None)
                finally:
                    self.events.release(event)

    def reaches(self, device: Device, source: Device) -> bool:
        """Whether `device` can address the memory of `source`. The driver is asked once for each pair."""
        if source in (device, device.parent):
            return True
        if (device, source) not in self._peers:
            answer = self.ze.ask(c_uint8, "zeDeviceCanAccessPeer", device.handle, source.handle)
            self._peers[device, source] = bool(answer)
        return self._peers[device, source]

    def belongs_elsewhere(self, base: int) -> bool:
        """Whether we made the memory at `base` in another context. Intel's queries ignore the context."""
        return _allocated_in.get(base, self) is not self

    def add_memory(self, kind: Kind, source: Device, address: int, nbytes: int, paged: bool = False) -> None:
        """Record new memory and make it resident as the settings say, also on devices that join later."""
        if kind is not Kind.HOST:
            _allocated_in[address] = self
        if paged:
            self.has_pages = True
        # Making a page resident on a peer imports it there, for longer than it is mapped.
        residency = min(self._residency[kind], Residency.OWN if paged else Residency.PEERS)
        if residency is not Residency.NONE:
            self._resident[address] = memory = _Resident(kind, source, nbytes, residency)
            for device in dict.fromkeys([source, *self.members]):
                self._make_resident_on(device, address, memory)

    @contextlib.contextmanager
    def removing_memory(self, address: int) -> Iterator[None]:
        """Undo `add_memory`, unless the release in the `with` body is refused."""
        with removing(_allocated_in, address), removing(self._resident, address):
            yield

    def _extend_residency(self, device: Device) -> None:
        if self.members.count(device) == 1:
            for address, memory in self._resident.copy().items():
                self._make_resident_on(device, address, memory)

    def _make_resident_on(self, device: Device, address: int, memory: _Resident) -> None:
        kind, source, nbytes, residency = memory
        with_peers = residency is Residency.PEERS
        if kind is Kind.HOST or device is source or (with_peers and self.reaches(device, source)):
            status = self.ze.zeContextMakeMemoryResident(self.handle, device.handle, address, nbytes)
            # Any other failure means that the driver lacks the feature, and the memory works without it.
            if status in OUT_OF_MEMORY:
                subject = f"{nbytes} bytes on {device.info.name}"
                raise failure("zeContextMakeMemoryResident", status, subject)
