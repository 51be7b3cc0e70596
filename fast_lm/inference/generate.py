"""The one generator: for sampled answers, held-out samples, `eval`, `chat` and regenerating."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    GenerationConfig,
    LogitsProcessor,
    PreTrainedTokenizerFast,
    StoppingCriteria,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from common import ranks
from common.console import Progress
from common.data.tokenizer import stop_tokens
from common.errors import BadRow, UserError
from common.files import digest
from common.flags import Flags
from common.masking.chat import Chat, Message
from common.masking.template import Template
from fast_lm.model.packed_lm import PackedLM

# An answer, and whether the token limit cut it; or why there is none.
Answer = tuple[Message | str, bool] | BadRow
Answerer = Callable[[list[Chat]], Sequence[Answer]]
NO_TOKEN = 2**31 - 1  # as transformers' stop token, since we decide when to stop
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


class _UntilAllHaveStopped(StoppingCriteria):
    """Ends generation for all rows at once; `together`, on all ranks at once, as sharded weights and experts need."""

    def __init__(self, width: int, stops: list[int], together: bool) -> None:
        self.width, self.stops, self.together = width, torch.tensor(stops, device=ranks.device()), together

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        Progress.advances += 1  # each token is a sign of work for the watchdog
        running = (~torch.isin(input_ids[:, self.width :], self.stops).any(1)).sum()
        return ((ranks.all_reduce_sum(running) if self.together else running) == 0).expand(len(input_ids))


class _OwnDraws(LogitsProcessor):
    """Adds Gumbel noise, so that the highest score is a sample. Each row has its own generator, so its draws do not
    depend on the rows beside it."""

    def __init__(self, seeds: list[int], temperature: float) -> None:
        self.generators = [torch.Generator(ranks.device()).manual_seed(seed) for seed in seeds]
        self.temperature = temperature

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        noise = torch.empty_like(scores)
        for row, generator in zip(noise, self.generators, strict=True):
            row.uniform_(generator=generator)
        return scores / self.temperature - noise.log_().neg_().log_()


@torch.no_grad()
def generate(
    model: PackedLM,
    prompts: list[list[int]],
    stops: list[int],
    max_new_tokens: int,
    temperature: float = 0.0,
    together: bool = False,
    streamer: Any = None,
    seeds: list[int] | None = None,
) -> list[list[int]]:
    """Continues each prompt up to and with its first stop token. A temperature above 0 samples from the whole
    distribution: by torch's global generator, or by one of `seeds` for each prompt. Ranks that call it `together` must
    give equally many prompts."""
    width, positions = max(map(len, prompts)), model.family.position_limit
    if (model.family.batching == "single" or positions) and len(prompts) > 1:  # padding would change it, or cut it
        return [
            generate(model, [prompt], stops, max_new_tokens, temperature, together, seeds=seeds and [seeds[index]])[0]
            for index, prompt in enumerate(prompts)
        ]
    if positions:
        if (room := positions + 1 - (max(ranks.all_gather(width)) if together else width)) < 1:
            raise UserError(f"A prompt is longer than the model's {positions:,} positions. Shorten it.")
        max_new_tokens = min(max_new_tokens, room)
    AttentionInterface.register(DECODING, _grouped_attention)
    AttentionMaskInterface.register(DECODING, sdpa_mask)
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - {"full_attention"}
    is_plain = model.packed and model.stock_attention == "sdpa" and not kinds
    own_draws = [_OwnDraws(seeds, temperature)] if seeds and temperature else []
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0}
    settings = GenerationConfig(
        max_new_tokens=max_new_tokens,
        eos_token_id=NO_TOKEN,
        pad_token_id=stops[0],
        use_cache=True,
        cache_implementation="static" if is_plain and len(prompts) > 1 else None,
        disable_compile=True,
        **(sampling if temperature and not own_draws else {"do_sample": False}),
    )
    ids = torch.tensor([stops[:1] * (width - len(prompt)) + prompt for prompt in prompts], device=ranks.device())
    real = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=ids.device)
    options = {"stopping_criteria": [_UntilAllHaveStopped(width, stops, together)], "streamer": streamer}
    options["logits_processor"] = own_draws
    with model.stock(DECODING if is_plain else None) as lm:
        whole = lm.generate(
            input_ids=ids, attention_mask=real, generation_config=settings, synced_gpus=False, **options
        )
    return [
        tokens[: next((place + 1 for place, token in enumerate(tokens) if token in stops), None)]
        for tokens in whole[:, width:].tolist()
    ]


def model_answerer(
    load_model: Callable[[], PackedLM],
    flags: Flags,
    tokenizer: PreTrainedTokenizerFast,
    max_new_tokens: int,
    temperature: float = 0.0,
) -> Answerer:
    """Returns a function that answers chats. `load_model` is called only when an answer is needed."""
    template, stops = Template(tokenizer), stop_tokens(flags.base, tokenizer)

    def answer(chats: list[Chat]) -> list[Answer]:
        prompts, model, answers = [template.prompt_ids(chat) for chat in chats], load_model(), list[Answer]()
        torch.manual_seed(int(digest([flags.seed, prompts]), 16))  # so no restart or number of ranks changes a sample
        for chat, tokens in zip(chats, generate(model, prompts, stops, max_new_tokens, temperature), strict=True):
            is_cut = tokens[-1] not in stops
            answers.append((template.read_answer(chat, tokenizer.decode(tokens if is_cut else tokens[:-1])), is_cut))
        return answers

    return answer
