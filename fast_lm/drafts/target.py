"""The frozen model that a draft learns from: its tokenizer, its answers, and its states."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedTokenizerFast

from common.console import warn
from common.data.batches import Batch, BatchSampler, Limits
from common.data.prepare import Data, prepare_data
from common.data.rows import Row
from common.data.tokenizer import load_tokenizer, stop_tokens
from common.files import digest
from common.hints import hint
from common.run.resolve import resolve, starts_from
from common.run.result import base_of, locate
from common.run.training import TrainingRun
from fast_lm.export.draft import StoredDraft, flat_settings, read_draft, read_files
from fast_lm.export.opening import open_target
from fast_lm.inference.generate import model_answerer
from fast_lm.inference.regenerate import regenerate
from fast_lm.inference.row_store import RowStore
from fast_lm.inference.samples import Asker, answer_questions
from fast_lm.inference.server import server_answerer
from fast_lm.model.build import blocks_of
from fast_lm.model.load import load_weights
from fast_lm.model.options import read_quantization
from fast_lm.model.packed_lm import PackedLM
from fast_lm.model.precision import set_precision
from fast_lm.ops.cross_entropy import CHUNK_LOGITS
from fast_lm.ops.quantized import Quantization

MEASURE_FLAGS = ("bits", "temperature", "prompt_field", "response_field", "system_prompt", "chat_template", "encoding")
# The model types whose classes expose their states, in vLLM 0.36.0, SGLang 1.0.1 and llama.cpp.
_ALL = "llama mistral qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_moe gpt_oss gemma4 nemotron_h"
_DEEPSEEK = "deepseek_v2 deepseek_v3 kimi_k25"
SERVED = {
    "dspark": {
        "vLLM": f"{_ALL} {_DEEPSEEK} afmoe apertus cohere2_moe deepseek_v4 granite granitemoe laguna minimax_m2",
        "SGLang": f"{_ALL} {_DEEPSEEK} glm4_moe_lite laguna lfm2 lfm2_moe",
        "llama.cpp": f"{_ALL} deepseek_v4 lfm2 lfm2_moe minimax_m2",
    }
}


class Target:
    """The model of --model, which may be a run with its adapter. Without a `quantization`, it is held as that run held
    it. `config` is a draft recipe's. It takes no memory until it is `loaded`."""

    def __init__(self, config: Any, quantization: BitsAndBytesConfig | Quantization | None = None) -> None:
        self.name = config.model
        self.config = config
        if not config.found.base:  # no run folder has done this, as with --measure
            resolve(config)
        self.result = open_target(config)
        if quantization:
            self.result.layers.quantization = read_quantization(quantization, config)
        lm = self.result.skeleton(self.result.layers.quantization).requires_grad_(False).eval()
        set_precision(lm, config.compute_dtype)
        self.model = PackedLM(lm, config.compute_dtype)
        self.head = lm.get_output_embeddings()
        self.store: RowStore | None = None

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        """A run's chats are in the template that it was trained in."""
        if self.result.folder and not self.config.chat_template:
            return self.result.tokenizer
        return load_tokenizer(self.config, fallback="chatml")

    @property
    def sizes(self) -> PreTrainedConfig:
        """The config of its text model. Where layers differ, as Gemma 4's heads do, that of the first."""
        text = self.model.config.get_text_config()
        return text.per_layer_config[0] if text.is_heterogeneous else text

    @property
    def vocabulary_digest(self) -> str | None:
        return digest(self.tokenizer.get_vocab()) if self.tokenizer else None

    @property
    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to resume, beside the base model."""
        return {"target's layers": self.result.fingerprint or None}

    def loaded(self) -> PackedLM:
        if self.head.weight.is_meta:
            load_weights(self.model.lm, self.config, together=False)
        return self.model

    def unload(self) -> None:
        """Frees its weights for good."""
        self.model.lm.to_empty(device="meta")
        vars(self).pop("head_matrix", None)

    def prepare_data(self) -> Data:
        """Reads the chats, and drops the long ones. With --regenerate, their answers are the target's own."""
        config, tokenizer = self.config, self.tokenizer
        if not (config.regenerate or config.regenerate_url) or not tokenizer:
            return prepare_data(config, tokenizer, drop_long=True)
        if config.regenerate_url:
            answer = server_answerer(config.regenerate_url, self.name, config.max_new_tokens, config.temperature)
        else:
            answer = model_answerer(self.loaded, config, tokenizer, config.max_new_tokens, config.temperature)
        settings = [config.max_new_tokens, bool(config.regenerate_url), *self.result.fingerprint]
        if config.temperature:
            settings += [config.temperature, config.seed]
        flags = regenerate(config, tokenizer, answer, config.regenerate_batch_size, settings)
        return prepare_data(flags, tokenizer, drop_long=True)

    def answered(self, rows: Iterable[Row]) -> list[Row]:
        """Returns the rows up to their last prompts, with this model's answers. Call it on every rank."""
        config = self.config
        asker = Asker(self.tokenizer, stop_tokens(config.base, self.tokenizer), config, None)
        questions = [asker.question(row)._replace(limit=config.max_new_tokens) for row in rows]
        limits, seeds = Limits(config.regenerate_batch_size), list(range(len(questions)))
        answers = answer_questions(self.loaded(), questions, asker.stops, limits, config.temperature, seeds)
        self.model.eval()
        return [Row.answered(x.prompt, tokens, x.origin) for x, tokens in zip(questions, answers, strict=True)]

    def swap_for_base(self) -> "Target | None":
        """If this is a run or an adapter, frees its weights and returns the model that it was tuned from."""
        if not self.result.folder:
            return None
        base = self.config.base if self.result.layers.tensors else base_of(self.result)
        config = copy.copy(self.config)
        config.model, config.found = base.name, replace(config.found, base=base, target=None)
        self.unload()
        untuned = Target(config, self.result.layers.quantization)
        vars(untuned)["tokenizer"] = self.tokenizer
        return untuned

    # ---- drafts on disk

    def read_draft(self, name: str) -> StoredDraft:
        """Reads a draft in any layout, which must have been made for this target."""
        sizes = self.sizes
        ours = {"vocab_size": sizes.vocab_size, "hidden_size": sizes.hidden_size}
        ours["target_vocabulary"] = self.vocabulary_digest
        return read_draft(locate(name, exact=True), ours, sizes.num_hidden_layers, self.config)

    def read_files(self, name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Returns any draft's config as one flat dict, and its tensors."""
        stated, tensors = read_files(locate(name, exact=True), self.config.cache)
        return flat_settings(stated), tensors

    def warn_if_not_served(self, method: str) -> None:
        """Names the engines that are not known to give a draft of this method the states of such a target."""
        kind = self.model.family.name.removesuffix("_text")
        if engines := [engine for engine, kinds in SERVED[method].items() if kind not in kinds.split()]:
            warn(
                f"a {kind} target with a {method} draft cannot be served by {' or '.join(engines)}, as far as we know."
            )

    def first_draft(self, name: str | None) -> StoredDraft | None:
        """Reads the draft that a run starts from, unless it has a complete checkpoint to resume from."""
        folder = starts_from(self.config, name) if name else None
        return self.read_draft(str(folder)) if folder else None

    def measure_command(self, recipe: str, run: TrainingRun) -> str:
        """Returns the command that measures the run's result."""
        config = self.config
        words = ["--model", self.name, "--data", config.eval_data or config.data, "--max_samples", 20]
        for name in (name for name in MEASURE_FLAGS if name in config.given):
            words += [f"--{name}", getattr(config, name)]
        return hint("launch", recipe, *words, "--measure", run.folder / "final")

    # ---- states

    def embed(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.model.lm.get_input_embeddings().weight).to(self.config.compute_dtype)

    @cached_property
    def head_matrix(self) -> Tensor:
        """The head as an engine gives it to a draft: with any adapter merged in, but without a scale or a soft cap."""
        head, dtype = self.loaded().lm.get_output_embeddings(), self.config.compute_dtype
        return (
            head.matrix(dtype) + (head.lora.scale * head.lora_B @ head.lora_A).to(dtype)
            if head.lora
            else head.matrix(dtype)
        )

    @torch.no_grad()
    def distributions(self, last: Tensor, places: np.ndarray) -> Tensor:
        """Returns the target's distribution after the trained tokens of these numbers. It computes each once."""
        distinct, repeats = (
            torch.from_numpy(x).to(last.device, non_blocking=True) for x in np.unique(places, return_inverse=True)
        )
        return self.head.final_logits(self.head(last[distinct])).softmax(-1)[repeats]

    @contextmanager
    def tapped(self, taps: list[int]) -> Iterator[list[Tensor]]:
        """Collects the inputs of these blocks. One past the last stands for the last one's output."""
        states: list[Tensor] = []
        blocks = blocks_of(self.model.lm)

        def keep(block: Any, inputs: Any, output: Any = None) -> None:
            value = inputs if output is None else output
            states.append(value[0] if isinstance(value, tuple) else value)

        with ExitStack() as hooks:
            for tap in taps:
                register = (
                    blocks[tap].register_forward_pre_hook if tap < len(blocks) else blocks[-1].register_forward_hook
                )
                hooks.enter_context(register(keep))
            yield states

    def prefetch(self, sampler: BatchSampler, step: int) -> None:
        """Starts to read a step's stored states, with --cache_features."""
        if self.store:
            self.store.prefetch(sampler.own_rows(step))

    @torch.no_grad()
    def states(self, batch: Batch, taps: list[int]) -> dict[str, Tensor]:
        """Returns every token's `features`, and each trained token's `last` state; with a store, its `best` token."""
        stored: list[Any] = [self.store.get(row) for row in batch.rows] if self.store else [None]
        if all(stored):
            return {name: torch.cat([row[name] for row in stored]) for name in stored[0]}
        with self.tapped(taps) as tapped:
            last = self.model.hidden_states(batch).index_select(0, batch.label_positions)
        features = torch.cat([torch.cat(tapped[tap :: len(taps)], dim=1) for tap in range(len(taps))], dim=-1)
        states = {"features": self.model.real_tokens(features, batch), "last": last}
        if self.store:
            states["best"] = torch.cat([self.head(part).argmax(-1) for part in last.split(self.chunk(last))])
            trained = [row.trained_tokens for row in batch.rows]
            parts = {
                name: x.split(batch.bounds.lengths if name == "features" else trained) for name, x in states.items()
            }
            for index, row in enumerate(batch.rows):
                self.store.put(row, {name: part[index] for name, part in parts.items()})
        return states

    def chunk(self, like: Tensor, draft_logits: int = 0) -> int:
        """Returns the tokens whose logits are held at a time, when the draft has `draft_logits` more for each."""
        return max(1, 2 * CHUNK_LOGITS[like.device.type] // (self.head.out_features + draft_logits) // 32) * 32

    @torch.no_grad()
    def teach(
        self, states: dict[str, Tensor], vocabulary: Tensor, steps: int
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields, for a chunk of trained tokens at a time, the distribution over `vocabulary` and the best of all
        tokens. The draft will have logits of `steps` steps for each."""
        last = states["last"]
        size = self.chunk(last, steps * len(vocabulary))
        knows_best = "best" in states and not self.head.lora
        if knows_best:
            weight = self.head.weight[vocabulary].to(last.dtype)
            bias = None if self.head.bias is None else self.head.bias[vocabulary]
        for first in range(0, len(last), size):
            rows = slice(first, first + size)
            if knows_best:
                logits, best = F.linear(last[rows], weight, bias), states["best"][rows]
            else:
                logits = self.head(last[rows])
                logits, best = logits.index_select(1, vocabulary), logits.argmax(-1)
            yield rows, self.head.final_logits(logits).softmax(-1), best
