"""Pinning the user's host memory through Intel's host-pointer import."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from ctypes import byref, c_void_p
from typing import Any

from dnnl_mem.drivers.groups import HostRegistration
from dnnl_mem.drivers.level_zero import api, boundaries
from dnnl_mem.drivers.level_zero.loader import Loader, check_release, failure
from dnnl_mem.errors import UnsupportedError

_IMPORT = "zexDriverImportExternalPointer"
_RELEASE = "zexDriverReleaseImportedPointer"
_BASE = "zexDriverGetHostPointerBaseAddress"


class HostImport(HostRegistration):
    """The imports of one Level Zero driver, which all its contexts share. A pin is cut at each boundary."""

    granularity = mmap.PAGESIZE

    def __init__(self, driver: int, functions: dict[str, Any]) -> None:
        self.domain = ("level_zero", driver)
        self._driver = driver
        self._functions = functions
        # The imports of each registration, and the address and size of each import's registration.
        self._starts: dict[int, list[int]] = {}
        self._registrations: dict[int, tuple[int, int]] = {}

    @classmethod
    def find(cls, ze: Loader, driver: int) -> HostImport | None:
        """The driver's import functions, if it has them."""
        functions = {}
        for name, prototype in api.DRIVER_EXTENSIONS.items():
            address = c_void_p()
            status = ze.zeDriverGetExtensionFunctionAddress(driver, name.encode(), byref(address))
            if status or not address.value:
                return None
            functions[name] = prototype(address.value)
        # These functions bypass the loader, which may have wrapped the driver's handle in one of its own.
        unwrapped = ze.ask(c_void_p, "zelLoaderTranslateHandle", api.ZEL_HANDLE_DRIVER, driver)
        return cls(unwrapped or driver, functions)

    def register(self, address: int, nbytes: int, read_only: bool) -> None:
        starts = self._starts[address] = []
        try:
            for offset, size in boundaries.pieces(nbytes, address):
                if self._import(address + offset, size, read_only):
                    starts.append(address + offset)
                    self._registrations[address + offset] = address, nbytes
        except BaseException:
            self.unregister(address)
            raise

    def unregister(self, address: int) -> None:
        starts = self._starts.get(address, [])
        while starts:
            check_release(_RELEASE, self._functions[_RELEASE](self._driver, starts[-1]))
            self._registrations.pop(starts.pop(), None)
        self._starts.pop(address, None)

    def base(self, address: int) -> int | None:
        """Where the import that holds `address` starts, whoever made it."""
        base = c_void_p()
        return None if self._functions[_BASE](self._driver, address, byref(base)) else base.value

    def offset(self, address: int) -> int | None:
        """How far `address` lies from the first page of its import, since the driver rounds a start down."""
        base = self.base(address)
        return None if base is None else address - base + base % mmap.PAGESIZE

    def registration(self, address: int) -> tuple[int, int | None] | None:
        """The start of the registration that holds `address`, and its size if it is ours."""
        base = self.base(address)
        return None if base is None else self._registrations.get(base, (base, None))

    def split(self, address: int, nbytes: int) -> Iterator[tuple[int, int]]:
        """Cut a range where it crosses from one of our imports into the next."""
        end = address + nbytes
        while address < end:
            start, size = (self._registrations and self.registration(address)) or (0, None)
            stop = end if size is None else min(end, start + size, address + boundaries.room(address))
            yield address, stop - address
            address = stop

    def _import(self, address: int, nbytes: int, read_only: bool) -> bool:
        """Return whether the import is ours to release."""
        base = self.base(address)
        if base is not None and base == self.base(address + nbytes - 1):
            # Another library has imported it, and the driver keeps no count, so we must not release it.
            return False
        if status := self._functions[_IMPORT](self._driver, address, nbytes):
            error = failure(_IMPORT, status, f"{nbytes} bytes at {address:#x}")
            if read_only and isinstance(error, MemoryError):
                raise UnsupportedError(f"{error}; it may not pin read-only pages, so pin a writable copy")
            raise error
        return True
