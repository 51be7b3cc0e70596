"""The flags that every recipe takes. A recipe's `Config` extends them, and may change a default or add aliases."""

import copy
import dataclasses
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch

from common import ranks, released
from common.console import say, warn
from common.defaults import changed_defaults, default_of
from common.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LAYER_RULES = 2  # the version of the rules for which layers are quantised and adapted
READING = 3  # the version of the rules for how data is read

Schedule = Literal[
    "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt"
]
Optim = Literal[
    "adamw_torch", "adamw_torch_fused", "adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"
]
TRAITS = {
    "positive": "it must be above 0, if it is set",
    "not_negative": "it must be finite and not negative",
    "share": "it must be from 0 to below 1",
    "free": "it cannot change the result, so a run goes on with any value",
    "resolved": "a run compares what it leads to: files by their content, the length by its steps",
    "shapes_rows": "it changes how text becomes tokens",
    "in_result": "a result carries it, for `chat` and `eval`",
}


def flag(default: Any, help: str = "", aliases: str = "", **traits: bool) -> Any:
    """Declares a flag as a field of a config, with any `TRAITS`. A redeclared flag keeps its traits and its text."""
    if unknown := traits.keys() - TRAITS.keys():
        raise TypeError(f"flag() does not know {min(unknown)}. It takes: {', '.join(TRAITS)}.")
    metadata = {"help": help, "aliases": aliases.split(), **traits}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
@released.attributes("common_flag", "is_common")
class ModelFlags:
    """model"""

    model: str = flag("HuggingFaceTB/SmolLM2-135M-Instruct", "hub id or folder", resolved=True)
    trust_remote_code: bool = flag(False, "run Python code that comes with the model", free=True)
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = flag(
        "auto", "auto is bf16 where it is native; fp16 on a T4", resolved=True, in_result=True
    )
    gradient_checkpointing: bool | None = flag(False, "recompute activations: less memory, more time", free=True)
    _: dataclasses.KW_ONLY  # later flags must not move the positions of released ones
    revision: str | None = flag(None, "branch, tag or commit of a hub model; a run resumes on the commit that it used")
    kernels: Literal["auto", "torch"] = flag("auto", "torch turns our own GPU kernels off", free=True)
    rope_scaling: str | None = flag(None, 'JSON such as {"rope_type": "yarn", "factor": 4}', in_result=True)


_ROW: dict[str, Any] = {"shapes_rows": True, "in_result": True}


@dataclass
class DataFlags:
    """data"""

    data: str | None = flag(None, "file, folder, glob or hub data set; without it, a bundled sample", resolved=True)
    eval_data: str | None = flag(None, "held-out data; without it, --eval_fraction of --data", resolved=True)
    eval_fraction: float = flag(0.05, "share of the rows to hold out, at most 1,000 rows; 0 for none", share=True)
    prompt_field: str | None = flag(None, "column with the prompt, if it is not recognised", **_ROW)
    response_field: str | None = flag(None, "column with the response", **_ROW)
    text_field: str | None = flag(None, "column with plain text", **_ROW)
    split_text: bool = flag(False, "a blank line in a text file ends a document", **_ROW)
    chat_template: str | None = flag(None, "Jinja file, or chatml_tools, instead of the tokenizer's", resolved=True)
    system_prompt: str | None = flag(None, "system message for chats that have none", **_ROW)
    max_samples: int | None = flag(None, "rows to keep after a shuffle, held-out ones included", positive=True)
    max_length: int = flag(1024, "tokens in a row", in_result=True)
    skip_bad_rows: bool = flag(False, "skip and count bad rows instead of stopping")
    cache_dir: str | None = flag(None, "for tokens and quantised weights; else ~/.cache/llm-recipes", free=True)
    _: dataclasses.KW_ONLY
    encoding: str | None = flag(None, "of text files that are not Unicode, such as cp1250 or shift_jis", **_ROW)
    train_on: Literal["all", "last", "each"] = flag("all", "all answers of a chat, its last, or each as a row", **_ROW)
    chat_template_kwargs: str | None = flag(None, 'JSON for the template, such as {"enable_thinking": false}', **_ROW)
    keep_control_tokens: bool = flag(False, "control tokens that a message spells out become those tokens", **_ROW)
    data_split: str | None = flag(None, "of a data set, such as train_sft or train[:5000]; without it, train")
    eval_split: str | None = flag(None, "of --eval_data, or else of --data; without it, validation or test")
    data_revision: str | None = flag(None, "branch, tag or commit of a hub data set", resolved=True)


