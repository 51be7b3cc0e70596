"""What each technique buys. They are turned on one after another, for one micro-batch of GSM8K rows."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.measure import quiet_rows, quietly, shared_file
from benchmarks.models import GRANITE, SHAPES, SMOL, distinct_tokens, random_model
from common import ranks
from common.data.batches import Batch
from common.data.rows import IGNORE
from common.flags import Flags
from fast_lm.model.blocks import make_blocks_lean
from fast_lm.model.build import empty_model
from fast_lm.model.linear import Lora
from fast_lm.model.load import load_weights
from fast_lm.model.lora import add_lora, block_linears, routed_experts
from fast_lm.model.packed_lm import PackedLM
from fast_lm.model.precision import set_precision
from fast_lm.ops import prefixes
from fast_lm.ops.quantized import Quantization

ROWS, ROUNDS, MB = 4, 5, 1e6
SYSTEM_PROMPT = "Solve the problem step by step, and end with the number that answers it."
Rung = tuple[str, torch.nn.Module, Callable[[], torch.Tensor]]


def our_model(flags: Flags, rank: int, quantization: Quantization | None = None) -> Any:
    lm = empty_model(flags, quantization)
    add_lora(lm, block_linears(lm) + routed_experts(lm), Lora(rank, 16))
    set_precision(lm, flags.compute_dtype)
    load_weights(lm, flags)
    return lm


def ladder(flags: Flags, batch: Batch, rank: int) -> Iterator[Rung]:
    from peft import get_peft_model

    from benchmarks.peers.trl_sft import adapters_for, load_model

    def padded(key: str, fill: int) -> torch.Tensor:
        rows = [torch.tensor(getattr(row, key), dtype=torch.long) for row in batch.rows]
        return pad_sequence(rows, batch_first=True, padding_value=fill).to(ranks.device())

    def with_full_logits(name: str, model: Any) -> Rung:
        inputs = {"input_ids": padded("input_ids", 0), "labels": padded("labels", IGNORE), "use_cache": False}
        return name, model, lambda: model(**inputs).loss

    apart = copy.copy(batch)
    prefixes.FOUND[apart] = None

    def with_our_head(name: str, model: PackedLM, rows: Batch = apart) -> Rung:
        return name, model, lambda: model(rows).mean()

    stock = load_model(flags.model, flags.compute_dtype, 16)
    yield with_full_logits("stock model and peft, padded", get_peft_model(stock, adapters_for(stock, rank)).train())
    yield with_full_logits("LoRA added into the product, on routed rows", our_model(flags, rank))
    lm = our_model(flags, rank)
    make_blocks_lean(lm, checkpointing=False)
    yield with_full_logits("lean blocks", lm)
    yield with_our_head(
        "head on trained tokens, in chunks", PackedLM(our_model(flags, rank), flags.compute_dtype, False, "sdpa")
    )
    yield with_our_head("no padding", PackedLM(our_model(flags, rank), flags.compute_dtype))
    yield with_our_head("shared prefixes once", PackedLM(our_model(flags, rank), flags.compute_dtype), batch)
    if routed_experts(lm):
        yield with_our_head("4 bits", PackedLM(our_model(flags, rank, Quantization()), flags.compute_dtype), batch)


def held_bytes(model: torch.nn.Module, loss_of: Callable[[], torch.Tensor]) -> tuple[int, int]:
    """The weights, and what else a forward pass keeps for backward."""
    weights = {weight.untyped_storage().data_ptr(): weight.nbytes for weight in model.parameters()}
    kept = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss_of().backward()
    return sum(weights.values()), sum(size for address, size in kept.items() if address not in weights)


def seconds_of(loss_of: Callable[[], torch.Tensor]) -> float:
    started = time.perf_counter()
    loss = loss_of()
    loss.backward()
    loss.item()  # waits for the device
    return time.perf_counter() - started


def techniques(folder: Path) -> None:
    """Depth and vocabulary shrink alike, so the head keeps its share of the work."""
    for name, rank, layers in ((SMOL, 8, 5), (GRANITE, 16, 2)):
        vocabulary = SHAPES[name]["vocab_size"] * layers // SHAPES[name]["num_hidden_layers"]
        model = random_model(name, folder / str(layers), num_hidden_layers=layers, vocab_size=vocabulary)
        flags = Flags(model=model, data=str(shared_file("data/gsm8k_train.jsonl")), cache_dir=str(folder))
        flags.max_samples, flags.eval_fraction, flags.system_prompt = ROWS, 0, SYSTEM_PROMPT
        batch = Batch(list(quiet_rows(flags)), 1.0, ranks.device())
        with quietly():
            rungs = list(ladder(flags, batch, rank))
        held = [held_bytes(model, loss_of) for _, model, loss_of in rungs]
        rounds = [[seconds_of(loss_of) for _, _, loss_of in rungs] for _ in range(ROUNDS)]
        seconds = [statistics.median(column) for column in zip(*rounds, strict=True)]
        distinct = distinct_tokens(batch.rows)
        print(f"  {layers} layers in the shape of {name}, rows of {batch.bounds.lengths} tokens, {distinct} distinct:")
        for (label, _, _), own, (weights, kept) in zip(rungs, seconds, held, strict=True):
            print(f"  {label:<44} {seconds[0] / own:5.2f} x   weights {weights / MB:4.0f} MB, kept {kept / MB:4.0f} MB")
