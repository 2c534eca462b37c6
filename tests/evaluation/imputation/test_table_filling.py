"""`wfm impute --fill`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import wfm_jax
from tests.evaluation.imputation.fakes import INPUT_SPEC, impute_mean
from wfm_jax import InputError
from wfm_jax.evaluation.imputation.table_filling import fill_table
from wfm_jax.readers.options import ReadOptions


def fill_csv_text(directory, text, input_spec=INPUT_SPEC, **options):
    path = directory / "table.csv"
    path.write_text(text)
    read_options = ReadOptions.from_keywords(**options)
    return fill_table(path, read_options, input_spec, impute_mean, as_numbers=False).frame


@pytest.mark.parametrize(
    ("time_template", "expected_time"),
    [
        ("13/03/2024 10:0{}", "13/03/2024 10:03"),
        ("3/13/2024 1:0{}:00 PM", "03/13/2024 01:03:00 PM"),
        ("2024-03-13T10:0{}:30+02:00", "2024-03-13T10:03:30+02:00"),
        ("10:0{}", "10:03"),
    ],
)
def test_added_row_uses_the_time_format_of_the_table(tmp_path, time_template, expected_time):
    lines = (f"{time_template.format(minute)},6{minute}.50\n" for minute in (0, 1, 2, 4))
    frame = fill_csv_text(tmp_path, "time,heart_rate\n" + "".join(lines))
    assert frame.iloc[3].tolist() == [expected_time, "70", True]
    assert frame["heart_rate"].tolist() == ["60.50", "61.50", "62.50", "70", "64.50"]


def test_missing_codes_units_and_daylight_saving_are_applied(tmp_path):
    channels = [{"name": "skin", "unit": "c"}, INPUT_SPEC.channels[1]]
    text = (
        "time,Skin (F),worn\n"
        "2024-03-31T00:57:00Z,90,1\n"
        "2024-03-31T00:58:00Z,-1,1\n"
        "2024-03-31T00:59:00Z,91,1\n"
        "2024-03-31T01:01:00Z,0,0\n"
        "2024-03-31T01:02:00Z,92,1\n"
    )
    options = {"missing": "skin=-1", "observed": "worn", "timezone": "Europe/London"}
    frame = fill_csv_text(tmp_path, text, replace(INPUT_SPEC, channels=channels), **options)
    assert frame["Skin (F)"].tolist() == ["90", "158", "91", "158", "158", "92"]


def test_table_off_the_grid_raises(tmp_path):
    with pytest.raises(InputError, match=r"row 3.*60 s steps"):
        fill_csv_text(tmp_path, "seconds,steps\n0,1\n30,2\n60,3\n")


def test_filled_table_preserves_its_observed_cells(trained_run, tmp_path):
    times = pd.date_range("2024-01-01", periods=3 * 1440, freq="min")
    table = pd.DataFrame({"subject": "007", "time": times, "heart_rate": 60 + times.hour})
    table = table.assign(steps=times.minute, note="=1+1", offset=-2)[times.day != 2]
    table = table.astype({"heart_rate": float}).drop(range(100, 130))
    table.loc[200:209, "heart_rate"] = np.nan
    input_csv = tmp_path / "in.csv"
    table.to_csv(input_csv, index=False)
    table.to_parquet(tmp_path / "in.parquet", index=False)

    result = wfm_jax.impute(trained_run, fill=input_csv, out=tmp_path / "out.csv")
    counts = [(channel["filled"], channel["left_empty"]) for channel in result["channels"]]
    assert counts == [(40, 1440), (30, 1440)]
    original = pd.read_csv(input_csv, dtype=str)
    filled = pd.read_csv(tmp_path / "out.csv", dtype=str)
    original_cells = filled.loc[table.index].reset_index(drop=True)[list(original)]
    pd.testing.assert_frame_equal(
        original_cells.where(original.notna()), original.assign(note="'=1+1")
    )
    assert filled["time"].tolist() == times.astype(str).tolist()
    assert set(filled["subject"]) == {"007"}

    wfm_jax.impute(trained_run, fill=tmp_path / "in.parquet", out=tmp_path / "out.parquet")
    typed = pd.read_parquet(tmp_path / "out.parquet")
    np.testing.assert_allclose(typed["heart_rate"], filled["heart_rate"].astype(float))
    assert np.flatnonzero(typed["steps_filled"]).tolist() == list(range(100, 130))
    for existing_name in ("in.csv", "out.csv", "in.parquet"):
        with pytest.raises(InputError, match="overwritten"):
            wfm_jax.impute(trained_run, fill=input_csv, out=tmp_path / existing_name)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a,heart_rate\n1,60\n1,\n1,62\n", {"rate": "1/60"}, "1,60 1,70 1,62"),
        (
            "minutes,heart_rate\n9,64\n6,62\n5,61\n4,60\n",
            {"time": "minutes"},
            "9,64 8,70 7,70 6,62",
        ),
        (
            "date,hour,minute,heart_rate\n2024-01-31,23,57,1\n2024-01-31,23,58,2\n"
            "2024-01-31,23,59,3\n2024-02-01,0,1,4\n",
            {},
            "2024-01-31,23,59,3 2024-02-01,0,0,70 2024-02-01,0,1,4",
        ),
        (
            "subject,seconds,heart_rate\na,0,1\na,60,2\na,120,\nb,0,3\nb,60,\n",
            {"where": "subject=a"},
            "a,120,70 b,0,3 b,60, ",
        ),
    ],
)
def test_other_time_columns_and_row_orders(tmp_path, text, options, expected):
    frame = fill_csv_text(tmp_path, text, **options).iloc[:, :-1]
    assert expected in frame.to_csv(index=False, lineterminator=" ")


def test_parquet_columns_keep_their_types(tmp_path):
    times = pd.date_range("2024-03-31 00:57", periods=6, freq="min", tz="Europe/London")
    table = pd.DataFrame({"subject": 2**60 + 1, "time": times, "heart_rate": np.float32(60.1)})
    path = tmp_path / "table.parquet"
    table.drop(3).to_parquet(path, index=False)
    frame = fill_table(path, ReadOptions(), INPUT_SPEC, impute_mean, as_numbers=True).frame
    table.loc[3, "heart_rate"] = 70
    assert frame[list(table)].to_dict("list") == table.to_dict("list")
