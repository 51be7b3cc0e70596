"""Carries out a peft `LoraConfig` with our layers, or continues the adapters of --init_adapter."""

import copy
import re
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PreTrainedModel

from common.console import say, warn
from common.errors import UserError
from common.flags import Flags
from fast_lm.export.opening import initial_layers
from fast_lm.model.experts import Experts
from fast_lm.model.linear import Lora
from fast_lm.model.lora import adaptable, add_lora, ends_with, match_modules
from fast_lm.model.options import check_lora_options, lacks
from fast_lm.model.trained_modules import TrainedModules

if TYPE_CHECKING:
    from peft import LoraConfig

# The recipes' names for each setting of an adapter, and for its targets.
LORA_FLAGS = {"rank": {"lora_r", "lora_rank", "lora_dim"}, "alpha": {"lora_alpha"}, "rslora": {"use_rslora"}}
TARGET_FLAGS = """lora_targets trainable lora_module_name lora_experts lora_query lora_key lora_value lora_projection
    lora_mlp lora_head""".split()


def add_adapters(model: PreTrainedModel, flags: Flags, config: "LoraConfig") -> None:
    """Gives an `empty_model` the adapters and the `modules_to_save` of this config, and freezes the rest. A later call
    adds more. With --init_adapter it gets that one's instead, which neither a flag nor an edit may contradict."""
    check_lora_options(config)
    targets = _targets(model, config)
    loras = _settings_of(model, config, targets, _expert_rank(model, flags, config))
    in_full = _modules_to_save(model, config.modules_to_save or [])
    if flags.found.initial_adapter:
        initial = initial_layers(flags)
        _refuse_edits(flags, config, loras, initial)
        usual = Lora(config.r, config.lora_alpha, config.lora_dropout, config.use_rslora)
        _continue_adapters(model, flags, targets, usual, initial)
        if "modules_to_save" not in flags.given:
            return
    else:
        by_settings = defaultdict(list)
        for name, lora in loras.items():
            by_settings[lora].append(name)
        for lora, names in by_settings.items():
            add_lora(model, names, lora)

    for entry, module in in_full:
        if any(getattr(part, name, None) for part in module.modules() for name in ("lora", "codec", "codecs")):
            raise UserError(f"--modules_to_save: '{entry}' is quantised or has an adapter. Remove it from the list.")
        module.requires_grad_(True)


def _targets(model: PreTrainedModel, config: "LoraConfig") -> list[str]:
    """Names the modules to adapt. A set of routed experts counts as one module, and a router as none."""
    wanted = config.target_modules or []
    if wanted == "all-linear":
        names = match_modules(model, wanted, "target_modules")
    elif isinstance(wanted, str):
        names = [name for name in adaptable(model) if re.fullmatch(wanted, name)]
    else:
        names = [name for name in adaptable(model) if name in wanted]
        endings = sorted(set(wanted) - set(names))
        names += match_modules(model, ",".join(endings), "target_modules") if endings else []
    chosen = {*names, *_experts_of(model, config.target_parameters or [])}
    names = [name for name in adaptable(model) if name in chosen]

    kept = [name for name in names if _passes_filters(config, name)]
    if config.exclude_modules and all(_passes_filters(config, name, only_exclusion=True) for name in names):
        raise UserError(f"exclude_modules={config.exclude_modules} matches none of the targets. Correct or remove it.")
    if not kept:
        raise UserError("No module is left for LoRA to adapt. Turn at least one target on.")
    return kept


def _passes_filters(config: "LoraConfig", name: str, only_exclusion: bool = False) -> bool:
    """Asks peft whether `exclude_modules` and `layers_to_transform` leave this module in."""
    from peft.tuners.tuners_utils import check_target_module_exists

    probe = copy.copy(config)
    probe.target_modules = {name.rpartition(".")[2]}  # peft would not filter a full name
    probe.modules_to_save = None
    if only_exclusion:
        probe.layers_to_transform = None
    return bool(check_target_module_exists(probe, name))


def _experts_of(model: PreTrainedModel, parameters: list[str]) -> list[str]:
    """Names the sets of experts whose two matrices `target_parameters` names."""
    names, unmatched = [], set(parameters)
    for name, module in adaptable(model).items():
        matrices = [f"{name}.{matrix}" for matrix in module.layout.matrices] if isinstance(module, Experts) else []
        hits = [{entry for entry in parameters if ends_with(matrix, entry)} for matrix in matrices]
        if hits and all(hits):
            names.append(name)
            unmatched -= set().union(*hits)
    if unmatched:
        lacks(f"target_parameters=[{min(unmatched)!r}], only both matrices of a set of experts")
    return names


