"""Gradients through collectives, built on autograd. Write device code with `autograd.numpy`.

A gradient is that of the sum over devices of what the function returns.

>>> import parallel_device as pdev
>>> from parallel_device.autodiff import grad, shared
>>> def loss(w, x):
...     return shared(w) * x
>>> with pdev.ParallelDevice(2) as device:
...     device.execute(grad(loss), 1.0, device.pack([3.0, 4.0]))
ParallelTensor({CPU:0: 7., CPU:1: 7.}, shape=(), dtype=float64)
"""

try:
    import autograd as _autograd  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "autograd":
        raise
    raise ModuleNotFoundError(
        "parallel_device.autodiff needs autograd. Install the extra: "
        "pip install '.[autodiff]' in the checkout of parallel-device.",
        name="autograd",
    ) from None

from parallel_device.autodiff.checking import check_gradients
from parallel_device.autodiff.gradients import grad, value_and_grad, vjp
from parallel_device.autodiff.sharing import shared

__all__ = ["check_gradients", "grad", "shared", "value_and_grad", "vjp"]
