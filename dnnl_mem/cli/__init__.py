"""The `dnnl-mem` command. Its options, exit codes and JSON are public; its modules are not."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable, Sequence

from dnnl_mem import __version__, _require_linux
from dnnl_mem.cli.console import Console
from dnnl_mem.errors import DeviceNotFoundError, Error, InvalidArgumentError, UnsupportedError

__all__ = ["main"]

_OK, _FAILED, _BAD_INPUT, _NO_DEVICE = range(4)
# What a shell reports for a process that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141

_EXIT_CODES = f"""\
exit codes:
  {_OK}  success
  {_FAILED}  a check or the driver failed
  {_BAD_INPUT}  a bad argument or environment variable
  {_NO_DEVICE}  the device is missing"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit code."""
    try:
        status = _run(argv)
        print(end="", flush=True)
    except KeyboardInterrupt:
        Console().complain("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return _PIPE_CLOSED
    except OSError as error:
        Console().complain(str(error))
        _discard_output()
        return _FAILED
    return status


def _run(argv: Sequence[str] | None) -> int:
    try:
        _require_linux()
    except UnsupportedError as error:
        Console().complain(str(error))
        return _NO_DEVICE
    # These cannot be imported on another system.
    from dnnl_mem.cli import bench, check, info
    from dnnl_mem.drivers.registry import BACKENDS
    from dnnl_mem.engine import Engine

    try:
        arguments = _parser(BACKENDS).parse_args(argv)
    except SystemExit as stop:
        return _BAD_INPUT if stop.code else _OK
    console = Console(arguments.json)
    try:
        if arguments.command == "info":
            info.run(console)
            return _OK
        # Not in a `with` block: after Ctrl-C, closing would wait for a device that may have hung.
        engine = Engine(arguments.device)
        if arguments.command == "check":
            return _OK if check.run(engine, console) else _FAILED
        bench.run(engine, console)
        engine.close()
    except (Error, MemoryError) as error:
        console.complain(str(error))
        console.document({"error": str(error)})
        if isinstance(error, DeviceNotFoundError):
            return _NO_DEVICE
        return _BAD_INPUT if isinstance(error, InvalidArgumentError) else _FAILED
    return _OK


def _parser(backends: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dnnl-mem",
        description="List, check and time the devices that dnnl_mem can use.",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    about_json = "print one JSON object instead of text"
    parser.add_argument("--json", action="store_true", help=about_json)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in {
        "info": "list each device and its abilities, and say why a backend is missing",
        "check": "make real round trips through everything that a device claims",
        "bench": "time maps, transfers and allocation beside the raw driver",
    }.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        command.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help=about_json)
        if name != "info":
            command.add_argument(
                "device",
                nargs="?",
                metavar="DEVICE",
                help=f"one of {', '.join(backends)}, with an optional :index "
                "(default: DNNL_MEM_DEVICE, else the best device present)",
            )
    return parser


def _discard_output() -> None:
    """Python flushes both streams again at exit, and would report the same failure with a traceback."""
    with open(os.devnull, "w") as nowhere:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            os.dup2(nowhere.fileno(), stream.fileno())
