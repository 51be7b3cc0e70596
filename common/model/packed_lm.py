"""A causal language model as a function from a micro-batch to the loss of each trained token."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, PreTrainedModel

from common import ranks
from common.console import say
from common.data.batches import Batch
from common.errors import UserError
from common.model.attention import packed_attention, why_not_packed
from common.model.blocks import make_blocks_lean
from common.model.lora import is_adapter
from common.ops.attention import RowBounds

PACKED = "packed_rows"


class PackedLM(nn.Module):
    """The module that engines wrap. `lm` is the transformers model; `attention` names a stock one, for padded rows."""

    def __init__(
        self, lm: PreTrainedModel, dtype: torch.dtype, checkpointing: bool | None = False, attention: str | None = None
    ) -> None:
        super().__init__()
        self.lm, self.config, self.dtype = lm, lm.config, dtype
        reason = f"the attention {attention} was asked for" if attention else why_not_packed(lm)
        self.packed = reason is None
        try:
            lm.set_attn_implementation(attention or lm.config._attn_implementation)
        except (ImportError, ValueError) as error:
            raise UserError(
                f"The attention {attention} cannot be used: {error} Remove --attn_implementation."
            ) from None
        self.stock_attention = lm.config._attn_implementation
        if self.packed:
            AttentionInterface.register(PACKED, packed_attention)
            lm.config._attn_implementation = PACKED
        else:
            say(f"This {lm.config.model_type} model gets padded batches: {reason}.")
        make_blocks_lean(lm, bool(checkpointing))
        if checkpointing:
            # ZeRO-3 empties a weight after its use, which the comparison of shapes would take for a changed graph.
            lm.activation_checkpointing_enable({"use_reentrant": False, "determinism_check": "none"})
        self.checkpointing = bool(checkpointing)
        # Adapters cast themselves. Autocast is for fp32 masters of the model's own weights.
        trains_base = any(weight.requires_grad and not is_adapter(name) for name, weight in lm.named_parameters())
        self.autocasts = trains_base and dtype != torch.float32
        self.head_checked = False

    def forward(self, batch: Batch) -> torch.Tensor:
        with torch.autocast(batch.input_ids.device.type, self.dtype, enabled=self.autocasts):
            if not self.head_checked:
                self.check_head()
            hidden = self.hidden_states(batch).index_select(0, batch.label_positions - 1)
            padding = self._padding(len(hidden), hidden.device)
            losses = self.lm.get_output_embeddings()(
                F.pad(hidden, (0, 0, 0, padding)), F.pad(batch.targets, (0, padding))
            )
            return losses[: len(hidden)]

    def _padding(self, count: int, device: torch.device) -> int:
        """Returns the tokens to add: in half precision a CPU builds and keeps a kernel for every new shape."""
        return -count % 64 if device.type == "cpu" and self.dtype != torch.float32 else 0

    def hidden_states(self, batch: Batch) -> torch.Tensor:
        """Returns every token's state after the last norm, as [tokens, width]."""
        ids, positions, bounds = batch.input_ids, batch.position_ids, batch.bounds
        if not self.packed:
            padded = pad_sequence(list(ids.split(bounds.lengths)), batch_first=True)
            real = torch.arange(padded.shape[1], device=ids.device) < bounds.cu_seqlens.diff()[:, None]
            output = self.lm.base_model(input_ids=padded, attention_mask=real.long(), use_cache=False)
        else:
            if shared := batch.shared:
                ids, positions = ids.index_select(0, shared.distinct), positions.index_select(0, shared.distinct)
            if padding := self._padding(len(ids), ids.device):
                ids, positions = F.pad(ids, (0, padding)), F.pad(positions, (0, padding))
                bounds = bounds if shared else RowBounds([*bounds.lengths, padding], ids.device)
            output = self.lm.base_model(
                input_ids=ids[None],
                position_ids=positions[None],
                use_cache=False,
                row_bounds=bounds,
                shared_prefixes=shared,
            )
        return self.real_tokens(output[0], batch)

    def real_tokens(self, states: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Turns any per-token tensor from inside the model into whole rows end to end, without padding."""
        lengths = batch.bounds.lengths
        if self.packed:
            states = states.flatten(0, 1) if states.dim() == 3 else states
            return batch.shared.spread(states) if batch.shared else states[: sum(lengths)]
        rows = states.reshape(len(lengths), max(lengths), -1)
        return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)])

    @contextmanager
    def stock(self, attention: str | None = None) -> Iterator[PreTrainedModel]:
        """Lends the transformers model with its own attention and in eval mode, as generation needs it."""
        ours, training = self.config._attn_implementation, self.lm.training
        self.config._attn_implementation = attention or self.stock_attention
        try:
            yield self.lm.eval()
        finally:
            self.config._attn_implementation = ours
            self.lm.train(training)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with self.stock() as lm, torch.autocast(ranks.device().type, self.dtype, enabled=self.autocasts):
            return lm.generate(*args, **kwargs)

    @torch.no_grad()
    def check_head(self) -> None:
        """Checks that our head gives the model's own logits, since the loss goes around the model's forward."""
        head, states = self.lm.get_output_embeddings(), []
        ids = torch.tensor([[1, 2]], device=ranks.device())
        hook = self.lm.base_model.register_forward_hook(lambda module, inputs, output: states.append(output[0]))
        with hook, self.stock() as lm:
            theirs = lm(input_ids=ids, use_cache=False).logits.float()
            ours = head.final_logits(head(states[0] if states else lm.base_model(input_ids=ids, use_cache=False)[0]))
        if (ours - theirs).abs().max() > max(1e-4, 4 * torch.finfo(self.dtype).eps) * theirs.abs().max():
            raise UserError(
                f"{type(self.lm).__name__} changes its logits in a way that the chunked loss does not know. "
                "Add that step to Head.final_logits in common/masking/head.py."
            )
        self.head_checked = True
