"""Builds transformers' model on the meta device, with our layers in it.

model = empty_model(flags, quantization)
add_lora(model, ...)                        # or choose what else trains
set_precision(model, dtype)                 # enough for the plan of --dry_run
load_weights(model, flags)                  # in load.py
"""

import math
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from common.console import say
from common.errors import UserError
from common.flags import Flags
from common.model.experts import Experts, is_stock_experts, routers, unsupported_layout
from common.model.head import Head
from common.model.linear import Linear
from common.ops.quantized import Codec, Quantization
from common.weights.reader import stock_skeleton


def empty_model(
    flags: Flags, quantization: Quantization | None = None, expert_share: tuple[int, int] = (0, 1)
) -> PreTrainedModel:
    """Builds the model on the meta device; `load_weights` fills it. With `expert_share` (i, n), it holds share i of n
    of the experts."""
    model = stock_skeleton(flags)
    _compute_buffers(model)
    head = model.get_output_embeddings()
    kept = tuple(f"{name}." for name in [*routers(model), *_read_by_kernels(model)])
    for name, module in list(model.named_modules()):
        if module is head:
            model.set_submodule(name, Head(module, model.config.get_text_config()))
        elif isinstance(module, nn.Linear) and not f"{name}.".startswith(kept):
            if type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear":
                model.set_submodule(name, Linear(module, quantization))
        elif isinstance(module, Conv1D):
            model.set_submodule(name, Linear(module, quantization))
        elif is_stock_experts(name, module):
            if not (problems := unsupported_layout(module)):
                model.set_submodule(name, Experts(module, quantization, expert_share))
            elif quantization:
                raise UserError(
                    f"The experts of {flags.model} ({type(module).__name__}: {', '.join(problems)}) cannot be "
                    "quantised. Tune it unquantised, with coder_sft.py or zero_lora.py."
                )
    if quantization:
        sizes = parameter_counts(model)
        share = sum(sizes[name] for name, weight in model.named_parameters() if weight.dtype == torch.uint8)
        say(f"{share / sum(sizes.values()):.1%} of the weights are quantised to {quantization.bits} bits.")
    return model.train()


def _read_by_kernels(model: PreTrainedModel) -> list[str]:
    """Returns the layers whose weights Mamba's kernels take without calling them, which would skip an adapter."""
    mixers = {name: module for name, module in model.named_modules() if hasattr(module, "conv1d")}
    leaves = ("x_proj", "dt_proj", "out_proj")
    names = [f"{name}.{leaf}" for name, mixer in mixers.items() for leaf in leaves if hasattr(mixer, leaf)]
    if names:
        say(f"{len(names)} layers inside recurrent mixers, such as {names[0]}, cannot be adapted or quantised.")
    return names


def _compute_buffers(model: PreTrainedModel) -> None:
    """Computes the buffers that no file holds, such as RoPE's frequencies."""
    stored = set(model.state_dict())
    computed = [name for name, _ in model.named_buffers(remove_duplicate=False) if name not in stored]
    for name in computed:
        path, _, leaf = name.rpartition(".")
        buffer = model.get_buffer(name)
        blank = torch.full_like(buffer, torch.nan if buffer.is_floating_point() else 0, device="cpu")
        setattr(model.get_submodule(path), leaf, blank)
    for module in model.modules():
        module._is_hf_initialized = not any(not buffer.is_meta for buffer in module.buffers(recurse=False))
    model.initialize_weights()
    if unset := [name for name in computed if model.get_buffer(name).isnan().any()]:
        raise UserError(f"The model's _init_weights does not compute {unset[0]}. Update its code for transformers 5.")


def parameter_counts(model: nn.Module) -> dict[str, int]:
    """Returns how many weights each parameter stands for in the whole model, though packed or split over ranks."""
    counts = {}
    for name, weight in model.named_parameters():
        module, leaf = owner_of(model, name)
        codec = codec_of(module, leaf)
        count = (
            math.prod(codec.shape) if codec else weight[0].numel() if isinstance(module, Experts) else weight.numel()
        )
        counts[name] = count * (module.num_experts if isinstance(module, Experts) else 1)
    return counts


def blocks_of(model: PreTrainedModel) -> nn.ModuleList:
    """Returns the list of the model's decoder layers."""
    layers = model.config.get_text_config().num_hidden_layers
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == layers)


def owner_of(model: nn.Module, name: str) -> tuple[Any, str]:
    """Returns the module that holds the tensor `name`, and its name there."""
    path, _, leaf = name.rpartition(".")
    return model.get_submodule(path), leaf


def codec_of(module: nn.Module, leaf: str) -> Codec | None:
    """Returns the codec of a module's tensor, if that is quantised."""
    if isinstance(module, Experts):
        return module.codecs.get(leaf)
    return module.codec if isinstance(module, Linear) and leaf == "weight" else None
