"""Random dilated convolutions, after ROCKET (Dempster et al., 2020), with nothing fitted."""

import functools

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

_KERNEL_SIZE = 9
_DILATION_COUNT = 12
_KERNELS_PER_DILATION = 14
_FEATURES_PER_KERNEL = 3
_MAX_CHANNELS_PER_KERNEL = 3
_BLOCK_SAMPLES = 2**13  # Small enough that the responses stay in the CPU cache.


@functools.cache
def _make_kernels(
    channel_count: int,
) -> tuple[Float[np.ndarray, "D K CT"], Float[np.ndarray, "2 D K 1"]]:
    """Return zero-mean, unit-norm kernels on 1 to 3 channels, and two biases for each."""
    rng = np.random.default_rng(0)
    shape = (_DILATION_COUNT, _KERNELS_PER_DILATION)
    weights = rng.normal(size=(*shape, channel_count, _KERNEL_SIZE))
    weights -= weights.mean(-1, keepdims=True)
    channel_ranks = rng.random((*shape, channel_count)).argsort()
    is_used = channel_ranks < rng.integers(1, _MAX_CHANNELS_PER_KERNEL + 1, (*shape, 1))
    weights = (weights * is_used[..., None]).reshape(*shape, -1)
    weights /= np.linalg.norm(weights, axis=-1, keepdims=True)
    relative_biases = rng.uniform(-1.2, 1.2, shape)
    absolute_biases = 10 ** rng.uniform(-1.5, 0, shape)
    biases = np.array([relative_biases, absolute_biases], np.float32)
    return weights.astype(np.float32), biases[..., None]


def compute_rocket_features(values: Float[np.ndarray, "B C L"]) -> Float[np.ndarray, "B 504"]:
    """Pool the responses of fixed random kernels.

    MiniRocket takes its biases from training data. Here one bias is in units of the window's mean
    absolute response, which suits any spectrum, and the other is absolute, which keeps the scale.

    Args:
        values: Normalized windows. Missing samples are read as zeros, and time steps at which every
            channel is missing or zero are not counted.

    Returns:
        For each kernel, the fraction of time steps at which its response exceeds each bias, and the
        inverse hyperbolic sine of its maximum response.
    """
    window_count, channel_count, length = values.shape
    weights, (relative_biases, absolute_biases) = _make_kernels(channel_count)
    max_dilation = max(1, (length - 1) // (_KERNEL_SIZE - 1))
    dilations = np.geomspace(1, max_dilation, _DILATION_COUNT).round().astype(int)
    padding = int(dilations[-1]) * (_KERNEL_SIZE // 2)
    shape = (_DILATION_COUNT, _FEATURES_PER_KERNEL, _KERNELS_PER_DILATION)
    features = np.empty((window_count, *shape), np.float32)
    rows_per_block = max(1, _BLOCK_SAMPLES // length)
    for start in range(0, window_count, rows_per_block):
        rows = slice(start, start + rows_per_block)
        block = np.nan_to_num(values[rows]).astype(np.float32)
        observed = block.any(1, keepdims=True)
        observed_bits = np.packbits(observed, -1)
        observed_count = np.where(observed.any(-1), observed.sum(-1), np.nan).astype(np.float32)
        padded = np.pad(block, ((0, 0), (0, 0), (padding, padding)))
        shifted = sliding_window_view(padded, length, -1)
        for index, dilation in enumerate(dilations):
            radius = dilation * (_KERNEL_SIZE // 2)
            shifts = slice(padding - radius, padding + radius + 1, dilation)
            inputs = shifted[:, :, shifts] * observed[:, None]
            response = weights[index] @ inputs.reshape(len(block), -1, length)
            scale = np.abs(response).sum(-1, keepdims=True) / observed_count[..., None]
            biases = (relative_biases[index] * scale, absolute_biases[index])
            for bias_index, bias in enumerate(biases):
                above_bits = np.packbits(response > bias, -1) & observed_bits
                above_count = np.bitwise_count(above_bits).sum(-1, np.int32)
                features[rows, index, bias_index] = above_count / observed_count
            nan_if_empty = 0 * scale[..., 0]
            features[rows, index, -1] = np.arcsinh(response.max(-1)) + nan_if_empty
    return features.reshape(window_count, np.prod(shape))
