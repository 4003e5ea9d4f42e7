"""Train a PyTorch model on scikit-learn's 8x8 digits, with each batch split over the devices.

parallel-device run scripts/examples/train_torch.py --devices 2

Each device keeps a model and an optimiser of its own. The weights are those of serial training.
"""

import argparse
import copy

import torch
from sklearn.datasets import load_digits
from torch import nn

import parallel_device as pdev

BATCH = 50  # need not divide by the number of devices, and the last batch is shorter
HELD_OUT = 360


def make_model(hidden):
    return nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))


def make_replica(model):
    """Runs once on every device. Threads that shared a model would also share its gradients."""
    model = copy.deepcopy(model)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train_step(replica, images, labels, batch_size):
    model, optimizer = replica
    optimizer.zero_grad()
    # Sums are divided by the whole batch's size, so uneven and empty shares count correctly.
    loss = nn.functional.cross_entropy(model(images), labels, reduction="sum") / batch_size
    loss.backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    pdev.all_reduce(gradients, out=gradients)
    optimizer.step()


def train_epoch(replica, images, labels, order):
    """Runs on every device, with its own replica, and takes its share of each batch."""
    for batch in order.split(BATCH):
        share = batch.tensor_split(pdev.size())[pdev.rank()]
        train_step(replica, images[share], labels[share], len(batch))


def accuracy(replica, images, labels):
    model, _ = replica
    right = model(images).argmax(dim=1) == labels
    return pdev.all_reduce(int(right.sum())) / pdev.all_reduce(len(labels))


def main(device):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--hidden", type=int, default=128)
    options = parser.parse_args()
    if min(vars(options).values()) < 1:
        parser.error("every size must be at least 1")

    # torch has one generator for the whole process, and threads would race for its numbers.
    # So only the host draws from it, and the devices copy the host's model.
    torch.manual_seed(0)
    model = make_model(options.hidden)
    replica = device.create(make_replica, model)

    images, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    images = images.to(torch.get_default_dtype()) / 16
    test, train = torch.randperm(len(images)).tensor_split([HELD_OUT])
    training = device.replicate((images[train], labels[train]))
    held_out = device.split((images[test], labels[test]))
    for epoch in range(1, options.epochs + 1):
        device.execute(train_epoch, replica, *training, torch.randperm(len(train)))
        score = device.collect(accuracy, replica, *held_out)[0]
        print(f"epoch {epoch:2}/{options.epochs}  held-out accuracy {score:.1%}", flush=True)
    model.load_state_dict(device.collect(lambda: replica.value[0].state_dict())[0])
    return model
