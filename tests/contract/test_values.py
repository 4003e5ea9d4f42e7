"""Text, bytes, registered classes, odd trees and layouts."""

import collections
import dataclasses
import enum
import itertools

import numpy as np
import optree
import pytest
import scipy.sparse

import parallel_device as pdev


@pytest.mark.parametrize(
    "values",
    [[b"\1\0", b"\0\0"], [b"\1\0\0", b"a"], [b"", b"\0"], ["a\0", "bc\0"], [b"ab", b"c"]],
    ids=repr,
)
def test_text_and_bytes_keep_their_zeros(make_device, values):
    device = make_device(2)
    assert device.collect(lambda: pdev.all_gather(values[pdev.rank()]).tolist()) == [values] * 2
    for tensor in device.pack(values), device.execute(lambda: values[pdev.rank()]):
        assert device.concatenate(tensor).tolist() == values
        assert device.collect(lambda x: pdev.shift(x).item(), tensor) == values[::-1]
    assert device.collect(np.ndarray.item, device.replicate(values[0])) == [values[0]] * 2


def test_a_variable_keeps_every_byte_or_refuses(make_device):
    device = make_device(2)
    with pytest.raises(pdev.InvalidArgumentError, match=r"np\.void"):
        device.variable(b"ab").assign(b"a\0")
    variable = device.variable(np.void(b"ab"))
    variable.assign(b"a\0")
    assert variable.value.components[1].item() == b"a\0"


