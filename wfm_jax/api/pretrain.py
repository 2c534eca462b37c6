"""`wfm pretrain`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from wfm_jax.core.names import parse_name_list
from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.data.mixture import open_segment_source
from wfm_jax.evaluation.online_probe import make_online_probe
from wfm_jax.recipes import load_training_config
from wfm_jax.training.pretraining import run_pretraining


def pretrain(
    recipe: PathLike,
    data: PathLike,
    out: PathLike,
    holdout: int | str | None = None,
    branch_from: PathLike | None = None,
    probe: Sequence[str] | str = (),
    profile: bool = False,
    set: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Pretrain a model, or resume its training.

    Args:
        recipe: A recipe's name, or the path of a Python file with a `get_config()`.
        data: The directory of a dataset or a mixture.
        out: The run directory. If it holds a checkpoint, training resumes from it.
        holdout: The fold of subjects to hold out, or -1 for none. `each` trains one run for each
            fold, in `out/foldN`. By default it is the config's `data.holdout`.
        branch_from: Another run of the same config at a different length. The new run starts from
            its last checkpoint before the cooldown.
        probe: The names of labels to score with a linear probe at each evaluation.
        profile: Whether to write a profiler trace of a few steps to `out/profile`.
        set: Overrides of config keys, such as `{"train.steps": 5000}`.

    Returns:
        The last record of `metrics.jsonl`, with the run's path under `run`. With `holdout="each"`,
        a list of those under `runs`.
    """
    label_names = parse_name_list(probe)
    make_monitor = partial(make_online_probe, label_names=label_names) if label_names else None
    return run_pretraining(
        load_training_config(recipe, set),
        open_segment_source(data),
        to_path(out),
        holdout=holdout,
        parent_directory=None if branch_from is None else to_path(branch_from),
        profile=profile,
        make_monitor=make_monitor,
    )
