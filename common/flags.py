"""The flags that every recipe takes. A recipe's `Config` extends `Flags` and may redeclare a default or add aliases."""

import dataclasses
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch

from common import ranks
from common.console import say, warn
from common.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Which layers are quantised and adapted. Under 1, neither delta nets' outputs nor experts of other layouts were.
LAYER_RULES = 2
# How data is read. Under 1, a folder's every file was trained on, and marks in rows were ignored.
READING = 2
# Checked wherever a recipe has them. A flag of another name may take any value.
POSITIVE = """max_samples global_batch_size micro_batch_size num_epochs max_steps save_steps eval_steps keep_checkpoints
    stop_after_steps plan_gpus gpu_memory_gb"""
NOT_NEGATIVE = """learning_rate seed eval_fraction weight_decay grad_clip lora_dropout lora_dim warmup_steps
    warmup_ratio num_warmup_steps router_aux_loss_coef devices"""


Schedule = Literal[
    "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt"
]
Optim = Literal[
    "adamw_torch", "adamw_torch_fused", "adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"
]


def flag(default: Any, help: str = "", aliases: str = "") -> Any:
    """Declares a flag as a field of a config. Without `help`, a redeclared flag keeps its text."""
    return field(default=default, metadata={"help": help, "aliases": aliases.split()})


@dataclass
class ModelFlags:
    """model"""

    model: str = flag("HuggingFaceTB/SmolLM2-135M-Instruct", "hub id or folder")
    trust_remote_code: bool = flag(False, "run Python code that comes with the model")
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = flag(
        "auto", "auto is bf16 where it is native; fp16 on a T4 or V100"
    )
    gradient_checkpointing: bool | None = flag(False, "recompute activations: less memory, more time")
    _: dataclasses.KW_ONLY  # later flags must not move the positions of released ones
    revision: str | None = flag(None, "branch, tag or commit of a hub model; a run resumes on the commit that it used")
    kernels: Literal["auto", "torch"] = flag("auto", "torch turns our own GPU kernels off")

    def common_flag(self, name: str) -> Any:
        """Returns a flag that is newer than the first release; or its default, if a recipe has its own of that name."""
        return getattr(self, name) if self.is_common(name) else TuningFlags.__dataclass_fields__[name].default

    def is_common(self, name: str) -> bool:
        """Whether this config has the common flag of that name, and not one of its own."""
        return self.__dataclass_fields__.get(name) is TuningFlags.__dataclass_fields__[name]


@dataclass
class DataFlags:
    """data"""

    data: str | None = flag(None, "file, folder, glob or hub data set; without it, a bundled sample")
    eval_data: str | None = flag(None, "held-out data; without it, --eval_fraction of --data")
    eval_fraction: float = flag(0.05, "share of the rows to hold out, at most 1,000 rows; 0 for none")
    prompt_field: str | None = flag(None, "column with the prompt, if it is not recognised")
    response_field: str | None = flag(None, "column with the response")
    text_field: str | None = flag(None, "column with plain text")
    split_text: bool = flag(False, "a blank line in a text file ends a document")
    chat_template: str | None = flag(None, "Jinja file to use instead of the tokenizer's template")
    system_prompt: str | None = flag(None, "system message for chats that have none")
    max_samples: int | None = flag(None, "rows to keep after a shuffle, held-out ones included")
    max_length: int = flag(1024, "tokens in a row")
    skip_bad_rows: bool = flag(False, "skip and count bad rows instead of stopping")
    cache_dir: str | None = flag(None, "for tokens and quantised weights; without it, ~/.cache/llm-recipes")
    _: dataclasses.KW_ONLY
    encoding: str | None = flag(None, "of text files that are not Unicode, such as cp1250 or shift_jis")
    train_on: Literal["all", "last", "each"] = flag(
        "all", "all answers of a chat, its last, or each in a row of its own"
    )
    chat_template_kwargs: str | None = flag(None, 'JSON for the template, such as {"enable_thinking": false}')
    keep_control_tokens: bool = flag(False, "control tokens that a message spells out become those tokens, not text")


