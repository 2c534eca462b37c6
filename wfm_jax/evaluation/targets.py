"""Label columns as prediction targets, with checks for miscoded labels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.names import find_name, resolve_name
from wfm_jax.data.labels.subject_labels import parse_label_column
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.evaluation.one_hot import encode_one_hot, is_numeric
from wfm_jax.readers.tables.table import Table

_LABELS_SOURCE = "The labels"  # Stands for a file name in messages.
_MAX_CLASSES = 50

# A regression target with few distinct integers, each of them frequent, may hold class codes.
_MAX_CLASS_CODES = 20
_MIN_ROWS_PER_CODE = 5

# A column that is nearly binary, with a few other integers, may hold codes for "unknown".
_MAX_NEARLY_BINARY_VALUES = 6
_MIN_BINARY_FRACTION = 0.8


@dataclass(frozen=True)
class Target:
    """A label to predict, with one row for each subject, segment or patch.

    Attributes:
        name: The name of the label column.
        y: One column of values for regression, one column of 0 and 1 for two classes, and otherwise
            one indicator column for each class.
        label_mask: Whether each row has a label.
        classes: The class names. Empty for regression.
    """

    name: str
    y: Float[np.ndarray, "N K"]
    label_mask: Bool[np.ndarray, " N"]
    classes: list[str]

    @property
    def masked_values(self) -> Float[np.ndarray, "N K"]:
        """`y`, with NaN in the rows that have no label."""
        return np.where(self.label_mask[:, None], self.y, np.nan)

    @property
    def class_masks(self) -> Bool[np.ndarray, "classes N"]:
        """For each class, whether each row is labeled with it."""
        masks = self.y.T[: len(self.classes)] > 0
        if len(self.classes) == 2:
            masks = np.vstack([~masks, masks])
        return masks & self.label_mask

    @property
    def primary_metric(self) -> str:
        """The metric that is reported where there is room for only one."""
        return "auroc" if self.classes else "mae"

    def select_rows(self, rows: np.ndarray) -> Target:
        """Return the target of `rows`, which are indices or a mask."""
        return Target(self.name, self.y[rows], self.label_mask[rows], self.classes)


def get_label_column(labels: pd.DataFrame, name: str, source: object = _LABELS_SOURCE) -> pd.Series:
    """Return the column of `labels` that matches `name`, or raise InputError naming `source`."""
    return labels[resolve_name(name, list(labels), "label", source)]


def match_label_conditions(
    labels: pd.DataFrame, conditions: Sequence[str]
) -> Bool[np.ndarray, " N"]:
    """Return whether each row of `labels` meets all `conditions`, such as `age>=40`."""
    return _to_table(labels).match_conditions(conditions)


def recode_labels(
    labels: pd.DataFrame, missing: Sequence[str], classes: Sequence[str]
) -> pd.DataFrame:
    """Return `labels` with the `missing` codes masked, and the columns in `classes` as text."""
    table = _to_table(labels).mask_missing_codes(missing)
    masked_names = table.frame.columns[table.frame.count() < labels.count()]
    columns = {name: parse_label_column(table, name) for name in masked_names}
    for name in classes:
        columns[str(table.get_column(name).name)] = table.get_text(name)
    return table.frame.assign(**columns).set_axis(labels.index)


def _to_table(labels: pd.DataFrame) -> Table:
    return Table(_LABELS_SOURCE, labels.reset_index(drop=True))


def find_timed_labels(dataset: SegmentSource, names: Sequence[str]) -> list[str]:
    """Return the labels among `names` that vary over time in `dataset`, and so are per segment."""
    label_names = dataset.list_label_names()
    if not label_names:
        return []
    timed_labels = dataset.read_timed_labels()
    resolved = [resolve_name(name, label_names, "label", dataset.path) for name in names]
    return [name for name in resolved if name in timed_labels]


def resolve_label_names(
    labels: pd.DataFrame, names: Sequence[str], source: object = _LABELS_SOURCE
) -> list[str]:
    """Return the distinct `names` as `labels` spells them, or raise InputError naming `source`."""
    resolved = (str(get_label_column(labels, name, source).name) for name in names)
    return list(dict.fromkeys(resolved))


def resolve_target_names(
    dataset: SegmentSource, labels: pd.DataFrame, names: Sequence[str]
) -> list[str]:
    """Return the distinct `names` as `labels` spells them.

    Raises:
        InputError: If a name is not a label, or is also an input channel of `dataset`.
    """
    channel_names = [channel["name"] for channel in dataset.channels]
    target_names = resolve_label_names(labels, names, dataset.path)
    for name in target_names:
        if find_name(name, channel_names):
            raise InputError(
                f"Target '{name}' is also a channel of {dataset.path}, so it would leak into the "
                "model's input. Ingest again without it, using --channels."
            )
    return target_names


def group_targets_by_level(
    dataset: SegmentSource, names: Sequence[str]
) -> dict[bool, list[Target]]:
    """Return the targets for the labels `names` of `dataset`, keyed by `per_segment`.

    Under True are the timed labels, with a row for each segment. Under False are the others, with a
    row for each subject.
    """
    names_by_level = defaultdict(list)
    for name in names:
        per_segment = bool(find_timed_labels(dataset, [name]))
        names_by_level[per_segment].append(name)
    targets_by_level = {}
    for per_segment, level_names in names_by_level.items():
        labels = dataset.read_labels(per_segment)
        target_names = resolve_target_names(dataset, labels, level_names)
        targets_by_level[per_segment] = [make_target(labels[name]) for name in target_names]
    return targets_by_level


def make_target(column: pd.Series) -> Target:
    """Return the target for a label `column`.

    Text, or at most two distinct numbers, gives a classification target. Other numbers give a
    regression target.
    """
    name = str(column.name)
    label_mask = column.notna().to_numpy()
    values = sorted(column.dropna().unique())
    if not values or (is_numeric(column) and len(values) > 2):
        _check_no_missing_codes(column.dropna())
        return Target(name, column.to_numpy(float, na_value=np.nan)[:, None], label_mask, [])
    check_class_column(column)
    y = encode_one_hot(column, values, missing_value=0)
    classes = [value if isinstance(value, str) else f"{value:g}" for value in values]
    return Target(name, y[:, 1:] if len(values) == 2 else y, label_mask, classes)


def _check_no_missing_codes(column: pd.Series) -> None:
    """Raise InputError if `column` is binary but for outlying codes, such as 9 among 0 and 1."""
    fractions = column.value_counts(normalize=True)
    is_nearly_binary = (
        2 < len(fractions) <= _MAX_NEARLY_BINARY_VALUES
        and fractions.iloc[:2].sum() >= _MIN_BINARY_FRACTION
        and not (column % 1).any()
    )
    if not is_nearly_binary:
        return
    values = fractions.index.to_numpy(float)
    common, rare = np.split(values, [2])
    largest_gap = np.diff(np.sort(values)).max()
    if largest_gap > 2 * abs(common[0] - common[1]):
        outlier = rare[np.abs(rare - common[0]).argmax()]
        raise InputError(
            f"'{column.name}' is mostly {common.min():g} or {common.max():g}, with a few of "
            f"{format_list(f'{value:g}' for value in rare)}. If those mean missing, pass --missing "
            f"'{column.name}={outlier:g}' and so on. If they are classes, pass --classes."
        )


def get_class_code_warnings(target: Target) -> list[str]:
    """Return a warning if `target` is regressed although its values look like class codes."""
    values = np.unique(target.y[target.label_mask])
    max_code_count = min(_MAX_CLASS_CODES, target.label_mask.sum() / _MIN_ROWS_PER_CODE)
    if target.classes or not 0 < len(values) <= max_code_count or (values % 1).any():
        return []
    return [
        f"'{target.name}' is a regression target, but has only {len(values)} integer values. If "
        f"they are class codes, pass --classes '{target.name}'."
    ]


def check_class_column(column: pd.Series) -> None:
    """Raise InputError if a text `column` has too many classes, or is numeric but for typos."""
    if is_numeric(column):
        return
    text = column.dropna()
    class_count = text.nunique()
    non_numeric = text[pd.to_numeric(text.str.replace(",", "."), errors="coerce").isna()]
    is_mostly_numeric = 0 < len(non_numeric) < len(text) / 2
    # A few classes of which one is text, such as 1, 2 and "3+", are valid if that one is frequent.
    if is_mostly_numeric and (class_count > 10 or len(non_numeric) <= 2):
        raise InputError(
            f"'{column.name}' holds numbers, but subject '{non_numeric.index[0]}' has "
            f"'{non_numeric.iloc[0]}'. Correct it, and attach the labels again with `wfm label`."
        )
    if class_count > _MAX_CLASSES:
        raise InputError(
            f"'{column.name}' has {class_count} classes, and the limit is {_MAX_CLASSES}."
        )
