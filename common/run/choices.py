"""The defaults that depend on the model or the data: LoRA's rate, the batch and the warm-up."""

import math

from common.checks import Finding
from common.console import say
from common.data.prepare import Data
from common.declare import declared
from common.flags import RecipeFlags
from common.run.engine import Engine

WANTED_STEPS = 50
LORA_SHAPE_FLAGS = {
    "lora_r",
    "lora_rank",
    "lora_alpha",
    "lora_expert_r",
    "lora_targets",
    "lora_module_name",
    "trainable",
}


def lora_rate(alpha: float, width: int) -> float:
    """Returns LoRA's default learning rate. An update grows with alpha and with the model's width."""
    rate = 4.5e-4 * math.sqrt(16 / alpha * 1024 / width)
    return float(f"{rate:.2g}")


def is_automatic(config: RecipeFlags, name: str) -> bool:
    """Whether a flag of a new run has only the `auto` of its declaration."""
    is_open = name in config.found.left_open and not config.found.record
    return is_open and getattr(config, name) == declared(type(config), name, "auto")


def choose_rates(
    config: RecipeFlags, data: Data, engine: Engine, alpha: float, width: int, only_adapters: bool
) -> None:
    """Gives a run with adapters of this `alpha` LoRA's rate. Weights that train in full keep the recipe's own."""
    if not is_automatic(config, "learning_rate"):
        return
    if data.is_grouped or data.new_tokens:  # preferences and rewards need far lower rates
        return
    if not only_adapters:
        has_one_rate = {"optimizer", "scheduler"} & engine.resume_identity.keys()  # of a DeepSpeed file
        if has_one_rate or "full_learning_rate" not in config.values():
            say("Some weights train in full, and this run has one rate for all, so it takes that of full tuning.")
            return
        config.choose(full_learning_rate=config.learning_rate)
    config.learning_rate = lora_rate(alpha, width)


def default_batch_size(config: RecipeFlags, rows: int) -> int:
    """Returns the recipe's usual batch, or a smaller one if that would leave a run on these rows few steps."""
    usual = config.rows_per_rank * config.planned_ranks
    if config.max_steps or not rows:
        return usual
    return max(1, min(usual, int(rows * config.num_epochs / WANTED_STEPS)))


def shorten_warmup(config: RecipeFlags, steps: int) -> None:
    """Keeps a default warm-up within a tenth of the run."""
    if is_automatic(config, "warmup_steps"):
        vars(config)["warmup_steps"] = min(vars(config)["warmup_steps"], max(1, steps // 10))


def unused_lora_flags(config: RecipeFlags) -> list[Finding]:
    """Returns the check that fails if a run without adapters was given their shape."""
    names = sorted(LORA_SHAPE_FLAGS.intersection(config.given_lora_flags()))
    if not names:
        return []
    message = f"--{names[0]} is for LoRA, but this run would train all weights. Turn LoRA on, or remove that flag."
    return [Finding("unused_lora_flags", message)]