@dataclass
class ScheduleFlags:
    """schedule"""

    global_batch_size: int | None = flag(None, "rows in a step, over all ranks", positive=True, resolved=True)
    micro_batch_size: int | None = flag(None, "rows in a forward pass on one rank", positive=True, free=True)
    learning_rate: float = flag(1e-4, "peak learning rate", not_negative=True)
    num_epochs: float = flag(1.0, "passes over the data; may be fractional", positive=True, resolved=True)
    max_steps: int | None = flag(None, "optimiser steps; wins over --num_epochs", positive=True, resolved=True)
    seed: int = flag(42, "for the data order, new weights and dropout", not_negative=True)


_AMOUNT: dict[str, Any] = {"positive": True, "free": True}


@dataclass
class RunFlags:
    """run"""

    output_dir: str | None = flag(None, "run folder; without it, one under runs/ named from the settings", free=True)
    save_steps: float | None = flag(None, "steps between checkpoints (below 1: a share); else 30 minutes", **_AMOUNT)
    eval_steps: float | None = flag(None, "steps between evaluations (below 1: a share); else each epoch", **_AMOUNT)
    keep_checkpoints: int = flag(3, "newest checkpoints to keep", **_AMOUNT)
    stop_after_steps: int | None = flag(None, "save and exit after this step; the schedule stays as it is", **_AMOUNT)
    report_to: str = flag("none", "wandb, tensorboard, or both with a comma, to log there too", free=True)
    dry_run: bool = flag(False, "load no weights: check the data, show the masks, print the plan", free=True)
    plan_gpus: int | None = flag(None, "with --dry_run: plan for this many GPUs", **_AMOUNT)
    gpu_memory_gb: float | None = flag(None, "with --dry_run: plan for GPUs of this many GiB", **_AMOUNT)
    local_rank: int = flag(-1, "set by DeepSpeed's launcher", free=True)
    _: dataclasses.KW_ONLY
    stall_minutes: float | None = flag(None, "end a run if no step finishes for so long; else 30 or more", **_AMOUNT)
    rewind_to: int | None = flag(None, "go on from this step's checkpoint, where the rate may change", **_AMOUNT)
    run_name: str | None = flag(None, "in trackers and in `compare`; without it, the folder's name", free=True)
    host_memory_gb: float | None = flag(None, "with --dry_run: plan for nodes with this many GiB", **_AMOUNT)


@dataclass
class Findings:
    """What a run finds out as it starts. The config carries it to the helpers, as `config.found`."""

    arguments: dict[str, Any] = field(default_factory=dict)  # what the command, or the caller, has given
    from_file: list[str] = field(default_factory=list)  # the settings of --config, as flags
    record: dict[str, Any] | None = None  # of the stored run that this start goes on with
    is_resumed: bool = False
    layer_rules: int = LAYER_RULES  # a stored run keeps those that it began with
    reading: int = READING  # likewise
    asked_checkpoint: str | None = None  # Trainer's --resume_from_checkpoint
    model_result: str | None = None  # what --model named, if that was a result and `model` is now its base
    origin: list[str] | None = None  # the checksums of the adapter or draft that the run began from
    data_commits: dict[str, str] = field(default_factory=dict)  # of the hub's data sets
    inputs: dict[str, str] = field(default_factory=dict)  # the fingerprints of further models, such as a teacher
    first_stage: Any = None  # the `FirstStage` of --init_adapter
    added_tokens: dict[int, list[int]] = field(default_factory=dict)  # each new id, and the ids that used to spell it
    on_out_of_memory: Any = None  # a function of the error, which returns the message
    device_bytes: int | None = None  # that the run may use on each rank
    auto_dtype: torch.dtype | None = None  # what `--dtype auto` means, once a file or a run has settled it
    may_use_fp16: bool = False  # whether auto may mean fp16, which needs a loop that scales its loss
    own_flags: frozenset[str] = frozenset()  # an earlier release's copy has these for itself: see compat/flags.py
    ignored_defaults: frozenset[str] = frozenset()  # likewise


class _NotTaken:
    """What the helpers see of a flag that a recipe does not take."""

    micro_batch_tokens: int | None = None
    mix: list[str] | None = None
    mix_weights: str | None = None
    init_adapter: str | None = None
    add_tokens: str | None = None
    use_rslora: bool = False
    eval_samples: int = 0
    eval_score: str | None = None
    offload_activations: bool = False
    offload_weights: bool = False
    mlp_tiles: int = 1
    sp_size: int = 1


