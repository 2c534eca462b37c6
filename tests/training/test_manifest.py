"""Reading `run.json`: it round-trips, and an error names the file and the invalid field."""

import json

import pytest

import wfm_jax
from tests.helpers import DELETED, edit_json
from wfm_jax import InputError
from wfm_jax.core.paths import to_path
from wfm_jax.training.manifest import RunManifest


def test_manifest_round_trips(trained_run):
    stored = json.loads((trained_run / "run.json").read_text())
    del stored["format"], stored["version"]
    assert RunManifest.read_from(to_path(trained_run)).to_json() == stored


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("steps", "many", "steps must be a valid integer"),
        ("steps", DELETED, "The key steps is missing"),
        ("config", DELETED, "The key config is missing"),
        ("config.train.batch", 0, "config.train.batch must be at least 1, got 0"),
        ("config.train.lr", float("nan"), "config.train.lr must be a finite number"),
        ("config.train.lrr", 0.1, "config.train.lrr"),
        ("config.model.constructor", DELETED, "The key config.model.constructor is missing"),
        ("facts.params", None, "facts.params must be a valid integer"),
        ("dataset.fingerprint", DELETED, "The key dataset.fingerprint is missing"),
        ("provenance", [], "provenance must be a valid dictionary"),
        ("code", "custom.py", "code must be a valid dictionary"),
    ],
)
def test_corrupt_field_is_named(trained_run, tmp_path, key, value, message):
    manifest = json.loads((trained_run / "run.json").read_text())
    edit_json(manifest, key, value)
    (tmp_path / "run.json").write_text(json.dumps(manifest))

    with pytest.raises(InputError) as error:
        wfm_jax.inspect(tmp_path)
    assert str(error.value).startswith(f"{tmp_path / 'run.json'}: ")
    assert message in str(error.value)
