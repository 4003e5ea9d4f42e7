"""Manifests, the outlines and dtypes in them, and shards."""

import hashlib
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.host.checkpoint import manifest, outline, shards
from tests.fuzz.mutator import REFUSED, cases, mutate_json, mutate_text, outcome

FIXTURE = Path(__file__).parents[1] / "host" / "checkpoint" / "version-1"
TEXT = (FIXTURE / "manifest.json").read_text()
DOCUMENT = {key: value for key, value in json.loads(TEXT).items() if key != "sha256"}
REFUSALS = pdev.DataLossError, pdev.FailedPreconditionError
PLAIN = [
    *(
        None,
        True,
        0,
        -(2**53) - 1,
        10**400,
        -0.0,
        0.1,
        math.nan,
        -math.inf,
        complex(math.inf, -0.0),
    ),
    *("", "leaf", "\0é", "\ud800", "\ud83d" + "\ude00", b"", b"\xff"),
]
DTYPES = ["?", "u1", ">i4", "<f2", "g", "c16", "S3", "U2", "V5", "M8", "M8[ns]", ">m8[25s]"]
PARTS = [
    *(
        "tensor",
        "array",
        "scalar",
        "replicated",
        "array0",
        "host2",
        "|S0",
        "<U0",
        "|V0",
        "[]",
        "|O",
    ),
    *({"split": 1}, {"split": [["tp", 0]]}, {"leaf": True}, {"key": [1]}, {"list": []}, [0, 7]),
]


def some_tree(rng, depth=3):
    if not depth or rng.random() < 0.2:
        return rng.choice(PLAIN)
    children = [some_tree(rng, depth - 1) for _ in range(rng.randrange(4))]
    keys = rng.sample([*PLAIN, (), (1, ("a", b"b"))], len(children))
    return rng.choice([children, tuple(children), dict(zip(keys, children, strict=True))])


def some_dtype(rng, depth=2):
    if not depth or rng.random() < 0.5:
        return np.dtype(rng.choice(DTYPES))
    names = rng.sample(["a", "é", "it's", "[s/0]"], rng.randint(1, 3))
    fields = [(name, some_dtype(rng, depth - 1), rng.choice([(), (2,)])) for name in names]
    return np.dtype(fields, align=rng.random() < 0.5)


def as_json(tree):
    return json.loads(json.dumps(outline.to_json(outline.take_apart(tree, "state", None))))


def sealed(document):
    text = json.dumps(document, sort_keys=True, separators=(",", ":"))
    return json.dumps(document | {"sha256": hashlib.sha256(text.encode()).hexdigest()}).encode()


def decode(data):
    return manifest.decode(data, Path("manifest.json"))


def with_array(**fields):
    """A manifest whose only leaf is the host array, with some of its fields changed."""
    return DOCUMENT | {
        "arrays": {"host2": DOCUMENT["arrays"]["host2"] | fields},
        "leaves": [DOCUMENT["leaves"][2]],
        "tree": {"leaf": 0},
    }


def with_tree(tree):
    return DOCUMENT | {"leaves": [], "tree": tree}


def containers(tree):
    """How many entries each container has, in a stored tree or in a loaded one."""
    match tree:
        case outline.Branch(children=children):
            return [containers(child) for child in children.values()]
        case {"dict": pairs} | {"list": pairs} | {"tuple": pairs}:
            return [containers(child) for _, child in pairs]
    return None


@pytest.fixture
def load(tmp_path):
    """Loads the fixture with one file replaced, on the mesh that saved it or on another."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    with pdev.ParallelDevice({"dp": 2}) as same, pdev.ParallelDevice({"dp": 1}) as other:

        def load(data, name="manifest.json", recut=False):
            (tmp_path / name).unlink()
            (tmp_path / name).write_bytes(data)
            return (other if recut else same).load(tmp_path)

        yield load


def test_a_tree_comes_back_with_the_same_types_and_values():
    for rng in cases(200):
        tree = some_tree(rng)
        found = decode(sealed(with_tree(as_json(tree)))).tree
        assert ascii(outline.put_together(found, [], None)) == ascii(tree)


def test_a_damaged_tree_is_refused_or_loses_nothing():
    for rng in cases(600):
        tree = mutate_json(rng, as_json(some_tree(rng)), PARTS)
        if (found := outcome(decode, sealed(with_tree(tree)), REFUSALS)) is not REFUSED:
            assert containers(found.tree) == containers(tree), tree
            state = outline.put_together(found.tree, [], None)
            assert containers(as_json(state)) == containers(tree), tree


def test_a_dtype_comes_back_and_a_damaged_one_is_refused_or_can_be_saved():
    for rng in cases(400):
        dtype = some_dtype(rng)
        text = shards.spell_dtype(dtype)
        assert shards.parse_dtype(text) == dtype
        text = mutate_text(rng, text, [*DTYPES, "/0", "s/0", "O", "T", "a", "\\d", "S0", "()"])
        found = outcome(decode, sealed(with_array(dtype=text, shape=[0])), REFUSALS)
        if found is not REFUSED:
            assert decode(manifest.encode(found)) == found


def test_a_damaged_manifest_is_never_another_manifest():
    good = decode(TEXT.encode())
    for rng in cases(400):
        as_text = mutate_text(rng, TEXT)
        as_structure = json.dumps(mutate_json(rng, json.loads(TEXT), PARTS))
        data = rng.choice([as_text, as_structure]).encode(errors="surrogatepass")
        assert outcome(decode, data, REFUSALS) in (REFUSED, good)


def test_a_forged_manifest_is_refused_or_loads_only_what_was_saved(load, tmp_path):
    saved = [[0, 1, 2], [3, 4], [0.5, -1], [0, 1], [3]]
    allowed = [[], *saved, *(a + b for a in saved for b in saved)]
    for rng in cases(400):
        data, recut = sealed(mutate_json(rng, DOCUMENT, PARTS)), rng.random() < 0.5
        refusals = *REFUSALS, pdev.InvalidArgumentError  # a layout may not suit the mesh
        state = outcome(lambda data, r=recut: load(data, recut=r), data, refusals, tmp_path)
        for leaf in state.values() if isinstance(state, dict) else ():
            for array in getattr(leaf, "components", [leaf]):
                if isinstance(array, np.ndarray | np.generic) and array.nbytes:
                    assert array.ravel().tolist() in allowed, data


def test_a_damaged_shard_never_gives_other_values(load, tmp_path):
    good = repr(load(TEXT.encode()))
    for rng in cases(150):
        name = rng.choice(list(DOCUMENT["files"]))
        data = (FIXTURE / name).read_bytes()
        at, new = rng.randrange(len(data)), rng.choice([b"\0", b"\xff", rng.randbytes(1)])
        # The size stays, or the manifest alone would give the damage away.
        bad = data[:at] + new * rng.choice([1, 2, 8]) + data[at + rng.choice([1, 2, 8]) :] + data
        state = outcome(lambda b, n=name: load(b, n), bad[: len(data)], REFUSALS, tmp_path)
        assert state is REFUSED or repr(state) == good
        (tmp_path / name).unlink()
        (tmp_path / name).write_bytes(data)
