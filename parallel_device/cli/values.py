"""Reading the values of options, as `type=` functions for argparse."""

import re
from argparse import ArgumentTypeError

from device_thread import InvalidArgumentError, checks
from parallel_device.runtime.topology import Devices, Topology

DEVICE_FORMS = "a count such as 4, a mesh such as dp=2,tp=2, or names such as CPU:0,CPU:1"
_MAX_SECONDS = 1_000_000  # every platform's timers can count this far

_COUNT = re.compile(r"-?[0-9]{1,18}")
_AXIS = re.compile(rf"(\w+)\s*=\s*({_COUNT.pattern})")


def devices(text: str) -> Devices:
    """`4`, `dp=2,tp=2` or `CPU:0,CPU:1`, as `ParallelDevice` takes it."""
    parsed = _read_devices(text)
    try:
        Topology(parsed)
    except InvalidArgumentError as error:
        raise ArgumentTypeError(str(error)) from None
    return parsed


def seconds(text: str) -> float:
    """A positive length of time."""
    try:
        if 0 < float(text) <= _MAX_SECONDS:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(
        f"{checks.shown(text)} is not a number of seconds above 0 and up to {_MAX_SECONDS:,}"
    )


def _read_devices(text: str) -> Devices:
    if _COUNT.fullmatch(text.strip()):
        return int(text)
    parts = [part.strip() for part in text.split(",")]
    if all(":" in part for part in parts):
        return parts
    mesh: dict[str, int] = {}
    for part in parts:
        axis = _AXIS.fullmatch(part)
        if axis is None:
            raise ArgumentTypeError(f"cannot read {checks.shown(text)}. Give {DEVICE_FORMS}.")
        if axis[1] in mesh:
            raise ArgumentTypeError(f"the axis {axis[1]!r} appears twice. Name each axis once.")
        mesh[axis[1]] = int(axis[2])
    return mesh
