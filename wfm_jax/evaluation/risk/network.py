"""The transformer over sliding windows of days: its batches, training and predictions.

M counts days over all subjects, N subjects, F features of a day and K outcomes.
"""

from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from wfm_jax.core.hashing import fold_in, hash64, uniform
from wfm_jax.data.prefetch import prefetch_batches
from wfm_jax.evaluation.risk.config import RiskConfig
from wfm_jax.evaluation.survival.harrell import compute_harrell_c
from wfm_jax.models.day_transformer import DayTransformer
from wfm_jax.models.encoder import Batch
from wfm_jax.models.patches import PatchGrid
from wfm_jax.models.transformer import TransformerConfig
from wfm_jax.objectives.base import Tree
from wfm_jax.objectives.cox import Cox
from wfm_jax.training.devices.kernels import select_kernels
from wfm_jax.training.devices.sharding import (
    DATA_PARALLEL,
    count_batch_shards,
    make_mesh,
    shard_batch,
)
from wfm_jax.training.early_stopping import find_best_step
from wfm_jax.training.loop import LoopIntervals, StepCounters, StepInput, run_training_loop
from wfm_jax.training.optimizer import Optimizer, WarmupStableDecaySchedule
from wfm_jax.training.storage.metrics import MetricsLog
from wfm_jax.training.train_step import get_train_functions

FAST_WINDOW_COUNT = 2
"""The number of windows per subject for validation and for the baseline hazard."""

_VALIDATION_SPLIT_COUNT = 6
_MAX_PREDICTION_BATCH = 4096
_FULL_DROPOUT_FEATURES = 64  # Fewer features are less redundant, so the dropout rate scales down.
_HEAD_DIMENSION = 32
_WARMUP_STEPS = 10
_COOLDOWN_FRACTION = 0.2


class RiskInputs(NamedTuple):
    """The arrays that the network reads.

    Attributes:
        days: The day vectors, sorted by subject and time.
        first_day: The index in `days` of each subject's first day.
        day_counts: The number of days of each subject.
        targets: Each subject's `Batch.targets`, in the layout of the `Cox` objective.
    """

    days: Float[np.ndarray, "M F"]
    first_day: Int[np.ndarray, " N"]
    day_counts: Int[np.ndarray, " N"]
    targets: Float[np.ndarray, "N T"]


