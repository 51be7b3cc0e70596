"""Tells a default that a copy has changed from one that its recipe came with. A changed one counts as given.

The recipes are read as text, never imported.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
from typing import Any

from common.errors import UserError
from common.hints import ROOT


def stated_defaults(source: bytes) -> dict[str, Any]:
    """Returns the literal defaults and class settings of the `Config` in a recipe's source."""
    module = ast.parse(source).body
    constants = {ast.unparse(node.targets[0]): node.value for node in module if isinstance(node, ast.Assign)}
    lines = [line for node in module if isinstance(node, ast.ClassDef) and node.name == "Config" for line in node.body]
    defaults = {}
    for line in lines:
        if isinstance(line, ast.AnnAssign) and line.value:
            value = line.value.args[0] if isinstance(line.value, ast.Call) and line.value.args else line.value
            with contextlib.suppress(ValueError):  # it is computed
                defaults[ast.unparse(line.target)] = ast.literal_eval(constants.get(ast.unparse(value), value))
    return defaults


def default_of(field: dataclasses.Field[Any]) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default


@functools.cache
def _recipes() -> list[dict[str, Any]]:
    return [stated_defaults(path.read_bytes()) for path in sorted(ROOT.glob("recipes/*.py"))]


def original_defaults(config_type: Any) -> dict[str, Any]:
    """Returns the defaults before any edit: the common ones, and those of the recipe that this config has the most
    flags of."""
    ours = next(kind for kind in config_type.__mro__ if kind.__module__ == "common.flags")
    common = {field.name: field.default for field in dataclasses.fields(ours)}

    def likeness(recipe: dict[str, Any]) -> float:
        own = recipe.keys() - ours.__dataclass_fields__.keys()
        return len(own & config_type.__dataclass_fields__.keys()) / max(len(own), 1)

    recipe = max(_recipes(), key=likeness, default={})
    return common | recipe if likeness(recipe) > 0.5 else common


def changed_defaults(config_type: Any) -> set[str]:
    """Returns the flags to which a copy has given another default. It refuses one that Python would ignore."""
    original = original_defaults(config_type)
    changed = set()
    for field in dataclasses.fields(config_type):
        owner = next((kind for kind in config_type.__mro__ if field.name in vars(kind)), None)
        if owner and isinstance(vars(owner)[field.name], property):
            continue
        if owner and not ("__dataclass_fields__" in vars(owner) and field.name in inspect.get_annotations(owner)):
            raise UserError(
                f"The default of {field.name} in {owner.__name__} would be ignored. Write it with its type, as in "
                f"`{field.name}: TYPE = flag(VALUE)`, in a class with @dataclass."
            )
        if default_of(field) != original.get(field.name, default_of(field)):
            changed.add(field.name)
    return changed


def sample_settings(config_type: Any) -> dict[str, Any]:
    """Returns the settings for the bundled sample. They give way to a new default, unless they are edited too."""
    original = original_defaults(config_type).get("sample_settings", {})
    changed = changed_defaults(config_type)
    settings = config_type.sample_settings.items()
    return {name: value for name, value in settings if name not in changed or value != original.get(name)}
