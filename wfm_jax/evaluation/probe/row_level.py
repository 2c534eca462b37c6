"""Whether a probe of a dataset has a row for each subject, segment or patch."""

from collections.abc import Sequence

from wfm_jax.core.errors import InputError
from wfm_jax.core.names import resolve_name
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.labels.events import list_event_columns
from wfm_jax.evaluation.targets import find_timed_labels


def resolve_dataset_labels(dataset: Dataset, names: Sequence[str]) -> list[str]:
    """Return `names` as the event columns or the labels of `dataset` spell them."""
    label_names = dict.fromkeys([*list_event_columns(dataset.path), *dataset.list_label_names()])
    return [resolve_name(name, list(label_names), "label", dataset.path) for name in names]


def select_row_level(dataset: Dataset, label_names: Sequence[str], requested: str | None) -> str:
    """Return the `requested` level, or else the coarsest at which `dataset` has all `label_names`.

    Raises:
        InputError: If one of the labels is not available at that level.
    """
    event_columns = list_event_columns(dataset.path)
    stored_labels = dataset.list_label_names()
    if event_columns:
        label_names = resolve_dataset_labels(dataset, label_names)
    patch_only = [
        name for name in label_names if name in event_columns and name not in stored_labels
    ]
    timed = find_timed_labels(dataset, [name for name in label_names if name not in patch_only])

    if requested:
        level = requested
    elif patch_only:
        level = "patch"
    elif timed:
        level = "segment"
    else:
        level = "subject"

    if level == "subject":
        unavailable = patch_only + timed
        reason = "changes over time, so it belongs to segments or patches"
    elif level == "segment":
        unavailable = patch_only
        reason = "never covers 80% of a segment, so it belongs to patches"
    else:
        unavailable = [name for name in timed if name not in event_columns]
        reason = (
            "is stored only for whole segments. Patches take intervals of text, or in waveform "
            "segments of 2 minutes or more, of text or codes"
        )
    if unavailable:
        raise InputError(f"{dataset.path}: '{unavailable[0]}' {reason}. Drop --per {level}.")
    return level
