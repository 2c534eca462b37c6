"""A sensor table gives the same recordings however it was saved, or a clear InputError."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import make_minute_table
from wfm_jax import InputError
from wfm_jax.readers import registry
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.tables import table_reader
from wfm_jax.signals.preprocessing import Preprocessing
from wfm_jax.signals.tracks import group_into_tracks
from wfm_jax.signals.windows import Windower

MINUTES_PER_DAY = 1440
MINUTE_GRID = Preprocessing(1 / 60, 86_400, 0)
FILE_STEM = "a [1]"  # The default subject ID. Its brackets are glob metacharacters.
TABLE = make_minute_table(minutes=40, start="2024-03-12 23:40")
CLEAN_CSV = TABLE.to_csv(index=False)
UNIX_SECONDS = (TABLE["time"] - pd.Timestamp(0)) // pd.Timedelta("1s")


def format_table(frame=TABLE, **options):
    return frame.to_csv(index=False, **options)


CSV_VARIANTS = {
    "semicolons and decimal commas": format_table(sep=";", decimal=","),
    "quoted decimal commas": format_table(decimal=","),
    "tabs": format_table(sep="\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "column name case and spacing": CLEAN_CSV.replace(
        "subject,time,heart_rate,steps", " Subject ,TIME,Heart Rate,STEPS"
    ),
    "spaces": CLEAN_CSV.replace(",", ", "),
    "title": "My export\nMade on,2024-05-01\n\n" + CLEAN_CSV,
    "padded title": "My export,,,\n,,,\n" + CLEAN_CSV,
    "empty rows": CLEAN_CSV.replace("\n008", "\n\n,,,\n008") + "\n\n",
    "trailing separator": CLEAN_CSV.replace("\n", ",\n"),
    "saved index": TABLE.to_csv(),
    "concatenated files": format_table(TABLE[:30]) + format_table(TABLE[30:]),
    "shuffled and duplicated rows": format_table(
        pd.concat([TABLE, TABLE[:50]]).sample(frac=1, random_state=0)
    ),
    "day first": format_table(date_format="%d/%m/%Y %H:%M"),
    "dotted dates": format_table(date_format="%d.%m.%y %H:%M:%S"),
    "month first": format_table(date_format="%m/%d/%Y %I:%M:%S %p"),
    "named month": format_table(date_format="%b %d, %Y %H:%M"),
    "UTC offset": format_table(date_format="%Y-%m-%dT%H:%M:%S.000+02:00"),
    "Unix seconds": format_table(TABLE.assign(time=UNIX_SECONDS)),
    "Unix milliseconds": format_table(TABLE.assign(time=UNIX_SECONDS * 1000)),
    "separate date and time": format_table(
        TABLE.assign(date=TABLE["time"].dt.date, time=TABLE["time"].dt.time)
    ),
}


def read_minutes(tmp_path, text, **keywords):
    """Read `text` as a CSV file with the options `keywords`, and bin it by minute.

    The result maps a subject ID and a channel to the value of each observed minute since 1970.
    """
    path = tmp_path / f"{FILE_STEM}.csv"
    path.write_bytes(text.encode())
    options = ReadOptions.from_keywords(**keywords)
    recordings = registry.read_recordings(path, options)
    result = {}
    for track in group_into_tracks(recordings, MINUTE_GRID, zone=options.timezone):
        windower = Windower(track, MINUTE_GRID, options)
        days, windows = map(np.concatenate, zip(*windower, strict=True))
        minutes = (MINUTES_PER_DAY * days[:, None] + np.arange(MINUTES_PER_DAY)).ravel()
        for name, values in zip(windower.channels, windows.swapaxes(0, 1), strict=True):
            result[track.subject, name] = pd.Series(values.ravel(), minutes).dropna().to_dict()
    return result


def to_unix_minute(timestamp):
    return int(np.datetime64(timestamp, "m").astype(int))


@pytest.fixture(params=[2**20, 1], ids=["one chunk", "many chunks"])
def chunk_size(request, monkeypatch):
    monkeypatch.setattr(table_reader, "CHUNK_CELLS", request.param)


def test_a_clean_table_gives_its_values(tmp_path):
    steps = read_minutes(tmp_path, CLEAN_CSV)["007", "steps"]
    assert steps == dict(enumerate(TABLE["steps"][:40], to_unix_minute("2024-03-12T23:40")))


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_a_variant_equals_the_clean_table(tmp_path, name):
    assert read_minutes(tmp_path, CSV_VARIANTS[name]) == read_minutes(tmp_path, CLEAN_CSV)


@pytest.mark.usefixtures("chunk_size")
@pytest.mark.parametrize(
    "csv_options", [{}, {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y %H:%M"}]
)
def test_a_long_table_equals_a_wide_one(tmp_path, csv_options):
    long_table = TABLE.melt(["subject", "time"], var_name="Metric", value_name="Value")
    long_table = pd.concat([long_table, long_table[:9]]).sample(frac=1, random_state=0)
    metrics = long_table["Metric"]
    long_table["Metric"] = metrics.where(long_table.index % 2 == 0, metrics.str.upper())
    text = format_table(long_table, **csv_options)
    assert read_minutes(tmp_path, text) == read_minutes(tmp_path, CLEAN_CSV)


@pytest.mark.usefixtures("chunk_size")
def test_a_later_chunk_determines_the_date_order_and_the_subject_column(tmp_path):
    table = make_minute_table(minutes=150, start="2024-03-12 22:00")
    text = format_table(table.rename(columns={"subject": "Id"}), date_format="%d/%m/%Y %H:%M")
    assert read_minutes(tmp_path, text) == read_minutes(tmp_path, format_table(table))


def test_sixty_numbered_columns_are_the_minutes_of_an_hour(tmp_path):
    header = ",".join(f"Steps{minute:02d}" for minute in range(60))
    row = ",".join(map(str, range(60)))
    result = read_minutes(tmp_path, f"Hour,{header}\n4/13/2016 1:00,{row}\n4/13/2016 3:00,{row}\n")
    assert result[FILE_STEM, "steps"][to_unix_minute("2016-04-13T03:17")] == 17


def test_an_hour_column_is_added_to_the_date(tmp_path):
    result = read_minutes(tmp_path, "date,hour,hr\n2016-04-13,5,61\n2016-04-13,6,62\n")
    expected = {to_unix_minute("2016-04-13T05"): 61, to_unix_minute("2016-04-13T06"): 62}
    assert result[FILE_STEM, "hr"] == expected


def test_an_hour_column_is_added_to_day_numbers_only_with_a_time_unit(tmp_path):
    text = "day,hour,hr\n0,0,61\n0,6,62\n1,6,63\n"
    result = read_minutes(tmp_path, text, time="day", time_unit="days")
    assert result[FILE_STEM, "hr"] == {0: 61, 360: 62, 1800: 63}
    with pytest.raises(InputError, match="--time-unit days"):
        read_minutes(tmp_path, text, time="day")


@pytest.mark.parametrize(
    "text",
    ["1.5\n2\n" * 50, "1.5\t2\t" * 50, "1.5 7\n2 7\n" * 50],
    ids=["one column", "one line", "space-separated"],
)
def test_numbers_without_a_header(tmp_path, text):
    result = read_minutes(tmp_path, text, rate="1/60")
    assert result[FILE_STEM, "column1"] == dict(enumerate([1.5, 2] * 50))


@given(
    offset=st.integers(0, len(CLEAN_CSV)),
    inserted=st.text(',;"\n\t 0-:.eT\0', max_size=4),
    deleted_count=st.sampled_from([0, 1, 9, 10**6]),
)
def test_corrupt_text_gives_finite_values_or_an_input_error(
    tmp_path, offset, inserted, deleted_count
):
    text = CLEAN_CSV[:offset] + inserted + CLEAN_CSV[offset + deleted_count :]
    try:
        result = read_minutes(tmp_path, text)
    except InputError as error:
        assert f"{FILE_STEM}.csv" in str(error)
    else:
        assert all(np.isfinite(list(values.values())).all() for values in result.values())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,hr\n01/02/2024 10:00,60\n01/02/2024 10:01,61\n", "--date-order"),
        ('time,hr\n0,"1,234"\n60,900\n', "--decimal"),
        ("time,hr\n0,60\n60,6O\n120,62\n", "row 3, column 'hr': '6O' is not a number"),
        ("time,hr\n2024-01-01,60\nTotal,61\n", "'Total' is not a date"),
        ("time,hr\n0,60\n60,61,5\n120,62\n", "more cells than the header"),
        ("time,hr,hr\n0,1,2\n", "two columns"),
        ("id,time,hr\n1,0,60\n1,1,61\n2,5,60\n2,6,61\n", "--subject 'id'"),
        (CLEAN_CSV.replace("subject", "who").replace("\n00", "\nx"), "several values at one time"),
        ("hr\n60\n61\n", "--rate"),
        ("time,hr\n2024-01-01,60\n9999-12-31,61\n", "row 3.*is not between"),
        ("time,hr\n2024-01-01,60\n1970-01-01,61\n", "span more than 30 years"),
    ],
    ids=range(11),
)
def test_an_invalid_or_ambiguous_table_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_minutes(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,what,value\n0,hr,60\n7,steps,3\n", "--metric 'what'"),
        ("date,hr\n24-03-13,1\n24-03-14,2\n24-03-15,3\n", "year comes first"),
        ("time,hr\n2024-03-13T10:00Z,1\n2024-03-13T10:01,2\n", "has no offset"),
    ],
)
def test_an_ambiguous_table_is_rejected_with_a_time_zone(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_minutes(tmp_path, text, timezone="Asia/Tokyo")


def test_date_order_resolves_an_ambiguous_date(tmp_path):
    result = read_minutes(tmp_path, "time,hr\n01/02/2024 10:00,60\n", date_order="day-first")
    assert result[FILE_STEM, "hr"] == {to_unix_minute("2024-02-01T10:00"): 60}


def test_decimal_commas_in_one_column_make_points_in_another_thousands_separators(tmp_path):
    result = read_minutes(tmp_path, "time;hr;steps\n0;61,2;1.047\n60;62;900\n")
    assert result[FILE_STEM, "steps"] == {0: 1047, 1: 900}


def test_spreadsheet_serial_dates_require_a_column_name_that_implies_dates(tmp_path):
    text = format_table(TABLE.assign(time=UNIX_SECONDS / 86_400 + 25_569))
    renamed_text = text.replace("time", "timestamp")
    assert read_minutes(tmp_path, renamed_text) == read_minutes(tmp_path, CLEAN_CSV)
    with pytest.raises(InputError, match="seconds or a spreadsheet's dates"):
        read_minutes(tmp_path, text)


@pytest.mark.parametrize("time_format", ["offsets", "unix", "utc"])
@pytest.mark.parametrize(("day", "minute_count"), [("2024-03-31", 1380), ("2024-10-27", 1500)])
def test_days_follow_local_time_across_a_clock_change(tmp_path, time_format, day, minute_count):
    times = pd.Series(pd.date_range(day, periods=2000, freq="min", tz="Europe/London"))
    time_columns = {
        "offsets": times.dt.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "unix": times.map(pd.Timestamp.timestamp),
        "utc": times.dt.tz_convert("UTC").dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
    }
    text = format_table(pd.DataFrame({"time": time_columns[time_format], "steps": 1, "hr": 60}))
    timezone = None if time_format == "offsets" else "Europe/London"
    result = read_minutes(tmp_path, text, timezone=timezone)
    steps = pd.Series(result[FILE_STEM, "steps"])
    daily_steps = steps.groupby(steps.index // MINUTES_PER_DAY).sum().tolist()
    assert daily_steps == [minute_count, 2000 - minute_count]
    assert set(result[FILE_STEM, "hr"].values()) == {60}


@pytest.mark.parametrize("columns", [["heart_rate"], ["heart_rate", "steps"]])
def test_an_empty_row_is_a_gap_at_a_fixed_rate(tmp_path, columns):
    table = TABLE[columns].mask(TABLE.index.to_series().between(5, 9), axis=0)
    result = read_minutes(tmp_path, format_table(table), rate="1/60")
    assert result[FILE_STEM, "heart_rate"] == table["heart_rate"].dropna().astype("f4").to_dict()


@pytest.mark.parametrize(
    ("time_column", "rows"),
    [
        ("time (min)", "0,1\n2,3\n"),
        ("time", "10:00:00,1\n10:02:00,3\n"),
        ("t_ns", "7e9,1\n127e9,3\n"),
    ],
)
def test_times_without_a_date(tmp_path, time_column, rows):
    result = read_minutes(tmp_path, f"{time_column},hr\n{rows}", time=time_column)
    assert result[FILE_STEM, "hr"] == {0: 1, 2: 3}
