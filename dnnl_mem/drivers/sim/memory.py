"""The simulated device's memory, and the checks on every use of it.

- Every byte lives in host memory. A device address is that host address plus the device's own high bits,
  which make it unreadable from the host and different from any other device's.
- `ranges` and `pages` record what is allocated, and Ctrl-C cannot split a change to either. `used` is derived
  from them, so `recount` can repair it after an interrupt.
- Memory remembers the last work on each queue that touches it, and cannot be released before that ends.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import mmap
from collections import defaultdict, deque
from collections.abc import Sequence

from dnnl_mem.drivers import host_memory
from dnnl_mem.drivers.base import Allocation, Kind
from dnnl_mem.drivers.host_memory import MemoryFile, SharedMemory
from dnnl_mem.drivers.ranges import AddressRange, RangeTable
from dnnl_mem.drivers.sim.queues import MisuseError, Queue, Work
from dnnl_mem.errors import OutOfMemoryError

NAME = "sim:0"
KINDS = (Kind.HOST, Kind.DEVICE, Kind.SHARED)
PAGE_SIZE = 2 << 20
FRESH, FREED = 0xCD, 0xDD
HOST_BITS = (1 << 48) - 1

_QUARANTINE_BYTES = 16 << 20


class Role(enum.StrEnum):
    """How an area came to be, which decides how it may be released."""

    SEGMENT = "segment"
    SHAREABLE = "shareable segment"
    IMPORT = "import"
    REGISTRATION = "registration"
    RESERVATION = "reservation"
    FREED = "freed segment"


class Uses(dict[Queue, Work]):
    """The last work on each queue that touches one piece of memory."""

    __slots__ = ()

    def add(self, work: Work) -> None:
        if work.queue not in self:
            for queue, old in self.copy().items():
                if old.done:
                    self.pop(queue, None)
        self[work.queue] = work

    def check_idle(self, what: str, address: int) -> None:
        if not all(work.done for work in self.copy().values()):
            raise MisuseError(f"queued work still touches the {what} at {address:#x}")


class Page:
    """Physical memory: a range of the device's page file."""

    __slots__ = ("address", "leased", "nbytes", "offset", "slots", "uses")

    def __init__(self, offset: int, nbytes: int) -> None:
        self.offset = offset
        self.nbytes = nbytes
        self.uses = Uses()
        self.leased = 0
        """The offset from which no pool has yet handed out a byte."""
        self.address = 0
        self.slots: dict[int, Page] = {}
        """The slots of the reservation in which it was last mapped, at `address`."""

    @property
    def is_mapped(self) -> bool:
        return self.slots.get(self.address) is self


class Area(AddressRange):
    """An allocation, import, registration or reservation of the device."""

    __slots__ = ("kind", "leased", "read_only", "role", "slots", "uses")

    def __init__(self, base: int, nbytes: int, backing: object, kind: Kind, role: Role) -> None:
        super().__init__(base, nbytes, backing)
        self.kind = kind
        self.role = role
        self.read_only = False
        self.leased = 0
        """The offset from which no pool has yet handed out a byte."""
        self.uses = Uses()
        self.slots: dict[int, Page] = {}
        """In a reservation, the page behind each mapped multiple of `PAGE_SIZE`."""

    def reach(self, address: int) -> int:
        """How many bytes can be touched from `address` on."""
        if self.role is not Role.RESERVATION:
            return self.end - address
        end = address - address % PAGE_SIZE
        while end in self.slots:
            end += PAGE_SIZE
        return end - address


_COUNTED = (Role.SEGMENT, Role.SHAREABLE, Role.REGISTRATION)
# Looking up an enum's member is slow, and every copy comes through `locate` four times.
_REGISTRATION, _FREED, _RESERVATION = Role.REGISTRATION, Role.FREED, Role.RESERVATION


