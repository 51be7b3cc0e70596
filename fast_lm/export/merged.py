"""Full models: the base with trained weights in place and adapters merged in, written a tensor at a time."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from common.console import Progress, say
from common.files import read_json, write_json
from common.flags import Flags
from common.hub import is_litgpt
from fast_lm.export.adapter import SCORE, merge_lora
from fast_lm.model.build import is_transposed
from fast_lm.model.linear import Linear, factor_names
from fast_lm.model.new_tokens import first_rows, with_rows
from fast_lm.model.own import is_own
from fast_lm.model.trained_modules import TrainedTensors
from fast_lm.weights.reader import Weights
from fast_lm.weights.skeleton import path_of, published_paths, renamed

SHARD_BYTES = 2**30
# (name in memory, expert or None, base matrix) -> the matrix to write
Update = Callable[[str, int | None, torch.Tensor], torch.Tensor]


def save_model(
    folder: Path, checkpoint: TrainedTensors | None, model: PreTrainedModel, flags: Flags, dtype: torch.dtype
) -> None:
    """Writes the base model with the checkpoint's weights in place and any adapters merged into them. Says how much
    of the update `dtype` rounds away."""
    weights, head, fields = Weights(flags), model.get_output_embeddings(), checkpoint.fields if checkpoint else {}
    squares: dict[tuple[str, int | None], tuple[float, float]] = {}  # of each tensor's update, and of its rounding
    first_names = {id(weight): name for name, weight in model.named_parameters()}
    saved_as = {name: first_names[id(weight)] for name, weight in model.named_parameters(remove_duplicate=False)}

    def update(name: str, expert: int | None, base: torch.Tensor) -> torch.Tensor:
        if added := getattr(model.get_submodule(name.rpartition(".")[0]), "added_tokens", None):
            base = with_rows(base, list(added), first_rows(base, added))
        if (value := trained(name, expert, base)) is not base:
            squares[name, expert] = float((value - base).norm()) ** 2, float((value.to(dtype) - value).norm()) ** 2
        return value

    def trained(name: str, expert: int | None, base: torch.Tensor) -> torch.Tensor:
        def read(key: str) -> torch.Tensor:
            assert checkpoint
            return checkpoint.read(key) if expert is None else checkpoint.read(key, rows=range(expert, expert + 1))[0]

        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        transposed = is_transposed(module, leaf)
        if (key := saved_as.get(name, name)) in fields:
            base = read(key).T if transposed and isinstance(module, Linear) else read(key)
        if leaf == "weight" and (rows := saved_as.get(f"{path}.token_rows")):
            base = with_rows(base, list(flags.found.added_tokens), read(rows))
        down, up = factor_names(name)
        if down in fields:
            base = merge_lora(base, read(down), read(up), module.lora.scale, transposed)
        return base

    head_name = f"{path_of(model, head)}.weight"
    says_tied = any(getattr(x, "tie_word_embeddings", False) for x in (model.config, model.config.get_text_config()))
    is_apart = says_tied and head.weight is not model.get_input_embeddings().weight
    untie = bool(head.lora) or is_apart or (head_name in fields and not weights.has(head_name))
    own = {name: checkpoint.read(name) for name in fields if is_own(model, name)} if checkpoint else {}
    write_model(folder, weights, update, dtype, untie, own)
    if SCORE in own:
        labels = {"id2label": {index: f"LABEL_{index}" for index in range(len(own[SCORE]))}}
        config = read_json(folder / "config.json")
        names = [name.replace("ForCausalLM", "ForSequenceClassification") for name in config.get("architectures", [])]
        write_json(folder / "config.json", config | labels | {"architectures": names})
    if flags.found.added_tokens:
        config = read_json(folder / "config.json")
        for part in filter(None, (config, config.get("text_config"))):
            part |= {"vocab_size": head.out_features} if "vocab_size" in part or "text_config" not in part else {}
        write_json(folder / "config.json", config)
    if any(change for change, _ in squares.values()) and (name := _mtp_tensor(weights)):
        say(f"The MTP head ({name}, ...) is copied. It was trained for the untuned model, and may draft worse.")
    changed, lost = (sum(pair[index] for pair in squares.values()) for index in (0, 1))
    if lost and changed:
        share, name = (lost / changed) ** 0.5, str(dtype).removeprefix("torch.")
        fix = " An export with --dtype fp32, or as an adapter, keeps all of it." if share > 0.05 else ""
        say(f"Rounding to {name} changes the update by {share:.1%} of its size.{fix}")


def _mtp_tensor(weights: Weights) -> str | None:
    """Names a tensor of the base's head for multi-token prediction, if it has one."""
    unused = (key for key in weights.keys if key not in weights.pieces)
    return next((key for key in unused if {"mtp", "mtp_layers", "eh_proj", "enorm"} & set(key.split("."))), None)


