"""Cluster files."""

import pytest

from parallel_device import InvalidArgumentError
from parallel_device.simulation import Cluster
from tests.fuzz.mutator import MAX_MESSAGE, REFUSED, cases, mutate_text, outcome

WORDS = [
    *("\n[a]\n", "\n[[curve]]\n", f"\n[{'x' * 3000}]" * 2 + "\n", "{a = 1}", "1979-05-27", '"""'),
    *("\\u0000", "\\ud800", "[1, 2]", str([["x" * 80] * 8] * 8), "latency"),
]


def some_cluster(rng):
    """The fields of a cluster, and the text of a file for it."""
    n = rng.randint(1, 999)
    optional = [
        ("devices_per_node", str(n), n),
        ("flops", f"'{n} TFLOP/s'", n * 1e12),
        ("memory_bandwidth", f"{n}_000", n * 1e3),
        ("algorithm", '"Tree"', "tree"),
        ("curve", f'[[{n}, "2 s"],\n [0, 1e-6]]', ((0, 1e-6), (n, 2))),
    ]
    rows = [("latency", f'"{n} µs"', n / 1e6), ("bandwidth", f'"{n} Gbit/s"', n * 125e6)]
    rows += rng.sample(optional, rng.randrange(6))
    spell = rng.choice([str, str.upper, lambda key: key.replace("_", "-")])
    lines = [f"{spell(key)} = {text}{rng.choice(['', ' # a = 1'])}" for key, text, _ in rows]
    lines += rng.sample(["format_version = 1", "", "# é"], rng.randrange(4))
    rng.shuffle(lines)
    return {"algorithm": "auto"} | {key: value for key, _, value in rows}, "\n".join(lines)


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "c.toml").unlink(missing_ok=True)  # truncating would wait for the disk
        (tmp_path / "c.toml").write_bytes(data)
        return Cluster.load(tmp_path / "c.toml")

    return load


def test_a_file_is_read_as_written(load):
    for rng in cases(150):
        fields, text = some_cluster(rng)
        text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
        cluster = load(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
        assert {key: x for key, x in vars(cluster).items() if x is not None} == fields


def test_a_damaged_file_is_refused_or_can_be_printed_and_saved(load, tmp_path):
    for rng in cases(800):
        text = mutate_text(rng, some_cluster(rng)[1], WORDS)
        data = text.encode(rng.choice(["utf-8", "utf-8", "utf-16"]), "surrogatepass")
        data = data[: rng.choice([None, None, None, -1])]
        if (cluster := outcome(load, data, InvalidArgumentError, tmp_path)) is not REFUSED:
            assert len(repr(cluster)) < MAX_MESSAGE
            cluster.save(tmp_path / "again.toml")
            assert Cluster.load(tmp_path / "again.toml") == cluster
            (tmp_path / "again.toml").unlink()
