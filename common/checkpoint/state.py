"""The training state of plain PyTorch: one process, replicas, experts split over ranks, or FSDP shards."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from common import ranks
from common.checkpoint.resume import Checkpoint
from common.errors import UserError
from common.model.experts import expert_ranges


def trained_parameters(model: nn.Module) -> dict[str, Any]:
    """Returns the parameters that take gradients, by name."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@dataclass
class LossScale:
    """fp16's dynamic loss scale. torch's GradScaler decides on each rank alone, which would set expert ranks apart."""

    value: float = 2.0**14
    good_steps: int = 0

    def accepts(self, grad_norm: torch.Tensor | float) -> bool:
        """Whether to apply the step with this global gradient norm. False also shrinks the scale."""
        finite = math.isfinite(grad_norm)
        self.good_steps = self.good_steps + 1 if finite else 0
        self.value *= 0.5 if not finite else 2 if self.good_steps % 1000 == 0 else 1
        return finite

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class TorchState:
    """Saves and restores a model's trained weights with a torch optimiser and any loss scaler."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, scaler: LossScale | torch.GradScaler | None = None
    ) -> None:
        self.parameters, self.optimizer, self.scaler = trained_parameters(model), optimizer, scaler
        self.split = {name: entry for name, entry in expert_ranges(model).items() if len(entry[0]) < entry[1]}

    def own_tensors(self) -> Iterator[tuple[str, int, torch.Tensor]]:
        for index, (name, weight) in enumerate(self.parameters.items()):
            first, mine = 0, index % ranks.world_size() == ranks.rank()
            if name in self.split:  # the first group of ranks holds every expert once
                owned, total = self.split[name]
                first, mine = owned.start, ranks.rank() < total // len(owned)
            for field, value in {"weight": weight, **self.optimizer.state.get(weight, {})}.items():
                if isinstance(value, DTensor):
                    value = value.full_tensor().detach()
                if isinstance(value, torch.Tensor) and mine and (value.dim() or not first):
                    shared = field.startswith("qmap")  # 8-bit Adam's tables, which safetensors wants apart
                    yield f"{name}/{field}", first, value.clone() if shared else value

    def scalars(self) -> dict[str, Any]:
        numbers = {}
        for name, weight in self.parameters.items():
            state = self.optimizer.state.get(weight, {})
            numbers[name] = {field: value for field, value in state.items() if not isinstance(value, torch.Tensor)}
            if not all(value is None or isinstance(value, int | float | str) for value in numbers[name].values()):
                raise UserError(
                    f"{type(self.optimizer).__name__} has state that cannot be saved. Choose another --optim."
                )
        numbers = {name: state for name, state in numbers.items() if state}
        return {"optimizer": numbers, "scaler": self.scaler.state_dict() if self.scaler else None}

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        scalars = checkpoint.manifest["scalars"]
        for name, weight in self.parameters.items():
            state = dict(scalars.get("optimizer", {}).get(name, {}))
            for field in checkpoint.fields[name]:
                rows = self.split[name][0] if name in self.split and field != "step" else None
                value = checkpoint.read(name, field, rows)
                if isinstance(weight, DTensor) and value.shape == weight.shape:
                    value = distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
                on_host = field == "step" and not self.optimizer.defaults.get("fused")
                state[field] = value if on_host else value.to(weight.device)
            weight.copy_(state.pop("weight"))
            if state:
                self.optimizer.state[weight] = state
        if self.scaler and scalars.get("scaler"):
            self.scaler.load_state_dict(scalars["scaler"])
