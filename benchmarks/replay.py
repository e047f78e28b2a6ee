"""Allocation traces, and replaying them.

`traces/` holds recordings of PyTorch training GPT-2 and ResNet-50 with varying input sizes, and of a small
Llama decoding. A line is `+ID BYTES` (allocate) or `-ID` (free), all on one stream. Any file of that form
that is put there is replayed too.
"""

import gzip
import random
from pathlib import Path


def recorded():
    """Each trace by name, as a list of (id, bytes), where 0 bytes means a free."""
    traces = {}
    for path in sorted((Path(__file__).parent / "traces").glob("*.txt.gz")):
        with gzip.open(path, "rt") as lines:
            fields = [line[1:].split() for line in lines]
        traces[path.name.removesuffix(".txt.gz")] = [(int(key), int(*size)) for key, *size in fields]
    return traces


def log_uniform(smallest, largest, seed=0, steps=20_000, most_live=256):
    """A trace of log-uniform sizes, freed in random order."""
    rng, live, trace = random.Random(seed), [], []
    for key in range(steps):
        if not live or (len(live) < most_live and rng.random() < 0.55):
            trace.append((key, int(smallest * (largest / smallest) ** rng.random())))
            live.append(key)
        else:
            trace.append((live.pop(int(rng.random() * len(live))), 0))
    return trace


def peak_requested(trace):
    sizes, total, peak = {}, 0, 0
    for key, nbytes in trace:
        total += sizes.setdefault(key, nbytes) if nbytes else -sizes.pop(key)
        peak = max(peak, total)
    return peak


def replay(trace, allocate):
    """Run the trace; a block is freed by dropping what `allocate` returned."""
    live = {}
    for key, nbytes in trace:
        if nbytes:
            live[key] = allocate(nbytes)
        else:
            del live[key]
