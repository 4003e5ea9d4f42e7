"""Tests with the real libraries whose data users bring. `scripts/test-libraries` runs them.

As in the contract suite, one that takes `make_device` runs on every backend.
"""

from tests.contract.conftest import make_device, pytest_generate_tests

__all__ = ["make_device", "pytest_generate_tests"]
