"""Pool settings from the environment, in the grammar of Unified Runtime's `UR_L0_USM_ALLOCATOR`.

    value  = [enable_buffers] [";" [max_idle] {";" clause}]
    clause = [kind ":"] [max_poolable] ["," [capacity] ["," [min_slab]]]

A clause without a kind applies to all four, later clauses win, and an omitted number changes nothing.
Every field is either understood or refused, and a value that is valid but probably a slip draws a warning
that says how it was read. A variable that is blank counts as unset.
"""

from __future__ import annotations

import os
import re
import reprlib
import string
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from dnnl_mem._caller import warn
from dnnl_mem.errors import InvalidArgumentError

__all__ = ["Environment", "Sizes", "read_environment"]

_T = TypeVar("_T")

_POOL, _TRACE = "DNNL_MEM_POOL", "DNNL_MEM_POOL_TRACE"
_KINDS = ("host", "device", "shared", "read_only_shared")
_NUMBER = re.compile(r"([0-9]+)\s*(?:([kmgt])(?:i?b)?|b)?", re.ASCII | re.IGNORECASE)
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SWITCHES = {"false": 0, "no": 0, "off": 0, "true": 1, "yes": 1, "on": 1}
_EXAMPLE = "1;32M;host:1M,4,64K;device:1M,4,64K"
# A bare number below these is more likely megabytes, or the digits before a comma, than bytes.
_LEAST_LIKELY_BYTES = {"max_idle": 64 << 10, "max_poolable": 4 << 10, "min_slab": 4 << 10}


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

    def first(suffix: str, *ours: str) -> _Variable:
        return _first_set(environ, [*ours, *(prefix + suffix for prefix in prefixes)])

    variable = first("USM_ALLOCATOR", _POOL)
    settings = variable.parse(_Settings)
    environment = Environment(
        sizes=settings.sizes,
        max_idle=settings.max_idle,
        pooling=not first("DISABLE_USM_ALLOCATOR").parse(_parse_level),
        trace=max(0, first("USM_ALLOCATOR_TRACE", _TRACE).parse(_parse_level)),
    )
    shown = f"{variable.name}={reprlib.repr(variable.text)}"
    if settings.doubts:
        warn(f"{shown} was read as {settings}. {' '.join(dict.fromkeys(settings.doubts))}")
    # The vendor's variable has other readers, to whom enable_buffers alone means something.
    elif variable.name == _POOL and not str(settings):
        warn(f"{shown} sets nothing. ';;0' turns pooling off, and a shell needs quotes around a ';'.")
    for name in environ:
        if name.upper().startswith(_POOL) and name not in (_POOL, _TRACE):
            warn(f"{name} is ignored. The pool's variables are {_POOL} and {_TRACE}.")
    return environment


class _Variable(NamedTuple):
    name: str = ""
    text: str = ""

    def parse(self, parser: Callable[[str], _T]) -> _T:
        try:
            return parser(self.text)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"cannot read {self.name}: {error}") from None


def _first_set(environ: Mapping[str, str], names: Iterable[str]) -> _Variable:
    for name in names:
        # Docker's env files and systemd units can leave the quotes in a value.
        if text := environ.get(name, "").strip(string.whitespace + "'\""):
            return _Variable(name, text)
    return _Variable()


def _parse_level(text: str) -> int:
    if re.fullmatch(r"[+-]?[0-9]{1,18}", text):
        return int(text)
    if text and text.lower() not in _SWITCHES:
        raise InvalidArgumentError(f"its value is {reprlib.repr(text)}; write 0, 1 or another whole number")
    return _SWITCHES.get(text.lower(), 0)


class _Settings:
    """A parsed value, with a sentence in `doubts` for each part that was probably meant otherwise."""

    def __init__(self, text: str) -> None:
        self.sizes = dict.fromkeys(_KINDS, Sizes())
        self.doubts: list[str] = []
        self._set_by_kind: set[str] = set()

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
        self.max_idle = self._number("", "max_idle", max_idle) if max_idle else None
        for clause in filter(None, fields[leading:]):
            if leading < 2 and not _is_clause(clause):
                raise InvalidArgumentError(
                    f"{reprlib.repr(clause)} could be max_idle or max_poolable; "
                    f"put enable_buffers and max_idle first, as in {_EXAMPLE!r}"
                )
            self._apply(*_split_clause(clause))

    def __str__(self) -> str:
        parts = [] if self.max_idle is None else [f"max_idle={self.max_idle}"]
        for sizes in dict.fromkeys(self.sizes.values()):
            kinds = [kind for kind in _KINDS if self.sizes[kind] == sizes]
            given = [f"{field}={value}" for field, value in sizes._asdict().items() if value is not None]
            if given:
                for_kinds = "every kind" if len(kinds) == len(_KINDS) else ", ".join(kinds)
                parts.append(f"{', '.join(given)} for {for_kinds}")
        return "; ".join(parts)

    def _apply(self, kind: str, texts: dict[str, str]) -> None:
        given = {field: self._number(kind, field, text) for field, text in texts.items()}
        if kind:
            self._set_by_kind.update(given)
        elif undone := sorted(self._set_by_kind & given.keys()):
            self.doubts.append(f"A clause with no kind replaces each earlier {undone[0]}; put it first.")
        for each in [kind] if kind else _KINDS:
            self.sizes[each] = self.sizes[each]._replace(**given)

    def _number(self, kind: str, field: str, text: str) -> int:
        value = _parse_number(f"{kind} {field}".lstrip(), text)
        if field == "capacity":
            if not text.isdigit() or (value and text.startswith("0")):
                self.doubts.append(
                    "A comma starts the next field, and capacity counts segments; write 1,5G as 1536M."
                )
        elif text.isdigit() and 0 < value < _LEAST_LIKELY_BYTES[field]:
            effect = "" if field == "min_slab" else ", and so few all but turn pooling off"
            self.doubts.append(f"With no unit, {field} is in bytes{effect}; add B, K, M or G.")
        return value


def _is_clause(field: str) -> bool:
    return ":" in field or "," in field


def _split_clause(clause: str) -> tuple[str, dict[str, str]]:
    """The kind, or nothing for all of them, and the text of each field that is given."""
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
    return kind, {field: value for field, value in zip(Sizes._fields, values, strict=False) if value}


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
