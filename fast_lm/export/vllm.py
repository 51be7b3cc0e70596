"""The adapter layout that vLLM and SGLang read, which depends on the model's family."""

from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from common.errors import UserError
from common.files import read_json, write_json
from common.flags import Flags
from fast_lm.export.adapter import PEFT_PREFIX, save_adapter
from fast_lm.model.experts import Experts
from fast_lm.model.layers import TrainedTensors
from fast_lm.model.linear import Lora, adapted_weight, factor_names
from fast_lm.model.lora import adaptable
from fast_lm.weights.reader import Weights
from fast_lm.weights.skeleton import load_config, published_paths, renamed

# The model types whose class in vLLM has `is_3d_moe_weight`, and so reads peft's stacked experts.
STACKED = {"gpt_oss", "gemma4", "gemma4_text", "qwen3_vl_moe", "qwen3_5_moe", "qwen3_omni_moe", "interns1_pro"}
MERGE_INSTEAD = "Export with --format merged, and serve that."


def expert_modules(weights: Weights, path: str, matrix: str, expert: int) -> list[str]:
    """Names one expert's modules that make a matrix: as on disk, such as Mixtral's w1 and w3, or else as usual."""
    if on_disk := weights.sources.get((f"{path}.{matrix}", expert)):
        return [key.removesuffix(".weight") for _, key in sorted(on_disk.items())]
    return [f"{path}.{expert}.{part}" for part in (("gate_proj", "up_proj") if matrix == "gate_up_proj" else [matrix])]


class _WithOneScale:
    """Folds rsLoRA and any module's own alpha into B, since not every engine reads them. It changes the model's."""

    def __init__(self, tensors: TrainedTensors, model: PreTrainedModel) -> None:
        loras = {path: module.lora for path, module in adaptable(model).items() if module.lora}
        usual = next(lora.alpha / lora.rank for lora in loras.values())
        self.tensors, self.fields = tensors, tensors.fields
        self.factors = {path: lora.scale / usual for path, lora in loras.items()}
        for path in (path for path, factor in self.factors.items() if factor != 1 or loras[path].rslora):
            model.get_submodule(path).lora = Lora(loras[path].rank, usual * loras[path].rank, loras[path].dropout)

    def read(self, name: str, field: str = "weight", rows: range | None = None) -> Tensor:
        tensor = self.tensors.read(name, field, rows)
        return tensor * self.factors[name.rpartition(".")[0]] if name.endswith("lora_B") else tensor


def save_vllm_adapter(folder: Path, tensors: TrainedTensors, model: PreTrainedModel, flags: Flags) -> None:
    """Writes the same update as `save_adapter` does, with the experts one by one where the engines want that."""
    if other := next((name for name in tensors.fields if not adapted_weight(name)), None):
        raise UserError(
            f"vLLM and SGLang load only LoRA matrices, and this result also trains {other}. {MERGE_INSTEAD}"
        )
    stacks = {path: module for path, module in adaptable(model).items() if isinstance(module, Experts) and module.lora}
    is_stacked = load_config(flags).model_type in STACKED
    if not is_stacked and any(module.layout.transposed for module in stacks.values()):
        raise UserError(f"vLLM has no layout for adapters on the experts of this family. {MERGE_INSTEAD}")
    if (
        model.get_output_embeddings().lora
        and model.get_output_embeddings().weight is model.get_input_embeddings().weight
    ):
        raise UserError(f"This result adapts a head that is tied to the embedding, as engines do not. {MERGE_INSTEAD}")
    save_adapter(folder, tensors := _WithOneScale(tensors, model), model, flags)
    if is_stacked or not stacks:
        return
    file, config = folder / "adapter_model.safetensors", read_json(folder / "adapter_config.json")
    weights, paths = Weights(flags), published_paths(model, flags)
    prefixes = tuple(f"{PEFT_PREFIX}{renamed(path, paths)}." for path in stacks)
    written = {key: tensor.clone() for key, tensor in load_file(file).items() if not key.startswith(prefixes)}
    leaves = set()
    for path, module in stacks.items():
        for matrix in module.layout.matrices:
            own = {
                key: config[key].pop(f"{renamed(path, paths)}.{matrix}", None)
                for key in ("rank_pattern", "alpha_pattern")
            }
            downs, ups = map(tensors.read, factor_names(f"{path}.{matrix}"))
            for expert, (down, up) in enumerate(zip(downs, ups, strict=True)):
                names = expert_modules(weights, path, matrix, expert)
                for name, part in zip(names, up.chunk(len(names)), strict=True):
                    for letter, factor in (("A", down), ("B", part)):
                        written[f"{PEFT_PREFIX}{name}.lora_{letter}.weight"] = factor.contiguous().clone()
                    leaves.add(name.rpartition(".")[2])
                    for key, value in own.items():
                        config[key] |= {name: value} if value else {}
    save_file(written, file, {"format": "pt"})
    config["target_modules"] = sorted({name.rpartition(".")[2] for name in config["target_modules"] or []} | leaves)
    write_json(folder / "adapter_config.json", config | {"target_parameters": None})
