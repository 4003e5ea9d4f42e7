import concurrent.futures
import pickle

import pytest

import device_thread as dt
import parallel_device as pdev
from device_thread.errors import precedence

CLASSES = [
    (dt.InvalidArgumentError, ValueError, 3),
    (dt.FailedPreconditionError, RuntimeError, 9),
    (dt.CancelledError, concurrent.futures.CancelledError, 1),
    (dt.DeadlineExceededError, TimeoutError, 4),
    (dt.MismatchError, ValueError, 3),
    (dt.DeadlockError, RuntimeError, 10),
    (dt.UnavailableError, RuntimeError, 14),
    (dt.DataLossError, OSError, 15),
]


@pytest.mark.parametrize(("kind", "builtin", "code"), CLASSES)
def test_an_error_is_ours_and_a_builtin_and_has_a_code(kind, builtin, code):
    error = kind("text")
    assert isinstance(error, dt.ParallelDeviceError)
    assert isinstance(error, builtin)
    assert error.code == code
    assert getattr(pdev, kind.__name__) is kind


@pytest.mark.parametrize("kind", [row[0] for row in CLASSES])
def test_an_error_pickles_with_its_notes(kind):
    error = kind("text")
    error.add_note("note")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.__notes__) == (kind, "text", ["note"])


def test_cancelled_is_no_exception():
    assert issubclass(dt.Cancelled, BaseException)
    assert not issubclass(dt.Cancelled, Exception)


def test_causes_come_before_symptoms():
    ranks = [
        precedence(KeyError()),
        precedence(dt.UnavailableError()),
        precedence(dt.MismatchError()),
        precedence(dt.DeadlockError()),
        precedence(dt.DeadlineExceededError()),
        precedence(KeyError(), after_cancelled=True),
        precedence(dt.CancelledError()),
    ]
    assert ranks == sorted(set(ranks))


@pytest.mark.parametrize("kind", [TimeoutError, ValueError, dt.InvalidArgumentError, SystemExit])
def test_any_other_exception_is_the_devices_own(kind):
    assert precedence(kind()) == precedence(KeyError())
