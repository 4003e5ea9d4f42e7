"""`map` and `map_reduce`."""

import contextlib
import functools
import threading
import weakref

import numpy as np
import pytest

import parallel_device as pdev
from tests.allocation import peak_allocation
from tests.contract.arrays import LAYOUTS, assert_mentions, assert_same, draw
from tests.freeing import is_freed

shared = pytest.mark.needs("shared_memory")
live = pytest.mark.needs("shared_memory", "real_time")
both = pytest.mark.parametrize("call", ["map", "map_reduce"])
UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


@pytest.mark.parametrize("count", [1, 2, 5])
def test_map_equals_the_function_of_the_whole(make_device, count, eager_switching):
    device, rng = make_device(count), np.random.default_rng(count)

    def fn(x, more):
        return {"twice": x + x, "rest": (x[..., None], more["y"] > 0)}

    for rows in [0, 1, 2, 4, *rng.integers(5, 200, 12)]:
        shape = (rows, *rng.integers(0, 4, rng.integers(3)))
        x = draw(rng, shape, rng.choice(["?", "i1", "u8", "f4", ">f8", "c16"]))
        x, more = LAYOUTS[rng.choice(list(LAYOUTS))](x), {"y": draw(rng, (rows,), "f8")}
        chunk_rows = [None, 3, 1000][rng.integers(3)]
        assert_same(device.map(fn, x, more, chunk_rows=chunk_rows), fn(x, more), (shape, x.dtype))


@pytest.mark.parametrize("op", UFUNCS)
def test_map_reduce_folds_in_chunk_order(make_device, op, eager_switching):
    rng, ufunc = np.random.default_rng(0), UFUNCS[op]
    for device in map(make_device, [1, 2, 5]):
        for dtype in ["i2", "f4", "f8"]:
            x = draw(rng, (rng.integers(1, 150), 3), dtype)
            with np.errstate(all="ignore"):
                expected = functools.reduce(ufunc, x[::4])
            total = device.map_reduce(lambda x: (x[0], x[0, 0]), x, op=op, chunk_rows=4)
            assert_same(total, (expected, expected[0]))


def test_default_chunks_give_the_same_bits_on_any_number_of_devices(make_device):
    x = draw(np.random.default_rng(0), (10_000,), "f4")
    results = [
        (device.map_reduce(np.sum, x), device.map(np.cumsum, x))
        for device in map(make_device, [1, 2, 7])
    ]
    assert_same(results[1:], [results[0]] * 2)


@pytest.mark.parametrize(
    ("terms", "total"),
    [
        ([2**63, 2**63, 1], 2**64 + 1),
        ([True, True, False], 2),
        ([1, 0.5, True], 2.5),
        ([0, np.float32(0.5), 1], np.float32(1.5)),
        ([np.True_, np.True_], np.int64(2)),
        ([np.float16(2048), np.float16(1), np.float16(1)], np.float16(2050)),
    ],
)
def test_map_reduce_has_the_numbers_of_all_reduce(make_device, terms, total):
    device = make_device(len(terms))
    assert device.collect(lambda: pdev.all_reduce(terms[pdev.rank()]))[0] == total
    assert_same(device.map_reduce(lambda i: terms[i[0]], np.arange(len(terms))), total)


def test_a_total_of_python_ints_must_fit_the_dtype_that_follows(make_device):
    with pytest.raises(pdev.MismatchError, match=r"rows 2:3 is uint8.* gave int"):
        make_device(2).map_reduce(lambda i: [200, 200, np.uint8(1)][i[0]], np.arange(3))


def test_no_rows_reduce_to_the_functions_own_answer(make_device):
    assert_same(make_device(3).map_reduce(lambda x: x.sum(axis=0), np.ones((0, 2))), np.zeros(2))


