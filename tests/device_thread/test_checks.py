import pytest

from device_thread import InvalidArgumentError, checks


@pytest.mark.parametrize(
    "value",
    [-(10**4000), -(10**5000), [10**5000], [["x" * 80] * 8] * 8],
    ids=["long", "unprintable", "nested", "wide"],
)
def test_a_refusal_stays_short_however_large_the_value(value):
    with pytest.raises(InvalidArgumentError, match="count must be") as raised:
        checks.integer(value, "count", least=0)
    assert len(str(raised.value)) < 300
