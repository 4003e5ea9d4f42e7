"""Replay tokens: a failing trial as one short word.

A token is "pd1-" or "pd2-" and then, in lower-case base 32, a list of variable-length integers
followed by their CRC-32. `encode` gives the order. It writes version 1 wherever that can say all.
"""

import base64
import re
import sys
import zlib
from collections.abc import Iterator
from typing import NamedTuple, get_args

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.rules.topology import MAX_AXES, MAX_DEVICES
from parallel_device.stress.controller import Shape
from parallel_device.stress.strategies import STRATEGIES
from parallel_device.stress.trial import (
    HOST,
    Asked,
    Injection,
    Kind,
    Layout,
    Moment,
    Script,
    Seeded,
    Trial,
)

VERSION = 2
MAX_CHARACTERS = 4096
MAX_SWITCHES = 12
"""A longer script would make a long token, so the seed that it came from is stored instead."""

_KINDS: tuple[Kind, ...] = get_args(Kind)


class Token(NamedTuple):
    """A trial, and enough of how it went to tell whether a program still fits it."""

    trial: Trial
    kind: Kind
    shape: Shape
    program: int  # a checksum of its name
    limits: tuple[int, int]  # for a hang: switches and milliseconds


def encode(token: Token) -> str:
    """The text of a token."""
    trial = token.trial
    mesh, seeded = not isinstance(trial.devices, int), isinstance(trial.schedule, Seeded)
    version, has_faults = _version(token), bool(trial.injections)
    flags = trial.lines, trial.buffered, mesh, seeded, has_faults, trial.late, trial.never_buffered
    numbers = [sum(flag << bit for bit, flag in enumerate(flags)), _KINDS.index(token.kind)]
    numbers += (token.program, *token.shape, trial.seed)
    if isinstance(trial.devices, int):
        numbers.append(trial.devices)
    else:
        numbers.append(len(trial.devices))
        for axis, size in trial.devices:
            numbers += (size, len(axis), *map(ord, axis))
    if version == 1:
        numbers += trial.injections[0] if has_faults else ()
    else:
        numbers += trial.misses, len(trial.injections), len(trial.answers)
        for step, rank, call in trial.injections:
            numbers += step, rank + 1, call
        for asked, answer in trial.answers:
            numbers += *asked, answer + 1
    numbers += token.limits if token.kind == "hang" else ()
    if isinstance(trial.schedule, Seeded):
        numbers += trial.schedule
    else:
        for (rank, points, repeat), chosen in trial.schedule:
            numbers += (rank + 1, points, repeat, chosen)
    data = b"".join(map(_varint, numbers))
    text = base64.b32encode(data + zlib.crc32(data).to_bytes(4)).decode()
    return f"pd{version}-{text.rstrip('=').lower()}"


def decode(text: object) -> Token:
    """Read a token, or say what is wrong with it."""
    if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
        raise _refusal(text, "is not a replay token")
    plain = "".join(text.split()).lower()  # terminals wrap lines
    match = re.fullmatch(r"pd([0-9]{1,4})-(.*)", plain)
    if match is None:
        raise _refusal(text, "is not a replay token")
    if not 1 <= int(match[1]) <= VERSION:
        raise InvalidArgumentError(
            f"the token has version {match[1]}, but this release reads 1 to {VERSION}. "
            "Upgrade parallel-device."
        )
    try:
        data = base64.b32decode(match[2].upper() + "=" * (-len(match[2]) % 8))
        token = _read(int(match[1]), _numbers(data[:-4]))
        # This checks the checksum, and that nothing was left over.
        if encode(token) == plain and _is_possible(token):
            return token
    except (ValueError, IndexError, StopIteration, OverflowError):
        pass
    raise _refusal(text, "is damaged")


def _version(token: Token) -> int:
    trial = token.trial
    has_new_faults = len(trial.injections) > 1 or any(x.rank == HOST for x in trial.injections)
    is_new = has_new_faults or trial.late or trial.never_buffered or token.kind == "shared_write"
    return 2 if is_new else 1


def _read(version: int, numbers: Iterator[int]) -> Token:
    def take(count: int) -> list[int]:
        return [next(numbers) for _ in range(count)]

    flags, kind, program, points, checksum, seed, count = take(7)
    lines, buffered, mesh, seeded, injected, late, never = (flags >> n & 1 == 1 for n in range(7))
    devices: Layout = count
    if mesh:
        axes = []
        for _ in range(count):
            size, length = take(2)
            axes.append(("".join(map(chr, take(length))), size))
        devices = tuple(axes)
    if version == 1:
        misses, injections, answers = 0, [Injection(*take(3))] if injected else [], []
    else:
        misses, faults, answered = take(3)
        threes, fours = [take(3) for _ in range(faults)], [take(4) for _ in range(answered)]
        injections = [Injection(step, rank - 1, call) for step, rank, call in threes]
        answers = [(Asked(*asked), answer - 1) for *asked, answer in fours]
    switches, milliseconds = take(2) if _KINDS[kind] == "hang" else (0, 0)
    schedule: Script | Seeded
    if seeded:
        schedule = Seeded(*take(3))
    else:
        rest = zip(numbers, numbers, numbers, numbers, strict=True)
        schedule = tuple(
            (Moment(rank - 1, at, repeat), chosen) for rank, at, repeat, chosen in rest
        )
    trial = Trial(
        devices,
        seed,
        lines,
        buffered,
        schedule,
        tuple(injections),
        late,
        tuple(answers),
        never,
        misses,
    )
    return Token(trial, _KINDS[kind], Shape(points, checksum), program, (switches, milliseconds))


def _is_possible(token: Token) -> bool:
    """Whether a search could have made the token."""
    devices, schedule = token.trial.devices, token.trial.schedule
    if not isinstance(devices, int):
        names = {axis for axis, _ in devices if axis}
        if not 0 < len(names) == len(devices) <= MAX_AXES:
            return False
    if isinstance(schedule, Seeded) and (
        schedule.strategy >= len(STRATEGIES) or schedule.length > sys.maxsize
    ):
        return False
    return 1 <= token.trial.count <= MAX_DEVICES and token.limits[1] <= sys.float_info.max


def _varint(number: int) -> bytes:
    data = bytearray()
    while number > 0x7F:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*data, number])


def _numbers(data: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in data:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield number
            number = shift = 0


def _refusal(text: object, problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{checks.shown(text)} {problem}. Copy the whole word that begins with 'pd'."
    )
