"""Collectives give what other systems give.

The numbers in data/collectives.json were recorded from mpi4py, JAX, PyTorch and TensorFlow.
Each case names its source under "peer".
"""

import json
from pathlib import Path

import numpy as np
import pytest

import parallel_device as pdev

CASES = json.loads((Path(__file__).parent / "data" / "collectives.json").read_text())


def arrays_of(values, shapes, dtype):
    return [
        None if shape is None else np.array(value, dtype).reshape(shape)
        for value, shape in zip(values, shapes, strict=True)
    ]


@pytest.mark.parametrize("count", sorted({case["devices"] for case in CASES}))
def test_collectives_give_the_results_recorded_from_other_systems(make_device, count):
    device = make_device(count)
    for case in (case for case in CASES if case["devices"] == count):
        inputs = device.pack(arrays_of(case["inputs"], case["input_shapes"], case["dtype"]))
        results = device.collect(getattr(pdev, case["op"]), inputs, kwargs=case["kwargs"])
        recorded = arrays_of(case["outputs"], case["output_shapes"], case["output_dtype"])
        for result, expected in zip(results, recorded, strict=True):
            if expected is None:
                assert result is None, case
            elif (case["peer"], case["kwargs"].get("op")) == ("jax", "mean"):
                # JAX's figures are a product with 1/n, which can be one bit off the quotient.
                np.testing.assert_allclose(result, expected, rtol=2**-52, strict=True)
            else:
                np.testing.assert_array_equal(result, expected, str(case), strict=True)
