"""Compare docs/api.md with the public classes and functions.

A class's members are looked for under the heading that names the class. There, a piece of code counts if it
is in the first cell of a row or in a paragraph that begins "Attributes". Anywhere else it counts only for a
class that the same row or paragraph has just named, which is how records and errors are documented.
"""

import enum
import inspect
import re
from typing import NamedTuple

import dnnl_mem as dm
from tests.signatures import NOT_CONSTRUCTED, parse, signature_of, signature_of_method

PUBLIC = {name: getattr(module, name) for module in (dm, dm.testing) for name in module.__all__}
CLASSES = {name: value for name, value in PUBLIC.items() if inspect.isclass(value)}
# Such as `nbytes`, `mapping.unmap()` or `with stream.using(view) as handle:`.
CODE = re.compile(r"(?:with )?(?:[\w.]*?(\w+)\.)?(\w+)(\(.*\))?(?: as \w+)?:?")


class Entry(NamedTuple):
    owner: str | None
    """The class of a member; `None` for a name of the module."""
    name: str
    signature: str | None
    heads_a_row: bool


def members_of(owner):
    if issubclass(owner, enum.Enum):
        return {member.value for member in owner}
    # A public base has an entry of its own.
    bases = [owner, *(base for base in owner.__mro__ if base not in CLASSES.values())]
    names = {name for base in bases if base.__module__.startswith("dnnl_mem") for name in vars(base)}
    if owner is dm.testing.SimulatedDevice:
        names |= set(vars(owner()))
    return {name for name in names if not name.startswith("_")}


MEMBERS = {name: members_of(owner) for name, owner in CLASSES.items()}


def passages(section):
    """Each row and paragraph, as its first cell, if it has one, and the rest."""
    for block in re.sub(r"^```.*?^```", "", section, flags=re.S | re.M).split("\n\n"):
        lines = block.strip().splitlines()
        yield from (re.split(r"(?<!\\)\|", line, maxsplit=2)[1:] for line in lines if line.startswith("|"))
        yield "", " ".join(line for line in lines if not line.startswith("|"))


def code_in(text):
    return [match.groups() for code in re.findall(r"`([^`]+)`", text) if (match := CODE.fullmatch(code))]


def owner_of(receiver, name, candidates):
    """`mapping.unmap` belongs to `Mapping`, and a bare name to the first class that has it."""
    ending = (receiver or "?").replace("_", "").lower()
    named = [owner for owner in CLASSES if owner.lower().endswith(ending)]
    choices = [owner for owner in candidates if owner in named] or named or candidates
    return next((owner for owner in choices if name in MEMBERS[owner]), choices[0] if choices else None)


def entries(page):
    parts = re.split(r"^## (.*)\n", page, flags=re.M)
    headings = [[word for word in re.findall(r"\w+", text) if word in CLASSES] for text in ["", *parts[1::2]]]
    with_a_section = {owner for heading in headings for owner in heading}
    for heading, section in zip(headings, parts[::2], strict=True):
        for first_cell, rest in passages(section):
            just_named = None
            pieces = [(True, code) for code in code_in(first_cell)] + [(False, c) for c in code_in(rest)]
            for heads_a_row, (receiver, name, signature) in pieces:
                if name in PUBLIC:
                    just_named = name if name in CLASSES else just_named
                    yield Entry(None, name, signature, heads_a_row)
                    continue
                owners = [just_named] if just_named else []
                if heads_a_row or rest.startswith("Attributes"):
                    owners += heading
                owner = owner_of(receiver, name, owners)
                if owner in owners and (owner in heading or owner not in with_a_section):
                    yield Entry(owner, name, signature, heads_a_row)


def real_signature(owner, name):
    """`None` for what a user does not call."""
    if owner is not None:
        is_method = inspect.isroutine(getattr(CLASSES[owner], name, None))
        return signature_of_method(CLASSES[owner], name) if is_method else None
    return signature_of_method(CLASSES[name], "__init__") if name in CLASSES else signature_of(PUBLIC[name])


def value_of(default):
    """So that `1 << 30` equals its value, and `np.uint8` its full name."""
    if re.fullmatch(r"[\d <*]+", default):
        return eval(default)
    return re.sub(r"^np\.", "numpy.", default)


def agrees(written, real):
    """The same parameters in the same order. The page may leave a default out, but not misstate it."""
    try:
        written, real = parse(written), parse(real)
    except SyntaxError:
        return False
    return [each[:2] for each in written] == [each[:2] for each in real] and all(
        ours.default is None or value_of(ours.default) == value_of(theirs.default or "")
        for ours, theirs in zip(written, real, strict=True)
    )


def needs_a_signature(owner, name):
    if owner is None and name in CLASSES:
        value = CLASSES[name]
        is_data = issubclass(value, BaseException | enum.Enum | tuple) or hasattr(value, "__attrs_attrs__")
        return not is_data and name not in NOT_CONSTRUCTED
    return real_signature(owner, name) is not None


def faults(page):
    """What the page lacks or misstates, by the name concerned."""
    listed, found = list(entries(page)), {}
    titled = set(re.findall(r"\w+", " ".join(re.findall(r"^## .*", page, re.M))))
    expected = [(None, name) for name in PUBLIC] + [(o, name) for o in MEMBERS for name in MEMBERS[o]]
    for owner, name in expected:
        subject = f"{owner}.{name}" if owner else name
        own = [entry for entry in listed if entry[:2] == (owner, name)]
        if needs_a_signature(owner, name):
            real = real_signature(owner, name)
            # A call in prose may be an example. One that heads a row is a signature.
            written = [entry.signature for entry in own if entry.signature and entry.heads_a_row]
            written = written or [entry.signature for entry in own if entry.signature]
            if not any(agrees(signature, real) for signature in written):
                found[subject] = f"is written {written[0]}, not {real}" if written else f"{real} is missing"
        elif not own and (owner or name not in titled):
            found[subject] = "is missing"
    for owner, name, _, heads_a_row in listed:
        if heads_a_row and owner and name not in MEMBERS[owner]:
            found[f"{owner}.{name}"] = "has a row, but does not exist"
    return found
