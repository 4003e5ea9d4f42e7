"""`map` and `map_reduce`: a row-wise function over chunks of host data."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.host.map.given_output import GivenOutput
from parallel_device.host.map.inputs import Inputs
from parallel_device.host.map.output import NewOutput
from parallel_device.host.map.results import ChunkResults
from parallel_device.host.map.totals import total_for
from parallel_device.host.map.work import Work
from parallel_device.rules import trees
from parallel_device.rules.foreign import Library


def mapping(
    fn: Callable[..., Any], arrays: Sequence[Any], out: Any, size: Any, halo: Any, ragged: bool
) -> "Chunks":
    """The work of `map`, with its arguments checked."""
    halo = checks.integer(halo, "halo", least=0)
    if ragged and halo:
        raise InvalidArgumentError(
            "map cannot take both halo= and ragged=True, because it could not tell which rows of a "
            "result to drop. Map with halo= to a mask first, and then filter by that."
        )
    if ragged and out is not None:
        raise InvalidArgumentError(
            "map cannot take both out= and ragged=True, because the number of rows is not known "
            "beforehand. Drop out=, and use the result."
        )
    inputs = Inputs("map", arrays, size, halo)
    output = NewOutput(inputs, ragged) if out is None else GivenOutput(inputs, out)
    return Chunks(fn, inputs, output)


def reducing(fn: Callable[..., Any], arrays: Sequence[Any], op: Any, size: Any) -> "Chunks":
    """The work of `map_reduce`, with its arguments checked."""
    return Chunks(fn, Inputs("map_reduce", arrays, size, 0), total_for(op))


class Chunks(Work):
    """The chunks of `inputs`, whose results go to `results`."""

    noun = "chunk"

    def __init__(self, fn: Callable[..., Any], inputs: Inputs, results: ChunkResults) -> None:
        checks.function(fn, "fn")
        self._inputs = inputs
        self._results = results
        self.call, self.count, self.total = inputs.call, inputs.count, inputs.rows
        self.reads_in_order = any(source.in_order for source in inputs.sources)
        self.adds_in_order = results.in_order
        libraries = {i: each.library for i, each in enumerate(inputs.sources) if each.library}
        self.function = partial(_on_device, fn, inputs.structure, libraries, results.pack)

    def read(self, index: int) -> Sequence[Any]:
        _, window = self._inputs.locate(index)
        return self._inputs.read(window)

    def name(self, index: int) -> str:
        rows, _ = self._inputs.locate(index)
        return str(rows)

    def describe(self, index: int, arguments: Sequence[Any]) -> str:
        return f"{self.name(index)} of {self.total}"

    def size(self, index: int) -> int:
        rows, _ = self._inputs.locate(index)
        return rows.stop - rows.start

    def accept(self, index: int, result: Any) -> Any:
        return self._results.accept(*self._inputs.locate(index), result)

    def add(self, accepted: Any) -> None:
        self._results.add(accepted)

    def result(self) -> Any:
        return self._results.result()


def _on_device(
    fn: Callable[..., Any],
    structure: trees.Structure,
    libraries: Mapping[int, Library],
    pack: Callable[[Any], Any],
    *parts: Any,
) -> Any:
    """Other libraries' arrays come and go as NumPy's, since torch pickles all of a view's base."""
    __tracebackhide__ = True
    leaves = list(parts)
    for index, library in libraries.items():
        leaves[index] = library.wrap(leaves[index])
    return pack(fn(*trees.unflatten(structure, leaves)))
