"""Size presets of the composed encoder. `xxs` to `b` are SensorFM's, and `paper` is LSM-2's."""

import re
from collections.abc import Mapping
from dataclasses import replace

from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.models.transformer import TransformerConfig

SIZES = {  # width/depth/heads of the encoder + width/depth/heads of the decoder
    "5xs": "16/1/1+12/1/1",
    "4xs": "24/2/1+20/1/1",
    "3xs": "40/2/1+32/1/1",
    "xxs": "64/2/1+48/1/1",
    "xs": "128/4/2+96/1/2",
    "s": "256/8/4+192/2/4",
    "paper": "384/12/6+256/4/4",
    "b": "768/12/12+512/8/16",
    "l": "1024/24/16+512/8/16",
    "xl": "1664/30/13+512/8/16",
}


def shapes(
    size: str, own: Mapping[str, str], width: int, depth: int
) -> tuple[TransformerConfig, TransformerConfig]:
    """Resolve a size preset to the sizes of an encoder and its decoder.

    Args:
        size: A key of `SIZES` or of `own`.
        own: Additional presets in the format of `SIZES`, which take precedence over it.
        width: Unless 0, replaces the encoder's width. The decoder's width keeps its ratio to it.
        depth: Unless 0, replaces the encoder's depth.

    Returns:
        The `shape` and `decoder_shape` of a `TokenEncoder`.

    Raises:
        InputError: If `size` is unknown or malformed, or `width` or `depth` is invalid.
    """
    presets = {**SIZES, **own}
    if size not in presets:
        raise make_unknown_name_error("model.size", size, presets)
    preset = presets[size]
    if not re.fullmatch(r"\d+/\d+/\d+\+\d+/\d+/\d+", preset):
        raise InputError(
            f"model.sizes.{size} must give width/depth/heads for the encoder and the decoder, "
            f"such as {SIZES['xs']}, got '{preset}'."
        )
    encoder, decoder = (TransformerConfig(*map(int, part.split("/"))) for part in preset.split("+"))
    if width:
        decoder_width = 4 * max(1, round(width * decoder.width / encoder.width / 4))
        decoder = _replace_width(decoder, decoder_width)
        encoder = _replace_width(encoder, width)
    if depth:
        encoder = replace(encoder, depth=depth)
    return encoder, decoder


def _replace_width(shape: TransformerConfig, width: int) -> TransformerConfig:
    """Return `shape` at `width`, with the head count that best preserves its head size."""
    max_heads = max(1, width * shape.heads // shape.width)
    heads = max(count for count in range(1, max_heads + 1) if width % count == 0)
    return TransformerConfig(width, shape.depth, heads)
