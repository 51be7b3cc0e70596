"""Keeps the import paths, names and behaviour of the first release, which users' copied recipes rely on.

Today's recipes and the rest of common/ never use it. When you move or rename something public, add a line here.
It imports no library until an old name is asked for.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import io
import operator
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

# Old path -> today's. Both give the same module object.
MOVED_MODULES = {
    "blocks": "model.blocks",
    "checkpoint.adapter": "export.adapter",
    "checkpoint.export": "export.merged",
    "checkpoint.hub": "weights.hub",
    "checkpoint.litgpt": "weights.litgpt",
    "checkpoint.load": "model.load",
    "checkpoint.pickled": "weights.pickled",
    "checkpoint.quantized": "ops.quantized",
    "checkpoint.untrained": "model.untrained",
    "checkpoint.weights": "weights.reader",
    "checkpoint.zero": "engines.zero",
    "data.formats": "data.file_formats",
    "data.records": "data.columns",
    "data.regenerate": "inference.regenerate",
    "ds_config": "engines.ds_config",
    "experts": "model.experts",
    "linear": "model.linear",
    "lora": "model.lora",
    "masking.attention": "ops.attention",
    "masking.head": "model.head",
    "masking.loss": "model.packed_lm",
    "masking.prefixes": "ops.prefixes",
    "metrics": "run.metrics",
    "plan": "run.plan",
    "run_folder": "run.folder",
    "trainer_flags": "engines.trainer_flags",
}
# Today's module -> where the names that it had are now -> those names, as `name` or `old=new`.
MOVED_NAMES = {
    "data.batches": {"data.batches": "deal=make_micro_batches FILLER=DUMMY_ROW Schedule=BatchSampler"},
    "data.columns": {"data.messages": "ROLES"},
    "data.corpora": {"data.mixture": "DRAWS_IN_BLOCK"},
    "data.encode": {"data.workers": "BATCH_CHARACTERS=CHUNK_CHARACTERS"},
    "data.file_formats": {
        "compat": "decode",
        "data.json_files": "Decimal MAX_NESTING TOO_DEEP _DECODER",
        "data.opening": "MAX_ROW_CHARACTERS TOO_LARGE",
        "data.tables": "DELIMITERS",
    },
    "data.prepare": {"compat": "tokenise"},
    "data.sources": {"data.first_release": "data_files"},
    "engines.ds_config": {
        "engines.ds_config": "adopt=override_flag adopt_settings=override_flags",
        "engines.step": "gradient_norm_reader step_was_skipped",
        "compat": "read_ds_config result_shaping sharding_of stated_rows_per_rank",
    },
    "engines.trainer_flags": {"compat": "settle_flags"},
    "export.adapter": {"export.peft_reader": "Adapter"},
    "export.merged": {
        "export.adapter": "PEFT_EXPERT_PATHS PEFT_PREFIX save_adapter",
        "export.result": "result_writer save_tokenizer",
    },
    "inference.regenerate": {
        "inference.generate": "Answerer DECODING model_answerer",
        "inference.prompts": "first_prompt read_prompts",
        "inference.server": "server_answerer",
    },
    "model.experts": {
        "compat": "MATRICES SUPPORTED_LAYOUT unsupported_layout",
        "model.family": "is_stock_experts routers",
        "ops.grouped": "grouped_product",
    },
    "model.head": {"ops.cross_entropy": "CHUNK_LOGITS"},
    "model.load": {"model.build": "blocks_of empty_model parameter_counts", "model.precision": "set_precision"},
    "model.packed_lm": {"inference.evaluate": "evaluation_batches held_out_loss"},
    "ops.attention": {"model.attention": "packed_attention", "model.family": "why_not_packed"},
    "ranks": {"ranks": "gather=all_gather total=all_reduce_sum", "workarounds": "wait_for_gloo_threads"},
    "run": {"compat": "Run", "run.training": "MAX_SKIPPED_IN_A_ROW SECONDS_BETWEEN_SAVES"},
    "run.folder": {
        "compat": "finished_run",
        "export.model_card": "write_model_card",
        "run.record": "FORMAT_VERSION LIBRARIES",
        "run.identity": """FREE RESOLVED SECRET=CREDENTIAL SWITCH command_line default_folder identity_of
            refuse_differences settings_of training_settings without_secrets""",
    },
    "run.metrics": {"run.curves": "plot_curves"},
    "tools.chat": {"compat": "load load_models"},
    "weights.reader": {"compat": "SCALE", "weights.quantized_formats": "dequantize_fp8"},
}


def _check_head(self: Any) -> None:
    self.check(together=False)


def _factors(self: Any, name: str) -> list[str]:
    prefix = f"{name.removesuffix('weight')}lora_" if name.endswith(".weight") else f"{name}_lora_"
    return [prefix + letter for letter in "AB" if prefix + letter in self.fields]


def _update(self: Any, name: str, expert: int | None, base: Any, as_stored: bool = True) -> Any:
    path, skeleton = name.rpartition(".")[0], self.weights.skeleton
    weights = skeleton.state_dict(keep_vars=True) if self.whole else {}
    tied = [other for other in self.whole if weights[other] is weights.get(name)]
    base = self.read(name if name in tied else tied[0]) if tied else base
    if not (factors := _factors(self, name)):
        return base
    down, up = (self.read(key) if expert is None else self.tensors[key][expert] for key in factors)
    module = skeleton.get_submodule(path)
    transposed = getattr(module, "is_transposed", as_stored and type(module).__name__ == "Conv1D")
    return _module("export.adapter").merge_lora(base, down, up, self.loras[path].scale, transposed)


# Today's module -> (class, old attribute, today's attribute or a method).
RENAMED_ATTRIBUTES: dict[str, list[tuple[str, str, Any]]] = {
    "data.batches": [
        ("Batch", "weight", "loss_weight"),
        ("Batch", "trained", "label_positions"),
        ("BatchSampler", "fullest", "max_tokens"),
    ],
    "data.prepare": [("Data", "fullest", "max_tokens")],
    "export.peft_reader": [("Adapter", "factors", _factors), ("Adapter", "update", _update)],
    "model.packed_lm": [("PackedLM", "head_checked", "checked"), ("PackedLM", "check_head", _check_head)],
    "ops.attention": [("RowBounds", "offsets", "cu_seqlens")],
}


def _module(name: str) -> Any:
    return importlib.import_module(f"common.{name}")


def _find_moved(module: str, name: str) -> Any:
    for home, entries in MOVED_NAMES[module].items():
        for old, _, new in (entry.partition("=") for entry in entries.split()):
            if old == name:
                return getattr(_module(home), new or old)
    raise AttributeError(f"module 'common.{module}' has no attribute {name!r}")


def _alias(name: str) -> property:
    return property(operator.attrgetter(name), lambda instance, value: setattr(instance, name, value))


class _WithOldNames(importlib.machinery.SourceFileLoader):
    """Loads one of today's modules, and adds the names that it used to have."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        name = module.__name__.removeprefix("common.")
        if name in MOVED_NAMES:
            vars(module)["__getattr__"] = functools.partial(_find_moved, name)
        for owner, old, new in RENAMED_ATTRIBUTES.get(name, []):
            owner_class = getattr(module, owner)
            setattr(owner_class, old, new if callable(new) else getattr(owner_class, new, None) or _alias(new))


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers an import of an old path with today's module."""

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        package, _, name = fullname.partition(".")
        if package == "common" and name in MOVED_MODULES:
            return importlib.util.spec_from_loader(fullname, self)
        if package == "common" and name in MOVED_NAMES | RENAMED_ATTRIBUTES:
            spec: Any = importlib.machinery.PathFinder.find_spec(fullname, path)
            spec.loader = _WithOldNames(fullname, spec.origin)
            return spec
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _module(MOVED_MODULES[module.__name__.removeprefix("common.")])


