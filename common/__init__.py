"""The plumbing that the recipes share. It holds no training loop and never imports a recipe.

The modules beside this file are about the process itself: its flags, ranks, console, files and signals. The packages
build on them and on each other; docs/own_recipe.md draws the layers.
"""

import importlib
from typing import TYPE_CHECKING, Any

from common import compat

if TYPE_CHECKING:
    from common.console import Progress, say, warn
    from common.entry import start
    from common.errors import UserError
    from common.files import digest, read_json, write_json
    from common.flags import Flags, Optim, RecipeFlags, Schedule, TuningFlags, flag
    from common.hints import hint

__all__ = [
    "Flags",
    "Optim",
    "Progress",
    "RecipeFlags",
    "Schedule",
    "TuningFlags",
    "UserError",
    "digest",
    "flag",
    "hint",
    "read_json",
    "say",
    "start",
    "warn",
    "write_json",
]

compat.install()


def __getattr__(name: str) -> Any:
    """Imports these names on first use, so that `make doctor` and `make new` work before torch is installed."""
    for module in ("errors", "hints", "console", "files", "flags", "entry") if name in __all__ else ():
        if found := getattr(importlib.import_module(f"common.{module}"), name, None):
            return found
    raise AttributeError(f"module 'common' has no attribute {name!r}")
