"""The plan of a study: the order of its runs, which branch from which, and their estimated cost."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from wfm_jax.core.config import flatten_config
from wfm_jax.core.hashing import compute_digest
from wfm_jax.core.schema import RunConfig
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.scaling.study.grid import GridPoint, make_run_name
from wfm_jax.training.manifest import RunManifest
from wfm_jax.training.metadata import make_run_manifest
from wfm_jax.training.resume import get_resume_signature
from wfm_jax.training.setup import TrainingSetup, prepare_training

_MATMUL_EFFICIENCY = 0.35  # a training step's FLOP/s, relative to a single large matmul's
_TIMED_STEPS = 6
_TIMED_MATMULS = 4


@dataclass
class PlannedRun:
    """One run of a study, before training.

    Attributes:
        name: The name of its directory.
        point: Its config overrides.
        setup: Its config, data and training functions.
        manifest: The content of its `run.json`.
        parent: The longer run from whose checkpoint it branches, if any.
        branch_steps: The steps at which other runs branch from this one.
    """

    name: str
    point: GridPoint
    setup: TrainingSetup
    manifest: RunManifest
    parent: PlannedRun | None = None
    branch_steps: list[int] = field(default_factory=list)

    @property
    def group_name(self) -> str:
        """The name of the parent run, or this run's name if it has no parent."""
        return (self.parent or self).name

    @property
    def start_step(self) -> int:
        """The last step at which this run and its parent are identical, or 0 with no parent."""
        if self.parent is None:
            return 0
        schedule = self.setup.schedule
        parent_schedule = self.parent.setup.schedule
        return min(schedule.cooldown_start, parent_schedule.cooldown_start, schedule.steps - 1)

    @property
    def steps_to_train(self) -> int:
        """The number of steps after `start_step`."""
        return self.setup.schedule.steps - self.start_step

    @property
    def flops_per_step(self) -> float:
        """The estimated FLOPs of one training step."""
        return self.setup.step_cost.flops

    @property
    def flops_to_spend(self) -> float:
        """The estimated FLOPs of the steps after `start_step`."""
        return self.steps_to_train * self.flops_per_step


def plan_runs(
    base_config: RunConfig,
    points: Sequence[GridPoint],
    dataset: SegmentSource,
    learning_rates: Mapping[str, float] | None = None,
) -> list[PlannedRun]:
    """Plan one run per grid point.

    Runs that differ only in length form a group, in which the others branch from the longest.

    Args:
        base_config: The config that each point overrides.
        points: The overrides of each run. Duplicates are planned once.
        dataset: The training data.
        learning_rates: If given, `train.lr` for the runs of each objective.

    Returns:
        The runs in execution order: group by group, each with its longest run first.
    """
    config_keys = flatten_config(base_config.to_json())
    groups: dict[str, dict[str, PlannedRun]] = defaultdict(dict)
    for point in points:
        config = base_config.apply_overrides(point)
        if learning_rates:
            config = config.apply_overrides({"train.lr": learning_rates[config.objective]})
        setup = prepare_training(config, dataset)
        run = PlannedRun(make_run_name(point, config_keys), point, setup, make_run_manifest(setup))
        groups[compute_digest(get_resume_signature(run.manifest))].setdefault(run.name, run)

    ordered_runs = []
    for group in groups.values():
        parent, *branches = sorted(group.values(), key=lambda run: -run.setup.schedule.steps)
        for branch in branches:
            branch.parent = parent
            if branch.start_step:
                parent.branch_steps.append(branch.start_step)
            else:
                branch.parent = None
        ordered_runs += [parent, *branches]
    return ordered_runs


def estimate_study_cost(runs: Sequence[PlannedRun]) -> dict[str, Any]:
    """Return the result of `wfm study --dry-run`: each of `runs` with its cost, and the totals."""
    rows: list[dict[str, Any]] = [
        {
            "run": run.name,
            "params": run.manifest.metadata.params,
            "people": run.manifest.metadata.people,
            "steps": run.setup.schedule.steps,
            "flops": run.setup.schedule.steps * run.flops_per_step,
            "flops_to_spend": run.flops_to_spend,
            "seconds": seconds,
        }
        for run, seconds in zip(runs, _estimate_seconds(runs), strict=True)
    ]
    totals = {key: sum(row[key] for row in rows) for key in ("flops", "flops_to_spend", "seconds")}
    warning = "`seconds` excludes scoring, and the compilation of each distinct model shape."
    return {"runs": rows, **totals, "warnings": [warning]}


def _estimate_seconds(runs: Sequence[PlannedRun]) -> list[float]:
    """Time steps of the cheapest run, and convert other runs' extra FLOPs at a matmul's speed."""
    cheapest = min(runs, key=lambda run: run.flops_per_step)
    base_seconds = _measure_step_seconds(cheapest.setup)
    flops_per_second = _MATMUL_EFFICIENCY * _measure_matmul_speed() * cheapest.setup.mesh.size
    estimates = []
    for run in runs:
        extra_seconds = (run.flops_per_step - cheapest.flops_per_step) / flops_per_second
        estimates.append(run.steps_to_train * (base_seconds + extra_seconds))
    return estimates


def _measure_step_seconds(setup: TrainingSetup) -> float:
    """Return the median duration of a training step, which excludes the first one's compilation."""
    functions = setup.functions
    state = functions.create_state(np.uint32(0))
    host_batch = setup.load_host_batch(0)
    token_counts = jax.device_get(setup.packer.all_gather(host_batch.token_counts))
    batch = setup.packer.pack_batch(host_batch, token_counts)
    durations = []
    for _ in range(_TIMED_STEPS):
        start_time = time.perf_counter()
        outputs = functions.train_step(state, batch, functions.get_learning_rates(0))
        state, _ = jax.block_until_ready(outputs)
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations))


def _measure_matmul_speed() -> float:
    """Return the FLOP/s of a large square matmul on the default device."""
    size, dtype = (1024, "float32") if jax.default_backend() == "cpu" else (8192, "bfloat16")
    matrix = jnp.ones((size, size), dtype)
    durations = []
    for _ in range(_TIMED_MATMULS):
        start_time = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)
