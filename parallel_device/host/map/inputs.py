"""All the inputs of one `map` or `map_reduce`, and the bounds of its chunks."""

from collections.abc import Sequence
from typing import Any

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.host.map import kinds, sources
from parallel_device.host.map.kinds import Rows
from parallel_device.rules import trees
from parallel_device.rules.leaves import UnfitLeafError
from parallel_device.runtime.failures import outcomes

MIN_CHUNKS = 64
"""So that short inputs keep every device busy. It cannot depend on how many there are."""
MIN_HALOS = 4
"""A chunk is at least so many halos long, or most of the work would be dropped."""


class Inputs:
    """The inputs of a map, and where they are cut. That depends on the data alone."""

    def __init__(self, call: str, arrays: Sequence[Any], size: int | None, halo: int) -> None:
        self.call = call
        self.halo = halo
        leaves, self.structure = trees.flatten_arrays(tuple(arrays), "arrays")
        if not leaves:
            raise InvalidArgumentError(f"{call} needs at least one array after the function")
        self.axis: kinds.AxisName = None
        found: list[sources.Source] = []
        widest = 1
        try:
            for leaf in leaves:
                source = sources.source_of(leaf)
                self.axis = kinds.row_axis(leaf, self.axis)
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
        rows, halo = Rows(index * self._size, min((index + 1) * self._size, self.rows)), self.halo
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
