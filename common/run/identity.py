"""Which settings make a run: they name its default folder, and they must stay the same for it to go on.

A flag that a later release or an edited recipe adds counts only where it differs from its default.
"""

import contextlib
import dataclasses
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from common import released
from common.checkpoint.resume import rewind_advice
from common.defaults import default_of
from common.errors import UserError
from common.files import digest, read_json
from common.flags import Flags

# Ours, Trainer's and DeepSpeed's names for what changes neither the steps' rows nor the meaning of the saved tensors.
FREE_ON_REWIND = """learning_rate dtype weight_decay grad_clip max_grad_norm gradient_clipping warmup_steps warmup_ratio
    num_warmup_steps lr_scheduler_type lr_scheduler_kwargs adam_beta1 adam_beta2 adam_epsilon optimizer scheduler
    lora_dropout router_aux_loss_coef loss early_stopping max_checkpoints""".split()
# A folder is named from these flags even at their defaults. Never add to them: stored runs would not be found.
FIRST_FLAGS = """model dtype data eval_data eval_fraction prompt_field response_field text_field split_text
    chat_template system_prompt max_samples max_length skip_bad_rows global_batch_size learning_rate num_epochs
    max_steps seed"""
FIRST_RECIPE_FLAGS = (
    """prompt_format lora_r lora_alpha lora_dropout lora_experts lora_targets router_aux_loss_coef weight_decay
    grad_clip""",
    "draft_vocab_size ttt_steps loss grad_clip regenerate regenerate_batch_size max_new_tokens measure",
    """prompt_format use_lora trainable lora_rank lora_alpha lora_dropout modules_to_save bits quant_type double_quant
    warmup_ratio""",
    """lora_dim lora_alpha lora_dropout lora_module_name only_optimize_lora weight_decay grad_clip lr_scheduler_type
    num_warmup_steps partition_tokens""",
    """language weights warmup_steps weight_decay grad_clip use_lora lora_r lora_alpha lora_dropout lora_query lora_key
    lora_value lora_projection lora_mlp lora_head enable_validation max_checkpoints early_stopping try_small""",
)
HIDDEN = "***"
SERVICES = "access|anthropic|api|auth|aws|bearer|github|gitlab|hf|hub|openai|private|secret|slack|wandb"
CREDENTIAL = re.compile(rf"(^|_)(secret|password)$|(^|(^|_)({SERVICES})_)(token|key)$")
MAYBE_SECRET = re.compile(r"_(token|key)$")
SWITCH = re.compile(r"true|false|yes|no|[tfyn01]", re.IGNORECASE)  # as of --lora_key, which is no secret


def without_secrets(name: str, value: Any) -> Any:
    """Returns a flag's value as it may be written down. A credential is hidden. A value that may be one, as of
    --stop_token, leaves a digest, so that two of them still make two runs."""
    name = name.lstrip("-").replace("-", "_")
    if value and not SWITCH.fullmatch(str(value)):
        if CREDENTIAL.search(name):
            return HIDDEN
        if MAYBE_SECRET.search(name):
            return HIDDEN + digest(value)[:8]
    if isinstance(value, list):
        return [without_secrets(name, item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"\w+://\S+", value):
        return re.sub(r"(?<=://)[^/@]+@", f"{HIDDEN}@", value).split("?")[0]
    return value


def settings_of(config: Flags) -> dict[str, Any]:
    """Returns every flag's value, without secrets."""
    settings = {field.name: vars(config)[field.name] for field in dataclasses.fields(config)} | config.passed_on
    return {name: without_secrets(name, value) for name, value in settings.items()}


def command_line() -> str:
    """Returns the command that started this process, without secrets."""
    return as_command(["python", *(word for word in sys.argv if not word.startswith("--local_rank"))])


def as_command(words: list[str]) -> str:
    """Joins words for a shell, without secrets."""
    words = list(words)
    for index, word in enumerate(words):
        name, equals, value = word.partition("=")
        if word.startswith("--"):
            words[index] = name + equals + without_secrets(name, value)
        elif index:
            words[index] = without_secrets(words[index - 1] if words[index - 1].startswith("--") else "", word)
    return shlex.join(words)


def training_settings(config: Flags) -> dict[str, Any]:
    """Returns the settings that can change the result."""
    free = {*config.names_with("free"), *config.free_on_resume}
    return {name: value for name, value in settings_of(config).items() if name not in free}


def at_default(config: Flags) -> set[str]:
    """Returns the flags that stand at their default."""
    return {field.name for field in dataclasses.fields(config) if vars(config)[field.name] == default_of(field)}


def named_folder(label: str, values: dict[str, Any], rows_per_rank: int | None) -> Path:
    return Path("runs") / f"{label}-{digest([values, rows_per_rank])[:6]}"


def default_folder(config: Flags, recipe: Path, rows_per_rank: int | None) -> Path:
    """Returns runs/RECIPE-MODEL-DATA-HASH: the folder of the run that this command began, or else a new one."""
    model = config.model if "model" in config.given else config.init_adapter or config.model
    data = config.mix[0] if config.mix else config.data
    parts = [recipe.stem, Path(model).name, Path(str(data)).name.split(".")[0]]
    label = "-".join(re.sub(r"[^\w.-]+", "_", part)[:40] for part in parts)

    settings = training_settings(config)
    own = next((names for names in map(str.split, FIRST_RECIPE_FLAGS) if settings.keys() >= set(names)), [])
    unused = at_default(config) - {*FIRST_FLAGS.split(), *own}
    folder = named_folder(label, {name: settings[name] for name in settings.keys() - unused}, rows_per_rank)
    older = older_runs(Path("runs").glob(f"{label}-*"))
    return released.load("runs").find_folder(config, older, label, rows_per_rank, folder) if older else folder


def older_runs(folders: Iterable[Path]) -> dict[Path, dict[str, Any]]:
    """Returns the records of those runs that an earlier release began."""
    records = {}
    for folder in sorted(folders):
        with contextlib.suppress(UserError, AttributeError):  # another run's damaged record is not our concern
            record = read_json(folder / "run.json")
            if record.get("is_older", True):
                records[folder] = record
    return records


def identity_of(config: Flags, resolved: dict[str, Any]) -> dict[str, Any]:
    """Returns what must stay the same for a run to go on. In `resolved`, leave out what the run does not use."""
    by_content = config.names_with("resolved")
    return {name: value for name, value in training_settings(config).items() if name not in by_content} | resolved


def differences(before: dict[str, Any], now: dict[str, Any], config: Flags) -> dict[str, list[Any]]:
    """Returns the old and the new value of each setting in which the identity `now` differs from a stored run's."""
    unused = at_default(config)
    found = {}
    for name in before | now:
        was, value = before.get(name), now.get(name)
        if name == "draft" and was and value:  # its dtype is compared as the run's
            was = was | {"torch_dtype": value.get("torch_dtype")}
        hidden = HIDDEN in (was, value) and (was is None or value is None or str(value).startswith(HIDDEN))
        is_new = name not in before and name in unused
        is_repeated = name == "gradient_clipping" and "grad_clip" in now  # DeepSpeed's name for that flag
        if not (is_new or is_repeated or hidden) and digest(was) != digest(value):
            found[name] = [was, value]
    return found


def refuse_differences(folder: Path, before: dict[str, Any], now: dict[str, Any], config: Flags) -> None:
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
