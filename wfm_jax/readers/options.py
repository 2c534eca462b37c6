"""`ReadOptions`: the options that tell a reader how to interpret a file."""

import contextlib
import functools
import re
import zoneinfo
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped, UInt64
from pydantic import BeforeValidator, SkipValidation, TypeAdapter, ValidationError, ValidationInfo

from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.core.names import is_count, parse_name_list, split_unit
from wfm_jax.readers.recording import Channel
from wfm_jax.readers.tables.cell_parsing import DATE_ORDERS, NUMBER_PATTERN

UNITS_PER_SECOND = {
    "s": 1.0,
    "ms": 1e3,
    "us": 1e6,
    "ns": 1e9,
    "min": 1 / 60,
    "h": 1 / 3600,
    "days": 1 / 86_400,
}
"""The number of each `--time-unit` in one second."""

_CONDITION = re.compile(r"\s*(.+?)\s*(<=|>=|!=|=|<|>)\s*(.*?)\s*")


def _get_flag(info: ValidationInfo) -> str:
    return f"--{info.field_name}".replace("_", "-")


def _parse_text(value: Any) -> str:
    return str(value)


def _parse_text_list(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    return parse_name_list(value)


def _parse_time_columns(value: Any) -> str:
    return ",".join(value) if isinstance(value, list | tuple) else str(value)


def _parse_positive_number(value: Any, info: ValidationInfo) -> float:
    with contextlib.suppress(ValueError, ZeroDivisionError, OverflowError):
        number = float(Fraction(str(value)))
        if number > 0:
            return number
    raise InputError(
        f"{_get_flag(info)} must be a positive number, such as 25 or 1/60, not '{value}'."
    )


def _parse_regex(value: Any, info: ValidationInfo) -> str:
    try:
        return re.compile(str(value)).pattern
    except re.error as error:
        raise InputError(
            f"{_get_flag(info)} is not a regular expression: {error}. Correct '{value}'."
        ) from None


def _parse_time_zone(value: Any) -> str:
    zones = zoneinfo.available_timezones()
    if value not in zones:
        raise make_unknown_name_error("time zone", str(value), sorted(zones))
    return str(value)


def _make_choice_validator(*choices: str) -> BeforeValidator:
    def parse_choice(value: Any, info: ValidationInfo) -> str:
        if value not in choices:
            raise make_unknown_name_error(_get_flag(info), str(value), choices)
        return str(value)

    return BeforeValidator(parse_choice)


type OptionalText = Annotated[str | None, BeforeValidator(_parse_text)]
type TextList = Annotated[Sequence[str], BeforeValidator(_parse_text_list)]
type OptionalPositive = Annotated[float | None, BeforeValidator(_parse_positive_number)]


@dataclass(frozen=True)
class ReadOptions:
    """The file flags of `wfm ingest`, which are also the keys of an ingest spec.

    Every reader receives these options. The flag `--subject-from` is the attribute `subject_from`,
    and so on. None or an empty sequence means that the flag was not given. Ingest itself applies
    `channels`, `missing`, `units`, `sum`, `timezone`, `zero_minutes` and `labels` to the output of
    any reader, so a custom reader usually needs only `subject_of`.

    Attributes:
        time: The time column, which holds dates, Unix times or elapsed times. `DATE,HOUR` and
            `DATE,HOUR,MINUTE` combine several columns.
        rate: The sample rate in hertz, for regularly sampled data without a time column.
        channels: The channels to keep. Each is `COLUMN`, or `NAME=COLUMN` to rename it. `NAME` may
            end with a unit in brackets.
        subject: The column that holds the subject ID.
        subject_from: A regular expression that extracts the subject ID from the path of the file.
        missing: Codes that mean a missing value. Each is `VALUE`, or `NAME=VALUE` for one channel.
        observed: A column that is true where the device was worn. Other samples become missing.
        where: Conditions that the data must meet, such as `site=A` or `age>=18`. The operators are
            `=`, `!=`, `<`, `<=`, `>` and `>=`.
        sum: The channels that are counts, or `none`. By default this is inferred from the names.
        date_order: `day-first` or `month-first`, for dates such as `01/02/2024`.
        decimal: The decimal separator, `.` or `,`.
        names: The column names of a table without a header, or the channel names of an array.
        units: Each is `NAME=UNIT`, or a unit for every channel that has none.
        metric: In a long table, the column that names what each row measures.
        value: In a long table, the column that holds the measured values.
        time_unit: The unit of a numeric time column: `s`, `ms`, `us`, `ns`, `min`, `h` or `days`.
        timezone: The IANA time zone, such as `Europe/London`, in which UTC times, times with
            offsets and device clocks are converted to local time.
        repeats: `combine` accepts any number of rows that share a timestamp and differ.
        zero_minutes: The minimum length in minutes of a run of zeros, in all channels of a file,
            that counts as non-wear.
        label_columns: The columns that hold labels instead of channels.
        labels: In an ingest spec only: `NAME=VALUE` labels for every subject in the matching files.
        reader: A custom reader, as `FILE.py:FUNCTION`.
        expected_hz: The recipe's sample rate, or 0. It is not a flag: ingest sets it, to infer the
            unit of a numeric time column whose name states none.
    """

    time: Annotated[str | None, BeforeValidator(_parse_time_columns)] = None
    rate: OptionalPositive = None
    channels: TextList = ()
    subject: OptionalText = None
    subject_from: Annotated[str | None, BeforeValidator(_parse_regex)] = None
    missing: TextList = ()
    observed: OptionalText = None
    where: TextList = ()
    sum: TextList = ()
    date_order: Annotated[str | None, _make_choice_validator(*DATE_ORDERS)] = None
    decimal: Annotated[str | None, _make_choice_validator(".", ",")] = None
    names: TextList = ()
    units: TextList = ()
    metric: OptionalText = None
    value: OptionalText = None
    time_unit: Annotated[str | None, _make_choice_validator(*UNITS_PER_SECOND)] = None
    timezone: Annotated[str | None, BeforeValidator(_parse_time_zone)] = None
    repeats: Annotated[str | None, _make_choice_validator("combine")] = None
    zero_minutes: OptionalPositive = None
    label_columns: TextList = ()
    labels: TextList = ()
    reader: OptionalText = None
    expected_hz: Annotated[float, SkipValidation] = 0.0

    @classmethod
    def from_keywords(cls, **options: Any) -> ReadOptions:
        """Parse and validate options as a user writes them. The constructor does neither.

        Args:
            **options: Values by attribute name. None selects the default. A sequence may be given
                as comma-separated text or as a mapping, and a number as a fraction such as `1/60`.

        Returns:
            The validated options.

        Raises:
            InputError: If a name is unknown or a value is invalid.
        """
        field_names = [field.name for field in fields(cls)]
        for name in options:
            if name not in field_names:
                raise make_unknown_name_error("option", name, field_names)
        specified = {name: value for name, value in options.items() if value is not None}
        try:
            return _get_options_adapter().validate_python(specified)
        except ValidationError as error:
            # Every field has a validator that raises InputError, which pydantic wraps.
            raise error.errors()[0]["ctx"]["error"] from None

    @property
    def requested_channels(self) -> list[tuple[str, str]]:
        """For each entry of `channels`, the name to give the channel and its name in the file."""
        entries = (entry.partition("=") for entry in self.channels)
        return [(name.strip(), (column or name).strip()) for name, _, column in entries]

    def subject_of(self, path: Path, default: str | None = None) -> str:
        """Return the subject ID for a file that holds one subject's data.

        Args:
            path: The path of the file.
            default: The ID to use instead of the file's stem if `subject_from` is not set.

        Returns:
            If `subject_from` is set, its last matched group in `path`, or the whole match if it has
            no group. Otherwise `default`, or else the stem of the file name without `.gz`.

        Raises:
            InputError: If `subject_from` does not match `path`, or matches an empty string.
        """
        if self.subject_from is None:
            return default or Path(path.name.removesuffix(".gz")).stem
        match = re.search(self.subject_from, path.as_posix())
        subject_id = match[match.lastindex or 0] if match else None
        if not subject_id:
            raise InputError(
                f"{path}: --subject-from '{self.subject_from}' finds no subject in this path. "
                "Correct the regular expression."
            )
        return subject_id

    def make_channel(
        self,
        header: str,
        values: Shaped[np.ndarray, " N"],
        rate_hz: float,
        times: Float[np.ndarray, " N"] | None = None,
        *,
        offset_s: float = 0.0,
        rows: UInt64[np.ndarray, " N"] | None = None,
    ) -> Channel:
        """Build a channel from a column, for a format that does not say which channels are counts.

        Args:
            header: The column header, such as `Heart rate (bpm)`. It determines the channel's
                name and unit, and whether it is a count.
            values: The samples, which are converted to float32.
            rate_hz: The sample rate in hertz.
            times: The time of each sample in seconds, or None if sampling is regular.
            offset_s: Without `times`, the time of the first sample in seconds.
            rows: A hash of the table row of each sample.

        Returns:
            The channel.
        """
        name, unit = split_unit(header)
        values = values.astype(np.float32, copy=False)
        return Channel(name, unit, values, rate_hz, times, is_count(header), offset_s, rows=rows)


@functools.cache
def _get_options_adapter() -> TypeAdapter[ReadOptions]:
    return TypeAdapter(ReadOptions)


def replace_missing_codes(values: np.ndarray, codes: Sequence[str]) -> np.ndarray:
    """Return `values` with NaN wherever it equals one of the numeric `codes`.

    The comparison is made at the precision of `values`. Codes that are not numbers are ignored.
    """
    numeric_codes = np.array([float(code) for code in codes if re.fullmatch(NUMBER_PATTERN, code)])
    if not len(numeric_codes):
        return values
    if values.dtype.kind == "f":
        numeric_codes = numeric_codes.astype(values.dtype)
    return np.where(np.isin(values, numeric_codes), np.nan, values)


class RowCondition(NamedTuple):
    """A parsed `--where` condition, such as `age`, `>=` and `18`."""

    column: str
    operator: str
    value: str


def parse_conditions(where: Sequence[str]) -> list[RowCondition]:
    """Return the distinct conditions in `where`, or raise InputError if one is malformed."""
    conditions = []
    for text in dict.fromkeys(where):
        match = _CONDITION.fullmatch(text)
        if not match:
            raise InputError(
                f"--where takes COLUMN=VALUE, or a comparison such as x<=5, not '{text}'."
            )
        conditions.append(RowCondition(match[1], match[2], match[3]))
    return conditions
