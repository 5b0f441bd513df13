import pytest

from opbuild.errors import InputError
from opbuild.units import parse_bytes, parse_seconds


@pytest.mark.parametrize(
    ("text", "size"),
    [("2G", 2 << 30), ("2 gib", 2 << 30), ("2GB", 2 * 10**9), (" .5k ", 512), ("7", 7), (7.5, 8)],
)
def test_every_option_takes_the_same_sizes(text, size):
    assert parse_bytes(text, "limit") == size


@pytest.mark.parametrize("text", ["", "G", "-1G", "1,5G", "2 Gigs", "0", True, float("nan"), None])
def test_what_is_no_size_is_refused_by_name(text):
    with pytest.raises(InputError, match=r"limit=.* is not a size"):
        parse_bytes(text, "limit")


def test_an_age_in_capitals_is_refused_because_it_could_be_months():
    assert parse_seconds("6m", "age") == 360
    with pytest.raises(InputError, match="not an age"):
        parse_seconds("6M", "age")
