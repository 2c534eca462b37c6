"""Contrastive losses and regularizers on the unit vectors of a global batch."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

MIN_TEMPERATURE = 1e-4
_EPSILON = 1e-12


def l2_normalize(x: Float[Array, "... E"]) -> Float[Array, "... E"]:
    """Return `x` as float32 unit vectors along its last axis. A zero vector stays zero."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _EPSILON)


def compute_masked_mean(values: Array, mask: Array) -> Float[Array, ""]:
    """Return the mean of `values` where `mask` is True, or zero if it is False everywhere."""
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)


def compute_info_nce(
    logits: Float[Array, "B M"],
    positive_mask: Bool[Array, "B M"],
    negative_mask: Bool[Array, "#B M"],
    loss_mask: Bool[Array, " B"],
) -> Float[Array, ""]:
    """Compute the InfoNCE loss.

    Args:
        logits: The similarity of each anchor to each candidate, divided by the temperature.
        positive_mask: Marks exactly one candidate for each anchor.
        negative_mask: Marks the negatives. Candidates in neither mask are ignored.
        loss_mask: The anchors to average over.

    Returns:
        The mean cross-entropy of the positive, among the positive and the negatives.
    """
    log_normalizer = jax.nn.logsumexp(logits, 1, where=positive_mask | negative_mask)
    cross_entropy = log_normalizer - (logits * positive_mask).sum(1)
    return compute_masked_mean(cross_entropy, loss_mask)


def compute_diagonal_info_nce(
    queries: Float[Array, "B E"],
    keys: Float[Array, "B E"],
    group: Int[Array, " B"],
    example_mask: Bool[Array, " B"],
    temperature: float,
) -> Float[Array, ""]:
    """Compute the InfoNCE loss in which the positive for query i is key i.

    Args:
        queries: The anchors.
        keys: The candidates.
        group: Each row's group, such as its subject. Only the keys of other groups are negatives.
        example_mask: The rows to use, as anchors and as negatives.
        temperature: The divisor of the dot products.

    Returns:
        The mean loss over the rows in `example_mask`.
    """
    negative_mask = (group[:, None] != group) & example_mask
    logits = queries @ keys.T / temperature
    return compute_info_nce(logits, jnp.eye(len(keys), dtype=bool), negative_mask, example_mask)


def compute_siglip_loss(
    logits: Float[Array, "B B"], example_mask: Bool[Array, " B"]
) -> Float[Array, ""]:
    """Return SigLIP's loss: a binary cross-entropy on each of `logits`, positive on the diagonal.

    It is summed over the columns in `example_mask`, and averaged over the rows in it.
    """
    cross_entropy = optax.sigmoid_binary_cross_entropy(logits, jnp.eye(len(logits)))
    return compute_masked_mean(jnp.where(example_mask, cross_entropy, 0).sum(1), example_mask)


def compute_nt_xent(
    z: Float[Array, "B E"],
    label: Int[Array, " B"],
    example_mask: Bool[Array, " B"],
    temperature: float,
) -> Float[Array, ""]:
    """Compute NT-Xent with labels. Unlike in SupCon, other positives are not in the denominator.

    Args:
        z: Unit vectors.
        label: Rows with equal labels are positives, and all others are negatives.
        example_mask: The rows to use.
        temperature: The divisor of the dot products.

    Returns:
        The mean loss over the ordered positive pairs whose anchor has a negative.
    """
    logits = z @ z.T / temperature
    pair_mask = example_mask[:, None] & example_mask
    same_label = label[:, None] == label
    negative_mask = pair_mask & ~same_label
    positive_mask = pair_mask & same_label & ~jnp.eye(len(z), dtype=bool)
    has_negative = negative_mask.any(1, keepdims=True)
    # An anchor without negatives is not scored, but its gradient must stay finite.
    log_negatives = jax.nn.logsumexp(logits, 1, where=negative_mask | ~has_negative, keepdims=True)
    cross_entropy = jax.nn.softplus(log_negatives - logits)
    return compute_masked_mean(cross_entropy, positive_mask & has_negative)


def compute_koleo(
    z: Float[Array, "B E"], example_mask: Bool[Array, " B"], subject: Int[Array, " B"] | None = None
) -> Float[Array, ""]:
    """Compute the KoLeo regularizer: minus the mean log distance to the nearest neighbor.

    Args:
        z: Unit vectors.
        example_mask: The rows to use.
        subject: If given, a row's neighbor must belong to another subject.

    Returns:
        The mean over the rows that have a neighbor.
    """
    group = jnp.arange(len(z)) if subject is None else subject
    candidate_mask = example_mask & (group[:, None] != group)
    nearest = jnp.where(candidate_mask, jax.lax.stop_gradient(z @ z.T), -jnp.inf).argmax(1)
    squared_distance = jnp.square(z - z[nearest]).sum(1)
    losses = -0.5 * jnp.log(squared_distance + _EPSILON)
    return compute_masked_mean(losses, example_mask & candidate_mask.any(1))
