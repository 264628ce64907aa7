"""The base class, field types and hash that all specs share."""

import hashlib
import json
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict


class Spec(BaseModel):
    """A frozen, validated value."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )
    # Fields that have a default and have been hashed since their release.
    always_hashed: ClassVar[tuple[str, ...]] = ()

    def but(self, **changes: Any) -> Self:
        """A validated copy with other values, and without what this one has cached."""
        return type(self)(
            **{name: getattr(self, name) for name in type(self).model_fields} | changes
        )

    def identity(self) -> dict[str, Any]:
        """The fields as plain data for a hash, less those that hold their default.

        A field that is added later takes the released behaviour as its default, and so changes
        no stored name.
        """
        defaults = _unhashed_defaults(type(self))
        values = ((name, getattr(self, name)) for name in type(self).model_fields)
        return {k: _plain(v) for k, v in values if k not in defaults or v != defaults[k]}


@cache
def _unhashed_defaults(kind: type[Spec]) -> dict[str, Any]:
    return {
        name: field.get_default(call_default_factory=True)
        for name, field in kind.model_fields.items()
        if not field.is_required() and name not in kind.always_hashed
    }


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value.identity() if isinstance(value, Spec) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("must be one line of printable text")
    return text


Integer = Annotated[int, BeforeValidator(_not_boolean)]
Real = Annotated[float, BeforeValidator(_not_boolean)]
Line = Annotated[str, AfterValidator(_one_line)]


def digest(value: Any, length: int = 12) -> str:
    """A hash of JSON-like data in which 2 and 2.0 are the same number."""
    text = json.dumps(_canonical(value), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
