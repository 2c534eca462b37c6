"""The config of a study: a recipe, and a grid of overrides."""

import itertools
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from wfm_jax.core.config import RUN_LENGTH_KEYS, flatten_config
from wfm_jax.core.errors import InputError
from wfm_jax.core.validation import FrozenModel
from wfm_jax.scaling.study.grid import GridPoint

MAX_RUNS = 10_000


def _to_tuple(value: Any) -> tuple[Any, ...]:
    """Return the items of a list, tuple or range, and wrap any other `value`."""
    return tuple(value) if isinstance(value, list | tuple | range) else (value,)


def _normalize_grid(grid: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """Return `grid` with dotted keys and a non-empty tuple of values for each."""
    axes = {key: _to_tuple(values) for key, values in flatten_config(grid).items()}
    for key, values in axes.items():
        if not values:
            raise ValueError(f"the axis {key} has no values. Add values, or remove the axis.")
    return axes


def _check_learning_rate(value: Any) -> Any:
    """Return `value` as written, since its spelling is part of the names of the sweep's runs."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError(f"each of `rates` must be a number, got {value!r}.")
    return value


def _to_grids(value: Any) -> tuple[Any, ...]:
    """Return one grid or several as a tuple, in which a lone empty grid counts as none."""
    return _to_tuple(value) if value else ()


_OneOrMany = BeforeValidator(_to_tuple)
_Grid = Annotated[dict[str, Any], AfterValidator(_normalize_grid)]
_Overrides = Annotated[dict[str, Any], AfterValidator(flatten_config)]
_LearningRate = Annotated[int | float | str, BeforeValidator(_check_learning_rate)]


class StudyConfig(FrozenModel):
    """What a study file's `get_config()` returns. `study.json` stores it under `design`.

    A single grid, target, learning rate or axis value may be given without a list.

    Attributes:
        recipe: The name of a recipe, or a config file.
        grid: Each grid maps config keys, its axes, to their values. Every combination of values
            within a grid is a run.
        set: Config overrides that apply to every run.
        eval: The probe targets that each run is scored on, as `TARGET` or `DATASET:TARGET`.
        rates: Learning rates to sweep. Each is tried on one run per objective, at the smallest
            model size, and the best is used for all runs of that objective.
    """

    recipe: str
    grid: Annotated[tuple[_Grid, ...], BeforeValidator(_to_grids)]
    set: _Overrides = Field(default_factory=dict)
    eval: Annotated[tuple[str, ...], _OneOrMany] = ()
    rates: Annotated[tuple[_LearningRate, ...], _OneOrMany] = ()

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.recipe or not self.grid:
            raise ValueError("`recipe` and `grid` must not be empty. See docs/studies.md.")
        if self.rates and "train.lr" in self.axes:
            raise ValueError("`rates` selects train.lr, so train.lr cannot also be an axis.")
        return self

    @property
    def axes(self) -> list[str]:
        """The config keys that any grid varies, in order of first appearance."""
        return list(dict.fromkeys(key for grid in self.grid for key in grid))

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with the dotted keys of `overrides` applied to every run.

        Overriding an axis pins it to that value. Overriding `train.lr` disables the sweep.

        Raises:
            InputError: If `overrides` and the grid set the run length through different keys.
        """
        grids = tuple(
            {key: (overrides[key],) if key in overrides else values for key, values in grid.items()}
            for grid in self.grid
        )
        common = self.set
        if length_keys := [key for key in overrides if key in RUN_LENGTH_KEYS]:
            common = {key: value for key, value in common.items() if key not in RUN_LENGTH_KEYS}
            for axis in self.axes:
                if axis in RUN_LENGTH_KEYS and axis not in length_keys:
                    raise InputError(
                        f"The grid sets each run's length by {axis}. Set that instead of "
                        f"{length_keys[0]}."
                    )
        rates = () if "train.lr" in overrides else self.rates
        return self.model_copy(
            update={"grid": grids, "set": {**common, **overrides}, "rates": rates}
        )

    def list_points(self) -> list[GridPoint]:
        """Return the overrides of each run, or raise InputError if there are over `MAX_RUNS`."""
        all_points = (
            dict(zip(grid, values, strict=True))
            for grid in self.grid
            for values in itertools.product(*grid.values())
        )
        points = list(itertools.islice(all_points, MAX_RUNS + 1))
        if len(points) > MAX_RUNS:
            raise InputError(f"The grid has over {MAX_RUNS} runs. Split it into several studies.")
        return points
