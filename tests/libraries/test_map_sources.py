"""`map` over h5py, zarr, SciPy, pandas and xarray objects."""

import collections
import operator
import threading

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sparse
import xarray as xr
import zarr

import parallel_device as pdev
from tests.allocation import peak_allocation
from tests.contract.arrays import assert_same

X = np.arange(150.0).reshape(50, 3) ** 2


def slope(x):
    return np.gradient(x, axis=0)


@pytest.fixture(autouse=True)
def zarr_keeps_its_threads():
    yield
    for thread in threading.enumerate():
        if thread.name.startswith(("zarr", "asyncio")):
            thread.outlives_tests = True


@pytest.fixture
def file(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        yield file


@pytest.fixture(params=["h5py", "gzip", "zarr", "shards"])
def store(request, file, tmp_path):
    """Puts an array on the disk, under a name."""

    def make(name, data):
        if request.param == "h5py":
            return file.create_dataset(name, data=data)
        if request.param == "gzip":
            return file.create_dataset(name, data=data, chunks=(8, 2), compression="gzip")
        shards = (24, 4) if request.param == "shards" else None
        return zarr.create_array(tmp_path / name, data=data, chunks=(8, 2), shards=shards)

    return make


@pytest.mark.parametrize("chunk_rows", [None, 11])
def test_stores_are_read_and_written_in_chunks(make_device, store, chunk_rows, eager_switching):
    device, source, target = make_device(3), store("a", X), store("b", 0 * X)
    assert device.map(np.sqrt, source, out=target, chunk_rows=chunk_rows) is target
    assert_same(target[:], np.sqrt(X))
    device.map(slope, source, out=source, halo=1, chunk_rows=chunk_rows)
    assert_same(source[:], slope(X))


def test_a_store_has_the_chunks_of_the_same_array(make_device, store):
    device, stored = make_device(2), store("a", X)
    for fn in np.ndarray.tolist, type:
        ours, plain = (
            device.map_reduce(lambda x, fn=fn: [fn(x)], x, op=operator.add) for x in (stored, X)
        )
        assert ours == plain


def test_each_storage_chunk_is_read_and_written_once(make_device):
    uses = collections.Counter()

    class Counting(zarr.storage.WrapperStore):
        async def get(self, key, *args, **kwargs):
            uses["get", key] += 1
            return await super().get(key, *args, **kwargs)

        async def set(self, key, value):
            uses["set", key] += 1
            await super().set(key, value)

    array = zarr.create_array(Counting(zarr.storage.MemoryStore()), data=X[:48], chunks=(8, 3))
    uses.clear()
    make_device(3).map(slope, array, out=array, halo=1, chunk_rows=3)
    assert list(uses.values()) == [1] * 12
    assert_same(array[:], slope(X[:48]))


@pytest.mark.needs("shared_memory")
def test_datasets_take_only_a_few_chunks_of_memory(make_device, file):
    source, target = (file.create_dataset(name, (8 << 20,), "f8") for name in "ab")
    device = make_device(2)
    peak = peak_allocation(lambda: device.map(lambda x: x + 1, source, out=target))
    assert peak < source.nbytes / 4
    assert device.map_reduce(np.sum, target) == len(source)


@pytest.mark.needs("shared_memory")
def test_a_dataset_that_is_resized_is_named(make_device, file):
    source = file.create_dataset("a", data=X, maxshape=(None, 3))
    with pytest.raises(pdev.InvalidArgumentError, match=r"arrays\[0\] had 50 rows.*now has 9"):
        make_device(1).map(lambda x: source.resize(9, axis=0) or x, source)


def test_a_store_must_be_writable_and_given_once(make_device, tmp_path):
    device = make_device(2)
    zarr.create_array(tmp_path / "z", data=X)
    with h5py.File(tmp_path / "h", "w") as file:
        file["a"] = X

    def opened(mode):
        return h5py.File(tmp_path / "h", mode)["a"], zarr.open_array(tmp_path / "z", mode=mode)

    for index in range(2):
        out = opened("r")[index]
        with pytest.raises(pdev.InvalidArgumentError, match=r"only for reading.*'r\+'"):
            device.map(np.negative, X, out=out)
        del out
    for index in range(2):
        out, again = opened("r+")[index], opened("r+")[index]
        assert_same(device.map(np.negative, X, out=out)[:], -X)
        with pytest.raises(pdev.InvalidArgumentError, match=r"out\[1\] shares memory"):
            device.map(np.modf, X, out=(out, again))


def test_a_group_is_sent_to_its_arrays(make_device, file):
    device, group = make_device(2), zarr.create_group({})
    file["a"] = group["a"] = X
    for each in file, group:
        with pytest.raises(pdev.InvalidArgumentError, match=r'Pass its x\["name"\]'):
            device.map(abs, each)
        assert_same(device.map(abs, each["a"]), X)


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csr_matrix])
def test_sparse_matrices_are_cut_joined_and_summed(make_device, kind):
    device, matrix = make_device(2), kind(X % 4)
    assert_same(device.map(lambda rows: rows @ np.ones(3), matrix), (X % 4).sum(axis=1))
    doubled = device.map(lambda rows: (2 * rows).tocoo(), matrix, halo=1)
    assert type(doubled) is type(matrix.tocoo()) and (doubled != 2 * matrix).nnz == 0
    kept = device.map(lambda rows: rows[rows.toarray()[:, 0] > 0], matrix, ragged=True)
    assert type(kept) is kind and (kept != matrix[1::2]).nnz == 0
    with pytest.raises(pdev.InvalidArgumentError, match=r"operator\.add"):
        device.map_reduce(lambda rows: rows.T @ rows, matrix)
    gram = device.map_reduce(lambda rows: rows.T @ rows, matrix, op=operator.add)
    assert (gram != matrix.T @ matrix).nnz == 0