def write_model(
    folder: Path,
    weights: Weights,
    update: Update,
    dtype: torch.dtype,
    untie: bool,
    added: dict[str, torch.Tensor] | None = None,
) -> None:
    """Streams the base model through `update`, in its own layout on disk. What the model does not use, such as
    DeepSeek's multi-token prediction layer, is copied through. `untie` gives the head a matrix of its own.
    The `added` tensors are written as they are."""
    added = added or {}
    model = weights.skeleton
    tied = [
        name
        for name, weight in model.named_parameters(remove_duplicate=False)
        if weight is model.get_output_embeddings().weight
    ]
    on_disk, paths = set(weights.keys), published_paths(model, weights.flags)
    keep_fp32 = tuple(model._keep_in_fp32_modules_strict or ())

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        yield from ((name, tensor.contiguous()) for name, tensor in added.items())
        keys = [key for key in weights.keys if key not in added]
        keys += [name for name in tied if untie and not weights.has(name)]
        with Progress("writing the model", len(keys), "tensors") as progress:
            for key in keys:
                if key in weights.pieces:
                    name, expert, part = weights.pieces[key]
                    base = weights.read(name, expert)
                    if expert is None and base.dim() == 3 and "experts" in name.split("."):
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
                yield (
                    key if key in on_disk else renamed(key, paths),
                    value.to(value.dtype if stays else dtype, copy=True).contiguous(),
                )
                progress.advance()

    if weights.is_converted:  # it is in memory anyway
        written = dict(tensors())
        if not untie and not weights.differ(tied[0], tied[-1]):
            written = {key: value for key, value in written.items() if key not in tied[1:]}
        own = {key: written.pop(key) for key in list(written) if key in weights.shapes}
        _write_shards(folder, (revert_weight_conversion(model, own) | written).items())
    else:
        _write_shards(folder, tensors())
    _write_config(folder, weights, dtype, untie)


def _write_config(folder: Path, weights: Weights, dtype: torch.dtype, untie: bool) -> None:
    """Writes the base's config.json with its own keys, so that any version of transformers reads both alike."""
    if is_litgpt(weights.folder):
        config = weights.skeleton.config.to_diff_dict() | {"architectures": [type(weights.skeleton).__name__]}
    else:
        config = read_json(weights.folder / "config.json")
    for part in filter(None, (config, config.get("text_config"))):
        part.pop("quantization_config", None)
        part.pop("expert_dtype", None)
        part |= {key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in part}
        part |= {"tie_word_embeddings": False} if untie else {}
    if weights.flags.rope_scaling:
        text, scaled = config.get("text_config") or config, weights.skeleton.config.get_text_config()
        key = (
            "rope_parameters"
            if "rope_parameters" in text or "full_attention" in scaled.rope_parameters
            else "rope_scaling"
        )
        text.pop("rope_scaling", None)
        text |= {key: scaled.rope_parameters, "max_position_embeddings": scaled.max_position_embeddings}
    write_json(folder / "config.json", config)
    if "auto_map" in config:
        for code in weights.folder.glob("*.py"):
            shutil.copyfile(code, folder / code.name)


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