@dataclass
@released.attributes("memory_advice", "layer_rules", "reading", "is_resumed", "asked_checkpoint", "model_result")
@released.attributes("first_stage", "added_tokens", "auto_dtype", "may_use_fp16")
class Flags(RunFlags, ScheduleFlags, DataFlags, ModelFlags, _NotTaken):
    """All common flags, and the class settings with which a recipe describes itself."""

    sample: ClassVar[str] = "chat.jsonl"  # under common/data/samples; used without --data
    sample_settings: ClassVar[dict[str, Any]] = {}  # defaults that suit only that sample
    free_on_resume: ClassVar[set[str]] = set()  # further flags that cannot change the result, such as an engine's
    free_on_rewind: ClassVar[set[str]] = set()  # those that --rewind_to may change, beside the optimiser's
    engine_aliases: ClassVar[dict[str, str]] = {}  # further names for flags of the engine's own dataclass
    trackers: ClassVar[set[str]] = {"none", "wandb", "tensorboard"}  # what --report_to takes
    memory_savers: ClassVar[list[dict[str, Any]]] = []  # flags that save memory; those that change the result last
    stop_token_advice: ClassVar[str] = ""  # if the model never learned its stop token, and the head is frozen

    def __post_init__(self) -> None:
        fields = [field for field in dataclasses.fields(self) if field.init]
        arguments = {f.name: vars(self)[f.name] for f in fields if vars(self)[f.name] != default_of(f)}
        self.given = arguments.keys() | changed_defaults(type(self))  # by the user, or by a new default in a copy
        self.passed_on: dict[str, Any] = {}  # flags of the engine's own dataclass
        self.found = Findings(arguments)
        added = [field for field in fields if field.name not in LanguageModelFlags.__dataclass_fields__]
        is_older = bool(added) and not any(field.metadata.keys() & TRAITS.keys() for field in added)
        own = self._flags_of_its_own()
        if is_older:  # the recipes of earlier releases give their flags no traits
            own |= released.load("flags").newer_than_its_release(self)
        if own:
            released.load("flags").note_own_flags(self, own)
        if self.max_steps == -1:  # Trainer's way to leave it unset
            self.max_steps = None
        if self.eval_split and "eval_split" not in self.found.own_flags:
            self.eval_data = self.eval_data or self.data
        self._check_values()
        if is_older:
            released.load("flags").check_by_name(self)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), found=copy.copy(self.found), given=set(self.given))
        return other

    def _flags_of_its_own(self) -> set[str]:
        """Returns the later common flags whose names this config uses for something else, as a copy of an earlier
        release may. If it extends the class that has such a flag, it only changes the default."""
        if isinstance(self, TuningFlags):
            return set()
        fields = self.__dataclass_fields__
        later = [field for field in dataclasses.fields(TuningFlags) if field.kw_only is True]
        redeclared = {field.name for field in later if fields.get(field.name, field) is not field}
        return redeclared - RecipeFlags.__dataclass_fields__.keys() if isinstance(self, RecipeFlags) else redeclared

    def names_with(self, trait: str) -> list[str]:
        """Returns the flags that have one of the `TRAITS`, here or where they were first declared."""
        kinds = filter(dataclasses.is_dataclass, type(self).__mro__)
        fields = [field for kind in kinds for field in dataclasses.fields(kind)]
        names = dict.fromkeys(field.name for field in fields if field.metadata.get(trait))
        return [name for name in names if name not in self.found.own_flags]

    def _check_values(self) -> None:
        self.require_not_negative(*self.names_with("not_negative"), *self.names_with("share"))
        self.require_positive(*self.names_with("positive"))
        for name in self.names_with("share"):
            if getattr(self, name) >= 1:
                raise UserError(f"--{name} is a share; give a value below 1, such as 0.05.")
        if self.seed >= 2**63:
            raise UserError(f"--seed is {self.seed}; it must be below 2**63.")
        if self.max_length < 2:
            raise UserError("--max_length must be at least 2: one token to read and one to predict.")
        if unknown := set(self.report_to.split(",")) - self.trackers:
            raise UserError(f"--report_to does not know {sorted(unknown)}. Choose from {sorted(self.trackers)}.")
        if (self.plan_gpus or self.gpu_memory_gb or self.host_memory_gb) and not self.dry_run:
            raise UserError(
                "--host_memory_gb, --plan_gpus and --gpu_memory_gb only describe a plan. Add --dry_run, or remove them."
            )

    def memory_options(self) -> dict[str, dict[Any, float]]:
        """Returns the flags that save memory and keep the result, and what each value costs as a share of the run's
        time. A run that does not fit takes the cheapest that make it fit."""
        return {"gradient_checkpointing": {False: 0, True: 0.3}}

    def require_not_negative(self, *names: str) -> None:
        """Refuses a negative or infinite value of these flags."""
        for name in names:
            value = vars(self)[name]
            if isinstance(value, int | float) and not 0 <= value < math.inf:
                raise UserError(f"--{name} is {value}; it must be finite and not negative.")

    def require_positive(self, *names: str) -> None:
        """Refuses a value of these flags that is not above 0. An unset flag passes."""
        self.require_not_negative(*names)
        for name in names:
            if vars(self)[name] == 0:
                raise UserError(f"--{name} is 0; it must be above 0.")

    @property
    def plans_for_gpu(self) -> bool:
        return bool(self.plan_gpus or self.gpu_memory_gb) or ranks.on_gpu()

    @property
    def planned_ranks(self) -> int:
        """The ranks to plan for: --plan_gpus, or else this run's."""
        return self.plan_gpus or ranks.world_size()

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of the matrix products, with `auto` settled for this hardware."""
        if self.dtype != "auto":
            return DTYPES[self.dtype]
        if self.found.auto_dtype:
            return self.found.auto_dtype
        if ranks.on_gpu():
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            cpu = torch.cpu.get_capabilities()
            native = self.plans_for_gpu or any(cpu.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))
        return torch.bfloat16 if native else torch.float32

    def settle_dtype(self, recorded: str | None) -> None:
        """Has `--dtype auto` mean a stored run's dtype; or else fp16 on a GPU whose tensor cores lack bf16."""
        if self.dtype != "auto" or self.found.auto_dtype:
            return
        dtype = self.compute_dtype
        has_tensor_cores = ranks.on_gpu() and torch.cuda.get_device_capability()[0] > 6
        if dtype == torch.float32 and has_tensor_cores and self.found.may_use_fp16:
            dtype = torch.float16
        if recorded and recorded != str(dtype):
            say(f"Keeping this run's dtype, {recorded}; a new run would have {dtype}.")
        self.found.auto_dtype = next((known for known in DTYPES.values() if str(known) == recorded), dtype)

    @property
    def cache(self) -> Path:
        """The folder of the token and weight caches."""
        return Path(self.cache_dir).expanduser() if self.cache_dir else default_cache()


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llm-recipes"