def _expert_rank(model: PreTrainedModel, flags: Flags, config: "LoraConfig") -> int:
    """Returns the rank for routed experts. By default, a token's experts have the rank of a dense layer together."""
    is_flags_rank = config.r in [getattr(flags, name, None) for name in LORA_FLAGS["rank"]]
    if "lora_expert_r" in flags.given:
        if not any(isinstance(module, Experts) for module in adaptable(model).values()):
            raise UserError(f"{flags.model} has no routed experts. Remove --lora_expert_r.")
    elif not is_flags_rank:  # a rank that the recipe states itself
        return config.r
    return flags.lora_expert_r or max(1, config.r // model.family.experts_a_token)


def _settings_of(model: PreTrainedModel, config: "LoraConfig", targets: list[str], expert_rank: int) -> dict[str, Lora]:
    experts = {name for name in targets if isinstance(model.get_submodule(name), Experts)}
    usual_ranks = {name: expert_rank if name in experts else config.r for name in targets}
    ranks = _apply_pattern(model, usual_ranks, config, "rank_pattern")
    # Experts keep the scale of the dense adapters. With all of alpha on a low rank, their updates are too noisy.
    power = 0.5 if config.use_rslora else 1
    usual_alphas = dict.fromkeys(targets, config.lora_alpha)
    for name in experts:
        if ranks[name] == expert_rank != config.r:
            usual_alphas[name] *= (expert_rank / config.r) ** power
    alphas = _apply_pattern(model, usual_alphas, config, "alpha_pattern")
    is_gaussian = config.init_lora_weights == "gaussian"
    return {
        name: Lora(ranks[name], alphas[name], config.lora_dropout, config.use_rslora, is_gaussian) for name in targets
    }


def _apply_pattern(model: PreTrainedModel, usuals: dict[str, Any], config: "LoraConfig", option: str) -> Any:
    """Returns each target's value: that of the first key that matches the end of its name, as in peft, or else its
    usual one."""
    pattern = getattr(config, option) or {}
    values, used = {}, set()
    for name, usual in usuals.items():
        module = model.get_submodule(name)
        matrices = [f"{name}.{matrix}" for matrix in module.layout.matrices] if isinstance(module, Experts) else [name]
        keys = {_first_match(pattern, name, matrix) for matrix in matrices}
        if len({pattern.get(key, usual) for key in keys}) > 1:
            lacks(f"{option} that sets the two matrices of {name} apart")
        used |= keys
        values[name] = pattern.get(keys.pop(), usual)
    if unused := pattern.keys() - used:
        raise UserError(f"{option}: '{min(unused)}' decides nothing among the targets. Correct or remove it.")
    return values


def _first_match(pattern: dict[str, Any], *names: str) -> Any:
    return next((key for key in pattern if any(re.fullmatch(rf"(.*\.)?({key})", name) for name in names)), None)


def _modules_to_save(model: PreTrainedModel, entries: list[str]) -> list[tuple[str, nn.Module]]:
    by_role = {"embed_tokens": [model.get_input_embeddings()], "lm_head": [model.get_output_embeddings()]}
    found = []
    for entry in entries:
        modules = by_role.get(entry) or [module for name, module in model.named_modules() if ends_with(name, entry)]
        if not modules:
            raise UserError(f"--modules_to_save: '{entry}' is missing from this model. Remove it from the list.")
        found += [(entry, module) for module in modules]
    return found


def _refuse_edits(flags: Flags, config: "LoraConfig", loras: dict[str, Lora], initial: TrainedModules) -> None:
    """Refuses what a copy has written into its `LoraConfig`, unless --init_adapter has just those adapters."""
    options = ("rank_pattern", "alpha_pattern", "exclude_modules", "layers_to_transform")
    edited = [name for name in options if getattr(config, name) not in (None, {})]
    if config.init_lora_weights is not True:
        edited.append("init_lora_weights")
    for option, setting in (("r", "rank"), ("lora_alpha", "alpha"), ("use_rslora", "rslora")):
        if getattr(config, option) not in [getattr(flags, name, None) for name in LORA_FLAGS[setting]]:
            edited.append(option)
    if not edited:
        return
    shapes = [{name: (x.rank, x.scale) for name, x in each.items()} for each in (loras, initial.loras)]
    if shapes[0] != shapes[1]:
        raise UserError(
            f"--init_adapter has other adapters than the recipe's {edited[0]} asks for. Remove one of them."
        )


def _continue_adapters(
    model: PreTrainedModel, flags: Flags, targets: list[str], lora: Lora, initial: TrainedModules
) -> None:
    """Gives the model the adapters of --init_adapter. A given flag that asks for other `targets` or another `lora` is
    an error."""
    for setting, names in LORA_FLAGS.items():
        has = {getattr(own, setting) for own in initial.loras.values()}
        given = flags.given & names
        if given and getattr(lora, setting) not in has:
            raise UserError(f"--init_adapter has {setting} {min(has)}, which cannot change. Remove --{min(given)}.")
    given = flags.given.intersection(TARGET_FLAGS)
    others = set(targets) ^ initial.loras.keys()
    if given and others:
        raise UserError(f"--{min(given)} and --init_adapter disagree on {min(others)}. Remove the first.")
    stated = {name: str(getattr(flags, name)).lower() for name in flags.given}
    only_adapters = stated.get("only_optimize_lora") == "true" or stated.get("modules_to_save") == "none"
    experts = {name for name, module in adaptable(model).items() if isinstance(module, Experts)}
    expert_ranks = {own.rank for name, own in initial.loras.items() if name in experts}
    if "lora_expert_r" in flags.given and expert_ranks != {flags.lora_expert_r}:
        raise UserError("--init_adapter decides the experts' rank, which cannot change. Remove --lora_expert_r.")
    if initial.in_full and only_adapters:
        raise UserError(
            f"--init_adapter also trains {initial.in_full[0]}, which cannot be left out. Remove --modules_to_save none "
            "or --only_optimize_lora; or merge it, and give that as --model."
        )
    if initial.quantization and initial.quantization != model.base_quantization:
        warn(
            f"--init_adapter was trained on a base in {initial.quantization.bits} bits, which this run holds otherwise."
        )
    initial.apply(model, lora.dropout)
    say(f"Continuing the {len(initial.loras):,} adapters of {flags.init_adapter}")
