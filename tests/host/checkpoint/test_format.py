"""The stored format, and what damage or forgery can do to a load."""

import hashlib
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import parallel_device as pdev

FIXTURE = Path(__file__).with_name("version-1")


@pytest.fixture
def device():
    with pdev.ParallelDevice(2) as device:
        yield device


@pytest.fixture
def saved(device, tmp_path):
    device.save(tmp_path / "saved", {"x": device.split(np.arange(3)), "step": 7})
    return tmp_path / "saved"


def forge(folder, change):
    """Edit the manifest, and give it a valid checksum."""
    document = json.loads((folder / "manifest.json").read_text())
    del document["sha256"]
    change(document)
    text = json.dumps(document, sort_keys=True, separators=(",", ":"))
    document["sha256"] = hashlib.sha256(text.encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(document))


def test_version_1_still_loads():
    with pdev.ParallelDevice({"dp": 3}) as device:
        state = device.load(FIXTURE)
        assert [x.tolist() for x in state.pop("rows").components] == [[0, 1], [2, 3], [4]]
        assert [x.tolist() for x in state.pop("weights").components] == [[0.5, -1.0]] * 3
    rest = {"host": np.arange(2, dtype="u1"), "plain": (7, [None, np.inf, b"a"]), 1: np.int8(3)}
    assert repr(state) == repr(rest)


def test_version_2_still_loads():
    with pdev.ParallelDevice({"dp": 3}) as device:
        state = device.load(
            FIXTURE.with_name("version-2"),
            select=["words", "bytes", "torch", "jax"],  # tests/libraries loads the rest
            like=np.empty(0),
        )
        assert [x.tolist() for x in state["words"].components] == [["é\0"], [""], ["two"]]
        assert [x.tolist() for x in state["torch"].components] == [[0, 1], [2, 3], [4]]
    assert (state["bytes"].tolist(), state["jax"].tolist()) == ([b"\x01\0", b""], [0.5, -1.0])


def test_version_2_is_written_only_for_a_state_that_needs_it(device, tmp_path):
    def written(state):
        device.save(tmp_path, state)
        document = json.loads((tmp_path / "manifest.json").read_text())
        return document["version"], {field for leaf in document["leaves"] for field in leaf}

    old = [device.replicate(b"\x01\0"), np.array(["a"]), np.str_("a\0"), device.variable(1)]
    assert written([*old, device.replicate("a\0")])[0] == 2
    assert written(old) == (1, {"kind", "components", "layout"})


WITHOUT_LIBRARIES = """
import sys
sys.modules.update(torch=None, jax=None, ml_dtypes=None)  # as if they were not installed
import numpy as np, parallel_device as pdev

with pdev.ParallelDevice({"dp": 2}) as device:
    for key in "torch", "jax", "bfloat16":
        try:
            device.load(sys.argv[1], select=[key])
        except pdev.FailedPreconditionError as error:
            print(error)
    print(device.load(sys.argv[1], select=["jax"], like=np.empty(0)))
    device.save(sys.argv[1], "It can still be replaced.")
"""


def test_a_missing_library_is_named_and_stands_only_in_its_own_way(tmp_path):
    shutil.copytree(FIXTURE.with_name("version-2"), tmp_path, dirs_exist_ok=True)
    command = [sys.executable, "-c", WITHOUT_LIBRARIES, tmp_path]
    torch, jax, floats, loaded = subprocess.check_output(command, text=True).splitlines()
    assert re.search(r'state\["torch"\] would be a torch tensor, .* Install it.*np.empty', torch)
    assert re.search(r'state\["jax"\] would be a JAX array, .* Install it.*np.empty', jax)
    assert re.search(r'state\["bfloat16"\] has the dtype bfloat16, .* install .* ml_dt', floats)
    assert loaded == "{'jax': array([ 0.5, -1. ], dtype=float32)}"


@pytest.mark.parametrize("pattern", ["manifest.json", "*-0.npz", "*-1.npz"])
def test_a_cut_or_a_flipped_bit_anywhere_is_harmless_or_named(device, saved, pattern):
    (path,) = saved.glob(pattern)
    good, state = path.read_bytes(), repr(device.load(saved))
    bits = np.random.default_rng(0).integers(8, size=len(good)).tolist()
    harmless = 0
    with path.open("r+b", buffering=0) as file:
        for at, bit in enumerate(bits):
            for bad in good[:at], good[:at] + bytes([good[at] ^ 1 << bit]) + good[at + 1 :]:
                os.pwrite(file.fileno(), bad, 0)
                file.truncate(len(bad))
                try:
                    assert repr(device.load(saved)) == state
                    harmless += 1  # such as a date in a zip header
                except (pdev.DataLossError, pdev.FailedPreconditionError) as error:
                    assert path.name in str(error)
    assert harmless < len(good) / 3


def test_a_missing_swapped_or_linked_shard_is_named(device, saved, tmp_path):
    (shard,) = saved.glob("*-1.npz")
    outside = shard.rename(tmp_path / "outside")
    device.save(tmp_path / "other", device.split(np.array([0, 1, 9])))
    (alike,) = (tmp_path / "other").glob("*-1.npz")
    for replace in int, lambda: shard.symlink_to(outside), lambda: shutil.copy(alike, shard):
        shard.unlink(missing_ok=True)
        replace()
        with pytest.raises(pdev.DataLossError, match=shard.name):
            device.load(saved)


