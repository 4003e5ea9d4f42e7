"""The stress runner and torch, which has no read-only flag."""

import pytest
import torch

import parallel_device as pdev
from parallel_device.stress import explore
from tests.stress.test_writes import TARGETS, check_that_it_is_found_and_that_a_copy_mends_it


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("target", TARGETS)
def test_a_write_through_from_numpy_is_found(target):
    check_that_it_is_found_and_that_a_copy_mends_it(target, lambda x: torch.from_numpy(x).add_(1))


def test_a_device_may_write_to_its_own_torch_tensors():
    def step(component, variable):
        for own in component, variable.value, pdev.all_reduce(torch.ones(3)):
            own.add_(1)

    def program(device):
        device.execute(step, device.replicate(torch.ones(3)), device.variable(torch.ones(3)))

    assert explore(program, devices=2, runs=3).failures == []