def test_advice_on_sparse_matrices_works(make_device):
    device, matrix, out = make_device(2), sparse.coo_matrix(X), np.empty_like(X)
    with pytest.raises(pdev.InvalidArgumentError, match=r"COO format.*\.tocsr\(\)"):
        device.map(abs, matrix)
    with pytest.raises(pdev.MismatchError, match=r"Return its \.toarray\(\)"):
        device.map(abs, matrix.tocsr(), out=out)
    assert_same(device.map(lambda rows: rows.toarray(), matrix.tocsr(), out=out), X)
    with pytest.raises(pdev.InvalidArgumentError, match=r"is a matrix.*np\.asarray"):
        device.map(lambda rows: rows.sum(1), matrix.tocsr())
    assert_same(device.map(lambda x: np.asarray(x.sum(1)), matrix.tocsr())[:, 0], X.sum(1))
    with pytest.raises(pdev.InvalidArgumentError, match=r"no matrix.*\.toarray\(\)"):
        device.map(sparse.coo_array, X[:, 0])
    assert_same(device.map(lambda x: sparse.coo_array(x).toarray(), X[:, 0]), X[:, 0].copy())


def table(index):
    columns = {
        "x": X[:, 0],
        "n": pd.array([1, None] * 25, "Int16"),
        "name": [f"row {number}" for number in range(50)],
        "kind": pd.Categorical(["a"] * 49 + ["b"]),
    }
    return pd.DataFrame(columns, index)


