"""Reading, writing and building outcome tables."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wfm_jax
from wfm_jax.core.errors import InputError
from wfm_jax.core.paths import to_path
from wfm_jax.data.ingest.dataset_writer import write_dataset
from wfm_jax.data.outcomes.outcome_table import read_outcomes, write_outcomes
from wfm_jax.readers.recording import Channel, Recording
from wfm_jax.readers.tables import table_reader
from wfm_jax.signals.preprocessing import Preprocessing

DAYS_PER_YEAR = 365.25
HEADER = "subject,outcome,time,event\n"
TABLES = {
    "diagnoses": "subject,code,date\n007,e119,2016-01-01\n007,I10,2010-05-05\n7,Z00,2016-01-01\n",
    "mapping": "code,phecode\nE11.9,008.5\nI10,8.5\n",
    "people": "subject,wear_date,death_date,censor_date\n"
    "007,2015-01-01,,2020-01-01\n7,2015-01-01,2017-01-01,2020-01-01\n",
}
DAYS = st.integers(0, 12)
CODES = st.sampled_from(["E", "E1", "e11", "E11.9", "E119", "E12", "I10", "008.5", "8.5"])


def read_csv_text(directory, text, **options):
    (directory / "outcomes.csv").write_text(text)
    return read_outcomes(directory / "outcomes.csv", **options)


def get_cells(outcomes, time_scale=1):
    """Return the rounded time and the event of each included cell, by subject and outcome."""
    cells = {}
    for row, column in np.argwhere(~np.isnan(outcomes.time)):
        time = round(time_scale * outcomes.time[row, column])
        cells[outcomes.subjects[row], outcomes.names[column]] = time, outcomes.event[row, column]
    return cells


def run_outcomes(directory, output_name="out.parquet", **options):
    """Return the summary and the cells in days. `options` may replace the text of `TABLES`."""
    for name, text in TABLES.items():
        (directory / f"{name}.csv").write_text(options.pop(name, text))
    paths = [directory / f"{name}.csv" for name in TABLES]
    summary = wfm_jax.outcomes(*paths, directory / output_name, **options)
    return summary, get_cells(read_outcomes(directory / output_name), DAYS_PER_YEAR)


def test_rows_become_a_matrix(tmp_path):
    rows = "7,b,2,no\n007,b,3,YES\n007,a,-1,1\n7,a,0,1\nx,a,4,true\nx,A,4.0,1\nx,b,,\n"
    outcomes = read_csv_text(tmp_path, HEADER + rows)
    assert outcomes.subjects == ["007", "7", "x"]
    assert outcomes.names == ["a", "b"]
    assert get_cells(outcomes) == {("007", "b"): (3, 1), ("7", "b"): (2, 0), ("x", "a"): (4, 1)}
    assert outcomes.time.dtype == np.float32
    assert outcomes.event.sum() == 2
    selected = outcomes.select_subjects(["x", "unknown"])
    assert get_cells(selected) == {("x", "a"): (4, 1)}
    assert selected.event.sum() == 1


def test_time_zero_is_prevalent_unless_kept(tmp_path, capsys):
    text = HEADER + "a,death,0,1\nb,death,5,0\nc,death,-1,1\n"
    assert get_cells(read_csv_text(tmp_path, text)) == {("b", "death"): (5, 0)}
    assert "1 events at time 0" in capsys.readouterr().err
    cells = get_cells(read_csv_text(tmp_path, text, keep_zero=True))
    assert cells == {("a", "death"): (0, 1), ("b", "death"): (5, 0)}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,x,1,2", "row 2, column 'event': '2' is not 1 or 0"),
        ("a,x,1,dead", "'dead' is not 1 or 0"),
        ("a,x,1,", "column 'event'"),
        ("a,x,,1", "no time for an event"),
        ("a,x,1e99,0", "too large"),
        ("a,,1,1", "is empty"),
        ("a,x,1,1\nb,x,1,1\na,x,2,1", "'a' has conflicting rows for 'x'"),
        ("a,x,1,1\na,x,1,0", "conflicting"),
        ("a,x,-1,1\na,x,3,1", "conflicting"),
        ("a,x,-1,1", "no time above 0"),
    ],
)
def test_invalid_rows_raise(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read_csv_text(tmp_path, HEADER + rows + "\n")


def test_result_is_independent_of_format_chunking_and_row_order(tmp_path, monkeypatch):
    monkeypatch.setattr(table_reader, "CHUNK_CELLS", 40)
    pairs = pd.MultiIndex.from_product([31127.0 + np.arange(60), [250.0, 250.2]])
    frame = pairs.to_frame(False, ["subject", "outcome"])
    frame = frame.assign(time=frame.index + 1, event=frame.index % 3 == 0)
    expected = {
        (f"{subject:.0f}", str(outcome)): (time, event)
        for subject, outcome, time, event in frame.itertuples(False)
    }
    frame.sort_values("outcome").to_parquet(tmp_path / "a.parquet")
    shuffled = frame.sample(frac=1, random_state=0).astype({"subject": int, "outcome": str})
    shuffled.to_csv(tmp_path / "a.csv", index=False)
    shuffled.to_excel(tmp_path / "a.xlsx", index=False)
    for source in (frame, *tmp_path.iterdir()):
        assert get_cells(read_outcomes(source)) == expected


def test_csv_escapes_formulas_and_round_trips(tmp_path):
    outcomes = read_csv_text(tmp_path, HEADER + '=1+1,"a, ""b""",0.1,1\n007,@x,2,0\n')
    path = to_path(tmp_path / "out.csv")
    write_outcomes(outcomes, path)
    assert "'=1+1" in path.read_text()
    np.testing.assert_equal(tuple(read_outcomes(path)), tuple(outcomes))


