import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import wfm_jax
from tests.helpers import TINY_SETTINGS
from tests.reports.pages import UNSAFE_NAMES
from wfm_jax.evaluation.survival.analysis import analyze_risk_scores
from wfm_jax.reports.risk_page import write_risk_page


class WrittenReport(NamedTuple):
    path: Path
    result: dict | None = None


def write_run_report(directory, trained_run):
    run_directory = shutil.copytree(trained_run, directory / "<i>$x$")
    wfm_jax.report(run_directory)
    return WrittenReport(run_directory / "report.html")


def write_study_report(directory, dataset):
    study_directory = directory / '<b>it\'s "q"'
    config = {"recipe": "lsm2", "set": TINY_SETTINGS, "grid": {"train.steps": [20]}}
    result = wfm_jax.study(config, dataset, study_directory)
    wfm_jax.report(study_directory)
    return WrittenReport(study_directory / "report.html", result)


def write_probe_report(directory, rng):
    subject_count = 60
    ordinary_ids = [f"p{index}" for index in range(subject_count - len(UNSAFE_NAMES))]
    subjects = pd.DataFrame({"subject": UNSAFE_NAMES + ordinary_ids})
    latents = rng.normal(size=(subject_count, 3))
    labels = {
        "=1+1": latents[:, 0] + latents[:, 2],
        "<b>$x$</b>": latents[:, 1] + latents[:, 2],
        "age": latents[:, 2],
        "@a": np.resize(["-3 days", "../x"], subject_count),
    }
    path = directory / "probe.html"
    result = wfm_jax.probe(
        features=subjects.assign(e0=latents[:, 0], e1=latents[:, 1]),
        labels=subjects.assign(**labels),
        target=["=1+1", "<b>$x$</b>"],
        by="@a",
        report=path,
    )
    return WrittenReport(path, result)


def write_risk_report(directory, rng):
    scores = rng.normal(size=(200, len(UNSAFE_NAMES)))
    times = rng.exponential(np.exp(-scores))
    folds = np.arange(len(scores)) % 2
    result = analyze_risk_scores(UNSAFE_NAMES, times, times < 2, folds, {"model": scores})
    path = directory / "risk.html"
    write_risk_page(result, path)
    return WrittenReport(path, result)


@pytest.fixture(scope="session")
def reports(simulated_dataset, trained_run, tmp_path_factory):
    """A report of each kind that contains unsafe names, with the result that it shows."""
    directory = tmp_path_factory.mktemp("reports")
    rng = np.random.default_rng(0)
    return {
        "run": write_run_report(directory, trained_run),
        "study": write_study_report(directory, simulated_dataset),
        "probe": write_probe_report(directory, rng),
        "risk": write_risk_report(directory, rng),
    }
