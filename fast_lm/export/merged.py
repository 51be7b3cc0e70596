"""Full models: the base with trained weights in place and adapters merged in, written a tensor at a time."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from common.console import Progress, say
from common.errors import UserError
from common.files import read_json, write_json
from common.flags import Flags
from common.hub import is_litgpt
from common.rounding import generator_of, round_to
from fast_lm.export.adapter import SCORE, merge_lora
from fast_lm.model.build import codec_of, is_transposed, owner_of
from fast_lm.model.linear import Linear, factor_names
from fast_lm.model.new_tokens import first_rows, with_rows
from fast_lm.model.own import is_own
from fast_lm.model.trained_modules import TrainedTensors
from fast_lm.ops.quantized import Codec
from fast_lm.weights.reader import Piece, Weights
from fast_lm.weights.requantize import add_to_codes
from fast_lm.weights.skeleton import path_of, published_paths, renamed

SHARD_BYTES = 2**30


class Merge:
    """What training has made of each tensor of the base. `onto_quantized` starts from the base as QLoRA held it."""

    def __init__(
        self, trained: TrainedTensors | None, model: PreTrainedModel, flags: Flags, onto_quantized: bool = False
    ) -> None:
        self.trained, self.model, self.flags, self.onto_quantized = trained, model, flags, onto_quantized
        self.weights = Weights(flags)
        self.fields = trained.fields if trained else {}
        first_names = {id(weight): name for name, weight in model.named_parameters()}
        self.saved_as = {name: first_names[id(x)] for name, x in model.named_parameters(remove_duplicate=False)}
        self.own = {name: trained.read(name) for name in self.fields if is_own(model, name)} if trained else {}
        # New values of tensors that the model does not use, by their names on disk.
        self.replaced: dict[str, Tensor] = {}

        head = model.get_output_embeddings()
        head_name = f"{path_of(model, head)}.weight"
        says_tied = any(
            getattr(x, "tie_word_embeddings", False) for x in (model.config, model.config.get_text_config())
        )
        is_apart = says_tied and head.weight is not model.get_input_embeddings().weight
        self.unties = bool(head.lora) or is_apart or (head_name in self.fields and not self.weights.has(head_name))

    def start(self, name: str, expert: int | None, base: Tensor) -> Tensor:
        """Returns a base matrix as training began with it."""
        module, leaf = owner_of(self.model, name)
        if added := getattr(module, "added_tokens", None):
            return with_rows(base, list(added), first_rows(base, added))
        codec = codec_of(module, leaf)
        if self.onto_quantized and codec and self.weights.bits_of(name, expert) != 4:
            assert isinstance(codec, Codec)
            transposed = is_transposed(module, leaf)
            matrix = codec.unpack(codec.pack(base.T if transposed else base)[None], torch.float32)[0]
            return matrix.T if transposed else matrix
        return base

    def tuned(self, name: str, expert: int | None, start: Tensor) -> Tensor:
        """Returns the matrix after training: `start` itself, if training has left it alone."""

        def read(key: str) -> Tensor:
            assert self.trained
            if expert is None:
                return self.trained.read(key)
            return self.trained.read(key, rows=range(expert, expert + 1))[0]

        module, leaf = owner_of(self.model, name)
        transposed, value = is_transposed(module, leaf), start
        if (key := self.saved_as.get(name, name)) in self.fields:
            value = read(key).T if transposed and isinstance(module, Linear) else read(key)
        if leaf == "weight" and (rows := self.saved_as.get(name.removesuffix("weight") + "token_rows")):
            value = with_rows(value, list(self.flags.found.added_tokens), read(rows))
        down, up = factor_names(name)
        if down in self.fields:
            value = merge_lora(value, read(down), read(up), module.lora.scale, transposed)
        return value


class _Writer:
    """Streams the base through a `Merge`, in its own layout on disk, and measures what rounding keeps of the update.
    Without a `dtype`, each tensor keeps its own format."""

    def __init__(self, merge: Merge, dtype: torch.dtype | None) -> None:
        self.merge, self.weights, self.dtype = merge, merge.weights, dtype
        skeleton = self.weights.skeleton
        head = skeleton.get_output_embeddings().weight
        self.tied = [name for name, weight in skeleton.named_parameters(remove_duplicate=False) if weight is head]
        self.keeps_fp32 = tuple(skeleton._keep_in_fp32_modules_strict or ())
        self.wanted = self.present = 0.0  # the update's squared norm, and its product with the change that is written

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        weights, own = self.weights, self.merge.own
        on_disk, paths = set(weights.keys), published_paths(weights.skeleton, weights.flags)
        keys = [key for key in weights.keys if key not in own]
        if self.merge.unties:
            keys += [name for name in self.tied if not weights.has(name)]
        yield from ((name, tensor.contiguous()) for name, tensor in own.items())
        if weights.quantization and not self.dtype:
            yield from weights.activation_scales()
        with Progress("writing the model", len(keys), "tensors") as progress:
            for key in keys:
                parts = weights.parts.get(key, {})
                if len(parts) > 1 and not self.dtype:
                    stored = weights.read_parts(key)
                    if key in weights.pieces or key in self.merge.replaced:
                        stored[""] = self._each_matrix(key, self._codes)
                    yield from ((parts[suffix], tensor) for suffix, tensor in stored.items())
                else:
                    tensor = self._each_matrix(key, self._floats).clone(memory_format=torch.contiguous_format)
                    yield key if key in on_disk else renamed(key, paths), tensor
                progress.advance()

    def _each_matrix(self, key: str, write: Callable[[str, int | None], Tensor]) -> Tensor:
        """Writes a stack of experts one at a time, and any other tensor at once."""
        name, expert, _ = self.weights.pieces.get(key, Piece(""))
        if expert is None and "experts" in name.split(".") and len(self.weights.shapes[name]) == 3:
            return torch.stack([write(key, index) for index in range(self.weights.shapes[name][0])])
        return write(key, None)

    def _before_and_after(self, key: str, index: int | None) -> tuple[Tensor, Tensor]:
        """Returns a tensor of the files, or one expert of it, before and after training."""
        weights = self.weights
        if key not in weights.pieces and key not in self.tied:  # the model does not use it, as with an MTP layer
            stored = weights.stored(key)
            return stored, self.merge.replaced.get(key, stored)
        name, expert, part = weights.pieces.get(key, Piece(key))
        count = len(weights.sources.get((name, expert), [key]))
        expert = index if expert is None else expert
        base = weights.read(name if weights.has(name) else next(filter(weights.has, self.tied)), expert)
        start = self.merge.start(name, expert, base)
        tuned = self.merge.tuned(name, expert, start)
        if count == 1:
            return start, tuned
        own = start.chunk(count)[part]
        return own, own if tuned is start else tuned.chunk(count)[part]

    def _measure(self, update: Tensor, change: Tensor) -> None:
        self.wanted += float(update.square().sum())
        self.present += float((update * change).sum())

    def _floats(self, key: str, index: int | None) -> Tensor:
        before, after = self._before_and_after(key, index)
        dtype = self.dtype or before.dtype
        if not before.is_floating_point() or (before.dtype == torch.float32 and key.endswith(self.keeps_fp32)):
            dtype = before.dtype
        if after is before and self.merge.trained:
            return after.to(dtype)
        # A model that comes without its base may have been tuned anywhere.
        rounded = round_to(after, dtype, generator_of(f"{key} {index}")) if after.is_floating_point() else after
        self._measure(after.float() - before.float(), rounded.float() - before.float())
        return rounded

    def _codes(self, key: str, index: int | None) -> Tensor:
        parts = self.weights.read_parts(key, index)
        before, after = self._before_and_after(key, index)
        if after is before:
            return parts[""]
        piece = self.weights.pieces.get(key)
        if piece and getattr(owner_of(self.merge.model, piece.name)[0], "added_tokens", None):
            raise UserError(f"{key} has new rows, for which its format has no scales. Add --dtype bf16.")
        update = after.float() - before.float()
        if self.weights.parts[key][""].endswith("_blocks"):  # gpt-oss's module holds the transpose
            update = update.T
        codes, change = add_to_codes(parts, update, self.weights.fp8_block, generator_of(f"{key} {index}"))
        self._measure(update, change)
        return codes


def save_model(folder: Path, merge: Merge, dtype: torch.dtype | None) -> float | None:
    """Writes the tuned model in `dtype`, or else in the base's own format. Returns the share of the update that the
    files hold; None if there is no update to compare with."""
    weights = merge.weights
    if not dtype and (merge.onto_quantized or (weights.quantization and (merge.own or merge.unties))):
        say("The base's format cannot hold this result, so it is written in bf16.")
        dtype = torch.bfloat16
    writer = _Writer(merge, dtype)
    if weights.is_converted:  # it is in memory anyway
        written, tied = dict(writer.tensors()), writer.tied
        if not merge.unties and not weights.differ(tied[0], tied[-1]):
            written = {key: value for key, value in written.items() if key not in tied[1:]}
        in_model = {key: written.pop(key) for key in list(written) if key in weights.shapes}
        _write_shards(folder, (revert_weight_conversion(weights.skeleton, in_model) | written).items())
    else:
        _write_shards(folder, writer.tensors())
    _write_config(folder, merge, dtype)
    if not writer.wanted:
        return None
    if not merge.replaced and (name := _mtp_tensor(weights)):
        say(f"The MTP head ({name}, ...) is copied, and may draft worse now. eagle_draft's mtp edit tunes it.")
    say(f"The weights hold {writer.present / writer.wanted:.1%} of the update.")
    return writer.present / writer.wanted


def _mtp_tensor(weights: Weights) -> str | None:
    """Names a tensor of the base's head for multi-token prediction, if it has one."""
    unused = (key for key in weights.keys if key not in weights.pieces)
    return next((key for key in unused if {"mtp", "mtp_layers", "eh_proj", "enorm"} & set(key.split("."))), None)


