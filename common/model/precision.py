"""Which dtype each weight has."""

import functools
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from common.model.family import routers
from common.model.new_tokens import train_new_rows


def _route_in_fp32(router: nn.Module, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(x.device.type, enabled=False):
        return type(router).forward(router, x.float(), *args, **kwargs)


def set_precision(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Sets each weight's dtype: fp32 for trained weights and frozen routers, `dtype` for the other frozen ones."""
    train_new_rows(model)
    for path in model.family.indexers:  # they get no gradient, so weight decay would be all that changes them
        model.get_submodule(path).requires_grad_(False)
    for router in routers(model).values():
        if any(weight.requires_grad for weight in router.parameters()):
            continue
        # As buffers they are out of reach of the engines' casts, which would change the routing.
        for module in router.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                module.register_buffer(name, weight.data)
        router.forward = functools.partial(_route_in_fp32, router)
    for weight in model.parameters():
        if weight.is_floating_point() and not weight.requires_grad:
            weight.data = weight.data.to(dtype)
    quantized = any(weight.dtype == torch.uint8 for weight in model.parameters())
    embedding = model.get_input_embeddings()
    if quantized and (dtype, model.config.dtype) == (torch.float32, torch.bfloat16) and type(embedding) is nn.Embedding:
        # Widening the two largest unquantised tensors would cost memory and add no information.
        for matrix in (embedding.weight, model.get_output_embeddings().weight):
            matrix.data = matrix.data.to(torch.float32 if matrix.requires_grad else torch.bfloat16)
        embedding.register_forward_hook(lambda module, inputs, output: output.float())
