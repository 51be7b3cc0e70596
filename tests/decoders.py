"""A tiny random model of any decoder that transformers has, and its comparison with our version of it."""

import json
import re

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from common.data.batches import Batch
from common.data.rows import Row
from common.errors import UserError
from common.flags import Flags
from fast_lm.model.build import empty_model
from fast_lm.model.experts import Experts
from fast_lm.model.linear import Lora, is_adapter
from fast_lm.model.load import load_weights
from fast_lm.model.lora import adaptable, add_lora, block_linears
from fast_lm.model.packed_lm import PackedLM
from fast_lm.model.precision import set_precision
from fast_lm.ops.quantized import Quantization
from fast_lm.weights.skeleton import auto_class
from recipes import coder_sft
from tests import reference
from tests.tiny import VOCAB, make_tokenizer, write_jsonl

DECODERS = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "mistral3", "kimi_k25"})
LAYERS = 4
# The first pattern that matches a config key gives its value. Windows and thresholds are shorter than the rows.
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCAB,
    r"hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_size|word_embed_proj_dim|embedding_dim|lru_width": 64,
    r"attention_hidden_size|(in|out)put_embedding_size|(out|mm|text)_hidden_size|output_proj_dims|text_embed_dim": 64,
    r"(moe|shared_expert|moe_shared_expert|shared|expert)_(intermediate|ffn_hidden)_size|moe_latent_size": 32,
    r".*intermediate_(size|dim).*|.*ffn_(dim|hidden_size)|n_inner|dff|d_inner|dim_ff": 96,
    r"num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers|num_blocks|depth": LAYERS,
    r"index(er)?_n_heads": 16,  # with few, scores tie, and the stock model itself depends on padding
    r"(swa_)?num_attention_heads|n_heads?|num_heads|(de|en)coder_attention_heads|linear_num_(value_)?heads": 4,
    r"(.*_)?num_(global_)?key_value_heads|linear_num_key_heads|num_kv_heads|num_query_groups": 2,
    r"qk_rope_head_dim|rotary_dim|hidden_size_per_layer_input|laurel_rank": 8,
    r"(.*_)?head_dim|d_head|dim_head|kv_channels|mamba_d_head": 16,
    r".*_lora_rank": 32,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 8,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|moe_top_k|top_k_experts": 2,
    r"n_group|num_expert_group|zero_expert_num|o_groups": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|n_groups|mamba_n_groups": 1,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r".*state_size|mamba_d_state|(mamba_)?chunk_size": 8,
    r"mamba_d_ssm": 128,
    r"(sliding|attention)_window(_size)?|window_size|local_attention|attention_chunk_size": 8,
    r"index_topk|indexer_budget|keep_window_size|floor_scale": 12,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"max_position_embeddings|n_positions|max_target_positions|max_seq_len": 128,
}
MLA_HEADS = {"num_key_value_heads": 4}
# What the patterns above get wrong, or what a family needs to show all its parts.
CHANGES = {
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"activation_sparsity_pattern": [0.0] * 4},  # rounding moves values across its threshold
    "gemma4_text": {"num_kv_shared_layers": 2, "global_head_dim": 32, "final_logit_softcapping": 5.0},
    "gemma4_unified_text": {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "rwkv": {"rescale_every": 2},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config, changes):
    settings = {}
    stated = config.to_dict()
    for key, value in stated.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(getattr(config, key, None) if key in config.sub_configs else None, PreTrainedConfig):
            settings[key] = _shrunk(getattr(config, key), changes if key == "text_config" else {})
            settings[key]["model_type"] = getattr(config, key).model_type
        elif size is not None and type(value) is int:
            settings[key] = min(size, value) if re.search("kv_shared|dense|lora_rank|zero_", key) else size
        elif key.endswith("token_id") and key[:3] in ("bos", "eos", "pad") or key == "decoder_start_token_id":
            settings[key] = None if value is None else ("bos", "eos", "pad", "dec").index(key[:3])
        elif re.search("dropout|pdrop|layerdrop|jitter", key) and isinstance(value, float):
            settings[key] = 0.0
        elif isinstance(value, list) and len(value) == stated.get("num_hidden_layers", stated.get("n_layer")) > LAYERS:
            kinds = list({repr(kind): kind for kind in value}.values())  # each kind of layer at least once
            settings[key] = (kinds * LAYERS)[:LAYERS] if key.endswith(("layer_types", "block_type")) else value[:LAYERS]
            settings[key] = (kinds[:1] + kinds[-1:] * LAYERS)[:LAYERS] if key == "mlp_layer_types" else settings[key]
    if "kv_lora_rank" in stated:
        settings |= MLA_HEADS | ({"head_dim": 8} if "head_dim" in stated else {})
        settings.pop("qk_head_dim", None)
    settings |= {"is_decoder": True} if "is_decoder" in stated else {}
    settings |= {"initializer_range": 0.08} if "initializer_range" in stated else {}
    return settings | CHANGES.get(config.model_type, {}) | ({} if "text_config" in stated else changes)


