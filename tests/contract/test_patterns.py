"""`halo` and `route`, against plain NumPy."""

import numpy as np
import pytest

import parallel_device as pdev
from tests.contract.arrays import LARGE, LAYOUTS, assert_mentions, assert_same, draw

DTYPES = ["?", "i1", "u8", "f4", ">f8", "c16"]


def halos(parts, width, axis, periodic):
    whole = np.concatenate(parts, axis, dtype=parts[0].dtype)
    widths = [(0, 0)] * whole.ndim
    widths[axis] = (width, width)
    padded = np.pad(whole, widths, "wrap" if periodic else "constant")
    stops = np.cumsum([part.shape[axis] for part in parts])
    return [
        padded.take(np.arange(stop - part.shape[axis], stop + 2 * width), axis)
        for part, stop in zip(parts, stops, strict=True)
    ]


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_a_halo_is_a_window_on_the_padded_whole_however_thin_the_shards(make_device, count):
    device, rng = make_device(count), np.random.default_rng(count)
    for _ in range(60):
        shape, dtype = rng.integers(1, 4, rng.integers(1, 4)), rng.choice(DTYPES)
        axis, width = int(rng.integers(-len(shape), len(shape))), int(rng.integers(8))
        lengths, parts = rng.integers(0, 4, count), []
        for shape[axis] in lengths:
            parts.append(LAYOUTS[rng.choice(list(LAYOUTS))](draw(rng, tuple(shape), dtype)))
        options = {"width": width, "axis": axis, "periodic": lengths.any() and rng.random() < 0.5}
        results = device.collect(pdev.halo, device.pack(parts), kwargs=options)
        assert_same(results, halos(parts, **options), (lengths, options))


def test_halos_along_two_mesh_axes_bring_the_corners(make_device):
    device, x = make_device({"y": 2, "x": 2}), np.arange(16).reshape(4, 4)
    tiles = device.split(device.split(x, over="y"), 1, over="x")
    results = device.collect(lambda t: pdev.halo(pdev.halo(t, over="y"), axis=1, over="x"), tiles)
    assert_same(results, [np.pad(x, 1)[i : i + 4, j : j + 4] for i in (0, 2) for j in (0, 2)])


def test_large_results_are_read_only_and_borrow_nothing(make_device):
    device, x = make_device(2), np.arange(2.0 * LARGE)

    def step(shard):
        own = shard.copy()
        rows, back = pdev.route(own, np.full(len(own), 1 - pdev.rank()))
        results = pdev.halo(own, 2, periodic=True), rows, back(rows)
        own[:] = -1
        assert not any(result.flags.writeable for result in results)
        return results

    parts = np.split(x, 2)
    expected = list(zip(halos(parts, 2, 0, True), parts[::-1], parts, strict=True))
    assert_same(device.collect(step, device.split(x)), expected)


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_route_delivers_rows_in_order_and_back_returns_them(make_device, count):
    device, rng = make_device(count), np.random.default_rng(count)

    def step(x, to):
        rows, back = pdev.route({"x": x, "to": to}, to)
        return rows["x"], back((rows["x"][..., None], np.full(len(rows["to"]), pdev.rank())))

    for _ in range(40):
        trailing, dtype = tuple(rng.integers(0, 3, rng.integers(3))), rng.choice(DTYPES)
        lengths = rng.choice([0, 1, 3, 40], count)
        xs = [LAYOUTS[rng.choice(list(LAYOUTS))](draw(rng, (n, *trailing), dtype)) for n in lengths]
        tos = [rng.integers(rng.integers(count), count, n) for n in lengths]
        whole, to = np.concatenate(xs, dtype=dtype), np.concatenate(tos)
        expected = [(whole[to == i], (xs[i][..., None], tos[i])) for i in range(count)]
        assert_same(device.collect(step, device.pack(xs), device.pack(tos)), expected, tos)


def test_destinations_count_within_the_group(make_device):
    def step():
        rows, back = pdev.route(np.array([pdev.rank()]), [1], over="dp")
        return rows.tolist(), back(10 * rows).tolist()

    results = make_device({"dp": 2, "tp": 2}).collect(step)
    assert results == [([], [0]), ([], [10]), ([0, 2], [20]), ([1, 3], [30])]


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda x: pdev.halo(x, -1), "width"),
        (lambda x: pdev.halo(x, axis=1), "axis=1"),
        (lambda x: pdev.halo(x, periodic="yes"), "periodic"),
        (lambda x: pdev.halo([1, 2]), "np.asarray"),
        (lambda x: pdev.halo(x[:0], periodic=True), "empty on every device"),
        (lambda x: pdev.route(x, [0, 2]), "to[1]"),
        (lambda x: pdev.route(x, [-1, 0]), "to[0]"),
        (lambda x: pdev.route(x, x), "integer"),
        (lambda x: pdev.route(x, 0), "each row"),
        (lambda x: pdev.route(x, [0]), "1 rows"),
        (lambda x: pdev.route(x, [0, 1])[1](x[:1]), "2 rows"),
    ],
)
def test_bad_input_is_named(make_device, call, phrase):
    with pytest.raises(pdev.InvalidArgumentError) as caught:
        make_device(2).collect(call, np.ones(2))
    assert_mentions(caught.value, phrase)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: pdev.halo(x, 1 + i),
        lambda x, i: pdev.halo(x, periodic=i == 1),
        lambda x, i: pdev.halo(x.astype("f4") if i else x),
        lambda x, i: pdev.halo(x[:, i:]),
        lambda x, i: pdev.route(x[:, i:], [0, 1]),
        lambda x, i: pdev.route(x, [0, 1]) if i else pdev.all_to_all(x),
        lambda x, i: [pdev.route(x, [0, 1]), pdev.route(x, [1, 0])][i][1](x),
    ],
)
def test_members_must_agree(make_device, call):
    with pytest.raises(pdev.MismatchError):
        make_device(2).collect(lambda: call(np.ones((2, 2)), pdev.rank()))


@pytest.mark.needs("shared_memory")
def test_back_belongs_to_its_step(make_device):
    device = make_device(1)
    [(rows, back)] = device.collect(pdev.route, np.ones(1), [0])
    with pytest.raises(pdev.FailedPreconditionError, match="step that called route"):
        device.collect(back, rows)