def install() -> None:
    """Makes the old paths and names importable."""
    sys.meta_path.insert(0, _Finder())


# ---- the one layout of experts and of FP8 that the first release knew

MATRICES = ("gate_up_proj", "down_proj")
SCALE = "_scale_inv"
SUPPORTED_LAYOUT = {"has_gate": True, "is_concatenated": True}
SUPPORTED_LAYOUT |= dict.fromkeys(("has_bias", "is_transposed", "has_post_expert_norm"), False)


def unsupported_layout(module: Any) -> list[str]:
    return [] if _module("model.family").expert_layout(module) else ["a layout of its own"]


# ---- reading data


def decode(path: Any, file: Any) -> Any:
    encoding = _module("data.opening").encoding_of_text(path, file.read(2**20))
    file.seek(0)
    return io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf_8" else encoding, errors="surrogateescape")


def tokenise(source: Any, flags: Any, tokenizer: Any, encoding: Any, partition_tokens: int | None = None) -> Any:
    return _module("data.tokenise").TokenCaches(flags, tokenizer, encoding).rows_of(source, partition_tokens)


# ---- functions that `open_result` has replaced


def finished_run(name: str) -> tuple[Any, dict[str, Any]]:
    result = _module("run.result").open_result(name)
    if result.folder.name != "final" or not result.record:
        raise _module("errors").UserError(f"'{name}' is not the folder of a finished run.")
    return result.folder.parent, result.record


