"""Following allocations as they happen: into a log, or into a timeline for Perfetto."""

from __future__ import annotations

import logging
import os
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TextIO

from dnnl_mem import _os
from dnnl_mem.drivers.base import Kind
from dnnl_mem.pool.ledger import Ledger
from dnnl_mem.runtime.lease import Lease

_log = logging.getLogger("dnnl_mem.pool")


class _Use(NamedTuple):
    pool: str
    kind: Kind
    address: int
    nbytes: int
    tag: str | None
    call_site: str | None


class _Follower:
    """Calls `_changed` when a lease begins and when it ends."""

    def __init__(self) -> None:
        # By identity: a lease that has grown has several, which are equal.
        self._watches: dict[int, weakref.ref[Lease]] = {}

    def allocated(self, lease: Lease, pool: str, offset: int = 0) -> None:
        block = lease.block
        use = _Use(
            pool, lease.origin.kind, block.address + offset, block.nbytes - offset, block.tag, block.site
        )
        watch = weakref.ref(lease, partial(self._dropped, use))
        self._watches[id(watch)] = watch
        self._changed(use, True)

    def stop(self) -> None:
        self._watches.clear()

    def _dropped(
        self, use: _Use, watch: weakref.ref[Lease], finalizing: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        self._watches.pop(id(watch), None)
        if not finalizing():
            self._changed(use, False)

    def _changed(self, use: _Use, began: bool) -> None:
        raise NotImplementedError


class Tracer(_Follower):
    """Level 1 logs the settings, 2 adds totals when the engine closes, 3 each allocation and free."""

    def __init__(self, level: int) -> None:
        super().__init__()
        self._level = level
        self._totals: Counter[tuple[str, Kind, bool]] = Counter()
        # Whoever sets the variable expects output, with or without having configured logging.
        if _log.level == logging.NOTSET:
            _log.setLevel(logging.DEBUG if level >= 3 else logging.INFO)
        if not _log.hasHandlers():
            _log.addHandler(logging.StreamHandler())

    def summarize(self, total: Ledger) -> None:
        if self._level < 2:
            return
        for pool, kind in sorted({key[:2] for key in self._totals}):
            counts = self._totals[pool, kind, True], self._totals[pool, kind, False]
            _log.info("%s, %s memory: %d allocations, %d frees", pool, kind, *counts)
        for kind, peak in total.peak.items():
            _log.info("peak reserved %s memory: %d bytes", kind, peak)

    def _changed(self, use: _Use, began: bool) -> None:
        self._totals[use.pool, use.kind, began] += 1
        if self._level >= 3:
            verb = "allocated" if began else "freed"
            _log.debug(
                "%s %s %d %s bytes at %#x, tag %r", use.pool, verb, use.nbytes, use.kind, use.address, use.tag
            )


class Timeline(_Follower):
    """Collects allocations, and writes them in the Trace Event format."""

    def __init__(self, device: str, total: Ledger, staging: Ledger) -> None:
        super().__init__()
        self._device = device
        self._total = total
        self._staging = staging
        # When, which kind, its reserved bytes, and the allocation that began or ended then, if one did.
        self._changes: list[tuple[int, str, int, _Use | None, bool]] = []
        total.observers = [*total.observers, self._reserved_changed]
        staging.observers = [*staging.observers, self._staging_changed]
        for kind in [kind for kind, nbytes in total.reserved.items() if nbytes]:
            self._reserved_changed(kind)
        self._staging_changed(Kind.HOST)

    def stop(self) -> None:
        super().stop()
        for ledger, ours in ((self._total, self._reserved_changed), (self._staging, self._staging_changed)):
            ledger.observers = [observer for observer in ledger.observers if observer != ours]

    def write(self, file: TextIO) -> None:
        with _os.import_lock:
            import json

        file.write('{"displayTimeUnit": "ms", "traceEvents": [\n')
        for number, event in enumerate(self._events()):
            # Perfetto refuses a character that is escaped as a surrogate pair.
            file.write((",\n" if number else "") + json.dumps(event, ensure_ascii=False))
        file.write("\n]}\n")

    def _changed(self, use: _Use, began: bool) -> None:
        self._changes.append((time.monotonic_ns(), use.kind, self._total.reserved[use.kind], use, began))

    def _reserved_changed(self, kind: Kind) -> None:
        self._changes.append((time.monotonic_ns(), kind, self._total.reserved[kind], None, False))

    def _staging_changed(self, kind: Kind) -> None:
        self._changes.append((time.monotonic_ns(), "staging", self._staging.reserved[kind], None, False))

    def _events(self) -> Iterator[dict[str, Any]]:
        track = {"pid": os.getpid(), "tid": 0}
        yield {**track, "ph": "M", "name": "process_name", "args": {"name": f"dnnl_mem {self._device}"}}
        requested: Counter[str] = Counter()
        unfinished: dict[int, dict[str, Any]] = {}
        for number, (when, kind, reserved, use, began) in enumerate(self._changes):
            now = {**track, "ts": when / 1000}
            if use is not None:
                requested[kind] += use.nbytes if began else -use.nbytes
                if began:
                    name = use.tag if use.tag is not None else use.pool
                    # A plain id is global, and its span would be drawn outside our process.
                    unfinished[id(use)] = span = {
                        **track,
                        "cat": kind,
                        "id2": {"local": hex(number)},
                        "name": name,
                    }
                    yield {**span, **now, "ph": "b", "args": {**use._asdict(), "address": hex(use.address)}}
                else:
                    yield {**unfinished.pop(id(use)), **now, "ph": "e"}
            counters = {} if kind == "staging" else {"requested": requested[kind]}
            yield {**now, "ph": "C", "name": f"{kind} bytes", "args": {**counters, "reserved": reserved}}
        end = time.monotonic_ns() / 1000
        for span in unfinished.values():
            yield {**span, "ph": "e", "ts": end}
