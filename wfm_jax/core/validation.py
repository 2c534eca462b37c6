"""The base class of configs and manifests, and the translation of pydantic's errors."""

from collections.abc import Mapping
from typing import Any, Self

import pydantic

from wfm_jax.core.errors import InputError, make_unknown_name_error

_REQUIREMENTS = {
    "greater_than_equal": "must be at least {ge:.10g}",
    "greater_than": "must be above {gt:.10g}",
    "less_than_equal": "must be at most {le:.10g}",
    "less_than": "must be below {lt:.10g}",
    "literal_error": "must be {expected}",
}


class FrozenModel(pydantic.BaseModel):
    """An immutable, validated record. Unknown keys and non-finite numbers are errors."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        serialize_by_alias=True,
        validate_by_name=True,
        defer_build=True,  # A command pays only for the schemas that it uses.
    )

    @classmethod
    def parse(cls, data: Mapping[str, Any], source: object = "") -> Self:
        """Validate plain `data` and return it as an instance.

        Raises:
            InputError: If a value is invalid. The message names `source`, such as the path of a
                file, and the dotted key.
        """
        try:
            return cls.model_validate(data)
        except pydantic.ValidationError as error:
            message = cls._describe_error(error.errors()[0])
            raise InputError(f"{source}: {message}" if source else message) from None

    def to_json(self) -> dict[str, Any]:
        """Return plain data that `parse` accepts, without the fields that are None."""
        return self.model_dump(mode="json", exclude_none=True)

    @classmethod
    def _describe_error(cls, error: Mapping[str, Any]) -> str:
        key = ".".join(map(str, error["loc"]))
        kind = error["type"]
        if kind == "value_error":
            return str(error["ctx"]["error"])
        if kind == "missing":
            return f"The key {key} is missing."
        if kind == "extra_forbidden":
            return str(make_unknown_name_error("key", key, cls._list_keys()))
        if kind in _REQUIREMENTS:
            requirement = _REQUIREMENTS[kind].format(**error["ctx"])
        else:
            requirement = error["msg"].replace("Input should", "must")
        return f"{key} {requirement}, got {error['input']!r}."

    @classmethod
    def _list_keys(cls) -> list[str]:
        keys = []
        for name, field in cls.model_fields.items():
            key = field.alias or name
            section = field.annotation
            if isinstance(section, type) and issubclass(section, FrozenModel):
                keys += [f"{key}.{child}" for child in section._list_keys()]
            else:
                keys.append(key)
        return keys
