"""The life of a rank: it runs the script as `python` would, and says how that ended."""

import atexit
import builtins
import faulthandler
import importlib.util
import os
import signal
import sys
import time
import traceback
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType

from . import _clock, _comms, _failures, _uncovered
from ._link import link

PRELOADED: dict[str, ModuleType] = {}
"""The server's modules. It fills this before the first fork."""


def run(channel: int, dumps: int, stdin: int, stdout: int, stderr: int) -> None:
    """Wait for the device's word, and run its script. The stack goes to `dumps` on SIGURG."""
    for descriptor in channel, dumps:
        os.set_inheritable(descriptor, False)
    _take_streams(stdin, stdout, stderr)
    faulthandler.enable(dumps, all_threads=False)
    faulthandler.register(signal.SIGURG, dumps, all_threads=False)
    link.open(channel)
    job = link.job
    os.chdir(job["directory"])
    os.environ.clear()
    os.environ.update(job["environment"])
    sys.argv = job["argv"]
    sys.meta_path.insert(0, _uncovered.Modules())
    _comms.join_the_world()
    if link.is_simulated:
        vars(time)["sleep"] = _clock.sleep
    atexit.register(_say_goodbye)  # before the script's handlers, and so after them
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    try:
        exec(_load_module(main) if job["is_module"] else _load_file(main), vars(main))
    except SystemExit as exit:
        if exit.code and link.is_free:
            message = None if isinstance(exit.code, int) else str(exit.code)
            link.ask("exit", _failures.frames_of(exit), message)
        raise
    except BaseException as error:
        if link.is_forked:
            raise
        _fail(error)


def _take_streams(*descriptors: int) -> None:
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(descriptors[number], number)
        os.close(descriptors[number])
        old, mode = getattr(sys, name), "w" if number else "r"
        # Line by line, so that little is lost if the rank is killed.
        new = open(number, mode, 1, old.encoding, old.errors, closefd=False)  # noqa: SIM115
        vars(sys).update({name: new, f"__{name}__": new})


def _load_file(main: ModuleType) -> CodeType:
    path = main.__file__ = os.path.abspath(sys.argv[0])
    loader = main.__loader__ = SourceFileLoader("__main__", path)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    return compile(loader.get_data(path), path, "exec", dont_inherit=True)


def _load_module(main: ModuleType) -> CodeType:
    sys.path.insert(0, os.getcwd())
    name = sys.argv[0]
    spec = importlib.util.find_spec(name)
    if spec is not None and spec.submodule_search_locations is not None:
        name += ".__main__"
        spec = importlib.util.find_spec(name)
    if spec is None:
        raise ModuleNotFoundError(f"No module named {name!r}")
    vars(main).update(vars(importlib.util.module_from_spec(spec)), __name__="__main__")
    sys.argv[0] = spec.origin or name
    code: CodeType = main.__loader__.get_code(name)  # type: ignore[union-attr]
    return code


def _fail(error: BaseException) -> None:
    if sys.excepthook is not sys.__excepthook__:
        try:
            sys.excepthook(type(error), error, error.__traceback__)
        except BaseException:
            traceback.print_exc()
    if not link.is_free:
        link.give_up(error, "while another thread was in an MPI call")
    link.fail(_failures.record_of(error))
    sys.exit(1)


def _say_goodbye() -> None:
    if link.is_free:
        link.ask("goodbye", f"{__package__}.MPI" in sys.modules)
    if link.is_strict:
        # Python is about to take apart all that `sys.modules` holds. For the server's modules that
        # does nothing useful, and takes half the time of a short run.
        for name in PRELOADED.keys() - {"sys", "builtins", "__main__"}:
            sys.modules.pop(name, None)
