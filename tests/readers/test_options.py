"""Parsing and validation of read options."""

import pytest

from wfm_jax.core.errors import InputError
from wfm_jax.readers.options import ReadOptions


def test_keywords_are_parsed_from_the_forms_that_users_write():
    options = ReadOptions.from_keywords(
        rate="1/60", time=["date", "hour"], channels="a, b=c", labels={"af": 1}, subject=7, sum=None
    )
    assert options == ReadOptions(
        rate=1 / 60, time="date,hour", channels=["a", "b=c"], labels=["af=1"], subject="7"
    )
    assert options.requested_channels == [("a", "a"), ("b", "c")]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"chanels": "a"}, "Did you mean 'channels'"),
        ({"rate": 0}, "^--rate must be a positive number"),
        ({"zero_minutes": "1/0"}, "^--zero-minutes must be a positive number"),
        ({"date_order": "dayfirst"}, "--date-order.*Did you mean 'day-first'"),
        ({"timezone": "Europe/Pariss"}, "Did you mean 'Europe/Paris'"),
        ({"subject_from": "("}, "^--subject-from is not a regular expression"),
    ],
)
def test_an_invalid_keyword_raises_an_input_error(keywords, message):
    with pytest.raises(InputError, match=message):
        ReadOptions.from_keywords(**keywords)
