"""The flags that every recipe takes. A recipe's `Config` extends them, and may change a default or add aliases."""

import dataclasses
import difflib
import os
import types
import typing
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias

import torch

from common import ranks
from common.checks import accepted_names
from common.console import warn
from common.declare import alternatives, as_declared, check_range, declared, default_of, flag, refuse_ignored_defaults
from common.errors import UserError
from common.origin import ModelSource, Origin

# `float | Auto` is `float | None` for a flag that the run always fills in, so a type checker may take it as set.
if TYPE_CHECKING:
    Auto: TypeAlias = Any
else:
    Auto = None

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Schedule = Literal[
    "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt"
]
Optim = Literal[
    "adamw_torch", "adamw_torch_fused", "adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"
]


@dataclass(kw_only=True)
class ModelFlags:
    """model"""

    model: str | Auto = flag(None, "hub id or folder", auto="HuggingFaceTB/SmolLM2-135M-Instruct", by_content=True)
    trust_remote_code: bool = flag(False, "run Python code that comes with the model", free=True)
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = flag(
        "auto", "auto is bf16 where it is native; fp16 on a T4", by_content=True, in_result=True
    )
    gradient_checkpointing: bool | None = flag(
        None, "recompute activations: less memory, more time", auto=False, free=True
    )
    revision: str | None = flag(None, "branch, tag or commit of a hub model; a run resumes on the commit that it used")
    kernels: Literal["auto", "torch"] = flag("auto", "torch turns our own GPU kernels off", free=True)
    rope_scaling: str | None = flag(None, 'JSON such as {"rope_type": "yarn", "factor": 4}', in_result=True)


_ROW: dict[str, Any] = {"shapes_rows": True, "in_result": True}
_AMOUNT: dict[str, Any] = {"positive": True, "free": True}


@dataclass(kw_only=True)
class DataFlags:
    """data"""

    data: str | None = flag(None, "file, folder, glob or hub data set; without it, a bundled sample", by_content=True)
    eval_data: str | None = flag(None, "held-out data; without it, --eval_fraction of --data", by_content=True)
    eval_fraction: float | Auto = flag(
        None, "of the rows to hold out, at most 1,000; 0 for none", auto=0.05, share=True
    )
    prompt_field: str | None = flag(None, "column with the prompt, if it is not recognised", **_ROW)
    response_field: str | None = flag(None, "column with the response", **_ROW)
    text_field: str | None = flag(None, "column with plain text", **_ROW)
    messages_field: str | None = flag(None, "column with a chat", **_ROW)
    split_text: bool = flag(False, "a blank line in a text file ends a document", **_ROW)
    chat_template: str | None = flag(None, "Jinja file, or chatml_tools, instead of the tokenizer's", by_content=True)
    system_prompt: str | None = flag(None, "system message for chats that have none", **_ROW)
    max_samples: int | None = flag(None, "rows to keep after a shuffle, held-out ones included", positive=True)
    max_length: int | None = flag(None, "most tokens in a row; without it, no chat is cut", in_result=True)
    skip_bad_rows: bool = flag(False, "skip and count bad rows instead of stopping")
    cache_dir: str | None = flag(None, "for tokens and quantised weights; else ~/.cache/llm-recipes", free=True)
    encoding: str | None = flag(None, "of text files that are not Unicode, such as cp1250 or shift_jis", **_ROW)
    train_on: Literal["all", "last", "each"] | None = flag(
        None, "all answers of a chat in one row, its last, or each as a row; else as the template needs", **_ROW
    )
    chat_template_kwargs: str | None = flag(None, 'JSON for the template, such as {"enable_thinking": false}', **_ROW)
    keep_control_tokens: bool = flag(False, "control tokens that a message spells out become those tokens", **_ROW)
    data_split: str | None = flag(None, "of a data set, such as train_sft or train[:5000]; without it, train")
    eval_split: str | None = flag(None, "of --eval_data, or else of --data; without it, validation or test")
    data_revision: str | None = flag(None, "branch, tag or commit of a hub data set", by_content=True)


@dataclass(kw_only=True)
class ScheduleFlags:
    """schedule"""

    global_batch_size: int | None = flag(None, "rows in a step, over all ranks", positive=True, by_content=True)
    micro_batch_size: int | None = flag(None, "rows in a forward pass on one rank", **_AMOUNT)
    micro_batch_tokens: int | None = flag(None, "most tokens in a forward pass; whole rows, at least one", **_AMOUNT)
    learning_rate: float | Auto = flag(None, "peak learning rate; LoRA gets its own", auto=1e-4, not_negative=True)
    num_epochs: float | Auto = flag(None, "passes over the data, such as 2.5", auto=1.0, positive=True, by_content=True)
    max_steps: int | None = flag(None, "optimiser steps; wins over --num_epochs", positive=True, by_content=True)
    seed: int = flag(42, "for the data order, new weights and dropout", not_negative=True)


