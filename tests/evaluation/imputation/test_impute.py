"""The imputation benchmark: baselines, scenarios, metrics and `wfm impute --data`."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wfm_jax
from tests.evaluation.imputation.fakes import INPUT_SPEC, MINUTE_GRID, impute_mean
from wfm_jax import InputError
from wfm_jax.core.hashing import fold_in
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.model_inputs import NormalizedDataset
from wfm_jax.evaluation.bootstrap import draw_multinomial_weights
from wfm_jax.evaluation.imputation import baselines, metrics, openmhc, scenarios
from wfm_jax.evaluation.imputation.benchmark import ImputationBenchmark
from wfm_jax.reports.imputation_text import make_imputation_tables, summarize_imputation
from wfm_jax.signals.preprocessing import Preprocessing


def make_incomplete_values(seed, shape, missing_fraction=0.05):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(shape) < missing_fraction, np.nan, rng.normal(size=shape))


def make_random_keys(count):
    return fold_in(0, np.arange(count))


@given(st.integers(0, 999), st.sampled_from([0.2, 0.6, 0.97]))
def test_baselines_match_pandas(seed, missing_fraction):
    visible = make_incomplete_values(seed, (3, 30), missing_fraction)
    segments, times = np.isnan(visible).nonzero()
    empty_profile = baselines.DailyProfile(*np.zeros((2, 3, 1)), np.zeros((3, 30), int))
    predictions = baselines.predict_baselines(visible, segments, times, empty_profile)
    for segment, time, actual in zip(segments, times, predictions.T, strict=True):
        series = pd.Series(visible[segment])
        observed = series.dropna()
        if observed.empty:
            assert not actual.any()
            continue
        before = observed.loc[:time].to_numpy()
        after = observed.loc[time:].to_numpy()
        expected = [
            series.mean(),
            series.median(),
            observed.iloc[np.abs(observed.index - time).argmin()],
            series.ffill().bfill()[time],
            np.interp(time, observed.index, observed),
            *(np.r_[before[-radius:], after[:radius]].mean() for radius in baselines.WINDOW_RADII),
        ]
        np.testing.assert_allclose(actual[:10], expected, atol=1e-9)


def test_time_of_day_baseline_is_the_mean_of_the_other_days(simulated_dataset):
    normalized_dataset = NormalizedDataset(Dataset(simulated_dataset), INPUT_SPEC)
    first_index = normalized_dataset.dataset.subjects.query("rows == 3").iloc[1]["first_row"]
    other_days = normalized_dataset.read_segments(first_index + np.array([0, 2]))[:, 0]
    profile = baselines.compute_daily_profiles(normalized_dataset, np.array([first_index + 1]))[0]
    minutes = np.arange(0, 1440, 97)
    all_hidden = np.full((1, 1440), np.nan)
    predictions = baselines.predict_baselines(all_hidden, np.zeros_like(minutes), minutes, profile)
    prior_count = 121 / 2  # half a day of the 121-minute window
    for minute, actual in zip(minutes, predictions[-2], strict=True):
        window = other_days.take(range(minute - 60, minute + 61), 1, mode="wrap")
        total = np.nansum(window) + prior_count * np.nanmean(other_days)
        assert actual == pytest.approx(total / (np.isfinite(window).sum() + prior_count), abs=1e-5)


@given(st.integers(0, 999), st.integers(1, 20))
def test_gaps_are_contiguous_and_depend_only_on_their_segment(seed, gap_length):
    values = make_incomplete_values(seed, (6, 3, 60))
    random_keys = make_random_keys(6)
    for task, make_masks in scenarios.MASK_FUNCTIONS.items():
        hidden, scored = make_masks(values, random_keys, gap_length)
        assert not (scored & (np.isnan(values) | ~hidden)).any()
        assert (make_masks(values[4:] * 2, random_keys[4:], gap_length).scored == scored[4:]).all()
        if task == "random":
            continue
        for segment, channel in np.argwhere(scored.any(2)):
            start = scored[segment, channel].argmax()
            assert start > 0
            assert scored[segment, channel, start : start + gap_length].all()
            assert scored[segment, channel].sum() == gap_length
            stop = 60 if task == "extrapolation" else start + gap_length
            assert hidden[segment, :, start:stop].all(1).sum() == (1 if task == "sensor" else 3)


def test_gaps_start_at_any_sample_and_dropout_masks_are_nested():
    values = np.zeros((400, 1, 240))
    random_keys = make_random_keys(400)
    starts = scenarios.mask_interpolation(values, random_keys, 10).scored[:, 0].argmax(1)
    assert len(set(starts % 10)) == 10
    assert starts.min() < 5
    assert starts.max() > 225
    quarter = scenarios.mask_context_dropout(values, random_keys, 0.25)
    half = scenarios.mask_context_dropout(values, random_keys, 0.5)
    assert (quarter.sum(2) == 60).all()
    assert (half.sum(2) == 120).all()
    assert (half >= quarter).all()
    assert np.diff(half).sum(2).mean() < 20


def test_openmhc_scenarios_hide_the_expected_fractions():
    channels = ["heart_rate", "steps", "sleep", "workout_running"]
    values = np.zeros((200, 4, 1440))
    values[:, 0, 600:610] = 170
    values[:, 2, :400] = 1
    values[:, 3, 590:620] = 1
    masks = []
    for task in openmhc.TASK_NAMES:
        scenario = openmhc.make_scenario(task, channels, MINUTE_GRID)
        masks.append(scenario.make_masks(values, make_random_keys(200)).scored)
    assert [mask.mean() for mask in masks[:3]] == pytest.approx([0.5, 0.25, 0.5], abs=0.03)
    hidden_minutes = [mask[0].sum(1).tolist() for mask in masks[3:]]
    assert hidden_minutes == [[400, 400, 0, 400], [30, 0, 0, 0], [10, 0, 0, 0]]
    assert "named sleep" in openmhc.make_scenario("sleep_gap", channels[:2], MINUTE_GRID)


def test_default_gap_lengths_scale_with_the_grid():
    grids = [MINUTE_GRID, Preprocessing(1 / 300, 86_400, 0), Preprocessing(1 / 3600, 7 * 86_400, 0)]
    lengths = [scenarios.resolve_gap_lengths([], grid) for grid in grids]
    assert lengths == [[10, 30, 60, 120], [2, 6, 12, 24], [1, 3, 6, 12]]
    assert scenarios.resolve_gap_lengths(["2h", "15"], MINUTE_GRID) == [15, 120]


@pytest.mark.parametrize("task", scenarios.MASK_FUNCTIONS)
def test_hidden_values_leak_into_no_prediction(simulated_dataset, monkeypatch, task):
    normalized_dataset = NormalizedDataset(Dataset(simulated_dataset), INPUT_SPEC)
    coverage = np.isfinite(normalized_dataset.read_segments(np.arange(99))).mean(2).min(1)
    segment_indices = np.flatnonzero(coverage > 0.5)[:1]
    read_segments = normalized_dataset.dataset.read_segments
    predict_baselines = baselines.predict_baselines
    masks = scenarios.MASK_FUNCTIONS[task](read_segments(segment_indices), make_random_keys(1), 60)

    def record_arrays(hidden_offset):
        """Return the model's inputs and the baselines' outputs, with the hidden values offset."""
        recorded = []

        def read_with_offset(indices):
            is_altered = masks.hidden & (indices == segment_indices[0])[:, None, None]
            return read_segments(indices) + hidden_offset * is_altered

        def record_baselines(*arguments):
            recorded.append(predict_baselines(*arguments))
            return recorded[-1]

        def record_model_input(values, *arguments):
            recorded.append(values)
            return impute_mean(values, *arguments)

        monkeypatch.setattr(normalized_dataset.dataset, "read_segments", read_with_offset)
        monkeypatch.setattr(baselines, "predict_baselines", record_baselines)
        benchmark = ImputationBenchmark([scenarios.Scenario(task, 60, lambda *_: masks)], [0], 1, 2)
        benchmark.score_segments(
            record_model_input, normalized_dataset, segment_indices, np.array([0]), 1, 0
        )
        return recorded

    expected = record_arrays(hidden_offset=0)
    assert len(expected) > 1
    np.testing.assert_equal(record_arrays(hidden_offset=9), expected)


def test_metrics_match_their_closed_forms():
    variants = ["model", *baselines.BASELINE_VARIANTS]
    errors = np.ones((len(variants), 4))
    errors[0] = [0.5, 4, 1e-9, 1]
    errors[variants.index("last_value")] = [1, 2, 1, 0]
    errors[variants.index("window_mean") + 2] = 0.5
    error_sums = metrics.ErrorSums(subject_count=4, channel_count=1)
    error_sums.add_errors(np.arange(4), 0, errors, 10 * errors)
    rows, _ = metrics.compute_scenario_rows(error_sums, ["x"], draw_multinomial_weights(4, 1000))
    model_rows = (row for row in rows if row["channel"] == "x" and row["features"] == "model")
    values = {(row["metric"], row.get("against")): row["value"] for row in model_rows}
    assert values["skill", None] == pytest.approx(1 - (0.5 * 2 * 0.01) ** (1 / 3))
    assert values["rmse_physical", None] == pytest.approx(10 * (17.25 / 4) ** 0.5)
    assert values["mse_reduction", "best"] == pytest.approx(1 - 17.25 / 1)
    assert values["mae_reduction", "last_value"] == pytest.approx(1 - 5.5 / 4)


def test_intervals_have_nominal_coverage_with_few_subjects():
    samples = np.random.default_rng(1).normal(size=(12, 1000))
    replicates = draw_multinomial_weights(12, 1000) @ samples / 12
    intervals = metrics.compute_expanded_intervals(replicates, 12)
    assert 0.92 < np.mean([interval["low"] < 0 < interval["high"] for interval in intervals]) < 0.97


def test_only_unseen_subjects_are_scored(simulated_dataset, trained_run):
    tasks = "interpolation,sensor,openmhc"
    result = wfm_jax.impute(trained_run, simulated_dataset, tasks, 60, drop=0.5, draws=1)
    held_out_count = (Dataset(simulated_dataset).subjects["fold"] == 0).sum()
    assert result["people"] == held_out_count == 60 - result["seen"]
    assert {"sleep_gap", "workout_gap"} <= result["skipped"].keys()
    rows = pd.DataFrame(result["rows"]).query("task == 'interpolation' and metric == 'mse'")
    assert set(rows["features"]) == set(metrics.METHODS)
    assert ((rows["low"] <= rows["value"]) & (rows["value"] <= rows["high"])).all()
    assert (rows.groupby("channel")["samples"].nunique() == 1).all()
    assert len(make_imputation_tables(result)) == 3
    assert "not scored" in " ".join(summarize_imputation(result))

    validation_result = wfm_jax.impute(
        trained_run, simulated_dataset, "random", 60, people="validation", draws=1
    )
    assert validation_result["includes_seen"]


@pytest.mark.parametrize(
    "options",
    [{"gaps": "1.5"}, {"gaps": "2d"}, {"drop": "50"}, {"tasks": "sleep_gap"}, {"time": "t"}],
)
def test_invalid_options_raise(simulated_dataset, trained_run, options):
    with pytest.raises(InputError):
        wfm_jax.impute(trained_run, simulated_dataset, **options)


def test_each_subject_is_scored_by_the_run_that_held_them_out(simulated_dataset, monkeypatch):
    dataset = Dataset(simulated_dataset)
    folds = dataset.subjects["fold"].to_numpy()
    # The path of a fake run is the fold that it held out, and so is its fake imputer.
    runs = [SimpleNamespace(path=fold, inputs=INPUT_SPEC, imported=None) for fold in range(5)]
    monkeypatch.setattr("wfm_jax.evaluation.imputation.run.open_runs", lambda path: runs)
    monkeypatch.setattr("wfm_jax.evaluation.imputation.run.Imputer", lambda run: run.path)
    monkeypatch.setattr(
        "wfm_jax.evaluation.eligible_subjects.find_training_subjects",
        lambda held_out_fold, dataset: folds != held_out_fold,
    )
    score_segments = ImputationBenchmark.score_segments
    scored_folds = {}

    def record_scored_folds(self, held_out_fold, normalized_dataset, segment_indices, *arguments):
        scored_folds[held_out_fold] = set(folds[dataset.get_subject_indices(segment_indices)])
        score_segments(self, impute_mean, normalized_dataset, segment_indices, *arguments)

    monkeypatch.setattr(ImputationBenchmark, "score_segments", record_scored_folds)
    assert wfm_jax.impute("folds", simulated_dataset, "random", 60, draws=1)["people"] == 60
    assert scored_folds == {fold: {fold} for fold in range(5)}
