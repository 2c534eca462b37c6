"""Names with special characters, from a user's files through each command that writes a table."""

import os

import numpy as np
import pandas as pd
import pytest

import wfm_jax
from tests.helpers import TINY_SETTINGS, make_raw_table
from tests.reports.pages import UNSAFE_NAMES, ParsedPage, extract_svg_texts, find_formula_cells
from wfm_jax.data.simulation import minute_simulator
from wfm_jax.readers.tables.table_reader import read_table

DIRECTORY_NAME = '<b> it\'s "q" $(HOME) 100% {0} * é\nz'
SUBJECTS = UNSAFE_NAMES + [f"p{index}" for index in range(72 - len(UNSAFE_NAMES))]


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """A directory with `raw.csv`, whose subjects and channels have unsafe names, and a dataset."""
    directory = tmp_path_factory.mktemp("names") / DIRECTORY_NAME
    directory.mkdir()
    simulated_ids = minute_simulator.simulate_traits(len(SUBJECTS), 0).index
    subject_names = dict(zip(simulated_ids, SUBJECTS, strict=True))
    channel_names = {"heart_rate": "=hr (<b>$x$</b>)", "steps": "../hour"}
    raw = make_raw_table(len(SUBJECTS), subject_names.get).rename(columns=channel_names)
    raw.to_csv(directory / "raw.csv", index=False)
    raw[raw["subject"].isin(UNSAFE_NAMES)].to_csv(directory / "few.csv", index=False)
    labels = pd.DataFrame({"subject": SUBJECTS, "=1+1": np.sqrt(np.arange(len(SUBJECTS)))})
    wfm_jax.ingest(directory / "raw.csv", "lsm2", directory / "data", labels=labels)
    yield directory
    assert os.listdir(directory.parent) == [DIRECTORY_NAME]


def read_column_values(path, name):
    """Return the distinct values of a CSV column. Fail if any cell of the file is a formula."""
    assert not find_formula_cells(path.read_bytes())
    return set(read_table(path).get_text(name))


@pytest.mark.long
def test_study_report_imputation_and_embedding(working_directory):
    objective = working_directory / "=mine.py"
    objective.write_text("from wfm_jax.objectives.masked import Masked as Mine\n")
    grid = {"objective": ["masked", f"{objective}:Mine"], "train.steps": [5, 10, 20]}
    config = {"recipe": "lsm2", "set": TINY_SETTINGS, "grid": grid}
    study = working_directory / "-study"
    rows = wfm_jax.study(config, working_directory / "data", study, eval="=1+1")["runs"]
    assert read_column_values(study / "runs.csv", "run") == set(os.listdir(study / "runs"))
    assert read_column_values(study / "comparisons.csv", "b") == {f"{objective}:Mine"}

    wfm_jax.report(study)
    page = ParsedPage(study / "report.html")
    assert f"The power law: {objective}:Mine" in page.text
    assert not page.find_all("b")
    plot_texts = {text for _, svg in page.get_downloads(".svg") for text in extract_svg_texts(svg)}
    assert {"hr (<b>$x$</b>)", "=mine.py:Mine"} <= plot_texts
    assert not any(find_formula_cells(content) for _, content in page.get_downloads(".csv"))
    hours = page.read_plot_data("reconstruction")["hour"].tolist()
    assert hours == pytest.approx(np.arange(1440) / 60)

    run = study / "runs" / rows[0]["run"]
    wfm_jax.impute(run, fill=working_directory / "few.csv", out=working_directory / "filled.csv")
    assert read_column_values(working_directory / "filled.csv", "subject") == set(UNSAFE_NAMES)
    wfm_jax.embed(run, working_directory / "filled.csv", working_directory / "embedded.parquet")
    assert set(pd.read_parquet(working_directory / "embedded.parquet")["subject"]) == set(
        UNSAFE_NAMES
    )


@pytest.mark.slow
def test_caption_classify_and_retrieve(working_directory):
    run = working_directory / "language"
    dataset = working_directory / "data"
    wfm_jax.pretrain("sensorlm", dataset, run, set=TINY_SETTINGS)
    wfm_jax.caption(run, working_directory / "few.csv", out=working_directory / "captions.csv")
    assert read_column_values(working_directory / "captions.csv", "subject") == set(UNSAFE_NAMES)
    wfm_jax.classify(
        run, dataset, dict.fromkeys(UNSAFE_NAMES, "mean"), out=working_directory / "classes.csv"
    )
    assert read_column_values(working_directory / "classes.csv", "label") <= set(UNSAFE_NAMES)
    assert {f"score_{name}" for name in UNSAFE_NAMES} <= set(
        pd.read_csv(working_directory / "classes.csv")
    )
    texts = [f"{name} mean" for name in UNSAFE_NAMES]
    wfm_jax.retrieve(run, dataset, texts, out=working_directory / "matches.csv")
    assert read_column_values(working_directory / "matches.csv", "text") == set(texts)


@pytest.mark.long
def test_outcomes(working_directory):
    codes = [f"c{index}" for index in range(len(UNSAFE_NAMES))]
    output_path = working_directory / "outcomes.csv"
    wfm_jax.outcomes(
        pd.DataFrame({"subject": UNSAFE_NAMES, "code": codes, "date": "2015-03-15"}),
        pd.DataFrame({"code": codes, "outcome": UNSAFE_NAMES}),
        pd.DataFrame({"subject": UNSAFE_NAMES, "wear_date": "2010-01-15"}),
        output_path,
        censor="2021-01-15",
    )
    assert read_column_values(output_path, "subject") == set(UNSAFE_NAMES)
    assert read_column_values(output_path, "outcome") == set(UNSAFE_NAMES)
