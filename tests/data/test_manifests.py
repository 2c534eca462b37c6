"""Validation and serialization of `dataset.json` and `mixture.json`."""

import json

import pydantic
import pytest

import wfm_jax
from tests.helpers import make_minute_table
from wfm_jax import InputError
from wfm_jax.core.paths import to_path
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.manifests import DatasetManifest, MixtureManifest
from wfm_jax.data.mixture import open_segment_source

COMMON_KEYS = [
    "format",
    "version",
    "subjects",
    "segments",
    "shards",
    "rejected",
    "fingerprint",
    "layout",
    "channels",
    "summed",
    "preprocessing",
    "simulated",
    "lost",
    "notes",
    "without_segments",
]


@pytest.fixture
def stored(simulated_dataset):
    return json.loads((simulated_dataset / "dataset.json").read_text())


def test_stored_keys_of_simulated_and_ingested_datasets(stored, tmp_path):
    assert list(stored) == COMMON_KEYS
    wfm_jax.ingest(make_minute_table(), "lsm2", tmp_path / "data")
    ingested = json.loads((tmp_path / "data/dataset.json").read_text())
    assert list(ingested) == [*COMMON_KEYS, "unreadable", "skipped", "ingest", "timezone"]
    assert ingested["timezone"] is None


def test_round_trip_preserves_integers(stored, tmp_path):
    stored["preprocessing"]["seconds"] = 86_400
    text = json.dumps(stored, indent=1) + "\n"
    (tmp_path / "dataset.json").write_text(text)
    manifest = DatasetManifest.read_from(to_path(tmp_path))
    assert type(manifest.preprocessing.seconds) is int
    manifest.write_to(to_path(tmp_path))
    assert (tmp_path / "dataset.json").read_text() == text


def test_default_mixture_weights_are_stored_as_integers(simulated_dataset, tmp_path):
    dataset = Dataset(simulated_dataset)
    wfm_jax.mix([simulated_dataset], tmp_path / "mixture")
    (member,) = json.loads((tmp_path / "mixture/mixture.json").read_text())["members"]
    expected = {
        "path": str(dataset.path),
        "fingerprint": dataset.fingerprint,
        "weight": len(dataset),
    }
    assert json.dumps(member) == json.dumps(expected)


def test_manifest_is_frozen(simulated_dataset):
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        Dataset(simulated_dataset).manifest.simulated = False


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("fingerprint", None, "fingerprint must be a valid string, got None"),
        ("segments", "180", "segments must be a valid integer, got '180'"),
        ("segments", 1, "segments is 1, but shards has"),
        ("shards", [-1], "shards.0 must be at least 0"),
        ("simulated", "no", "simulated must be a valid boolean"),
        ("layout", "events", "layout must be 'grid'"),
        ("channels", [], "channels .* at least 1"),
        ("channels", [{"name": "x"}], "channels.0.unit is missing"),
        ("preprocessing", [], "preprocessing must be"),
        ("preprocessing", {"seconds": 5, "min_seconds": 0}, "preprocessing.rate_hz is missing"),
    ],
)
def test_invalid_dataset_field_is_named(stored, tmp_path, key, value, message):
    (tmp_path / "dataset.json").write_text(json.dumps(stored | {key: value}))
    with pytest.raises(InputError, match=rf"dataset\.json is corrupt: .*{message}"):
        Dataset(tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("rate_hz", "fast", "preprocessing.rate_hz must be a valid number"),
        ("rate", 1, "preprocessing.rate"),
        ("min_seconds", -1, "preprocessing is invalid.*min_seconds"),
    ],
)
def test_invalid_preprocessing_field_is_named(stored, tmp_path, key, value, message):
    stored["preprocessing"][key] = value
    (tmp_path / "dataset.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=message):
        Dataset(tmp_path)


@pytest.mark.parametrize("key", COMMON_KEYS[1:])
def test_missing_dataset_field_is_named(stored, tmp_path, key):
    del stored[key]
    (tmp_path / "dataset.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=rf"dataset\.json .*{key}"):
        Dataset(tmp_path)


def test_newer_format_version_raises(stored, tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps(stored | {"version": 99}))
    with pytest.raises(InputError, match="Upgrade wfm_jax"):
        Dataset(tmp_path)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([], "members .* at least 1"),
        ([{"path": "a", "weight": 1}], "members.0.fingerprint is missing"),
        ([{"path": "a", "fingerprint": "b", "weight": 0}], "members.0.weight must be above 0"),
        ([{"path": "a", "fingerprint": "b", "weight": "1"}], "members.0.weight must be a valid"),
    ],
)
def test_invalid_mixture_field_is_named(tmp_path, members, message):
    stored = {"format": f"wfm_jax.{MixtureManifest.KIND}", "version": 2, "members": members}
    (tmp_path / "mixture.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=rf"mixture\.json is corrupt: .*{message}"):
        open_segment_source(tmp_path)