class Memory:
    """Every allocation of one device. Callers hold the device's lock."""

    def __init__(self, capacity: int, poison: bool, serial: int) -> None:
        self.capacity = capacity
        self.poison = poison
        # Bit 48 is set as well, because AArch64 ignores an address's top byte.
        self.high_bits = 1 << 62 | (serial % (1 << 13)) << 49 | 1 << 48
        self.ranges: RangeTable[Area] = RangeTable()
        self.pages: dict[int, Page] = {}
        self._page_file: MemoryFile | None = None
        self.page_file_end = 0
        self.holes: defaultdict[int, list[int]] = defaultdict(list)
        """The offsets of destroyed pages, by size. They are reused because some sandboxes never free them.

        The lowest is reused first, so that neighbours merge into one mapping. Linux allows only 65,530.
        """
        self.used = dict.fromkeys(KINDS, 0)
        self.peak = dict.fromkeys(KINDS, 0)
        self.just_poisoned: tuple[int, int] | None = None
        """The device memory that was poisoned last, until work is queued or a page is mapped."""
        self._quarantine: deque[Area] = deque()
        self._quarantined = 0

    @property
    def page_file(self) -> MemoryFile:
        if self._page_file is None:
            self._page_file = MemoryFile(1 << 62)
        return self._page_file

    @property
    def available(self) -> int:
        return self.capacity - self.used[Kind.DEVICE] - self.used[Kind.SHARED]

    def check_room(self, kind: Kind, nbytes: int) -> None:
        if kind not in KINDS or nbytes <= 0:
            raise MisuseError(f"cannot allocate {nbytes} bytes of {kind} memory")
        if kind != Kind.HOST and nbytes > self.available:
            raise OutOfMemoryError(
                f"{NAME} cannot allocate {nbytes} bytes: {self.available} of its {self.capacity} are free; "
                "free some, or give the SimulatedDevice more memory"
            )

    def count(self, kind: Kind, change: int) -> None:
        self.used[kind] += change
        self.peak[kind] = max(self.peak[kind], self.used[kind])

    def recount(self) -> None:
        areas = list(self.ranges)
        for kind in KINDS:
            self.used[kind] = sum(a.nbytes for a in areas if a.kind == kind and a.role in _COUNTED)
        self.count(Kind.DEVICE, sum(page.nbytes for page in self.pages.copy().values()))
        self._quarantine = deque(area for area in areas if area.role is Role.FREED)
        self._quarantined = sum(area.nbytes + mmap.PAGESIZE for area in self._quarantine)

    def add(self, address: int, nbytes: int, backing: object, kind: Kind, role: Role) -> Area:
        """Make host memory known to the device."""
        area = Area(address | self.high_bits if kind == Kind.DEVICE else address, nbytes, backing, kind, role)
        if other := self.ranges.first_in(area.base, area.end):
            raise MisuseError(f"{nbytes} bytes at {area.base:#x} overlap the {other.role} at {other.base:#x}")
        self.ranges.add(area)
        if role in _COUNTED:
            self.count(kind, nbytes)
        return area

    def allocate(self, kind: Kind, nbytes: int, role: Role) -> int:
        self.check_room(kind, nbytes)
        # Poison touches every byte, so it needs the kernel's check that they could exist.
        backing: object
        if role is Role.SHAREABLE:
            backing = shared = SharedMemory.create(nbytes, overcommit=not self.poison)
            address = shared.address
        else:
            backing, address = host_memory.map_anonymous(nbytes, overcommit=not self.poison)
        if self.poison:
            ctypes.memset(address, FRESH, nbytes)
        return self.add(address, nbytes, backing, kind, role).base

    def area_at(self, address: int, role: Role) -> Area:
        """The area that starts at `address`, which must have this role."""
        area = self.ranges.find(address)
        if area is None:
            raise MisuseError(f"there is no live {role} at {address:#x}")
        if area.base != address or area.role is not role:
            raise MisuseError(f"{address:#x} starts no {role}: it is in the {area.role} at {area.base:#x}")
        return area

    def remove(self, area: Area) -> None:
        role = area.role
        area.uses.check_idle(role, area.base)
        # Importers may outlive a shareable segment, so only a private one is scribbled on.
        if role is Role.SEGMENT and self.poison:
            ctypes.memset(area.base & HOST_BITS, FREED, area.nbytes)
        if role is Role.SEGMENT and area.nbytes < _QUARANTINE_BYTES:
            self._put_in_quarantine(area)
        else:
            self.ranges.remove(area)
        if role in _COUNTED:
            self.count(area.kind, -area.nbytes)

    def _put_in_quarantine(self, area: Area) -> None:
        """Keep freed addresses out of use for a while, so that a late use of them is recognised."""
        area.role = Role.FREED
        self._quarantine.append(area)
        self._quarantined += area.nbytes + mmap.PAGESIZE
        while self._quarantined > _QUARANTINE_BYTES and len(self._quarantine) > 1:
            oldest = self._quarantine.popleft()
            self._quarantined -= oldest.nbytes + mmap.PAGESIZE
            self.ranges.remove(oldest)

    def note_leased(self, address: int, nbytes: int) -> bool:
        """Note that a pool hands out this range. Return whether any of it may have been handed out before."""
        area, end = self.ranges.find(address), address + nbytes
        assert area is not None
        if area.role is not _RESERVATION:
            reused, area.leased = address - area.base < area.leased, max(area.leased, end - area.base)
            return reused
        reused = False
        # A block that can grow reaches past its pages.
        while address < end and (page := area.slots.get(address - address % PAGE_SIZE)):
            reused |= address - page.address < page.leased
            address = min(end, page.address + page.nbytes)
            page.leased = max(page.leased, address - page.address)
        return reused

    def scribble(self, address: int, nbytes: int) -> None:
        """Poison a live range as if it were fresh."""
        ctypes.memset(address & HOST_BITS, FRESH, nbytes)
        self.note_poisoned(address, nbytes)

    def note_poisoned(self, address: int, nbytes: int) -> None:
        if address > HOST_BITS:  # We would not notice if the host overwrote any other kind of memory.
            self.just_poisoned = address, nbytes

    def scribble_if_live(self, address: int, nbytes: int) -> None:
        with contextlib.suppress(MisuseError):
            if self.locate(address, nbytes, True)[0] is not Kind.UNKNOWN:
                ctypes.memset(address & HOST_BITS, FRESH, nbytes)

    def query(self, address: int) -> Allocation:
        area = self.ranges.find(address)
        if area is None or area.role is Role.FREED:
            return Allocation(Kind.UNKNOWN)
        if area.role is Role.RESERVATION and address - address % PAGE_SIZE not in area.slots:
            return Allocation(Kind.UNKNOWN)
        device = None if area.kind == Kind.HOST else NAME
        return Allocation(area.kind, area.base, area.nbytes, device, paged=area.role is Role.RESERVATION)

    def locate(self, address: int, nbytes: int, writing: bool) -> tuple[Kind, Sequence[Uses]]:
        """Check a range that work will touch. Return its kind, `UNKNOWN` if any of it is pageable."""
        end, self.just_poisoned = address + nbytes, None
        area = self.ranges.first_in(address, end)
        if area is None or area.role is _REGISTRATION:
            return self._locate_foreign(area, address, end, writing)
        if area.role is _FREED:
            raise MisuseError(f"use after free of {nbytes} bytes at {address:#x}")
        if address < area.base or end > area.end:
            raise MisuseError(
                f"{nbytes} bytes at {address:#x} overrun the {area.role} of {area.nbytes} at {area.base:#x}"
            )
        if area.role is not _RESERVATION:
            return area.kind, (area.uses,)
        try:
            first = address - address % PAGE_SIZE
            if end <= first + PAGE_SIZE:
                return area.kind, (area.slots[first].uses,)
            return area.kind, [area.slots[slot].uses for slot in range(first, end, PAGE_SIZE)]
        except KeyError as missing:
            raise MisuseError(f"no page is mapped at {missing.args[0]:#x}") from None

    def _locate_foreign(
        self, area: Area | None, address: int, end: int, writing: bool
    ) -> tuple[Kind, Sequence[Uses]]:
        """`locate` for the user's own host memory, in which pinned and pageable stretches may alternate."""
        if not host_memory.is_mapped(address, end - address):
            raise MisuseError(f"{end - address} bytes at {address:#x} are outside all live memory")
        uses, pinned = [], 0
        while area is not None:
            if area.role is not Role.REGISTRATION:
                raise MisuseError(f"host memory at {address:#x} runs into the {area.role} at {area.base:#x}")
            if writing and area.read_only:
                raise MisuseError(f"the registration at {area.base:#x} is read-only")
            uses.append(area.uses)
            pinned += min(end, area.end) - max(address, area.base)
            area = self.ranges.first_in(area.end, end) if area.end < end else None
        return Kind.HOST if pinned == end - address else Kind.UNKNOWN, uses
