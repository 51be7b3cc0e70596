"""Tells the tensors that a recipe has added to a model, or changed in it, from those of its base."""

import torch
from torch import nn

from common import ranks
from common.checkpoint.sharded import local
from common.errors import UserError
from fast_lm.model.linear import is_adapter


def note_base(model: nn.Module) -> None:
    """Remembers the names that the base model has."""
    vars(model)["base_names"] = frozenset(model.state_dict())


def is_own(model: nn.Module, name: str) -> bool:
    """Whether this tensor is one of the recipe's own modules."""
    return "base_names" in vars(model) and name not in vars(model)["base_names"] and not is_adapter(name)


def freeze_base(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if not is_own(model, name):
            weight.requires_grad_(False)


def require_whole_base(model: nn.Module) -> None:
    """Refuses a model that could be neither loaded nor written out, since a part of its base has moved or gone."""
    tensors = model.state_dict()
    if missing := sorted(vars(model)["base_names"] - tensors.keys()):
        raise UserError(
            f"The recipe has moved or removed {missing[0]}, so no result could be written. Leave the base's modules "
            "under their names: add yours beside them, and call them in a forward hook."
        )
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta and is_own(model, name)]:
        raise UserError(f"The recipe's own {empty[0]} has no values. Make it anew, not as a copy of the empty model.")


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Sums the bits of the values as integers, which wraps around and never rounds."""
    part = local(tensor).flatten()
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[part.element_size()]
    return torch.stack([half.sum(dtype=bits) for half in (part.view(bits)[::2], part.view(bits)[1::2])])


class FrozenWeights:
    """Checksums of the base's frozen floats as they were loaded, which show those that a recipe changes."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.loaded = {name: _checksum(tensor) for name, tensor in self._tensors().items() if not tensor.requires_grad}

    def _tensors(self) -> dict[str, torch.Tensor]:
        base = vars(self.model)["base_names"]
        tensors = [*self.model.named_parameters(), *self.model.named_buffers()]
        return {name: tensor for name, tensor in tensors if name in base and tensor.is_floating_point()}

    def changed(self) -> set[str]:
        """Names the base's floats that are not known to be as loaded. Call it on every rank."""
        names = set()
        for name, tensor in self._tensors().items():
            if name not in self.loaded or not torch.equal(self.loaded[name].cpu(), _checksum(tensor).cpu()):
                names.add(name)
        return set().union(*ranks.all_gather(names))
