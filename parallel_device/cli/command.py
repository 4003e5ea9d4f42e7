"""From the command line to a subcommand, and from its end to an exit status."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from loguru import logger

import parallel_device
from device_thread import gate
from device_thread.errors import printable
from parallel_device.cli import failures, outputs
from parallel_device.cli.failures import Status, UsageError

# Each is a module with `add_arguments(parser)` and `perform(options)`. Its docstring is its help.
_SUBCOMMANDS = "run", "simulate", "stress", "calibrate"
_WITHOUT_A_PROGRAM = {"calibrate"}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status.

    The program takes over `sys.argv`, `sys.path` and the time limit of the whole process.
    """
    with outputs.ending_at_a_closed_pipe():
        return _perform(_parse(list(sys.argv[1:] if argv is None else argv)))


def _perform(options: argparse.Namespace) -> Status:
    if options.verbose:
        logger.enable("parallel_device")
        logger.enable("device_thread")
    try:
        outputs.refuse_overwriting(options)
        with outputs.ending_at_a_closed_pipe(), failures.telling_of_exits():
            _module(options.subcommand).perform(options)
    except UsageError as error:
        print(printable(f"parallel-device: {error}"), file=sys.stderr)
        return Status.USAGE
    except SystemExit:
        raise  # the status has been chosen
    except BaseException as error:
        failures.show(error, internals=options.verbose)
        return Status.INTERRUPTED if isinstance(error, KeyboardInterrupt) else Status.FAILED
    return Status.OK


def _module(subcommand: str) -> ModuleType:
    return importlib.import_module(f"parallel_device.cli.{subcommand}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="parallel-device", description="Run a NumPy program on several devices.")
    version = f"%(prog)s {parallel_device.__version__}, with the {gate.KIND} gate"
    parser.add_argument("--version", action="version", version=version)
    choices = parser.add_subparsers(dest="subcommand", required=True)
    # Only the one that is named is loaded, so that `run` starts without the simulator.
    for name in set(words[:1]).intersection(_SUBCOMMANDS) or _SUBCOMMANDS:
        module = _module(name)
        subparser = choices.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            allow_abbrev=False,
        )
        if name not in _WITHOUT_A_PROGRAM:
            subparser.epilog = "Whatever follows -- is the program's own sys.argv."
            subparser.add_argument(
                "program", help="file.py or package.module, with :name if the function is not main"
            )
            subparser.add_argument(
                "--mpi4py",
                action="store_true",
                help="the program is written for mpi4py, and runs as __main__ on every rank",
            )
        module.add_arguments(subparser)
        subparser.add_argument(
            "-v", "--verbose", action="store_true", help="show the library's log and its frames"
        )

    # What argparse makes of `--` differs between Python versions, so it never sees a program's.
    end = words.index("--") if "--" in words else len(words)
    ours = _module("stress").spell_out(words[:end]) if words[:1] == ["stress"] else words[:end]
    options, unknown = parser.parse_known_args(ours)
    if options.subcommand in _WITHOUT_A_PROGRAM:
        return parser.parse_args(words)
    if unknown:
        choices.choices[options.subcommand].error(
            f"unrecognized arguments: {' '.join(unknown)}. Put the program's own after --."
        )
    options.arguments = words[end + 1 :]
    return options
