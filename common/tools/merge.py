"""Folds a run's adapter into its base model, a tensor at a time, and writes a stock transformers model.

The update is added in fp32 to the unquantised base. Quantising the sum again would round most of it away.
"""

import argparse
import shutil
from pathlib import Path

import torch
from safetensors import safe_open

from common.checkpoint.export import PEFT_EXPERT_PATHS, PEFT_PREFIX, write_model
from common.checkpoint.hub import model_fingerprint
from common.checkpoint.weights import Weights
from common.entry import clear_errors
from common.errors import UserError
from common.files import publish, read_json, stage
from common.flags import DTYPES, ModelFlags
from common.run_folder import finished_run


class Adapter:
    """An adapter in peft's format, as updates to the base model's tensors."""

    def __init__(self, folder: Path, weights: Weights) -> None:
        config = read_json(folder / "adapter_config.json")
        self.rank, self.scale = config["r"], config["lora_alpha"] / config["r"]
        self.transposed = config["fan_in_fan_out"]
        self.file = safe_open(folder / "adapter_model.safetensors", "pt")
        self.keys = {key.removeprefix(PEFT_PREFIX) for key in self.file.keys()}  # noqa: SIM118  (not a dict)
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

    def update(self, name: str, expert: int | None, base: torch.Tensor) -> torch.Tensor:
        if name in self.keys:
            base = self.file.get_tensor(PEFT_PREFIX + name)
        if not (factors := self.factors(name)):
            return base
        down, up = (self.file.get_tensor(PEFT_PREFIX + key) for key in factors)
        if expert is not None:
            down, up = down.unflatten(0, (-1, self.rank))[expert], up.unflatten(1, (self.rank, -1))[..., expert]
        change = self.scale * (up.float() @ down.float())
        return base.float() + (change.T if self.transposed and not name.startswith("lm_head") else change)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run folder, or its final/")
    parser.add_argument("--output_dir", help="default: merged/ in the run folder")
    parser.add_argument("--model", help="where the base model is now, if it has moved")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    arguments = parser.parse_args()
    folder, record = finished_run(arguments.run)
    final, target = folder / "final", Path(arguments.output_dir or folder / "merged").resolve()
    if not (final / "adapter_config.json").exists():
        raise UserError(f"{final} holds no adapter, so there is nothing to merge. Use it as it is.")
    if target.exists() and any(target.iterdir()):
        raise UserError(f"{target} exists and is not empty. Name another folder with OUT=.")
    base = arguments.model or read_json(final / "adapter_config.json")["base_model_name_or_path"]
    if not arguments.model and model_fingerprint(base) != record["identity"]["model (fingerprint)"]:
        raise UserError(f"{base} has changed since this run. To merge into it all the same, give MODEL={base}.")
    weights = Weights(ModelFlags(base, record["settings"]["trust_remote_code"]))
    adapter = Adapter(final, weights)

    staging = stage(target)
    head = next(
        name for name, module in weights.skeleton.named_modules() if module is weights.skeleton.get_output_embeddings()
    )
    write_model(
        staging, weights, adapter.update, DTYPES[arguments.dtype], untie=bool(adapter.factors(f"{head}.weight"))
    )
    for path in final.iterdir():
        if not path.name.startswith("adapter_"):
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, staging / path.name)
    publish(target)
    print(f"Merged {len(adapter.keys):,} adapter tensors into the unquantised {base}: {target}")


if __name__ == "__main__":
    with clear_errors():
        main()
