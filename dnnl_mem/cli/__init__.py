"""The `dnnl-mem` command. Its options, exit codes and JSON are public; its modules are not."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable, Sequence

import dnnl_mem as dm
from dnnl_mem.cli.console import Console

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
        _ = dm.Engine  # On a system other than Linux, the first use of the library raises.
    except dm.UnsupportedError as error:
        Console().complain(str(error))
        return _NO_DEVICE
    # Imported here, so that Ctrl-C during a slow import is handled too.
    from dnnl_mem.cli import bench, check, info

    try:
        arguments = _parser(info.BACKENDS).parse_args(argv)
    except SystemExit as stop:
        return _BAD_INPUT if stop.code else _OK
    console = Console(arguments.json)
    try:
        if arguments.command == "info":
            info.run(console)
        elif arguments.command == "bench":
            bench.run(arguments.device, console)
        elif not check.run(arguments.device, console):
            return _FAILED
    except (dm.Error, MemoryError) as error:
        console.complain(str(error))
        console.document({"error": str(error)})
        if isinstance(error, dm.DeviceNotFoundError):
            return _NO_DEVICE
        return _BAD_INPUT if isinstance(error, dm.InvalidArgumentError) else _FAILED
    return _OK


def _parser(backends: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dnnl-mem",
        description="List, check and time the devices that dnnl_mem can use.",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {dm.__version__}")
    about_json = "print one JSON object instead of text"
    parser.add_argument("--json", action="store_true", help=about_json)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in {
        "info": "list each device and its abilities, and say why a backend is missing",
        "check": "make real round trips through everything that devices claim, and between each pair",
        "bench": "time maps, transfers and allocation beside a baseline",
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
    """Redirect stdout and stderr, or Python would flush them at exit and report the same failure again."""
    with open(os.devnull, "w") as nowhere:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            os.dup2(nowhere.fileno(), stream.fileno())
