"""Writes `final/`: the trained weights with the tokenizer and template that they were trained with."""

from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from common.checkpoint.resume import Checkpoint
from common.console import warn
from common.data.tokenizer import save_tokenizer
from common.flags import Flags
from fast_lm.export.adapter import SCORE, beyond_peft, save_adapter
from fast_lm.export.merged import Merge, save_model
from fast_lm.export.reward import choose_other_padding, pads_with_last_token
from fast_lm.model.probe import copy_probe
from fast_lm.model.trained_modules import TrainedTensors


def beyond_adapter(model: PreTrainedModel, tensors: TrainedTensors, tokenizer: PreTrainedTokenizerFast) -> str | None:
    """Names a part of the result that no adapter can hold."""
    if SCORE in tensors.fields and pads_with_last_token(model.config, tokenizer):
        return "the other pad_token_id that this reward model needs"
    return beyond_peft(model, tensors.fields)


def save_tokenizer_of(
    folder: Path, tensors: TrainedTensors | None, tokenizer: PreTrainedTokenizerFast, flags: Flags
) -> None:
    """Writes the tokenizer beside weights that are written already."""
    save_tokenizer(folder, tokenizer, flags)
    if tensors and SCORE in tensors.fields:
        choose_other_padding(folder, tokenizer)


def save_result(
    folder: Path,
    checkpoint: Checkpoint,
    model: PreTrainedModel,
    flags: Flags,
    tokenizer: PreTrainedTokenizerFast,
    as_adapter: bool,
) -> None:
    """Writes a language model's `final/`."""
    if as_adapter and (name := beyond_adapter(model, checkpoint, tokenizer)):
        warn(f"peft's format cannot hold {name} beside the adapters, so the result is a merged model.")
        as_adapter = False
    if as_adapter:
        save_adapter(folder, checkpoint, model, flags)
        if flags.rope_scaling:
            warn("an adapter cannot hold --rope_scaling. Give it to the base when you load that, or merge the two.")
    else:
        save_model(folder, Merge(checkpoint, model, flags), flags.compute_dtype)
    save_tokenizer_of(folder, checkpoint, tokenizer, flags)
    if as_adapter or not model.base_quantization:  # a merge has another base than QLoRA had
        copy_probe(checkpoint.folder, folder)
