"""Finds stop tokens that a base model never learned. A frozen head cannot tell them from its other unused rows."""

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from common import ranks
from common.console import warn
from common.flags import Flags
from fast_lm.weights.reader import Weights

LOOK_ALIKE = 0.999  # a cosine: <|im_end|> has 0.9999 to its neighbours in SmolLM2-135M, and 0.991 in its Instruct model


def warn_of_untrained_stop(
    model: PreTrainedModel, flags: Flags, tokenizer: PreTrainedTokenizerFast, stop_tokens: set[int], fix: str
) -> None:
    """Warns if a stop token's row in a frozen head is zero, or like several other rows."""
    head = model.get_output_embeddings()
    if head.weight.requires_grad or not stop_tokens or not ranks.is_main():
        return
    weights = Weights(flags)
    names = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight is head.weight]
    matrix = weights.read(next(filter(weights.has, names), names[0]))
    for token in sorted(stop_tokens)[:16]:
        row = matrix[token].float()
        alike = sum(
            int((F.cosine_similarity(rows.float(), row[None]) > LOOK_ALIKE).sum()) for rows in matrix.split(4096)
        )
        if alike > 2 or not torch.any(row):
            warn(
                f"the model never learned its stop token {tokenizer.convert_ids_to_tokens(token)}: its row in the head "
                f"is like {max(alike - 1, 0)} others, and LoRA leaves that row as it is. The tuned model may "
                f"not stop. {fix}"
            )
