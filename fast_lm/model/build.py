"""Builds transformers' model on the meta device, with our layers in it.

lm = empty_model(config, quantization)
add_adapters(lm, config, LoraConfig(...))   # or choose what else trains
model = FastLM(lm, config)                  # enough for the plan of --dry_run
model.load_weights()
"""

import copy
import math
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel

from common import ranks
from common.console import say
from common.errors import UserError
from common.flags import Flags
from common.hub import has_weights
from fast_lm.model.delta_net import has_fast_scan, pack_delta_net
from fast_lm.model.experts import Experts
from fast_lm.model.family import TRAINING_CONFIG, Family, TopKBlock, is_delta_net, is_plain_linear, is_stock_experts
from fast_lm.model.head import Head
from fast_lm.model.linear import Linear
from fast_lm.model.new_tokens import grow_vocabulary
from fast_lm.model.options import read_quantization
from fast_lm.model.own import note_base
from fast_lm.ops import fallbacks, heap
from fast_lm.ops.kernels import Kernel
from fast_lm.ops.published import PublishedCodec
from fast_lm.ops.quantized import Codec, Quantization
from fast_lm.weights.reader import Weights
from fast_lm.weights.skeleton import load_config, path_of, stock_skeleton

_expert_counts: dict[str, int] = {}  # by config


def empty_model(
    flags: Flags, quantization: BitsAndBytesConfig | Quantization | None = None, expert_share: tuple[int, int] = (0, 1)
) -> PreTrainedModel:
    """Builds the model on the meta device; `load_weights` fills it. With `expert_share` (i, n), it holds share i of n
    of the experts."""
    Kernel.enabled = flags.kernels == "auto"
    if not ranks.on_gpu():
        heap.reuse_freed_tensors()
    quantization = read_quantization(quantization, flags)
    model = stock_skeleton(flags)
    _compute_buffers(model)
    text_config = model.config.get_text_config()
    text_config.update({key: value for key, value in TRAINING_CONFIG.items() if hasattr(text_config, key)})
    family = model.family = Family(model, flags.found.kept_stock)
    _untie_different_head(model, flags)
    head = model.get_output_embeddings()
    if not _is_affine(head):
        raise UserError(
            f"The head of {flags.model} ({type(head).__name__}) is not one linear layer. Choose another model."
        )
    for name, module in reversed(list(model.named_modules())):  # children first
        if module is head:
            model.set_submodule(name, Head(module, text_config))
        elif is_plain_linear(module) and not family.keeps_stock(name):
            model.set_submodule(name, Linear(module, quantization))
        elif is_delta_net(module):
            pack_delta_net(module)
        elif isinstance(getattr(module, "experts", None), Experts) and module.experts.layout.scales_input:
            model.set_submodule(name, TopKBlock(module))
        elif is_stock_experts(name, module) and family.replaces_experts(module):
            model.set_submodule(name, Experts(module, quantization, expert_share))
        elif is_stock_experts(name, module) and quantization:
            raise UserError(
                f"The experts of {flags.model} ({type(module).__name__}) are not behind transformers' experts "
                "interface, so they cannot be quantised. Tune it unquantised, with coder_sft.py or zero_lora.py."
            )
    if flags.found.added_tokens:
        grow_vocabulary(model, dict(flags.found.added_tokens))
    model.base_quantization = quantization
    note_base(model)
    if names := family.read_by_kernels:
        say(f"{len(names)} layers whose weights the model reads directly, such as {names[0]}, stay as they are.")
    if ranks.on_gpu() and any(map(is_delta_net, model.modules())) and not has_fast_scan():
        fallbacks.note(
            "The delta nets run in plain torch, which is slow on a GPU. Run `pip install flash-linear-attention`."
        )
    if quantization:
        sizes = parameter_counts(model)
        share = sum(sizes[name] for name, weight in model.named_parameters() if weight.dtype == torch.uint8)
        say(f"{share / sum(sizes.values()):.1%} of the weights are quantised to {quantization.bits} bits.")
    return model.train()


def count_experts(flags: Flags) -> int:
    """Returns the routed experts in a layer of the model; 1 for a dense one."""
    key = load_config(flags).to_json_string()
    if key not in _expert_counts:  # a skeleton of a large model takes a second
        stacks = [module for name, module in stock_skeleton(flags).named_modules() if is_stock_experts(name, module)]
        _expert_counts[key] = len(next(stacks[0].parameters())) if stacks else 1
    return _expert_counts[key]


def _is_affine(head: nn.Module | None) -> bool:
    """Whether the head computes x @ weight.T + bias, judging by a small copy if its class is its own."""
    if not isinstance(head, nn.Linear) or is_plain_linear(head):
        return isinstance(head, nn.Linear)
    if head._parameters.keys() - {"weight", "bias"}:
        return False
    probe, x = copy.copy(head), torch.linspace(-9, 9, 24).view(1, 6, 4)
    probe._parameters = {"weight": nn.Parameter(x[0].sin()), "bias": None}
    return torch.allclose(probe.forward(x), x @ x[0].sin().T)


def _untie_different_head(model: PreTrainedModel, flags: Flags) -> None:
    """Gives the head its own weight if the config ties it, but the files hold another, as transformers does."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head is None or getattr(head, "weight", 0) is not getattr(embedding, "weight", None) or not has_weights(flags):
        return
    if Weights(flags).differ(*(f"{path_of(model, module)}.weight" for module in (embedding, head))):
        model.family.untie_head(head, flags.model)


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
        module._is_hf_initialized = all(buffer.is_meta for buffer in module.buffers())
    model.initialize_weights()
    if unset := [name for name in computed if model.get_buffer(name).isnan().any()]:
        raise UserError(f"The model's _init_weights does not compute {unset[0]}. Update its code for transformers 5.")


def parameter_counts(model: nn.Module) -> dict[str, int]:
    """Returns how many weights each parameter stands for in the whole model, though packed or split over ranks."""
    counts, modules = {}, dict(model.named_modules(remove_duplicate=False))
    for name, weight in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        module = modules[path]
        codec = codec_of(module, leaf)
        if isinstance(module, Experts):
            counts[name] = module.num_experts * math.prod(codec.shape if codec else weight.shape[1:])
        else:
            counts[name] = math.prod(codec.shape if codec else weight.shape)
    return counts


def blocks_of(model: PreTrainedModel) -> nn.ModuleList:
    """Returns the list of the model's decoder layers."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    return next((found for found in lists if len(found) == layers), None) or max(lists, key=len)


def owner_of(model: nn.Module, name: str) -> tuple[Any, str]:
    """Returns the module that holds the tensor `name`, and its name there."""
    path, _, leaf = name.rpartition(".")
    return model.get_submodule(path), leaf


def codec_of(module: nn.Module, leaf: str) -> Codec | PublishedCodec | None:
    """Returns the codec of a module's tensor, if that is quantised."""
    if isinstance(module, Experts):
        return module.codecs.get(leaf)
    return module.codec if isinstance(module, Linear) and leaf == "weight" else None


def is_transposed(module: nn.Module, leaf: str) -> bool:
    """Whether the stock module holds this matrix as [in, out]."""
    if isinstance(module, Experts):
        return module.layout.transposed and leaf in module.layout.matrices
    return isinstance(module, Linear) and module.stored_transposed and leaf == "weight"
