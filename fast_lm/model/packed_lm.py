"""A causal language model as a function from a micro-batch to the loss of each trained token."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, PreTrainedModel

from common import ranks
from common.console import warn
from common.data.batches import Batch
from common.data.rows import IGNORE
from common.errors import UserError, is_out_of_memory
from fast_lm.model import check
from fast_lm.model.attention import packed_attention
from fast_lm.model.blocks import GatedMLP, make_blocks_lean
from fast_lm.model.build import blocks_of
from fast_lm.model.experts import Experts
from fast_lm.model.family import Family
from fast_lm.model.hooks import is_hooked
from fast_lm.model.linear import is_adapter, is_partitioned
from fast_lm.model.lora import adaptable
from fast_lm.model.own import is_own
from fast_lm.model.rope import forget_longer_rows, fuse_rope
from fast_lm.model.windows import measure_windows
from fast_lm.ops import fallbacks
from fast_lm.ops.attention import RowBounds
from fast_lm.ops.cross_entropy import LossFunction, OwnLoss
from fast_lm.ops.prefixes import SharedPrefixes, shared_prefixes_of
from fast_lm.ops.recompute import MOST_REMEMBERED_TOKENS, recompute
from fast_lm.ops.sequence import join_tokens, own_slice, sequence_group, sum_over
from fast_lm.weights.skeleton import is_multimodal, path_of

PACKED = "packed_rows"


class _HeadInput(nn.Module):
    """Stands in for the head during the model's own forward: keeps its input, and returns `logits` for each token."""

    def __init__(self, logits: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.logits, self.weight = logits, logits.new_empty(0, dtype=dtype)  # some models cast to the weight's dtype

    def forward(self, states: Tensor) -> Tensor:
        self.states = states
        return self.logits.repeat(*states.shape[:-1], 1)


class PackedLM(nn.Module):
    """The module that engines wrap. `lm` is an `empty_model`; `attention` names a stock one, for padded rows."""

    def __init__(
        self, lm: PreTrainedModel, dtype: torch.dtype, checkpointing: bool | None = False, attention: str | None = None
    ) -> None:
        super().__init__()
        self.lm, self.config, self.dtype = lm, lm.config, dtype
        self.family: Family = lm.family
        self.head_path = path_of(lm, lm.get_output_embeddings())
        try:
            if attention or self.family.needs_eager:
                lm.set_attn_implementation(attention or "eager")
        except (ImportError, ValueError) as error:
            raise UserError(
                f"The attention {attention} cannot be used: {error} Remove --attn_implementation."
            ) from None
        self.stock_attention = lm.config.get_text_config()._attn_implementation
        if reason := f"the attention {attention} was asked for" if attention else self.family.reason:
            self.family.fall_back("padded", reason)
        AttentionInterface.register(PACKED, packed_attention)
        make_blocks_lean(lm, bool(checkpointing))
        fuse_rope(lm)
        forget_longer_rows(lm)
        if checkpointing and not lm.supports_gradient_checkpointing:
            fallbacks.note(
                f"transformers cannot recompute a {self.family.name} model, so all its activations are kept."
            )
        elif checkpointing:
            lm.activation_checkpointing_enable({"use_reentrant": False})
            lm.disable_input_require_grads()  # only reentrant checkpointing needs that
            for module in lm.modules():
                if hasattr(module, "_gradient_checkpointing_func"):
                    module._gradient_checkpointing_func = self._recomputed
        self.checkpointing = bool(checkpointing)
        self.tiles = 1
        self.shares_prefixes = True  # a hook that treats each row in its own way needs it off
        self.offloads_activations = False
        self.keeps_attention = False
        self.checked = False
        self.has_engine = False  # one that averages the gradients of several ranks
        self.is_running = False  # whether it is this module that calls `lm`
        self._entered: list[int] = []
        self.note_trained_weights()

    def note_trained_weights(self) -> None:
        """Works out what follows from the weights that train."""
        trained = [name for name, weight in self.lm.named_parameters() if weight.requires_grad]
        # Adapters cast themselves. Autocast is for fp32 masters of the model's own weights.
        self.autocasts = self.dtype != torch.float32 and not all(map(is_adapter, trained))
        self.trains_only_lora = all("lora_" in name or is_own(self.lm, name) for name in trained)
        self._unreached: list[nn.Parameter] | None = None

    @contextmanager
    def _attending(self, attention: str) -> Iterator[None]:
        before = self.config._attn_implementation
        self.config._attn_implementation = attention
        try:
            yield
        finally:
            self.config._attn_implementation = before

    def _recomputed(self, block: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a block now and again in backward, both times with the attention of now."""
        again = functools.partial(self._attending, self.config._attn_implementation)
        remembers = (
            self.tiles == 1 and not self.offloads_activations and args[0].shape[:-1].numel() <= MOST_REMEMBERED_TOKENS
        )
        options = {"keeps_attention": self.keeps_attention, "on_host": self.offloads_activations}
        return recompute(functools.partial(block, **kwargs), *args, remembers=remembers, again=again, **options)

    def recompute_first(self, count: int) -> None:
        """Has only the first blocks recomputed. Backward frees the later ones' activations before it needs room."""
        for block in blocks_of(self.lm)[count:]:
            for module in block.modules():
                if hasattr(module, "gradient_checkpointing"):
                    vars(module)["gradient_checkpointing"] = False
                elif isinstance(module, GatedMLP):
                    module.recomputes = True  # only its activation

    def set_tiles(self, count: int) -> None:
        """Has MLPs and experts run on this many slices of the tokens."""
        if count != self.tiles:
            self.tiles = count
            for module in self.lm.modules():
                if isinstance(module, GatedMLP | Experts):
                    module.tiles = count

    @property
    def packed(self) -> bool:
        return self.family.batching == "packed"

    @property
    def is_split(self) -> bool:
        """Whether a pass needs weights that other ranks hold."""
        has_all_experts = all(len(x.owned) == x.num_experts for x in self.lm.modules() if isinstance(x, Experts))
        is_sharded = hasattr(self, "reshard") or is_partitioned(self.lm.get_input_embeddings().weight)
        return ranks.world_size() > 1 and (is_sharded or not has_all_experts)

    def forward(
        self,
        batch: "Batch | Callable[[PackedLM], Any]",
        loss: LossFunction | None = None,
        reference: "PackedLM | None" = None,
    ) -> Any:
        """Returns the loss of each trained token: cross-entropy, or `loss` of its logits. That also gets the logits of
        any `reference`, which is a frozen model, or this one with its adapters off. Call it on every rank.
        A function in place of the batch is called with this model, inside the engine."""
        device = ranks.device() if callable(batch) else batch.input_ids.device
        with torch.autocast(device.type, self.dtype, enabled=self.autocasts):
            if not self.checked:
                self.check()
            if callable(batch):
                result = batch(self)
            else:
                result = self._own_losses(batch, loss, reference) if loss else self._cross_entropies(batch)
        return self._reach_every_weight(result) if isinstance(result, Tensor) and result.requires_grad else result

    def _cross_entropies(self, batch: Batch) -> Tensor:
        head = self.lm.get_output_embeddings()
        hidden, targets = self._trained_states(batch), batch.targets[self._own_targets(batch)]  # [trained tokens, ...]
        if is_hooked(head):
            fallbacks.note("The head has a hook, which needs the logits of all trained tokens at once.")
            return self._of_all_ranks(
                F.cross_entropy(head.final_logits(head(hidden)), targets, reduction="none"), batch
            )
        padding = self._padding(len(hidden), hidden.device)
        if not padding:
            return self._of_all_ranks(head(hidden, targets), batch)
        losses = head(F.pad(hidden, (0, 0, 0, padding)), F.pad(targets, (0, padding)))
        return self._of_all_ranks(losses[: len(hidden)], batch)

    def _own_losses(self, batch: Batch, loss: LossFunction, reference: "PackedLM | None") -> Tensor:
        head = self.lm.get_output_embeddings()
        if is_hooked(head):
            raise UserError(
                "A hook on the head cannot see the logits of a loss function. Do its work in that function."
            )
        own = OwnLoss(head, loss, self._logits_of(reference, batch) if reference else None)
        losses = head(self._trained_states(batch), batch.targets[self._own_targets(batch)], own)
        sums = {name: torch.stack(parts).sum() for name, parts in own.metrics.items()}
        if batch.sp_size > 1:  # a rank whose slice has no trained token knows no metric
            parts: list[Any] = [None] * batch.sp_size
            dist.all_gather_object(parts, {name: x.cpu() for name, x in sums.items()}, sequence_group(batch.sp_size))
            known = {name: [part[name] for part in parts if name in part] for own in parts for name in own}
            sums = {name: torch.stack(totals).sum().to(losses.device) for name, totals in known.items()}
        batch.log(**{name: total * batch.loss_weight for name, total in sums.items()})
        return self._of_all_ranks(losses, batch)

    def _own_targets(self, batch: Batch) -> slice:
        """Returns the trained tokens that this rank's slice of the micro-batch predicts."""
        if batch.sp_size == 1:
            return slice(None)
        size = math.ceil(len(batch.input_ids) / batch.sp_size)
        first = ranks.rank() % batch.sp_size * size
        trained = np.flatnonzero(np.concatenate([row.labels for row in batch.rows]) != IGNORE)
        return slice(*trained.searchsorted([first + 1, first + size + 1]).tolist())

    def _of_all_ranks(self, losses: Tensor, batch: Batch) -> Tensor:
        if batch.sp_size == 1:
            return losses
        own = self._own_targets(batch)
        return sum_over(F.pad(losses, (own.start, len(batch.targets) - own.stop)), sequence_group(batch.sp_size))

    def _trained_states(self, batch: Batch) -> Tensor:
        """Returns the states that predict `_own_targets`."""
        if batch.sp_size == 1:
            return self.hidden_states(batch, in_step=True).index_select(0, batch.label_positions - 1)
        with self._attending(PACKED):
            states = self._slice_of_states(batch)[0]
        first = ranks.rank() % batch.sp_size * len(states)
        return states.index_select(0, batch.label_positions[self._own_targets(batch)] - 1 - first)

    def _slice_of_states(self, batch: Batch) -> Tensor:
        """Runs this rank's slice of the tokens. A row of padding makes the slices equally long."""
        if not self.packed:
            raise UserError(f"--sp_size needs packed rows, but {self.family.reason}. Give --sp_size 1.")
        group, padding = sequence_group(batch.sp_size), -len(batch.input_ids) % batch.sp_size
        ids, positions = (own_slice(F.pad(x, (0, padding)), group)[None] for x in (batch.input_ids, batch.position_ids))
        bounds = RowBounds([*batch.bounds.lengths, padding], ids.device) if padding else batch.bounds
        inputs = {"row_bounds": bounds, "shared_prefixes": None, "sequence_group": group}
        return self._run(ids.new_zeros(1, dtype=torch.float32), input_ids=ids, position_ids=positions, **inputs)[0]

    def _logits_of(self, reference: "PackedLM", batch: Batch) -> Callable[[slice], Tensor]:
        """Runs the reference, and returns a function that gives its logits for some of the trained tokens."""
        if not isinstance(reference, PackedLM):
            raise UserError("Give the PackedLM as the reference, not the engine that wraps it.")
        with self.adapters_off() if reference is self else torch.no_grad():
            states = reference._trained_states(batch)
        head, width = reference.lm.get_output_embeddings(), self.lm.get_output_embeddings().out_features
        return lambda tokens: head.base_logits(states[tokens], width)

    @contextmanager
    def adapters_off(self) -> Iterator[None]:
        """Makes this the base model for a while, without gradients and without dropout."""
        if not self.trains_only_lora:
            raise UserError("This run trains more than adapters, so it has no frozen base. Use load_teacher for one.")
        loras, training = {module: module.lora for module in adaptable(self.lm).values()}, self.lm.training
        try:
            for module in loras:
                module.lora = None
            self.lm.eval()
            with torch.no_grad():
                yield
        finally:
            self.lm.train(training)
            for module, lora in loras.items():
                module.lora = lora

    def require_engine(self, engine: nn.Module) -> None:
        """From now on, refuses a pass with gradients that goes around this engine: they would not be averaged."""

        def refuse(*_: Any) -> None:
            if torch.is_grad_enabled() and id(engine) not in self._entered:
                raise UserError(
                    "The recipe runs the model around its engine, so the ranks would not average their gradients. Call "
                    "engine(batch), engine(batch, loss_function) for a loss on logits, or "
                    "engine(lambda model: model.hidden_states(batch)). "
                    "In coder_sft, the `model` of compute_loss is the engine."
                )

        if ranks.world_size() > 1:
            self.has_engine = True
            self.lm.get_input_embeddings().register_forward_pre_hook(refuse)
            engine.register_forward_pre_hook(lambda *_: self._entered.append(id(engine)))
            engine.register_forward_hook(lambda *_: self._entered.remove(id(engine)), always_call=True)

    def _reach_every_weight(self, losses: Tensor) -> Tensor:
        """Gives a gradient of zero to each trained weight that the loss does not depend on: DDP would wait for it."""
        if self._unreached is None:
            trained = {name: weight for name, weight in self.lm.named_parameters() if weight.requires_grad}
            is_sharded = any(is_partitioned(weight) or type(weight) is not nn.Parameter for weight in trained.values())
            reached = set(map(id, trained.values())) if is_sharded else _leaves_of(losses)
            unreached = {name: weight for name, weight in trained.items() if id(weight) not in reached}
            if unreached:
                warn(f"{len(unreached):,} trained tensors get no gradient, such as {next(iter(unreached))}.")
            self._unreached = list(unreached.values())
        for weight in self._unreached:
            losses = losses + weight.flatten()[:0].sum()
        return losses

    def _padding(self, count: int, device: torch.device) -> int:
        """Returns the tokens to add: in half precision a CPU builds and keeps a kernel for every new shape."""
        return -count % 64 if device.type == "cpu" and self.dtype != torch.float32 else 0

    def _run(self, logits: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
        """Runs the model's own forward around a stand-in head. Returns that head's input, and the final `logits`."""
        head, stand_in = self.lm.get_output_embeddings(), _HeadInput(logits, self.dtype)
        self.lm.set_submodule(self.head_path, stand_in)
        try:
            self.is_running = True
            output = self.lm(**inputs, use_cache=False)
        finally:
            self.is_running = False
            self.lm.set_submodule(self.head_path, head)
        return stand_in.states, output.logits

    def hidden_states(self, batch: Batch, in_step: bool = False) -> Tensor:
        """Returns what the head reads for every token, as [tokens, width]. With `in_step` all ranks call it together,
        and it runs the model equally often on each."""
        with self._attending(PACKED if self.packed else self.stock_attention):
            return self._hidden_states(batch, in_step)

    def _hidden_states(self, batch: Batch, in_step: bool) -> Tensor:
        ids, positions, bounds = batch.input_ids, batch.position_ids, batch.bounds
        no_logits = ids.new_zeros(1, dtype=torch.float32)
        if batch.sp_size > 1:
            return self.real_tokens(self._slice_of_states(batch), batch)
        if self.family.batching == "single":
            rows = ids.split(bounds.lengths)
            count = max(ranks.all_gather(len(rows))) if in_step else len(rows)
            states = [self._run(no_logits, input_ids=rows[index % len(rows)][None])[0][0] for index in range(count)]
            return torch.cat(states)[: len(ids)]
        if not self.packed:
            padded = pad_sequence(list(ids.split(bounds.lengths)), batch_first=True)
            real = torch.arange(padded.shape[1], device=ids.device) < bounds.cu_seqlens.diff()[:, None]
            return self.real_tokens(self._run(no_logits, input_ids=padded, attention_mask=real.long())[0], batch)
        shared = self._shared_prefixes(batch)
        if shared:
            ids, positions = ids.index_select(0, shared.distinct), positions.index_select(0, shared.distinct)
        if padding := self._padding(len(ids), ids.device):
            ids, positions = F.pad(ids, (0, padding)), F.pad(positions, (0, padding))
            bounds = bounds if shared else RowBounds([*bounds.lengths, padding], ids.device)
        inputs = {
            "input_ids": ids[None],
            "position_ids": positions[None],
            "row_bounds": bounds,
            "shared_prefixes": shared,
        }
        return self.real_tokens(self._run(no_logits, **inputs)[0], batch)

    def _shared_prefixes(self, batch: Batch) -> SharedPrefixes | None:
        return shared_prefixes_of(batch) if self.shares_prefixes else None

    def real_tokens(self, states: Tensor, batch: Batch) -> Tensor:
        """Turns any per-token tensor from inside the model into whole rows end to end, without padding. When the model
        runs one row at a time, a hook sees each row apart: join those first."""
        lengths = batch.bounds.lengths
        if self.family.batching == "padded":
            rows = states.reshape(len(lengths), max(lengths), -1)
            return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)])
        states = states.flatten(0, 1) if states.dim() == 3 else states
        if batch.sp_size > 1:
            return join_tokens(states, sequence_group(batch.sp_size))[: sum(lengths)]
        if self.packed and (shared := self._shared_prefixes(batch)):
            return shared.spread(states)
        if len(states) < sum(lengths):
            raise UserError("This model runs one row at a time, so a hook saw only one. Use --micro_batch_size 1.")
        return states if len(states) == sum(lengths) else states[: sum(lengths)]

    @contextmanager
    def stock(self, attention: str | None = None) -> Iterator[PreTrainedModel]:
        """Yields the transformers model with its own attention and in eval mode, as generation needs it."""
        training, tiles = self.lm.training, self.tiles
        try:
            self.set_tiles(1)
            with self._attending(attention or self.stock_attention):
                yield self.lm.eval()
        finally:
            self.set_tiles(tiles)
            self.lm.train(training)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with self.stock() as lm, torch.autocast(ranks.device().type, self.dtype, enabled=self.autocasts):
            return type(lm).generate(lm, *args, **kwargs)

    @torch.no_grad()
    def check(self, together: bool = True) -> None:
        """Compares our head and our way of batching with the model's own forward, one row at a time, and falls back
        until they agree. Ranks that call it `together` take one decision."""
        family, head, tolerance = self.family, self.lm.get_output_embeddings(), check.tolerance_of(self.dtype)
        rows, raw = check.probe_rows(head.out_features), check.probe_logits(head, ranks.device())
        batch = Batch(rows, 0.0, ranks.device())
        with self.stock():
            try:
                outputs = [self._run(raw, input_ids=ids[None]) for ids in batch.input_ids.split(check.LENGTHS)]
            except (TypeError, AttributeError, ValueError, IndexError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                raise UserError(
                    f"This {family.name} model cannot be trained here: {error}. If it is quantised, tune it "
                    "unquantised; else describe it in fast_lm/model/family.py."
                ) from None
            own = [states[0] for states, _ in outputs]
            if [tuple(states.shape[:-1]) for states in own] != [(length,) for length in check.LENGTHS]:
                raise UserError(f"This {family.name} model's head does not read one state a token. Choose another.")
            check.fit_head(family.name, head, raw, outputs[0][1][0, -1].float())
            if all(states.isfinite().all() for states in own):  # else the first step stops the run, and says so
                check.require_causal(family.name, own, tolerance)
                self._settle_batching(batch, own, tolerance, together)
        self.checked = True

    def _settle_batching(self, batch: Batch, own: list[Tensor], tolerance: float, together: bool) -> None:
        def run_with(attention: str) -> None:
            ids = batch.input_ids[None, : check.LENGTHS[0]]
            with self.stock(attention) as lm:
                if is_multimodal(self.config):  # the wrapper's rule for images knows only this row's positions
                    lm.get_decoder()(input_ids=ids, use_cache=False)
                else:
                    self._run(own[0].new_zeros(1), input_ids=ids)

        while self.family.batching != "single":
            try:
                problem = measure_windows(run_with) if self.packed else None
                problem = check.difference(self.hidden_states(batch), own, tolerance) or problem
                if self.packed:  # always, so that all ranks run the model equally often
                    problem = check.leak(self.lm, lambda: self.hidden_states(batch), batch.rows) or problem
            except (TypeError, AttributeError, ValueError, IndexError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                problem = f"it fails ({str(error).splitlines()[0][:200]})"
            if not (problem := next(filter(None, ranks.all_gather(problem) if together else [problem]), None)):
                return
            self.family.fall_back("padded" if self.packed else "single", f"with {self.family.batching} rows, {problem}")


def _leaves_of(tensor: Tensor) -> set[int]:
    """Returns the ids of the parameters that a tensor's gradient reaches."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
