"""`wfm finetune`."""

from collections.abc import Mapping, Sequence
from typing import Any

from wfm_jax.core.config import flatten_config
from wfm_jax.core.names import parse_name_list
from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.data.dataset import Dataset
from wfm_jax.evaluation.finetune import finetune_run
from wfm_jax.recipes import check_training_keys
from wfm_jax.training.run import Run


def finetune(
    run: PathLike,
    data: PathLike,
    target: str | Sequence[str],
    out: PathLike,
    holdout: int | None = None,
    set: Mapping[str, Any] | None = None,
    classes: str | Sequence[str] = (),
    missing: str | Sequence[str] = (),
) -> dict[str, Any]:
    """Train a run's encoder on one or more labels at once, and score it on the held-out fold.

    The baselines are the same model trained from scratch, and linear probes of the frozen encoder
    and of the features that `probe` compares it with. A repeated call resumes.

    Args:
        run: The pretrained run.
        data: The labeled dataset.
        target: The labels to predict.
        out: The directory of the fine-tuned run. The run from scratch goes in `out/scratch`.
        holdout: The fold to score. Defaults to the one that `run` held out.
        set: Config overrides by dotted key, such as `{"train.steps": 500}`. The model is fixed.
        classes: The numeric labels to treat as class codes.
        missing: The label values that mean missing, as `VALUE` or `NAME=VALUE`.

    Returns:
        The scores under `rows`, as `probe` gives them, and the early-stopping step of both runs
        under `best_step`. Also `run`, `per`, `simulated` and `warnings`.
    """
    parent = Run(run)
    dataset = Dataset(data)
    check_training_keys(flatten_config(set or {}))
    return finetune_run(
        parent,
        dataset,
        to_path(out),
        target_names=parse_name_list(target, dataset.list_label_names()),
        holdout=holdout,
        overrides=set,
        class_labels=parse_name_list(classes),
        missing_codes=parse_name_list(missing),
    )
