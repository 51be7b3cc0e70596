"""The adapter layout that vLLM and SGLang read, which depends on the model's family."""

import json
import shlex
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from common.console import say
from common.errors import UserError
from common.files import read_json, write_json
from common.flags import Flags
from common.hub import commit_of, model_folder
from fast_lm.export.adapter import PEFT_PREFIX, save_adapter
from fast_lm.model.experts import Experts
from fast_lm.model.linear import Lora, adapted_weight, factor_names
from fast_lm.model.lora import adaptable
from fast_lm.model.trained_modules import TrainedTensors
from fast_lm.weights.reader import Weights
from fast_lm.weights.skeleton import is_multimodal, load_config, published_paths, renamed

# The model types whose class in vLLM has `is_3d_moe_weight`, and so reads peft's stacked experts.
STACKED = {"gpt_oss", "gemma4", "gemma4_text", "qwen3_vl_moe", "qwen3_5_moe", "qwen3_omni_moe", "interns1_pro"}
NEIGHBOURS = [("q_proj", "v_proj"), ("k_proj", "q_proj"), ("k_proj", "v_proj"), ("v_proj", "q_proj")]
RANKS = (32, 64, 128, 256, 320, 512)  # that --max-lora-rank takes above its default
MERGE_INSTEAD = "Export with --format merged, and serve that."


def expert_modules(weights: Weights, path: str, matrix: str, expert: int) -> list[str]:
    """Names one expert's modules that make a matrix: as on disk, such as Mixtral's w1 and w3, or else as usual."""
    if on_disk := weights.sources.get((f"{path}.{matrix}", expert)):
        return [key.removesuffix(".weight") for _, key in sorted(on_disk.items())]
    return [f"{path}.{expert}.{part}" for part in (("gate_proj", "up_proj") if matrix == "gate_up_proj" else [matrix])]


class _Uniform:
    """The same update with one rank and one scale, since not every engine reads those of each module, or rsLoRA. Zeros
    fill the smaller ranks, and the projections that SGLang wants beside a neighbour. It changes the model."""

    def __init__(self, tensors: TrainedTensors, model: PreTrainedModel) -> None:
        modules = adaptable(model)
        loras = {path: module.lora for path, module in modules.items() if module.lora}
        first = next(iter(loras.values()))
        usual, rank = first.alpha / first.rank, max(lora.rank for lora in loras.values())
        self.tensors, self.model, self.fields = tensors, model, tensors.fields
        self.factors = {path: lora.scale / usual for path, lora in loras.items()}
        neighbours = [
            path.removesuffix(own) + other for path in loras for own, other in NEIGHBOURS if path.endswith(f".{own}")
        ]
        for path in [*loras, *(path for path in neighbours if path in modules)]:
            modules[path].add_lora(Lora(rank, usual * rank, loras.get(path, first).dropout))

    def read(self, name: str, field: str = "weight", rows: range | None = None) -> Tensor:
        padded = torch.zeros(self.model.get_parameter(name).shape)
        if name in self.fields:
            tensor = self.tensors.read(name)
            factor = self.factors[name.rpartition(".")[0]] if name.endswith("lora_B") else 1
            padded[..., : tensor.shape[-2], : tensor.shape[-1]] = tensor * factor
        return padded if rows is None else padded[rows.start : rows.stop]


def serving_command(folder: Path, flags: Flags, engine: str) -> str:
    """Returns the command with which an engine serves an exported adapter on the base as the run had it."""
    base = model_folder(flags.base)
    if engine == "vllm":
        words = ["vllm", "serve", flags.model, "--enable-lora", "--lora-modules", f"tuned={folder}"]
        rank = read_json(folder / "adapter_config.json")["r"]
        if rank > 16:
            words += ["--max-lora-rank", str(next((size for size in RANKS if size >= rank), rank))]
        stated = [read_json(path) for own in (base, folder) for path in own.glob("generation_config.json")]
        if len(stated) == 1 or stated[0] != stated[1]:  # the run has further stop tokens
            words += ["--generation-config", str(folder)]
    else:
        words = ["python", "-m", "sglang.launch_server", "--model-path", flags.model, "--lora-paths", f"tuned={folder}"]
    if commit := commit_of(flags.base):
        words += ["--revision", commit]
    if flags.trust_remote_code:
        words.append("--trust-remote-code")
    if flags.rope_scaling:
        config = load_config(flags)
        changes = {
            key: getattr(config.get_text_config(), key) for key in ("rope_parameters", "max_position_embeddings")
        }
        words.append("--hf-overrides" if engine == "vllm" else "--json-model-override-args")
        words.append(json.dumps({"text_config": changes} if is_multimodal(config) else changes))
    if (folder / "chat_template.jinja").exists():  # it would take the base's otherwise
        words += ["--chat-template", str(folder / "chat_template.jinja")]
    return shlex.join(words)


def save_vllm_adapter(
    folder: Path, tensors: TrainedTensors, model: PreTrainedModel, flags: Flags, for_sglang: bool = False
) -> None:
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
    if (is_stacked and stacks) or any(".in_proj_" in name for name in tensors.fields):
        cause = "SGLang cannot read this result's adapters on experts or on a delta net."
        if for_sglang:
            raise UserError(f"{cause} {MERGE_INSTEAD}")
        say(f"This export is for vLLM alone: {cause}")
    save_adapter(folder, tensors := _Uniform(tensors, model), model, flags)
    if is_stacked or not stacks:
        return
    file, config = folder / "adapter_model.safetensors", read_json(folder / "adapter_config.json")
    weights, paths = Weights(flags), published_paths(model, flags)
    prefixes = tuple(f"{PEFT_PREFIX}{renamed(path, paths)}." for path in stacks)
    written = {key: tensor.clone() for key, tensor in load_file(file).items() if not key.startswith(prefixes)}
    leaves = set()
    for path, module in stacks.items():
        for matrix in module.layout.matrices:
            downs, ups = map(tensors.read, factor_names(f"{path}.{matrix}"))
            for expert, (down, up) in enumerate(zip(downs, ups, strict=True)):
                names = expert_modules(weights, path, matrix, expert)
                for name, part in zip(names, up.chunk(len(names)), strict=True):
                    for letter, factor in (("A", down), ("B", part)):
                        written[f"{PEFT_PREFIX}{name}.lora_{letter}.weight"] = factor.contiguous().clone()
                    leaves.add(name.rpartition(".")[2])
    save_file(written, file, {"format": "pt"})
    config["target_modules"] = sorted({name.rpartition(".")[2] for name in config["target_modules"] or []} | leaves)
    write_json(folder / "adapter_config.json", config | {"target_parameters": None})
