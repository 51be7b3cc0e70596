"""Writes `final/`: the trained weights with the tokenizer and template that they were trained with."""

from collections.abc import Callable
from pathlib import Path

from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerFast

from common.checkpoint.resume import Checkpoint
from common.data.tokenizer import stop_tokens
from common.export.adapter import save_adapter
from common.export.merged import save_model
from common.flags import Flags
from common.weights.hub import model_folder


def save_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerFast, flags: Flags) -> None:
    """Writes the tokenizer, and a generation config that stops at the token which ends an answer in its template."""
    tokenizer.save_pretrained(folder)
    source = model_folder(flags.model)
    generation = (
        GenerationConfig.from_pretrained(source) if (source / "generation_config.json").exists() else GenerationConfig()
    )
    generation.eos_token_id = stop_tokens(flags.model, tokenizer)
    generation.to_json_file(folder / "generation_config.json")


def result_writer(
    model: PreTrainedModel, flags: Flags, tokenizer: PreTrainedTokenizerFast, as_adapter: bool
) -> Callable[[Path, Checkpoint], None]:
    """Returns the function that `finish_run` calls to write a language model's `final/`."""

    def write(folder: Path, checkpoint: Checkpoint) -> None:
        if as_adapter:
            save_adapter(folder, checkpoint, model, flags)
        else:
            save_model(folder, checkpoint, model, flags, flags.compute_dtype)
        save_tokenizer(folder, tokenizer, flags)

    return write
