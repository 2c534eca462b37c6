"""Which defaults of an earlier format a user's subclass of a built-in objective inherits."""

import pytest

from wfm_jax.core.migrations import select_inherited_defaults
from wfm_jax.objectives.masked import Masked
from wfm_jax.objectives.momentum import MomentumContrast

EARLIER_DEFAULTS = {"hide_patches": 0.5, "koleo": 0.3}
DEFAULTS_BY_CLASS = {"wfm_jax.objectives.momentum:MomentumContrast": EARLIER_DEFAULTS}


class WithoutFields(MomentumContrast):
    pass


class WithNewField(MomentumContrast):
    scale: float = 2.0


class WithRedeclaredField(MomentumContrast):
    hide_patches: float = 0.25


class WithFieldRedeclaredAtItsDefault(MomentumContrast):
    hide_patches: float = MomentumContrast.hide_patches


class ChildOfRedeclaredField(WithRedeclaredField):
    pass


class WithBothFieldsRedeclared(WithRedeclaredField):
    koleo: float = 0.7


@pytest.mark.parametrize(
    ("objective_class", "expected"),
    [
        (MomentumContrast, EARLIER_DEFAULTS),
        (WithoutFields, EARLIER_DEFAULTS),
        (WithNewField, EARLIER_DEFAULTS),
        (WithRedeclaredField, {"koleo": 0.3}),
        (WithFieldRedeclaredAtItsDefault, {"koleo": 0.3}),
        (ChildOfRedeclaredField, {"koleo": 0.3}),
        (WithBothFieldsRedeclared, {}),
        (Masked, {}),
    ],
)
def test_only_fields_that_no_subclass_redeclares_are_inherited(objective_class, expected):
    assert select_inherited_defaults(objective_class, DEFAULTS_BY_CLASS) == expected


def test_nearest_listed_base_class_takes_priority():
    nearest = {f"{__name__}:WithRedeclaredField": {"hide_patches": 0.1}}
    defaults = select_inherited_defaults(ChildOfRedeclaredField, DEFAULTS_BY_CLASS | nearest)
    assert defaults == {"hide_patches": 0.1}
