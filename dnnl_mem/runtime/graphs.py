"""What captured graphs keep alive. Their work runs later and often, on queues that we do not see.

Invariants:

- Whatever is kept while a queue is captured belongs to the graph, and is dropped only once the driver says
  that the graph, its executables and their launches are all gone.
- Nobody is told when that happens, so `reap` asks. It costs the same however many graphs live.
"""

from __future__ import annotations

from dnnl_mem import _os
from dnnl_mem.drivers.groups import Capture

Kept = dict[int, object]
"""What one graph keeps, by `id`."""

_graphs: dict[Capture, dict[int, Kept]] = {}
_lock = _os.new_lock()


def keep(capture: Capture, stream: int, keepalive: object) -> bool:
    """Give `keepalive` to the graph that the stream is being captured into; say whether there is one."""
    if not (number := capture.identify(stream)):
        return False
    with _lock:
        if number not in _graphs.get(capture, ()):
            capture.watch(stream)
        _graphs.setdefault(capture, {}).setdefault(number, {})[id(keepalive)] = keepalive
    return True


def kept() -> list[object]:
    """All that live graphs keep."""
    reap()
    graphs = [graph for each in _graphs.copy().values() for graph in each.copy().values()]
    return [keepalive for graph in graphs for keepalive in graph.copy().values()]


def reap() -> None:
    """Let go of what dead graphs kept. Does not block."""
    if _graphs:
        dead = []
        with _lock:
            for capture, graphs in _graphs.copy().items():
                dead += [graphs.pop(number, None) for number in capture.take_dead()]
                if not graphs:
                    _graphs.pop(capture, None)
        # Finalizers run here, and may take other locks.
        dead.clear()