def test_the_function_may_reuse_its_buffer(make_device):
    own = {}

    def total(x):
        return np.sum(x, axis=0, out=own.setdefault(threading.get_ident(), np.empty(1)))

    assert make_device(3).map_reduce(total, np.arange(500.0)[:, None]) == [124750]


def test_out_is_filled_and_may_be_the_inputs(make_device):
    device, a, b = make_device(3), np.arange(100), -np.arange(100)
    assert device.map(lambda a: a + 1, a, out=a) is a
    device.map(lambda a, b: (b, a), a, b, out=(a, b))
    assert_same((a, b), (-np.arange(100), np.arange(1, 101)))


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda d, x: d.map(np.add, x, x[1:]), "arrays[1] has 5 rows, but arrays[0] has 6"),
        (lambda d, x: d.map(np.abs), "at least one array"),
        (lambda d, x: d.map(np.abs, [1, 2]), "np.asarray"),
        (lambda d, x: d.map(np.add, x, 1), "capture"),
        (lambda d, x: d.map(np.abs, d.split(x)), "concatenate"),
        (lambda d, x: d.map(np.abs, x, chunk_rows=0), "chunk_rows"),
        (lambda d, x: d.map(x, x), "fn"),
        (lambda d, x: d.map(lambda x: None, x), "no array"),
        (lambda d, x: d.map(np.abs, x, out=np.ones(5)), "6 rows"),
        (lambda d, x: d.map(np.abs, x, out=np.broadcast_to(1.0, 6)), "writable"),
        (lambda d, x: d.map(np.abs, x[1:], out=x[:-1]), "overlaps"),
        (lambda d, x: d.map(np.abs, x, out=x[::-1]), "overlaps"),
        (lambda d, x: d.map(np.modf, x, out=(x, x)), "another output"),
        (lambda d, x: d.map_reduce(np.sum, x, op="mean"), "'sum', 'prod', 'min', 'max'"),
        (lambda d, x: d.map_reduce(str, x), "rows 0:1"),
    ],
)
def test_bad_input_is_named(make_device, call, phrase):
    with pytest.raises(pdev.InvalidArgumentError) as caught:
        call(make_device(2), np.arange(6.0))
    assert_mentions(caught.value, phrase)


@both
@pytest.mark.parametrize(
    "odd", [lambda x: x[:1], lambda x: x.astype("f4"), lambda x: x[:, None], lambda x: (x,)]
)
def test_a_chunk_with_another_form_names_its_rows(make_device, call, odd):
    with pytest.raises(pdev.MismatchError, match="rows 4:6"):
        getattr(make_device(2), call)(
            lambda x: odd(x) if x[0] == 4 else x, np.arange(8.0), chunk_rows=2
        )


def test_nothing_is_cast_to_fit_out(make_device):
    with pytest.raises(pdev.MismatchError, match=r"float64.*out has.*int64"):
        make_device(2).map(np.sqrt, np.arange(4), out=np.zeros(4, int))


@both
def test_a_failing_chunk_names_its_rows_and_stops_the_rest(make_device, call):
    device = make_device(2, grace=None)

    def fn(x):
        if x[0] == 3:
            raise KeyError("bad row")
        pdev.sleep(1e6)

    with pytest.raises(KeyError) as caught:
        getattr(device, call)(fn, np.arange(5), chunk_rows=3)
    assert f"Raised in {call}, on rows 3:5 of 5" in caught.value.__notes__
    assert device.collect(pdev.step_id) == [0, 0]


@live
@both
def test_no_chunk_begins_after_a_failure(make_device, call):
    begun, second = [], threading.Event()

    def fn(x):
        begun.append(x[0])
        if x[0] == 0:
            second.wait()
            raise KeyError
        second.set()
        with contextlib.suppress(pdev.Cancelled):
            pdev.sleep(1e6)
        return x

    with pytest.raises(KeyError):
        getattr(make_device(2), call)(fn, np.arange(50))
    assert sorted(begun) == [0, 1]