@dataclass
class ScheduleFlags:
    """schedule"""

    global_batch_size: int | None = flag(None, "rows in an optimiser step, over all ranks")
    micro_batch_size: int | None = flag(None, "rows in a forward pass on one rank")
    learning_rate: float = flag(1e-4, "peak learning rate")
    num_epochs: float = flag(1.0, "passes over the data; may be fractional")
    max_steps: int | None = flag(None, "optimiser steps; wins over --num_epochs")
    seed: int = flag(42, "for the data order, new weights and dropout")


@dataclass
class RunFlags:
    """run"""

    output_dir: str | None = flag(None, "run folder; without it, one under runs/ named from the settings")
    save_steps: float | None = flag(None, "steps between checkpoints (below 1: share of the run); else 30 minutes")
    eval_steps: float | None = flag(None, "steps between evaluations (below 1: share of the run); else each epoch")
    keep_checkpoints: int = flag(3, "newest checkpoints to keep")
    stop_after_steps: int | None = flag(None, "save and exit after this step; the schedule stays as it is")
    report_to: str = flag("none", "wandb, to log there too")
    dry_run: bool = flag(False, "load no weights: check the data, show the masks, print the plan")
    plan_gpus: int | None = flag(None, "with --dry_run: plan for this many GPUs")
    gpu_memory_gb: float | None = flag(None, "with --dry_run: plan for GPUs of this many GiB")
    local_rank: int = flag(-1, "set by DeepSpeed's launcher")
    _: dataclasses.KW_ONLY
    stall_minutes: float | None = flag(None, "end a run in which no step finishes for so long; without it, 30 or more")
    rewind_to: int | None = flag(None, "go on from this step's checkpoint, where settings such as the rate may change")


@dataclass
class Flags(RunFlags, ScheduleFlags, DataFlags, ModelFlags):
    """All common flags, and the class settings with which a recipe describes itself."""

    sample: ClassVar[str] = "chat.jsonl"  # under common/data/samples; used without --data
    sample_settings: ClassVar[dict[str, Any]] = {}  # defaults that suit only that sample
    free_on_resume: ClassVar[set[str]] = set()  # the recipe's own flags that cannot change the result
    free_on_rewind: ClassVar[set[str]] = set()  # those that --rewind_to may change, beside the optimiser's
    engine_aliases: ClassVar[dict[str, str]] = {}  # further names for flags of the engine's own dataclass
    trackers: ClassVar[set[str]] = {"none", "wandb"}  # what --report_to takes
    memory_savers: ClassVar[list[dict[str, Any]]] = []  # flags that save memory; those that change the result last
    memory_advice: ClassVar[str] = (
        "use more GPUs, LoRA, or ZeRO-3 with offload (see --help)"  # if the weights don't fit
    )

    def __post_init__(self) -> None:
        self.given: set[str] = set()  # the flags that the user set
        self.passed_on: dict[str, Any] = {}  # flags of the engine's own dataclass
        self.layer_rules = LAYER_RULES  # a stored run sets those that it began with
        self.reading = READING  # likewise
        self.is_resumed = False
        self.asked_checkpoint: str | None = None  # Trainer's --resume_from_checkpoint
        self.model_result: str | None = None  # what --model named, if that was a result and `model` is now its base
        self.first_stage: Any = None  # the `Layers` of --init_adapter, once the run's folder has read them
        self.added_tokens: dict[int, list[int]] = {}  # each new token's id, and the ids that used to spell it
        self.auto_dtype: torch.dtype | None = None  # what `--dtype auto` means, once a file or a run has settled it
        self.may_use_fp16 = False  # whether auto may mean fp16, which needs a loop that scales its loss
        if self.max_steps == -1:  # Trainer's way to leave it unset
            self.max_steps = None
        self.require_not_negative(*(name for name in NOT_NEGATIVE.split() if hasattr(self, name)))
        self.require_positive(*POSITIVE.split(), *filter(self.is_common, ("stall_minutes", "rewind_to")))
        if self.seed >= 2**63:
            raise UserError(f"--seed is {self.seed}; it must be below 2**63.")
        for name in ("eval_fraction", "lora_dropout"):
            if getattr(self, name, 0) >= 1:
                raise UserError(f"--{name} is a share; give a value below 1, such as 0.05.")
        if self.max_length < 2:
            raise UserError("--max_length must be at least 2: one token to read and one to predict.")
        if unknown := set(self.report_to.split(",")) - self.trackers:
            raise UserError(f"--report_to does not know {sorted(unknown)}. Choose from {sorted(self.trackers)}.")
        if (self.plan_gpus or self.gpu_memory_gb) and not self.dry_run:
            raise UserError("--plan_gpus and --gpu_memory_gb only describe a plan. Add --dry_run, or remove them.")

    def require_not_negative(self, *names: str) -> None:
        """Refuses a negative or infinite value of these flags."""
        for name in names:
            if isinstance(value := getattr(self, name), int | float) and not 0 <= value < math.inf:
                raise UserError(f"--{name} is {value}; it must be finite and not negative.")

    def require_positive(self, *names: str) -> None:
        """Refuses a value of these flags that is not above 0. An unset flag passes."""
        self.require_not_negative(*names)
        for name in names:
            if getattr(self, name) == 0:
                raise UserError(f"--{name} is 0; it must be above 0.")

    @property
    def plans_for_gpu(self) -> bool:
        return bool(self.plan_gpus or self.gpu_memory_gb) or ranks.on_gpu()

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of the matrix products, with `auto` settled for this hardware."""
        if self.dtype != "auto":
            return DTYPES[self.dtype]
        if self.auto_dtype:
            return self.auto_dtype
        if ranks.on_gpu():
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            cpu = torch.cpu.get_capabilities()
            native = self.plans_for_gpu or any(cpu.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))
        return torch.bfloat16 if native else torch.float32

    def settle_dtype(self, recorded: str | None) -> None:
        """Has `--dtype auto` mean a stored run's dtype; or else fp16 on a GPU whose tensor cores lack bf16."""
        if self.dtype != "auto" or self.auto_dtype:
            return
        dtype = self.compute_dtype
        if (
            self.may_use_fp16
            and ranks.on_gpu()
            and dtype == torch.float32
            and torch.cuda.get_device_capability()[0] > 6
        ):
            dtype = torch.float16
        if recorded and recorded != str(dtype):
            say(f"Keeping this run's dtype, {recorded}; a new run would have {dtype}.")
        self.auto_dtype = next((known for known in DTYPES.values() if str(known) == recorded), dtype)

    @property
    def cache(self) -> Path:
        """The folder of the token and weight caches."""
        if self.cache_dir:
            return Path(self.cache_dir).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llm-recipes"


