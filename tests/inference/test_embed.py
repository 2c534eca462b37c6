import numpy as np
import pandas as pd
import pytest

import wfm_jax
from tests.helpers import TINY_SETTINGS, make_minute_table, make_raw_table
from wfm_jax import InputError
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.mixture import open_segment_source
from wfm_jax.data.model_inputs import NormalizedDataset
from wfm_jax.inference.embedder import Embedder
from wfm_jax.inference.imputer import Imputer
from wfm_jax.training.run import Run


def compute_embedding_table(run, inputs, output_directory, **options):
    wfm_jax.embed(run, inputs, output_directory / "embeddings.parquet", **options)
    return pd.read_parquet(output_directory / "embeddings.parquet")


def read_normalized_segments(dataset_path, run, count):
    return NormalizedDataset(Dataset(dataset_path), run.inputs).read_segments(np.arange(count))


def test_embedding_is_independent_of_its_batch(simulated_dataset, trained_run):
    run = Run(trained_run)
    values = read_normalized_segments(simulated_dataset, run, 170)
    embedder = Embedder.from_run(run)
    batched = embedder(np.concatenate([values, values]))
    np.testing.assert_allclose(batched[170:], batched[:170], atol=1e-5)
    np.testing.assert_allclose(embedder(values[77:78])[0], batched[77], atol=1e-5)


def test_raw_files_match_the_dataset_and_renamed_subjects_stay_seen(
    simulated_dataset, trained_run, tmp_path
):
    make_raw_table(12, lambda name: f"new-{name}").to_parquet(tmp_path / "raw.parquet")
    raw = compute_embedding_table(trained_run, tmp_path / "raw.parquet", tmp_path)
    stored = compute_embedding_table(trained_run, simulated_dataset, tmp_path)[: len(raw)]
    np.testing.assert_allclose(
        raw.filter(like="embedding"), stored.filter(like="embedding"), atol=1e-5
    )
    assert raw["seen"].tolist() == stored["seen"].tolist()
    assert 0 < raw["seen"].mean() < 1


def test_subject_rows_are_segment_means_and_seen_unless_held_out(
    simulated_dataset, trained_run, tmp_path
):
    segments = compute_embedding_table(trained_run, simulated_dataset, tmp_path, per="segment")
    subjects = compute_embedding_table(trained_run, simulated_dataset, tmp_path, per="subject")
    means = segments.groupby("subject").mean(numeric_only=True).filter(like="embedding")
    np.testing.assert_allclose(subjects.filter(like="embedding"), means, atol=1e-5)
    assert subjects["seen"].tolist() == (Dataset(simulated_dataset).subjects["fold"] != 0).tolist()


def test_channels_match_by_name_and_a_wrong_unit_or_rate_raises(trained_run, tmp_path, capsys):
    table = make_minute_table()
    path = tmp_path / "a.csv"
    table.drop(columns="steps").to_csv(path, index=False)
    embeddings = compute_embedding_table(trained_run, path, tmp_path).filter(like="embedding")
    assert embeddings.notna().all(axis=None)
    assert "lacks steps" in capsys.readouterr().err

    table.rename(columns={"heart_rate": "heart rate (Hz)"}).to_csv(path, index=False)
    with pytest.raises(InputError, match="in hz, but the model was trained on bpm"):
        compute_embedding_table(trained_run, path, tmp_path)
    wfm_jax.ingest(path, "lsm2", tmp_path / "coarse", set={"segments.rate_hz": "1/300"})
    with pytest.raises(InputError, match="Ingest again"):
        compute_embedding_table(trained_run, tmp_path / "coarse", tmp_path)


def test_unrelated_parquet_file_is_not_overwritten(simulated_dataset, trained_run, tmp_path):
    make_minute_table().to_parquet(tmp_path / "embeddings.parquet")
    with pytest.raises(InputError, match="would be overwritten"):
        compute_embedding_table(trained_run, simulated_dataset, tmp_path)


@pytest.mark.long
def test_one_encoder_per_fold_scores_every_subject(simulated_dataset, trained_run, tmp_path):
    def get_scored_subject_counts(*runs):
        return {row["people"] for row in wfm_jax.probe(runs, simulated_dataset, "age")["rows"]}

    settings = TINY_SETTINGS | {"train.steps": 2}
    wfm_jax.pretrain("lsm2", simulated_dataset, tmp_path, holdout="each", set=settings)
    held_out_count = (Dataset(simulated_dataset).subjects["fold"] == 0).sum()
    assert get_scored_subject_counts(tmp_path) == {60}
    assert get_scored_subject_counts(trained_run) == {held_out_count}
    assert get_scored_subject_counts(trained_run, tmp_path) == {held_out_count}
    with pytest.raises(InputError, match="--holdout each"):
        get_scored_subject_counts(trained_run, tmp_path / "fold1")


def test_imputer_keeps_observed_samples_and_fills_gaps_at_any_offset(
    simulated_dataset, trained_run
):
    run = Run(trained_run)
    values = read_normalized_segments(simulated_dataset, run, 4)
    target_mask = np.zeros((4, 2, 1440), bool)
    for segment, (start, stop) in enumerate([(0, 7), (1435, 1440), (613, 673), (20, 1430)]):
        target_mask[segment, :, start:stop] = True
    values[target_mask] = np.nan
    filled = Imputer(run)(values, target_mask)
    assert np.isfinite(filled[target_mask]).all()
    assert filled[target_mask].all()
    np.testing.assert_array_equal(filled[~target_mask], values[~target_mask])


def test_mixture_returns_the_start_times_of_its_members(simulated_dataset, tmp_path):
    wfm_jax.simulate("lsm2", 5, tmp_path / "member", days=2, channels=2, seed=1)
    wfm_jax.mix([simulated_dataset, tmp_path / "member"], out=tmp_path / "mixture")
    mixture = open_segment_source(tmp_path / "mixture")
    member = Dataset(tmp_path / "member")
    from_end = np.array([-1, -2])
    np.testing.assert_array_equal(
        mixture.get_start_times(len(mixture) + from_end, True),
        member.get_start_times(len(member) + from_end, True),
    )
