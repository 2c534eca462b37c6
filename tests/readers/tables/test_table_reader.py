"""Loading tables, and parsing their columns."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import make_minute_table
from wfm_jax.core.table_io import format_csv
from wfm_jax.readers.tables.table_reader import read_table


@pytest.mark.parametrize(
    ("name", "save_frame"),
    [
        ("a.xlsx", pd.DataFrame.to_excel),
        ("a.parquet", pd.DataFrame.to_parquet),
        ("a.csv.gz", pd.DataFrame.to_csv),
    ],
)
def test_workbooks_parquet_and_gzip_round_trip(tmp_path, name, save_frame):
    frame = make_minute_table(minutes=40, start="2024-03-12 23:40")
    save_frame(frame, tmp_path / name, index=False)
    table = read_table(tmp_path / name)
    times, _ = table.parse_times("time")
    assert table.get_ids("subject").tolist() == frame["subject"].tolist()
    assert np.array_equal(times, frame["time"])
    assert np.array_equal(table.parse_numbers("heart_rate"), frame["heart_rate"])


@given(
    values=st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=8),
    separators=st.sampled_from([",.", ".,", " ,"]),
)
def test_numbers_parse_with_any_thousands_and_decimal_separators(values, separators):
    cells = [f"{value:,.2f}".translate(str.maketrans(",.", separators)) for value in values]
    parsed = read_table(pd.DataFrame({"x": cells})).parse_numbers("x")
    assert parsed == pytest.approx(values, abs=0.006)


def test_escaped_formulas_round_trip(tmp_path):
    frame = pd.DataFrame({"name": ["=cmd()", "-a", "b"], "x": [-1, 2, 3]})
    text = format_csv(frame)
    assert "\n'=cmd(),-1\n" in text
    (tmp_path / "a.csv").write_text(text)
    assert read_table(tmp_path / "a.csv").get_text("name").tolist() == frame["name"].tolist()


def test_a_missing_code_applies_to_a_column_whose_name_contains_an_operator():
    frame = pd.DataFrame({"BMI>30": [1, -9, 0], "age": [-9, 50, 60]})
    table = read_table(frame).mask_missing_codes(["-9"])
    assert np.array_equal(table.parse_numbers("BMI>30"), [1, np.nan, 0], equal_nan=True)
    assert np.array_equal(table.parse_numbers("age"), [np.nan, 50, 60], equal_nan=True)