@dataclass(kw_only=True)
class RecipeFlags(Flags):
    """Adds the later flags that a recipe has to act on. A copy that extends plain `Flags` refuses them."""

    micro_batch_tokens: int | None = flag(None, "most tokens in a forward pass on one rank; whole rows, at least one")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("micro_batch_tokens")
        self.may_use_fp16 = True


@dataclass(kw_only=True)
class TuningFlags(RecipeFlags):
    """tuning"""

    mix: list[str] | None = flag(None, "several data sets, instead of --data")
    mix_weights: str | None = flag(None, "their shares of the rows, such as 3,1; without it, every row once")
    init_adapter: str | None = flag(None, "start from a peft adapter, or from a run or checkpoint with adapters")
    add_tokens: str | None = flag(None, "new tokens, with commas; their rows in the embedding and the head are trained")
    use_rslora: bool = flag(False, "scale adapters by alpha / sqrt(rank)")
    eval_samples: int = flag(0, "held-out prompts to answer at each evaluation, for eval/exact_match")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_not_negative("eval_samples")
        if self.mix and self.data:
            raise UserError("--mix takes the place of --data. Name all the data sets after --mix.")
        if self.mix_weights and not self.mix:
            raise UserError("--mix_weights needs the data sets that it weights: add --mix A B.")

    def warn_of_unused_lora_flags(self, fix: str) -> None:
        """Names the given flags that only LoRA reads. Call it in a run without LoRA."""
        others = {"trainable", "modules_to_save", "use_rslora"}
        if names := sorted(name for name in self.given - {"lora_dim"} if name.startswith("lora_") or name in others):
            warn(f"this run trains all weights, so it does not use --{', --'.join(names)}. {fix}")
