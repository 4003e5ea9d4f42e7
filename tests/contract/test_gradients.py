"""`grad`, `vjp`, `shared` and `check_gradients`, and the ways in which devices' graphs differ."""

import collections
import subprocess
import sys

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from autograd.extend import defvjp, primitive
from autograd.tracer import getval

import parallel_device as pdev
from parallel_device.autodiff import check_gradients, grad, shared, value_and_grad, vjp

Layer = collections.namedtuple("Layer", "kernel bias")


@pytest.mark.parametrize(
    ("mark", "biases"),
    [
        (shared, [[0.96, 1.00, 1.04, 1.08, 1.12]] * 2),
        (lambda w: w, [[0.99, 1.01, 1.03, 1.05, 1.07], [0.97, 0.99, 1.01, 1.03, 1.05]]),
    ],
)
def test_a_dense_layer_trains_with_and_without_summed_gradients(make_device, mark, biases):
    def loss(layer, x):
        layer = mark(layer)
        return anp.sum((x @ layer.kernel + layer.bias - np.arange(5)) ** 2)

    def step(layer, x):
        return layer.bias - 0.01 * grad(loss)(layer, x).bias

    device = make_device(2)
    x = device.split(np.array([[-0.5], [0.5]]))
    np.testing.assert_allclose(device.collect(step, Layer(np.ones((1, 5)), np.ones(5)), x), biases)


def test_the_gradient_of_a_product_matches_its_numerical_one(make_device):
    def total(a, b):
        return anp.sum(a @ b)

    device = make_device(2)
    args = np.array([[1.0, 2], [3, 4]]), np.array([[0.5, -1], [1, 1]])
    np.testing.assert_array_equal(device.collect(grad(total), *args), [[[-0.5, 2]] * 2] * 2)
    check_gradients(device, total, *args, argnum=(0, 1))


def test_the_value_is_local_and_the_gradient_is_of_the_sum(make_device):
    both = value_and_grad(lambda x, *, by: pdev.all_reduce(x) * (pdev.rank() + by))
    assert make_device(2).collect(both, 5.0, kwargs={"by": 1}) == [(10, 3), (20, 3)]


def test_backward_order_does_not_follow_each_devices_own_graph(make_device):
    def loss(x):
        a, b = pdev.all_reduce(x), pdev.all_reduce(10 * x)
        return a + 2 * b if pdev.rank() else 2 * b + a

    assert make_device(2).collect(grad(loss), 1.0) == [42, 42]


def test_a_device_that_ignores_a_result_still_takes_part(make_device):
    def loss(x):
        total = pdev.all_reduce(x)
        pdev.shift(x)
        return 3 * total if pdev.rank() else 0

    assert make_device(2).collect(grad(loss), 1.0) == [3, 3]


def test_a_device_that_gives_a_constant_still_takes_part(make_device):
    def loss(x):
        return pdev.all_reduce(x if pdev.rank() else 0) * (1 + pdev.rank())

    assert make_device(2).collect(grad(loss), 1.0) == [0, 3]


def test_what_nobody_traces_stays_plain(make_device):
    def loss(x):
        total = pdev.all_reduce({"x": x, "count": 2.0})
        assert type(total["count"]) is float
        pdev.assert_replicated(total)
        pdev.barrier()
        return total["x"] * pdev.all_reduce(getval(x), "max") / total["count"]

    assert make_device(2).collect(grad(loss), 6.0) == [3, 3]  # 2 devices * 6 / 4


def test_gradients_are_writable_and_keep_their_dtype(make_device):
    def loss(x):
        total = pdev.all_reduce(x)
        return anp.sum(total * np.ones(2)) if pdev.rank() else 0.0

    def step(x):
        gradient = grad(loss)(x)
        gradient *= 2
        return gradient

    for gradient in make_device(2).collect(step, np.ones(2, np.float32)):
        np.testing.assert_array_equal(gradient, np.float32([2, 2]), strict=True)


def test_a_device_outside_grad_is_a_mismatch(make_device):
    def step():
        return grad(pdev.all_reduce)(1.0) if pdev.rank() else pdev.all_reduce(1.0)

    with pytest.raises(pdev.MismatchError, match="inside grad"):
        make_device(2).collect(step)


def test_a_pullback_can_be_called_again(make_device):
    def step():
        value, pullback = vjp(lambda x, y: {"z": pdev.shift(x * y)}, 2.0, 3.0 + pdev.rank())
        return value, pullback({"z": pdev.rank()}), pullback({"z": 10.0})

    assert make_device(2).collect(step) == [
        ({"z": 8}, (3, 2), (30, 20)),
        ({"z": 6}, (0, 0), (40, 20)),
    ]


def test_pullbacks_in_different_orders_name_their_forward_lines(make_device):
    def first(x):
        return pdev.all_reduce(x)

    def second(x):
        return pdev.all_reduce(x)

    def step():
        pullbacks = [vjp(fn, 1.0)[1] for fn in (first, second)]
        pullbacks[pdev.rank()](1.0)

    with pytest.raises(pdev.MismatchError, match="backward of all_reduce") as caught:
        make_device(2).collect(step)
    for fn in first, second:
        assert f":{fn.__code__.co_firstlineno + 1} in {fn.__name__}" in str(caught.value)


def test_third_derivatives_cross_devices(make_device):
    third = grad(grad(grad(lambda x: pdev.all_reduce(x) ** 3)))
    assert make_device(2).collect(third, 1.0) == [48, 48]  # 2 s**3, 12 s**2, 48 s


def test_an_inner_derivative_does_not_confuse_the_outer_variable(make_device):
    def outer(x):
        return x * grad(lambda y: pdev.all_reduce(x) + y * pdev.all_reduce(x))(1.0)

    assert make_device(2).collect(grad(outer), 3.0) == [12, 12]


