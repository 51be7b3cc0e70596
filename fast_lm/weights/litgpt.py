"""lit-gpt and litgpt folders of Llama, Mistral and Falcon models, under transformers' names."""

import re
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from common.errors import UserError
from common.hub import LITGPT_WEIGHTS, litgpt_settings
from fast_lm.weights.pickled import load_pickled

LLAMA_NAMES = {
    "transformer.wte": "model.embed_tokens", "transformer.ln_f": "model.norm", "norm_1": "input_layernorm",
    "norm_2": "post_attention_layernorm", "attn.proj": "self_attn.o_proj", "mlp.fc_1": "mlp.gate_proj",
    "mlp.fc_2": "mlp.up_proj", "mlp.proj": "mlp.down_proj",
}  # fmt: skip
FALCON_NAMES = {
    "transformer.wte": "transformer.word_embeddings", "norm_1": "input_layernorm", "norm_2": "ln_mlp",
    "attn.proj": "self_attention.dense", "mlp.fc": "mlp.dense_h_to_4h", "mlp.proj": "mlp.dense_4h_to_h",
}  # fmt: skip


def load_config(folder: Path) -> PreTrainedConfig:
    """Returns transformers' config for a lit-gpt folder."""
    path, lit = litgpt_settings(folder)
    try:
        return _convert_config({key.lstrip("_").removesuffix("_name"): value for key, value in lit.items()}, path)
    except (KeyError, AttributeError) as error:
        raise UserError(f"{path} is not a complete lit-gpt config ({error!r}). Restore it.") from None


def _convert_config(lit: dict[str, Any], path: Path) -> PreTrainedConfig:
    heads, width = lit["n_head"], lit["n_embd"]
    groups = lit.get("n_query_groups") or heads
    rope = {"rope_type": "default", "rope_theta": float(lit.get("rope_base", 10000))}
    if scaling := lit.get("rope_adjustments"):
        rope |= {"rope_type": "llama3", "original_max_position_embeddings": scaling["original_max_seq_len"]}
        rope |= {key: scaling[key] for key in ("factor", "low_freq_factor", "high_freq_factor")}
    elif lit.get("rope_condense_ratio", 1) != 1:
        rope |= {"rope_type": "linear", "factor": float(lit["rope_condense_ratio"])}
    shared = {
        "hidden_size": width, "num_hidden_layers": lit["n_layer"], "num_attention_heads": heads,
        "vocab_size": lit["padded_vocab_size"], "max_position_embeddings": lit["block_size"],
        "rope_parameters": rope, "tie_word_embeddings": False, "bos_token_id": None, "eos_token_id": None,
    }  # fmt: skip
    extras = [
        key
        for key in ("bias", "lm_head_bias", "attn_bias", "norm_qk", "scale_embeddings", "post_attention_norm",
                    "post_mlp_norm", "attention_scores_scalar", "attention_logit_softcapping",
                    "final_logit_softcapping", "rope_local_base_freq", "latent_attention", "rope_interleave")
        if lit.get(key)
    ]  # fmt: skip
    if lit["rotary_percentage"] != 1:
        extras.append("rotary_percentage")
    if 0 in (lit.get("sliding_window_indices") or []):
        extras.append("sliding_window_indices")
    kind = (lit.get("norm_class", "LayerNorm"), lit.get("mlp_class", "GptNeoxMLP"), lit["parallel_residual"])
    epsilon = float(lit.get("norm_eps", 1e-5))
    if kind == ("RMSNorm", "LLaMAMLP", False) and not extras:
        window = {"sliding_window": lit["sliding_window_size"]} if lit.get("sliding_window_size") else {}
        return AutoConfig.for_model(
            "mistral" if window else "llama",
            num_key_value_heads=groups,
            rms_norm_eps=epsilon,
            **window,
            **shared,
            intermediate_size=lit["intermediate_size"],
            head_dim=lit.get("head_size") or width // heads,
        )
    if kind == ("LayerNorm", "GptNeoxMLP", True) and not extras and lit.get("gelu_approximate", "none") == "none":
        one_norm = bool(lit.get("shared_attention_norm"))
        return AutoConfig.for_model(
            "falcon",
            num_kv_heads=groups,
            layer_norm_epsilon=epsilon,
            parallel_attn=True,
            bias=False,
            **shared,
            new_decoder_architecture=not (one_norm and groups == 1),
            multi_query=groups == 1,
            num_ln_in_parallel_attn=1 if one_norm else 2,
            ffn_hidden_size=lit.get("intermediate_size") or 4 * width,
        )
    raise UserError(
        f"{path} describes a model ({kind[0]}, {kind[1]}, {extras}) that is not Llama, Mistral or Falcon. "
        "Convert it with `litgpt convert_from_litgpt`, or give its hub id."
    )


def load_tensors(folder: Path, config: PreTrainedConfig, cache: Path) -> dict[str, torch.Tensor]:
    """Returns views into the file. Query, key and value are grouped as [groups, heads in a group, head size, width]."""
    state = load_pickled(folder / LITGPT_WEIGHTS, cache)
    state = state.get("model", state)
    if any("lora_" in key for key in state):
        raise UserError(f"{folder / LITGPT_WEIGHTS} holds LoRA tensors. Merge them with lit-gpt's merge_lora first.")
    falcon = config.model_type == "falcon"
    names = dict(FALCON_NAMES if falcon else LLAMA_NAMES)
    if falcon and config.num_ln_in_parallel_attn == 2:
        names["norm_1"] = "ln_attn"
    heads, groups = config.num_attention_heads, config.num_kv_heads if falcon else config.num_key_value_heads
    tensors: dict[str, Any] = {}
    for key, tensor in state.items():
        module, _, leaf = key.rpartition(".")
        block = re.fullmatch(r"transformer\.h\.(\d+)\.(.+)", module)
        prefix = f"{'transformer.h' if falcon else 'model.layers'}.{block[1]}." if block else ""
        module = block[2] if block else module
        if module not in ("attn.attn", "attn.qkv"):
            tensors[f"{prefix}{names.get(module, module)}.{leaf}"] = tensor
            continue
        by_head = tensor.unflatten(0, (heads + 2 * groups, -1))
        if module == "attn.attn":  # the old layout: group after group, its queries, its key, its value
            parts = by_head.unflatten(0, (groups, -1)).split([heads // groups, 1, 1], dim=1)
        else:
            parts = tuple(part.unflatten(0, (groups, -1)) for part in by_head.split([heads, groups, groups]))
        if falcon:  # transformers' Falcon keeps the old layout
            tensors[f"{prefix}self_attention.query_key_value.{leaf}"] = parts
        else:
            tensors |= {
                f"{prefix}self_attn.{name}_proj.{leaf}": (part,) for name, part in zip("qkv", parts, strict=True)
            }
    return tensors


def join(tensor: Any) -> torch.Tensor:
    """Returns a copy of one entry of `load_tensors`, as one tensor."""
    return torch.cat(tensor, dim=1).flatten(0, 2) if isinstance(tensor, tuple) else tensor.clone()
