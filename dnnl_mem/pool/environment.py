"""Pool settings from the environment, in the grammar of Unified Runtime's `UR_L0_USM_ALLOCATOR`.

    value  = [enable_buffers] [";" [max_idle] {";" clause}]
    clause = [kind ":"] [max_poolable] ["," [capacity] ["," [min_slab]]]

A clause without a kind applies to all four, later clauses win, and an omitted number changes nothing.
Every field is either understood or refused. A variable that is blank counts as unset.
"""

from __future__ import annotations

import os
import re
import reprlib
import string
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from dnnl_mem.errors import InvalidArgumentError

__all__ = ["Environment", "Sizes", "read_environment"]

_T = TypeVar("_T")

_KINDS = ("host", "device", "shared", "read_only_shared")
_NUMBER = re.compile(r"([0-9]+)\s*(?:([kmgt])(?:i?b)?|b)?", re.ASCII | re.IGNORECASE)
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SWITCHES = {"false": 0, "no": 0, "off": 0, "true": 1, "yes": 1, "on": 1}
_EXAMPLE = "1;32M;host:1M,4,64K;device:1M,4,64K"


class Sizes(NamedTuple):
    """The settings of one kind of memory. `None` means not given."""

    max_poolable: int | None = None
    capacity: int | None = None
    min_slab: int | None = None


class Environment(NamedTuple):
    """What the environment asks of the default pools."""

    sizes: Mapping[str, Sizes]
    """Always has the keys `host`, `device`, `shared` and `read_only_shared`."""
    max_idle: int | None
    pooling: bool
    trace: int


def read_environment(prefixes: tuple[str, ...], environ: Mapping[str, str] = os.environ) -> Environment:
    """Read our own pool variables, and the vendor's under `prefixes`.

    Of the variables that mean the same, only the first that is set is read: ours, then each prefix's.
    Raises `InvalidArgumentError` naming the variable and the field.
    """

    def read(parse: Callable[[str], _T], suffix: str, *ours: str) -> _T:
        return _read_first(environ, [*ours, *(prefix + suffix for prefix in prefixes)], parse)

    sizes, max_idle = read(_parse_settings, "USM_ALLOCATOR", "DNNL_MEM_POOL")
    return Environment(
        sizes=sizes,
        max_idle=max_idle,
        pooling=not read(_parse_level, "DISABLE_USM_ALLOCATOR"),
        trace=max(0, read(_parse_level, "USM_ALLOCATOR_TRACE", "DNNL_MEM_POOL_TRACE")),
    )


def _read_first(environ: Mapping[str, str], names: Iterable[str], parse: Callable[[str], _T]) -> _T:
    for name in names:
        # Docker's env files and systemd units can leave the quotes in a value.
        if text := environ.get(name, "").strip(string.whitespace + "'\""):
            try:
                return parse(text)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"cannot read {name}: {error}") from None
    return parse("")


def _parse_level(text: str) -> int:
    if re.fullmatch(r"[+-]?[0-9]{1,18}", text):
        return int(text)
    if text and text.lower() not in _SWITCHES:
        raise InvalidArgumentError(f"its value is {reprlib.repr(text)}; write 0, 1 or another whole number")
    return _SWITCHES.get(text.lower(), 0)


def _parse_settings(text: str) -> tuple[dict[str, Sizes], int | None]:
    fields = [field.strip() for field in text.split(";")]
    # The two leading fields may be left out: anything with a colon or a comma is a clause.
    leading = 0
    while leading < min(2, len(fields)) and not _is_clause(fields[leading]):
        leading += 1
    enable_buffers, max_idle = [*fields[:leading], "", ""][:2]

    # It only ever decided whether SYCL buffers use the pools, so it has no effect here.
    if enable_buffers not in ("", "0", "1"):
        raise InvalidArgumentError(
            f"enable_buffers, the first field, is {reprlib.repr(enable_buffers)}; "
            f"write 0, 1 or nothing, as in {_EXAMPLE!r}"
        )
    sizes = dict.fromkeys(_KINDS, Sizes())
    for clause in filter(None, fields[leading:]):
        if leading < 2 and not _is_clause(clause):
            raise InvalidArgumentError(
                f"{reprlib.repr(clause)} could be max_idle or max_poolable; "
                f"put enable_buffers and max_idle first, as in {_EXAMPLE!r}"
            )
        kinds, given = _parse_clause(clause)
        sizes.update({kind: sizes[kind]._replace(**given) for kind in kinds})
    return sizes, _parse_number("max_idle", max_idle) if max_idle else None


def _is_clause(field: str) -> bool:
    return ":" in field or "," in field


def _parse_clause(clause: str) -> tuple[tuple[str, ...], dict[str, int]]:
    label, colon, numbers = clause.rpartition(":")
    kind = re.sub(r"[-\s]", "_", label.strip().lower())
    if colon and kind not in _KINDS:
        raise InvalidArgumentError(
            f"the kind of memory is {reprlib.repr(label.strip())}; "
            f"choose from {', '.join(_KINDS)}, and separate clauses with ';'"
        )
    values = [value.strip() for value in numbers.split(",")]
    if extra := next(filter(None, values[len(Sizes._fields) :]), None):
        raise InvalidArgumentError(
            f"{reprlib.repr(extra)} follows min_slab in {reprlib.repr(clause)}; "
            f"a clause has only {', '.join(Sizes._fields)}"
        )
    given = {
        field: _parse_number(f"{kind} {field}".lstrip(), value)
        for field, value in zip(Sizes._fields, values, strict=False)
        if value
    }
    return (kind,) if colon else _KINDS, given


def _parse_number(field: str, text: str) -> int:
    match = _NUMBER.fullmatch(text)
    if not match:
        raise InvalidArgumentError(
            f"{field} is {reprlib.repr(text)}; write a whole decimal number, then K, M, G or T if you like, "
            "such as 4 or 1536K"
        )
    # `int` is slow on long strings, and then raises an error of its own.
    if len(match[1]) > 32 or (value := int(match[1]) * _UNITS[(match[2] or "").lower()]) >> 64:
        raise InvalidArgumentError(f"{field} is {reprlib.repr(text)}; write a number below 2**64")
    return value
