"""A run keeps the code that it was trained with, when a user's objective file is edited."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import wfm_jax
from tests.training.helpers import prepare_tiny_run, pretrain_tiny_run
from wfm_jax import InputError
from wfm_jax.core.paths import to_path
from wfm_jax.training.run import Run
from wfm_jax.training.trainer import train_run

SOURCE = """
from wfm_jax.objectives.masked import Masked

class Custom(Masked):
    hide_patches: float = 0.8
"""
OVERRIDES = {"objective": "custom.py:Custom"}


def embed_constant_day(run_directory):
    return wfm_jax.load(run_directory, trust=True).embed(np.ones((2, 1440)), 1 / 60)


def test_edit_refuses_a_resume_and_leaves_the_run_unchanged(
    simulated_dataset, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    source_path = Path("custom.py")
    source_path.write_text(SOURCE)
    run = tmp_path / "run"
    pretrain_tiny_run(simulated_dataset, "run", OVERRIDES)
    expected = embed_constant_day(run)

    # Comments and `get_config` are not part of the digest.
    source_path.write_text(f"# A comment.\n{SOURCE}\ndef get_config(): ...")
    assert pretrain_tiny_run(simulated_dataset, run, OVERRIDES)["step"] == 20

    setup_before_edit = prepare_tiny_run(simulated_dataset, OVERRIDES)
    source_path.write_text(SOURCE.replace("0.8", "0.5"))
    with pytest.raises(InputError, match="changed after this job began"):
        train_run(setup_before_edit, to_path("second_run"))
    with pytest.raises(InputError, match=r"the code in custom\.py"):
        pretrain_tiny_run(simulated_dataset, run, OVERRIDES)
    assert Run(run).functions.objective.hide_patches == 0.8

    monkeypatch.chdir(run)  # The relative path custom.py no longer resolves.
    np.testing.assert_array_equal(embed_constant_day(run), expected)

    other_user_cache = tmp_path / "other user"
    monkeypatch.setenv("XDG_CACHE_HOME", str(other_user_cache))
    with pytest.raises(InputError, match="if you trust it"):
        Run(run)
    shutil.copytree(run / "code", other_user_cache / "wfm_jax/code")
    np.testing.assert_array_equal(embed_constant_day(run), expected)