@dataclass(kw_only=True)
class RunFlags:
    """run"""

    output_dir: str | None = flag(None, "run folder; without it, one under runs/ named from the settings", free=True)
    save_steps: float | None = flag(None, "steps between checkpoints (below 1: a fraction); else 30 minutes", **_AMOUNT)
    eval_steps: float | None = flag(None, "steps between evaluations (below 1: a fraction); else each epoch", **_AMOUNT)
    keep_checkpoints: int = flag(3, "newest checkpoints to keep", **_AMOUNT)
    stop_after_steps: int | None = flag(None, "save and exit after this step; the schedule stays as it is", **_AMOUNT)
    report_to: str = flag("none", "wandb, tensorboard, or both with a comma, to log there too", free=True)
    accept: str | None = flag(None, "names of failed checks to train despite; an error gives the name", free=True)
    dry_run: bool = flag(False, "load no weights: check the data, show the masks, print the plan", free=True)
    plan_gpus: int | None = flag(None, "with --dry_run: plan for this many GPUs", **_AMOUNT)
    gpu: str | None = flag(None, 'with --dry_run: plan for this card, such as "RTX 4090"', free=True)
    gpu_memory_gb: float | None = flag(None, "with --dry_run: plan for GPUs of this many GiB", **_AMOUNT)
    local_rank: int = flag(-1, "set by DeepSpeed's launcher", free=True)
    stall_minutes: float | None = flag(None, "end a run if no step finishes for so long; else 30 or more", **_AMOUNT)
    rewind_to: int | None = flag(None, "resume from this step's checkpoint, where the rate may change", **_AMOUNT)
    run_name: str | None = flag(None, "in trackers and in `compare`; without it, the folder's name", free=True)
    host_memory_gb: float | None = flag(None, "with --dry_run: plan for nodes with this many GiB", **_AMOUNT)


class _TuningOff:
    """What the helpers read in a config that lacks the flags of `LanguageModelFlags`, such as a draft's."""

    mix: list[str] | None = None
    mix_weights: str | None = None
    init_adapter: str | None = None
    add_tokens: str | None = None
    lora_expert_r: int | None = None
    eval_samples: int | Auto = 0
    eval_score: str | None = None
    offload_activations: bool | None = False
    offload_weights: bool | None = False
    recompute_blocks: int | None = None
    keep_attention: bool | None = None
    offload_blocks: int | None = None
    mlp_tiles: int | Auto = 1
    sp_size: int | Auto = 1


