"""Writes `final/`: the trained weights with the tokenizer and template that they were trained with."""

from collections.abc import Callable
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from common.checkpoint.resume import Checkpoint
from common.console import warn
from common.data.tokenizer import save_tokenizer
from common.flags import Flags
from fast_lm.export.adapter import beyond_peft, save_adapter
from fast_lm.export.merged import save_model


def result_writer(
    model: PreTrainedModel, flags: Flags, tokenizer: PreTrainedTokenizerFast, as_adapter: bool
) -> Callable[[Path, Checkpoint], None]:
    """Returns the function that `finish_run` calls to write a language model's `final/`."""

    def write(folder: Path, checkpoint: Checkpoint) -> None:
        if name := as_adapter and beyond_peft(model, checkpoint.fields):
            warn(f"peft's format cannot hold {name} beside the adapters, so the result is a merged model.")
        if as_adapter and not name:
            save_adapter(folder, checkpoint, model, flags)
            if flags.rope_scaling:
                warn("an adapter cannot hold --rope_scaling. Give it to the base when you load that, or merge the two.")
        else:
            save_model(folder, checkpoint, model, flags, flags.compute_dtype)
        save_tokenizer(folder, tokenizer, flags)

    return write