def test_diagnoses_become_outcomes(tmp_path):
    summary, cells = run_outcomes(tmp_path, min_prevalence=0.5)
    assert cells == {
        ("007", "008.5"): (365, 1),
        ("007", "death"): (1826, 0),
        ("7", "008.5"): (731, 0),
        ("7", "death"): (731, 1),
    }
    dropped = {"outcome": "8.5", "events": 0, "at_risk": 1, "prevalent": 1, "undated": 0}
    assert json.loads(json.dumps(summary))["dropped"] == [dropped]
    assert summary["commonest_unmapped"] == {"Z00": 1}
    assert summary["warnings"] == []


def normalize_code(code):
    return code.upper().replace(".", "")


def find_reference_outcomes(code, mapping):
    """Return the outcomes of the longest prefix of `code` in `mapping`."""
    matches = [
        (len(normalize_code(prefix)), outcome)
        for prefix, outcome in mapping
        if normalize_code(code).startswith(normalize_code(prefix))
    ]
    max_length = max((length for length, _ in matches), default=0)
    return {outcome for length, outcome in matches if length == max_length}


def compute_reference_cells(diagnoses, mapping, subjects, lag, min_prevalence):
    """Compute the expected cells with a loop over outcomes and subjects."""
    cells = {}
    for name in {outcome for _, outcome in mapping if outcome} | {"death"}:
        outcome_cells = {}
        for index, (wear, death, censor) in enumerate(subjects):
            end = censor if death is None else min(death, censor)
            days = [
                day
                for subject, code, day in diagnoses
                if subject == index and name in find_reference_outcomes(code, mapping)
            ]
            if name == "death" and death is not None:
                days.append(death)
            if end > wear + lag and all(day is not None and day > wear + lag for day in days):
                has_event = any(day <= end for day in days)
                outcome_cells[f"p{index}", name] = min([end, *days]) - wear, has_event
        event_count = sum(event for _, event in outcome_cells.values())
        if event_count and event_count / len(outcome_cells) >= min_prevalence:
            cells |= outcome_cells
    return cells


def to_date(day):
    return None if day is None else datetime.date(2016, 2, 20) + datetime.timedelta(day)


