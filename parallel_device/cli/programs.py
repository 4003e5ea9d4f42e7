"""Finding and loading a program: a function that takes a device."""

import argparse
import importlib
import importlib.util
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

from parallel_device import ParallelDevice, ParallelDeviceError
from parallel_device.cli import failures
from parallel_device.cli.failures import UsageError
from parallel_device.compat import mpi4py_program

Program: TypeAlias = Callable[[ParallelDevice], object]

_FOR_MPI4PY = "To run a program that is written for mpi4py, add --mpi4py."


def load(
    options: argparse.Namespace, on_module: Callable[[ModuleType], object] = lambda _: None
) -> Program:
    """Load the `file.py[:name]` or `package.module[:name]` of a command, and set its `sys.argv`.

    What the program's own top level raises is passed on, since that is no mistake of usage.
    `on_module` is called with the loaded module.
    """
    if options.mpi4py:
        return _of_mpi4py(options)
    source, name = _split(options.program)
    sys.argv = [source, *options.arguments]
    try:
        module = _load_module(source) if _is_module(source) else _load_file(source)
    except ModuleNotFoundError as error:
        if error.name == "mpi4py":
            error.add_note(_FOR_MPI4PY)
        raise
    on_module(module)
    return _function(module, source, name)


def file_of(target: str) -> str:
    """The file that `load` would read, found without running any code."""
    source, _ = _split(target)
    if not _is_module(source):
        return source
    folders, file = [os.getcwd(), *sys.path], None
    for part in source.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return source
        folders, file = list(spec.submodule_search_locations or ()), spec.origin
    return file or source


def _of_mpi4py(options: argparse.Namespace) -> Program:
    warnings.showwarning = failures.show_warning  # type: ignore[assignment]
    compare = getattr(options, "compare_output", False)
    try:
        return mpi4py_program(options.program, options.arguments, compare_output=compare)
    except ParallelDeviceError as error:
        raise UsageError(str(error)) from None


def _split(target: str) -> tuple[str, str]:
    source, colon, name = target.rpartition(":")
    is_whole = not colon or os.path.isfile(target) or target.endswith(".py")
    return (target, "main") if is_whole else (source, name)


def _is_module(source: str) -> bool:
    is_file = source.endswith(".py") or os.path.isfile(source)
    return not is_file and all(part.isidentifier() for part in source.split("."))


def _load_file(source: str) -> ModuleType:
    path = Path(os.path.abspath(source))
    try:
        code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
    except OSError as error:
        raise UsageError(f"cannot read {source!r}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:  # early Python 3.11 has ValueError for NUL bytes
        raise _unreadable(source, error) from None

    # Under its own name, pickle and the modules beside it find this very module. It is never
    # `__main__`, whose guarded block would run, and it never displaces a loaded module.
    name = path.stem if path.stem not in sys.modules and "." not in path.stem else "__program__"
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    sys.path.insert(0, str(path.resolve().parent))
    exec(code, vars(module))
    return module


def _load_module(source: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise  # the program is there, and something that it imports is not
        raise UsageError(
            f"there is no file or module {source!r}. Give file.py or package.module."
        ) from None
    except SyntaxError as error:
        parent = source.rpartition(".")[0]
        spec = importlib.util.find_spec(source) if not parent or parent in sys.modules else None
        if spec is None or spec.origin != error.filename:
            raise
        raise _unreadable(source, error) from None


def _unreadable(source: str, error: Exception) -> UsageError:
    if not isinstance(error, SyntaxError) or not error.lineno:
        return UsageError(f"{source} is not Python source: {error}")
    line = f"\n    {error.text.strip()}" if error.text else ""
    return UsageError(f"{source}:{error.lineno}: {type(error).__name__}: {error.msg}{line}")


def _function(module: ModuleType, source: str, name: str) -> Program:
    function: Program | None = getattr(module, name, None)
    if not callable(function):
        own = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        raise UsageError(
            f"{source} has no function {name!r}. Define `def {name or 'main'}(device):`"
            + (f", or pick one of {', '.join(own)} with {source}:NAME." if own else ".")
            + (f" {_FOR_MPI4PY}" if "mpi4py.MPI" in sys.modules else "")
        )
    lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(test(function) for test in lazy):
        raise UsageError(
            f"{name} in {source} is async or a generator, so calling it would run nothing. "
            "Make it a plain function."
        )
    try:
        inspect.signature(function, follow_wrapped=False).bind("device")
    except TypeError:
        raise UsageError(
            f"{name} in {source} must take one argument, the device: `def {name}(device):`."
        ) from None
    except ValueError:
        pass  # compiled functions may not tell their signature
    return function
