"""The imputation benchmark: a model and the baselines predict the same gaps, batch by batch."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from wfm_jax.core.hashing import fold_in, hash64
from wfm_jax.core.logging import make_progress_bar
from wfm_jax.core.thread_pool import map_in_threads
from wfm_jax.data.model_inputs import NormalizedDataset, reorder_channels
from wfm_jax.data.normalization import Normalization
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.evaluation.bootstrap import draw_multinomial_weights
from wfm_jax.evaluation.imputation import baselines, openmhc
from wfm_jax.evaluation.imputation.metrics import (
    ErrorSums,
    compute_scenario_rows,
    compute_skill,
    make_method_rows,
)
from wfm_jax.evaluation.imputation.scenarios import (
    GapMasks,
    RandomKeys,
    Scenario,
    mask_context_dropout,
)

type ImputeFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], Float[np.ndarray, "B C L"]]
"""As `Imputer`: maps visible z-scores, a mask of the targets and start times to filled values."""

BATCH_SAMPLES = 2**20
_PROFILE_BINS = 1440  # a segment's daily profile can be this long, however short the segment
_BOOTSTRAP_COUNT = 1000


def compute_segment_keys(
    dataset: SegmentSource, segment_indices: Int[np.ndarray, " B"], seed: int
) -> RandomKeys:
    """Return random keys from `seed` and the content of each of `segment_indices` in `dataset`.

    A segment therefore has the same gaps in any dataset.
    """
    return fold_in(dataset.read_index_column("content", segment_indices).to_numpy(), seed)


class ImputationBenchmark:
    """Accumulates imputation errors, possibly of several models on disjoint subjects.

    Args:
        scenarios: The masking scenarios.
        drop_fractions: The fractions of the context to remove. Each scenario is scored at each.
        subject_count: The number of scored subjects.
        channel_count: The number of the model's channels.
    """

    def __init__(
        self,
        scenarios: Sequence[Scenario],
        drop_fractions: Sequence[float],
        subject_count: int,
        channel_count: int,
    ) -> None:
        self._scenarios = scenarios
        self._drop_fractions = drop_fractions
        self._subject_count = subject_count
        self._errors = {
            case: ErrorSums(subject_count, channel_count)
            for case in product(drop_fractions, range(len(scenarios)))
        }

    def score_segments(
        self,
        impute: ImputeFunction,
        normalized_dataset: NormalizedDataset,
        segment_indices: Int[np.ndarray, " N"],
        subject_indices: Int[np.ndarray, " N"],
        draw_count: int,
        seed: int,
        parallel: bool = False,
    ) -> None:
        """Add the errors of a model and the baselines on some segments, in every scenario.

        Args:
            impute: The model.
            normalized_dataset: The dataset, with the model's channels and normalization.
            segment_indices: The segments to score.
            subject_indices: The subject of each segment, as an index among the scored subjects.
            draw_count: The number of masks for each segment and scenario.
            seed: The random seed of the masks.
            parallel: Whether to run the scenarios in threads. They share no mutable state, so this
                changes no result.
        """

        def score_scenario(batch: _SegmentBatch, segment_keys: RandomKeys, index: int) -> int:
            scenario = self._scenarios[index]
            scenario_salt = hash64(scenario.task, scenario.gap_minutes) >> 1
            for draw in range(draw_count):
                random_keys = fold_in(fold_in(segment_keys, draw), scenario_salt)
                masks = scenario.make_masks(batch.stored_values, random_keys)
                for fraction in self._drop_fractions:
                    hidden = masks.hidden
                    if fraction:
                        dropped = mask_context_dropout(batch.stored_values, random_keys, fraction)
                        hidden = hidden | dropped
                    errors = self._errors[fraction, index]
                    batch.add_errors(impute, GapMasks(hidden, masks.scored), errors)
            return len(segment_keys)

        dataset = normalized_dataset.dataset
        channel_count = len(normalized_dataset.channel_indices)
        batch_size = max(1, BATCH_SAMPLES // (channel_count * max(_PROFILE_BINS, dataset.shape[1])))
        scenario_indices = range(len(self._scenarios))
        total = len(segment_indices) * len(self._scenarios)
        with make_progress_bar(total=total, desc="imputing") as progress:
            for start in range(0, len(segment_indices), batch_size):
                indices = segment_indices[start : start + batch_size]
                subjects = subject_indices[start : start + batch_size]
                batch = _SegmentBatch(normalized_dataset, indices, subjects)
                score = partial(score_scenario, batch, compute_segment_keys(dataset, indices, seed))
                for segment_count in map_in_threads(score, scenario_indices, parallel):
                    progress.update(segment_count)

    def compute_rows(self, channels: Sequence[str]) -> list[dict[str, Any]]:
        """Return the result rows for the named `channels`, with the skill over OpenMHC's tasks."""
        weights = draw_multinomial_weights(self._subject_count, _BOOTSTRAP_COUNT)
        rows = []
        for fraction in self._drop_fractions:
            openmhc_log_ratios = []
            has_openmhc_score = np.zeros(self._subject_count, bool)
            for index, scenario in enumerate(self._scenarios):
                errors = self._errors[fraction, index]
                scenario_rows, log_ratios = compute_scenario_rows(errors, channels, weights)
                case = {"task": scenario.task, "gap": scenario.gap_minutes, "drop": fraction}
                rows += [case | row for row in scenario_rows]
                if scenario.task in openmhc.TASK_NAMES:
                    openmhc_log_ratios.append(log_ratios)
                    has_openmhc_score |= errors.counts.any(1)
            if has_openmhc_score.any():
                skill = compute_skill(np.stack(openmhc_log_ratios, 1))
                skill_rows = make_method_rows("skill", skill, int(has_openmhc_score.sum()))
                case = {"task": "openmhc", "gap": None, "drop": fraction, "channel": "all"}
                rows += [case | row for row in skill_rows]
        return rows


