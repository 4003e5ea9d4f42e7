"""Halos, filters, sources and operators in `map` and `map_reduce`, and their errors' advice."""

import collections
import dataclasses
import functools
import operator
import threading
from pathlib import Path

import numpy as np
import pytest

import parallel_device as pdev
from tests.contract.arrays import assert_mentions, assert_same

X = np.arange(12.0)


def smooth(x):
    return np.convolve(x, np.arange(7.0), "same")


def odd(x):
    return x[x % 2 == 1]


class Lines:
    """A source that seeks in a file, and so must not be read by two threads at once."""

    def __init__(self, rows):
        self.rows, self.place, self.reads = rows, 0, []

    def __len__(self):
        return self.rows

    def __getitem__(self, rows):
        self.place = rows.start
        self.reads.append((rows.start, rows.stop))
        if len(self.reads) > 1:  # the host has measured the first row
            pdev.sleep(0.001)
        return [f"line {number}" for number in range(self.place, rows.stop)]


@pytest.mark.parametrize("chunk_rows", [None, 1, 2, 11, 100])
def test_a_halo_gives_the_numbers_of_the_whole(make_device, chunk_rows, eager_switching):
    device = make_device(2)
    for rows in 7, 23:
        x = np.arange(rows) ** 2.0
        expected = smooth(x)
        assert_same(device.map(smooth, x, halo=3, chunk_rows=chunk_rows), expected)
        assert_same(device.map(smooth, x, halo=3, chunk_rows=chunk_rows, out=x), expected)
    assert_same(device.map(np.negative, X[:0], halo=3), X[:0])


def test_a_halo_may_be_written_over_a_second_map_of_its_file(make_device, tmp_path):
    np.save(tmp_path / "x.npy", X**2)
    source, target = (np.load(tmp_path / "x.npy", mmap_mode=mode) for mode in ("r", "r+"))
    make_device(2).map(smooth, source, out=target, halo=3, chunk_rows=2)
    assert_same(np.array(target), smooth(X**2))


def test_ragged_results_are_joined_in_order(make_device, eager_switching):
    device, x = make_device(5), np.arange(40).astype(">i4")

    def fn(x):
        return {"odd": odd(x), "more": np.repeat(x, 2), "none": x[:0, None]}

    assert_same(dict(device.map(fn, x, ragged=True, chunk_rows=3)), fn(x))
    late = device.map(lambda x: np.array([n for n in x.tolist() if n > 37]), x, ragged=True)
    assert_same(late, np.array([38, 39]))


def test_a_filter_may_reuse_its_buffer(make_device):
    device = make_device(2)
    buffer = device.create(np.empty, 2)
    kept = device.map(lambda x: np.add(x, 0, out=buffer.value)[:1], X, ragged=True, chunk_rows=2)
    assert_same(kept, X[::2])


@pytest.mark.parametrize("kind", [str, bytes])
def test_text_is_joined_at_the_widest(make_device, kind):
    device, words = make_device(2), np.array(["a", "b\0c", "", "three"], kind)

    def narrow(x):
        return np.array(x.tolist())

    assert_same(device.map(narrow, words), words)
    assert_same(device.map(narrow, words, out=np.empty_like(words)), words)
    with pytest.raises(pdev.MismatchError, match="rows 3:4"):
        device.map(narrow, words, out=np.empty(4, f"{words.dtype.kind}4"))


def test_bytes_keep_their_zeros(make_device):
    device, data = make_device(2), np.array([b"\1\0", b"\0", b""], object)
    assert device.map(lambda x: x, data).tolist() == data.tolist()
    assert device.map_reduce(bytes, bytearray(3), op=operator.add) == bytes(3)


def test_a_mask_is_kept(make_device):
    x = np.ma.masked_greater(X, 8)
    assert make_device(2).map(np.negative, x).tolist() == (-x).tolist()


def test_a_dataclass_goes_in_and_comes_out(make_device):
    @pdev.register_dataclass
    @dataclasses.dataclass
    class Batch:
        x: np.ndarray

    assert_same(make_device(2).map(lambda batch: Batch(-batch.x), Batch(X)).x, -X)


def test_a_source_is_read_in_order_by_one_thread_at_a_time(make_device):
    lines = Lines(6)
    upper = make_device(5).map(lambda rows: np.array([row.upper() for row in rows]), lines)
    assert upper.tolist() == [f"LINE {number}" for number in range(6)]
    assert lines.reads[1:] == [(number, number + 1) for number in range(6)]


def test_a_source_of_wide_rows_gets_short_chunks(make_device):
    class Images:
        def __len__(self):
            return 640

        def __getitem__(self, rows):
            return {"pixels": np.broadcast_to(0.0, (rows.stop - rows.start, 1 << 16))}

    with pytest.raises(ZeroDivisionError) as caught:
        make_device(1).map(lambda images: 1 / 0, Images())
    assert "Raised in map, on rows 0:2 of 640" in caught.value.__notes__


