"""The language losses against reference loops, and the inputs that must not affect them."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_expit, logsumexp

from wfm_jax.models import composed
from wfm_jax.models.route import Route
from wfm_jax.models.text_model import decode_greedy
from wfm_jax.objectives.language import Language
from wfm_jax.text.vocabulary import END, PAD, START, TextTokenizer, build_vocabulary
from wfm_jax.training.packing import make_batch

RNG = np.random.default_rng(0)
SENSOR, TEXT = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in RNG.normal(size=(2, 6, 5)))
SENTENCES = RNG.normal(size=(6, 3, 5))
SENTENCE_MASK = np.arange(3) <= np.arange(6)[:, None] % 3
LOSS_FUNCTIONS = {
    kind: jax.jit(Language(None, kind=kind, each_sentence=0.5).loss) for kind in ("coca", "siglip")
}

WORDS = build_vocabulary(["hr"], [""], ["yoga"])
CAPTIONS = ["mean hr was 61.5. yoga from 07:10 to 08:00.", "there was yoga.", "hr sd: 4."]
CAPTION_LENGTH = 28
VALUES = RNG.normal(size=(1, 3, 1, 24)).astype(np.float32)
VALUES[0, 1, :, 4:16] = np.nan
ENCODER = composed.build(1, 24, Route(), "two", 4, sizes={"two": "16/1/2+16/2/2"})
OBJECTIVE = Language(ENCODER, words=tuple(WORDS), sentences=2, projection=8)


def compute_cross_entropy(logits, positive, candidates=slice(None)):
    return logsumexp(logits[candidates]) - logits[positive]


@given(st.lists(st.booleans(), min_size=6, max_size=6).filter(any))
def test_clip_siglip_and_sentence_losses_match_reference_loops(example_mask):
    rows = np.flatnonzero(example_mask)
    scale, bias = 7, -3.0
    logits = scale * SENSOR @ TEXT.T
    clip_loss = np.mean(
        [compute_cross_entropy(x[row], row, rows) for row in rows for x in (logits, logits.T)]
    )
    signs = 2 * np.eye(6) - 1
    siglip_loss = -sum(log_expit((logits[a, b] + bias) * signs[a, b]) for a in rows for b in rows)
    siglip_loss /= len(rows)
    sentence_loss = np.mean(
        [
            compute_cross_entropy(SENSOR @ sentence / 8, row, rows)
            for row in rows
            for sentence in SENTENCES[row, SENTENCE_MASK[row]]
        ]
    )
    outputs = {
        "sensor": SENSOR,
        "text": TEXT,
        "sentences": SENTENCES,
        "nonempty_sentence_mask": SENTENCE_MASK,
        "nonempty_mask": np.array(example_mask),
        "log_scale": np.full(6, np.log(scale)),
        "bias": np.full(6, bias),
        "error": np.full(6, 9.0),
        "scored": np.full(6, 4),
    }
    expected_coca = clip_loss + 9 / 4 + sentence_loss / 2
    assert LOSS_FUNCTIONS["coca"](outputs) == pytest.approx(expected_coca, 1e-5)
    assert LOSS_FUNCTIONS["siglip"](outputs) == pytest.approx(siglip_loss + sentence_loss / 2, 1e-5)


def make_captioned_batch(values=VALUES, captions=CAPTIONS, packed_length=16):
    text = jax.tree.map(lambda x: x[None], TextTokenizer(WORDS).encode(captions, CAPTION_LENGTH))
    observed = ENCODER.grid.compute_token_mask(values[0])[None]
    return make_batch(values, {"visible": observed}, {"visible": packed_length}, text=text)


@pytest.fixture(scope="module")
def variables():
    shapes = jax.eval_shape(OBJECTIVE.init, jax.random.key(0), make_captioned_batch(), None)
    rng = np.random.default_rng(1)
    distributions = {"scale": (1, 0.1), "words": (0, 1), "kernel": (0, 0.2), "embedding": (0, 1)}

    def sample_parameter(path, leaf):
        mean, std = distributions.get(path[-1].key, (0, 0.05))
        return np.float32(rng.normal(mean, std, leaf.shape))

    return jax.tree.map_with_path(sample_parameter, shapes)


@jax.jit
def compute_outputs(variables, batch):
    return OBJECTIVE.apply(variables, batch, None)


def encode_sensor(variables, batch):
    return OBJECTIVE.apply(variables, batch, batch.tokens["visible"], method="encode_sensor").tokens


@jax.jit
def compute_caption_logits(variables, ids):
    batch = make_captioned_batch()
    sensor_outputs = encode_sensor(variables, batch)
    return OBJECTIVE.apply(
        variables, ids, sensor_outputs, batch.tokens["visible"], method="compute_caption_logits"
    )[0]


@pytest.mark.long
def test_caption_loss_is_the_mean_cross_entropy_up_to_the_end_token(variables):
    batch = make_captioned_batch()
    all_logits = np.asarray(compute_caption_logits(variables, batch.text.ids))
    cross_entropies = [
        compute_cross_entropy(logits[position], ids[position + 1])
        for ids, logits in zip(batch.text.ids[0], all_logits, strict=True)
        for position in range(ids.tolist().index(END))
    ]
    loss = Language(None, kind="caption").loss(jax.device_get(compute_outputs(variables, batch)))
    assert loss == pytest.approx(np.mean(cross_entropies), 1e-5)


def test_caption_decoder_is_causal_and_rows_are_independent(variables):
    ids = make_captioned_batch().text.ids
    changed_ids = ids.copy()
    changed_ids[0, 0, 5:] = 20
    before = compute_caption_logits(variables, ids)
    after = compute_caption_logits(variables, changed_ids)
    expected = np.zeros((3, CAPTION_LENGTH), bool)
    expected[0, 5:] = True
    np.testing.assert_array_equal(np.abs(after - before).max(-1) > 1e-6, expected)


@pytest.mark.long
def test_padding_and_an_empty_row_have_no_effect(variables):
    before = jax.device_get(compute_outputs(variables, make_captioned_batch()))
    values = np.concatenate([VALUES, np.full((1, 1, 1, 24), np.nan, np.float32)], 1)
    batch = make_captioned_batch(values, [*CAPTIONS, "mean hr was 9."], packed_length=24)
    numeric_value = np.where(batch.text.ids == PAD, 3, batch.text.numeric_value)
    batch = batch.replace(
        values=np.nan_to_num(values, nan=50), text=batch.text._replace(numeric_value=numeric_value)
    )
    after = jax.device_get(compute_outputs(variables, batch))
    for name, expected in before.items():
        np.testing.assert_allclose(after[name][:, :3], expected, 1e-4, 1e-4, err_msg=name)

    def compute_loss(outputs):
        return float(LOSS_FUNCTIONS["coca"]({name: x[0] for name, x in outputs.items()}))

    assert compute_loss(after) == pytest.approx(compute_loss(before), 1e-5)


def test_cached_greedy_decoding_matches_full_forward_passes(variables):
    batch = make_captioned_batch()
    prompt_ids = np.full(CAPTION_LENGTH, PAD)
    prompt_ids[:3] = START, 20, 21

    @jax.jit
    def decode_with_cache(variables):
        decoder, decoder_variables = OBJECTIVE.bind(variables).writer.unbind()
        sensor_outputs = encode_sensor(variables, batch)
        return decode_greedy(
            decoder, decoder_variables, prompt_ids, sensor_outputs, batch.tokens["visible"]
        )

    expected_ids = np.tile(prompt_ids, (1, 3, 1)).astype(np.int32)
    for position in range(3, CAPTION_LENGTH):
        logits = np.asarray(compute_caption_logits(variables, expected_ids))
        expected_ids[0, :, position] = logits[:, position - 1].argmax(-1)
    before_end = np.cumsum(expected_ids == END, -1) == 0
    assert before_end.sum() > 40
    assert len(np.unique(expected_ids[0], axis=0)) > 1
    assert (np.asarray(decode_with_cache(variables)) == expected_ids)[before_end].all()
