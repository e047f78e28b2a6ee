"""`dnnl-mem check`: run each round trip that the device claims to support, and report on all of them."""

from __future__ import annotations

import contextlib
import logging
import sys
import time
import traceback
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import NamedTuple

import dnnl_mem as dm
from dnnl_mem.cli import info, round_trips
from dnnl_mem.cli.console import Console
from dnnl_mem.cli.round_trips import RoundTrip
from dnnl_mem.cli.verdicts import CheckError, Skipped


class Outcome(NamedTuple):
    name: str
    status: str
    """`passed`, `failed` or `skipped`."""
    seconds: float
    detail: str


def run(device_name: str | None, console: Console) -> bool:
    """Return whether nothing failed."""
    with _logged() as records:
        # The last round trip closes it. After Ctrl-C, closing would wait for a device that may have hung.
        engine = dm.Engine(device_name)
        software = info.introduce_software(console, engine.info.backend)
        device = info.introduce_device(console, engine.info)
        console.line()
        plan = round_trips.plan(engine.info)
        width = max(len(trip.name) for trip in plan)
        outcomes = []
        for number, trip in enumerate(plan, 1):
            console.progress(number, len(plan), trip.name)
            name, status, _, detail = outcome = _attempt(engine, trip, records)
            outcomes.append(outcome)
            console.line(f"{'FAILED' if status == 'failed' else status:<9}{name:<{width}}  {detail}".rstrip())
    statuses = [outcome.status for outcome in outcomes]
    totals = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped"))
    passed = "failed" not in statuses
    console.line()
    console.line(f"{engine.info.name}: {totals} in {sum(outcome.seconds for outcome in outcomes):.1f} s")
    if not passed:
        console.line("Please send all of this output with your report.")
    checks = [outcome._asdict() for outcome in outcomes]
    console.document({**software, "device": device, "checks": checks, "passed": passed})
    return passed


def _attempt(engine: dm.Engine, trip: RoundTrip, records: list[logging.LogRecord]) -> Outcome:
    if trip.ability is not None and trip.ability not in engine.info.abilities:
        return Outcome(trip.name, "skipped", 0.0, f"the device does not claim {trip.ability}")
    start, logged_before = time.perf_counter(), len(records)
    try:
        status, remarks = "passed", [trip.run(engine)]
        if trip.kernel is not None:
            remarks += _who_served(trip.kernel in engine.info.abilities, records)
    except Skipped as reason:
        status, remarks = "skipped", [str(reason)]
    except Exception as error:
        status, remarks = "failed", [_explain(error)]
    remarks += [record.getMessage() for record in records[logged_before:]]
    detail = "; ".join(filter(None, dict.fromkeys(remarks)))
    return Outcome(trip.name, status, round(time.perf_counter() - start, 4), detail)


def _who_served(has_kernel: bool, records: list[logging.LogRecord]) -> list[str]:
    """A driver logs a failure to build its kernels only once, which may have been before this round trip."""
    if not has_kernel:
        return ["by the fallback: the device has no such kernel"]
    reasons = [record.getMessage() for record in records if "were not built" in record.getMessage()]
    return ["by the fallback: the kernel could not be built", *reasons] if reasons else ["by the kernel"]


@contextlib.contextmanager
def _logged() -> Iterator[list[logging.LogRecord]]:
    """Collect what the library logs, such as why a kernel was not built or a release was refused."""
    log, handler = logging.getLogger("dnnl_mem"), BufferingHandler(sys.maxsize)
    # Leave out the pools' logger, which reports every segment.
    handler.addFilter(lambda record: record.name == log.name)
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _explain(error: Exception) -> str:
    if isinstance(error, CheckError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}:{frame.lineno})"