@dataclass(kw_only=True)
class Flags(RunFlags, ScheduleFlags, DataFlags, ModelFlags, _TuningOff):
    """What the helpers read. `chat` and `eval` use it as it is, and it takes its automatic values at once."""

    trackers: ClassVar[set[str]] = {"none", "wandb", "tensorboard"}  # what --report_to takes
    window_length: ClassVar[int] = 1024  # tokens in a row of plain text, without --max_length

    def __new__(cls, *positional: Any, **named: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["_arguments"] = dict(zip(cls.__match_args__, positional, strict=False)) | named
        return self

    def __post_init__(self) -> None:
        refuse_ignored_defaults(type(self))
        self.found = Origin()
        self.passed_on: dict[str, Any] = {}  # flags of the engine's own dataclass, such as TrainingArguments
        self.config_file: list[str] = []  # the settings of --config, as flags
        self.given: set[str] = set()  # the flags that were typed or set, or whose None a recipe has replaced
        if self.max_steps == -1:  # Trainer's way to leave it unset
            self.max_steps = None

        annotations = typing.get_type_hints(type(self))
        for name, value in self.values().items():
            value = as_declared(name, value, annotations[name])
            check_range(type(self), name, value)
            setattr(self, name, value)
            could_be_none = types.NoneType in alternatives(annotations[name])
            if value is not None and (name in vars(self)["_arguments"] or could_be_none):
                self.given.add(name)
        self._check_together()
        if not isinstance(self, RecipeFlags):
            self.found = Origin(left_open=self.open_flags())
            self.choose_automatic_values()

    def _check_together(self) -> None:
        accepted_names(self.accept)
        if self.seed >= 2**63:
            raise UserError(f"--seed is {self.seed}; it must be below 2**63.")
        if self.max_length is not None and self.max_length < 2:
            raise UserError("--max_length must be at least 2: one token to read and one to predict.")
        if unknown := set(self.report_to.split(",")) - self.trackers:
            raise UserError(f"--report_to does not know {sorted(unknown)}. Choose from {sorted(self.trackers)}.")
        for name in ("plan_gpus", "gpu", "gpu_memory_gb", "host_memory_gb"):
            if getattr(self, name) and not self.dry_run:
                raise UserError(f"--{name} and its like only describe a plan. Add --dry_run, or remove them.")

    def rebuilt(self) -> Self:
        """Returns a new config from this one's arguments and all that was assigned to it since. So an assignment gets
        the checks of a typed flag, and all that follows from one."""
        arguments = dict(vars(self)["_arguments"])
        untouched = type(self)(**arguments)
        if unknown := sorted(vars(self).keys() - vars(untouched).keys()):
            close = difflib.get_close_matches(unknown[0], self.values(), n=1)
            fix = f"Did you mean {close[0]}?" if close else "A flag of the engine goes into config.passed_on."
            raise UserError(f"config.{unknown[0]} is no flag of this recipe, and would be ignored. {fix}")
        for field in dataclasses.fields(self):
            if field.init and getattr(self, field.name) != getattr(untouched, field.name):
                arguments[field.name] = getattr(self, field.name)
        other = type(self)(**arguments)
        other.passed_on |= self.passed_on
        other.config_file = self.config_file
        return other

    def values(self) -> dict[str, Any]:
        """Returns each flag's value."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def names_with(self, trait: str) -> list[str]:
        """Returns the flags that have this trait."""
        return [name for name in self.values() if declared(type(self), name, trait)]

    def is_open(self, name: str) -> bool:
        """Whether a flag still says "choose for me". For --dtype, that is spelled auto."""
        return getattr(self, name) == ("auto" if name == "dtype" else None)

    def open_flags(self) -> frozenset[str]:
        return frozenset(filter(self.is_open, self.values()))

    def is_default(self, name: str) -> bool:
        """Whether a flag stands at its default, or was left to the run."""
        field = self.__dataclass_fields__.get(name)
        return name in self.found.left_open or (field is not None and getattr(self, name) == default_of(field))

    def choose(self, **values: Any) -> dict[str, Any]:
        """Gives these values to the flags that are still open, and returns those that it gave."""
        taken = {name: value for name, value in values.items() if value is not None and self.is_open(name)}
        vars(self).update(taken)
        return taken

    def choose_automatic_values(self) -> Self:
        """Gives each flag that is still open the `auto` of its declaration."""
        self.choose(**{name: declared(type(self), name, "auto") for name in self.values()})
        return self

    @property
    def base(self) -> ModelSource:
        """The base model, at the commit that the run uses."""
        return self.found.base or ModelSource(self.model, self.revision)

    @property
    def train_sources(self) -> list[str]:
        """The names of the data to train on."""
        return self.mix or [str(self.data)]

    @property
    def eval_sources(self) -> list[str]:
        """The names of the data to evaluate on. Without any, --eval_fraction of the training rows is held out."""
        if self.eval_data:
            return [self.eval_data]
        return self.train_sources if self.eval_split else []

    @property
    def plans_for_other_hardware(self) -> bool:
        return bool(self.plan_gpus or self.gpu or self.gpu_memory_gb)

    @property
    def plans_for_gpu(self) -> bool:
        return self.plans_for_other_hardware or ranks.on_gpu()

    @property
    def planned_ranks(self) -> int:
        """The ranks to plan for: --plan_gpus, or else this run's."""
        return self.plan_gpus or ranks.world_size()

    @property
    def scales_loss(self) -> bool:
        """Whether there is a loop that scales its loss, as fp16 needs."""
        return False

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of the matmuls. auto is bf16 where that is native, and fp16 on tensor cores that lack it."""
        if self.dtype != "auto":
            return DTYPES[self.dtype]
        if not ranks.on_gpu():
            cpu = torch.cpu.get_capabilities()
            is_native = any(cpu.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))
            return torch.bfloat16 if is_native or self.plans_for_gpu else torch.float32
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        has_tensor_cores = torch.cuda.get_device_capability()[0] > 6
        return torch.float16 if has_tensor_cores and self.scales_loss else torch.float32

    @property
    def cache(self) -> Path:
        """The folder of the token and weight caches."""
        return Path(self.cache_dir).expanduser() if self.cache_dir else default_cache()


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llm-recipes"


@dataclass(kw_only=True)
class RecipeFlags(Flags):
    """The config of any recipe. Its `None`s stay open until `RunFolder` knows whether there is a stored run."""

    rows_per_rank: ClassVar[int] = 1  # in a step, unless a flag says otherwise
    only_tokenizer: ClassVar[bool] = False  # the recipe brings its own model, and takes the tokenizer of --model
    sample: ClassVar[str] = "chat.jsonl"  # under common/data/samples; used without --data
    sample_settings: ClassVar[dict[str, Any]] = {}  # for the flags that are None, in a run on that sample
    free_on_resume: ClassVar[set[str]] = set()  # further flags that cannot change the result, such as an engine's
    free_on_rewind: ClassVar[set[str]] = set()  # those that --rewind_to may change, beside the optimiser's
    engine_aliases: ClassVar[dict[str, str]] = {}  # further names for flags of the engine's own dataclass
    memory_savers: ClassVar[list[dict[str, Any]]] = []  # flags to advise if memory is short; the mildest first

    @property
    def scales_loss(self) -> bool:
        return "fused" not in self.passed_on.get("optim", "")  # Trainer's fused optimisers hide skipped steps

    def given_lora_flags(self) -> list[str]:
        """Returns the flags that were given, and that only LoRA reads."""
        others = {"trainable", "modules_to_save", "use_rslora"}
        return sorted(name for name in self.given - {"lora_dim"} if name.startswith("lora_") or name in others)

    def memory_options(self) -> dict[str, Iterable[Any]]:
        """Returns the flags that save memory and keep the result, each with its values, the mildest first. For the
        flags that are None, a run takes the values that are estimated to be fastest among those that fit."""
        return {"gradient_checkpointing": [False, True]}


@dataclass(kw_only=True)
class TuningFlags:
    """tuning"""

    mix: list[str] | None = flag(None, "several data sets, instead of --data", by_content=True)
    mix_weights: str | None = flag(None, "their shares of the rows, such as 3,1; without it, every row once")
    init_adapter: str | None = flag(None, "start from a peft adapter, or from a run or checkpoint with adapters")
    add_tokens: str | None = flag(None, "new tokens, with commas; their rows in the embedding and the head are trained")
    lora_expert_r: int | None = flag(None, "rank for routed experts; else the rank / the active experts", positive=True)
    use_rslora: bool | None = flag(None, "scale adapters by alpha / sqrt(rank)", auto=False)
    eval_samples: int | Auto = flag(None, "held-out prompts to answer at each evaluation", not_negative=True, free=True)
    eval_score: str | None = flag(None, "scores those answers: exact, number, tool_call or FILE.py:function", free=True)


@dataclass(kw_only=True)
class LongRowFlags:
    """memory; a run chooses these itself"""

    recompute_blocks: int | None = flag(None, "recompute only the first N blocks", **_AMOUNT)
    keep_attention: bool | None = flag(None, "keep attention's output through recomputation", free=True)
    offload_activations: bool | None = flag(None, "keep each block's input in host memory", auto=False, free=True)
    mlp_tiles: int | Auto = flag(None, "run MLPs and experts on this many slices of the tokens", auto=1, **_AMOUNT)
    sp_size: int | Auto = flag(None, "ranks that share each micro-batch, a slice of its tokens each", auto=1, **_AMOUNT)


NEEDS = dict.fromkeys(("offload_activations", "recompute_blocks", "keep_attention"), "gradient_checkpointing")
NEEDS["offload_blocks"] = "offload_weights"


@dataclass(kw_only=True)
class LanguageModelFlags(LongRowFlags, TuningFlags, RecipeFlags):
    """The config of a recipe that tunes a language model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._replace_default("data", by="mix")
        self._replace_default("mix", by="data")
        if self.init_adapter and "model" not in self.given:  # the adapter knows its base
            self.model = None
        if self.mix and self.data:
            raise UserError("--mix takes the place of --data. Name all the data sets after --mix.")
        if self.mix_weights and not self.mix:
            raise UserError("--mix_weights needs the data sets that it weights: add --mix A B.")
        for name, needed in NEEDS.items():
            if getattr(self, name):
                if needed in self.values():
                    self.choose(**{needed: True})
                if not getattr(self, needed):
                    raise UserError(f"--{name} needs --{needed}. Turn that on too.")
        self.choose(eval_samples=0 if self.eval_score in (None, "none") else 100)

    def _replace_default(self, name: str, by: str) -> None:
        """Lets a typed flag win over the default of another that it excludes."""
        arguments = vars(self)["_arguments"]
        if arguments.get(by) and not arguments.get(name):
            setattr(self, name, None)
            self.given.discard(name)

    def warn_of_unused_lora_flags(self, fix: str) -> None:
        """Names the given flags that only LoRA reads. Call it in a run without LoRA."""
        if names := self.given_lora_flags():
            warn(f"this run trains all weights, so it does not use --{', --'.join(names)}. {fix}")

    def memory_options(self) -> dict[str, Iterable[Any]]:
        return super().memory_options() | {
            "offload_activations": [False, True],
            "mlp_tiles": [1, 2, 4, 8, 16, 32, 64],
            "sp_size": [size for size in range(1, self.planned_ranks + 1) if self.planned_ranks % size == 0],
        }