@given(
    st.lists(st.tuples(st.integers(0, 6), CODES, DAYS | st.none()), min_size=8, max_size=25),
    st.lists(st.tuples(CODES, st.sampled_from(["a", "b", "c", None])), min_size=3, max_size=8),
    st.lists(st.tuples(st.integers(0, 4), st.none() | DAYS, DAYS), min_size=3, max_size=6),
    st.integers(0, 2),
    st.sampled_from([0, 0.25, 0.5]),
)
def test_outcomes_match_the_reference(tmp_path, diagnoses, mapping, subjects, lag, min_prevalence):
    # One guaranteed case prevents the error for tables that have no subject or code in common.
    diagnoses = [*diagnoses, (len(subjects), "X", 9)]
    mapping = [*mapping, ("X", "x")]
    subjects = [*subjects, (0, None, 12)]
    diagnosis_rows = [(f"p{index}", code, to_date(day)) for index, code, day in diagnoses]
    subject_rows = [(f"p{index}", *map(to_date, days)) for index, days in enumerate(subjects)]
    arguments = (
        pd.DataFrame(diagnosis_rows, columns=["eid", "code", "date"]),
        pd.DataFrame(mapping, columns=["code", "outcome"]),
        pd.DataFrame(subject_rows, columns=["subject", "wear_date", "death_date", "censor_date"]),
        tmp_path / "out.parquet",
    )
    options = {"lag": lag, "min_prevalence": min_prevalence, "subject": "eid"}
    if expected := compute_reference_cells(diagnoses, mapping, subjects, lag, min_prevalence):
        summary = wfm_jax.outcomes(*arguments, **options)
        assert get_cells(read_outcomes(summary["out"]), DAYS_PER_YEAR) == expected
        assert sum(row["at_risk"] for row in summary["outcomes"]) == len(expected)
    else:
        with pytest.raises(InputError, match="No outcome has enough"):
            wfm_jax.outcomes(*arguments, **options)


@pytest.mark.parametrize("date", ["", "NA", "1900-01-01", "2199-07-07", "9999-12-31"])
def test_undated_diagnosis_excludes_its_subject(tmp_path, date):
    summary, cells = run_outcomes(tmp_path, diagnoses=TABLES["diagnoses"] + f"7,E11.9,{date}\n")
    assert ("7", "008.5") not in cells
    assert "1 diagnoses (first in row 5) have no date" in summary["warnings"][0]


@pytest.mark.parametrize(
    ("table", "old", "new", "message"),
    [
        ("diagnoses", "2010-05-05", "2010-02-30", "row 3, column 'date': '2010-02-30' is not a"),
        ("diagnoses", "2010-05-05", "40303", "is a number, not a date"),
        ("diagnoses", "2010-05-05", "04/05/2010", "--date-order"),
        ("diagnoses", "007,I10", "07,I10", "differs only in zeros"),
        ("diagnoses", "I10", "I10 E11", "a list or a range"),
        ("diagnoses", "date", "when", "--date"),
        ("mapping", "I10", "I10-I15", "a list or a range"),
        ("mapping", "E11.9,008.5\nI10", "250", "one coding system"),
        ("mapping", "008.5\nI10,8.5", "", "'phecode' is empty"),
        ("mapping", "008.5", "Death", "Rename it"),
        ("people", ",,2020-01-01", ",,", "no possible date of death or censoring for 007"),
        ("people", "007", "7,2015-02-02,,\n007", "conflicting values of 'wear_date'"),
        ("people", "2015", "2021", "no subject is followed"),
        ("people", "wear_date", "worn", "--wear-column, or --data"),
    ],
)
def test_invalid_tables_raise(tmp_path, table, old, new, message):
    with pytest.raises(InputError, match=message):
        run_outcomes(tmp_path, **{table: TABLES[table].replace(old, new)})


def test_wear_ends_at_the_last_observed_sample(tmp_path):
    preprocessing = Preprocessing(1 / 3600, 7 * 86_400, 3600)
    path = to_path(tmp_path / "data")
    channels = (Channel("heart_rate", "bpm", np.arange(60, 108, dtype="f4"), 1 / 3600),)
    recording = Recording("007", "", channels, np.datetime64("2015-12-20"))
    write_dataset([recording], preprocessing, path)
    options = {"data": path, "censor": "2016-01-31", "death_column": "deceased"}
    _, cells = run_outcomes(tmp_path, people="subject,deceased\n007,\n7,\n", **options)
    assert cells == {("007", "008.5"): (11, 1)}


def test_only_a_parquet_file_from_this_command_is_overwritten(tmp_path):
    assert run_outcomes(tmp_path) == run_outcomes(tmp_path)
    assert run_outcomes(tmp_path, "out.csv")[1] == run_outcomes(tmp_path)[1]
    pd.read_csv(tmp_path / "out.csv").to_parquet(tmp_path / "other.parquet")
    for name in ("out.csv", "people.csv", "other.parquet"):
        with pytest.raises(InputError, match="would be overwritten"):
            run_outcomes(tmp_path, name)
