"""`final/`: a peft adapter or a whole model. Both are written from a checkpoint's fp32 masters, by one rank."""

import copy
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import GenerationConfig

from common.checkpoint.hub import model_folder
from common.checkpoint.resume import Checkpoint
from common.checkpoint.weights import Weights
from common.console import Progress
from common.data.tokenizer import stop_tokens
from common.experts import Experts
from common.files import write_json
from common.flags import Flags
from common.linear import Linear
from common.lora import adaptable, is_adapter

SHARD_BYTES = 2**30
PEFT_PREFIX = "base_model.model."
# peft tells the two matrices of a set of experts apart only by how its wrappers nest.
PEFT_EXPERT_PATHS = {"gate_up_proj": "base_layer.", "down_proj": ""}
# (name in memory, expert or None, base matrix) -> the matrix to write
Update = Callable[[str, int | None, torch.Tensor], torch.Tensor]


def save_tokenizer(folder: Path, tokenizer: Any, flags: Flags) -> None:
    """With a generation config that stops at the token which ends an answer in its template."""
    tokenizer.save_pretrained(folder)
    source = model_folder(flags.model)
    generation = (
        GenerationConfig.from_pretrained(source) if (source / "generation_config.json").exists() else GenerationConfig()
    )
    generation.eos_token_id = stop_tokens(flags.model, tokenizer)
    generation.to_json_file(folder / "generation_config.json")


def save_adapter(folder: Path, checkpoint: Checkpoint, model: Any, flags: Flags) -> None:
    adapted = {name: module for name, module in adaptable(model).items() if module.lora}
    tensors = {}
    for name, module in adapted.items():
        if isinstance(module, Experts):
            for matrix, nesting in PEFT_EXPERT_PATHS.items():
                down, up = (checkpoint.read(f"{name}.{matrix}_lora_{letter}") for letter in "AB")
                # peft orders the rows of A by expert and then rank, but the columns of B by rank and then expert.
                tensors[f"{name}.{nesting}lora_A.weight"] = down.flatten(0, 1)
                tensors[f"{name}.{nesting}lora_B.weight"] = up.permute(1, 2, 0).flatten(1)
        else:
            tensors |= {f"{name}.lora_{letter}.weight": checkpoint.read(f"{name}.lora_{letter}") for letter in "AB"}
    first_names = {id(weight): name for name, weight in model.named_parameters()}
    whole = {
        name: first_names[id(weight)]
        for name, weight in model.named_parameters(remove_duplicate=False)
        if weight.requires_grad and not is_adapter(name)
    }
    tensors |= {name: checkpoint.read(saved_as) for name, saved_as in whole.items()}
    tensors = {PEFT_PREFIX + name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})

    lora: Any = next(iter(adapted.values())).lora
    experts = [name for name, module in adapted.items() if isinstance(module, Experts)]
    base = Path(flags.model).expanduser()
    # Written by hand: peft would shorten these names to suffixes, which on reloading match the routed experts too.
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(base.resolve()) if base.is_dir() else flags.model,
        "inference_mode": True,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0 if experts else lora.dropout,  # peft refuses dropout on experts
        "bias": "none",
        "fan_in_fan_out": any(isinstance(module, Linear) and module.stored_transposed for module in adapted.values()),
        "target_modules": [name for name in adapted if name not in experts],
        "target_parameters": [f"{name}.{matrix}" for name in experts for matrix in PEFT_EXPERT_PATHS] or None,
        "modules_to_save": sorted({name.rpartition(".")[0] for name in whole}) or None,
        "ensure_weight_tying": len(set(whole.values())) < len(whole),
    }
    write_json(folder / "adapter_config.json", config)