def test_a_source_that_misbehaves_is_named(make_device):
    class Growing(list):
        def __getitem__(self, rows):
            self.append(0)
            return list(self)[rows]

    class Short(list):
        def __getitem__(self, rows):
            return list(self)[rows][1:]

    class Items(list):
        def __getitem__(self, index):
            return list(self)[int(index)]

    device = make_device(2)
    with pytest.raises(
        pdev.InvalidArgumentError, match=r"arrays\[1\] had 12 rows.*now has 13.*copy"
    ):
        device.map(np.add, X, Growing(X), chunk_rows=4)
    assert_same(device.map(np.add, X, np.array(Growing(X))), X + X)
    with pytest.raises(pdev.InvalidArgumentError, match=r'\["b"\].*slice \[0:4\] has 3.*map_tasks'):
        device.map(len, {"b": Short(X)}, chunk_rows=4)
    assert device.map_tasks(int, Short(X)) == list(range(12))
    with pytest.raises(TypeError, match="no slices, use map_tasks") as caught:
        device.map(len, Items(X), chunk_rows=4)
    assert "Raised in map, reading rows 0:4 of arrays[0]" in caught.value.__notes__
    assert device.map_tasks(int, Items(X)) == list(range(12))


@pytest.mark.parametrize("ufunc", [np.bitwise_xor, np.subtract])
def test_a_ufunc_folds_each_leaf_in_chunk_order(make_device, ufunc, eager_switching):
    x = np.arange(60).reshape(30, 2) ** 2
    total = make_device(5).map_reduce(lambda x: [x[0], x[0, 0], int(x[0, 1])], x, op=ufunc)
    expected = functools.reduce(ufunc, x)
    assert_same(total, [expected, expected[0], int(expected[1])])


def test_a_function_folds_whole_values_in_chunk_order(make_device, eager_switching):
    device = make_device(5)
    assert device.map_reduce(np.ndarray.tolist, X, op=operator.add) == X.tolist()
    assert device.map_reduce(lambda x: None, X, op=lambda a, b: (a or 0) + 1) == 11


def test_an_operator_may_change_its_values_and_the_function_reuse_them(make_device):
    device = make_device(2)
    own = device.create(list)

    def fn(x):
        own.value[:] = x.tolist()
        return own.value

    assert device.map_reduce(fn, X, op=operator.iadd) == X.tolist()


@pytest.mark.parametrize("op", [operator.floordiv, np.frompyfunc(operator.floordiv, 2, 1)])
def test_an_operators_exception_is_the_calls_error(make_device, op):
    with pytest.raises(ZeroDivisionError) as caught:
        make_device(2).map_reduce(lambda x: int(x[0] != 5), X, op=op)
    [note] = [note for note in caught.value.__notes__ if "operator of map_reduce" in note]
    assert "floordiv" in note and note.endswith("rows 5:6")


def count(x):
    return collections.Counter((x > 8).tolist())


def uneven(x):
    return x.astype("f4") if x[0] else x


def slope(x):
    return np.diff(x, prepend=x[0])


