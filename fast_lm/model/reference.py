"""The model as its run began, from a frozen copy of only the weights that the run trains."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from common.checkpoint.sharded import unsharded
from fast_lm.model.build import owner_of


class Reference:
    """Each rank holds its copies unsharded, so they need no engine."""

    def __init__(self, lm: nn.Module) -> None:
        self.lm = lm
        self.weights: dict[str, torch.Tensor] = {}
        self.places: list[tuple[nn.Module, str, str]] = []  # a module, its name for a weight, and that of the copy

    def copy_weights(self, has_new_adapters: bool) -> None:
        """Copies the trained weights that it does not have yet. Call it on every rank."""
        first_names = {id(weight): name for name, weight in self.lm.named_parameters()}
        self.places = []
        for alias, weight in self.lm.named_parameters(remove_duplicate=False):
            name = first_names[id(weight)]
            if weight.requires_grad and name not in self.weights:
                self.weights[name] = unsharded(weight).clone()
                if has_new_adapters and name.endswith("lora_B"):  # it may have trained since
                    self.weights[name].zero_()
            if name in self.weights:
                self.places.append((*owner_of(self.lm, alias), name))

    @contextmanager
    def in_place(self, within: nn.Module) -> Iterator[None]:
        """Has a module, or the whole model, compute with the copies, without gradients and without dropout."""
        places = [place for place in self.places if within is self.lm or place[0] is within]
        training = within.training
        try:
            for module, leaf, name in places:
                vars(module)[leaf] = self.weights[name]  # this hides the parameter, which its engine still finds
            within.eval()
            with torch.no_grad():
                yield
        finally:
            within.train(training)
            for module, leaf, _ in places:
                vars(module).pop(leaf, None)
