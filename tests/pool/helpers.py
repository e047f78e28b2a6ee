"""Replaying allocation traces, and looking at what is live."""

import itertools


def replay(engine, trace):
    """Run `(id, nbytes)` steps, where size `None` frees. Return the peak requested and the span used."""
    live, requested, peak, low, high = {}, 0, 0, 1 << 64, 0
    for name, nbytes in trace:
        if nbytes is None:
            requested -= live.pop(name).nbytes
        else:
            live[name] = engine.allocate(nbytes)
            address = live[name].data_handle
            requested += nbytes
            peak, low, high = max(peak, requested), min(low, address), max(high, address + nbytes)
    return peak, high - low


def assert_disjoint(storages):
    ranges = sorted((storage.data_handle, storage.nbytes) for storage in storages)
    for (start, nbytes), (following, _) in itertools.pairwise(ranges):
        assert start + nbytes <= following, "two live blocks overlap"
