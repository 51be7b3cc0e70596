"""Tiny random models with the real layouts, a tokenizer for them, and data."""

import json
import random

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCAB = 272
MLA = {
    "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "num_key_value_heads": 4,
    "first_k_dense_replace": 1, "n_routed_experts": 8, "n_shared_experts": 1, "moe_intermediate_size": 32,
    "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "num_hidden_layers": 3,
}  # fmt: skip
FAMILIES = {
    "llama": {},
    "deepseek_v2": MLA | {"q_lora_rank": None},
    "deepseek_v3": MLA | {"q_lora_rank": 48},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 12},
    "granitemoe": {
        "num_local_experts": 8, "num_experts_per_tok": 2, "logits_scaling": 3.0, "embedding_multiplier": 2.0,
        "residual_multiplier": 0.5, "attention_multiplier": 0.1, "tie_word_embeddings": True,
    },
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2},
}  # fmt: skip
MOE_FAMILIES = [family for family in FAMILIES if family != "llama"]


def make_tokenizer(template=CHATML, specials=("<|im_start|>", "<|im_end|>"), eos="<|im_end|>", adds_bos=False):
    """Byte-level, with pad equal to EOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    names = list(dict.fromkeys(["<s>", eos, *specials]))
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(names + alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(names)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=eos, pad_token=eos, chat_template=template
    )


def make_model(folder, family="llama", **changes):
    settings = {
        "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "initializer_range": 0.08,
        "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None, "tie_word_embeddings": False,
    }  # fmt: skip
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **settings | FAMILIES.get(family, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():  # norms of one and biases of zero would hide a tensor that was never loaded
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1 and tensor.is_floating_point():
                tensor += 0.1 * torch.randn_like(tensor)
            elif name.endswith(("gate.weight", "router.weight")):
                tensor.normal_(std=0.3)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_pairs(count, seed=0):
    """Rows of very unequal lengths, each one recognisable by its number."""
    generator = random.Random(seed)

    def words(most):
        return " ".join(generator.choices(["red", "green", "blue", "one", "two"], k=generator.randint(1, most)))

    return [{"prompt": f"{number} {words(3)}", "response": words(8)} for number in range(count)]


def make_fp8(source, fp8_folder, twin_folder, block=(32, 32), with_mtp=True):
    """DeepSeek-V3's format, with an MTP layer and the scales in another shard; and the same values in fp32."""
    config = json.loads((source / "config.json").read_text())
    tensors = load_file(source / "model.safetensors")
    last, extra = (f"model.layers.{config['num_hidden_layers'] + offset}." for offset in (-1, 0))
    if with_mtp:
        tensors |= {key.replace(last, extra): value.clone() for key, value in tensors.items() if key.startswith(last)}
        tensors[f"{extra}eh_proj.weight"] = torch.randn(64, 128)
    values, scales, twin = {}, {}, {}
    for key, tensor in tensors.items():
        values[key], twin[key] = tensor, tensor.clone()
        if "proj" in key:
            grid = torch.zeros([-(-size // step) for size, step in zip(tensor.shape, block, strict=True)])
            values[key] = torch.empty_like(tensor, dtype=torch.float8_e4m3fn)
            for i, j in torch.ones_like(grid).nonzero().tolist():
                tile = (slice(i * block[0], (i + 1) * block[0]), slice(j * block[1], (j + 1) * block[1]))
                grid[i, j] = tensor[tile].abs().max() / 448
                values[key][tile] = (tensor[tile] / grid[i, j]).to(torch.float8_e4m3fn)
                twin[key][tile] = values[key][tile].float() * grid[i, j]
            scales[f"{key}_scale_inv"] = grid
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    for folder, more in ((fp8_folder, {"quantization_config": quantization}), (twin_folder, {})):
        make_tokenizer().save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config | more))
    save_file(twin, twin_folder / "model.safetensors", {"format": "pt"})
    shards = {"model-00001-of-00002.safetensors": values, "model-00002-of-00002.safetensors": scales}
    for name, shard in shards.items():
        save_file(shard, fp8_folder / name)
    index = {"weight_map": {key: name for name, shard in shards.items() for key in shard}}
    (fp8_folder / "model.safetensors.index.json").write_text(json.dumps(index))


def tuning_flags(**flags):
    """The config of a recipe that tunes a language model, as it is once a new run has made its choices."""
    from common import LanguageModelFlags
    from common.run.resolve import resolve

    config = LanguageModelFlags(**flags)
    resolve(config)
    return config
