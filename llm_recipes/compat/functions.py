"""Functions of earlier releases, written with today's."""

import dataclasses
import importlib
import io
from typing import Any

from common import workarounds
from common.data.opening import encoding_of_text
from common.data.prepare import held_out_rows
from common.data.tokenise import TokenCaches
from common.engines.ds_config import DeepSpeedSetup, read_ds_file
from common.errors import UserError
from common.flags import Flags
from common.run.origin import settle_origin
from fast_lm.adapters import go_on_from_first_stage
from fast_lm.export.adapter import merge_lora
from fast_lm.export.opening import Result, open_result
from fast_lm.inference.samples import answer_rows as answer_rows
from fast_lm.inference.server import Server
from fast_lm.model.family import expert_layout
from fast_lm.model.layers import Layers
from fast_lm.model.linear import Linear, Lora, factor_names
from fast_lm.model.lora import adaptable, add_lora
from fast_lm.plan.activations import widths_of

# ---- models and plans


def unsupported_layout(module: Any) -> list[str]:
    return [] if expert_layout(module) else ["a layout of its own"]


def adapt(model: Any, flags: Flags, targets: list[str], lora: Lora) -> None:
    lora = dataclasses.replace(lora, rslora=flags.use_rslora)
    if flags.found.first_stage:
        go_on_from_first_stage(model, flags, targets, lora)
    else:
        add_lora(model, targets, lora)


def layer_activations(lm: Any, dtype: Any) -> tuple[int, int]:
    widths = widths_of(lm)
    passing = max(widths.attention_backward, widths.mlp_backward)
    return int((widths.attention + widths.mlp) * dtype.itemsize), int(passing * dtype.itemsize)


def planned_ranks(flags: Flags) -> int:
    return flags.planned_ranks


def advice(flags: Any, plan: Any) -> str:
    """Advises a run that does not fit, and whose recipe cannot plan it again."""
    if plan.peak_bytes - plan.per_rank["activations"] > plan.device_bytes:
        return f"Weights and optimiser alone are too large: {flags.memory_advice}."
    fixes = ["lower --micro_batch_size or --micro_batch_tokens"] * (plan.micro_batch_size > 1)
    fixes += ["turn on --gradient_checkpointing"] * (not flags.gradient_checkpointing) + ["lower --max_length"]
    return f"The activations are too large: {', or '.join(fixes)}."


# ---- reading data


def decode(path: Any, file: Any) -> Any:
    encoding = encoding_of_text(path, file.read(2**20))
    file.seek(0)
    return io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf_8" else encoding, errors="surrogateescape")


def tokenise(source: Any, flags: Any, tokenizer: Any, encoding: Any, partition_tokens: int | None = None) -> Any:
    return TokenCaches(flags, tokenizer, encoding).rows_of(source, partition_tokens)


# ---- results


def read_first_stage(config: Flags, stored: dict[str, Any] | None) -> None:
    config.found.record = stored
    config.found.is_resumed = bool(stored)
    settle_origin(config)


def finished_run(name: str) -> tuple[Any, dict[str, Any]]:
    result = open_result(name)
    if result.folder.name != "final" or "id" not in result.record:
        raise UserError(f"'{name}' is not the folder of a finished run.")
    return result.folder.parent, result.record


def ask_server(result: Result, data: str, url: str) -> list[dict[str, Any]]:
    server = Server(url, "--url")
    server.choose_model(None)
    rows = held_out_rows(data, result.flags, result.tokenizer)
    return importlib.import_module("llm_recipes.evaluate").served_samples(server, result, rows, None)


def load(flags: Any, adapter_folder: Any = None) -> Any:
    """Returns the model with any adapter merged into its weights."""
    result = Result(None, {}, flags, Layers())
    if adapter_folder:
        result = open_result(str(adapter_folder), model=flags.model, dtype=flags.dtype)
    return _merged(result)


def _merged(result: Result) -> Any:
    lm = result.load(quantized=False)["tuned"].model.lm
    modules: list[Any] = [module for module in adaptable(lm).values() if module.lora]
    for module in modules:
        is_linear = isinstance(module, Linear)
        for name in ["weight"] if is_linear else module.layout.matrices:
            weight, (down, up) = getattr(module, name), (getattr(module, factor) for factor in factor_names(name))
            change = merge_lora(weight.new_zeros(()), down, up, module.lora.scale, False)
            change = change.mT if not is_linear and module.layout.transposed else change
            # A new parameter, since a head may share its own with the embedding.
            setattr(module, name, type(weight)((weight + change).to(weight.dtype), requires_grad=False))
            for factor in factor_names(name):
                delattr(module, factor)
        module.lora = None
    return lm


def load_models(final: Any, settings: dict[str, Any], with_base: bool) -> dict[str, Any]:
    result = open_result(str(final))
    models = {"target" if result.is_draft else "tuned": _merged(result)}
    if with_base and not result.is_draft:
        models["base"] = load(Flags(model=settings["model"], trust_remote_code=settings["trust_remote_code"]))
    return models


# ---- what `DeepSpeedSetup` has replaced


def _setup(config: dict[str, Any] | None, flags: Any = None) -> DeepSpeedSetup:
    setup = DeepSpeedSetup(flags, None)
    setup.config = config or {}
    return setup


def read_ds_config(name: str, dtype: Any) -> dict[str, Any]:
    workarounds.clear_stale_build_locks()
    return read_ds_file(name, dtype)


def sharding_of(config: dict[str, Any] | None) -> Any:
    return _setup(config).sharding


def result_shaping(config: dict[str, Any] | None) -> dict[str, Any]:
    return _setup(config).resume_identity


def stated_rows_per_rank(flags: Any, config: dict[str, Any], default: int) -> int:
    return _setup(config, flags).rows_per_rank(default)


def settle_flags(flags: Any, deepspeed: str | None) -> dict[str, Any] | None:
    trainer_flags = importlib.import_module("common.engines.trainer_flags")  # Trainer is slow to import
    return trainer_flags.settle_trainer_flags(flags, deepspeed).config or None
