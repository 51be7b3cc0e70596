"""Declares a flag, and checks a value against that declaration."""

import dataclasses
import inspect
import math
import numbers
import os
import types
import typing
from typing import Any, Literal

from common.errors import UserError

TRAITS = {
    "positive": "it must be above 0, if it is set",
    "not_negative": "it must be finite and not negative",
    "share": "it is a fraction, from 0 to below 1",
    "free": "it cannot change the result, so a run resumes with any value",
    "by_content": "a run compares what it leads to: files by their content, the length by its steps",
    "shapes_rows": "it changes how text becomes tokens",
    "in_result": "a result carries it, for `chat` and `eval`",
}
TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def flag(default: Any, help: str = "", aliases: str = "", auto: Any = None, **traits: bool) -> Any:
    """Declares a flag as a field of a config, with any `TRAITS`.

    A default of None means "choose for me": the run takes `auto`, unless a stored run, --init_adapter or the bundled
    sample gives another value. A redeclared flag keeps its help, its `auto` and its traits."""
    if unknown := traits.keys() - TRAITS.keys():
        raise TypeError(f"flag() does not know {min(unknown)}. It takes: {', '.join(TRAITS)}.")
    metadata = {"help": help, "aliases": aliases.split(), "auto": auto, **traits}
    if isinstance(default, list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def default_of(field: dataclasses.Field[Any]) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default


def declared(config_type: type, name: str, key: str) -> Any:
    """Returns a flag's help, `auto` or trait, from its latest declaration that states one."""
    for kind in config_type.__mro__:
        field = vars(kind).get("__dataclass_fields__", {}).get(name)
        if field and field.metadata.get(key) not in (None, ""):
            return field.metadata[key]
    return None


def refuse_ignored_defaults(config_type: Any) -> None:
    """Refuses a default that Python would ignore, since it lacks its type or its class lacks @dataclass."""
    for name in config_type.__dataclass_fields__:
        owner = next((kind for kind in config_type.__mro__ if name in vars(kind)), None)
        if owner is None or config_type.__dataclass_fields__[name] not in dataclasses.fields(config_type):
            continue
        if "__dataclass_fields__" not in vars(owner) or name not in inspect.get_annotations(owner):
            raise UserError(
                f"The default of {name} in {owner.__name__} would be ignored. Write it with its type, as in "
                f"`{name}: TYPE = flag(VALUE)`, in a class with @dataclass."
            )


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """Returns the types that an annotation such as `int | None` allows."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def as_declared(name: str, value: Any, annotation: Any) -> Any:
    """Returns the value in the flag's type, as the command line would give it, or refuses it."""
    kinds = alternatives(annotation)
    if value is None and types.NoneType in kinds:
        return None
    kind, *others = (kind for kind in kinds if kind is not types.NoneType)
    if others:  # a recipe's own union, which the recipe checks
        return value
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            raise UserError(f"--{name} is {value}. Choose from: {', '.join(map(str, typing.get_args(kind)))}.")
        return value
    if kind == list[str]:
        items = value if isinstance(value, list | tuple) else [value]
        return [as_declared(name, item, str) for item in items]
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind in (int, float) and not isinstance(value, bool):
        if isinstance(value, numbers.Integral if kind is int else numbers.Real):
            return kind(value)
    if kind in TYPE_NAMES and type(value) is not kind:
        raise UserError(f"--{name} is {value!r}; it must be {TYPE_NAMES[kind]}.")
    return value


def check_range(config_type: type, name: str, value: Any) -> None:
    """Refuses a number that the flag's traits rule out."""
    is_positive = declared(config_type, name, "positive")
    is_share = declared(config_type, name, "share")
    if not isinstance(value, int | float):
        return
    if (is_positive or is_share or declared(config_type, name, "not_negative")) and not 0 <= value < math.inf:
        raise UserError(f"--{name} is {value}; it must be finite and not negative.")
    if is_positive and value == 0:
        raise UserError(f"--{name} is 0; it must be above 0.")
    if is_share and value >= 1:
        raise UserError(f"--{name} is a fraction; give a value below 1, such as 0.05.")