@pytest.mark.parametrize("derive", [grad, autograd.grad], ids=["ours", "autograd's"])
def test_a_sibling_that_ends_its_trace_does_not_disturb_a_nested_one(make_device, derive):
    def brief(x):
        pdev.barrier()
        pdev.barrier()
        return x

    def outer(x):
        pdev.barrier()
        pdev.barrier()  # by now the sibling's trace has ended
        return x * derive(lambda y: x * y)(1.0)

    def step():
        if pdev.rank():
            pdev.barrier()
            return derive(outer)(3.0)
        derive(brief)(1.0)
        return pdev.barrier()

    assert make_device(2).collect(step) == [None, 6]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: pdev.all_reduce(x, "max"), r"all_reduce\(op='max'\) has no gradient"),
        (lambda x: pdev.scan({"a": x}), r'scan.* has no gradient, but x\["a"\]'),
        (lambda x: pdev.reduce(x), "reduce.* has no gradient"),
        (lambda x: pdev.gather(x), "gather.* has no gradient"),
        (lambda x: pdev.scatter(x), "scatter.* has no gradient"),
        (lambda x: pdev.send(x, 0) if pdev.rank() else pdev.recv(), "x is being differentiated"),
        (lambda x: pdev.all_reduce(x, out=np.ones(2)), "Pass no out"),
        (lambda x: pdev.all_reduce(np.ones(2), out=x), "out must be a writable array"),
        (lambda x: pdev.all_reduce(1.0, "mean", weight=x[0]), "option is being differentiated"),
        (lambda x: autograd.grad(pdev.all_reduce)(1.0), "inside parallel_device.autodiff"),
        (lambda x: x, r"one real number, not float64\[2\]"),
        (lambda x: grad(anp.sum)({"n": 1}), r'args\[0\]\["n"\] is int'),
        (lambda x: grad(anp.sum, 1)(x), "argnum=1 is past"),
        (lambda x: vjp(anp.sin, x)[1](1.0), r"cotangent must be like the value, float64\[2\]"),
        (lambda x: vjp(anp.sin, x)[1]([1.0, 1.0]), "np.asarray"),
    ],
)
def test_what_has_no_gradient_is_refused(make_device, use, message):
    with pytest.raises(pdev.InvalidArgumentError, match=message):
        make_device(2).collect(grad(use), np.ones(2))


def test_out_is_refused_when_only_a_sibling_is_traced(make_device):
    def loss(x):
        return pdev.all_reduce(x) if pdev.rank() else pdev.all_reduce(1.0, out=np.ones(()))

    with pytest.raises(pdev.InvalidArgumentError, match="Pass no out"):
        make_device(2).collect(grad(loss), 1.0)


def test_a_variable_refuses_a_traced_value(make_device):
    device = make_device(2)
    variable = device.variable(0.0)
    with pytest.raises(pdev.InvalidArgumentError, match="x is being differentiated"):
        device.collect(grad(lambda x: variable.assign(x)), 1.0)


def test_collectives_are_plain_again_after_a_caught_error(make_device):
    def step():
        if pdev.rank():
            with pytest.raises(ZeroDivisionError):
                grad(lambda x: 1 / 0)(1.0)
        return pdev.all_reduce(1.0)

    assert make_device(2).collect(step) == [2, 2]


@pytest.mark.parametrize("error", [0.01, np.nan])
def test_the_checker_names_a_planted_error(make_device, error):
    def loss(tree):
        planted = np.zeros((2, 3))
        planted[1, 2] = error if pdev.rank() == 1 else 0
        same = primitive(lambda x: x)
        defvjp(same, lambda _, x: lambda g: g + planted)
        return anp.sum(pdev.all_reduce(same(tree["w"]))) * tree["b"]

    with pytest.raises(pdev.MismatchError, match=r'1 of .* args\[0\]\["w"\]\[1, 2\] on CPU:1'):
        check_gradients(make_device(3), loss, {"b": 1.0, "w": np.ones((2, 3))})


def test_the_checker_leaves_variables_as_they_were(make_device):
    device = make_device(2)
    calls = device.variable(1.0)

    def loss(x):
        calls.assign_add(1.0)
        return x * calls.value

    check_gradients(device, loss, 1.0)
    assert device.unpack(calls.value) == [1, 1]


def test_without_autograd_the_import_names_the_extra():
    code = "import sys; sys.modules['autograd'] = None; import parallel_device.autodiff"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install '.[autodiff]'" in done.stderr


def test_a_started_collective_of_a_traced_value_is_refused(make_device):
    def loss(x):
        return anp.sum(pdev.start(pdev.all_reduce, x).wait())

    with pytest.raises(pdev.InvalidArgumentError, match="Call all_reduce itself, without start"):
        make_device(2).execute(lambda: grad(loss)(np.ones(2)))


def test_a_started_collective_of_a_constant_works_under_grad(make_device):
    def loss(x, before):
        inside = pdev.start(pdev.all_reduce, 3.0)
        return pdev.all_reduce(x * before.wait()) * inside.wait()

    def step():
        return grad(loss)(1.0, pdev.start(pdev.all_reduce, 5.0))

    assert make_device(2).collect(step) == [10 * 6 * 2] * 2


def test_a_started_constant_does_not_match_a_siblings_traced_call(make_device):
    def loss(x):
        return pdev.all_reduce(x) if pdev.rank() else x * pdev.start(pdev.all_reduce, 1.0).wait()

    with pytest.raises(pdev.MismatchError, match="started"):
        make_device(2).execute(lambda: grad(loss)(1.0))
