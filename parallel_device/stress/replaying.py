"""`replay`, and all that it takes to repeat a failure."""

import math
import os
import shlex
import zlib
from collections.abc import Callable
from dataclasses import replace

from device_thread import checks
from device_thread.errors import FailedPreconditionError
from parallel_device.runtime.failures import outcomes
from parallel_device.stress import telling, tokens
from parallel_device.stress.checking import Checker
from parallel_device.stress.report import Failure
from parallel_device.stress.running import Program, Run, Runner, function_of


def replay(program: Program, token: str) -> None:
    """Run the failure of `token` again, and raise its error.

    If the program makes the same calls and no longer fails, return. If it has changed so that the
    schedule does not fit, raise `FailedPreconditionError`: that would be no evidence of a fix.
    """
    __tracebackhide__ = True
    failure = reproduce(program, token)
    if failure is not None:
        outcomes.add_note(failure.error, f"Replayed as {failure.kind}. {failure.recipe}")
        raise failure.error


def reproduce(
    program: Program, text: str, command: Callable[[str], str] | None = None
) -> Failure | None:
    """As `replay`, but return the failure."""
    checks.function(program, "program")
    token = tokens.decode(text)
    # Only a hang needs limits, and without them there is time for a debugger.
    switches, milliseconds = token.limits if token.kind == "hang" else (math.inf, math.inf)
    with Runner(program, switches, milliseconds / 1000) as runner:
        checker = Checker(runner, same_across_devices=token.kind == "device_count")
        run, failure = checker.check(token.trial, token.shape)
        if failure is not None:
            command = command or command_for(program)
            return with_token(failure, run, tokens.encode(token), command, number=1)
        cannot_compare = token.kind in ("nondeterminism", "recovery")
        if cannot_compare and (error := checker.plain_run(token.trial).error) is not None:
            raise error
    if token.program != name_checksum(program):
        problem = "it was made for a program of another name"
    elif not run.seen.controller.fits or len(run.seen.injected) < len(token.trial.injections):
        problem = "the program now makes other calls, so the failing schedule could not be followed"
    else:
        return None
    raise FailedPreconditionError(
        f"the token no longer fits: {problem}. Nothing failed, but that shows nothing. "
        "Run the stress test again."
    )


def with_token(
    failure: Failure, run: Run, token: str, command: Callable[[str], str], number: int
) -> Failure:
    """`failure`, with all that it takes to repeat `run`."""
    return replace(
        failure,
        token=token,
        devices=run.trial.count,
        steps=telling.steps(run),
        run=number,
        confirmed=True,
        command=command(token),
    )


def name_checksum(program: Program) -> int:
    """What a token keeps of its program's name."""
    function = function_of(program)
    return zlib.crc32(getattr(function, "__name__", type(function).__name__).encode()) & 0x3FFF


def command_for(program: Program) -> Callable[[str], str]:
    """The command line if it can reach the program, and else the Python call."""
    code, name = getattr(program, "__code__", None), getattr(program, "__qualname__", "")
    if code is None or not name.isidentifier() or not os.path.isfile(code.co_filename):
        return lambda token: f'replay(program, "{token}")'
    file = code.co_filename
    file = os.path.relpath(file) if file.startswith(os.getcwd() + os.sep) else file
    target = shlex.quote(file if name == "main" else f"{file}:{name}")
    return lambda token: f"parallel-device stress {target} --replay {token}"
