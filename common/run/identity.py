"""Which settings make a run: they find its default folder, and they must stay the same for it to resume."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.checkpoint.resume import rewind_advice
from common.checks import accepted_names
from common.console import say
from common.declare import declared
from common.errors import UserError
from common.files import digest
from common.flags import RecipeFlags
from common.run.record import read_record
from common.run.settings import HIDDEN, training_settings

BUNDLED = ("qlora_moe", "eagle_draft", "coder_sft", "zero_lora", "lit_lora_pretrain")
# Ours, Trainer's and DeepSpeed's names for what changes neither the steps' rows nor the meaning of the saved tensors.
FREE_ON_REWIND = """learning_rate full_learning_rate dtype weight_decay grad_clip max_grad_norm gradient_clipping
    warmup_steps warmup_ratio num_warmup_steps lr_scheduler_type lr_scheduler_kwargs adam_beta1 adam_beta2 adam_epsilon
    optimizer scheduler lora_dropout router_aux_loss_coef loss early_stopping max_checkpoints""".split()


def is_same_value(stored: Any, value: Any) -> bool:
    """Compares a value with one from run.json. A hidden credential equals any other."""
    if HIDDEN in (stored, value):
        return stored is None or value is None or str(value).startswith(HIDDEN)
    return bool(stored == json.loads(json.dumps(value, default=str)))


def source_digest(recipe: Path) -> str | None:
    """Returns a digest of a copy's code, without comments, docstrings and layout. Our own recipes have none, since
    they change with an upgrade."""
    if recipe.stem in BUNDLED and recipe.resolve().parent == Path(__file__).resolve().parents[2] / "recipes":
        return None
    return digest(_code_of(ast.parse(recipe.read_bytes())))


def _code_of(node: Any) -> Any:
    """Returns a syntax tree as lists, without its docstrings and the empty fields that Python versions add."""
    if isinstance(node, list):
        return [_code_of(x) for x in node if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [[name, _code_of(value)] for name, value in ast.iter_fields(node) if value not in (None, [])]
    return [type(node).__name__, *fields]


def is_edited(record: Mapping[str, Any], recipe: Path, config: RecipeFlags) -> bool:
    """Whether the recipe's code differs from that of the run's last start, and that is not accepted."""
    if not record.get("source") or "edited_recipe" in accepted_names(config.accept):
        return False
    return source_digest(recipe) not in (None, record["source"])


# ---- the default folder


def request_of(config: RecipeFlags, rows_per_rank: int | None) -> dict[str, Any]:
    """Returns what a command asks for: its training settings, with None for those that it leaves to the run."""
    request = training_settings(config)
    request |= dict.fromkeys(request.keys() & config.open_flags())
    request["rows_per_rank"] = None if config.global_batch_size else rows_per_rank
    return request


def default_folder(config: RecipeFlags, recipe: Path, request: dict[str, Any]) -> Path:
    """Returns the folder under runs/ whose run began with this request, or else a new runs/RECIPE-MODEL-DATA-HASH."""
    matches, edited = {}, []
    for folder in sorted(Path("runs").glob(f"{recipe.stem}-*-{'[0-9a-f]' * 6}")):
        with contextlib.suppress(UserError):  # another run's damaged record is not our concern
            record = read_record(folder)
            if record and record["recipe"] == recipe.stem and _began_with(record, request, config):
                if is_edited(record, recipe, config):
                    edited.append(folder)
                    continue
                same = [name for name, value in record["request"].items() if is_same_value(value, request.get(name))]
                matches[folder] = (any(folder.glob("checkpoint-*")), len(same))
    if matches:
        return max(matches, key=matches.__getitem__)

    if edited:
        say(f"{recipe.name} has changed, so this is a new run. To resume {edited[0]}, add: --accept edited_recipe")

    model = config.model or config.init_adapter or declared(type(config), "model", "auto")
    data = config.mix[0] if config.mix else config.data or config.sample
    parts = [recipe.stem, Path(model).name, Path(data).name.split(".")[0]]
    label = "-".join([parts[0], *(re.sub(r"[^\w.-]+", "_", part)[:40] for part in parts[1:])])
    stated = {name: value for name, value in request.items() if value is not None}
    if edited:
        stated["source"] = source_digest(recipe)
    return Path("runs") / f"{label}-{digest(stated)[:6]}"


def _began_with(record: dict[str, Any], request: dict[str, Any], config: RecipeFlags) -> bool:
    """Whether a stored run is the one that this request names."""
    asked = record["request"]
    for name in asked.keys() | request.keys():
        value = request.get(name)
        if name not in asked:  # a flag that is newer than the run
            is_same = value is None or name == "rows_per_rank" or config.is_default(name)
        elif name in record["chosen"]:  # leaving it to the run, or giving what the run chose, comes to the same
            is_same = value is None or any(is_same_value(x, value) for x in (asked[name], record["settings"][name]))
        else:
            is_same = is_same_value(asked[name], value)
        if not is_same:
            return False
    return True


# ---- resuming


def identity_of(config: RecipeFlags, facts: dict[str, Any]) -> dict[str, Any]:
    """Returns what must stay the same for a run to resume. `facts` stand for the flags that are compared by content."""
    by_content = config.names_with("by_content")
    return {name: value for name, value in training_settings(config).items() if name not in by_content} | facts


def differences(before: dict[str, Any], now: dict[str, Any], config: RecipeFlags) -> dict[str, list[Any]]:
    """Returns the old and the new value of each setting in which the identity `now` differs from a stored run's."""
    found = {}
    for name in before | now:
        was, value = before.get(name), now.get(name)
        if name == "draft" and was and value:  # its dtype is compared as the run's
            was = was | {"torch_dtype": value.get("torch_dtype")}
        is_new = name not in before and config.is_default(name)
        is_repeated = name == "gradient_clipping" and "grad_clip" in now  # DeepSpeed's name for that flag
        if not (is_new or is_repeated or is_same_value(was, value)):
            found[name] = [was, value]
    return found


def refuse_differences(folder: Path, before: dict[str, Any], now: dict[str, Any], config: RecipeFlags) -> None:
    """Stops with a list of the `differences`, except those that --rewind_to allows if it is given."""
    found = differences(before, now, config)
    may_change = {*FREE_ON_REWIND, *config.free_on_rewind}
    if config.rewind_to:
        found = {name: values for name, values in found.items() if name not in may_change}
    if found:
        lines = "".join(f"  {name}: was {was}, is now {value}\n" for name, (was, value) in found.items())
        advice = rewind_advice(folder) if found.keys() <= may_change else ""
        fix = f"Restore them, or choose another --output_dir. {advice}".strip()
        raise UserError(f"{folder} holds a run with other settings:\n{lines}{fix}")
