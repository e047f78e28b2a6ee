"""Results go to stdout, as text or as one JSON object. Progress and complaints go to stderr."""

from __future__ import annotations

import json
import os
import sys

_ERASE_LINE = "\r\x1b[K"


class Console:
    def __init__(self, as_json: bool = False) -> None:
        self._as_json = as_json
        self._redraws = sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"

    def line(self, text: str = "") -> None:
        """Print at once, so that the results so far survive a crash in a vendor's driver."""
        self._erase_progress()
        if not self._as_json:
            print(_printable(text), flush=True)

    def document(self, content: dict[str, object]) -> None:
        self._erase_progress()
        if self._as_json:
            print(json.dumps(content, indent=2), flush=True)

    def progress(self, number: int, total: int, activity: str) -> None:
        text = f"[{number}/{total}] {activity}"
        _to_stderr(_ERASE_LINE + text if self._redraws else text + "\n")

    def complain(self, message: str) -> None:
        self._erase_progress()
        _to_stderr(f"dnnl-mem: {_printable(message)}\n")

    def _erase_progress(self) -> None:
        if self._redraws:
            _to_stderr(_ERASE_LINE)


def size_text(nbytes: int | None) -> str:
    if nbytes is None:
        return "unknown"
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):.4g} {unit}"
    return f"{nbytes} B"


def _printable(text: str) -> str:
    """Escape all but printable ASCII, so that a variable or a driver's message cannot steer the terminal."""
    return "".join(char if " " <= char <= "~" else ascii(char)[1:-1] for char in text)


def _to_stderr(text: str) -> None:
    if sys.stderr is not None:
        print(text, end="", file=sys.stderr, flush=True)
