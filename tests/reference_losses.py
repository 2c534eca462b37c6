"""Dense, row-by-row masked, JEPA and contrastive losses that share no code with the package."""

from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np


def apply_linear(params, x):
    return x @ params["kernel"] + params["bias"]


def standardize_features(x, epsilon=1e-6):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + epsilon)


def apply_layer_norm(params, x):
    return standardize_features(x) * params["scale"] + params["bias"]


def apply_block(params, x, key_mask, shape):
    y = apply_layer_norm(params["attention_norm"], x)
    q, k, v = (
        apply_linear(params[name], y).reshape(len(x), shape.heads, -1)
        for name in ("query", "key", "value")
    )
    logits = jnp.einsum("thd,shd->hts", q, k) * 32**0.5 / q.shape[-1]
    attended = jnp.einsum("hts,shd->thd", jax.nn.softmax(jnp.where(key_mask, logits, -1e9)), v)
    residual_scale = min(1, 2 / shape.depth)
    x = x + residual_scale * apply_linear(params["out"], attended.reshape(x.shape))
    y = jax.nn.gelu(apply_linear(params["up"], apply_layer_norm(params["mlp_norm"], x)))
    return x + residual_scale * apply_linear(params["down"], y)


def apply_blocks(params, x, key_mask, shape):
    for layer in range(len(params["up"]["bias"])):
        x = apply_block(jax.tree.map(itemgetter(layer), params), x, key_mask, shape)
    return x


def embed_positions(params, columns):
    channels, half_width = params["channel"].shape
    channel, column = np.divmod(np.arange(channels * columns), columns)
    angle = 2 * np.pi * column[:, None] / columns * np.geomspace(1, columns / 3, half_width // 2)
    return jnp.concatenate([params["channel"][channel], np.sin(angle), np.cos(angle)], 1)


def encode_row(params, model, patches, key_mask):
    patch_means = jnp.nan_to_num(jnp.nanmean(patches, 1, keepdims=True))
    patches = jnp.where(jnp.isnan(patches), patch_means, patches)
    x = patches @ params["embedding"] + params["embedding_bias"]
    x = x + embed_positions(params["positions"], model.grid.columns)
    x = apply_blocks(params["blocks"], x, key_mask, model.shape)
    return apply_layer_norm(params["norm"], x)


def decode_row(params, model, encoded, visible):
    x = jnp.where(visible[:, None], apply_linear(params["bridge"], encoded), params["mask_token"])
    x = x + embed_positions(params["positions"], model.grid.columns)
    if "blocks" in params:
        x = apply_blocks(params["blocks"], x, True, model.decoder_shape)
    x = apply_block(params["last"], x, True, model.decoder_shape)
    return apply_layer_norm(params["norm"], x)


def compute_loss(objective_name, model, params, teacher, values, masks, subjects):
    encode_rows = jax.vmap(encode_row, (None, None, 0, 0))
    decode_rows = jax.vmap(decode_row, (None, None, 0, 0))
    patches = values.reshape(len(values), -1, model.grid.patch)
    encoded = encode_rows(params["encoder"], model, patches, masks["visible"])
    if objective_name == "contrastive":
        return compute_info_nce(params, encoded, masks["visible"], subjects)
    features = decode_rows(params["decoder"], model, encoded, masks["visible"])
    target = patches
    if objective_name == "jepa":
        teacher_outputs = encode_rows(teacher, model, patches, masks["observed"])
        target = standardize_features(teacher_outputs, 1e-5)
    loss_mask = masks["scored"][..., None] & ~jnp.isnan(target)
    error = (apply_linear(params["head"], features) - jnp.nan_to_num(target)) ** 2
    return (error * loss_mask).sum() / loss_mask.sum()


def compute_info_nce(params, encoded, visible, subjects):
    is_nonempty = visible.any(1)
    pooled = (encoded * visible[..., None]).sum(1) / np.maximum(visible.sum(1), 1)[:, None]
    z = apply_linear(params["head"], jax.nn.gelu(apply_linear(params["projector"], pooled)))
    z = z / jnp.linalg.norm(z, axis=1, keepdims=True)
    losses = []
    for row in range(len(z)):
        positive = row + 1 if row % 2 == 0 else row - 1
        if is_nonempty[row] and is_nonempty[positive]:
            negatives = np.flatnonzero(is_nonempty & (subjects != subjects[row]))
            logits = z[np.array([positive, *negatives])] @ z[row] / 0.1
            losses.append(-jax.nn.log_softmax(logits)[0])
    return sum(losses) / len(losses)
