"""The training state of plain PyTorch: one process, replicas, experts split over ranks, or FSDP shards."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from common import ranks
from common.checkpoint.resume import Checkpoint
from common.checkpoint.sharded import put, unsharded
from common.errors import UserError


def trained_parameters(model: nn.Module) -> dict[str, Any]:
    """Returns the parameters that take gradients, by name."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def expert_ranges(model: nn.Module) -> dict[str, tuple[range, int]]:
    """Maps each tensor that is stacked by expert to the experts that this rank owns, and their number in all. A module
    says so with its `owned` and its `num_experts`."""
    ranges = {}
    for path, module in model.named_modules():
        if owned := getattr(module, "owned", None):
            for name, _ in module.named_parameters(recurse=False):
                ranges[f"{path}.{name}"] = owned, getattr(module, "num_experts", len(owned))
    return ranges


def split_ranges(model: nn.Module) -> dict[str, tuple[range, int]]:
    """As `expert_ranges`, for only the tensors of which other ranks hold a part."""
    return {name: (owned, total) for name, (owned, total) in expert_ranges(model).items() if len(owned) < total}


def place_of(split: dict[str, tuple[range, int]], name: str, index: int) -> tuple[int, bool]:
    """Returns the first row of this rank's part of a tensor, and whether it is this rank that saves that part."""
    if name not in split:
        return 0, index % ranks.world_size() == ranks.rank()
    owned, total = split[name]
    return owned.start, ranks.rank() < total // len(owned)  # the first group of ranks holds every expert once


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
    """Saves and restores a model's trained weights with a torch optimiser, or a list of them, and any loss scaler."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | list[Optimizer],
        scaler: LossScale | torch.GradScaler | None = None,
    ) -> None:
        self.parameters, self.optimizer, self.scaler = trained_parameters(model), optimizer, scaler
        self.model = model
        self.optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
        self.is_wrapped = any(isinstance(weight, DTensor) for weight in self.parameters.values())  # by FSDP, DDP, ...
        self.is_updated = False  # whether this step's update has begun
        self.held: set[str] = set()  # the weights that an update leaves out
        self.optimizer_of: dict[int, Any] = {}  # by the weight's id
        for each in self.optimizers:
            each.register_step_pre_hook(self._before_update)
            for weight in (weight for group in each.param_groups for weight in group["params"]):
                if self.optimizer_of.setdefault(id(weight), each) is not each:
                    raise UserError("Two optimisers update the same weight. Give each weight to one of them.")
        self.split = split_ranges(model)

    def _before_update(self, *_: Any) -> None:
        self.is_updated = True
        for name in self.held:
            self.parameters[name].grad = None

    def weight(self, name: str) -> torch.Tensor:
        return unsharded(self.parameters[name])

    def set_weight(self, name: str, value: torch.Tensor) -> None:
        put(self.parameters[name], value)

    def reset_optimizer(self, name: str) -> None:
        for each in self.optimizers:
            each.state.pop(self.parameters[name], None)

    def add(self, name: str, settings: dict[str, Any] | None = None) -> dict[str, Any]:
        """Has a frozen weight train from now on: in the recipe's group for it, or in a new one with these `settings`,
        or else in the first. Returns the settings of its group, unless that is the first."""
        weight = self.parameters[name] = self.model.get_parameter(name).requires_grad_(True)
        weight.data = weight.data.float()
        groups = [(each, group) for each in self.optimizers for group in each.param_groups]
        optimizer, group = next((x for x in groups if any(other is weight for other in x[1]["params"])), (None, {}))
        self.optimizer_of[id(weight)] = optimizer or self.optimizers[0]
        if optimizer is None and settings:
            alike = [own for own in self.optimizers[0].param_groups if own | settings == own]
            if alike:
                alike[0]["params"].append(weight)
            else:
                self.optimizers[0].add_param_group(settings | {"params": [weight]})
        elif optimizer is None:
            groups[0][1]["params"].append(weight)
        return {} if group is groups[0][1] else {key: value for key, value in group.items() if key != "params"}

    def _state(self, weight: nn.Parameter) -> dict[str, Any]:
        return self.optimizer_of[id(weight)].state.get(weight, {}) if id(weight) in self.optimizer_of else {}

    def own_tensors(self) -> Iterator[tuple[str, int, torch.Tensor]]:
        for index, (name, weight) in enumerate(self.parameters.items()):
            first, mine = place_of(self.split, name, index)
            for field, value in {"weight": weight, **self._state(weight)}.items():
                if isinstance(value, DTensor):
                    value = value.full_tensor().detach()
                shared = field.startswith("qmap")  # 8-bit Adam's tables, which safetensors wants apart
                if isinstance(value, torch.Tensor) and mine and ((value.dim() and not shared) or not first):
                    yield f"{name}/{field}", first, value.clone() if shared else value

    def scalars(self) -> dict[str, Any]:
        numbers = {}
        for name, weight in self.parameters.items():
            state = self._state(weight)
            numbers[name] = {field: value for field, value in state.items() if not isinstance(value, torch.Tensor)}
            if not all(value is None or isinstance(value, int | float | str) for value in numbers[name].values()):
                kind = type(self.optimizer_of[id(weight)]).__name__
                raise UserError(f"{kind} has state that cannot be saved. Choose another --optim.")
        numbers = {name: state for name, state in numbers.items() if state}
        return {"optimizer": numbers, "scaler": self.scaler.state_dict() if self.scaler else None}

    def _read(self, checkpoint: Checkpoint, name: str, field: str) -> torch.Tensor:
        """Returns this rank's part of a field."""
        if not field.startswith("absmax") or self.parameters[name].dim() != 3:
            is_split = name in self.split and field != "step" and not field.startswith("qmap")
            return checkpoint.read(name, field, self.split[name][0] if is_split else None)
        # 8-bit Adam has a scale for each block of the flattened stack.
        size, scales = self.parameters[name].numel(), checkpoint.read(name, field)
        owned, total = self.split.get(name, (range(1), 1))
        if len(scales) != math.ceil(size / 256) * total // len(owned):
            raise UserError(f"The 8-bit state of {name} cannot be split anew. Resume with the earlier --ep_size.")
        return scales.chunk(total // len(owned))[owned.start // len(owned)].clone()

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.require(self.parameters)
        scalars = checkpoint.manifest["scalars"]
        for name, weight in self.parameters.items():
            state = dict(scalars.get("optimizer", {}).get(name, {}))
            optimizer: Any = self.optimizer_of.get(id(weight))
            for field in checkpoint.fields[name]:
                value = self._read(checkpoint, name, field)
                if isinstance(weight, DTensor) and value.shape == weight.shape:
                    value = distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
                if field in ("state1", "state2") and getattr(optimizer, "is_paged", False):
                    state[field] = optimizer.get_state_buffer(weight, value.dtype).copy_(value)
                else:
                    on_host = field == "step" and not (optimizer and optimizer.defaults.get("fused"))
                    state[field] = value if on_host else value.to(weight.device)
            weight.copy_(state.pop("weight"))
            if state and optimizer:
                optimizer.state[weight] = state
        if self.scaler and scalars.get("scaler"):
            self.scaler.load_state_dict(scalars["scaler"])
