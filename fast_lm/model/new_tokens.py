"""Rows for the tokens of --add_tokens, in the embedding and in the head.

A matrix that is trained just grows. A frozen one holds zeros for them, and their rows are its `token_rows`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from common.console import say
from common.errors import UserError


def vocabulary_layers(model: PreTrainedModel) -> tuple[Any, Any]:
    return model.get_input_embeddings(), model.get_output_embeddings()


def grow_vocabulary(model: PreTrainedModel, added: dict[int, list[int]]) -> None:
    """Makes room for the new ids in an empty model, unless it has spare rows for them."""
    (embedding, head), config = vocabulary_layers(model), model.config.get_text_config()
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding) and len(m.weight) >= len(embedding.weight)]
    if getattr(config, "vocab_size_per_layer_input", None) and len(tables) > 1:
        raise UserError("This model has a table of tokens for each layer, which cannot grow. Remove --add_tokens.")
    size, is_tied = max(len(embedding.weight), max(added) + 1), embedding.weight is head.weight
    for module, leaf in ((embedding, "weight"), (head, "weight"), (head, "bias")):
        if (old := getattr(module, leaf)) is not None:
            setattr(module, leaf, nn.Parameter(old.new_empty(size, *old.shape[1:])))
        module.added_tokens = added
    model.has_new_rows = True
    if is_tied:
        head.weight = embedding.weight
    config.vocab_size = embedding.num_embeddings = head.out_features = head.vocab_size = size


def train_new_rows(model: PreTrainedModel) -> None:
    """Gives the frozen ones of the embedding and the head their `token_rows`."""
    if not vars(model).pop("has_new_rows", False):
        return
    (embedding, head), rows = vocabulary_layers(model), None
    if head.bias is not None and not head.bias.requires_grad:
        say("The head has a bias, which peft cannot train for single tokens, so it and the embedding train in full.")
        nn.ModuleList([embedding, head]).requires_grad_(True)
    for module in (embedding, head):
        if module.weight.requires_grad:
            continue
        if getattr(module, "lora", None):
            raise UserError("peft cannot hold both new tokens and an adapter in the head. Leave the head out of LoRA.")
        if rows is None or head.weight is not embedding.weight:
            rows = nn.Parameter(torch.empty(len(module.added_tokens), module.weight.shape[1], device="meta"))
        module.token_rows = rows
        module.register_buffer("new_ids", torch.tensor(list(module.added_tokens)), persistent=False)
        if module is embedding:
            module.register_forward_hook(_embed_new_tokens, prepend=True)


def _embed_new_tokens(embedding: Any, inputs: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
    is_new = inputs[0][..., None] == embedding.new_ids
    rows = F.embedding(is_new.int().argmax(-1), embedding.token_rows) * getattr(embedding, "embed_scale", 1)
    return torch.where(is_new.any(-1, keepdim=True), rows.to(embedded.dtype), embedded)


def first_rows(base: Tensor, added: dict[int, list[int]]) -> Tensor:
    """Returns the rows with which new tokens start: each the mean of the tokens that used to spell it."""
    return torch.stack([base[pieces].float().mean(0) for pieces in added.values()])


def with_rows(base: Tensor, ids: list[int], rows: Tensor) -> Tensor:
    """Returns a copy of a matrix or bias with these rows set, grown as far as they need."""
    grown = torch.cat([base, base.new_zeros(max(0, max(ids) + 1 - len(base)), *base.shape[1:])]).to(rows.dtype)
    grown[ids] = rows.to(grown.device)
    return grown
