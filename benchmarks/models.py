"""The models that the benchmarks train, stand-ins for them, and the products that a step of each requires."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast

from benchmarks.measure import SHARED
from common import ranks
from common.data.rows import Row, trained_tokens
from common.errors import UserError
from common.hub import weight_files
from common.origin import ModelSource
from fast_lm.ops.prefixes import find_shared_prefixes

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
QWEN_MOE, LLAMA, DEEPSEEK = "Qwen/Qwen3-30B-A3B", "meta-llama/Llama-3.1-8B", "deepseek-ai/DeepSeek-V3"
GPT_OSS = "openai/gpt-oss-20b"
SHAPES: dict[str, dict[str, Any]] = {
    SMOL: {
        "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3,
    },
    GRANITE: {
        "model_type": "granitemoe", "vocab_size": 49155, "hidden_size": 1024, "intermediate_size": 512,
        "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 8, "num_local_experts": 32,
        "num_experts_per_tok": 8,
    },
    QWEN_MOE: {
        "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768,
        "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
        "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "tie_word_embeddings": False,
    },
    DEEPSEEK: {"model_type": "deepseek_v3", "first_k_dense_replace": 0, "tie_word_embeddings": False},  # its defaults
    GPT_OSS: {
        "model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32, "tie_word_embeddings": False,
        "max_position_embeddings": 131072,
    },
    LLAMA: {
        "model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False,
    },
}  # fmt: skip
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def config_of(name: str, **changes: Any) -> PreTrainedConfig:
    """Returns a config in the shape of `name`."""
    usual = {"tie_word_embeddings": True, "max_position_embeddings": 8192, "bos_token_id": 0, "eos_token_id": 1}
    return AutoConfig.for_model(**usual | {"dtype": "bfloat16"} | SHAPES[name] | changes)


def random_model(name: str, folder: Path, **changes: Any) -> str:
    """Random weights in the shape of `name`, with a tokenizer learned from whatever public data is there."""
    config, core = config_of(name, **changes), Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=config.vocab_size, special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )  # fmt: skip
    files = [SHARED / "data" / file for file in ("gsm8k_train.jsonl", "mbpp.jsonl")]
    core.train([str(file) for file in files if file.exists()], trainer)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=CHATML).save_pretrained(folder)
    torch.manual_seed(0)
    with ranks.device():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    return str(folder)


def real_or_random(name: str, folder: Path) -> str:
    try:
        weight_files(ModelSource(name))
    except UserError:
        print(f"  {name} cannot be downloaded, so random weights of its shape stand in.", flush=True)
        return random_model(name, folder / "random-model")
    return name


def distinct_tokens(rows: list[Row]) -> int:
    shared = find_shared_prefixes([row.input_ids for row in rows], torch.device("cpu"))
    return len(shared.distinct) if shared else sum(map(len, rows))


def required_operations(name: str, rows: list[Row], unroll_steps: int = 0, draft_vocabulary: int = 0) -> float:
    """Floating-point operations in the products of LoRA training on `rows`, or with `unroll_steps` of training a
    draft. Recomputation and the adapters' own products do not count, and a shared prefix counts once."""
    shape = SHAPES[name]
    width, layers, tokens = shape["hidden_size"], shape["num_hidden_layers"], distinct_tokens(rows)
    query_key_value = width * width * (1 + 2 * shape["num_key_value_heads"] / shape["num_attention_heads"])
    layer = (
        query_key_value + width * width + 3 * width * shape["intermediate_size"] * shape.get("num_experts_per_tok", 1)
    )
    attention, trained = 2 * width * sum(len(row) ** 2 for row in rows), trained_tokens(rows)
    weights = 2 * (layers * layer * tokens + width * shape["vocab_size"] * trained)  # one pass
    if not unroll_steps:
        return 2 * weights + 3 * layers * attention
    draft_step = 6 * (layer + query_key_value + width * draft_vocabulary) * trained + 3 * attention
    return weights + layers * attention + 4 * 3 * width * width * tokens + unroll_steps * draft_step
