"""Gives each weight its dtype: fp32 for what is trained and for routers, and the compute dtype for the rest."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from fast_lm.model.family import routers
from fast_lm.model.new_tokens import train_new_rows
from fast_lm.model.own import is_own
from fast_lm.model.router import is_top_k_softmax, route


def set_precision(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Sets each weight's dtype. Call it once the model knows what it trains."""
    train_new_rows(model)
    for path in model.family.indexers:  # they get no gradient, so weight decay would be all that changes them
        model.get_submodule(path).requires_grad_(False)
    for router in routers(model).values():
        if not any(weight.requires_grad for weight in router.parameters()):
            _keep_in_fp32(router)
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not (weight.requires_grad or is_own(model, name)):
            weight.data = weight.data.to(dtype)

    is_quantized = any(weight.dtype == torch.uint8 for weight in model.parameters())
    if is_quantized and dtype == torch.float32 and model.config.dtype == torch.bfloat16:
        _keep_vocabulary_in_bf16(model)


def _keep_in_fp32(router: nn.Module) -> None:
    """Makes a frozen router's weights buffers, out of reach of the engines' casts, which would change the routing."""
    for module in router.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            module.register_buffer(name, weight.data)
    if "forward" not in vars(router) and is_top_k_softmax(router):
        router.forward = functools.partial(route, router)
    else:
        router.forward = functools.partial(_route_in_fp32, router.forward)


def _route_in_fp32(forward: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(x.device.type, enabled=False):
        return forward(x.float(), *args, **kwargs)


def _keep_vocabulary_in_bf16(model: PreTrainedModel) -> None:
    """Leaves the two largest unquantised tensors as their file has them: widening them would add no information."""
    embedding = model.get_input_embeddings()
    if type(embedding) is not nn.Embedding:
        return
    for matrix in (embedding.weight, model.get_output_embeddings().weight):
        matrix.data = matrix.data.to(torch.float32 if matrix.requires_grad else torch.bfloat16)
    embedding.register_forward_hook(lambda module, inputs, output: output.float())
