"""Thin helpers for any torch model: flags, data, masking, checkpoints and the run folder. They hold no training loop,
and import neither a recipe nor fast_lm. Only the names in a package's `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from common import released

if TYPE_CHECKING:
    from common import ranks
    from common.console import Progress, say, warn
    from common.entry import entry_point, start
    from common.errors import UserError
    from common.files import digest, read_json, write_json
    from common.flags import Flags, LanguageModelFlags, Optim, RecipeFlags, Schedule, TuningFlags, flag
    from common.hints import hint

__all__ = ["Flags", "LanguageModelFlags", "Optim", "RecipeFlags", "Schedule", "TuningFlags", "flag"]
__all__ += ["entry_point", "start", "ranks"]
__all__ += ["Progress", "UserError", "hint", "say", "warn", "digest", "read_json", "write_json"]

VERSION = "0.2.0"

released.install()


def __getattr__(name: str) -> Any:
    """Imports these names on first use, so that `make doctor` and `make new` work before torch is installed."""
    if name in __all__ and name != "ranks":
        for module in ("errors", "hints", "console", "files", "flags", "entry"):
            if found := vars(importlib.import_module(f"common.{module}")).get(name):
                return found
    return released.old_name(__name__, name)
