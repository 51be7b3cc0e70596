"""The model that a language-model recipe gives its run."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedModel, set_seed

from common.checkpoint.resume import REFERENCE, Checkpoint
from common.checkpoint.state import split_ranges, trained_parameters
from common.checks import Finding, require_accepted
from common.console import say
from common.data.batches import Batch, BatchSampler
from common.data.prepare import Data
from common.data.rows import Row
from common.data.tokenizer import stop_tokens
from common.errors import UserError
from common.flags import Flags
from common.run.engine import Sharding
from common.run.folder import RunFolder
from common.run.training import TrainingRun
from fast_lm.export.adapter import beyond_peft
from fast_lm.export.result import save_result
from fast_lm.inference.samples import Asker, answer_rows, exact_match, is_cut
from fast_lm.inference.scores import Scorer
from fast_lm.model.blocks import GatedMLP
from fast_lm.model.build import blocks_of
from fast_lm.model.direct import allow_direct_calls
from fast_lm.model.experts import Experts
from fast_lm.model.family import routers
from fast_lm.model.linear import is_adapter
from fast_lm.model.load import load_weights
from fast_lm.model.lora import adaptable
from fast_lm.model.new_tokens import train_new_rows
from fast_lm.model.own import FrozenWeights, is_own, require_whole_base
from fast_lm.model.packed_lm import PackedLM
from fast_lm.model.precision import set_precision
from fast_lm.model.probe import probe_files
from fast_lm.model.reference import Reference
from fast_lm.model.router import logits_and_choices
from fast_lm.model.untrained import unlearnable_tokens
from fast_lm.ops import fallbacks, heap
from fast_lm.ops.host import Streamer
from fast_lm.plan.fitting import Fitter
from fast_lm.plan.memory import OPTIONAL, Plan, make_plan

PROMPTS_AT_A_TIME = 8  # on each rank


class FastLM(PackedLM):
    """A `PackedLM` that can be planned, loaded and written out. `lm` is an `empty_model`, which takes no memory until
    `load_weights`. What it trains gets fp32 masters, and the rest the dtype of the flags."""

    def __init__(self, lm: PreTrainedModel, flags: Flags, attention: str | None = None) -> None:
        train_new_rows(lm)
        super().__init__(lm, flags.compute_dtype, flags.gradient_checkpointing, attention)
        self.flags = flags
        self.width: int = lm.config.get_text_config().hidden_size
        self.teacher: PackedLM | None = None
        self._reference: Reference | None = None
        self._has_precision = False
        self._has_old_reference = False
        self._scorer: Scorer | None = None  # of --eval_score
        self._restored: set[str] = set()
        self._frozen: FrozenWeights | None = None
        self.offloads_activations = bool(flags.offload_activations)
        self.keeps_attention = bool(flags.keep_attention)
        if flags.recompute_blocks:
            self.recompute_first(flags.recompute_blocks)
        self.set_tiles(flags.mlp_tiles)
        allow_direct_calls(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module | nn.Parameter) and name not in ("lm", "teacher"):
            raise UserError(f"model.{name} would be neither saved nor a part of the result. Make it model.lm.{name}.")
        if name == "teacher":  # where no engine will take it for a part of this model
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def keep_reference(self) -> Self:
        """Has `as_reference` work in this run. Call it in `build_model`, so that the plan counts what it takes."""
        self._reference = Reference(self.lm)
        return self

    def as_reference(self) -> AbstractContextManager[None]:
        """Makes this the model as its run began for a while, without gradients and without dropout."""
        if self._reference is None:
            raise UserError("as_reference needs a copy of the first weights. Call model.keep_reference in build_model.")
        return self._reference.in_place(self.lm) if self._reference.weights else self.adapters_off()

    def _logits_of(self, reference: PackedLM, batch: Batch) -> Callable[[slice], Tensor]:
        copies, head = self._reference, self.lm.get_output_embeddings()
        if reference is not self or not (copies and copies.weights):
            return super()._logits_of(reference, batch)
        with self.as_reference():
            states = self._trained_states(batch)

        def logits(tokens: slice) -> Tensor:
            with copies.in_place(head):
                return head.final_logits(head.forward(states[tokens].to(self.dtype)))

        return logits

    def _needs_copies(self) -> bool:
        """Whether the reference is more than the model with its adapters off."""
        if self._reference is None or self._has_old_reference:
            return False
        trained = trained_parameters(self.lm)
        return bool(self.flags.found.initial_adapter) or not all("lora_" in name for name in trained)

    def note_trained_weights(self) -> None:
        super().note_trained_weights()
        if vars(self).get("_frozen") and self._reference and self._needs_copies():
            self._reference.copy_weights(has_new_adapters=not self.flags.found.initial_adapter)

    def _set_precision(self) -> None:
        """Gives each weight its dtype. That waits until `build_model` has returned, and so has said all that trains."""
        if not self._has_precision:
            self._has_precision = True
            set_precision(self.lm, self.dtype)
            self.note_trained_weights()

    def set_teacher(self, teacher: PackedLM) -> None:
        """Keeps a frozen model as `teacher`."""
        self.teacher = teacher

    def load_weights(self, partition: Callable[[nn.Parameter], None] | None = None) -> None:
        """Fills the model. Under ZeRO-3, `partition` takes each parameter as soon as it is loaded. Call it on every
        rank."""
        self._set_precision()
        streamer = Streamer(self.flags.offload_blocks) if self.flags.offload_weights else None
        load_weights(self.lm, self.flags, partition, streamer=streamer)
        self._frozen = FrozenWeights(self.lm)
        self.note_trained_weights()
        set_seed(self.flags.seed % 2**32)  # for modules that the recipe makes only now

    def blocks(self) -> nn.ModuleList:
        """Returns the decoder layers."""
        return blocks_of(self.lm)

    def routers(self) -> list[nn.Module]:
        """Returns the modules that score the experts."""
        return list(routers(self.lm).values())

    def routing(self, outputs: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns each token's logits and its chosen experts, from what one of the `routers` has returned."""
        logits, chosen = logits_and_choices(outputs, self.family.name)
        return self.real_tokens(logits, batch), self.real_tokens(chosen, batch)

    def experts(self) -> list[Experts]:
        """Returns each layer's routed experts."""
        return [module for module in self.lm.modules() if isinstance(module, Experts)]

    def split_weight_names(self) -> set[str]:
        """Names the weights of which this rank holds only its own experts."""
        return set(split_ranges(self.lm))

    # ---- what a run calls

    def answer_samples(
        self, engine: nn.Module, rows: list[Row], run: TrainingRun
    ) -> tuple[list[dict[str, Any]], dict[str, float]]:
        """Answers the rows' prompts. Returns the samples, and their scores as metrics."""
        limits = replace(run.sampler.limits, rows=PROMPTS_AT_A_TIME)
        stops = stop_tokens(self.flags.base, run.tokenizer)
        if not (rows := [row for row in rows if not is_cut(row, stops, self.flags.max_length)]):
            raise UserError("--max_length cuts the answer of every row to score. Raise it, or remove it.")
        asker = Asker(run.tokenizer, stops, self.flags, self.flags.eval_score, run.data.new_tokens or None)
        samples = answer_rows(engine, rows, asker, limits)
        metrics = {"eval/exact_match": exact_match(samples)}
        if self._scorer:
            metrics["eval/score"] = self._scorer(samples)
        return samples, metrics

    def adapters(self) -> tuple[float, int, bool] | None:
        """Returns the largest alpha, as it acts without rsLoRA, the width, and whether only adapters train."""
        modules = [module for module in adaptable(self.lm).values() if module.lora]
        if not modules:
            return None
        alpha = max(module.lora.scale * module.lora.rank for module in modules if module.lora)
        return alpha, self.width, all(map(is_adapter, trained_parameters(self.lm)))

    def unlearnable_stops(self, data: Data) -> list[int]:
        return unlearnable_tokens(self.lm, self.flags, data.stats.stop_tokens)

    def fallbacks(self) -> list[str]:
        return fallbacks.taken

    def fit(self, folder: RunFolder, data: Data, engine: Any, build: Any) -> tuple[Self, BatchSampler, Plan]:
        require_whole_base(self.lm)
        return Fitter(folder, data, build, (self, engine)).fit()

    def plan(self, config: Flags, data: Data, sampler: BatchSampler, sharding: Sharding, device_bytes: int) -> Plan:
        self._refuse_long_row_flags(config, sharding, data.max_tokens(1, config))
        if config.offload_weights and data.new_tokens:
            raise UserError("--offload_weights would copy the model for each sampled token. Remove it.")
        self._set_precision()
        plan = make_plan(config, self.lm, data, sampler, sharding, device_bytes)
        if not self.checkpointing:
            for mlp in (module for module in self.lm.modules() if isinstance(module, GatedMLP)):
                mlp.recomputes = OPTIONAL not in plan.per_rank
        if self._needs_copies():
            size = config.compute_dtype.itemsize if sharding.stage == 3 else 4
            plan.per_rank["reference"] = size * sum(weight.numel() for weight in trained_parameters(self.lm).values())
        return plan

    def _refuse_long_row_flags(self, config: Flags, sharding: Sharding, longest: int) -> None:
        if config.offload_weights and (sharding.stage or getattr(config, "deepspeed", None) or config.eval_samples):
            raise UserError("--offload_weights works with neither --deepspeed nor --eval_samples. Remove one of them.")
        if config.offload_activations and not (
            config.gradient_checkpointing and self.lm.supports_gradient_checkpointing
        ):
            raise UserError("--offload_activations needs a model that is recomputed. See --gradient_checkpointing.")
        if config.recompute_blocks and not isinstance(self.blocks()[0], GradientCheckpointingLayer):
            raise UserError(f"A {self.family.name} model recomputes all its blocks or none. Remove --recompute_blocks.")
        if config.mlp_tiles > 1 and not any(isinstance(module, GatedMLP | Experts) for module in self.lm.modules()):
            raise UserError(
                f"This {self.family.name} model has no gated MLP and no experts to tile. Remove --mlp_tiles."
            )
        if config.sp_size > 1:
            sizes = self.config.get_text_config()
            heads = [getattr(sizes, name, 0) for name in ("num_attention_heads", "linear_num_key_heads")]
            if not self.packed:
                raise UserError(f"--sp_size needs packed rows, but {self.family.reason}. Remove the flag.")
            if min(longest, config.max_length or longest) > self.family.rope_changes_after:
                raise UserError("--sp_size needs packed rows, but this model's RoPE changes with such long ones.")
            if math.gcd(*heads) % config.sp_size:
                raise UserError(f"--sp_size must divide the {math.gcd(*heads)} heads of this model. Lower it.")

    def before_saving(self) -> None:
        heap.trim()  # else the copies that saving makes come on top of the step's holes

    def checkpoint_files(self) -> dict[str, str]:
        """Returns the text files that describe the model as it is now. Call it on every rank."""
        return probe_files(self)

    def untrained_state(self) -> list[str]:
        """Names what a checkpoint needs beside the trained weights: frozen adapters, the recipe's own modules, and
        what it has changed in the base. Call it on every rank."""
        changed = self._frozen.changed() if self._frozen else set()
        first_stage = getattr(self.lm, "trained_tensors", None)
        changed |= set(first_stage.fields if first_stage else ()) | self._restored
        names = [name for name, _ in [*self.lm.named_parameters(), *self.lm.named_buffers()]]
        stored = self.lm.state_dict().keys()
        return [x for x in names if x in stored and (x in changed or is_adapter(x) or is_own(self.lm, x))]

    def before_training(self, run: TrainingRun) -> None:
        flags = self.flags
        if flags.eval_score and flags.eval_score != "none":
            data = [(name, bool(flags.eval_sources)) for name in flags.eval_sources or flags.train_sources]
            self._scorer = Scorer(flags.eval_score, flags, run.tokenizer, data)
        self._restored = set(run.checkpoint.fields if run.checkpoint else ())
        if self._reference:
            self._has_old_reference = bool(
                run.checkpoint and flags.init_adapter and REFERENCE not in run.checkpoint.kept
            )
            if self._has_old_reference:
                say(
                    "This run began with the base model as its reference, and keeps it. A new one takes --init_adapter."
                )
            run.keep(REFERENCE, self._reference.weights)
        earlier = getattr(self.lm, "trained_tensors", None)
        unknown = set(earlier.fields if earlier else ()) - self.lm.state_dict().keys()
        if lost := sorted(name for name in unknown if is_own(self.lm, name)):
            message = f"--init_adapter also holds {lost[0]}, which this recipe lacks. Use the recipe that made it."
            require_accepted([Finding("lost_module", message)], flags.accept)
        if any(module.lora for module in adaptable(self.lm).values()) and (name := beyond_peft(self.lm)):
            say(f"peft's format cannot hold {name} beside the adapters, so the result will be a merged model.")

    def write_result(self, folder: Path, checkpoint: Checkpoint, run: TrainingRun, as_adapter: bool) -> None:
        save_result(folder, checkpoint, self.lm, self.flags, run.tokenizer, as_adapter)
