"""Reads and writes a model's tensor unsharded, however ZeRO-3 or FSDP has split it. Every rank makes each call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, distribute_tensor

from common import ranks


def local(tensor: Any) -> torch.Tensor:
    """Returns the part that this rank holds."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)).detach()


@torch.no_grad()
def unsharded(tensor: Any) -> torch.Tensor:
    """Returns the unsharded tensor, which may share its memory."""
    if hasattr(tensor, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().clone()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def own_part(tensor: Any, value: torch.Tensor) -> torch.Tensor:
    """Returns the part of an unsharded value that ZeRO-3 gives this rank; of any other tensor, all."""
    if not hasattr(tensor, "ds_id"):
        return value
    size = tensor.ds_tensor.ds_numel
    return F.pad(value.flatten(), (0, size * ranks.world_size() - value.numel())).split(size)[ranks.rank()]


@torch.no_grad()
def put(tensor: Any, value: torch.Tensor) -> None:
    """Sets the tensor to an unsharded value."""
    if isinstance(tensor, DTensor):
        value = distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None).to_local()
    local(tensor).copy_(own_part(tensor, value))
    if hasattr(tensor, "ds_id") and tensor.numel():  # ZeRO-3 keeps small ones gathered
        tensor.data.copy_(value)