class _SegmentBatch:
    """The segments of one batch, read once for all scenarios.

    Masks are drawn on `stored_values`, which has the dataset's channels, so they do not depend on
    the channels that a model takes.
    """

    def __init__(
        self,
        normalized_dataset: NormalizedDataset,
        segment_indices: Int[np.ndarray, " B"],
        subject_indices: Int[np.ndarray, " B"],
    ) -> None:
        self.stored_values = normalized_dataset.dataset.read_segments(segment_indices)
        self._normalized_values = normalized_dataset.normalize_segments(self.stored_values)
        self._normalization = normalized_dataset.inputs.normalisation
        self._channel_indices = normalized_dataset.channel_indices
        self._subject_indices = subject_indices
        self._start_times = normalized_dataset.get_start_times(segment_indices)
        self._profiles = baselines.compute_daily_profiles(normalized_dataset, segment_indices)

    def add_errors(self, impute: ImputeFunction, masks: GapMasks, errors: ErrorSums) -> None:
        """Add to `errors` those of `impute` and the baselines on the scored samples of `masks`."""
        hidden = reorder_channels(masks.hidden, self._channel_indices, False)
        scored = reorder_channels(masks.scored, self._channel_indices, False)
        used = np.flatnonzero(scored.any((1, 2)))
        if not len(used):
            return
        scored = scored[used]
        visible = np.where(hidden[used], np.nan, self._normalized_values[used])
        filled = impute(visible.copy(), scored, self._start_times[used])
        clip = self._normalization.clip
        for channel in np.flatnonzero(scored.any((0, 2))).tolist():
            rows, times = scored[:, channel].nonzero()
            profile = self._profiles[channel].select_segments(used)
            predictions = np.vstack(
                [
                    filled[rows, channel, times].clip(-clip, clip),
                    baselines.predict_baselines(visible[:, channel], rows, times, profile),
                ]
            )
            segments = used[rows]
            normalized_truth = self._normalized_values[segments, channel, times]
            physical_truth = self.stored_values[segments, self._channel_indices[channel], times]
            errors.add_errors(
                self._subject_indices[segments],
                channel,
                predictions - normalized_truth,
                self._denormalize_channel(predictions, channel) - physical_truth,
            )

    def _denormalize_channel(
        self, predictions: Float[np.ndarray, "variants N"], channel: int
    ) -> Float[np.ndarray, "variants N"]:
        full = self._normalization
        single = Normalization(
            [full.log[channel]], [full.mean[channel]], [full.sd[channel]], full.clip
        )
        return single.denormalize_values(predictions[:, None])[:, 0]