def load(flags: Any, adapter_folder: Any = None) -> Any:
    result = _module("run.result").Result(None, {}, flags, _module("model.layers").Layers())
    if adapter_folder:
        result = _module("run.result").open_result(str(adapter_folder), model=flags.model, dtype=flags.dtype)
    return result.load(quantized=False)["tuned"].model.lm


def load_models(final: Any, settings: dict[str, Any], with_base: bool) -> dict[str, Any]:
    result = _module("run.result").open_result(str(final))
    models = {"target" if result.is_draft else "tuned": result.load(quantized=False)["tuned"].model.lm}
    base = _module("flags").Flags(model=settings["model"], trust_remote_code=settings["trust_remote_code"])
    return models | ({"base": load(base)} if with_base and not result.is_draft else {})


# ---- functions that `DeepSpeedSetup` has replaced


def _setup(config: dict[str, Any] | None, flags: Any = None) -> Any:
    setup = _module("engines.ds_config").DeepSpeedSetup(flags, None)
    setup.config = config or {}
    return setup


def read_ds_config(name: str, dtype: Any) -> dict[str, Any]:
    _module("workarounds").clear_stale_build_locks()
    return _module("engines.ds_config").read_ds_file(name, dtype)


def sharding_of(config: dict[str, Any] | None) -> Any:
    return _setup(config).sharding


def result_shaping(config: dict[str, Any] | None) -> dict[str, Any]:
    return _setup(config).resume_identity


def stated_rows_per_rank(flags: Any, config: dict[str, Any], default: int) -> int:
    return _setup(config, flags).rows_per_rank(default)


def settle_flags(flags: Any, deepspeed: str | None) -> dict[str, Any] | None:
    return _module("engines.trainer_flags").settle_trainer_flags(flags, deepspeed).config or None


# ---- `Run`, which was the folder, the start, the steps, the metrics and the end in one


@functools.cache
def _run_class() -> type:
    run = _module("run")

    class Run(run.TrainingRun):  # type: ignore[name-defined]
        def __init__(self, config: Any, recipe: str, rows_per_rank: int) -> None:
            self._folder = folder = run.RunFolder(config, recipe, rows_per_rank)
            self.config, self.recipe, self.rows_per_rank = config, folder.recipe, rows_per_rank
            self.folder, self.record, self.notes = folder.path, folder.record, dict[str, Any]()
            self.step, self.seconds_since_save, self.stopping, self.ended_early = 0, 0.0, False, False
            self.checkpoint = self.print_every = self.progress = None
            self.metrics: Any = None
            self._before_begin: dict[str, Any] = {}

        def schedule(self, data: Any, micro_batch_size: int) -> Any:
            self._schedule = self.sampler = self._folder.batch_sampler(data, micro_batch_size)
            return self.sampler

        def begin(self, data: Any, plan: Any, tokenizer: Any, identity: dict[str, Any] | None = None) -> bool:
            self.evaluates = bool(len(data.held_out))
            if started := run.start_run(self._folder, data, self.sampler, plan, tokenizer, identity):
                kept = {"print_every": self.print_every} | ({} if started.checkpoint else {"notes": self.notes})
                self.__dict__.update(vars(started) | kept)
                self.metrics.line = self._before_begin
            return started is not None

        def attach(self, state: Any, scheduler: Any = None) -> None:
            self.restore(state, scheduler)

        def start_step(self, step: int) -> None:
            self._step_started = None  # a loop could leave `log_step` out
            super().start_step(step)

        def log_step(
            self, step: int, batches: list[Any], loss: Any, grad_norm: Any, learning_rate: float, skipped: bool = False
        ) -> None:
            self.step = step
            self.end_step(batches, loss, grad_norm, learning_rate, skipped)

        def log(self, step: int, values: dict[str, Any]) -> None:
            if self.metrics:
                self.metrics.log(step, values)
            else:
                self._before_begin |= {"step": step, **values}

        @property
        def line(self) -> dict[str, Any]:
            return self.metrics.line

        def finish(self, write_result: Any, step: int | None = None, then: str = "") -> None:
            run.finish_run(self, write_result, step, then)

    return Run


def __getattr__(name: str) -> type:
    if name == "Run":
        return _run_class()
    raise AttributeError(f"module 'common.compat' has no attribute {name!r}")
