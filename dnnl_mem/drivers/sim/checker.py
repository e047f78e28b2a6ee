"""What the library tells the simulated device about leases and the host. These are not driver calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import partial

from dnnl_mem.drivers.groups import Checker
from dnnl_mem.drivers.sim.accesses import access
from dnnl_mem.drivers.sim.calls import Part
from dnnl_mem.drivers.sim.queues import Queue, Work
from dnnl_mem.drivers.sim.sites import find_site

_NEW_LEASES = 512


class SimChecker(Part, Checker):
    def lease(self, address: int, nbytes: int, alive: Callable[[], object], home: int | None = None) -> None:
        history, memory = self._history, self._memory
        history.new_leases.append((address, nbytes, history.latest, alive))
        if len(history.new_leases) > _NEW_LEASES:
            with self.device._lock:
                history.sort_leases()
        if home is not None and memory.poison and memory.just_poisoned != (address, nbytes):
            self._poison(home, address, nbytes)

    def rely(self, address: int, nbytes: int, follower: int | None = None) -> None:
        if self._history.probed:
            with self.device._lock:
                queue = self.device._queues.get(follower or 0)
                self._history.rely(address, nbytes, None if queue is None else queue.clock)

    def touch(
        self, starts: Iterable[int], run: int, shape: tuple[int, ...], strides: tuple[int, ...], writing: bool
    ) -> None:
        touched = (access(0, start, run, shape, strides) for start in starts)
        with self.device._lock:
            race = self._history.check_host(touched, writing, find_site(1))
        if race is not None:
            self.device._report(race)

    def narrow(
        self,
        starts: Iterable[int],
        run: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        download: Callable[[], object],
    ) -> None:
        wanted, thread = self._history.wanted, threading.get_ident()
        if thread in wanted:
            download()
            return
        try:
            wanted[thread] = [access(0, start, run, shape, strides) for start in starts]
            download()
        finally:
            wanted.pop(thread, None)

    def zeroed(self, stream: int, address: int, nbytes: int) -> None:
        written = access(stream, address, nbytes)
        with self.device._lock:
            if (work := self._history.writes.get(written)) is not None:
                work.leased = False

    def dedicate(self, stream: int) -> None:
        if (queue := self.device._queues.get(stream)) is not None:
            queue.site, queue.caller = find_site(1), threading.get_ident()

    def _poison(self, stream: int, address: int, nbytes: int) -> None:
        """Poison a reused block when the earlier work on it ends. This queues no work that others await."""
        device, memory = self.device, self._memory
        with device._lock:
            queue = device._queues.get(stream)
            if queue is None or device._inherited:
                return
            if not memory.note_leased(address, nbytes):
                memory.note_poisoned(address, nbytes)
            elif (work := self._last_to_touch(queue, address, nbytes)) is None:
                memory.scribble(address, nbytes)
            else:
                work.epilogue = steps = work.epilogue or {}
                steps[address, nbytes] = partial(memory.scribble_if_live, address, nbytes)

    def _last_to_touch(self, queue: Queue, address: int, nbytes: int) -> Work | None:
        """The queue's last unfinished work that may touch a range."""
        newest, found = queue.last(), queue.opaque
        if newest is None or newest is found:
            return newest
        block = access(0, address, nbytes)
        for log in (self._history.writes, self._history.reads):
            for _, work in log.near(block):
                if work is newest:
                    return work
                if work.queue is queue and (found is None or work.number > found.number):
                    found = work
        return None if found is None or found.done else found
