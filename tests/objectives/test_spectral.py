import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

from tests.helpers import compute_relative_error
from tests.models.helpers import sample_weights
from wfm_jax.core.errors import InputError
from wfm_jax.models import composed
from wfm_jax.models.route import Route
from wfm_jax.models.spectrogram import compute_log_spectrum
from wfm_jax.objectives.base import apply_objective, initialize_objective
from wfm_jax.objectives.spectral import Respiration
from wfm_jax.recipes import load_recipe
from wfm_jax.signals.preprocessing import Preprocessing
from wfm_jax.signals.window_transforms import compute_measures, count_measures
from wfm_jax.training.devices.kernels import select_kernels
from wfm_jax.training.devices.sharding import DATA_PARALLEL, make_mesh
from wfm_jax.training.packing import make_abstract_batch, make_batch
from wfm_jax.training.train_step import count_params

ROW_COUNT, COLUMN_COUNT, PATCH_LENGTH = 3, 8, 60
RNG = np.random.default_rng(0)
MASKED = RNG.random((ROW_COUNT, COLUMN_COUNT)) < 0.6
ALL_TOKENS = np.ones_like(MASKED)
# The middle row has no still patch. In a patch that is not still, only the middle axis moves.
IS_STILL = (RNG.random((ROW_COUNT, COLUMN_COUNT)) < 0.6) & [[True], [False], [True]]
PATCH_STD = np.where(IS_STILL[:, None] | [[True], [False], [True]], 0.005, 0.03)
PATCH_MEAN = RNG.normal(size=PATCH_STD.shape)
PATCHES = RNG.normal(PATCH_MEAN, PATCH_STD, (PATCH_LENGTH, *PATCH_STD.shape))
PATCHES = np.moveaxis(PATCHES, 0, -1).astype(np.float32)  # rows, axes, columns, samples


def build_respiration(samples, route, **model_options):
    model_config = load_recipe("accelerest")["model"] | model_options
    del model_config["constructor"]
    return Respiration(composed.build(3, samples, route, **model_config))


def build_small_respiration(route):
    return build_respiration(COLUMN_COUNT * PATCH_LENGTH, route, size="4xs", patch=PATCH_LENGTH)


def get_param_shapes(objective):
    initialize = functools.partial(initialize_objective, objective)
    return jax.eval_shape(initialize, jax.random.key(0), make_abstract_batch(objective, 1))[0]


def make_single_pack(patches, masks):
    pack_masks = {name: mask[None] for name, mask in masks.items()}
    return make_batch(patches.reshape(1, ROW_COUNT, 3, -1), pack_masks, dict.fromkeys(masks, 32))


def test_accelerest_paper_size_has_the_authors_parameter_count():
    """The count is that of their RoFormerMaskedAutoEncoder, from tools/benchmarks/accelerest.py."""
    objective = build_respiration(256 * 900, Route(), size="paper")
    assert count_params(get_param_shapes(objective)) == 9_283_980


@pytest.fixture(scope="module")
def params():
    shapes = get_param_shapes(build_small_respiration(Route()))
    return sample_weights(np.random.default_rng(1), shapes, 0.5)


@pytest.fixture(scope="module")
def run_fast_path(params):
    """A function from patches to the narrowed masks, the loss and the gradients."""
    objective = build_small_respiration(select_kernels(make_mesh(DATA_PARALLEL, jax.devices()[:1])))

    @jax.jit
    @jax.value_and_grad
    def compute_loss_and_grads(params, batch):
        outputs, _ = apply_objective(objective, params, {}, {}, batch)
        return objective.loss(outputs)

    def run_fast_path(patches):
        masks = {"visible": ~MASKED, "scored": MASKED, "observed": ALL_TOKENS}
        masks = objective.narrow(masks, patches.reshape(ROW_COUNT, 3, -1))
        loss, grads = compute_loss_and_grads(params, make_single_pack(patches, masks))
        return masks, loss, grads

    return run_fast_path


def compute_reference_loss(xp, waveform):
    bins = np.r_[0, 3:19]

    def compute_magnitudes(x):
        return xp.maximum(abs(xp.fft.rfft(x, norm="ortho")), 1e-4)[..., bins]

    target = np.where(bins, 1e6, 1) * compute_magnitudes(PATCHES.astype(float))
    errors = (compute_magnitudes(waveform) - target) ** 2
    loss_mask = MASKED & (PATCHES.std(-1, ddof=1).max(1) < 0.015)
    return errors.swapaxes(1, 2)[loss_mask].mean()


@pytest.mark.long
def test_narrowed_loss_and_gradients_match_all_rows_with_a_full_fft(params, run_fast_path):
    encoder = build_small_respiration(Route()).encoder
    batch = make_single_pack(PATCHES, {"visible": ~MASKED, "all": ALL_TOKENS})

    def compute_loss_and_waveform(params):
        all_tokens = batch.tokens["all"]
        mask_tokens = composed.MaskTokens(params["mask_token"], all_tokens, all_tokens)
        variables = {"params": params["encoder"]}
        encoded = encoder.apply(variables, batch, batch.tokens["visible"], mask_tokens)
        x = encoded.tokens[0, : MASKED.size] @ params["head"]["kernel"] + params["head"]["bias"]
        waveform = 1000 * x.reshape(ROW_COUNT, COLUMN_COUNT, 3, PATCH_LENGTH).swapaxes(1, 2)
        return compute_reference_loss(jnp, waveform), waveform

    expected_grads, waveform = jax.jit(jax.grad(compute_loss_and_waveform, has_aux=True))(params)
    masks, loss, grads = run_fast_path(PATCHES)
    assert masks["observed"].any(1).tolist() == [True, False, True]
    assert loss == pytest.approx(compute_reference_loss(np, np.asarray(waveform, float)), rel=1e-4)
    assert compute_relative_error(grads, expected_grads) < 1e-3


def test_batch_without_a_still_patch_has_zero_loss_and_gradients(run_fast_path):
    masks, loss, grads = run_fast_path(10 * PATCHES)
    assert not masks["observed"].any()
    assert loss == 0
    assert all((leaf == 0).all() for leaf in jax.tree.leaves(grads))


@pytest.mark.parametrize(("frame_length", "hop_length"), [(64, 32), (30, 7), (300, 1)])
def test_log_spectrum_matches_scipy(frame_length, hop_length):
    x = np.random.default_rng(0).normal(0.5, 0.1, (2, 300))
    overlap = frame_length - hop_length
    _, _, frames = signal.stft(x, 30, "hann", frame_length, overlap, boundary=None, padded=False)
    compute = jax.jit(compute_log_spectrum, static_argnums=(1, 2))
    expected = np.log1p(abs(frames).mean(-1) / 0.001)
    np.testing.assert_allclose(compute(x, frame_length, hop_length, 0.001), expected, atol=1e-3)


def test_motion_measures_find_the_axes_by_name():
    preprocessing = Preprocessing(30, 10, 8, "acceleration", measures="motion")
    channel_means = [[[9], [1], [2], [3]]]
    values = np.random.default_rng(0).normal(channel_means, 0.01, (2, 4, 300)).astype(np.float32)
    measures = compute_measures(values, preprocessing, ["light", "z", "y", "x"])
    assert measures.shape == (2, count_measures(preprocessing))
    np.testing.assert_allclose(measures[0, -3:], [9, 4, 1], atol=0.05)  # each axis's squared mean
    with pytest.raises(InputError, match="x, y and z"):
        compute_measures(values[:, :1], preprocessing, ["x"])
    with pytest.raises(InputError, match="needs acceleration"):
        Preprocessing(30, 10, 8, "ppg", measures="motion")
