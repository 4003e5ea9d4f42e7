"""What `save` writes, `load` gives back, on the same mesh or another."""

import collections
import dataclasses
import json
import os
import pickle
import threading

import numpy as np
import optree
import pytest
import scipy.sparse

import parallel_device as pdev
from parallel_device import Replicated, Split
from parallel_device.simulation import Phantom

Pair = collections.namedtuple("Pair", "first second")
RECORD = np.dtype([("é名", "u1"), ("b", ">f8", (2,))], align=True)


def lists(tensor):
    return [component.tolist() for component in tensor.components]


def test_a_variable_comes_back_as_it_was_saved(make_device, tmp_path):
    device = make_device(2)
    variable = device.variable(device.pack([-1, 3]))
    device.save(tmp_path, variable)
    variable.assign(0)
    variable.assign(device.load(tmp_path))
    assert lists(variable.value) == [-1, 3]
    assert device.collect(pdev.step_id) == [0, 0]


@pytest.mark.parametrize("dtype", ["?", "i1", ">u4", "f2", "c16", "U3", "S2", "M8[ms]", RECORD])
def test_ragged_components_come_back_bit_for_bit(make_device, tmp_path, dtype):
    device = make_device(4)
    noise = np.random.default_rng(0).bytes(24 * np.dtype(dtype).itemsize)
    x = np.frombuffer(noise, dtype).reshape(4, 6)
    parts = [x.T, x[::-1, ::2], x[:0], x[1, 2, ...]]
    device.save(tmp_path, [device.pack(parts), parts])
    tensor, on_host = device.load(tmp_path)
    for part, found in zip(parts * 2, [*tensor.components, *on_host], strict=True):
        raw = f"V{x.itemsize}"
        assert (found.dtype, found.shape) == (part.dtype, part.shape)
        assert found.view(raw).tobytes() == part.view(raw).tobytes()
    for shard in tmp_path.glob("*.npz"):
        with np.load(shard, allow_pickle=False) as arrays:
            assert {array.dtype for array in arrays.values()} == {x.dtype}


def test_plain_values_keys_and_paths_may_hold_anything(make_device, tmp_path):
    device = make_device(2)
    keys = ["", "../x", "a/b\\c", "\0\n", "名🙂", "\ud83d\ude00", "file", 1, "1", None, (2, ("b",))]
    values = [None, True, -0.0, float("nan"), -float("inf"), 2**80, 1j, b"\xff", np.float32(2)]
    state = {"z": dict.fromkeys(keys, np.arange(2)), "a": (values, [], {}, ()), "leaf": {"leaf": 0}}
    path = tmp_path / "new" / " a*?[b]\n'\"名%s.npz"
    device.save(path, state)
    assert repr(device.load(os.fsencode(path))) == repr(state)


def test_like_supplies_the_containers(make_device, tmp_path):
    device = make_device(2)
    state = {
        "v": device.variable(Pair(1, 2.0)),
        "o": collections.OrderedDict(b=1, a=collections.deque([device.device_ids], 4)),
        "d": collections.defaultdict(list, z=1, y=2),
    }
    device.save(tmp_path, state)
    assert type(device.load(tmp_path)["v"]) is tuple
    found = device.load(tmp_path, like=state)
    assert lists(found["v"].second) == [2.0, 2.0]
    assert (type(found["o"]), list(found["o"])) == (collections.OrderedDict, ["b", "a"])
    assert (found["o"]["a"].maxlen, lists(found["o"]["a"][0])) == (4, [0, 1])
    assert (found["d"], found["d"].default_factory) == ({"z": 1, "y": 2}, list)


def test_like_matches_fields_by_name(make_device, tmp_path):
    device = make_device(1)
    device.save(tmp_path, [Pair(1, 2)])
    swapped = collections.namedtuple("Swapped", "second first")
    assert device.load(tmp_path, like=[swapped(0, 0)]) == [swapped(second=2, first=1)]
    with pytest.raises(pdev.InvalidArgumentError, match=r"like\[0\] is a tuple of \['x', 'y'\]"):
        device.load(tmp_path, like=[collections.namedtuple("Other", "x y")(0, 0)])


