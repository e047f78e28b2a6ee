"""Where a context's command lists come from: our own are created once and reused, and others are borrowed.

A list of ours is destroyed only with its context, after all events. Intel's driver writes to the list that
signalled an event whenever that is polled or reset, and keeps about 256 KiB for each list that is destroyed.
"""

from __future__ import annotations

from collections import defaultdict, deque
from ctypes import byref, c_uint8, c_uint32, c_void_p

from dnnl_mem.drivers.base import Priority
from dnnl_mem.drivers.level_zero import api, fills
from dnnl_mem.drivers.level_zero.discovery import Device
from dnnl_mem.drivers.level_zero.events import Events
from dnnl_mem.drivers.level_zero.lists import CommandList
from dnnl_mem.drivers.level_zero.loader import Loader
from dnnl_mem.errors import DriverError, InvalidArgumentError

_PRIORITIES = {
    Priority.HIGH: api.COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH,
    Priority.NORMAL: api.COMMAND_QUEUE_PRIORITY_NORMAL,
    Priority.LOW: api.COMMAND_QUEUE_PRIORITY_PRIORITY_LOW,
}
# Looking at a few closed lists for each one taken bounds both the cost of a take and the number of lists.
_POLLS_PER_TAKE = 3


class ListSource:
    """The lists of one context."""

    def __init__(self, ze: Loader, events: Events) -> None:
        self._ze = ze
        self._events = events
        self._created: list[int] = []
        self._closed: defaultdict[tuple[Device, Priority, bool], deque[CommandList]] = defaultdict(deque)

    def take(self, device: Device, priority: Priority = Priority.NORMAL, copies: bool = True) -> CommandList:
        """An idle list, until it is closed. With `copies`, the driver is asked to use a copy engine."""
        closed = self._closed[device, priority, copies]
        for _ in range(min(_POLLS_PER_TAKE, len(closed))):
            try:
                commands = closed.popleft()
            except IndexError:
                break
            # Work that was left on it would hold up its next user.
            if commands.synchronize(0):
                return commands
            commands.close()
        handle, in_order = self._create(device, priority, copies)
        return CommandList(device, self._events, handle, in_order, self.take, closed.append)

    def borrow(self, device: Device, handle: int) -> CommandList:
        """Use someone else's list, after whichever checks this loader has the queries for."""
        ze, context = self._ze, self._events.context
        if not handle:
            raise InvalidArgumentError("0 is no command list; pass a ze_command_list_handle_t")
        if ze.ask(c_uint8, "zeCommandListIsImmediate", handle) == 0:
            raise InvalidArgumentError(
                f"command list {handle:#x} is not immediate; create it with zeCommandListCreateImmediate"
            )
        if (theirs := ze.ask(c_void_p, "zeCommandListGetContextHandle", handle)) not in (None, context):
            raise InvalidArgumentError(
                f"command list {handle:#x} belongs to context {theirs:#x}, not {context:#x}; "
                "borrow that context with Engine.from_native"
            )
        runs_on = ze.ask(c_void_p, "zeCommandListGetDeviceHandle", handle)
        device = device.platform.devices.get(runs_on or 0, device)
        if (ordinal := ze.ask(c_uint32, "zeCommandListGetOrdinal", handle)) is not None:
            limits = device.fill_limits
            if ordinal >= len(limits) or limits[ordinal] < fills.widths(device)[-1]:
                raise InvalidArgumentError(
                    f"command list {handle:#x} is in queue group {ordinal}, which cannot do all fills "
                    f"on {device.info.name}; pass a list of group {device.ordinal}"
                )
        flags = ze.ask(c_uint32, "zeCommandListImmediateGetFlags", handle) or 0
        in_order = device.platform.in_order_lists and bool(flags & api.COMMAND_QUEUE_FLAG_IN_ORDER)
        return CommandList(device, self._events, handle, in_order, self.take, None)

    def destroy(self) -> None:
        self._closed.clear()
        self._ze.release_all("zeCommandListDestroy", self._created)

    def _create(self, device: Device, priority: Priority, copies: bool) -> tuple[int, bool]:
        """A new list's handle, and whether it is in-order."""

        def create_with(flags: int) -> tuple[int, bool]:
            desc = api.QueueDesc(
                ordinal=device.ordinal,
                flags=flags,
                mode=api.COMMAND_QUEUE_MODE_ASYNCHRONOUS,
                priority=_PRIORITIES[priority],
            )
            context = self._events.context
            handle = self._ze.create("zeCommandListCreateImmediate", context, device.handle, byref(desc))
            self._created.append(handle)
            return handle, bool(flags)

        wanted = [api.COMMAND_QUEUE_FLAG_IN_ORDER] if device.platform.in_order_lists else []
        if wanted and copies and device.platform.offloads_copies:
            wanted.insert(0, api.COMMAND_QUEUE_FLAG_IN_ORDER | api.COMMAND_QUEUE_FLAG_COPY_OFFLOAD_HINT)
        for flags in wanted:
            try:
                return create_with(flags)
            except DriverError as error:
                # A validation layer that is older than a flag refuses it.
                if error.code != api.Result.ERROR_INVALID_ENUMERATION:
                    raise
        return create_with(0)
