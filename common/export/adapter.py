"""Adapters in peft's format: writes one from a checkpoint, and reads one as updates to the base model's tensors."""

from collections import Counter
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from common.checkpoint.resume import Checkpoint
from common.errors import UserError
from common.files import read_json
from common.flags import Flags
from common.model.experts import Experts
from common.model.linear import Lora
from common.model.lora import adaptable, is_adapter
from common.weights.hub import commit_of
from common.weights.reader import Weights
from common.weights.skeleton import published_paths, renamed

PEFT_PREFIX = "base_model.model."
# peft tells the two matrices of a set of experts apart only by how its wrappers nest.
PEFT_EXPERT_PATHS = {"gate_up_proj": "base_layer.", "up_proj": "base_layer.", "down_proj": ""}


def merge_lora(base: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool) -> Tensor:
    """Returns base + scale * up @ down, in fp32. A `transposed` base is [in, out]."""
    change = scale * (up.float() @ down.float())
    return base.float() + (change.T if transposed else change)


def save_adapter(folder: Path, checkpoint: Checkpoint, model: PreTrainedModel, flags: Flags) -> None:
    """Writes the checkpoint's adapters, and any modules that were trained in full, as a peft adapter."""
    from peft import LoraConfig

    tensors: dict[str, Tensor] = {}
    modules: dict[str, Lora] = {}
    parameters: dict[str, Lora] = {}
    for name, module in adaptable(model).items():
        if isinstance(module, Experts) and module.lora:
            for matrix in module.layout.matrices:
                down, up = (checkpoint.read(f"{name}.{matrix}_lora_{letter}") for letter in "AB")
                if module.layout.scales_input:  # Llama 4 does not tell peft that its matrices are transposed
                    down, up = up.mT, down.mT
                nesting = PEFT_EXPERT_PATHS[matrix]
                # peft orders the rows of A by expert and then rank, but the columns of B by rank and then expert.
                tensors[f"{name}.{nesting}lora_A.weight"] = down.flatten(0, 1)
                tensors[f"{name}.{nesting}lora_B.weight"] = up.permute(1, 2, 0).flatten(1)
                parameters[f"{name}.{matrix}"] = module.lora
        elif module.lora:
            tensors |= {f"{name}.lora_{letter}.weight": checkpoint.read(f"{name}.lora_{letter}") for letter in "AB"}
            modules[name] = module.lora
    first_names = {id(weight): name for name, weight in model.named_parameters()}
    whole = {
        name: first_names[id(weight)]
        for name, weight in model.named_parameters(remove_duplicate=False)
        if weight.requires_grad and not is_adapter(name)
    }
    tensors |= {name: checkpoint.read(saved_as) for name, saved_as in whole.items()}
    paths = published_paths(model, flags)
    tensors = {PEFT_PREFIX + renamed(name, paths): tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})

    targets = {renamed(name, paths): lora for name, lora in (modules | parameters).items()}
    base = Path(flags.model).expanduser()
    usual = Counter(targets.values()).most_common(1)[0][0]
    # Whole names: a suffix such as gate_proj would match the routed experts too on reloading.
    LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=str(base.resolve()) if base.is_dir() else flags.model,
        revision=commit_of(flags.model),
        inference_mode=True,
        r=usual.rank,
        lora_alpha=usual.alpha,
        rank_pattern={name: lora.rank for name, lora in targets.items() if lora.rank != usual.rank},
        alpha_pattern={name: lora.alpha for name, lora in targets.items() if lora.alpha != usual.alpha},
        lora_dropout=0.0 if parameters else usual.dropout,  # peft refuses dropout on experts
        fan_in_fan_out=any(model.get_submodule(name).stored_transposed for name in modules),
        target_modules=[renamed(name, paths) for name in modules],
        target_parameters=[renamed(name, paths) for name in parameters] or None,
        modules_to_save=sorted({renamed(name.rpartition(".")[0], paths) for name in whole}) or None,
        ensure_weight_tying=len(set(whole.values())) < len(whole),
    ).save_pretrained(folder)


class Adapter:
    """An adapter in peft's format, as updates to the base model's tensors."""

    def __init__(self, folder: Path, weights: Weights) -> None:
        config = read_json(folder / "adapter_config.json")
        self.rank, self.scale = config["r"], config["lora_alpha"] / config["r"]
        self.config, self.transposed = config, config["fan_in_fan_out"]
        self.file = safe_open(folder / "adapter_model.safetensors", "pt")
        self.paths, self.skeleton = published_paths(weights.skeleton, weights.flags), weights.skeleton
        in_memory = {published: ours for ours, published in self.paths.items()}
        self.keys = {renamed(key.removeprefix(PEFT_PREFIX), in_memory): key for key in self.file.keys()}
        usable = {key for name in weights.shapes for key in (name, *self.factors(name))}
        # The first release gave towers adapters too. They never got a gradient, so their B is zero.
        unused = sorted(key for key in self.keys.keys() - usable if not self._changes_nothing(key))
        if unused:
            raise UserError(
                f"{len(unused)} tensors of {folder} match nothing in {weights.flags.model}, such as {unused[0]}. "
                "Give MODEL the base model that the adapter was trained on."
            )

    def _changes_nothing(self, key: str) -> bool:
        up = self.keys.get(key.replace(".lora_A.", ".lora_B."), "")
        return ".lora_B." in up and not self.file.get_tensor(up).any()

    def factors(self, name: str) -> list[str]:
        """Returns the keys of the A and B that adapt this base tensor, or nothing."""
        path, _, leaf = name.rpartition(".")
        nesting = "" if leaf == "weight" else PEFT_EXPERT_PATHS.get(leaf)
        keys = [f"{path}.{nesting}lora_{letter}.weight" for letter in "AB"]
        return keys if self.keys.keys() >= set(keys) else []

    def update(self, name: str, expert: int | None, base: Tensor, as_stored: bool = True) -> Tensor:
        """Returns `base` with the adapter merged in. GPT-2's matrices are transposed `as_stored`, but not in ours."""
        if name in self.keys:
            base = self.file.get_tensor(self.keys[name])
        if not (factors := self.factors(name)):
            return base
        down, up = (self.file.get_tensor(self.keys[key]) for key in factors)
        target = renamed(name.removesuffix(".weight"), self.paths)
        rank = self.config.get("rank_pattern", {}).get(target, self.rank)
        alpha = self.config.get("alpha_pattern", {}).get(target, self.config["lora_alpha"])
        if expert is not None:
            down, up = down.unflatten(0, (-1, rank))[expert], up.unflatten(1, (rank, -1))[..., expert]
            experts = self.skeleton.get_submodule(name.rpartition(".")[0])
            return merge_lora(base, down, up, alpha / rank, getattr(experts, "is_transposed", False))
        return merge_lora(
            base, down, up, alpha / rank, as_stored and self.transposed and not name.startswith("lm_head")
        )
