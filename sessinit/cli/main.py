"""Arguments, exit codes and printing."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

import sessinit
from sessinit.cli import convert, diff, doctor, ls, verify
from sessinit.cli.output import MISUSE
from sessinit.core.errors import SessInitError
from sessinit.core.text import printable
from sessinit.core.urls import as_path, redacted
from sessinit.report.render import paint, wants_colour

_EXIT_CODES = "exit status: 0 fine, 1 a difference or a finding, 2 misuse or an unreadable file"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse quotes the arguments that it cannot place, and an address among them may hold a secret."""
        super().error(printable(redacted(" ".join(map(as_path, message.split(" "))))))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="sessinit",
        description="Look into, compare, convert and verify weight files of any format.",
        epilog=f"examples:\n  sessinit ls train_log\n  sessinit diff --help\n\n{_EXIT_CODES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"sessinit {sessinit.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, module: ModuleType, summary: str, *examples: str) -> argparse.ArgumentParser:
        shown = "".join(f"  sessinit {name} {example}\n" for example in examples)
        sub = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"examples:\n{shown}\n{_EXIT_CODES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        sub.set_defaults(run=module.run)
        return sub

    sub = command("ls", ls, "list names, shapes, dtypes and roles", "train_log", "model.safetensors '*attn*' --stats")
    sub.add_argument("path", metavar="PATH")
    sub.add_argument("pattern", metavar="PATTERN", nargs="?", help="a glob, or part of a name")
    sub.add_argument("--tree", action="store_true", help="group the names by scope")
    sub.add_argument("--stats", action="store_true", help="read the values and show their ranges")

    sub = command(
        "diff",
        diff,
        "show what differs between two files",
        "run/ckpt-1 run/ckpt-9 --weights-only",
        "old.npz new.npz --rename '/W$' /kernel",
    )
    sub.add_argument("a", metavar="A")
    sub.add_argument("b", metavar="B")
    _add_selection(sub, "A's")

    sub = command(
        "convert",
        convert,
        "write a file again as a checkpoint, npz or safetensors",
        "train_log weights.safetensors --weights-only --ema --dtype float16",
        "--average run/ckpt-8 run/ckpt-9 soup.safetensors",
        "old.npz new/model --rename '^tower0/' ''",
    )
    sub.add_argument("input", metavar="IN", nargs="+")
    sub.add_argument("output", metavar="OUT", help="NAME.npz, NAME.safetensors, or a checkpoint prefix")
    _add_selection(sub, "the")
    sub.add_argument(
        "--dtype", choices=["float16", "bfloat16", "float32", "float64"], help="cast floating-point entries"
    )
    sub.add_argument("--average", action="store_true", help="write the mean of several inputs")
    sub.add_argument("--overwrite", "--force", action="store_true", help="replace OUT if it exists")

    sub = command("verify", verify, "check the checksums, and look for NaN and infinity", "train_log/ckpt-9")
    sub.add_argument("path", metavar="PATH")

    command("doctor", doctor, "show the versions and devices, and try a load on each device", "--json")
    return parser


def _add_selection(parser: argparse.ArgumentParser, whose: str) -> None:
    parser.add_argument(
        "--rename",
        nargs=2,
        action="append",
        default=[],
        metavar=("REGEX", "TEXT"),
        help=f"rewrite {whose} names; repeatable",
    )
    parser.add_argument("--prefix", help=f"put PREFIX/ before {whose} names, after renaming")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave out a name, a scope or a glob; repeatable",
    )
    parser.add_argument("--weights-only", action="store_true", help="leave out optimizer state and counters")
    parser.add_argument("--ema", action="store_true", help="take each weight's moving average")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        result = arguments.run(arguments)
    except (SessInitError, MemoryError) as error:
        message = str(error) or "out of memory"
        print("sessinit:", message, file=sys.stderr)
        return _print([json.dumps({"error": message})] * arguments.json, MISUSE)
    except KeyboardInterrupt:
        return 130
    if arguments.json:
        return _print([json.dumps(result.data, indent=2)], result.status)
    colour = wants_colour(sys.stdout)
    return _print([paint(text, code, colour) for text, code in result.lines], result.status)


def _print(lines: list[str], status: int) -> int:
    try:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        for line in lines:
            print(line)
        sys.stdout.flush()
    except OSError as error:
        # Python flushes once more on exit, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            print(f"sessinit: cannot print: {error.strerror}", file=sys.stderr)
            return MISUSE
    return status
