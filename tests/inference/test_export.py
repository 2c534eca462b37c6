import json
import pickle
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pydantic
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import wfm_jax
from tests.helpers import DELETED, edit_json, make_raw_table
from wfm_jax import InputError
from wfm_jax.adapters import Embeddings, OpenMHCMethod
from wfm_jax.core.config import flatten_config
from wfm_jax.core.paths import to_path
from wfm_jax.inference import model as model_module
from wfm_jax.inference.export_manifest import read_export_manifest
from wfm_jax.inference.loading import BUILTIN_CONSTRUCTORS
from wfm_jax.objectives.supervised import SUPERVISED_CONSTRUCTOR
from wfm_jax.recipes import RECIPE_NAMES, load_recipe

RAW_TABLE = make_raw_table(1)[["heart_rate", "steps"]]
RAW_ARRAY = RAW_TABLE.to_numpy().T


@pytest.fixture(scope="module")
def export_directory(trained_run, tmp_path_factory):
    return wfm_jax.export(trained_run, tmp_path_factory.mktemp("export"))["export"]


@pytest.fixture(scope="module")
def model(export_directory):
    return wfm_jax.load(export_directory)


def copy_with_manifest_edit(export_directory, destination, dotted_key, value):
    """Copy an export, and set or delete one key of its manifest."""
    shutil.copytree(export_directory, destination)
    manifest = json.loads((destination / "export.json").read_text())
    edit_json(manifest, dotted_key, value)
    (destination / "export.json").write_text(json.dumps(manifest))
    return destination


def test_array_embedding_in_a_new_process_matches_dataset_embedding(
    simulated_dataset, trained_run, export_directory, tmp_path
):
    np.save(tmp_path / "raw.npy", RAW_ARRAY)
    script = (
        "import numpy as np, wfm_jax\n"
        f"model = wfm_jax.load({export_directory!r})\n"
        "np.save('embeddings', model.embed(np.load('raw.npy'), rate=1 / 60))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    wfm_jax.embed(trained_run, simulated_dataset, tmp_path / "expected.parquet")
    expected = pd.read_parquet(tmp_path / "expected.parquet").filter(like="embedding")[:3]
    np.testing.assert_allclose(np.load(tmp_path / "embeddings.npy"), expected, atol=1e-5)


def test_export_contains_no_subject_id_or_dataset_path(simulated_dataset, export_directory):
    content = b"".join(path.read_bytes() for path in Path(export_directory).iterdir())
    assert b"sim0-" not in content
    assert str(simulated_dataset).encode() not in content
    assert "simulated" in Path(export_directory, "README.md").read_text()


def test_load_executes_no_external_code_without_trust(export_directory, tmp_path):
    copy = tmp_path / "copy"
    copy_with_manifest_edit(
        export_directory, copy, "config.model.constructor", f"{copy}/external.py:build"
    )
    (copy / "external.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    with pytest.raises(InputError, match="trust=True"):
        wfm_jax.load(copy)
    assert not (tmp_path / "executed").exists()


def test_builtin_constructors_are_those_of_the_recipes_and_of_fine_tuning():
    expected = {SUPERVISED_CONSTRUCTOR}
    for name in RECIPE_NAMES:
        config = flatten_config(load_recipe(name))
        expected |= {value for key, value in config.items() if key.endswith("constructor")}
    assert expected == BUILTIN_CONSTRUCTORS


def test_manifest_is_frozen_and_round_trips_to_the_stored_json(export_directory):
    stored = json.loads(Path(export_directory, "export.json").read_text())
    manifest = read_export_manifest(to_path(export_directory))
    header = {key: stored[key] for key in ("format", "version")}
    assert json.dumps(header | manifest.to_json()) == json.dumps(stored)
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        manifest.training.step = 0


@pytest.mark.parametrize(
    ("dotted_key", "value"),
    [
        ("inputs", DELETED),
        ("config", []),
        ("config.model.constructor", DELETED),
        ("config.train.dtype", 32),
        ("inputs.channels", []),
        ("inputs.channels.1.name", DELETED),
        ("inputs.preprocessing.rate_hz", "fast"),
        ("inputs.preprocessing.notch_hz", 50),
        ("inputs.normalisation.mean", [0.0]),
        ("inputs.normalisation.mean.0", float("nan")),
        ("inputs.normalisation.sd", [1.0, 0.0]),
        ("inputs.summed", "steps"),
        ("inputs.summed", DELETED),
        ("training.step", -1),
        ("training.simulated", DELETED),
        ("code", None),
    ],
)
def test_corrupt_manifest_raises_an_error_that_names_the_field(
    export_directory, tmp_path, dotted_key, value
):
    copy = copy_with_manifest_edit(export_directory, tmp_path / "copy", dotted_key, value)
    with pytest.raises(InputError, match=rf"export\.json is corrupt: .*{re.escape(dotted_key)}\b"):
        wfm_jax.load(copy)


@pytest.mark.parametrize("dotted_key", ["notes", "training.notes"])
def test_unknown_descriptive_key_is_accepted(export_directory, tmp_path, dotted_key):
    copy = copy_with_manifest_edit(export_directory, tmp_path / "copy", dotted_key, "text")
    assert read_export_manifest(to_path(copy)).inputs.channel_names == ["heart_rate", "steps"]


def test_embedding_is_invariant_to_layout_rate_and_chunk_size(model, monkeypatch):
    expected = model.embed(RAW_ARRAY, 1 / 60)
    upsampled = np.repeat(RAW_ARRAY / [[1], [4]], 4, 1)  # counts are summed, and levels averaged
    padded = np.pad(RAW_ARRAY[:, 90:], ((0, 0), (90, 0)), constant_values=np.nan)
    monkeypatch.setattr(model_module, "_CHUNK_SAMPLES", 1000)
    for embeddings in (
        model.embed(RAW_ARRAY.T, "1/60"),
        model.embed(RAW_TABLE[["steps", "heart_rate"]], 1 / 60),
        model.embed(RAW_ARRAY[::-1], 1 / 60, channels=["Steps", "heart rate"], units=["", "BPM"]),
        model.embed(upsampled, 1 / 15),
    ):
        np.testing.assert_allclose(embeddings, expected, atol=1e-5)
    np.testing.assert_allclose(model.embed(RAW_ARRAY[None], 1 / 60)[0], expected.mean(0), atol=1e-5)
    late_start = model.embed(RAW_ARRAY[:, 90:], 1 / 60, start="2024-05-01 01:30")
    np.testing.assert_allclose(late_start, model.embed(padded, 1 / 60), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"array": np.ones((3, 500))}, r"shape \[2, samples\]"),
        ({"units": ["hz", ""]}, "trained on bpm"),
        ({"channels": ["a", "b"]}, "none of the model's channels"),
        ({"rate": 1 / 600}, "a sample every 600 s"),
    ],
)
def test_invalid_input_raises(model, options, message):
    arguments = {"array": RAW_ARRAY, "rate": 1 / 60} | options
    with pytest.raises(InputError, match=message):
        model.embed(**arguments)