def test_another_mesh_gets_what_split_would_give(make_device, tmp_path):
    x = np.arange(42).reshape(2, 7, 3)
    ways = {
        Replicated(): lambda d: d.replicate(x),
        Split(0): lambda d: d.split(x),
        Split(-2): lambda d: d.split(x, 1),
        Split({"tp": 2}): lambda d: d.split(x, 2, over="tp"),
        Split({"dp": 1, "tp": 0}): lambda d: d.split(d.split(x, 1, over="dp"), over="tp"),
        Split({"tp": 1, "dp": 1}): lambda d: d.split(x, 1, over=("tp", "dp")),
    }
    old, new = make_device({"dp": 2, "tp": 2}), make_device({"tp": 3, "dp": 2})
    old.save(tmp_path, [place(old) for place in ways.values()], layout=list(ways))
    assert list(map(lists, new.load(tmp_path))) == [lists(place(new)) for place in ways.values()]
    for device in old, new:
        for layout, place in ways.items():
            for tensor in device.load(tmp_path, layout=layout):
                assert lists(tensor) == lists(place(device))


def test_no_layout_is_inferred_from_values(make_device, tmp_path):
    old, new = make_device(2), make_device(3)
    old.save(tmp_path, {"m": old.split(np.zeros(6))})
    with pytest.raises(pdev.InvalidArgumentError, match=r'state\["m"\] was saved .* without a'):
        new.load(tmp_path)
    assert new.load(tmp_path, layout=Split(0))["m"].shape == (2,)


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        (Replicated(), r'state\["w"\] is not Replicated\(\): .* ranks 0 and 1 differ'),
        (Split(1), r'state\["w"\] cannot be Split\(1\), because it has 1 axes'),
        (Split({"dp": 0}), "has no axis 'dp'"),
        ({"v": Split(0)}, r"layout is a dict of \['v'\], but the state has a dict of \['w'\]"),
        ({"w": Replicated}, r'layout\["w"\] is <class'),
    ],
)
def test_a_wrong_layout_is_refused_by_save_and_by_load(make_device, tmp_path, layout, text):
    old, new = make_device(2), make_device(3)
    drifted = np.zeros(1000)
    drifted[1] = 1e-300  # where no sample looks
    state = {"w": old.pack([np.zeros(1000), drifted])}
    with pytest.raises(pdev.InvalidArgumentError, match=text):
        old.save(tmp_path, state, layout=layout)
    old.save(tmp_path, state)
    with pytest.raises(pdev.InvalidArgumentError, match=text):
        new.load(tmp_path, layout=layout)


