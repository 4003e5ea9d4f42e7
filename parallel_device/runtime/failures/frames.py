"""Sites and tracebacks for code that has run in another process."""

import ast
from collections.abc import Sequence
from types import FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple, cast

from parallel_device.runtime.failures.stacks import Site


class _Code(NamedTuple):
    """As much of a code object as a `Site` needs."""

    co_filename: str
    co_name: str


def site_at(file: str, line: int, function: str) -> Site:
    """A site that needs no code, and that pickles."""
    return cast(Site, (_Code(file, function), line))


class Frame(NamedTuple):
    """One entry of a traceback. A notebook needs `first_line` to find the function's source."""

    file: str
    name: str
    qualified_name: str
    first_line: int
    line: int
    module: dict[str, Any]  # its name and file

    @classmethod
    def of(cls, frame: FrameType, line: int | None) -> "Frame":
        code = frame.f_code
        module = {
            k: v for k in ("__name__", "__file__") if type(v := frame.f_globals.get(k)) is str
        }
        names = code.co_filename, code.co_name, code.co_qualname
        return cls(*names, min(code.co_firstlineno, line or 0), line or 0, module)

    def rebuild(self) -> TracebackType:
        """Only running code makes a frame, so this runs a stand-in that raises on the same line.

        It is a generator, whose frame does not keep its callers, and so the error, alive.
        """
        module = ast.parse("def stand_in(): raise Exception; yield")
        for node in cast(Any, ast.walk(module)):
            node.lineno = node.end_lineno = self.line
            node.col_offset = node.end_col_offset = -1  # unknown, so that nothing is underlined
        module.body[0].lineno = self.first_line
        code = compile(module, self.file, "exec").co_consts[0]
        code = code.replace(co_name=self.name, co_qualname=self.qualified_name)
        try:
            next(FunctionType(code, dict(self.module))())
        except Exception as error:
            return cast(TracebackType, cast(TracebackType, error.__traceback__).tb_next)
        raise AssertionError("the stand-in did not raise")


def traceback_of(frames: Sequence[Frame]) -> TracebackType | None:
    """A traceback through these frames, outermost first."""
    head = None
    for frame in reversed(frames):
        entry = frame.rebuild()
        entry.tb_next, head = head, entry
    return head