def save_model(folder: Path, checkpoint: Checkpoint, model: Any, flags: Flags, dtype: torch.dtype) -> None:
    """The base model with the trained weights in place and any adapters merged into them."""
    first_names = {id(weight): name for name, weight in model.named_parameters()}
    saved_as = {name: first_names[id(weight)] for name, weight in model.named_parameters(remove_duplicate=False)}

    def update(name: str, expert: int | None, base: torch.Tensor) -> torch.Tensor:
        def read(key: str) -> torch.Tensor:
            return checkpoint.read(key) if expert is None else checkpoint.read(key, rows=range(expert, expert + 1))[0]

        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        flip = torch.t if leaf == "weight" and getattr(module, "stored_transposed", False) else lambda matrix: matrix
        if saved_as.get(name) in checkpoint.fields:
            base = flip(read(saved_as[name]))
        prefix = f"{path}.lora_" if leaf == "weight" else f"{name}_lora_"
        if f"{prefix}A" in checkpoint.fields:
            base = base.float() + flip(read(f"{prefix}B") @ read(f"{prefix}A")) * module.lora.scale
        return base

    write_model(folder, Weights(flags), update, dtype, untie=bool(model.get_output_embeddings().lora))


def write_model(folder: Path, weights: Weights, update: Update, dtype: torch.dtype, untie: bool) -> None:
    """Streams the base model through `update`, in its own layout on disk. What the model does not use, such as
    DeepSeek's multi-token prediction layer, is copied through. `untie` gives the head a matrix of its own."""
    model = weights.skeleton
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__]
    tied = [
        name
        for name, weight in model.named_parameters(remove_duplicate=False)
        if weight is model.get_output_embeddings().weight
    ]
    keep_fp32 = tuple(model._keep_in_fp32_modules_strict or ())

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        keys = weights.keys + [name for name in tied if untie and not weights.has(name)]
        with Progress("writing the model", len(keys), "tensors") as progress:
            for key in keys:
                if key in weights.pieces:
                    name, expert, part = weights.pieces[key]
                    base = weights.read(name, expert)
                    if expert is None and base.dim() == 3 and "experts" in name:
                        value = torch.stack(
                            [update(name, index, matrix).to(dtype) for index, matrix in enumerate(base)]
                        )
                    else:
                        parts = len(weights.sources[name, expert])
                        value = update(name, expert, base)
                        value = value.chunk(parts)[part] if parts > 1 else value
                elif key in tied:
                    value = update(key, None, weights.read(next(filter(weights.has, tied))))
                else:
                    value = weights.stored(key)
                stays = not value.is_floating_point() or (value.dtype == torch.float32 and key.endswith(keep_fp32))
                yield key, value.to(value.dtype if stays else dtype, copy=True).contiguous()
                progress.advance()

    if untie:
        config.tie_word_embeddings = False
    _write_shards(folder, tensors())
    config.save_pretrained(folder)
    for code in weights.folder.glob("*.py") if weights.flags.trust_remote_code else ():
        (folder / code.name).write_bytes(code.read_bytes())


def _write_shards(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    shards: list[list[str]] = []
    pending: dict[str, torch.Tensor] = {}
    total = size = 0

    def flush() -> None:
        save_file(pending, folder / f"{len(shards)}.shard", {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for key, tensor in tensors:
        if pending and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        pending[key] = tensor
        total, size = total + tensor.nbytes, size + tensor.nbytes
    flush()
    count = len(shards)
    names = [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
    for index, name in enumerate(names if count > 1 else ["model.safetensors"]):
        (folder / f"{index}.shard").rename(folder / name)
    if count > 1:
        weight_map = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map}
        )


def result_writer(model: Any, flags: Flags, tokenizer: Any, as_adapter: bool) -> Callable[[Path, Checkpoint], None]:
    """What `Run.finish` calls to write a language model's `final/`."""

    def write(folder: Path, checkpoint: Checkpoint) -> None:
        if as_adapter:
            save_adapter(folder, checkpoint, model, flags)
        else:
            save_model(folder, checkpoint, model, flags, flags.compute_dtype)
        save_tokenizer(folder, tokenizer, flags)

    return write
