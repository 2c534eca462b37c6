"""The training loop. It takes any iterator of batches, and knows no objective by name."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from wfm_jax.core.errors import DivergenceError, PreemptedError
from wfm_jax.core.logging import make_progress_bar
from wfm_jax.models.encoder import Batch
from wfm_jax.training.devices.accelerators import get_peak_flops
from wfm_jax.training.early_stopping import should_stop_early
from wfm_jax.training.optimizer import WarmupStableDecaySchedule
from wfm_jax.training.storage.metrics import MetricRecord, MetricsLog
from wfm_jax.training.train_step import TrainFunctions, TrainState


class StepInput(NamedTuple):
    """One step's batch, and what the input pipeline knows about it."""

    batch: Batch
    token_count: int = 0
    flops: int = 0
    wait_seconds: float = 0.0
    """How long the host waited for the batch to be read."""
    stop_requested: bool = False
    """Whether any host was asked to save and stop."""


@dataclass
class StepCounters:
    """Running totals. Checkpoints hold them, so a resumed run logs what an unbroken one would."""

    step: int = 0
    examples: int = 0
    tokens: int = 0
    flops: int = 0
    unlogged_loss: float = 0.0
    unlogged_steps: int = 0


@dataclass(frozen=True)
class LoopIntervals:
    """When the loop evaluates, logs and saves. It does all three at the last step too."""

    eval_every: int
    log_every: int | None = None
    """Every evaluation is logged as well."""
    save_every: int | None = None
    """With `patience`, every evaluation is saved as well, since it may turn out to be the best."""
    save_steps: tuple[int, ...] = ()
    patience: int = 0
    """The number of evaluations without improvement after which to stop, or 0 never to."""


class ThroughputTimer:
    """Measures throughput over the interval since it was created or last reset."""

    def __init__(self, counters: StepCounters, peak_flops: float | None) -> None:
        self._counters = counters
        self._peak_flops = peak_flops
        self.reset()

    def reset(self) -> None:
        """Start a new interval."""
        self._start_counters = replace(self._counters)
        self._start_time = time.perf_counter()
        self.wait_seconds = 0.0

    def measure_throughput(self) -> dict[str, float]:
        """Return `examples_per_s`, `input_wait` and, if the peak FLOP/s is known, `mfu`."""
        seconds = time.perf_counter() - self._start_time
        metrics = {
            "examples_per_s": (self._counters.examples - self._start_counters.examples) / seconds,
            "input_wait": self.wait_seconds / seconds,
        }
        if self._peak_flops:
            flops = self._counters.flops - self._start_counters.flops
            metrics["mfu"] = flops / seconds / self._peak_flops
        return metrics


def run_training_loop(
    functions: TrainFunctions,
    state: TrainState,
    step_inputs: Iterable[StepInput],
    schedule: WarmupStableDecaySchedule,
    intervals: LoopIntervals,
    *,
    evaluate: Callable[[TrainState], dict[str, float]],
    save: Callable[[TrainState, StepCounters], None],
    log: MetricsLog,
    counters: StepCounters | None = None,
) -> None:
    """Train until `step_inputs` ends, or until early stopping.

    Args:
        functions: The jitted train step, and its mesh.
        state: The initial state. Its buffers are donated to the first step.
        step_inputs: The batch of each remaining step.
        schedule: The learning rate of each step, and the index of the last.
        intervals: When to evaluate, log and save.
        evaluate: Returns the validation metrics of a state, including `val_loss`.
        save: Keeps a state. It must copy the arrays, which the next step overwrites.
        log: Receives the metric records, and holds any earlier ones.
        counters: The totals so far, if the run is resumed.

    Raises:
        DivergenceError: If the loss or the gradient is not finite.
        PreemptedError: After saving, if a step's input asks to stop.
    """
    counters = counters or StepCounters()
    first_step = counters.step + 1
    mesh = functions.mesh
    timer = ThroughputTimer(counters, get_peak_flops(mesh.devices.flat[0].device_kind, mesh.size))
    pending_steps: deque[tuple[StepInput, Any]] = deque()
    progress_bar = make_progress_bar(
        total=schedule.steps, initial=counters.step, disable=jax.process_index() > 0
    )
    with progress_bar:
        for step, step_input in enumerate(step_inputs, first_step):
            learning_rate = schedule(step - 1)
            learning_rates = functions.get_learning_rates(learning_rate)
            state, step_metrics = functions.train_step(state, step_input.batch, learning_rates)
            pending_steps.append((step_input, step_metrics))
            timer.wait_seconds += step_input.wait_seconds

            should_evaluate, should_log, should_save = _get_actions(intervals, step, schedule.steps)
            should_save |= step_input.stop_requested
            # Metrics are fetched one step late, so that the devices never wait for the host.
            max_pending_steps = 0 if should_log or should_save else 1
            while len(pending_steps) > max_pending_steps:
                _update_counters(counters, *pending_steps.popleft())
            if step == first_step:
                progress_bar.unpause()  # Compile time says nothing about the time remaining.
            progress_bar.update()

            if should_log:
                record = _pop_metric_record(counters)
                record |= {"lr": learning_rate, "grad_norm": float(step_metrics["grad_norm"])}
                record |= timer.measure_throughput()
                if should_evaluate:
                    record |= evaluate(state)
                    _check_finite(step, record["val_loss"])
                timer.reset()
                log.add_record(record)
                progress_bar.set_postfix(loss=record["loss"], refresh=False)
            if should_save:
                save(state, counters)
                if should_stop_early(log.records, intervals.patience):
                    return
            if step_input.stop_requested and step < schedule.steps:
                raise PreemptedError(f"Stopped and saved at step {step}. The same command resumes.")


def _get_actions(intervals: LoopIntervals, step: int, last_step: int) -> tuple[bool, bool, bool]:
    """Return whether to evaluate, to log and to save after `step`."""

    def is_due(interval: int | None) -> bool:
        return step == last_step or (interval is not None and step % interval == 0)

    should_evaluate = is_due(intervals.eval_every)
    should_log = should_evaluate or is_due(intervals.log_every)
    may_be_best = should_evaluate and intervals.patience > 0
    should_save = may_be_best or is_due(intervals.save_every) or step in intervals.save_steps
    return should_evaluate, should_log, should_save


def _update_counters(counters: StepCounters, step_input: StepInput, step_metrics: Any) -> None:
    step_metrics = jax.device_get(step_metrics)
    counters.step += 1
    _check_finite(counters.step, step_metrics["loss"], step_metrics["grad_norm"])
    counters.examples += step_input.batch.subject.size
    counters.tokens += step_input.token_count
    counters.flops += step_input.flops
    counters.unlogged_loss += float(step_metrics["loss"])
    counters.unlogged_steps += 1


def _check_finite(step: int, *values: float) -> None:
    if not all(map(math.isfinite, values)):
        raise DivergenceError(
            f"The loss or its gradient is not finite at step {step}. The last good checkpoint is "
            "kept. Start a new run with a lower train.lr."
        )


def _pop_metric_record(counters: StepCounters) -> MetricRecord:
    """Return the totals and the mean loss since the last record, and reset that mean."""
    record = {
        "step": counters.step,
        "loss": counters.unlogged_loss / counters.unlogged_steps,
        "examples": counters.examples,
        "tokens": counters.tokens,
        "flops": counters.flops,
    }
    counters.unlogged_loss = 0.0
    counters.unlogged_steps = 0
    return record