@dataclass(kw_only=True)
class RecipeFlags(Flags):
    """Adds the later flags that a recipe has to act on. A copy that extends plain `Flags` refuses them."""

    micro_batch_tokens: int | None = flag(None, "most tokens in a forward pass; whole rows, at least one", **_AMOUNT)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.found.may_use_fp16 = True


@dataclass(kw_only=True)
class TuningFlags(RecipeFlags):
    """tuning"""

    mix: list[str] | None = flag(None, "several data sets, instead of --data", resolved=True)
    mix_weights: str | None = flag(None, "their shares of the rows, such as 3,1; without it, every row once")
    init_adapter: str | None = flag(None, "start from a peft adapter, or from a run or checkpoint with adapters")
    add_tokens: str | None = flag(None, "new tokens, with commas; their rows in the embedding and the head are trained")
    use_rslora: bool = flag(False, "scale adapters by alpha / sqrt(rank)")
    eval_samples: int = flag(0, "held-out prompts to answer at each evaluation", not_negative=True, free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mix and self.data:
            raise UserError("--mix takes the place of --data. Name all the data sets after --mix.")
        if self.mix_weights and not self.mix:
            raise UserError("--mix_weights needs the data sets that it weights: add --mix A B.")

    def warn_of_unused_lora_flags(self, fix: str) -> None:
        """Names the given flags that only LoRA reads. Call it in a run without LoRA."""
        others = {"trainable", "modules_to_save", "use_rslora"}
        names = sorted(name for name in self.given - {"lora_dim"} if name.startswith("lora_") or name in others)
        if names:
            warn(f"this run trains all weights, so it does not use --{', --'.join(names)}. {fix}")


@dataclass(kw_only=True)
class LanguageModelFlags(TuningFlags):
    """scores, and long rows; a run that does not fit chooses the latter itself"""

    eval_score: str | None = flag(None, "of the samples: exact, number, tool_call or FILE.py:function", free=True)
    offload_activations: bool = flag(False, "each block's input waits in host memory", free=True)
    mlp_tiles: int = flag(1, "run MLPs and experts on this many slices of the tokens", **_AMOUNT)
    sp_size: int = flag(1, "ranks that share each micro-batch, with a slice of its tokens each", **_AMOUNT)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.offload_activations and self.gradient_checkpointing is False and "gradient_checkpointing" in self.given:
            raise UserError("--offload_activations needs --gradient_checkpointing. Turn that on, or remove the first.")
        if self.offload_activations:
            self.gradient_checkpointing = True
        if self.eval_score not in (None, "none") and "eval_samples" not in self.given:
            self.eval_samples = 100

    def memory_options(self) -> dict[str, dict[Any, float]]:
        sizes = [size for size in range(1, self.planned_ranks + 1) if self.planned_ranks % size == 0]
        return super().memory_options() | {
            "offload_activations": {False: 0, True: 0.15},
            "mlp_tiles": {1: 0} | {count: 0.1 + count / 1000 for count in (2, 4, 8, 16, 32, 64)},
            "sp_size": {size: 0.12 * math.log2(size) for size in sizes},
        }
