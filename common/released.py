"""The one way to llm_recipes/compat/, which is loaded only when an old name or an old run asks for it."""

import functools
import importlib
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

ClassT = TypeVar("ClassT", bound=type)


def load(part: str) -> Any:
    """Returns a module of llm_recipes/compat/."""
    return importlib.import_module(f"llm_recipes.compat.{part}")


class _OldAttribute:
    """Holds the place of a released attribute, until its first use puts the real one there."""

    def __init__(self, owner: type, name: str) -> None:
        self.name = name
        self.restore = lambda: setattr(owner, name, load("attributes").ATTRIBUTES[owner.__name__][name])

    def __get__(self, instance: object, owner: type) -> Any:
        self.restore()
        return getattr(owner if instance is None else instance, self.name)

    def __set__(self, instance: object, value: Any) -> None:
        self.restore()
        setattr(instance, self.name, value)


def attributes(*names: str) -> Callable[[ClassT], ClassT]:
    """Decorates a class that had these attributes in an earlier release."""

    def decorate(owner: ClassT) -> ClassT:
        for name in names:
            setattr(owner, name, _OldAttribute(owner, name))
        return owner

    return decorate


def _exists(module: str) -> bool:
    path = Path(__file__).parent.parent.joinpath(*module.split("."))
    return path.with_suffix(".py").exists() or (path / "__init__.py").exists()


def old_name(module: str, name: str) -> Any:
    """Returns what a module had under this name in an earlier release."""
    if name.startswith("__") or _exists(f"{module}.{name}"):  # Python's own look-ups
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return load("names").find_name(module, name)


class _WithOldNames(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module).setdefault("__getattr__", functools.partial(old_name, module.__name__))


class _Finder:
    """Sends the imports that today's `common` cannot answer to compat/names.py."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if not name.startswith("common.") or name == __name__:
            return None
        if not _exists(name):
            return load("names").find_module(name)
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = _WithOldNames(name, spec.origin)
        return spec


def install() -> None:
    """Makes the paths and names of earlier releases importable."""
    sys.meta_path.insert(0, _Finder())
