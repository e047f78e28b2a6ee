"""Timing rivals side by side, and reporting the results as Markdown tables and JSON."""

import argparse
import gc
import importlib
import json
import statistics
import time
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def compare(rivals, seconds=0.3, rounds=9):
    """The median seconds per call of each rival. Batches are interleaved, so drift touches all alike."""
    batches = {}
    for name, call in rivals.items():
        call()
        once = _time(call, 1)
        once = _time(call, 20) if once < 1e-3 else once
        batches[name] = max(1, int(seconds / rounds / once))
    gc.collect()
    samples = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, call in rivals.items():
            samples[name].append(_time(call, batches[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _time(call, count):
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def cuda_peers(engine):
    """torch and CuPy, each `None` unless it is installed and the engine is the first CUDA device."""
    peers = []
    for name in ("torch", "cupy"):
        try:
            peers.append(importlib.import_module(name) if engine.info.name == "cuda:0" else None)
        except ImportError:
            peers.append(None)
    return peers


def size_name(nbytes):
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if nbytes >= unit:
            return f"{nbytes / unit:g} {name}"
    return f"{nbytes} B"


def scaled(times, factor):
    return {name: seconds * factor for name, seconds in times.items()}


def run(description, sections):
    """A benchmark's command line. A section takes an engine and yields rows, each a dict of columns."""
    import dnnl_mem as dm

    names = [section.__name__ for section in sections]
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--device", help="by default, the best one present")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(names):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    with dm.Engine(arguments.device) as engine:
        print(engine)
        results = {"device": engine.info.product}
        for section in sections:
            if section.__name__ in (arguments.sections or names):
                results[section.__name__] = rows = list(section(engine))
                print_table(section.__doc__, rows)
                engine.trim()
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


def print_table(title, rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    print(f"\n{title}\n")
    for cells in [
        columns,
        ["---"] * len(columns),
        *([row.get(name, "") for name in columns] for row in rows),
    ]:
        print("|", " | ".join(map(_cell, cells)), "|", flush=True)


def _cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.3f}"
