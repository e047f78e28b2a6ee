"""A simulated device that is slow to finish, and that also watches what the host does.

- A poll or a short wait often times out without running anything, as on a busy GPU.
- A race goes into the device's violations, whatever the warning filters, and so does a host access to bytes
  that unfinished work touches.
"""

import ctypes
import weakref
from functools import partial
from unittest import mock

import numpy as np

import dnnl_mem as dm
from dnnl_mem.drivers import sim
from dnnl_mem.drivers.base import Direction
from dnnl_mem.drivers.groups import RowKernel
from dnnl_mem.drivers.sim.accesses import access, meet
from dnnl_mem.drivers.sim.clocks import note_awaited
from dnnl_mem.drivers.sim.copies import SimCopy2d, SimStridedKernel
from dnnl_mem.drivers.sim.driver import SimDriver
from dnnl_mem.drivers.sim.queues import MisuseError, finish
from dnnl_mem.drivers.sim.races import RaceError
from dnnl_mem.testing import SimulatedDevice

# Cleanup after an engine has closed waits this long and is not tried again, so it is always answered.
PATIENT_SECONDS = 1.0


def wait_for_point(work, point):
    if work is not None:
        finish(work, None)
    note_awaited(point)


class WatchfulDevice(SimulatedDevice):
    def __init__(self, rng, memory, **settings):
        super().__init__(memory, **settings)
        self.rng = rng
        self.reluctance = rng.choice((0.5, 0.9, 1.0))
        # Calls that are set to fail as soon as another has.
        self.aftermath = []
        # A framework's default stream and one of its others, for DLPack consumers.
        self.default_stream, self.other_stream = (SimDriver(self).create_stream() for _ in range(2))

    def engine(self, **settings):
        with mock.patch.object(sim, "SimDriver", WatchfulDriver):
            return dm.Engine(self, **settings)

    def destroy_streams(self):
        for stream in (self.default_stream, self.other_stream):
            SimDriver(self).destroy_stream(stream)

    def unfinished(self, stream):
        """The stream's queued copies, fills and kernels."""
        queue = self._queues.get(stream)
        return [work for work in queue.entries.copy() if work.action and not work.done] if queue else []

    def positions(self):
        return {queue: queue.clock.position for queue in self._queues.copy().values()}

    def waits_since(self, positions):
        """A call for each stream that has moved on, which waits for its work so far as an event would."""
        moved = [queue for queue, position in self.positions().items() if position > positions.get(queue, 0)]
        return [partial(wait_for_point, queue.last(), queue.clock.now()) for queue in moved]

    def note_host(self, start, nbytes, writing, what):
        """The host touches these bytes now."""
        with self._lock:
            host = access(0, start, nbytes)
            tables = (self._history.writes, self._history.reads)[: 1 + writing]
            for touched, work in (each for table in tables for each in table.near(host)):
                if not work.done and meet(touched, host):
                    self._violations.append(f"{what} at {start:#x} while queued work still touches it")
                    # Or the work would run later, on memory that is no longer ours.
                    work.retire()

    def host_array(self, data):
        """A copy of `data` that must not be freed under queued work."""
        array = np.array(data, np.uint8, order="C")
        weakref.finalize(array, self.note_host, array.ctypes.data, array.nbytes, True, "an array was freed")
        return array

    def expect_unchanged(self, stream, address, nbytes):
        """Complain if the host rewrites these bytes before the stream has reached this point."""
        before = ctypes.string_at(address, nbytes)

        def check():
            self._memory.locate(address, nbytes, writing=False)
            if ctypes.string_at(address, nbytes) != before:
                raise MisuseError(f"the host rewrote {nbytes} bytes at {address:#x} under queued work")

        with self._lock:
            try:
                self._history.add(
                    self._queues[stream].submit(check), [access(stream, address, nbytes)], (), 1
                )
            except RaceError as found:
                self._report(found.race)
        return before

    def make_progress(self):
        """Run part of one stream's work, as a device does behind its user's back."""
        if busy := [queue.entries for queue in self._queues.values() if queue.entries]:
            finish(self.rng.choice(self.rng.choice(busy)), None)

    def _report(self, race):
        self._violations.append(race.message)

    def _inject(self, name):
        try:
            super()._inject(name)
        except dm.DriverError:
            while self.aftermath:
                self.fail_next(self.aftermath.pop())
            raise


class Rows(RowKernel):
    """Row copies whose tables, like a real kernel's, must last until it runs."""

    def __init__(self, driver):
        self.driver = weakref.proxy(driver)

    def copy(self, stream, dst, dst_table, src, src_table, count, nbytes, unit):
        device = self.driver.device
        offsets = [
            np.frombuffer(device.expect_unchanged(stream, table, 8 * count), np.int64).tolist()
            if table
            else range(0, count * nbytes, nbytes)
            for table in (dst_table, src_table)
        ]
        for to, source in zip(*offsets, strict=True):
            ends = (dst + to, src + source)
            assert not (ends[0] | ends[1] | nbytes) % unit
            into, out_of = (device._memory.query(end).kind in ("device", "shared") for end in ends)
            self.driver.copy(stream, *ends, nbytes, Direction(into + 2 * out_of))


class WatchfulDriver(SimDriver):
    """Each engine also draws its own traits, to reach the paths that other backends take."""

    def __init__(self, device):
        super().__init__(device)
        self.traits = self.traits._replace(shared_maps_directly=device.rng.random() < 0.5)
        self.dialect.default_stream = device.rng.choice((None, device.default_stream))
        if device.rng.random() < 0.5:
            self.row_kernel = Rows(self)
        self.strided_kernel = SimStridedKernel(self._connection) if device.rng.random() < 0.5 else None
        self.copy_2d = SimCopy2d(self._connection) if device.rng.random() < 0.5 else None

    def _wait(self, name, target, timeout, probing=False):
        device, (work, _) = self.device, target
        if work is not None and not work.done and timeout is not None and timeout < PATIENT_SECONDS:
            if device.rng.random() < (0.5 if timeout else device.reluctance):
                return False
        return super()._wait(name, target, timeout, probing)
