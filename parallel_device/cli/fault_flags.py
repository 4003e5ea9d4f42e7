"""Reading `--fault slow:rank=3,factor=2`. The keys are those of the fault's class."""

import builtins
import dataclasses
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any

from device_thread import InvalidArgumentError, checks
from parallel_device.cli import values
from parallel_device.simulation.faults import Corrupt, Delay, Fail, Fault, Hang, Slow, SlowLink

_KINDS: dict[str, tuple[type[Fault], str]] = {
    "fail": (Fail, "rank=1,step=2"),
    "delay": (Delay, "rank=1,seconds=5ms"),
    "hang": (Hang, "rank=1,call=3"),
    "corrupt": (Corrupt, "rank=1"),
    "slow": (Slow, "rank=1,factor=2"),
    "slow-link": (SlowLink, "rank=1,factor=10"),
}
EXAMPLES = ", ".join(f"{name}:{example}" for name, (_, example) in _KINDS.items())


def fault(text: str) -> Fault:
    """One fault, as a `type=` function for argparse."""
    values.refuse_thousands(text)
    name, _, settings = text.partition(":")
    name = name.strip().lower().replace("_", "-").replace("slowlink", "slow-link")
    if name not in _KINDS:
        raise ArgumentTypeError(f"{checks.shown(text)} is no fault. Write one like {EXAMPLES}")
    kind, example = _KINDS[name]
    try:
        return kind(**_arguments(kind, settings))
    except InvalidArgumentError as error:
        raise ArgumentTypeError(
            f"{checks.shown(text)}: {str(error).rstrip('.')}. For example: {name}:{example}"
        ) from None


def _arguments(kind: type[Fault], settings: str) -> dict[str, Any]:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    arguments = {}
    for setting in filter(str.strip, settings.split(",")):
        key, _, value = map(str.strip, setting.partition("="))
        if key not in fields:
            raise InvalidArgumentError(
                f"{checks.shown(key)} is none of its keys, which are {', '.join(fields)}"
            )
        if key in arguments:
            raise InvalidArgumentError(f"{key} is given twice. Repeat --fault for several faults")
        read, wanted = _READERS.get(key, (_whole_number, "a whole number of up to 18 digits"))
        try:
            arguments[key] = read(value)
        except ValueError:
            raise InvalidArgumentError(f"{key} must be {wanted}") from None
    for key, field in fields.items():
        if key not in arguments and field.default is dataclasses.MISSING:
            raise InvalidArgumentError(f"{key} is missing")
    return arguments


def _whole_number(text: str) -> int:
    if abs(number := int(text)) >= 10**18:
        raise ValueError(text)
    return number


def _exception(name: str) -> type[Exception]:
    kind = getattr(builtins, name, None)
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        raise ValueError(name)
    try:
        kind()
    except TypeError:
        raise ValueError(name) from None
    return kind


_READERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "seconds": (str, "a time"),  # `Delay` reads units itself
    "factor": (float, "a number"),
    "error": (_exception, "a built-in exception that needs no arguments, such as MemoryError"),
}
