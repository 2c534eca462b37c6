"""Five steps of every recipe must give the dataset, run metadata and losses that 0.3.0 gave.

The stored values come from an x86 processor with AVX2. Another processor rounds differently, so the
exceptions below were found by repeating the runs with XLA, NumPy and OpenBLAS limited to AVX, which
has no fused multiply-add. The state digest hashes every bit of the weights and is not portable.
"""

import json
from pathlib import Path

import pytest

import wfm_jax
from wfm_jax.recipes import RECIPE_NAMES

EXPECTED = json.loads(Path(__file__).with_name("losses-0.3.0.json").read_text())

# The array shapes are those of the recipes' contract test, so the two share compiled programs.
SETTINGS = {
    "model.size": "5xs",
    "data.validation_segments": 64,
    "train.batch": 16,
    "train.steps": 5,
    "train.warmup": 2,
    "train.lr": 0.01,
    "train.log_every": 1,
}
RECIPE_SETTINGS = {"sensorlm": {"objectives.language.length": 32}}

LOSS_TOLERANCE = 1e-5
# These recipes' convolutional networks use batch normalization, and amplify rounding errors. Under
# AVX their training losses moved by up to 3e-5, and their validation losses, which use running
# statistics from only five steps, by up to 2e-2.
BATCH_NORM_RECIPES = ("apple-ecg", "apple-ppg", "papagei-p", "papagei-s")
BATCH_NORM_LOSS_TOLERANCE = 3e-4
BATCH_NORM_VALIDATION_TOLERANCE = 0.1
# The last bits of these recipes' simulated samples depend on the processor, and so do their hashes.
NON_PORTABLE_FINGERPRINTS = ("accelerest", "ha")


def get_simulation_options(recipe):
    if recipe in ("accelerest", "ha"):
        return {"segments": 3, "set": {"segments.seconds": 240}}
    if recipe in ("lsm", "lsm2", "sensorlm", "step2heart"):
        return {"days": 2}
    if recipe in ("deepheart", "jets", "wbm"):
        return {}
    return {"segments": 6}


def test_every_recipe_has_stored_losses():
    assert set(EXPECTED) == set(RECIPE_NAMES)


@pytest.mark.long
@pytest.mark.parametrize("recipe", EXPECTED)
def test_five_steps_match_the_release(recipe, tmp_path):
    expected = EXPECTED[recipe]
    dataset = tmp_path / "data"
    run = tmp_path / "run"
    wfm_jax.simulate(recipe, 40, dataset, **get_simulation_options(recipe))
    wfm_jax.pretrain(recipe, dataset, run, set=SETTINGS | RECIPE_SETTINGS.get(recipe, {}))

    expected_facts = dict(expected["facts"])
    if recipe in NON_PORTABLE_FINGERPRINTS:
        del expected_facts["validation"]  # A hash that includes the fingerprint.
    else:
        assert wfm_jax.inspect(dataset)["fingerprint"] == expected["fingerprint"]
    facts = json.loads((run / "run.json").read_text())["facts"]
    assert {key: facts[key] for key in expected_facts} == expected_facts

    loss_tolerance = validation_tolerance = LOSS_TOLERANCE
    if recipe in BATCH_NORM_RECIPES:
        loss_tolerance = BATCH_NORM_LOSS_TOLERANCE
        validation_tolerance = BATCH_NORM_VALIDATION_TOLERANCE
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    losses = [record["loss"] for record in records]
    assert losses == pytest.approx(expected["losses"], rel=loss_tolerance)
    assert records[-1]["val_loss"] == pytest.approx(expected["val_loss"], rel=validation_tolerance)
