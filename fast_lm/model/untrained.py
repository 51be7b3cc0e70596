"""Finds stop tokens that a base model never learned. A frozen head cannot tell them from its other unused rows."""

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from common.flags import Flags
from fast_lm.weights.reader import Weights

LOOK_ALIKE = 0.999  # a cosine: <|im_end|> has 0.9999 to its neighbours in SmolLM2-135M, and 0.991 in its Instruct model


def unlearnable_tokens(model: PreTrainedModel, flags: Flags, tokens: set[int]) -> list[int]:
    """Returns the tokens whose rows in a frozen head are zero, or like several other rows."""
    head = model.get_output_embeddings()
    tokens = tokens - flags.found.added_tokens.keys()
    if head.weight.requires_grad or head.lora or not tokens:
        return []
    weights = Weights(flags)
    names = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight is head.weight]
    matrix = weights.read(next(filter(weights.has, names), names[0]))
    found = []
    for token in sorted(tokens)[:16]:
        row = matrix[token].float()
        alike = sum(
            int((F.cosine_similarity(rows.float(), row[None]) > LOOK_ALIKE).sum()) for rows in matrix.split(4096)
        )
        if alike > 2 or not torch.any(row):
            found.append(token)
    return found
