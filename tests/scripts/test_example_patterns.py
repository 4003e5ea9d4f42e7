"""Each example gives what a serial program gives, however its data falls on the devices."""

import runpy
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import parallel_device as pdev

EXAMPLES = Path(__file__).parents[2] / "scripts" / "examples"
NAMES = ["kmeans", "heat", "tensor_parallel", "ring_attention", "experts", "pipeline"]

each_count = pytest.mark.parametrize("devices", [1, 2, 3, 7])


@cache
def example(name):
    return runpy.run_path(EXAMPLES / f"{name}.py")


@pytest.fixture
def run(monkeypatch):
    def run(name, devices, *files, **options):
        flags = [f"--{flag}={value}" for flag, value in options.items()]
        monkeypatch.setattr(sys, "argv", [name, *map(str, files), *flags])
        with pdev.ParallelDevice(devices, placement="explicit") as device:
            return example(name)["main"](device)

    return run


def assert_close(actual, expected):
    assert isinstance(actual, np.ndarray)
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12, strict=True)


def descend(loss, weights, rate, steps):
    """Gradient descent by complex-step derivatives, which share no backward pass with examples."""
    for _ in range(steps):
        nudges = 1e-30j * np.eye(weights.size).reshape(-1, *weights.shape)
        slopes = [loss(weights + nudge).imag * 1e30 for nudge in nudges]
        weights = weights - rate * np.reshape(slopes, weights.shape)
    return weights


@pytest.mark.parametrize("name", NAMES)
def test_defaults_give_one_result_on_a_device_and_on_a_mesh(run, name, capsys):
    alone, meshed = run(name, 1), run(name, {"dp": 2, "tp": 2})
    for actual, expected in zip(meshed, alone, strict=True):
        assert_close(actual, expected)
    assert capsys.readouterr().out


@each_count
@pytest.mark.parametrize("rows", [2, 11])
def test_conjugate_gradients_equal_a_dense_solution(run, devices, rows):
    def second_differences(size):
        return 2 * np.eye(size) - np.eye(size, k=1) - np.eye(size, k=-1)

    matrix = np.kron(second_differences(rows), np.eye(4))
    matrix += np.kron(np.eye(rows), second_differences(4))
    sources = example("conjugate_gradient")["make_sources"](rows, 4)
    expected = np.linalg.solve(matrix, sources.ravel()).reshape(rows, 4)
    assert_close(run("conjugate_gradient", devices, rows=rows, columns=4), expected)


@each_count
@pytest.mark.parametrize("rows", [2, 11])
def test_heat_equals_a_loop_over_cells(run, devices, rows):
    plate = example("heat")["make_plate"](rows, 4)
    for _ in range(5):
        old = dict(np.ndenumerate(plate))
        for (i, j), heat in old.items():
            around = (i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)
            plate[i, j] += example("heat")["RATE"] * sum(old.get(at, 0) - heat for at in around)
    assert_close(run("heat", devices, rows=rows, columns=4, steps=5), plate)


@pytest.mark.parametrize(
    "devices",
    [1, 3, 7, {"dp": 3}, {"dp": 2, "tp": 3}, {"tp": 2, "dp": 3}, {"a": 2, "b": 2}],
    ids=str,
)
@pytest.mark.parametrize(("rows", "hidden"), [(2, 2), (11, 5)])
def test_the_sharded_network_learns_as_the_whole_one_does(run, devices, rows, hidden):
    x, y, w1, w2 = example("tensor_parallel")["make_problem"](rows, 3, hidden)

    def loss(w):
        return np.mean((np.tanh(x @ w[:-1]) @ w[-1:].T - y) ** 2) / 2

    expected = descend(loss, np.vstack([w1, w2.T]), example("tensor_parallel")["RATE"], 3)
    w1, w2 = run("tensor_parallel", devices, rows=rows, features=3, hidden=hidden, steps=3)
    assert_close(np.vstack([w1, w2.T]), expected)


@each_count
@pytest.mark.parametrize("tokens", [1, 2, 12, 23])
def test_causal_ring_attention_equals_dense_attention(run, devices, tokens):
    queries, keys, values = example("ring_attention")["make_sequence"](tokens, 4)
    weights = np.tril(np.exp(queries @ keys.T / 2))
    dense = weights / weights.sum(axis=1, keepdims=True) @ values
    assert_close(run("ring_attention", devices, tokens=tokens, width=4), dense)


