import pytest

from orchestrator import durations


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "5M": 300,
        "1h30m": 5400,
        "1h 30m": 5400,
        "0.5s": 0.5,
        "PT5M": 300,
        "P1DT2H": 93600,
        "2d": 172800,
        "1w": 604800,
        "500ms": 0.5,
        "1m500ms": 60.5,
    }.items(),
)
def test_durations_are_read_in_any_case(text, seconds):
    assert {durations.parse(each).total_seconds() for each in (text.lower(), text.upper())} == {seconds}


@pytest.mark.parametrize(("text", "seconds"), [("30m1h", 5400), ("1s1s", 2), ("500ms1m", 60.5)])
def test_small_letters_may_come_in_any_order(text, seconds):
    assert durations.parse(text).total_seconds() == seconds


@pytest.mark.parametrize("value", [30, "30", 1.5])
def test_a_bare_number_is_refused_with_the_units(value):
    with pytest.raises(ValueError, match=r"has no unit.*500ms, 30s, 5m"):
        durations.parse(value)


@pytest.mark.parametrize("value", ["", "P", "PT", "P5M", "-5s", "1:30", "1h30", "5x", "1M2d", True, [], "9" * 15 + "w"])
def test_anything_else_is_refused(value):
    with pytest.raises(ValueError, match=r"not a duration|100 years"):
        durations.parse(value)
