"""Thin helpers for any torch model: flags, data, masking, checkpoints and the run folder. They hold no training loop,
and import neither a recipe nor fast_lm. Only the names in a package's `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from common import ranks
    from common.console import Progress, say, warn
    from common.declare import flag
    from common.entry import entry_point, start
    from common.errors import UserError
    from common.files import digest, read_json, write_json
    from common.flags import Auto, Flags, LanguageModelFlags, Optim, RecipeFlags, Schedule
    from common.hints import hint

__all__ = ["Auto", "Flags", "LanguageModelFlags", "Optim", "RecipeFlags", "Schedule", "flag"]
__all__ += ["entry_point", "start", "ranks"]
__all__ += ["Progress", "UserError", "hint", "say", "warn", "digest", "read_json", "write_json"]

VERSION = "0.3.0"


def __getattr__(name: str) -> Any:
    """Imports these names on first use, so that `make doctor` and `make new` work before torch is installed."""
    if name in __all__ and name != "ranks":
        for module in ("errors", "hints", "console", "files", "declare", "flags", "entry"):
            if name in (names := vars(importlib.import_module(f"common.{module}"))):
                return names[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
