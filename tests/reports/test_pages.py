"""Every kind of report, parsed without a browser."""

import io
import re

import numpy as np
import pandas as pd
import pytest

from tests.helpers import evaluate_true_law, make_run_table
from tests.reports.pages import (
    REPORT_KINDS,
    UNSAFE_NAMES,
    ParsedPage,
    extract_svg_texts,
    find_formula_cells,
)
from wfm_jax.readers.tables.table_reader import read_table
from wfm_jax.reports.formatting import format_si
from wfm_jax.reports.plots.figures import wrap_label
from wfm_jax.reports.plots.laws import plot_law
from wfm_jax.scaling.laws.analysis import FitOptions, analyze_runs
from wfm_jax.training.storage.metrics import read_metrics


def get_figure_texts(page):
    return {text for _, svg in page.get_downloads(".svg") for text in extract_svg_texts(svg)}


@pytest.mark.parametrize("kind", REPORT_KINDS)
def test_page_is_self_contained_and_each_figure_has_an_svg_and_data(reports, kind):
    page = ParsedPage(reports[kind].path)
    images = page.get_downloads(".svg")
    tables = page.get_downloads(".csv")
    figure_count = len(page.find_all("figure"))
    assert figure_count == len(page.find_all("img")) == len(images) == len(tables) > 0
    assert all(extract_svg_texts(content) for _, content in images)
    assert all(len(pd.read_csv(io.BytesIO(content))) for _, content in tables)
    assert not any(find_formula_cells(content) for _, content in tables)
    file_names = [name for name, _ in images + tables]
    assert len(set(file_names)) == len(file_names)
    assert all(re.fullmatch(r"\w+\.\w+", name) for name in file_names)

    for _, attributes in page.tags:
        for key in attributes.keys() & {"src", "srcset", "href"}:
            assert attributes[key].startswith("data:")
    assert not re.search(r"url\(|@import", page.text)
    assert {tag for tag, _ in page.tags}.isdisjoint({"script", "link", "iframe", "b", "i"})


def test_unsafe_names_are_literal_in_the_page_its_figures_and_their_data(reports):
    pages = {kind: ParsedPage(report.path) for kind, report in reports.items()}
    assert "Run: <i>$x$" in pages["run"].text
    assert 'Study: <b>it\'s "q"' in pages["study"].text
    assert all(name in pages["probe"].text for name in ("<b>$x$</b>", "-3 days", "../x"))
    assert all(name in pages["risk"].text for name in UNSAFE_NAMES)

    assert "<b>$x$</b>" in get_figure_texts(pages["probe"])
    assert {name.replace("\n", " ") for name in UNSAFE_NAMES} <= get_figure_texts(pages["risk"])
    outcomes = pages["risk"].read_plot_data("the_model_on_each_outcome")["outcome"]
    assert outcomes.str.removeprefix("'").tolist() == UNSAFE_NAMES


def test_plot_data_match_the_result(reports, trained_run):
    losses = ParsedPage(reports["run"].path).read_plot_data("loss")["loss"]
    expected_losses = [record["loss"] for record in read_metrics(trained_run)]
    assert losses.tolist() == pytest.approx(expected_losses)

    path, result = reports["probe"]
    expected_scores = pd.DataFrame(result["rows"]).query("target == '=1+1' and metric == 'mae'")
    scores = ParsedPage(path).read_plot_data("1_1")
    columns = ["value", "low", "high"]
    np.testing.assert_allclose(scores[columns], expected_scores[columns])


def test_law_plot_data_contain_the_runs_and_curves():
    runs = make_run_table(4, 4, noise=0)
    analysis = analyze_runs(read_table(runs), FitOptions(bootstrap_count=20, budgets=[1e18]))
    against_params, _, against_compute = plot_law(analysis)

    points = np.concatenate([line.get_xydata() for line in against_params.figure.axes[0].lines])
    data = against_params.data
    assert sorted(map(tuple, points)) == sorted(zip(data["params"], data["loss"], strict=True))
    expected_losses = evaluate_true_law(data["params"], data["tokens"])
    np.testing.assert_allclose(data["loss"], expected_losses, rtol=1e-3)
    assert (data["drawn"] == "run").sum() == len(runs)

    markers = against_compute.figure.axes[0].collections[0].get_offsets()
    run_data = against_compute.data.query("drawn == 'run'")
    np.testing.assert_allclose(run_data[["flops", "loss"]], markers)


def test_number_is_rounded_before_its_suffix_is_chosen():
    assert list(map(format_si, [999.99, 12_345, 999_999, 3e12])) == ["1k", "12.3k", "1M", "3e12"]


@pytest.mark.parametrize("max_lines", [1, 2])
def test_long_labels_fit_and_remain_distinct(max_lines):
    prefix = "Malignant neoplasm\x1b of the upper lobe, bronchus or lung, "
    left = wrap_label(prefix + "left", 22, max_lines).split("\n")
    right = wrap_label(prefix + "right", 22, max_lines).split("\n")
    assert left != right
    assert len(left) == max_lines
    assert all(len(line) <= 22 and line.isprintable() for line in left + right)