@both
@pytest.mark.parametrize(
    "refused",
    [
        pdev.rank,
        lambda: pdev.rng(same_over=[0, 1]),
        pdev.barrier,
        pdev.recv,
        lambda: pdev.halo(np.ones(1)),
    ],
)
def test_a_chunk_cannot_depend_on_its_device(make_device, call, refused):
    with pytest.raises(pdev.FailedPreconditionError, match=f"chunk of {call}"):
        getattr(make_device(2), call)(lambda x: refused(), np.ones(4))


def test_a_chunk_may_capture_a_tensor_only_if_every_device_has_the_same(make_device):
    device, x = make_device(2), np.ones((4, 2))
    w = np.array([1, np.nan])
    for same in device.replicate(w), device.replicate(w) * 1:
        assert_same(device.map(lambda x, same=same: x * same, x), x * w)
    for differing in device.device_ids, device.split(np.ones(3)):
        with pytest.raises(pdev.InvalidArgumentError, match="components differ"):
            device.map(lambda x, differing=differing: x * differing, x)


@live
@both
def test_short_inputs_use_every_device(make_device, call):
    everybody = threading.Barrier(4)
    getattr(make_device(4), call)(lambda x: x + everybody.wait(10), np.ones((4, 1000)))
    assert not everybody.broken


@live
def test_idle_devices_take_the_chunks_of_a_slow_one(make_device):
    last = threading.Event()

    def fn(x):
        if x[0] == 49:
            last.set()
        return np.array([x[0] > 0 or last.wait(10)])

    assert make_device(2).map(fn, np.arange(50)).all()


@live
def test_results_do_not_pile_up_behind_a_slow_chunk(make_device):
    far_ahead = threading.Event()

    def overtaken(x):
        if x[0] == 20:
            far_ahead.set()
        return x[0] == 0 and far_ahead.wait(0.1)

    assert make_device(2).map_reduce(lambda x: bool(overtaken(x)), np.arange(50)) == 0


@live
def test_an_abandoned_chunk_does_not_write_to_out(make_device, release):
    out, stuck, begun = np.zeros(2), [], threading.Event()

    def fn(x):
        if x[0] == 1:
            begun.wait()
            raise KeyError
        stuck.append(threading.current_thread())
        begun.set()
        release.wait()
        return x

    with pytest.raises(KeyError):
        make_device(2, grace=0).map(fn, np.array([1.0, 2.0]), out=out)
    release.set()
    stuck[0].join()
    assert out.tolist() == [0, 0]


def test_an_output_may_be_a_second_memory_map_of_an_input_that_fn_returns(make_device, tmp_path):
    x = np.arange(1.0, 7.0)
    np.save(tmp_path / "x.npy", x)
    source, target = (np.load(tmp_path / "x.npy", mmap_mode=mode) for mode in ("r", "r+"))
    old = np.empty_like(x)
    make_device(2).map(lambda rows: (-rows, rows), source, out=(target, old))
    assert_same([np.array(target), old], [-x, x])


@shared
def test_memory_maps_take_only_a_few_chunks_of_memory(make_device, tmp_path):
    source, target = (
        np.lib.format.open_memmap(tmp_path / name, "w+", "f8", (4 << 20,)) for name in "ab"
    )
    device = make_device(2)
    peak = peak_allocation(lambda: device.map(lambda x: x + 1, source, out=target))
    assert peak < source.nbytes / 8
    assert device.map_reduce(np.sum, target) == len(source)


@shared
@both
@pytest.mark.parametrize("fn", [np.negative, lambda x: 1 / 0, lambda x: x[0] or x])
def test_nothing_holds_the_input_afterwards(make_device, no_collector, call, fn):
    device, x = make_device(2), np.arange(8.0)
    reference = weakref.ref(x)
    with contextlib.suppress(ZeroDivisionError, pdev.MismatchError):
        getattr(device, call)(fn, x)
    del x
    assert is_freed(reference)
