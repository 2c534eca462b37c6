import pytest

import wfm_jax
from tests.helpers import TINY_SETTINGS, run_cli, to_set_flags


@pytest.mark.long
def test_plan_compiles_and_lowers_for_a_tpu(simulated_dataset, capsys):
    flags = ["--chip", "v5e", "--chips", 4, "--data", simulated_dataset]
    result = run_cli(capsys, "plan", "lsm2", *flags, *to_set_flags(TINY_SETTINGS))
    assert result["fits"]
    assert result["tpu_kernels_lowered"] > 0
    assert result["state_bytes_per_chip"] == pytest.approx(12 * result["params"], rel=0.01)
    # A ring all-reduce of the gradients. Position embeddings add to it, with a row per token.
    all_reduce_bytes = 2 * 3 / 4 * 4 * result["params"]
    assert 1 < result["traffic_bytes_per_chip"] / all_reduce_bytes < 1.3


@pytest.mark.slow
def test_plan_suggests_a_mesh_for_a_model_that_does_not_fit():
    result = wfm_jax.plan("lsm2", "v5e", 256, set={"model.size": "xl"})
    assert result["params"] > 1e9
    assert not result["fits"]
    assert result["suggestion"]["memory_bytes_per_chip"] < 16e9
