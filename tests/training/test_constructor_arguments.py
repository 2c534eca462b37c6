"""A constructor receives its section of the config exactly as the user wrote it."""

import json
import math
import shutil

import pytest

import wfm_jax
from tests.helpers import TINY_SETTINGS
from wfm_jax.recipes import load_training_config

CONFIG_SOURCE = """
from wfm_jax.recipes import lsm2

def get_config():
    config = lsm2.get_config()
    config.model.widths = (8, 16)
    config.model.cap = float("inf")
    config.train.steps = 0
    return config
"""


def test_tuples_and_infinities_survive_overrides(tmp_path):
    (tmp_path / "config.py").write_text(CONFIG_SOURCE)
    config = load_training_config(tmp_path / "config.py", {"train.steps": 5})
    section = config.apply_overrides({"seed": 1}).model.to_json()
    assert section["widths"] == (8, 16)
    assert section["cap"] == math.inf
    assert config.apply_overrides({"model.widths": "(4,8)"}).model.to_json()["widths"] == (4, 8)


def test_an_omitted_encoder_argument_resumes_only_at_its_default(
    simulated_dataset, trained_run, tmp_path
):
    run = shutil.copytree(trained_run, tmp_path / "run")
    manifest = json.loads((run / "run.json").read_text())
    for key in ("height", "kernels", "pool"):
        del manifest["config"]["model"][key]
    (run / "run.json").write_text(json.dumps(manifest))

    assert wfm_jax.pretrain("lsm2", simulated_dataset, run, set=TINY_SETTINGS)["step"] == 20
    overrides = TINY_SETTINGS | {"model.pool": "mean_sd"}
    with pytest.raises(wfm_jax.InputError, match=r"model\.pool: mean -> mean_sd"):
        wfm_jax.pretrain("lsm2", simulated_dataset, run, set=overrides)