PATHS = [Path("a"), Path("b")]
READ_ONLY = np.broadcast_to(0.0, 12)
ADVICE = {  # a mistake, the advice that it gets, that advice applied, and its result
    "a filter": (
        lambda d: d.map(odd, X), "pass ragged=True", lambda d: d.map(odd, X, ragged=True), odd(X)),
    "a filter, reduced": (
        lambda d: d.map_reduce(odd, X), "use map, with ragged=True",
        lambda d: d.map(odd, X, ragged=True), odd(X)),
    "a filter into out": (
        lambda d: d.map(odd, X, out=X + 0), "ragged=True in place of out=",
        lambda d: d.map(odd, X, ragged=True), odd(X)),
    "ragged into out": (
        lambda d: d.map(odd, X, out=X + 0, ragged=True), "Drop out=",
        lambda d: d.map(odd, X, ragged=True), odd(X)),
    "ragged with a halo": (
        lambda d: d.map(lambda x: x[slope(x) > 0], X, halo=1, ragged=True), "to a mask first",
        lambda d: X[d.map(lambda x: slope(x) > 0, X, halo=1)], X[1:]),
    "a window": (
        lambda d: d.map(np.diff, X), "pass halo= and pad",
        lambda d: d.map(slope, X, halo=1), slope(X)),
    "a halo cut off": (
        lambda d: d.map(np.diff, X, halo=1), "Pad the result",
        lambda d: d.map(slope, X, halo=1), slope(X)),
    "a filter with a halo, in one chunk": (
        lambda d: d.map(lambda x: x[slope(x) > 0], X, halo=9), "return a mask",
        lambda d: X[d.map(lambda x: slope(x) > 0, X, halo=9)], X[1:]),
    "nothing for a filter": (
        lambda d: d.map(lambda x: x if x[0] > 9 else None, X, ragged=True), "array of no rows",
        lambda d: d.map(lambda x: x if x[0] > 9 else np.array([]), X, ragged=True), X[10:]),
    "a sum": (
        lambda d: d.map(np.sum, X, ragged=True), "use map_reduce",
        lambda d: d.map_reduce(np.sum, X), 66),
    "sums of columns": (
        lambda d: d.map(lambda x: x.sum(0), np.ones((9, 2))), "use map_reduce",
        lambda d: d.map_reduce(lambda x: x.sum(0), np.ones((9, 2))), [9, 9]),
    "a list of results": (
        lambda d: d.map(lambda x: [str(x[0])], X[:2]), "np.asarray",
        lambda d: d.map(lambda x: np.asarray([str(x[0])]), X[:2]), ["0.0", "1.0"]),
    "objects": (
        lambda d: d.map(count, X), "map_reduce with a function as op=",
        lambda d: d.map_reduce(count, X, op=operator.add), {False: 9, True: 3}),
    "objects, summed": (
        lambda d: d.map_reduce(count, X), "operator.add suits",
        lambda d: d.map_reduce(count, X, op=operator.add), {False: 9, True: 3}),
    "keys that differ": (
        lambda d: d.map_reduce(lambda x: dict(count(x)), X), "Counters, which count by keys",
        lambda d: d.map_reduce(count, X, op=operator.add), {False: 9, True: 3}),
    "text, summed": (
        lambda d: d.map_reduce(lambda x: "a", X), "operator.add suits",
        lambda d: d.map_reduce(lambda x: "a", X, op=operator.add), "a" * 12),
    "lists, summed": (
        lambda d: d.map_reduce(lambda x: odd(x).tolist(), X), "operator.add suits",
        lambda d: d.map_reduce(lambda x: odd(x).tolist(), X, op=operator.add), odd(X)),
    "two dtypes": (
        lambda d: d.map(uneven, X), "astype",
        lambda d: d.map(lambda x: uneven(x).astype(float), X), X),
    "two dtypes, summed": (
        lambda d: d.map_reduce(uneven, X), "astype",
        lambda d: d.map_reduce(lambda x: uneven(x).astype(float), X), [66]),
    "out of another dtype": (
        lambda d: d.map(abs, X, out=np.empty(12, int)), "astype",
        lambda d: d.map(lambda x: x.astype(int), X, out=np.empty(12, int)), X),
    "a read-only out": (
        lambda d: d.map(abs, X, out=READ_ONLY), "Pass a copy",
        lambda d: d.map(abs, X, out=READ_ONLY.copy()), X),
    "a list as out": (
        lambda d: d.map(abs, X, out=[0] * 12), "Drop out=", lambda d: d.map(abs, X), X),
    "a list of numbers": (
        lambda d: d.map(abs, [-1, 2]), "np.asarray",
        lambda d: d.map(abs, np.asarray([-1, 2])), [1, 2]),
    "a list of objects": (
        lambda d: d.map(str, PATHS), "map_tasks", lambda d: d.map_tasks(str, PATHS), ["a", "b"]),
    "a generator": (
        lambda d: d.map(str, iter(PATHS)), "map_tasks",
        lambda d: d.map_tasks(str, iter(PATHS)), ["a", "b"]),
    "a constant": (
        lambda d: d.map(np.add, X, 1), "capture", lambda d: d.map(lambda x: x + 1, X), X + 1),
    "a tensor": (
        lambda d: d.map(abs, d.split(X)), "concatenate",
        lambda d: d.map(abs, d.concatenate(d.split(X))), X),
    "a handle": (
        lambda d: d.map(np.add, X, d.create(int)), "capture it, and use its .value",
        lambda d: d.map(lambda x, own=d.create(int): x + own.value, X), X),  # noqa: B008
}  # fmt: skip


def test_a_path_is_told_to_be_opened(make_device, tmp_path):
    device, path = make_device(2), tmp_path / "x.npy"
    np.save(path, X)
    for name in path, str(path):
        with pytest.raises(pdev.InvalidArgumentError, match=r"arrays\[0\] .* np\.load"):
            device.map(abs, name)
    assert_same(device.map(abs, np.load(path, mmap_mode="r")), X)


@pytest.mark.needs("shared_memory", "real_time")
def test_a_cancellation_ends_the_folding_of_results_that_wait(make_device):
    manager, folded, last_has_begun = pdev.CancellationManager(), [], threading.Event()

    def first_comes_last(x):
        if x[0] == 4:
            last_has_begun.set()
        if x[0] == 0:
            last_has_begun.wait()
        return x[0]

    def fold(total, value):
        folded.append(value)
        manager.start_cancel()

    with pytest.raises(pdev.CancelledError):
        make_device(2).map_reduce(first_comes_last, X[:5], op=fold, cancellation=manager)
    assert folded == [1]


@pytest.mark.parametrize("case", ADVICE)
def test_advice_works_when_followed(make_device, case):
    device, (mistake, advice, mended, expected) = make_device(2), ADVICE[case]
    with pytest.raises(pdev.ParallelDeviceError) as caught:
        mistake(device)
    assert_mentions(caught.value, advice)
    np.testing.assert_array_equal(mended(device), expected)