def _write_config(folder: Path, merge: Merge, dtype: torch.dtype | None) -> None:
    """Writes the base's config.json with its own keys, so that any version of transformers reads both alike."""
    weights, flags = merge.weights, merge.flags
    if is_litgpt(weights.folder):
        config = weights.skeleton.config.to_diff_dict() | {"architectures": [type(weights.skeleton).__name__]}
    else:
        config = read_json(weights.folder / "config.json")
    for part in filter(None, (config, config.get("text_config"))):
        if dtype:
            part.pop("quantization_config", None)
            part.pop("expert_dtype", None)
            part |= {key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in part}
        if merge.unties:
            part["tie_word_embeddings"] = False
        if flags.found.added_tokens and ("vocab_size" in part or "text_config" not in part):
            part["vocab_size"] = merge.model.get_output_embeddings().out_features
    if flags.rope_scaling:
        text, scaled = config.get("text_config") or config, weights.skeleton.config.get_text_config()
        has_new_key = "rope_parameters" in text or "full_attention" in scaled.rope_parameters
        text.pop("rope_scaling", None)
        text["rope_parameters" if has_new_key else "rope_scaling"] = scaled.rope_parameters
        text["max_position_embeddings"] = scaled.max_position_embeddings
    if SCORE in merge.own:
        config["id2label"] = {index: f"LABEL_{index}" for index in range(len(merge.own[SCORE]))}
        names = config.get("architectures", [])
        config["architectures"] = [name.replace("ForCausalLM", "ForSequenceClassification") for name in names]
    write_json(folder / "config.json", config)

    files = list(weights.folder.glob("*.py")) if "auto_map" in config else []
    if not dtype:
        files += weights.folder.glob("hf_quant_config.json")  # ModelOpt's
    for path in files:
        shutil.copyfile(path, folder / path.name)


def _write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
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
