"""The import paths and names of earlier releases. When you move or rename something that was public, add a line here.

It imports no library until an old name is asked for.
"""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from types import CodeType, ModuleType
from typing import Any

FUNCTIONS, CONSTANTS = "llm_recipes.compat.functions", "llm_recipes.compat.constants"

# The packages that have left common/, with their modules -> today's.
MOVED_PACKAGES = {name: f"fast_lm.{name}" for name in ("export", "inference", "model", "ops", "weights")}
MOVED_PACKAGES["tools"] = "llm_recipes"
# What those packages offered themselves, by the old path of its module.
EXPORTS = {
    "export": {"export.result": "result_writer save_tokenizer"},
    "inference": {
        "inference.evaluate": "evaluation_batches held_out_loss held_out_metrics",
        "inference.generate": "model_answerer",
        "inference.prompts": "first_prompt_ids",
        "inference.regenerate": "regenerate",
        "inference.server": "server_answerer",
    },
    "model": {
        "model.blocks": "make_blocks_lean",
        "model.build": "blocks_of empty_model",
        "model.experts": "Experts expert_ranges",
        "model.family": "is_stock_experts roles_of routers",
        "model.frozen": "load_teacher",
        "model.layers": "adapt warn_of_whole_modules",
        "model.linear": "Lora",
        "model.load": "load_weights",
        "model.lora": "adaptable add_lora block_linears ends_with is_adapter match_modules routed_experts",
        "model.packed_lm": "PackedLM",
        "model.precision": "set_precision",
        "model.untrained": "warn_of_untrained_stop",
        "ops.quantized": "Quantization",
    },
    "ops": {"ops.attention": "RowBounds attend", "ops.cross_entropy": "CHUNK_LOGITS"},
    "weights": {"weights.hub": "model_fingerprint", "weights.skeleton": "stock_skeleton"},
}
# Old path under common/ -> today's. Both give the same module object.
MOVED_MODULES = {
    "blocks": "fast_lm.model.blocks",
    "checkpoint.adapter": "fast_lm.export.adapter",
    "checkpoint.export": "fast_lm.export.merged",
    "checkpoint.hub": "common.hub",
    "checkpoint.litgpt": "fast_lm.weights.litgpt",
    "checkpoint.load": "fast_lm.model.load",
    "checkpoint.pickled": "fast_lm.weights.pickled",
    "checkpoint.quantized": "fast_lm.ops.quantized",
    "checkpoint.untrained": "fast_lm.model.untrained",
    "checkpoint.weights": "fast_lm.weights.reader",
    "checkpoint.zero": "common.engines.zero",
    "compat": FUNCTIONS,
    "data.first_release": "llm_recipes.compat.reading",
    "data.formats": "common.data.file_formats",
    "data.records": "common.data.columns",
    "data.regenerate": "fast_lm.inference.regenerate",
    "data.row_store": "fast_lm.inference.row_store",
    "ds_config": "common.engines.ds_config",
    "experts": "fast_lm.model.experts",
    "export.model_card": "common.run.model_card",
    "inference.evaluate": "common.run.evaluate",
    "linear": "fast_lm.model.linear",
    "lora": "fast_lm.model.lora",
    "masking.attention": "fast_lm.ops.attention",
    "masking.head": "fast_lm.model.head",
    "masking.loss": "fast_lm.model.packed_lm",
    "masking.prefixes": "fast_lm.ops.prefixes",
    "metrics": "common.run.metrics",
    "plan": "fast_lm.plan.memory",
    "run.advice": "llm_recipes.compat.advice",
    "run.plan": "fast_lm.plan.memory",
    "run_folder": "common.run.folder",
    "trainer_flags": "common.engines.trainer_flags",
    "weights.hub": "common.hub",
}
# Today's module -> where the names that it had are now -> those names, as `name` or `old=new`.
MOVED_NAMES = {
    "common.data": {"fast_lm.inference.row_store": "RowStore"},
    "common.data.batches": {"common.data.batches": "deal=make_micro_batches FILLER=DUMMY_ROW Schedule=BatchSampler"},
    "common.data.columns": {
        CONSTANTS: "PREFERENCE",
        "common.data.cells": "as_text",
        "common.data.messages": "ROLES",
        "common.masking.chat": "Message",
        "common.data.shapes": "ANSWER_COLUMNS CHAT_COLUMNS PROMPT_COLUMNS TOKEN_COLUMNS Tokens preference_chat",
    },
    "common.data.corpora": {"common.data.mixture": "DRAWS_IN_BLOCK"},
    "common.data.encode": {"common.data.workers": "BATCH_CHARACTERS=CHUNK_CHARACTERS"},
    "common.data.file_formats": {
        FUNCTIONS: "decode",
        "common.data.json_files": "Decimal MAX_NESTING TOO_DEEP _DECODER",
        "common.data.opening": "MAX_ROW_CHARACTERS TOO_LARGE",
        "common.data.tables": "DELIMITERS",
    },
    "common.data.prepare": {
        CONSTANTS: "ROW_FLAGS",
        FUNCTIONS: "tokenise",
        "llm_recipes.compat.reading": "warn_of_first_choice",
    },
    "common.data.sources": {"llm_recipes.compat.reading": "data_files"},
    "common.engines.ds_config": {
        FUNCTIONS: "read_ds_config result_shaping sharding_of stated_rows_per_rank",
        "common.engines.ds_config": "adopt=override_flag adopt_settings=override_flags",
        "common.engines.step": "gradient_norm_reader",
    },
    "common.engines.trainer_flags": {FUNCTIONS: "settle_flags"},
    "common.flags": {CONSTANTS: "NOT_NEGATIVE POSITIVE"},
    "common.hub": {"fast_lm.weights.skeleton": "load_config"},
    "common.ranks": {
        "common.ranks": "gather=all_gather total=all_reduce_sum",
        "common.workarounds": "wait_for_gloo_threads",
    },
    "common.run": {
        FUNCTIONS: "planned_ranks",
        "common.run.training": "MAX_SKIPPED_IN_A_ROW SECONDS_BETWEEN_SAVES",
        "fast_lm.export.opening": "open_model",
        "fast_lm.plan.memory": "Plan make_plan",
        "llm_recipes.compat.runs": "Run",
    },
    "common.run.folder": {
        CONSTANTS: "FREE RESOLVED",
        FUNCTIONS: "finished_run",
        "common.run.folder": "refuse_other_rows=warn_of_other_rows",
        "common.run.identity": """SECRET=CREDENTIAL SWITCH command_line identity_of settings_of training_settings
            without_secrets""",
        "common.run.model_card": "write_model_card",
        "common.run.record": "FORMAT_VERSION LIBRARIES",
    },
    "common.run.identity": {CONSTANTS: "FREE LATER_FREE RESOLVED"},
    "common.run.metrics": {"common.run.curves": "plot_curves"},
    "common.run.result": {
        CONSTANTS: "USE_SETTINGS",
        FUNCTIONS: "read_first_stage",
        "fast_lm.export.opening": "Loaded Result open_model open_result",
    },
    "fast_lm.export.adapter": {"fast_lm.export.peft_reader": "Adapter"},
    "fast_lm.export.gguf": {"fast_lm.export.ollama": "modelfile"},
    "fast_lm.export.merged": {
        "fast_lm.export.adapter": "PEFT_EXPERT_PATHS PEFT_PREFIX save_adapter",
        "fast_lm.export.result": "result_writer save_tokenizer",
    },
    "fast_lm.export.result": {"common.data.tokenizer": "TOKENIZER_PATTERNS"},
    "fast_lm.inference.regenerate": {
        "fast_lm.inference.generate": "DECODING model_answerer",
        "fast_lm.inference.server": "server_answerer",
    },
    "fast_lm.ops.low_rank": {"llm_recipes.compat.ops": "LowRankUpdate"},
    "fast_lm.model.lora": {"fast_lm.model.linear": "is_adapter"},
    "fast_lm.model.experts": {
        CONSTANTS: "MATRICES SUPPORTED_LAYOUT",
        FUNCTIONS: "unsupported_layout",
        "common.checkpoint.state": "expert_ranges",
        "fast_lm.model.family": "is_stock_experts routers",
        "fast_lm.ops.grouped": "grouped_product",
    },
    "fast_lm.model.head": {"fast_lm.ops.cross_entropy": "CHUNK_LOGITS"},
    "fast_lm.model.layers": {FUNCTIONS: "adapt", "fast_lm.adapters": "LORA_FLAGS TARGET_FLAGS"},
    "fast_lm.model.load": {
        "fast_lm.model.build": "blocks_of empty_model parameter_counts",
        "fast_lm.model.precision": "set_precision",
    },
    "fast_lm.model.packed_lm": {"common.run.evaluate": "evaluation_batches held_out_loss"},
    "fast_lm.model.rope": {CONSTANTS: "STOCK_NAME"},
    "fast_lm.ops.attention": {"fast_lm.model.attention": "packed_attention", "fast_lm.model.family": "why_not_packed"},
    "fast_lm.plan.memory": {
        FUNCTIONS: "layer_activations planned_ranks",
        "fast_lm.plan.activations": "ALLOCATOR_SLACK UNEVEN_ROUTING",
        "fast_lm.plan.terms": "RUNTIME_BYTES",
    },
    "fast_lm.weights.litgpt": {"common.hub": "CONFIGS=LITGPT_CONFIGS WEIGHTS=LITGPT_WEIGHTS is_litgpt"},
    "fast_lm.weights.reader": {CONSTANTS: "SCALE", "fast_lm.weights.quantized_formats": "dequantize_fp8"},
    "llm_recipes.evaluate": {FUNCTIONS: "ask_server"},
    "llm_recipes.chat": {FUNCTIONS: "load load_models"},
    FUNCTIONS: {
        CONSTANTS: "MATRICES SCALE SUPPORTED_LAYOUT",
        "common.released": "install",
        "llm_recipes.compat.names": "MOVED_MODULES MOVED_NAMES",
        "llm_recipes.compat.runs": "Run",
    },
}


