"""Writes `final/`: the trained weights with the tokenizer and template that they were trained with."""

from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from common.checkpoint.resume import Checkpoint
from common.console import warn
from common.data.tokenizer import save_tokenizer
from common.flags import Flags
from fast_lm.export.adapter import beyond_peft, save_adapter
from fast_lm.export.merged import save_model


def save_result(
    folder: Path,
    checkpoint: Checkpoint,
    model: PreTrainedModel,
    flags: Flags,
    tokenizer: PreTrainedTokenizerFast,
    as_adapter: bool,
) -> None:
    """Writes a language model's `final/`."""
    if as_adapter and (name := beyond_peft(model, checkpoint.fields)):
        warn(f"peft's format cannot hold {name} beside the adapters, so the result is a merged model.")
        as_adapter = False
    if as_adapter:
        save_adapter(folder, checkpoint, model, flags)
        if flags.rope_scaling:
            warn("an adapter cannot hold --rope_scaling. Give it to the base when you load that, or merge the two.")
    else:
        save_model(folder, checkpoint, model, flags, flags.compute_dtype)
    save_tokenizer(folder, tokenizer, flags)