def test_no_checkpoint_is_file_not_found(device, tmp_path):
    for path in tmp_path, tmp_path / "absent":
        with pytest.raises(FileNotFoundError, match=r"manifest\.json"):
            device.load(path)
    assert os.listdir(tmp_path) == []


def test_a_newer_format_is_neither_read_nor_replaced(device, saved):
    forge(saved, lambda document: document.update(version=3))
    for call in device.load, lambda path: device.save(path, 1):
        with pytest.raises(pdev.FailedPreconditionError, match=r"version 3, .* version 2"):
            call(saved)


def first_array(**fields):
    return lambda document: document["arrays"]["array0"].update(fields)


def first_leaf(**fields):
    return lambda document: document["leaves"][0].update(fields)


def first_file(name):
    def change(document):
        document["files"][name] = 1000
        document["arrays"]["array0"]["file"] = name

    return change


def vast(document):
    document["files"] = dict.fromkeys(document["files"], 2**60)
    document["arrays"]["array0"]["shape"] = [2**50]


@pytest.mark.parametrize(
    "change",
    [
        first_file("../outside.npz"),
        lambda document: first_file(str(FIXTURE / "manifest.json"))(document),
        first_array(file="../outside.npz"),
        first_array(shape=[2**50]),
        first_array(shape=[0, 2**62]),
        first_array(shape=[-1]),
        first_array(shape=[1, 2]),
        first_array(dtype="|O"),
        first_array(dtype="[('a', '|O')]"),
        first_array(dtype="[print('ran')]"),
        first_array(dtype="<m8[s/0]"),
        first_array(dtype="[('a', '<M8[s\\x2f0]')]"),
        first_array(dtype="[('a', '<i8', '<m8[s/0]')]"),
        vast,
        lambda document: document["mesh"].append(["device", 2]),
        lambda document: document["leaves"][0].update(kind="scalar", components=["array0"]),
        lambda document: document["tree"]["dict"].append(["step", 8]),
        lambda document: document["tree"]["dict"].append(["more", {"key": [1]}]),
        lambda document: document["tree"]["dict"].append(["more", {"int": "1", "bytes": "61"}]),
        lambda document: document.update(tree={"leaf": False}),
        lambda document: document.update(mesh=[["device", 10**12]]),
        lambda document: document.update(tree={"leaf": 5}),
        lambda document: document.update(tree=None),
        lambda document: document["leaves"][0]["components"].pop(),
        lambda document: document["leaves"][0].update(layout={"split": "x"}),
        lambda document: document["leaves"][0].update(layout={"split": 1}),
        lambda document: document["leaves"][0].update(layout={"split": [["tp", 0]]}),
        lambda document: document.pop("files"),
        first_leaf(library="this"),
        first_leaf(library=["torch"]),
        first_leaf(encoding="__loader__"),
        first_leaf(encoding="bfloat16"),  # of 8-byte elements
        first_leaf(encoding="str"),
        first_leaf(encoding=0),
    ],
)
def test_a_forged_manifest_is_refused(device, saved, change):
    forge(saved, lambda document: None)
    assert device.load(saved)["step"] == 7
    forge(saved, change)
    with pytest.raises(pdev.DataLossError, match=r"manifest\.json|shard-"):
        device.load(saved)


def test_elements_of_no_bytes_take_no_memory(device, saved):
    forge(saved, first_array(dtype="|S0", shape=[2**50]))
    forge(saved, lambda document: document["leaves"][0].update(components=["array0"] * 2))
    components = device.load(saved)["x"].components
    assert [(array.shape, array.nbytes) for array in components] == [((2**50,), 0)] * 2


def test_empty_components_that_join_to_no_possible_array_are_refused(saved):
    forge(saved, first_array(shape=[0, 2**59]))
    forge(saved, lambda document: document["leaves"][0].update(components=["array0"] * 2))
    with pdev.ParallelDevice(1) as one, pytest.raises(pdev.InvalidArgumentError, match="too large"):
        one.load(saved, layout=pdev.Split(1))


@pytest.mark.parametrize("text", ["[]", "{}", "[" * 100_000], ids=["list", "dict", "deep"])
def test_other_json_is_no_manifest(device, saved, text):
    (saved / "manifest.json").write_text(text)
    with pytest.raises(pdev.DataLossError, match=r"manifest\.json"):
        device.load(saved)


def test_loading_never_unpickles(device, saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (shard,) = saved.glob("*-0.npz")
    np.savez(shard, array0=np.array([Trap()]))
    with zipfile.ZipFile(shard) as archive:
        crc = archive.getinfo("array0.npy").CRC
    forge(saved, lambda document: document["files"].update({shard.name: shard.stat().st_size}))
    for dtype in "<i8", "|O":
        forge(saved, first_array(crc32=crc, shape=[1], dtype=dtype))
        with pytest.raises(pdev.DataLossError):
            device.load(saved)
    assert not (tmp_path / "sprung").exists()
    pickle.loads(pickle.dumps(Trap()))
    assert (tmp_path / "sprung").exists()