@each_count
@pytest.mark.parametrize(("count", "experts"), [(2, 5), (23, 1), (23, 5)])
def test_each_token_comes_back_from_its_own_expert(run, devices, count, experts):
    tokens, gate, weights = example("experts")["make_layer"](count, 4, experts)
    expected = []
    for token in tokens:
        odds = np.exp(token @ gate)
        expected.append(odds.max() / odds.sum() * np.tanh(token @ weights[odds.argmax()]))
    assert_close(run("experts", devices, tokens=count, width=4, experts=experts), expected)


@each_count
@pytest.mark.parametrize(("rows", "depth"), [(2, 1), (11, 5)])
def test_the_pipeline_learns_as_the_whole_network_does(run, devices, rows, depth):
    x, y, layers = example("pipeline")["make_problem"](rows, 3, depth)

    def loss(layers):
        output = x
        for weights in layers:
            output = np.tanh(output @ weights)
        return ((output - y) ** 2).sum() / (2 * rows)

    trained = run("pipeline", devices, rows=rows, width=3, layers=depth, microbatches=4, steps=2)
    assert_close(trained, descend(loss, layers, example("pipeline")["RATE"], 2))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "points.npy"


@each_count
@pytest.mark.parametrize(
    ("rows", "dtype", "offset"),
    [(3, "f8", 0), (100_001, "f8", 0), (500, "f8", 1e11), (500, "u1", 0), (500, ">f4", 0)],
)
def test_kmeans_equals_lloyds_algorithm(run, file, devices, rows, dtype, offset):
    points = (np.random.default_rng(1).uniform(0, 255, (rows, 4)) + offset).astype(dtype)
    np.save(file, points)
    centres = example("kmeans")["first_centres"](points, 3) - offset
    points = points.astype(float) - offset
    for _ in range(2):
        nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
        centres = np.array([points[nearest == k].mean(axis=0) for k in range(3)])
    found = run("kmeans", devices, file, clusters=3, iterations=2)
    np.testing.assert_allclose(found - offset, centres, rtol=0, atol=1e-9 + 1e-15 * offset)


def test_an_empty_cluster_keeps_its_centre():
    points, centres = np.array([[0], [2], [10]]), np.array([[0.0], [99.0], [9.0]])
    with pdev.ParallelDevice(2) as device:
        centres, counts, inertia = example("kmeans")["iterate"](device, points, centres)
    assert (centres.tolist(), counts.tolist(), inertia) == ([[1], [99], [10]], [2, 0, 1], 5)


def test_kmeans_copes_with_fewer_distinct_points_than_clusters(run, file):
    np.save(file, np.full((9, 2), 7))
    assert_close(run("kmeans", 2, file, clusters=3), np.full((3, 2), 7.0))


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (lambda file: None, "cannot be read: No such file"),
        (lambda file: file.write_text(""), "is not a complete array"),
        (lambda file: file.write_text("1,2\n3,4\n5,6\n"), "is not a complete array"),
        (lambda file: np.save(file, np.full((9, 2), None)), "is not a complete array"),
        (
            lambda file: np.save(file, np.ones((9, 2))) or file.write_bytes(file.read_bytes()[:-8]),
            "is not a complete array",
        ),
        (lambda file: np.save(file, np.ones(9)), "has shape (9,)"),
        (lambda file: np.save(file, np.ones((9, 0))), "has shape (9, 0)"),
        (lambda file: np.save(file, np.ones((9, 2), complex)), "holds complex128"),
        (lambda file: np.save(file, np.ones((0, 2))), "has 0 row(s), too few for --clusters 4"),
        (lambda file: np.save(file, np.ones((3, 2))), "has 3 row(s), too few for --clusters 4"),
        (lambda file: np.save(file, [[1], [np.nan], [np.inf], [2]]), "has NaN or infinity in 2"),
    ],
)
def test_kmeans_says_what_is_wrong_with_a_file(run, file, write, complaint, capsys):
    write(file)
    with pytest.raises(SystemExit, match="2"):
        run("kmeans", 2, file)
    assert f"{file} {complaint}" in capsys.readouterr().err
