"""A model as transformers builds it for text, without weights, and the names that it has in its published class."""

from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from common.errors import UserError
from common.flags import Flags
from common.hub import is_litgpt, model_folder, transformers_config, with_rope_scaling
from fast_lm.weights import litgpt
from fast_lm.weights.quantized_formats import quantization_of


def load_config(flags: Flags) -> PreTrainedConfig:
    """Returns a model's config, from transformers' file or lit-gpt's."""
    folder = model_folder(flags.base)
    return with_rope_scaling(litgpt.load_config(folder), flags) if is_litgpt(folder) else transformers_config(flags)


def stock_skeleton(flags: Flags) -> PreTrainedModel:
    """Builds the model on the meta device. A multimodal one loses its towers."""
    config = load_config(flags)
    quantization_of(config, flags.model)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    stored_dtype = config.dtype or config.get_text_config().dtype
    try:
        model = _on_meta(auto_class(config), config, flags)
    except ValueError as error:
        raise UserError(f"{flags.model} is not a causal language model: {str(error).splitlines()[0]}") from None
    model.config.dtype = stored_dtype
    if is_multimodal(model.config):
        _remove_towers(model, model.get_decoder(), model.get_output_embeddings())
    return model


def auto_class(config: PreTrainedConfig) -> Any:
    """Returns the auto class that gives this model with a language-model head."""
    only_multimodal = (
        type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return AutoModelForImageTextToText if only_multimodal and not config.is_encoder_decoder else AutoModelForCausalLM


def _on_meta(auto: Any, config: PreTrainedConfig, flags: Flags) -> PreTrainedModel:
    unset_hf_deepspeed_config()  # else transformers partitions as it builds; `load_weights` does that later
    with torch.device("meta"):
        return auto.from_config(config, dtype=torch.float32, trust_remote_code=flags.trust_remote_code)


def is_multimodal(config: PreTrainedConfig) -> bool:
    return getattr(config, "text_config", None) is not None


def _remove_towers(module: nn.Module, decoder: nn.Module, head: nn.Module) -> None:
    """Removes all beside the decoder and the head, except tables of further tokens, which Gemma 3n always reads."""
    if module in (decoder, head):
        return
    for name, child in list(module.named_children()):
        parts = list(child.modules())
        if decoder in parts or head in parts:
            _remove_towers(child, decoder, head)
        elif isinstance(child, PreTrainedModel) or not any(type(part) is nn.Embedding for part in child.children()):
            setattr(module, name, None)


def path_of(model: nn.Module, module: nn.Module) -> str:
    """Returns the name of a module in the model."""
    return next(name for name, candidate in model.named_modules() if candidate is module)


def published_paths(model: PreTrainedModel, flags: Flags) -> dict[str, str]:
    """Maps the paths of the decoder and the head to those in the class that the model is published as. They differ
    where transformers gives a multimodal model, such as Qwen3.5, a class for text alone."""
    config = load_config(flags)
    if (
        is_multimodal(model.config)
        or not is_multimodal(config)
        or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return {}
    whole = _on_meta(AutoModelForImageTextToText, config, flags)

    def paths(lm: PreTrainedModel) -> tuple[str, str]:
        return path_of(lm, lm.get_input_embeddings()).rpartition(".")[0], path_of(lm, lm.get_output_embeddings())

    return dict(zip(paths(model), paths(whole), strict=True))


def renamed(name: str, paths: dict[str, str]) -> str:
    """Returns the name with its leading path replaced, if that is one of `paths`."""
    return next((new + name[len(old) :] for old, new in paths.items() if f"{name}.".startswith(f"{old}.")), name)
