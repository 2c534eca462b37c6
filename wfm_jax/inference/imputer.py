"""Prediction of missing or hidden samples with a masked model."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from wfm_jax.core.errors import InputError
from wfm_jax.core.hashing import fold_in
from wfm_jax.data.model_inputs import NormalizedDataset, reorder_channels
from wfm_jax.data.samplers import BatchIndices, SegmentSubset, sample_eval_batch
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.data.splits import split_subjects
from wfm_jax.inference.embedder import compute_clock_inputs
from wfm_jax.models.encoder import Batch
from wfm_jax.objectives.base import Tree
from wfm_jax.training.devices.compilation import jit_for_platform
from wfm_jax.training.devices.sharding import (
    count_batch_shards,
    get_replicated_sharding,
    shard_batch,
)
from wfm_jax.training.packing import make_batch
from wfm_jax.training.run import Run
from wfm_jax.training.token_statistics import select_token_masks

_POSITIONS_PER_PACK = 4096
# Gaps are usually a small part of a segment, so the scored tokens have a second, smaller bucket.
_SMALL_BUCKET_DIVISOR = 8
_CANDIDATE_SEGMENT_COUNT = 16
_MASKS_PER_CANDIDATE = 8


def _make_default_token_masks(visible: np.ndarray, scored: np.ndarray) -> dict[str, np.ndarray]:
    return {"visible": visible, "scored": scored}


def _shift_samples(
    values: np.ndarray, shifts: Int[np.ndarray, " B"], fill_value: Any
) -> np.ndarray:
    """Move each segment of `values` earlier by its number of `shifts`, padding with a constant."""
    length = values.shape[-1]
    wraps, source_indices = np.divmod(np.arange(length) + shifts[:, None, None], length)
    return np.where(wraps == 0, np.take_along_axis(values, source_indices, -1), fill_value)


class Imputer:
    """Predicts samples with the decoder of a run.

    Args:
        run: A run whose objective has a `reconstruct` method.

    Raises:
        InputError: If the objective of `run` does not predict samples.
    """

    def __init__(self, run: Run) -> None:
        objective = run.functions.objective
        if not hasattr(objective, "reconstruct"):
            raise InputError(
                f"{run.path} was trained with objective={run.config.objective}, which does not "
                "predict hidden samples. Pretrain with objective=masked."
            )
        preprocessing = run.inputs.preprocessing
        self._mesh = run.functions.mesh
        self._grid = objective.encoder.grid
        self._variables = run.load_variables()
        self._sample_rate_hz = preprocessing.rate_hz
        self._clock_seconds = preprocessing.seconds if objective.encoder.reads_clock else None
        self._make_token_masks = getattr(objective, "make_token_masks", _make_default_token_masks)

        def reconstruct_packs(variables: Tree, batch: Batch) -> Float[Array, "G M size"]:
            return objective.apply(variables, batch, method="reconstruct")[0]

        self._reconstruct_packs = jit_for_platform(
            self._mesh, reconstruct_packs, out_shardings=get_replicated_sharding(self._mesh)
        )

    def __call__(
        self,
        values: Float[np.ndarray, "B C L"],
        target_mask: Bool[np.ndarray, "B C L"],
        start_times: Float[np.ndarray, "B 2"] | None = None,
    ) -> Float[np.ndarray, "B C L"]:
        """Fill the requested samples.

        A patch is predicted only while it is hidden, and the samples next to a gap are the most
        informative. So each segment is first shifted by at most half a patch, to align the edges
        of its gaps with patch boundaries.

        Args:
            values: Normalized segments, with NaN for unknown samples.
            target_mask: The samples to predict.
            start_times: As `NormalizedDataset.get_start_times` returns them.

        Returns:
            A copy of `values` with predictions where `target_mask` is true.
        """
        shifts = self._compute_alignment_shifts(values, target_mask)
        if start_times is not None:
            start_times = start_times + np.outer(shifts / self._sample_rate_hz, [1, 0])
        filled = self._predict_in_two_passes(
            _shift_samples(values, shifts, np.nan),
            _shift_samples(target_mask, shifts, False),
            start_times,
        )
        return np.where(target_mask, _shift_samples(filled, -shifts, np.nan), values)

    def _compute_alignment_shifts(
        self, values: Float[np.ndarray, "B C L"], target_mask: Bool[np.ndarray, "B C L"]
    ) -> Int[np.ndarray, " B"]:
        """Return the shift that aligns the most gap edges, or 0 if it would drop a target."""
        patch_length = self._grid.patch
        length = values.shape[-1]
        observed = ~np.isnan(values)
        is_gap_start = target_mask[..., 1:] & observed[..., :-1]
        is_gap_end = target_mask[..., :-1] & observed[..., 1:]
        edge_counts = np.pad((is_gap_start | is_gap_end).sum(1), ((0, 0), (1, 0)))
        edge_counts_by_phase = edge_counts.reshape(len(values), -1, patch_length).sum(1)
        half_patch = patch_length // 2
        shifts = (edge_counts_by_phase.argmax(1) + half_patch) % patch_length - half_patch
        is_shifted_out = (np.arange(length) - shifts[:, None, None]) // length != 0
        shifts[(target_mask & is_shifted_out).any((1, 2))] = 0
        return shifts

    def _predict_in_two_passes(
        self,
        values: Float[np.ndarray, "B C L"],
        target_mask: Bool[np.ndarray, "B C L"],
        start_times: np.ndarray | None,
    ) -> Float[np.ndarray, "B C L"]:
        """Hide half of the partly observed patches in each pass, with the others as context."""
        grid = self._grid
        is_token = grid.compute_token_mask(values)
        has_target = grid.to_patches(target_mask).max(-1)
        is_partial = has_target & is_token & grid.to_patches(~np.isnan(values)).any(-1)
        is_odd = is_partial.cumsum(1) % 2 == 1
        passes = (
            (is_partial & ~is_odd, has_target.any(1)),
            (is_partial & is_odd, is_partial.sum(1) > 1),
        )
        sums = np.zeros(values.shape, np.float32)
        counts = np.zeros(values.shape, np.float32)
        for is_context, segment_mask in passes:
            scored = (has_target & ~is_context)[segment_mask]
            predicted = self.predict_patches(
                values[segment_mask],
                is_token[segment_mask] & ~scored,
                scored,
                None if start_times is None else start_times[segment_mask],
            )
            sums[segment_mask] += np.nan_to_num(predicted)
            counts[segment_mask] += ~np.isnan(predicted)
        return np.where(target_mask, sums / np.maximum(counts, 1), values)

    def predict_patches(
        self,
        values: Float[np.ndarray, "B C L"],
        visible: Bool[np.ndarray, "B T"],
        scored: Bool[np.ndarray, "B T"],
        start_times: Float[np.ndarray, "B 2"] | None,
    ) -> Float[np.ndarray, "B C L"]:
        """Predict whole patches from other patches.

        Args:
            values: Normalized segments, with NaN for unknown samples.
            visible: The patches that the encoder sees.
            scored: The patches to predict.
            start_times: As `NormalizedDataset.get_start_times` returns them.

        Returns:
            The predictions within the `scored` patches, and NaN elsewhere.
        """
        segment_count = len(values)
        if not segment_count:
            return values
        grid = self._grid
        pack_count = count_batch_shards(self._mesh)
        segments_per_pack = max(1, _POSITIONS_PER_PACK // grid.positions)
        full_length = segments_per_pack * grid.positions
        small_length = full_length // _SMALL_BUCKET_DIVISOR
        clock = compute_clock_inputs(start_times, segment_count, self._clock_seconds)
        batch_size = pack_count * segments_per_pack
        padded_count = -(-segment_count // batch_size) * batch_size

        batch_outputs = []
        scored_counts = []
        for padded_indices in np.arange(padded_count).reshape(-1, pack_count, segments_per_pack):
            indices = padded_indices % segment_count
            is_segment = (padded_indices < segment_count)[..., None]
            token_masks = self._make_token_masks(
                visible[indices] & is_segment, scored[indices] & is_segment
            )
            pack_counts = token_masks["scored"].sum((1, 2))
            packed_lengths = dict.fromkeys(token_masks, full_length)
            if pack_counts.max() < small_length:
                packed_lengths["scored"] = small_length
            batch = make_batch(
                values[indices],
                token_masks,
                packed_lengths,
                clock=None if clock is None else clock[indices],
            )
            batch = shard_batch(self._mesh, batch, pack_count)
            batch_outputs.append(self._reconstruct_packs(self._variables, batch))
            scored_counts.extend(pack_counts)

        packs = (pack for outputs in jax.device_get(batch_outputs) for pack in outputs)
        predicted = np.full((*scored.shape, grid.size), np.nan, np.float32)
        predicted[scored] = np.concatenate(
            [pack[:count] for pack, count in zip(packs, scored_counts, strict=True)]
        )
        return grid.from_patches(predicted)


class Reconstruction(NamedTuple):
    """One segment and the predictions of its hidden patches, in physical units.

    Attributes:
        channels: The name of each channel, with its unit.
        is_log_scaled: Whether the model predicts each channel on a log scale.
        hours: The time of each sample, from the start of the segment.
        observed: The segment, with NaN for missing samples.
        predicted: The predictions, with NaN outside the hidden patches.
    """

    channels: list[str]
    is_log_scaled: list[bool]
    hours: Float[np.ndarray, " L"]
    observed: Float[np.ndarray, "C L"]
    predicted: Float[np.ndarray, "C L"]


def reconstruct_example(run: Run, dataset: SegmentSource) -> Reconstruction:
    """Mask and reconstruct one segment of the validation subjects of `run` in `dataset`.

    The segment and mask are selected for being well observed and evenly hidden, never for the
    reconstruction error.
    """
    objective = run.functions.objective
    grid = objective.encoder.grid
    normalized_dataset = NormalizedDataset(dataset, run.inputs)
    data_config = run.config.data
    split = split_subjects(
        dataset.subjects, data_config.holdout, data_config.validation_share, dataset.path
    )
    validation = SegmentSubset.from_subjects(dataset.subjects, split.validation)
    sample = sample_eval_batch(validation, "single", _CANDIDATE_SEGMENT_COUNT)
    candidates = sample.segment_indices.repeat(_MASKS_PER_CANDIDATE)
    batch_indices = BatchIndices(candidates, fold_in(0, np.arange(len(candidates))))
    token_masks = select_token_masks(objective, normalized_dataset, batch_indices).selected
    visible = token_masks["visible"]
    scored = token_masks["scored"]

    shape_by_band = (len(candidates), grid.bands, -1)
    visible_counts = visible.reshape(shape_by_band).sum(2)
    scored_counts = scored.reshape(shape_by_band).sum(2)
    best = [np.minimum(visible_counts, scored_counts).sum(1).argmax()]
    segment_indices = candidates[best]
    predicted = Imputer(run).predict_patches(
        normalized_dataset.read_segments(segment_indices),
        visible[best],
        scored[best],
        normalized_dataset.get_start_times(segment_indices),
    )

    stored = dataset.read_segments(segment_indices)
    normalization = run.inputs.normalisation
    return Reconstruction(
        channels=[_format_channel(channel) for channel in run.inputs.channels],
        is_log_scaled=normalization.log,
        hours=np.arange(grid.samples) / run.inputs.preprocessing.rate_hz / 3600,
        observed=reorder_channels(stored, normalized_dataset.channel_indices, np.nan)[0],
        predicted=normalization.denormalize_values(predicted)[0],
    )


def _format_channel(channel: dict[str, str]) -> str:
    return f"{channel['name']} ({channel['unit']})" if channel["unit"] else channel["name"]
