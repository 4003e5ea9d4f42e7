"""`map` and `map_reduce`: a row-wise function over chunks of host data."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.host.map import sources
from parallel_device.host.map.given_output import GivenOutput
from parallel_device.host.map.kinds import Rows
from parallel_device.host.map.output import NewOutput
from parallel_device.host.map.results import ChunkResults
from parallel_device.host.map.totals import total_for
from parallel_device.host.map.work import Work
from parallel_device.rules import trees
from parallel_device.rules.foreign import Library
from parallel_device.rules.leaves import UnfitLeafError
from parallel_device.runtime.failures import outcomes

MIN_CHUNKS = 64
"""So that short inputs keep every device busy. It cannot depend on how many there are."""
MIN_HALOS = 4
"""A chunk is at least so many halos long, or most of the work would be dropped."""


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
    if out is None:
        return Chunks(fn, inputs, NewOutput(inputs.rows, halo, ragged))
    in_memory = [each.value for each in inputs.sources if type(each) is sources.InMemory]
    return Chunks(fn, inputs, GivenOutput(out, inputs.rows, in_memory, halo))


def reducing(fn: Callable[..., Any], arrays: Sequence[Any], op: Any, size: Any) -> "Chunks":
    """The work of `map_reduce`, with its arguments checked."""
    return Chunks(fn, Inputs("map_reduce", arrays, size, 0), total_for(op))


class Inputs:
    """The inputs of a map, and where they are cut. That depends on the data alone."""

    def __init__(self, call: str, arrays: Sequence[Any], size: int | None, halo: int) -> None:
        self.call = call
        self._halo = halo
        leaves, self.structure = trees.flatten_arrays(tuple(arrays), "arrays")
        if not leaves:
            raise InvalidArgumentError(f"{call} needs at least one array after the function")
        found: list[sources.Source] = []
        widest = 1
        try:
            for leaf in leaves:
                source = sources.source_of(leaf)
                if found and source.rows != found[0].rows:
                    raise UnfitLeafError(
                        f"has {source.rows} rows, but {self._name(0)} has {found[0].rows}. All "
                        "arrays must have the same number of rows. To give every chunk a whole "
                        "array, let the function capture it."
                    )
                if size is None:
                    widest = max(widest, source.row_bytes())
                found.append(source)
        except Exception as error:
            self._blame(error, len(found), "the size")
            raise
        self.rows = found[0].rows
        if size is None:
            most = max(source.chunk_bytes for source in found) // widest
            size = max(1, MIN_HALOS * halo, min(most, self.rows // MIN_CHUNKS))
        self._size = checks.integer(size, "chunk_rows", least=1)
        self.sources = [source.for_chunks_of(self._size) for source in found]
        # No rows make one empty chunk, from which the result takes its form.
        self.count = max(1, -(-self.rows // self._size))

    def locate(self, index: int) -> tuple[Rows, Rows]:
        """The rows of a chunk, and the window of rows that the function gets for it."""
        rows, halo = Rows(index * self._size, min((index + 1) * self._size, self.rows)), self._halo
        if not halo:
            return rows, rows
        # A short chunk at either end gets more on its other side, since functions such as
        # `np.convolve` go wrong on fewer rows than one whole window.
        whole = 2 * halo + 1
        start = min(rows.start - halo, self.rows - whole)
        return rows, Rows(max(0, start), min(max(rows.stop + halo, whole), self.rows))

    def read(self, rows: Rows) -> list[Any]:
        """These rows of each input."""
        parts: list[Any] = []
        try:
            for source in self.sources:
                parts.append(source.read(rows))
        except Exception as error:
            self._blame(error, len(parts), rows)
            raise
        return parts

    def _name(self, index: int) -> str:
        return trees.path("arrays", self.structure, index)

    def _blame(self, error: Exception, index: int, what: object) -> None:
        """Name the input at fault: in an error of our own, or in a note on the source's."""
        if isinstance(error, UnfitLeafError):
            raise InvalidArgumentError(f"in {self.call}, {self._name(index)} {error}") from None
        outcomes.add_note(error, f"Raised in {self.call}, reading {what} of {self._name(index)}")


class Chunks(Work[tuple[Rows, Rows]]):
    """The chunks of `inputs`, whose results go to `results`. A piece is rows and their window."""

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

    def locate(self, index: int) -> tuple[Rows, Rows]:
        return self._inputs.locate(index)

    def read(self, piece: tuple[Rows, Rows]) -> Sequence[Any]:
        return self._inputs.read(piece[1])

    def name(self, piece: tuple[Rows, Rows]) -> str:
        return str(piece[0])

    def describe(self, piece: tuple[Rows, Rows], arguments: Sequence[Any]) -> str:
        return f"{piece[0]} of {self.total}"

    def size(self, piece: tuple[Rows, Rows]) -> int:
        return piece[0].stop - piece[0].start

    def accept(self, piece: tuple[Rows, Rows], result: Any) -> Any:
        return self._results.accept(*piece, result)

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
