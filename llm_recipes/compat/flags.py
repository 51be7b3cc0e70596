"""The flags of earlier releases' copies: their own flags under names that are common now, and the new defaults that
8ebc158 ignored."""

import copy
import dataclasses
import sys
from pathlib import Path
from typing import Any

from common.console import say, warn
from common.defaults import changed_defaults, default_of, stated_defaults
from common.errors import UserError
from common.flags import Flags, LanguageModelFlags, TuningFlags
from common.parser import SAMPLES
from common.run.identity import training_settings

HELPERS = ("common.", "fast_lm.", "llm_recipes.")
LATER_FLAGS = """revision kernels encoding train_on chat_template_kwargs keep_control_tokens stall_minutes rewind_to
    micro_batch_tokens mix mix_weights init_adapter add_tokens use_rslora eval_samples""".split()  # of 8ebc158
NOT_NEGATIVE = """weight_decay grad_clip lora_dropout lora_dim warmup_steps warmup_ratio num_warmup_steps
    router_aux_loss_coef devices""".split()


def check_by_name(config: Flags) -> None:
    """Checks the flags that the released recipes declare without traits."""
    config.require_not_negative(*(name for name in NOT_NEGATIVE if name in vars(config)))
    if vars(config).get("lora_dropout", 0) >= 1:
        raise UserError("--lora_dropout is a share; give a value below 1, such as 0.05.")


def keep_apart(config: Flags, names: set[str]) -> None:
    """Lets the recipe have these flags for itself, while our helpers see the common flags' defaults. Both read them
    from the one config, so the answer depends on who asks."""

    def own_flag(name: str) -> property:
        def is_helper() -> bool:
            return sys._getframe(2).f_globals.get("__name__", "").startswith(HELPERS)

        def read(config: Flags) -> Any:
            return TuningFlags.__dataclass_fields__[name].default if is_helper() else vars(config)[name]

        def assign(config: Flags, value: Any) -> None:
            if not is_helper():
                vars(config)[name] = value

        return property(read, assign)

    kind = type(config)
    members = {name: own_flag(name) for name in names} | {"__module__": kind.__module__}
    config.__class__ = type(kind.__name__, (kind,), members)
    config.found.own_flags |= names


def newer_than_its_release(config: Flags) -> set[str]:
    """Names the flags that a copy declares for itself, and that have become common only after 8ebc158."""
    if isinstance(config, LanguageModelFlags):
        return set()
    newer = [field for field in dataclasses.fields(Flags) if field.kw_only is True and field.name not in LATER_FLAGS]
    return {field.name for field in newer if config.__dataclass_fields__[field.name] is not field}


def note_own_flags(config: Flags, names: set[str]) -> None:
    """As `keep_apart`, for a copy that is older than these flags. It says so, since a new default looks alike."""
    keep_apart(config, names)
    say(
        f"This recipe has its own --{' and --'.join(sorted(names))}, so the common flag of that name stays at its "
        "default. To change that one instead, copy the recipe anew."
    )


def find_run_that_ignored_defaults(config: Flags, recipe: Path, older: dict[Path, dict[str, Any]]) -> Path | None:
    """Returns the stored run of this command in which new defaults were ignored, if there is one. The config then gets
    the values that the run really has."""
    for folder, record in older.items():
        ignored = (
            set(record["ignored_defaults"]) if "ignored_defaults" in record else _there_before(config, recipe, folder)
        )
        if not ignored or not any(folder.glob("checkpoint-*")):
            continue
        trial = copy.copy(config)
        kept = _ignore(trial, ignored, record)
        settings, stored = training_settings(trial), record["settings"]
        if not config.output_dir:
            stored = record.get("first_settings") or stored
        compared = (
            kept.keys() if config.output_dir else settings.keys() - {"model"} if config.init_adapter else settings
        )
        if all(_alike(name, stored.get(name, settings[name]), settings[name]) for name in compared if name in settings):
            _ignore(config, ignored, record)
            if kept:
                listed = ", ".join(f"--{name} {value}" for name, value in kept.items())
                warn(
                    f"{folder} began under a release that ignored some of this recipe's defaults. It keeps the values "
                    f"that it has trained with: {listed}. To train with the recipe's, give another --output_dir."
                )
            return folder
    return None


def _there_before(config: Flags, recipe: Path, folder: Path) -> set[str]:
    """Returns the new defaults that the recipe had already when the run began."""
    source = folder / "src" / recipe.name
    if not source.exists():
        return set()
    now, before = (stated_defaults(path.read_bytes()) for path in (recipe, source))
    return {name for name in changed_defaults(type(config)) if now.get(name) == before.get(name)}


def _alike(name: str, stored: Any, value: Any) -> bool:
    if name == "data" and str(value).startswith(str(SAMPLES)):  # the project may have moved
        return str(stored).endswith(str(Path(value).relative_to(SAMPLES.parents[2])))
    if name in ("system_prompt", "chat_template_kwargs") and value is None:  # it may be inherited later
        return True
    return stored == value


def _ignore(config: Flags, names: set[str], record: dict[str, Any]) -> dict[str, Any]:
    """Treats these new defaults as the releases did. Returns the values that then differ from the recipe's."""
    arguments = config.found.arguments
    config.given -= names - arguments.keys()
    config.found.ignored_defaults = frozenset(names)
    kept: dict[str, Any] = {}
    if not arguments.keys() & {"data", "mix"}:
        sample = {"data": str(SAMPLES / config.sample), **config.sample_settings}
        kept = {name: value for name, value in sample.items() if name not in arguments and vars(config)[name] != value}
        vars(config).update(kept)

    common = {field.name: default_of(field) for field in dataclasses.fields(TuningFlags)}
    own = {name for name in names.intersection(LATER_FLAGS) - config.found.own_flags if name in record["settings"]}
    keep_apart(config, own)
    return kept | {name: common[name] for name in sorted(own) if vars(config)[name] != common[name]}
