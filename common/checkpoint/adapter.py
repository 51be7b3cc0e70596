"""Reads an adapter in peft's format, a tensor at a time."""

from pathlib import Path

import torch
from safetensors import safe_open

from common.checkpoint.export import PEFT_EXPERT_PATHS, PEFT_PREFIX
from common.checkpoint.weights import Weights
from common.errors import UserError
from common.files import read_json


class Adapter:
    """An adapter in peft's format, as updates to the base model's tensors."""

    def __init__(self, folder: Path, weights: Weights) -> None:
        config = read_json(folder / "adapter_config.json")
        self.rank, self.scale = config["r"], config["lora_alpha"] / config["r"]
        self.transposed = config["fan_in_fan_out"]
        self.file = safe_open(folder / "adapter_model.safetensors", "pt")
        self.keys = {key.removeprefix(PEFT_PREFIX) for key in self.file.keys()}
        usable = {key for name in weights.shapes for key in (name, *self.factors(name))}
        if unused := sorted(self.keys - usable):
            raise UserError(
                f"{len(unused)} tensors of {folder} match nothing in {weights.flags.model}, such as {unused[0]}. "
                "Give MODEL the base model that the adapter was trained on."
            )

    def factors(self, name: str) -> list[str]:
        path, _, leaf = name.rpartition(".")
        nesting = "" if leaf == "weight" else PEFT_EXPERT_PATHS.get(leaf)
        keys = [f"{path}.{nesting}lora_{letter}.weight" for letter in "AB"]
        return keys if self.keys.issuperset(keys) else []

    def update(self, name: str, expert: int | None, base: torch.Tensor, as_stored: bool = True) -> torch.Tensor:
        """`base` with the adapter merged in. GPT-2's matrices are transposed `as_stored`, but not in our layers."""
        if name in self.keys:
            base = self.file.get_tensor(PEFT_PREFIX + name)
        if not (factors := self.factors(name)):
            return base
        down, up = (self.file.get_tensor(PEFT_PREFIX + key) for key in factors)
        if expert is not None:
            down, up = down.unflatten(0, (-1, self.rank))[expert], up.unflatten(1, (self.rank, -1))[..., expert]
        change = self.scale * (up.float() @ down.float())
        return base.float() + (change.T if as_stored and self.transposed and not name.startswith("lm_head") else change)