def make_decoder(folder, model_type, **changes):
    """Saves a tiny model in the class that such a model is published as."""
    config = CONFIG_MAPPING[model_type](**_shrunk(CONFIG_MAPPING[model_type](), changes))
    is_multimodal = hasattr(config, "text_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < 2e7, "it is not tiny"
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():  # norms of one and biases of zero would hide a tensor that was never loaded
        for name, weight in model.named_parameters():
            if weight.dim() == 1 or name.endswith("_bias"):
                weight += 0.1 * torch.randn_like(weight)
            elif re.search(r"(gate|router|router\.proj)\.weight$", name) or not weight.any():
                weight.normal_(std=0.3)
        embedding = model.get_input_embeddings().weight
        embedding[~embedding.any(1)] = 0.02  # the padding token's row, whose id our tokenizer uses in chats
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def load_stock(folder):
    auto = auto_class(AutoConfig.from_pretrained(folder))
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    model.config.rescale_every = 0  # else RWKV's first forward divides the weights in place
    return model


def rows_of(lengths=(37, 21, 30)):
    """They share their first five tokens."""
    generator = np.random.default_rng(0)
    return [[7, 8, 9, 10, 11, *generator.integers(12, 200, length - 5).tolist()] for length in lengths]


def adapted_model(folder, quantization=None, checkpointing=False, dtype="fp32"):
    flags = Flags(model=str(folder), dtype=dtype)
    lm = empty_model(flags, quantization)
    experts = [name for name, module in adaptable(lm).items() if isinstance(module, Experts)]
    add_lora(lm, block_linears(lm) + experts, Lora(2, 4))
    set_precision(lm, flags.compute_dtype)
    model = PackedLM(lm, flags.compute_dtype, checkpointing)
    load_weights(lm, flags)
    generator = torch.Generator().manual_seed(0)
    for name, weight in lm.named_parameters():
        if name.endswith("lora_B"):
            weight.data = 0.03 * torch.randn(weight.shape, generator=generator)
    return model


def loss_of(model, rows):
    batch = Batch([Row.of(np.array(row), np.array(row), "test") for row in rows], 1.0, torch.device("cpu"))
    return model(batch).mean()


def stock_loss(stock, lm, rows, requantize=True):
    """The loss of the stock model, one row at a time, with our adapters added to its weights; and those adapters."""
    adapters = {name: w.detach().clone().requires_grad_() for name, w in lm.named_parameters() if is_adapter(name)}
    ours, weights = dict(lm.named_parameters()), {}
    for name, weight in stock.named_parameters():
        prefix = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        if f"{prefix}lora_A" in adapters:
            kind = type(stock.get_submodule(name.rpartition(".")[0]))
            flips = kind.__name__ in ("Conv1D", "Llama4TextExperts")
            flips = flips or getattr(stock.get_submodule(name.rpartition(".")[0]), "is_transposed", False)
            base = weight.detach().mT if flips else weight.detach()
            if (requantize(name) if callable(requantize) else requantize) and ours[name].dtype == torch.uint8:
                matrices = base.reshape(-1, *base.shape[-2:]).contiguous()
                base = torch.stack([reference.after_4_bits(matrix) for matrix in matrices]).view(base.shape)
            merged = base + 2 * adapters[f"{prefix}lora_B"] @ adapters[f"{prefix}lora_A"]
            weights[name] = (merged.mT if flips else merged).contiguous()
    total = 0
    for row in rows:
        inputs = {"input_ids": torch.tensor([row]), "use_cache": False}
        logits = torch.func.functional_call(stock, weights, (), inputs).logits[0]
        total = total + F.cross_entropy(logits[:-1], torch.tensor(row[1:]), reduction="sum")
    return total / sum(len(row) - 1 for row in rows), adapters


def assert_equals_stock(model, stock, rows, requantize=True):
    ours, (theirs, adapters) = loss_of(model, rows), stock_loss(stock, model.lm, rows, requantize)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    ours.backward()
    expected = torch.autograd.grad(theirs, list(adapters.values()), materialize_grads=True)
    largest = max(gradient.norm() for gradient in expected)
    for name, gradient in zip(adapters, expected, strict=True):
        error = (model.lm.get_parameter(name).grad - gradient).norm()
        assert error <= 1e-3 * gradient.norm() + 1e-5 * largest, f"{name} is off by {error / gradient.norm():.2%}"


def train_through_main(folder, **flags):
    """A plan for a GPU, and one real step, as a user would start them."""
    data = write_jsonl(folder / "pairs.jsonl", [{"prompt": "a b", "response": "c d"}])
    flags |= {"model": str(folder), "data": str(data), "output_dir": str(folder / "run"), "eval_fraction": 0}
    flags |= {"use_lora": True, "dtype": "fp32", "max_steps": 1, "global_batch_size": 1}
    if folder.name == "jetmoe":  # its experts cannot be adapted
        flags["trainable"] = "kv_proj"
    coder_sft.main(coder_sft.Config(**flags, dry_run=True, gpu_memory_gb=80))
    assert json.loads((folder / "run" / "plan.json").read_text())["hours"] > 0
    coder_sft.main(coder_sft.Config(**flags))
    assert (folder / "run" / "final" / "adapter_model.safetensors").exists()


def try_decoder(folder, model_type):
    """Returns its batching with any cause that 4 bits were refused for; or "refused" or "not built", and why."""
    rows = rows_of()
    try:
        stock = load_stock(make_decoder(folder, model_type))
        assert stock(input_ids=torch.tensor(rows[:1]), use_cache=False).logits.isfinite().all()
    except Exception as error:
        return "not built", repr(error)
    try:
        model = adapted_model(folder)
        assert_equals_stock(model, stock, rows)
    except UserError as error:
        return "refused", str(error)
    try:
        assert_equals_stock(adapted_model(folder, Quantization(), checkpointing=True), stock, rows)
    except UserError as error:
        return model.family.batching, str(error)
    return model.family.batching, ""


def make_with_mtp(folder, model_type, **changes):
    """Saves a tiny Qwen3.5 or GLM with a random MTP head, under the names that such models are published with."""
    make_decoder(folder, model_type, **changes)
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    layers, width = text["num_hidden_layers"], text["hidden_size"]
    if model_type.startswith("glm"):
        source, block = layers - 1, f"model.layers.{layers}."
        projection, *norms = (f"{block}{name}.weight" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))
        tensors[f"{block}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{block}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        text["num_nextn_predict_layers"] = 1
    else:
        source, block = text["layer_types"].index("full_attention"), "mtp.layers.0."
        names = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        projection, *norms = (f"mtp.{name}.weight" for name in names)
        text["mtp_num_hidden_layers"] = 1
    for key, tensor in list(tensors.items()):
        if match := re.fullmatch(rf"model\.(?:language_model\.)?layers\.{source}\.(.*)", key):
            tensors[block + match[1]] = tensor + 0.02 * torch.randn_like(tensor)
    tensors[projection] = 0.08 * torch.randn(width, 2 * width)
    tensors |= {name: model_type.startswith("glm") + 0.1 * torch.randn(width) for name in norms}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder
