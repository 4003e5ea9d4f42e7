"""Cluster files: flat TOML, with a format version."""

import difflib
import os
import re
import sys
import textwrap
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from device_thread import checks
from device_thread.errors import InvalidArgumentError

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20

# The time and memory that tomllib takes grow with the square of a dotted key's length.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")
_UNQUOTED = re.compile(r"""[^=#]*=\s*[\w.][^"']*""")

Made = TypeVar("Made")


def load(path: str | os.PathLike[str], make: Callable[..., Made], keys: Sequence[str]) -> Made:
    """Call `make` with the file's settings. Errors name the file."""
    try:
        return make(**_settings(_table(text := read_text(path, MAX_BYTES)), keys))
    except tomllib.TOMLDecodeError as error:
        problem = _syntax_problem(str(error), text)
    except RecursionError:
        problem = "nested too deeply to be a cluster file."
    except InvalidArgumentError as error:
        problem = textwrap.shorten(str(error), 300)
    except (OverflowError, ValueError):
        problem = "has a number with too many digits."
    raise InvalidArgumentError(f"{os.fspath(path)}: {problem}")


def save(path: str | os.PathLike[str], settings: Mapping[str, Any]) -> None:
    """Write settings so that they read back exactly."""
    lines = [f"format_version = {FORMAT_VERSION}", "# Numbers are in seconds and bytes."]
    for key, value in settings.items():
        if key == "curve":
            lines += ["curve = [", *(f"    [{size!r}, {time!r}]," for size, time in value), "]"]
        else:
            lines.append(f'{key} = "{value}"' if isinstance(value, str) else f"{key} = {value!r}")
    Path(path).write_text("\n".join(lines) + "\n", encoding="utf-8")


def read_text(path: str | os.PathLike[str], limit: int) -> str:
    """A text file as editors save it, with any byte-order mark, line ends and spaces."""
    with open(path, "rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise InvalidArgumentError(f"larger than {limit >> 20} MiB. Is it the right file?")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")  # a micro sign from an older Windows editor
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")


def _table(text: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):
        raise RecursionError
    table = tomllib.loads(text)
    if any(isinstance(value, int) and abs(value) > sys.float_info.max for value in table.values()):
        raise OverflowError
    return table


def _syntax_problem(error: str, text: str) -> str:
    """What tomllib says, with the line that it means."""
    reason, _, place = error.rpartition(" (at ")
    number = re.match(r"line (\d+)", place)
    line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
    problem = f"not valid TOML: {textwrap.shorten(reason, 100)} (at {place}: {checks.shown(line)}."
    if _UNQUOTED.fullmatch(line):
        return f'{problem} Text with units needs quotes: latency = "5 us".'
    return problem


def _settings(table: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for written, value in table.items():
        key = written.strip().lower().replace("-", "_")
        if key in settings:
            raise InvalidArgumentError(f"{key} is given twice.")
        settings[key] = value
    version = settings.pop("format_version", FORMAT_VERSION)
    if type(version) is not int or version < 1:
        raise InvalidArgumentError(
            f"format_version is {checks.shown(version)}. Write format_version = {FORMAT_VERSION}."
        )
    if version != FORMAT_VERSION:
        raise InvalidArgumentError(
            f"format_version is {checks.shown(version)}, but this release reads version "
            f"{FORMAT_VERSION}. Upgrade parallel-device."
        )
    for key, value in settings.items():
        if isinstance(value, dict):
            raise InvalidArgumentError(
                f"{checks.shown(key)} is a table. Remove its heading: all keys are at the top."
            )
        if key not in keys:
            close = difflib.get_close_matches(key[:50], [*keys, "format_version"], 1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(keys)}."
            raise InvalidArgumentError(f"unknown key {checks.shown(key)}. {hint}")
    for key, example in (("latency", "5 us"), ("bandwidth", "25 GB/s")):
        if key not in settings:
            raise InvalidArgumentError(f'{key} is missing. Add a line such as {key} = "{example}".')
    return settings
