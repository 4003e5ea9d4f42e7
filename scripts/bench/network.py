"""The network that the training benchmarks share, in NumPy."""

import numpy as np


def gradients(weights, images, labels):
    """The summed gradients of a 784-256-10 network."""
    hidden = np.maximum(np.dot(images, weights[0]), 0)
    scores = np.dot(hidden, weights[1])
    error = np.exp(scores - scores.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error[np.arange(len(labels)), labels] -= 1
    back = np.dot(error, weights[1].T) * (hidden > 0)
    return [np.dot(images.T, back), np.dot(hidden.T, error)]
