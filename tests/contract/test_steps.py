"""What goes into a step, what comes out, and what device code knows about itself."""

import contextvars

import numpy as np
import pytest

import parallel_device as pdev
from tests.contract.arrays import assert_mentions, assert_same


def test_a_tensor_arrives_as_its_component_wherever_it_is(make_device):
    device = make_device(2)
    t = device.pack([10, 11])
    results = device.collect(lambda *a, **k: (a, k), t, {"z": [t], "a": "text"}, kwargs={"fn": t})
    expected = [((x, {"z": [x], "a": "text"}), {"fn": x}) for x in map(np.array, (10, 11))]
    assert_same(results, expected)


def test_a_plain_array_arrives_read_only(make_device):
    x = np.arange(3)
    seen = make_device(2).collect(lambda a, b: (a.flags.writeable, b[0].flags.writeable), x, [x])
    assert seen == [(False, False)] * 2
    assert x.flags.writeable


@pytest.mark.needs("shared_memory")
def test_anything_without_arrays_arrives_as_itself(make_device):
    device = make_device(2)
    cycle = []
    cycle.append(cycle)
    for value in [object(), [], {"a": [1, 2]}, cycle]:
        assert all(seen is value for seen in device.collect(lambda x: x, value))
    log = []
    device.execute(lambda state: state["log"].append(1), {"log": log, "x": np.ones(1)})
    assert log == [1, 1]


def test_execute_returns_the_tree_with_a_tensor_at_each_leaf(make_device):
    device = make_device(2)
    result = device.execute(lambda: {"rows": np.ones(pdev.rank()), "rest": (pdev.rank(), None)})
    assert result["rows"].shape == (None,)
    assert device.unpack(result["rest"]) == [(0, None), (1, None)]
    assert device.execute(lambda: None) is None


def test_python_scalars_in_results_promote(make_device):
    device = make_device(2)
    for values, dtype in [((0, 0.5), "f8"), ((True, 2), "i8"), ((0, np.float32(2)), "f4")]:
        result = device.execute(lambda v: v[pdev.rank()], values)
        assert_same(device.concatenate(result), np.array(values, dtype))


def test_results_that_disagree_suggest_collect_which_takes_them(make_device):
    device = make_device(2)
    for values, *phrases in [
        ((np.int32(1), np.float32(1)), "int32", "float32"),
        (({"a": 1}, {"b": 1}), "{'a': *}", "{'b': *}"),
        (({"a": 1}, {"a": "one"}), 'result["a"]', "int", "str"),
        ((1.5, None), "float", "None"),
        (([1], [1, 2]), "np.asarray"),
    ]:
        with pytest.raises(pdev.MismatchError) as caught:
            device.execute(lambda v: v[pdev.rank()], values)
        assert_mentions(caught.value, "collect", "CPU:0", "CPU:1", *phrases)
        assert_same(device.collect(lambda v: v[pdev.rank()], values), list(values))


def test_step_ids_count_steps_and_giving_one_leaves_the_counter(make_device):
    device = make_device(2)
    assert device.collect(pdev.step_id) == [0, 0]
    device.concatenate(device.split(np.arange(4)))
    assert device.collect(pdev.step_id, step_id=70) == [70, 70]
    assert device.unpack(device.execute(pdev.step_id)) == [1, 1]
    device.start_execute(pdev.step_id)
    assert device.unpack(device.join()) == [2, 2]


def test_errstate_carries_over(make_device):
    device = make_device(2)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        device.execute(np.divide, 1.0, 0.0)
    with np.errstate(divide="ignore"):
        assert device.collect(np.divide, 1.0, 0.0) == [np.inf] * 2


@pytest.mark.needs("shared_memory")
def test_each_device_runs_in_a_copy_of_the_callers_context(make_device):
    variable = contextvars.ContextVar("variable")
    variable.set("host")

    def run():
        before = variable.get()
        variable.set(pdev.rank())
        pdev.barrier()
        return before, variable.get()

    device = make_device(2)
    assert device.collect(run) == device.collect(run) == [("host", 0), ("host", 1)]
    assert variable.get() == "host"


def two_draws():
    return pdev.rng().random(), pdev.rng().random()


def test_streams_differ_by_device_and_step_and_repeat_with_the_seed(make_device):
    first = make_device(3)
    draws = [first.collect(two_draws) for _ in range(2)]
    assert len(np.unique(draws)) == 12
    again = make_device(2, seed=first.seed)
    assert again.collect(two_draws, step_id=1) == draws[1][:2]
    assert again.collect(two_draws) == draws[0][:2]
    assert make_device(2, seed=None).collect(two_draws) != draws[0][:2]


def test_members_of_a_group_draw_the_same_stream(make_device):
    device = make_device({"dp": 2, "tp": 2}, seed=0)
    a, b, c, d = device.collect(lambda: pdev.rng(same_over="tp").random(), step_id=0)
    assert a == b != c == d
    assert a not in np.ravel(device.collect(two_draws, step_id=0))


def test_sleep_moves_the_devices_clock(make_device):
    def run():
        start = pdev.now()
        pdev.sleep(0.01)
        return pdev.now() - start

    assert min(make_device(2).collect(run)) > 0.009


def test_device_calls_are_refused_on_the_host():
    for name in ["rank", "size", "device_name", "step_id", "check_cancelled", "rng", "barrier"]:
        with pytest.raises(pdev.FailedPreconditionError, match=f"{name} works only in device code"):
            getattr(pdev, name)()


@pytest.mark.parametrize("call", ["execute", "collect", "start_execute", "submit"])
def test_a_keyword_meant_for_the_function_is_refused_with_the_way_to_pass_it(make_device, call):
    with pytest.raises(TypeError, match=rf"^{call} has no option 'lr'.*kwargs=\{{'lr': \.\.\.\}}"):
        getattr(make_device(1), call)(lambda lr: lr, lr=3)
