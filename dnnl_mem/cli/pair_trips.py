"""The round trips of `dnnl-mem check` between two devices. Each copies both ways, on each one's stream."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

import dnnl_mem as dm
from dnnl_mem.cli.round_trips import RoundTrip
from dnnl_mem.cli.verdicts import MIB, SMALL, Skipped, compare, noise


def plan(other: dm.DeviceInfo) -> list[RoundTrip]:
    """The round trips between the engine that they are given and another device."""
    trips = {"copies": _copies, "large copies": _large_copies, "pages": _pages}
    return [
        RoundTrip(f"{name} with {other.name}", partial(_beside, other, run)) for name, run in trips.items()
    ]


def _beside(device: dm.DeviceInfo, run: Callable[[dm.Engine, dm.Engine], None], engine: dm.Engine) -> None:
    with dm.Engine(device) as other:
        run(engine, other)


def _copies(first: dm.Engine, second: dm.Engine) -> None:
    for kinds in itertools.product(first.info.kinds, second.info.kinds):
        one, two = (each.empty(SMALL, "u1", kind) for each, kind in zip((first, second), kinds, strict=True))
        _exchange(one[3:-4], two[7:], "{} and {} memory".format(*kinds))
        _exchange(one[::2], two[: SMALL // 2], "strided {} and {} memory".format(*kinds))


def _large_copies(first: dm.Engine, second: dm.Engine) -> None:
    _exchange(first.empty(16 * MIB, "u1"), second.empty(16 * MIB, "u1"), "16 MiB")


def _pages(first: dm.Engine, second: dm.Engine) -> None:
    orders = [
        pair for pair in ((first, second), (second, first)) if "virtual_memory" in pair[0].info.abilities
    ]
    if not orders:
        raise Skipped("neither device claims virtual_memory")
    for owner, other in orders:
        with dm.Pool(owner, virtual_memory=True) as pool:
            paged, plain = owner.empty(5 * MIB, "u1", pool=pool), other.empty(5 * MIB, "u1")
            _exchange(paged, plain, "several pages")
            pool.sleep()
            pool.wake()
            _exchange(paged, plain, "pages that have slept")


def _exchange(one: dm.TensorView, two: dm.TensorView, what: str) -> None:
    engines = one.storage.engine, two.storage.engine
    for engine, (dst, src) in itertools.product(engines, [(one, two), (two, one)]):
        src.storage.engine.service_stream.copy(src, data := noise(src.shape[0]))
        engine.service_stream.copy(dst, src)
        route = f"to {dst.storage.engine.info.name}, on the stream of {engine.info.name}"
        compare(dst.download(), data, f"{what}, copied {route}")