def test_equal_components_are_stored_once_and_devices_share_the_work(make_device, tmp_path):
    device = make_device(2)
    state = device.execute(lambda: [np.zeros(10_000), np.ones(10_000), np.zeros(10_000)])
    device.save(tmp_path, state)
    assert [shard.stat().st_size // 10_000 for shard in tmp_path.glob("*.npz")] == [8, 8]


@pytest.mark.needs("shared_memory")
def test_loaded_replicas_share_memory(make_device, tmp_path):
    old = make_device(2)
    old.save(tmp_path, old.replicate(np.arange(5)), layout=Replicated())
    first, _, last = make_device(3).load(tmp_path).components
    assert np.shares_memory(first, last)
    assert not first.flags.writeable


def test_what_cannot_be_stored_is_refused_by_name(make_device, tmp_path):
    device, other = make_device(2), make_device(1)
    text = np.array(["a"], np.dtypes.StringDType(na_object=None))
    unfit = [{1}, np.array([None]), text, device.replicate(text), {np.int8(1): 0}]
    unfit += [other.device_ids, other.variable(1), device.replicate(Phantom(3))]
    for leaf in unfit:
        with pytest.raises(pdev.InvalidArgumentError, match=r'in save, state\["x"\] '):
            device.save(tmp_path / "new", {"x": leaf})
    for path in "", None, "a\0":
        with pytest.raises(pdev.InvalidArgumentError, match="path must name a folder"):
            device.save(path, 1)
    assert os.listdir(tmp_path) == []


def count(a, b):
    a.assign_add(1)
    b.assign_add(1)


def test_a_save_follows_the_submitted_steps(make_device, tmp_path):
    device = make_device(2)
    state = [device.variable(0), device.variable(0)]
    for _ in range(5):
        device.submit(count, *state)
    device.save(tmp_path, state)
    assert list(map(lists, device.load(tmp_path))) == [[5, 5], [5, 5]]


@pytest.mark.needs("real_time")
def test_a_save_sees_all_variables_between_the_same_two_steps(make_device, tmp_path):
    device, done = make_device(2), threading.Event()
    state = [device.variable(0), device.variable(0)]

    def train():
        while not done.is_set():
            device.execute(count, *state)

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        for _ in range(10):
            device.save(tmp_path, state, layout=Replicated())
            a, b = device.load(tmp_path)
            assert lists(a) == lists(b)
    finally:
        done.set()
        trainer.join()


def test_views_of_one_memory_are_not_taken_for_equal(make_device, tmp_path):
    device = make_device(2)
    x = np.zeros((40, 40))
    x[0, 1] = 1  # where no sample looks
    device.save(tmp_path, device.pack([x, x.T]))
    assert lists(device.load(tmp_path)) == [x.tolist(), x.T.tolist()]


def test_the_order_of_a_split_counts_on_the_same_mesh_too(make_device, tmp_path):
    device = make_device({"dp": 2, "tp": 2})
    rows = device.split(np.arange(8), over=("dp", "tp"))
    device.save(tmp_path, rows, layout=pdev.Split({"dp": 0, "tp": 0}))
    loaded = device.load(tmp_path, layout=pdev.Split({"tp": 0, "dp": 0}))
    assert [part.tolist() for part in loaded.components] == [[0, 1], [4, 5], [2, 3], [6, 7]]


def test_look_alikes_are_told_apart_wherever_they_differ(make_device, tmp_path):
    parts = [np.zeros(1000) for _ in range(4)]
    parts[1][1] = parts[3][1] = -0.0  # equal as numbers, and where no sample looks
    device = make_device(4)
    device.save(tmp_path, device.pack(parts))
    assert [x.tobytes() for x in device.load(tmp_path).components] == [x.tobytes() for x in parts]
    assert len(json.loads((tmp_path / "manifest.json").read_text())["arrays"]) == 2


def test_text_that_would_be_mostly_padding_is_refused(make_device, tmp_path):
    device, texts = make_device(2), ["a"] * 2000 + ["b" * 50_000]
    array = np.array(texts, np.dtypes.StringDType())
    tensor = device.pack([array[:-1], array[-1:]])  # each component alone is even
    for uneven in array, tensor:
        with pytest.raises(pdev.InvalidArgumentError, match=r'state\["x"\] has 54,001 .*tolist'):
            device.save(tmp_path, {"x": uneven})
    assert os.listdir(tmp_path) == []
    device.save(tmp_path, [array.tolist(), device.concatenate(tensor).tolist()])
    assert device.load(tmp_path) == [texts, texts]


def test_a_like_that_does_not_fit_is_shown_as_given_and_none_mends_it(make_device, tmp_path):
    device = make_device(2)
    device.save(tmp_path, {"model": {"w": 1}, "moments": {0: 2}})
    with pytest.raises(pdev.InvalidArgumentError, match=r"like is a dict of \['w'\].*\['model'\]"):
        device.load(tmp_path, select=["model"], like={"w": 0})
    with pytest.raises(pdev.InvalidArgumentError, match=r'like\["moments"\] .* put None there'):
        device.load(tmp_path, like={"model": {"w": 0}, "moments": {}})
    assert device.load(tmp_path, like={"model": {"w": 0}, "moments": None})["moments"] == {0: 2}


def test_text_and_bytes_keep_every_byte(make_device, tmp_path):
    old, new = make_device(2), make_device(3)
    words = np.array(["é\0", "\0\x01 longer"], np.dtypes.StringDType())
    blobs = np.array([b"\x01\0", b""], object)
    state = {
        "split": old.split([words, blobs]),
        "whole": [old.variable(b"\x01\0"), old.replicate("a\0")],
        "host": [words, blobs, np.str_("a\0"), np.bytes_(b"a\0"), np.str_(""), "a\0", b"a\0"],
    }
    old.save(tmp_path, state, layout={"split": Split(0), "whole": Replicated(), "host": None})
    found = new.load(tmp_path)
    for tensor, array in zip(found["split"], [words, blobs], strict=True):
        assert (tensor.dtype, lists(tensor)) == (array.dtype, [[array[0]], [array[1]], []])
    assert list(map(lists, found["whole"])) == [[b"\x01\0"] * 3, ["a\0"] * 3]
    assert repr(found["host"][:2]) == repr([words, blobs])
    assert found["host"][2:] == ["a\0", b"a\0", "", "a\0", b"a\0"]


def test_a_dataclass_is_saved_once_registered_and_comes_back_through_like(make_device, tmp_path):
    @dataclasses.dataclass(frozen=True)
    class State:
        step: int
        rows: object

    device = make_device(2)
    state = State(7, device.split(np.arange(3)))
    with pytest.raises(pdev.InvalidArgumentError, match=r"state is .* @pdev.register_dataclass"):
        device.save(tmp_path, state)
    pdev.register_dataclass(State)
    device.save(tmp_path, state)
    assert device.load(tmp_path)[0] == 7
    found = device.load(tmp_path, like=State(0, state.rows), strict=True)
    assert (type(found), found.step, lists(found.rows)) == (State, 7, [[0, 1], [2]])


def test_the_advice_for_what_cannot_be_stored_works(make_device, tmp_path):
    class Model:
        def state_dict(self):
            return {"w": np.ones(2)}

    class Own:
        def __init__(self, x):
            self.x = x

    def registered(own):
        flatten, unflatten = lambda own: ([own.x], None), lambda _, children: Own(*children)
        optree.register_pytree_node(Own, flatten, unflatten, namespace="parallel_device")
        return own

    device = make_device(2)
    sparse = scipy.sparse.csr_array(np.eye(2))
    with_gaps = np.array(["a"], np.dtypes.StringDType(na_object=None))
    for unfit, advice, follow in [
        (Model(), r"its \.state_dict\(\)", Model.state_dict),
        (device.create(Model), "device.execute", lambda x: device.execute(Model.state_dict, x)),
        (sparse, r"its \.toarray\(\)", lambda x: x.toarray()),
        (np.poly1d([1, 2]), "np.asarray", np.asarray),
        ({1, 2}, "pickle.dumps", pickle.dumps),
        (collections.Counter("aab"), r"dict\(\.\.\.\) of it", dict),
        (np.array([1, None]), r"\.tolist\(\)", np.ndarray.tolist),
        (with_gaps, "astype", lambda x: x.astype("T")),
        (Phantom(3), r"its \.shape", lambda x: x.shape),
        (Own(1), r'register_pytree_node\(.*namespace="parallel_device"\)', registered),
    ]:
        with pytest.raises(pdev.InvalidArgumentError, match=rf'state\["x"\] .*{advice}'):
            device.save(tmp_path, {"x": unfit})
        device.save(tmp_path, {"x": follow(unfit)})
    assert device.load(tmp_path, like={"x": Own(0)})["x"].x == 1


def spoil(folder, array):
    """Alter the stored bytes of an array, so that reading it fails."""
    for shard in folder.glob("*.npz"):
        shard.write_bytes(shard.read_bytes().replace(array.tobytes(), bytes(array.nbytes)))


def test_select_reads_only_its_keys(make_device, tmp_path):
    old, new = make_device(2), make_device(3)
    unread = np.arange(100.0)
    state = {"w": old.split(np.arange(3)), "m": old.replicate(unread), "h": unread, 7: Pair(1, 2)}
    old.save(tmp_path, state)
    spoil(tmp_path, unread)
    for key in "m", "h":
        with pytest.raises(pdev.DataLossError):
            old.load(tmp_path, select=[key])
    whole = collections.OrderedDict(state), {"w": Split(0), "m": None, "h": None, 7: None}
    for like, layout in whole, ({"w": None, 7: Pair(0, 0)}, {"w": Split(0), 7: None}):
        found = new.load(tmp_path, select=iter(["w", 7, "w"]), like=like, layout=layout)
        assert (type(found), list(found), found[7].second) == (type(like), ["w", 7], 2)
        assert lists(found["w"]) == [[0], [1], [2]]
    assert list(whole[0]) == list(state)
    assert new.load(tmp_path, select=[]) == {}


def test_a_wrong_selection_is_refused(make_device, tmp_path):
    device = make_device(1)
    device.save(tmp_path, dict.fromkeys("abcdefgh", 1))
    for select, text in [
        (["a", "z", ["b"]], r"has 'z', \['b'\], which the checkpoint lacks.* 'a', 'b', .* 'h'\."),
        ("ab", r"Write select=\['ab'\]"),
        (3, r"Write select=\[3\]"),
    ]:
        with pytest.raises(pdev.InvalidArgumentError, match=text):
            device.load(tmp_path, select=select)
    with pytest.raises(pdev.InvalidArgumentError, match=r"like is a dict of \['a'\], but"):
        device.load(tmp_path, select=["a", "b"], like={"a": 0})
    assert device.load(tmp_path, select=["h"]) == {"h": 1}
    device.save(tmp_path, [1])
    with pytest.raises(pdev.InvalidArgumentError, match=r"holds a list of .* Leave select out"):
        device.load(tmp_path, select=[0])
    assert device.load(tmp_path) == [1]


def test_strict_takes_what_has_the_shapes_and_dtypes(make_device, tmp_path):
    old, new = make_device(2), make_device(3)
    x = np.ones((7, 2), "f4")
    state = {"rows": old.split(x), "all": old.variable(x), "n": old.variable(5), "h": x, "s": 1}
    layout = dict.fromkeys(state, Replicated()) | {"rows": Split(0)}
    old.save(tmp_path, state, layout=layout)
    old.load(tmp_path, like=state, strict=True)
    phantom = Phantom((7, 2), "f4")
    for like in [
        {"rows": x, "all": x, "n": 0, "h": x, "s": np.int8(0)},
        {"rows": phantom, "all": new.replicate(phantom), "n": np.int64(0), "h": phantom, "s": 0},
        {"rows": new.split(x), "all": new.variable(x), "n": None, "h": new.replicate(x), "s": 0},
    ]:
        found = new.load(tmp_path, like=like, strict=True)
        assert (found["rows"].shape, found["s"]) == ((None, 2), 1)


def test_strict_names_what_differs_before_it_reads(make_device, tmp_path):
    device, other = make_device(2), make_device(1)
    x = np.arange(1.0, 8.0)
    state = {"h": x, "rows": device.split(x), "bare": device.split(x), "s": 1, "no": None, "l": [x]}
    device.save(tmp_path, state, layout=dict.fromkeys(state) | {"rows": Split(0)})
    device.load(tmp_path, select=["bare"], like={"bare": x}, layout=Split(0), strict=True)
    spoil(tmp_path, x)
    for key, model, text in [
        ("h", x[:6], r"is float64 of shape \(6,\), but the checkpoint gives float64 of shape \(7,"),
        ("h", x.astype("f4"), "is float32 .* gives float64"),
        ("h", 0.0, "is float, but"),
        ("rows", x[:4], r"gives float64 of shape \(7,\)"),
        ("rows", device.pack([x[:3], x[3:]]), r"\[\(3,\), \(4,\)\] .* gives .* \[\(4,\), \(3,\)\]"),
        ("rows", other.split(x), "belongs to another ParallelDevice"),
        ("rows", other.variable(x), "belongs to another ParallelDevice"),
        ("bare", x, "the whole only if there is a layout"),
        ("s", 0.0, "is float, but the checkpoint gives int"),
        ("s", {1}, "has no shape and dtype"),
        ("no", x, "gives None"),
        ("l", x, "gives a list"),
    ]:
        with pytest.raises(pdev.InvalidArgumentError, match=rf'in load, like\["{key}"\] .*{text}'):
            device.load(tmp_path, like=dict.fromkeys(state) | {key: model}, strict=True)
    assert device.load(tmp_path, select=["s"], like={"s": None}, strict=True) == {"s": 1}
    with pytest.raises(pdev.InvalidArgumentError, match="Pass like="):
        device.load(tmp_path, strict=True)
