"""Ownership of memory.

    storage, view, mapped array, DLPack consumer  ->  Lease  ->  Block, Origin  ->  Context

Invariants:

- Python's reference count on the lease is the only count. Aliases point at the lease, never at each other.
- A block never refers to its lease except through `watch`. The collector clears that before it runs the
  finalizers of a garbage cycle, so such a finalizer can meet a lease whose block has already moved on;
  `block.watch() is lease` tells.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from dnnl_mem.drivers.base import Kind
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.runtime.context import Context
from dnnl_mem.runtime.keeper import Keeper
from dnnl_mem.runtime.queue import Queue

if TYPE_CHECKING:
    from dnnl_mem.runtime.undeclared import UndeclaredUse

# Looking up an enum's member is slow, and every import of a tensor comes through here.
_ON_HOST, _ON_DEVICE = (Kind.HOST, Kind.SHARED), (Kind.DEVICE, Kind.SHARED)
_SHARED, _UNKNOWN = Kind.SHARED, Kind.UNKNOWN

DECLARED = math.inf
"""The ticket of a use that may go on for as long as the lease lives, such as a foreign kernel's."""


class Saved(NamedTuple):
    """The bytes at `address`, of one sleeping block or of a few neighbours, and where their copy is."""

    address: int
    nbytes: int
    copy_address: int
    owner: object


Ranges = Callable[[], Iterable[tuple[int, int]]]
"""A function that gives pairs of a start and an end address."""


class Block:
    """A range of memory, and what is noted about it for the length of one lease."""

    __slots__ = (
        "__weakref__",
        "address",
        "guests",
        "max_nbytes",
        "nbytes",
        "on_drop",
        "reusable_for",
        "saved",
        "site",
        "size",
        "size_class",
        "suballocated",
        "tag",
        "undeclared",
        "watch",
    )

    max_nbytes: int
    """Set only on a block that can grow."""
    on_drop: Callable[[object], object] | None
    watch: weakref.ref[Lease]

    def __init__(self, address: int, nbytes: int, size: int = 0, size_class: int = 0) -> None:
        self.address = address
        self.nbytes = nbytes
        self.size = size
        self.size_class = size_class
        # A request of this size may lease the block again just as it is; 0 for none. See `mark_noted`.
        self.reusable_for = 0
        # The queues other than home that have used it, each with the ticket of its last use.
        self.guests: dict[Queue, float] | None = None
        # Set once a framework can reach it.
        self.undeclared: UndeclaredUse | None = None
        self.tag: str | None = None
        self.site: str | None = None
        self.saved: tuple[Saved, ...] = ()
        # A framework's allocator divides it. Only a tensor keeps a part from being reused, so an address in
        # it is borrowed from that tensor, never aliased.
        self.suballocated = False

    def mark_noted(self) -> None:
        """Call this before setting a guest or any note but the tag, so that the next lease starts clean."""
        self.reusable_for = 0

    def contains(self, address: int, nbytes: int) -> bool:
        return self.address <= address and address + nbytes <= self.address + self.nbytes


class Movable(Protocol):
    """The owner of borrowed memory, if it can move its bytes while we hold it."""

    nbytes: int
    """All that it holds, of which a loan may be a small part."""
    on_host: bool

    def in_place(self) -> bool: ...

    def outlast(self, queue: Queue) -> None:
        """Keep the bytes from being reused, if they are moved, until the queue's work so far has ended."""


class SleepState:
    """Whether a pool is asleep, as the gate must know of its memory."""

    __slots__ = ("asleep", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.asleep = False


ALWAYS_AWAKE = SleepState("")


class Origin:
    """Where a lease's memory comes from, and on what terms: a pool's heap, or someone who lent it."""

    __slots__ = (
        "__weakref__",
        "base",
        "context",
        "core",
        "home",
        "host_accessible",
        "keeper",
        "kernels_reach",
        "kind",
        "lender",
        "maps_directly",
        "movable",
        "needs_check",
        "on_device",
        "owner",
        "pooled",
        "shareable",
        "sleep",
    )

    def __init__(
        self, context: Context, kind: Kind, home: Queue | None, pooled: bool, vouched: bool = False
    ) -> None:
        self.context = context
        self.kind = kind
        # The engine's state, which live memory keeps in being after the engine has closed. Opaque here.
        self.core: object = None
        # The queue in whose order the memory is allocated and reused; `None` for staging.
        self.home = home
        # A heap takes the memory back, and holds it until its guests have finished. If not, it is borrowed.
        self.pooled = pooled
        self.shareable = False
        # What keeps borrowed memory valid: the user's objects, which may refer back to it, and our own hold
        # on a framework's tensor, which does not.
        self.owner: object = None
        self.lender: object = None
        # Holds those past the lease's end, once there may be work that no queue keeps them for.
        self.keeper: Keeper | None = None
        # The lease that borrowed memory lies in, if it is ours: another engine's, or an earlier loan.
        self.base: Lease | None = None
        self.movable: Movable | None = None
        # That of the pool which the memory sleeps with, also if it is borrowed from there.
        self.sleep = ALWAYS_AWAKE
        # Each use has more to check than that the lease is alive.
        self.needs_check = kind is _UNKNOWN
        self.on_device = kind in _ON_DEVICE
        # The driver's fills and kernels can touch it.
        self.kernels_reach = pooled or self.on_device or context.driver.traits.host_only
        self.host_accessible = kind in _ON_HOST or (vouched and kind is _UNKNOWN)
        self.maps_directly = self.host_accessible and (
            kind is not _SHARED or context.driver.traits.shared_maps_directly
        )

    def has_moved(self) -> bool:
        """Whether the owner of borrowed memory has moved its bytes, or freed them."""
        return self.movable is not None and not self.movable.in_place()


class Lease:
    """One use of a block, until the last reference dies. It has no `__init__`, to be quick to make."""

    __slots__ = ("__weakref__", "always_kept", "block", "origin")

    always_kept: tuple[Ranges, ...]
    """Set only if even a discarding sleep saves some of it. Here, the collector sees what they refer to."""
    block: Block
    origin: Origin

    def check_alive(self) -> None:
        if self.block.watch() is not self:
            raise InvalidArgumentError(
                "the garbage collector has released this memory: it was part of a reference cycle, and is "
                "being used from a __del__ method; finish with it before it becomes garbage"
            )
        if self.origin.movable is not None and self.origin.has_moved():
            raise InvalidArgumentError(
                f"the tensor that owned the memory at {self.block.address:#x} has moved its bytes, as "
                "share_memory_(), resize_() and sending it to a worker do; import the tensor again"
            )


def with_bases(lease: Lease) -> tuple[Lease, ...]:
    """The lease, and those that it lies in."""
    base = lease.origin.base
    return (lease,) if base is None else (lease, *with_bases(base))


def lend(origin: Origin, address: int, nbytes: int) -> Lease:
    """The one lease of an origin that is not pooled."""
    lease = Lease()
    lease.origin = origin
    lease.block = Block(address, nbytes)
    lease.block.watch = weakref.ref(lease)
    if (checker := origin.context.driver.checker) is not None:
        checker.lease(address, nbytes, lease.block.watch)
    return lease


class Holder(Protocol):
    """Something other than a storage that keeps a lease alive, as a snapshot names it."""

    lease: Lease | None
    role: str


Span = tuple[Lease, int, int, bool]
"""A lease, an address and a size within it, and whether the bytes are read-only."""
