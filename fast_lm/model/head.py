"""The output layer, which can give each token's loss without holding a batch's logits."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedConfig

from fast_lm.model.linear import Linear, in_compute_dtype
from fast_lm.ops.cross_entropy import OwnLoss, TokenLosses


class Head(Linear):
    """Takes the place of the output layer. `check.py` sets what the model does to its logits."""

    new_ids: torch.Tensor

    def __init__(self, stock: nn.Linear, config: PreTrainedConfig | None = None) -> None:
        super().__init__(stock)
        self.logit_scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.softcap = getattr(config, "final_logit_softcapping", None)
        self.vocab_size = self.out_features  # some models drop the logits of their padding rows
        self.token_rows: nn.Parameter | None = None  # see new_tokens.py

    def final_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """Applies the model's logit scale and soft cap in fp32: in place, unless autograd follows the logits."""
        logits, is_cut = logits.float(), self.vocab_size < self.out_features == logits.shape[-1]
        if logits.requires_grad and (self.logit_scale != 1 or self.softcap or is_cut):
            logits = logits.clone()
        if self.logit_scale != 1:
            logits.mul_(self.logit_scale)
        if self.softcap:
            logits.div_(self.softcap).tanh_()
            logits = logits * self.softcap if logits.requires_grad else logits.mul_(self.softcap)
        if is_cut:
            logits[..., self.vocab_size :] = -1e4
        return logits

    def base_logits(self, x: torch.Tensor, width: int) -> torch.Tensor:
        """Returns the final logits without the head's adapter, cut or padded to `width` tokens."""
        logits = self._with_new_tokens(F.linear(x, self.matrix(x.dtype)), x)
        logits = self.final_logits(logits if self.bias is None else logits + self.bias)
        return F.pad(logits, (0, width - self.out_features), value=-1e4) if width != self.out_features else logits

    def _with_new_tokens(self, logits: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        if self.token_rows is not None:
            logits[..., self.new_ids] += F.linear(x.to(logits.dtype), self.token_rows.to(logits.dtype))
        return logits

    def forward(self, x: torch.Tensor, targets: torch.Tensor | None = None, own: OwnLoss | None = None) -> torch.Tensor:
        """Returns each token's loss if `targets` are given, and else plain logits."""
        if targets is None:
            return self._with_new_tokens(super().forward(x), x)
        x = in_compute_dtype(x)
        factors = [x, self.weight]
        if self.lora:
            factors += [self.low_rank(x), self.lora_B]
        if self.token_rows is not None:
            places = torch.arange(self.out_features, device=x.device)[:, None] == self.new_ids
            factors += [F.linear(x, self.token_rows.to(x.dtype)), places.to(x.dtype)]
        if self.bias is not None:
            factors += [x.new_ones(len(x), 1), self.bias[:, None]]
        return TokenLosses.apply(own or self, targets, torch.is_grad_enabled(), *factors)