@pytest.mark.parametrize(
    "index", [None, np.arange(50.0)[::-1] // 2, pd.date_range("2020", periods=50, tz="UTC")]
)
def test_frames_are_cut_by_position_and_keep_their_index_and_dtypes(make_device, index):
    device, frame = make_device(2), table(index)
    for fn, options in [
        (lambda rows: rows.assign(y=rows.x + 1), {"chunk_rows": 7}),
        (lambda rows: rows.rolling(3).x.max().to_frame(), {"halo": 2}),
        (lambda rows: rows[rows.x > 9000], {"ragged": True, "chunk_rows": 7}),
        (lambda rows: rows[rows.x < 0], {"ragged": True, "chunk_rows": 7}),
    ]:
        pd.testing.assert_frame_equal(device.map(fn, frame, **options), fn(frame), check_freq=False)
    pd.testing.assert_series_equal(device.map(np.negative, frame.x), -frame.x)


def test_advice_on_frames_works(make_device):
    device, frame = make_device(2), table(None)
    with pytest.raises(pdev.MismatchError, match=r"a column '[ab]' of.*reindex\(columns"):
        device.map(lambda rows: pd.get_dummies(rows.kind.astype(str)), frame)

    def dummies(rows):
        return pd.get_dummies(rows.kind.astype(str)).reindex(columns=["a", "b"], fill_value=False)

    pd.testing.assert_frame_equal(device.map(dummies, frame), dummies(frame))
    for fn in lambda x: x.astype("category"), lambda x: x.astype("category") if x.any() else x:
        with pytest.raises(pdev.MismatchError, match=r"categories=.*CategoricalDtype that lists"):
            device.map(fn, frame.x)
    common = pd.CategoricalDtype(frame.x)
    assert device.map(lambda x: x.astype(common), frame.x).dtype == common
    with pytest.raises(pdev.MismatchError, match=r"Series.*\.to_numpy\(\)"):
        device.map(abs, frame.x, out=np.empty(50))
    assert device.map(lambda x: x.to_numpy(), frame.name).tolist() == frame.name.tolist()
    with pytest.raises(pdev.MismatchError, match=r"a DataFrame of 0 rows.*ragged=True"):
        device.map(lambda rows: rows[rows.x > 0], frame)
    words = frame.kind.astype(str)  # most chunks have no count of "b"
    with pytest.raises(pdev.InvalidArgumentError, match=r"is a Series.*a\.add\(b, fill_value=0"):
        device.map_reduce(pd.Series.value_counts, words)
    counts = device.map_reduce(
        pd.Series.value_counts, words, op=lambda a, b: a.add(b, fill_value=0)
    )
    assert counts.to_dict() == {"a": 49, "b": 1}


def test_xarray_objects_are_cut_and_joined_along_their_first_dimension(make_device):
    device, coords = make_device(2), {"t": np.arange(50)[::-1], "place": list("abc"), "run": 7}
    array = xr.DataArray(X, coords, ("t", "place"), "heat", {"unit": "K"})
    both = xr.Dataset({"heat": array, "mean": array.mean("place")})
    for value in array, both:
        xr.testing.assert_identical(device.map(np.sqrt, value, chunk_rows=7), np.sqrt(value))
    rolled = device.map(lambda x: x.rolling(t=3).max(), array, halo=2)
    xr.testing.assert_identical(rolled, array.rolling(t=3).max())
    kept = device.map(lambda x: x[x[:, 0].values > 9000], array, ragged=True, chunk_rows=7)
    xr.testing.assert_identical(kept, array[X[:, 0] > 9000])
    mixed = xr.Dataset({"a": array, "b": array.T, "c": array.mean("t")})
    with pytest.raises(pdev.InvalidArgumentError, match=r"arrays\[0\] is a Dataset.*transpose"):
        device.map(abs, mixed)
    mended = mixed[["a", "b"]].transpose("t", ...)
    xr.testing.assert_identical(device.map(abs, mended, chunk_rows=25), mended)
    with pytest.raises(pdev.MismatchError, match=r"DataArray of one value.*map_reduce"):
        device.map(lambda x: x.sum(), array)
    assert device.map_reduce(lambda x: x.sum(), array, op=operator.add, chunk_rows=25) == X.sum()


@pytest.mark.parametrize("ragged", [False, True])
def test_the_dimension_that_is_cut_must_come_first(make_device, ragged):
    device = make_device(2)
    array = xr.DataArray(X[:6], dims=("t", "place"))
    weights, options = array[0], {"chunk_rows": 3, "ragged": ragged}  # so that chunks are square
    with pytest.raises(pdev.MismatchError, match=r"the result .*\.transpose\('t', \.\.\.\)"):
        device.map(lambda x: weights * x, array, **options)
    mended = device.map(lambda x: (weights * x).transpose("t", ...), array, **options)
    xr.testing.assert_identical(mended, array * weights)
    with pytest.raises(pdev.InvalidArgumentError, match=r"arrays\[1\] .*\.transpose\('t'"):
        device.map(np.add, array[:3], array[:3].T)


def test_coordinates_that_differ_by_chunk_are_refused(make_device):
    device, array = make_device(2), xr.DataArray(X[:4], dims=("t", "place"))

    def stamped(x):
        return x.assign_coords(first=x[0, 0].item())

    with pytest.raises(pdev.MismatchError, match=r"joined along 't'.*drop_vars"):
        device.map(stamped, array)
    xr.testing.assert_identical(device.map(lambda x: stamped(x).drop_vars("first"), array), array)


WRAPPERS = {
    "xarray": xr.DataArray,
    "series": lambda x: pd.Series(x, copy=False),
    "frame": lambda x: pd.DataFrame(x[:, None], copy=False),
    "masked": lambda x: np.ma.array(x, mask=np.zeros(len(x), bool)),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_chunk_that_is_written_to_changes_no_other_and_not_the_input(make_device, kind):
    def double(x):
        x *= 2
        return x

    ones = np.ones(8)
    doubled = make_device(2).map(double, WRAPPERS[kind](ones), halo=1, chunk_rows=2)
    assert (np.ravel(doubled).tolist(), ones.tolist()) == ([2] * 8, [1] * 8)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_out_may_be_the_same_rows_of_a_wrapped_array_but_no_others(make_device, kind):
    device, x = make_device(2), np.arange(8.0)
    with pytest.raises(pdev.InvalidArgumentError, match="overlaps other rows of an input"):
        device.map(lambda rows: -np.array(rows).ravel(), WRAPPERS[kind](x[::-1]), out=x)
    device.map(lambda rows: -np.array(rows).ravel(), WRAPPERS[kind](x), out=x)
    assert_same(x, -np.arange(8.0))


def test_a_dataset_of_subarrays_can_be_its_own_out(make_device, file):
    dataset = file.create_dataset("x", (50,), np.dtype(("f8", (3,))))
    dataset[:] = X
    make_device(2).map(np.negative, dataset, out=dataset)
    assert_same(dataset[:], -X)


def test_no_write_begins_once_the_call_has_been_stopped():
    manager, later = pdev.CancellationManager(), np.zeros(4)

    class Cancelling(zarr.storage.MemoryStore):
        async def set(self, key, *args, **kwargs):
            if key.startswith("c/"):  # data
                manager.start_cancel()
            await super().set(key, *args, **kwargs)

    out = zarr.create_array(Cancelling(), shape=(4,), chunks=(4,), dtype="f8"), later
    with pdev.ParallelDevice(2) as device, pytest.raises(pdev.CancelledError):
        device.map(lambda x: (x, x), np.ones(4), out=out, chunk_rows=4, cancellation=manager)
    assert (out[0][:].tolist(), later.tolist()) == ([1] * 4, [0] * 4)
