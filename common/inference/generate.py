"""Greedy answers from a model in this process."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, GenerationConfig, PreTrainedTokenizerFast
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from common import ranks
from common.data.tokenizer import stop_tokens
from common.flags import Flags
from common.masking.chat import Chat
from common.masking.template import Template
from common.model.packed_lm import PackedLM

Answerer = Callable[[list[Chat]], list[tuple[str, bool]]]  # each answer, and whether the token limit cut it
DECODING = "grouped_sdpa"


def _grouped_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> Any:
    """Attends for one new token without the stock function's copy of the whole cache for each query head."""
    if query.shape[2] > 1:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
    output = F.scaled_dot_product_attention(grouped, key, value, attention_mask, scale=kwargs.get("scaling"))
    return output.reshape(len(query), 1, query.shape[1], -1), None


def model_answerer(
    load_model: Callable[[], PackedLM], flags: Flags, tokenizer: PreTrainedTokenizerFast, max_new_tokens: int
) -> Answerer:
    """Returns a function that answers chats greedily. `load_model` is called only when an answer is needed."""
    template, stops = Template(tokenizer), stop_tokens(flags.model, tokenizer)
    AttentionInterface.register(DECODING, _grouped_attention)
    AttentionMaskInterface.register(DECODING, sdpa_mask)
    greedy = GenerationConfig(
        do_sample=False,
        max_new_tokens=max_new_tokens,
        eos_token_id=stops,
        pad_token_id=stops[0],
        cache_implementation="static",
        disable_compile=True,
    )

    @torch.no_grad()
    def answer(chats: list[Chat]) -> list[tuple[str, bool]]:
        prompts = [template.prompt_ids(chat) for chat in chats]
        width, model = max(map(len, prompts)), load_model()
        ids = torch.tensor([stops[:1] * (width - len(prompt)) + prompt for prompt in prompts], device=ranks.device())
        real = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=ids.device)
        with model.stock(DECODING if model.packed else None) as lm:
            generated = lm.generate(input_ids=ids, attention_mask=real, generation_config=greedy)[:, width:].tolist()
        ends = [next((place for place, token in enumerate(tokens) if token in stops), None) for tokens in generated]
        return [(tokenizer.decode(tokens[:end]), end is None) for tokens, end in zip(generated, ends, strict=True)]

    return answer
