"""Writes `final/`: the trained weights with the tokenizer and template that they were trained with."""

import shutil
from collections.abc import Callable
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from common.checkpoint.resume import Checkpoint
from common.console import warn
from common.data.tokenizer import open_tokenizer, stop_tokens, tokenizer_fingerprint
from common.export.adapter import beyond_peft, save_adapter
from common.export.merged import save_model
from common.files import read_json, write_json
from common.flags import Flags
from common.weights.hub import model_folder

TOKENIZER_PATTERNS = """tokenizer.json tokenizer_config.json tokenization_*.py special_tokens_map.json added_tokens.json
    vocab.* merges.txt *.model *.tiktoken tekken.json chat_template.* additional_chat_templates
    *processor_config.json""".split()


def save_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerFast, flags: Flags) -> None:
    """Copies the base's tokenizer and processor files, and changes only what the run did: the template, and the tokens
    at which generation stops."""
    source = model_folder(flags.model)
    for path in (path for pattern in TOKENIZER_PATTERNS for path in source.glob(pattern)):
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / path.name)
    base = open_tokenizer(source, flags.trust_remote_code)
    has_own_template, base.chat_template = base.chat_template != tokenizer.chat_template, tokenizer.chat_template
    if has_own_template:
        shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
        (folder / "chat_template.jinja").write_text(tokenizer.get_chat_template(), encoding="utf-8")
        for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
            if path.exists() and "chat_template" in (settings := read_json(path)):
                write_json(path, settings | {"chat_template": tokenizer.get_chat_template()})
    if tokenizer_fingerprint(base) != tokenizer_fingerprint(tokenizer):  # by new tokens, or by an edit
        tokenizer.save_pretrained(folder)

    generation = read_json(path) if (path := source / "generation_config.json").exists() else {}
    stops, stated = stop_tokens(flags.model, tokenizer), generation.get("eos_token_id")
    if set(stops) != set(stated if isinstance(stated, list) else [stated]):
        generation["eos_token_id"] = stops
    write_json(folder / "generation_config.json", generation)


def result_writer(
    model: PreTrainedModel, flags: Flags, tokenizer: PreTrainedTokenizerFast, as_adapter: bool
) -> Callable[[Path, Checkpoint], None]:
    """Returns the function that `finish_run` calls to write a language model's `final/`."""

    def write(folder: Path, checkpoint: Checkpoint) -> None:
        if name := as_adapter and beyond_peft(model):
            warn(f"peft's format cannot hold {name} beside the adapters, so the result is a merged model.")
        if as_adapter and not name:
            save_adapter(folder, checkpoint, model, flags)
        else:
            save_model(folder, checkpoint, model, flags, flags.compute_dtype)
        save_tokenizer(folder, tokenizer, flags)

    return write
