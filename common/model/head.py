"""The output layer, which can give each token's loss without holding a batch's logits."""

import torch
from torch import nn
from transformers import PreTrainedConfig

from common.model.linear import Linear, in_compute_dtype
from common.ops.cross_entropy import TokenLosses


class Head(Linear):
    """Takes the place of the output layer. `check.py` sets what the model does to its logits."""

    def __init__(self, stock: nn.Linear, config: PreTrainedConfig | None = None) -> None:
        super().__init__(stock)
        self.logit_scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.softcap = getattr(config, "final_logit_softcapping", None)
        self.vocab_size = self.out_features  # some models drop the logits of their padding rows

    def final_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """Applies the model's logit scale and soft cap, in place and in fp32."""
        logits = logits.float()
        if self.logit_scale != 1:
            logits.mul_(self.logit_scale)
        if self.softcap:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        if self.vocab_size < self.out_features == logits.shape[-1]:
            logits[..., self.vocab_size :] = -1e4
        return logits

    def forward(self, x: torch.Tensor, targets: torch.Tensor | None = None) -> torch.Tensor:
        """Returns each token's loss if `targets` are given, and else plain logits."""
        if targets is None:
            return super().forward(x)
        x = in_compute_dtype(x)
        factors = [x, self.weight]
        if self.lora:
            factors += [self.low_rank(x), self.lora_B]
        if self.bias is not None:
            factors += [x.new_ones(len(x), 1), self.bias[:, None]]
        return TokenLosses.apply(self, targets, torch.is_grad_enabled(), *factors)