def find_name(module: str, name: str) -> Any:
    """Returns what one of today's modules had under this name."""
    if module == "common" and name in MOVED_PACKAGES | MOVED_MODULES:
        return importlib.import_module(f"common.{name}")
    for home, entries in MOVED_NAMES.get(module, {}).items():
        for old, _, new in (entry.partition("=") for entry in entries.split()):
            if old == name:
                return getattr(importlib.import_module(home), new or old)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def find_module(path: str) -> importlib.machinery.ModuleSpec | None:
    """Returns how to import an old path under common/, if it is one."""
    name = path.removeprefix("common.")
    if name in MOVED_PACKAGES:
        return importlib.machinery.ModuleSpec(path, _OldPackage(), is_package=True)  # type: ignore[arg-type]
    package, _, rest = name.partition(".")
    today = MOVED_MODULES.get(name) or (package in MOVED_PACKAGES and f"{MOVED_PACKAGES[package]}.{rest}")
    spec = importlib.util.find_spec(today) if today else None
    return spec and importlib.machinery.ModuleSpec(path, _OldPath(spec), origin=spec.origin)  # type: ignore[arg-type]


class _OldPath:
    """Answers an import with today's module, and `python -m` with its code."""

    def __init__(self, today: Any) -> None:
        self.today = today

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        today = sys.modules[module.__name__] = importlib.import_module(self.today.name)
        vars(today).setdefault("__getattr__", functools.partial(find_name, today.__name__))

    def get_code(self, name: str) -> CodeType:
        return self.today.loader.get_code(self.today.name)


class _OldPackage:
    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, package: ModuleType) -> None:
        found: dict[str, Any] = {}
        for home, names in EXPORTS.get(package.__name__.removeprefix("common."), {}).items():
            found |= {name: getattr(importlib.import_module(f"common.{home}"), name) for name in names.split()}
        vars(package).update(found, __all__=list(found))
