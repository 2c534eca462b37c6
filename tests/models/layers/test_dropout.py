import numpy as np
import pytest

from wfm_jax.models.layers.dropout import make_dropout_mask


def test_mask_has_the_keep_rate_and_is_uncorrelated_across_rows_and_layers():
    keys = np.arange(2, dtype="u4")
    first_layer = np.array(make_dropout_mask(keys, 0, (500, 40), 0.3)).reshape(2, -1)
    second_layer = np.array(make_dropout_mask(keys, 1, (500, 40), 0.3)).reshape(2, -1)
    assert first_layer.mean() == pytest.approx(0.7, abs=0.01)
    correlations = np.corrcoef([*first_layer, second_layer[0]])
    assert abs(correlations - np.eye(3)).max() < 0.03
