"""Validation of the risk model's hyperparameters and manifest."""

import json

import pydantic
import pytest

from wfm_jax import InputError
from wfm_jax.core.manifests import write_manifest
from wfm_jax.evaluation.risk.config import RiskConfig, RiskManifest
from wfm_jax.evaluation.risk.storage import read_risk_model

STORED_MANIFEST = (
    '{"outcomes": ["a", "b"], "horizons": [3.0, 9.0], "settings": {"seed": 0, "seeds": 4, '
    '"days": 3, "components": 256, "width": 64, "depth": 1, "dropout": 0.5, "ties": "efron", '
    '"damping": 100.0, "batch": 4096, "steps": 300, "lr": 0.003, "weight_decay": 0.1, '
    '"eval_every": 10, "patience": 3}, "coding": {"age": [], "sex": ["f", "m"]}, '
    '"enough": [true, false], "views": ["3be1a37922816e99"], "finished": true}'
)


def test_manifest_round_trips_to_the_same_text():
    manifest = RiskManifest.parse(json.loads(STORED_MANIFEST))
    assert manifest.settings == RiskConfig()
    assert json.dumps(manifest.to_json()) == STORED_MANIFEST


def test_overrides_are_parsed_from_text_into_a_frozen_config():
    config = RiskConfig.from_overrides({"steps": "1e3", "lr": "1/50", "ties": "breslow"})
    assert (config.steps, config.lr, config.ties) == (1000, 0.02, "breslow")
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        config.steps = 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"batch": 63}, "batch must be at least 64"),
        ({"dropout": 1}, "dropout must be at most 0.95"),
        ({"ties": "exact"}, "ties must be 'efron' or 'breslow'"),
        ({"stpes": 1}, "Did you mean 'steps'"),
    ],
)
def test_invalid_override_is_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        RiskConfig.from_overrides(overrides)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"enough": [True]}, "enough must have an entry for each of the 2 outcomes"),
        ({"settings": {"days": 0}}, "settings.days must be at least 1"),
    ],
)
def test_invalid_manifest_is_rejected_with_its_path(tmp_path, change, message):
    write_manifest(tmp_path, "risk", json.loads(STORED_MANIFEST) | change)
    with pytest.raises(InputError, match=f"risk.json: {message}"):
        read_risk_model(tmp_path)
