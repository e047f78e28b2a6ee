"""`dnnl-mem check`: run each round trip that the devices claim to support, and report on all of them."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import NamedTuple

import dnnl_mem as dm
from dnnl_mem.cli import info, pair_trips, round_trips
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
        with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as passed_over:
            engine = dm.Engine(device_name)
        first = engine.info
        software = info.introduce_software(console, first.backend)
        unpaired = _other_accelerators(first)
        has_index = ":" in (device_name or os.environ.get("DNNL_MEM_DEVICE", ""))
        siblings = [] if has_index else [each for each in unpaired if each.backend == first.backend]
        description = info.introduce_device(console, first)
        outcomes = _check(engine, unpaired, console, records)
        # The report on the CPU must not pass for one on the GPU that could not be used.
        outcomes += [
            _show(Outcome("choice of device", "failed", 0.0, str(each.message)), 0, console)
            for each in passed_over
            if each.category is RuntimeWarning
        ]
        for device in siblings:
            unpaired.remove(device)
            info.introduce_device(console, device)
            found = _check_sibling(device, unpaired, console, records)
            outcomes += [each._replace(name=f"{device.name}: {each.name}") for each in found]
    statuses = [outcome.status for outcome in outcomes]
    totals = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped"))
    passed, names = "failed" not in statuses, ", ".join(each.name for each in (first, *siblings))
    console.line()
    console.line(f"{names}: {totals} in {sum(outcome.seconds for outcome in outcomes):.1f} s")
    if not passed:
        console.line("Please send all of this output with your report.")
    checks = [outcome._asdict() for outcome in outcomes]
    console.document({**software, "device": description, "checks": checks, "passed": passed})
    return passed


def _other_accelerators(device: dm.DeviceInfo) -> list[dm.DeviceInfo]:
    """Those that the device is paired with. Sub-devices count as their parent."""
    if device.backend in ("cpu", "sim"):
        return []
    whole = (each for each in dm.devices() if each.backend != "cpu" and "." not in each.name)
    return [each for each in whole if each.name != device.name.partition(".")[0]]


def _check_sibling(
    device: dm.DeviceInfo, partners: list[dm.DeviceInfo], console: Console, records: list[logging.LogRecord]
) -> list[Outcome]:
    """A device that cannot be opened must not cost the report on the others."""
    records.clear()
    try:
        engine = dm.Engine(device)
    except dm.Error as error:
        return [_show(Outcome("opening", "failed", 0.0, _explain(error)), 0, console)]
    return _check(engine, partners, console, records)


def _check(
    engine: dm.Engine, partners: list[dm.DeviceInfo], console: Console, records: list[logging.LogRecord]
) -> list[Outcome]:
    *alone, release = round_trips.plan(engine.info)
    plan = [*alone, *(trip for each in partners for trip in pair_trips.plan(each)), release]
    width, outcomes = max(len(trip.name) for trip in plan), []
    console.line()
    for number, trip in enumerate(plan, 1):
        console.progress(number, len(plan), trip.name)
        outcomes.append(_show(_attempt(engine, trip, records), width, console))
    return outcomes


def _show(outcome: Outcome, width: int, console: Console) -> Outcome:
    name, status, _, detail = outcome
    console.line(f"{'FAILED' if status == 'failed' else status:<9}{name:<{width}}  {detail}".rstrip())
    return outcome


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