@pytest.mark.parametrize("rows", [2, 20_000])
def test_text_joins_at_the_widest(make_device, rows):
    parts = [np.array(["a"] * rows), np.array(["three"] * rows)]
    whole, device = np.concatenate(parts), make_device(2)

    def step():
        x = parts[pdev.rank()]
        return pdev.all_gather(x), pdev.shift(x), pdev.all_to_all(x), pdev.halo(x)

    gathered, shifted, exchanged, padded = device.collect(step)[1]
    np.testing.assert_array_equal(gathered, whole, strict=True)
    np.testing.assert_array_equal(shifted, parts[0])
    np.testing.assert_array_equal(exchanged, whole[rows // 2 : -rows // 2])
    np.testing.assert_array_equal(padded, [*whole[rows - 1 :], ""])
    joined = device.concatenate(device.execute(lambda: parts[pdev.rank()]))
    np.testing.assert_array_equal(joined, whole, strict=True)


def test_a_dataclass_is_a_tree_once_it_is_registered(make_device):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Batch:
        images: np.ndarray
        weights: np.ndarray = dataclasses.field(init=False)

        def __post_init__(self):
            object.__setattr__(self, "weights", 2 * self.images)

    device, batch = make_device(2), Batch(np.arange(4))
    assert device.collect(lambda x: x.images.size, batch) == [4, 4]
    with pytest.raises(pdev.InvalidArgumentError, match=r"@pdev\.register_dataclass"):
        device.split(batch)
    assert pdev.register_dataclass(pdev.register_dataclass(Batch)) is Batch
    total = device.execute(lambda x: pdev.all_reduce(x), device.split(batch))
    assert type(total) is Batch and device.unpack(total)[1].weights.tolist() == [4, 8]
    assert device.unpack(device.variable(total).value)[0].images.tolist() == [2, 4]
    with pytest.raises(pdev.MismatchError, match=r"at x\.images"):
        device.execute(lambda: pdev.all_reduce(Batch(np.ones(1 + pdev.rank()))))
    with pytest.raises(pdev.MismatchError, match=r"Batch\(\[\*, \*\]\)  "):
        device.execute(lambda: pdev.all_reduce(batch if pdev.rank() else 1))
    with pytest.raises(pdev.InvalidArgumentError, match="line below"):
        pdev.register_dataclass(int)


def test_any_class_can_be_registered_with_optree(make_device):
    class Pair:
        def __init__(self, *parts):
            self.parts = parts

    optree.register_pytree_node(
        Pair, lambda x: (x.parts, None), lambda _, parts: Pair(*parts), namespace="parallel_device"
    )
    total = make_device(2).execute(lambda: pdev.all_reduce(Pair(1, np.ones(2))))
    assert [part.components[0].tolist() for part in total.parts] == [2, [2, 2]]


class Colour(enum.Enum):
    RED = enum.auto()
    BLUE = enum.auto()


def test_enum_keys_agree_in_any_order(make_device):
    def step():
        colours = list(Colour)[:: -1 if pdev.rank() else 1]
        inner = collections.defaultdict(int, {(each, 0): each.value for each in colours})
        x = {each: [np.full(20_000, each.value), inner] for each in colours}
        total = pdev.all_reduce(x)
        assert list(total) == colours and list(total[Colour.RED][1]) == list(inner)
        assert type(total) is dict and total[Colour.RED][1].default_factory is int
        return total

    device = make_device(2)
    total = device.unpack(device.execute(step))[1]
    assert [total[each][0][0] for each in Colour] == [2, 4]
    assert total[Colour.BLUE][1] == {(Colour.RED, 0): 2, (Colour.BLUE, 0): 4}
    with pytest.raises(pdev.MismatchError, match=r"at x\[<Colour.BLUE"):
        device.execute(lambda: pdev.all_reduce({Colour.BLUE: np.ones(pdev.rank())}))


def test_a_tree_that_holds_itself_is_refused(make_device):
    def endless():
        tree = {"x": np.ones(2)}
        tree["self"] = tree
        return tree

    device = make_device(2)
    for use in (
        *(device.split, device.replicate, device.variable, device.concatenate),
        lambda x: device.pack([x, x]),
        lambda x: device.map(np.negative, x),
        lambda _: device.execute(endless),
        lambda _: device.execute(lambda: pdev.all_reduce(endless())),
        lambda _: device.execute(lambda: pdev.send(endless(), 0)),
    ):
        with pytest.raises(pdev.InvalidArgumentError, match="holds itself"):
            use(endless())


@pytest.mark.parametrize(
    ("value", "advice", "follow"),
    [
        (scipy.sparse.csr_array(np.eye(2)), r"Pass its \.toarray\(\)", lambda x: x.toarray()),
        (range(2), "np.asarray", np.asarray),
        (np.array([1, 2], object), "astype", lambda x: x.astype(int)),
    ],
    ids=["sparse", "range", "boxed numbers"],
)
def test_the_advice_for_what_is_no_array_works(make_device, value, advice, follow):
    device = make_device(2)
    with pytest.raises(pdev.InvalidArgumentError, match=advice):
        device.execute(lambda: pdev.all_reduce(value))
    total = device.collect(lambda: pdev.all_reduce(follow(value)))[0]
    np.testing.assert_array_equal(total, 2 * follow(value))


def test_the_advice_for_an_array_of_objects_works(make_device):
    device, sets = make_device(2), np.array([{1}, {2}])
    with pytest.raises(pdev.InvalidArgumentError, match=r"tolist\(\).*all_gather_object"):
        device.execute(lambda: pdev.all_gather(sets))
    assert device.collect(lambda: pdev.all_gather_object(sets.tolist()))[0] == [[{1}, {2}]] * 2


def test_a_layout_goes_there_and_back(make_device):
    device, grid = make_device({"x": 2, "y": 2}), np.arange(15).reshape(5, 3)
    layouts = [pdev.Replicated(), pdev.Split(0), pdev.Split(-1), pdev.Split({"y": 1})]
    layouts += map(pdev.Split, [{"x": 0, "y": 1}, {"y": 0, "x": 0}])
    for layout, x in itertools.product(layouts, [grid, grid[:1], grid[:0]]):
        parts = device.execute(np.negative, device.split(x, layout=layout))
        np.testing.assert_array_equal(device.concatenate(parts, layout=layout), -x, strict=True)
    blocks = device.split(grid, layout=pdev.Split({"x": 0, "y": 1})).components
    assert blocks[1].tolist() == grid[:3, 2:].tolist() and np.shares_memory(blocks[1], grid)
    assert not blocks[1].flags.writeable


def test_a_layout_is_a_prefix_of_the_tree(make_device):
    device = make_device(2)
    x = {"rate": 0.5, "data": (np.arange(2), np.arange(4))}
    layout = {"data": pdev.Split(), "rate": pdev.Replicated()}
    parts = device.split(x, layout=layout)
    np.testing.assert_equal(device.unpack(parts)[1], {"rate": 0.5, "data": ([1], [2, 3])})
    np.testing.assert_equal(device.concatenate(parts, layout=layout), x)


def test_a_layout_that_does_not_fit_is_explained(make_device):
    device, x = make_device(2), np.arange(4)
    for call, explanation in [
        (lambda: device.concatenate(device.split(x), layout=pdev.Replicated()), "0 and 1 differ"),
        (lambda: device.split({"w": x}, layout=pdev.Split(1)), r'x\["w"\] cannot be Split\(1\)'),
        (lambda: device.split(x, layout=pdev.Split({"dp": 0})), "no axis 'dp'"),
        (lambda: device.split({"w": x}, layout={"v": pdev.Split()}), "containers and keys of x"),
        (lambda: device.split(x, layout=0), "layout has 0"),
        (lambda: device.split(x, 1, layout=pdev.Split()), "cannot go with axis"),
    ]:
        with pytest.raises(pdev.InvalidArgumentError, match=explanation):
            call()
