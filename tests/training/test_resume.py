"""Which changes a run may be resumed with, and which are refused."""

import json
import shutil

import pydantic
import pytest

import wfm_jax
from tests.helpers import get_state_digest, read_metric_history
from tests.training.helpers import pretrain_tiny_run, pretrain_until_sigterm
from wfm_jax import InputError
from wfm_jax.core.config import diff_configs
from wfm_jax.core.paths import to_path
from wfm_jax.core.schema import RunConfig, TrainConfig
from wfm_jax.training.manifest import RunManifest
from wfm_jax.training.resume import get_resume_signature


def test_sigterm_saves_and_the_run_resumes_exactly(simulated_dataset, trained_run, tmp_path):
    pretrain_until_sigterm(simulated_dataset, tmp_path, signal_step=6)
    assert 6 < wfm_jax.inspect(tmp_path)["step"] <= 9
    pretrain_tiny_run(simulated_dataset, tmp_path, {"train.save_every": 7})
    assert get_state_digest(tmp_path) == get_state_digest(trained_run)
    assert read_metric_history(tmp_path) == read_metric_history(trained_run)


def test_run_can_be_extended_before_its_cooldown(simulated_dataset, trained_run, tmp_path):
    pretrain_until_sigterm(simulated_dataset, tmp_path, 2, {"train.steps": 12})
    pretrain_tiny_run(simulated_dataset, tmp_path)
    assert get_state_digest(tmp_path) == get_state_digest(trained_run)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.lr": 0.5}, "train.lr: 0.003 -> 0.5"),
        ({"seed": 1}, "seed: 0 -> 1"),
        ({"train.steps": 40}, "train.steps: 20 -> 40"),
        ({"objectives.masked.hide_times": 0.3}, "hide_times: 0.5 -> 0.3"),
    ],
)
def test_change_that_alters_the_result_is_refused(
    simulated_dataset, trained_run, overrides, message
):
    manifest_text = (trained_run / "run.json").read_text()
    with pytest.raises(InputError, match=message):
        pretrain_tiny_run(simulated_dataset, trained_run, overrides)
    assert (trained_run / "run.json").read_text() == manifest_text


def test_different_dataset_is_refused_but_a_moved_one_is_accepted(
    simulated_dataset, trained_run, tmp_path
):
    wfm_jax.simulate("lsm2", 61, tmp_path / "different", days=3, channels=2)
    with pytest.raises(InputError, match="dataset fingerprint"):
        pretrain_tiny_run(tmp_path / "different", trained_run)

    moved_dataset = shutil.copytree(simulated_dataset, tmp_path / "moved")
    assert pretrain_tiny_run(moved_dataset, trained_run)["step"] == 20


def test_key_missing_from_run_json_resumes_at_its_nonzero_default(
    simulated_dataset, trained_run, tmp_path
):
    run = shutil.copytree(trained_run, tmp_path / "run")
    manifest = json.loads((run / "run.json").read_text())
    del manifest["config"]["train"]["beta2"]
    (run / "run.json").write_text(json.dumps(manifest))

    assert pretrain_tiny_run(simulated_dataset, run)["step"] == 20
    with pytest.raises(InputError, match=r"train\.beta2: 0\.95 -> 0\.0\b"):
        pretrain_tiny_run(simulated_dataset, run, {"train.beta2": 0})


def test_new_key_with_a_nonzero_default_needs_only_a_schema_field(trained_run):
    class ExtendedTrainConfig(TrainConfig):
        beta1: float = 0.9

    class ExtendedRunConfig(RunConfig):
        train: ExtendedTrainConfig = pydantic.Field(default_factory=ExtendedTrainConfig)

    class ExtendedRunManifest(RunManifest):
        config: ExtendedRunConfig

    stored = ExtendedRunManifest.read_from(to_path(trained_run))

    def diff_against_stored(beta1):
        config = stored.config.apply_overrides({"train.beta1": beta1})
        requested = stored.model_copy(update={"config": config})
        return diff_configs(get_resume_signature(stored), get_resume_signature(requested))

    assert diff_against_stored(0.9) == {}
    assert diff_against_stored(0) == {"train.beta1": (0.9, 0.0)}