def test_new_lengths_cause_no_recompilation_or_memory_growth(model):
    model.embed(RAW_ARRAY, 1 / 60)
    jitted = model._embedder._get_embedding_function(per_patch=False)
    compilation_count = jitted._cache_size()
    assert np.isnan(model.embed(RAW_ARRAY[:, :7], 1 / 60)).all()
    peak_bytes = []
    for repeats in (250, 2500):
        array = np.tile(RAW_ARRAY, repeats)[:, 17:]
        tracemalloc.start()
        assert len(model.embed(array, 1 / 60)) == 3 * repeats
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The peak varies by a few MB with the packs in flight. One float32 copy would add 78 MB.
    assert peak_bytes[1] - peak_bytes[0] < array.size * 4 / 3
    assert jitted._cache_size() == compilation_count > 0


def test_scikit_learn_transformer_embeds_and_pickles(export_directory, model):
    recordings = [RAW_ARRAY[:, :length] for length in (1000, 2000, 3000, 4000)]
    pipeline = make_pipeline(Embeddings(export_directory, 1 / 60), Ridge())
    pipeline.fit(recordings, np.arange(4))
    expected = model.embed(recordings[3][None], 1 / 60)[0]
    np.testing.assert_allclose(pipeline[0].transform(recordings)[3], expected, atol=1e-6)
    unpickled = pickle.loads(pickle.dumps(pipeline))
    assert np.array_equal(unpickled.predict(recordings), pipeline.predict(recordings))


def test_openmhc_method_passes_mean_embeddings_to_the_probe(export_directory, model, monkeypatch):
    class IdentityProbe:
        def fit(self, features, labels):
            return SimpleNamespace(predict=lambda features: features)

    fake_openmhc = SimpleNamespace(
        DataSpec=lambda *spec: spec,
        SENSOR_CHANNELS=["other", "steps", "heart_rate"],
        LinearProbe=lambda task: IdentityProbe(),
    )
    monkeypatch.setitem(sys.modules, "openmhc", fake_openmhc)
    values = np.vstack([RAW_ARRAY[:1], RAW_ARRAY[::-1]]).T
    days = np.hstack([np.nan_to_num(values), np.isnan(values)]).reshape(3, 1440, 6)
    method = OpenMHCMethod(export_directory)
    method.fit(iter([days]), np.zeros(1), "regression")
    assert method.data_spec == ("minute", "day")
    np.testing.assert_allclose(
        method.predict(iter([days])), model.embed(RAW_ARRAY[None], 1 / 60), atol=1e-6
    )
