import runpy
import sys
from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_digits

from parallel_device.stress import explore

EXAMPLE = Path(__file__).parents[2] / "scripts" / "examples" / "train_torch.py"
EPOCHS = 3


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--epochs", str(EPOCHS)])
    torch.set_default_dtype(torch.float64)  # training would amplify float32's rounding
    yield runpy.run_path(EXAMPLE)["main"].__globals__
    torch.set_default_dtype(torch.float32)


def train_serially(example):
    """Plain PyTorch, with whole batches and their mean loss."""
    torch.manual_seed(0)
    model = example["make_model"](128)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    images, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    train = torch.randperm(len(images))[example["HELD_OUT"] :]
    for _ in range(EPOCHS):
        for batch in train[torch.randperm(len(train))].split(example["BATCH"]):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch] / 16), labels[batch]).backward()
            optimizer.step()
    return model


# Neither divides by 3. With 1,435, the last batch has 2 rows, which leaves a device none.
@pytest.mark.parametrize("batch", [50, 1435])
def test_uneven_and_empty_shares_give_the_serial_weights(make_device, example, batch):
    example["BATCH"] = batch
    trained = example["main"](make_device(3))
    serial = train_serially(example)
    torch.testing.assert_close(trained.state_dict(), serial.state_dict(), rtol=0, atol=1e-12)


def test_the_stress_runner_finds_no_fault(example):
    example["BATCH"] = 500
    assert explore(example["main"], devices=3, runs=4).failures == []