class RiskNetwork:
    """Trains the day transformer on `inputs`, and applies it.

    Args:
        config: The hyperparameters.
        inputs: The days and targets of all subjects.
        outcome_count: The number of outcomes.
        level_count: An upper bound on the `levels` of `rank_outcomes`. Only training needs it.
    """

    def __init__(
        self, config: RiskConfig, inputs: RiskInputs, outcome_count: int, level_count: int = 1
    ) -> None:
        self._config = config
        self._inputs = inputs
        self._outcome_count = outcome_count
        self._window_counts = np.maximum(inputs.day_counts - config.days + 1, 1)

        mesh = make_mesh(DATA_PARALLEL, jax.local_devices())
        feature_count = inputs.days.shape[1]
        grid = PatchGrid(feature_count, config.days, 1, height=feature_count)
        head_count = max(1, config.width // _HEAD_DIMENSION)
        transformer_config = TransformerConfig(config.width, config.depth, head_count)
        dropout_rate = config.dropout * min(1, feature_count / _FULL_DROPOUT_FEATURES)
        encoder = DayTransformer(grid, select_kernels(mesh), transformer_config, dropout_rate)
        objective = Cox(
            encoder,
            measures=inputs.targets.shape[1],
            outcomes=outcome_count,
            levels=level_count,
            damping=config.damping,
            ties=config.ties,
        )
        optimizer = Optimizer(config.weight_decay)
        self._functions = get_train_functions(objective, optimizer, mesh)

    def train_member(
        self, subjects: Int[np.ndarray, " n"], member: int
    ) -> tuple[Tree, dict[str, Any]]:
        """Train the ensemble's `member`, which validates on its own sixth of `subjects`.

        Returns:
            The parameters at the best step, and that step's `step`, `val_loss` and `val_c`.
        """
        config = self._config
        training_subjects, validation_subjects = self._split_subjects(subjects, member)
        validation_ranks = self._get_outcome_ranks(validation_subjects)
        metrics_log = MetricsLog()
        latest: dict[str, Any] = {}
        best: dict[str, Any] = {}

        def evaluate_state(state: Any) -> dict[str, float]:
            scores = self.predict_scores(state["params"], validation_subjects, FAST_WINDOW_COUNT)
            latest["scores"] = scores
            loss = self._functions.compute_loss({"scores": scores, "ranks": validation_ranks})
            return {"val_loss": float(loss)}

        def keep_best_state(state: Any, counters: StepCounters) -> None:
            if not config.patience or counters.step == find_best_step(metrics_log.records):
                best["params"] = jax.tree.map(np.array, state["params"])
                best["record"] = metrics_log.records[-1]
                best["scores"] = latest["scores"]

        seed = config.seed + member
        intervals = LoopIntervals(eval_every=config.eval_every, patience=config.patience)
        schedule = WarmupStableDecaySchedule(
            config.lr, _WARMUP_STEPS, config.steps, _COOLDOWN_FRACTION
        )
        state = self._functions.create_state(np.uint32(seed))
        with closing(self._iterate_step_inputs(training_subjects, seed)) as step_inputs:
            run_training_loop(
                self._functions,
                state,
                step_inputs,
                schedule,
                intervals,
                evaluate=evaluate_state,
                save=keep_best_state,
                log=metrics_log,
            )
        summary = {
            "step": best["record"]["step"],
            "val_loss": best["record"]["val_loss"],
            "val_c": _compute_mean_concordance(best["scores"][:, -1], validation_ranks),
        }
        return best["params"], summary

    def predict_scores(
        self, params: Tree, subjects: Int[np.ndarray, " n"], max_windows: int | None = None
    ) -> Float[np.ndarray, "n heads K"]:
        """Return the log hazards of `subjects` under `params`, averaged over their windows.

        With `max_windows`, only that many evenly spaced windows of each subject are used.
        """
        window_counts = self._window_counts[subjects]
        used_counts = window_counts.clip(max=max_windows)
        state = {"params": params, "buffers": {}, "teacher": {}}
        batch_size = min(_MAX_PREDICTION_BATCH, _round_up_batch_size(len(subjects)))
        total = np.zeros(0, np.float32)
        for position in range(used_counts.max()):
            remaining = np.flatnonzero(used_counts > position)
            for rows in np.split(remaining, range(batch_size, len(remaining), batch_size)):
                last_window = window_counts[rows] - 1
                window = position * last_window // np.maximum(used_counts[rows] - 1, 1)
                batch = self._make_batch(subjects[rows], window, batch_size)
                scores = np.asarray(self._functions.eval_step(state, batch)["scores"])
                if not total.size:
                    total = np.zeros((len(subjects), *scores.shape[1:]), np.float32)
                total[rows] += scores[: len(rows)]
        return total / used_counts[:, None, None].astype(np.float32)

    def _get_outcome_ranks(self, subjects: np.ndarray) -> Float[np.ndarray, "n K"]:
        return self._inputs.targets[subjects, : self._outcome_count]

    def _split_subjects(self, subjects: np.ndarray, member: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the training and validation subjects of `member`, stratified by event count."""
        event_counts = (self._get_outcome_ranks(subjects).astype(np.int32) & 1).sum(1)
        random_keys = fold_in(hash64("risk split", self._config.seed), subjects)
        split_index = np.lexsort([random_keys, event_counts]).argsort() % _VALIDATION_SPLIT_COUNT
        validation_mask = split_index == member % _VALIDATION_SPLIT_COUNT
        return subjects[~validation_mask], subjects[validation_mask]

    def _iterate_step_inputs(self, subjects: np.ndarray, seed: int) -> Generator[StepInput]:
        """Yield batches with at most one window per subject, so that no risk set has one twice."""
        batch_size = min(self._config.batch, _round_up_batch_size(len(subjects)))

        def sample_batch(step: int) -> Batch:
            subject_keys = fold_in(hash64("risk", seed, step), subjects)
            sampled = np.argsort(subject_keys)[:batch_size]
            batch_subjects = subjects[sampled]
            random_keys = fold_in(subject_keys[sampled], 0)
            window_fraction = uniform(random_keys, "window", 1)[:, 0]
            window = (window_fraction * self._window_counts[batch_subjects]).astype(int)
            dropout_keys = random_keys.astype(np.uint32)
            return self._make_batch(batch_subjects, window, batch_size, dropout_keys)

        with prefetch_batches(sample_batch, 0, self._config.steps) as batches:
            for batch in batches:
                yield StepInput(batch)

    def _make_batch(
        self,
        subjects: np.ndarray,
        window: np.ndarray,
        batch_size: int,
        random_keys: np.ndarray | None = None,
    ) -> Batch:
        """Return each subject's `window`, padded to `batch_size` with rows in no risk set."""
        inputs = self._inputs
        mesh = self._functions.mesh
        shard_count = count_batch_shards(mesh)
        batch_size = _round_up(batch_size, shard_count)
        example_mask = np.arange(batch_size) < len(subjects)
        subjects = np.resize(subjects, batch_size)
        window = np.resize(window, batch_size)
        if random_keys is not None:
            random_keys = np.resize(random_keys, batch_size)

        day = window[:, None] + np.arange(self._config.days)
        day_indices = inputs.first_day[subjects, None] + day
        values = inputs.days.take(day_indices, 0, mode="clip").swapaxes(1, 2)
        day_mask = day < inputs.day_counts[subjects, None]
        arrays = {
            "values": values,
            "observed": np.broadcast_to(day_mask[:, None], values.shape),
            "subject": subjects.astype(np.int32),
            "targets": inputs.targets[subjects] * example_mask[:, None],
            "keys": random_keys,
        }
        arrays = jax.tree.map(
            lambda array: array.reshape(shard_count, -1, *array.shape[1:]), arrays
        )
        return shard_batch(mesh, Batch(tokens={}, **arrays), shard_count)


def _compute_mean_concordance(
    scores: Float[np.ndarray, "n K"], ranks: Float[np.ndarray, "n K"]
) -> float:
    """Return Harrell's C, averaged over outcomes by event count. `ranks` stand in for the times."""
    event = ranks % 2 == 1
    concordances = [
        compute_harrell_c(scores[:, k], ranks[:, k], event[:, k]) for k in range(ranks.shape[1])
    ]
    weights = event.sum(0) * np.isfinite(concordances)
    if not weights.any():
        return np.nan
    return float(np.nan_to_num(concordances) @ weights / weights.sum())


def _round_up_batch_size(subject_count: int) -> int:
    """Round `subject_count` up coarsely, so that folds of similar size share a compiled program."""
    return _round_up(subject_count, 2 ** max(6, subject_count.bit_length() - 2))


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
