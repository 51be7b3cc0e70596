"""Finds what a user names as a result: a run, finished or not, a checkpoint, an exported folder, or a peft adapter."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from common.checkpoint.resume import MANIFEST, checkpoint_folders, damaged_file, weights_of_step
from common.console import say, warn
from common.data.tokenizer import has_tokenizer, open_tokenizer
from common.errors import UserError
from common.files import read_json
from common.flags import Flags
from common.hub import is_same_model, model_folder, pin_revision, transformers_config
from common.run.model_card import EXPORT_RECORD
from common.run.record import MODEL, read_record

HUB_FILES = ["adapter_*", "*.json", "*.jinja", "*.model", "model*.safetensors", "pytorch_model*.bin"]


@dataclass
class ResultFiles:
    """A result's folder, what is recorded about it, and the flags with which it is used."""

    folder: Path
    record: dict[str, Any]  # empty for a stranger's
    flags: Flags  # their `model` is the base; a whole model is its own

    @property
    def is_checkpoint(self) -> bool:
        return (self.folder / MANIFEST).exists()

    @property
    def is_adapter(self) -> bool:
        return (self.folder / "adapter_config.json").exists()

    @property
    def is_draft(self) -> bool:
        return "draft" in self.record.get("identity", {})

    def tokens_and_template(self) -> tuple[list[str], Any]:
        """Returns the tokens that it adds to its base's, and its chat template if that is known."""
        if not (self.is_adapter and has_tokenizer(str(self.folder))):
            layers = self.record.get("layers") or {}
            return layers.get("tokens", []), layers.get("chat_template")
        base_folder = model_folder(self.flags.model)
        config = transformers_config(self.flags) if (base_folder / "config.json").exists() else None
        own = open_tokenizer(self.folder, self.flags.trust_remote_code, config)
        vocabulary = own.get_vocab()
        added = vocabulary.keys() - open_tokenizer(base_folder, self.flags.trust_remote_code).get_vocab().keys()
        return sorted(added, key=vocabulary.__getitem__), own.chat_template


def locate(name: str, exact: bool = False) -> Path:
    """Returns the folder with the weights. `exact` prefers a run's fp32 checkpoint to its merged `final/`."""
    folder = Path(name).expanduser()
    if not folder.exists() and re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", name) and not folder.parent.exists():
        try:
            folder = Path(snapshot_download(name, allow_patterns=HUB_FILES))
        except Exception as error:  # the hub client has no common base for its errors
            raise UserError(f"{name} is no folder, and the hub says: {str(error).splitlines()[0][:200]}") from None
    if folder.is_symlink() or folder.name in ("", ".."):
        folder = folder.resolve()
    if folder.name == "final" and (folder.parent / "run.json").exists():
        folder = folder.parent
    if name and (folder / "run.json").exists():
        return _result_of_run(folder, exact)
    if name and any((folder / file).exists() for file in (MANIFEST, "adapter_config.json", "config.json")):
        return folder
    raise UserError(f"'{name}' is not a run folder, a checkpoint, an adapter or a model. Name one, such as runs/NAME.")


def _result_of_run(run_folder: Path, exact: bool) -> Path:
    final = run_folder / "final"
    checkpoints = checkpoint_folders(run_folder)
    if not final.exists():
        if not checkpoints:
            raise UserError(f"{run_folder} has no checkpoint yet. Wait for the first, or lower --save_steps.")
        say(f"{run_folder} is not finished, so this is its newest checkpoint, of step {max(checkpoints)}.")
        return checkpoints[max(checkpoints)]
    if not exact or (final / "adapter_config.json").exists() or is_stock(record_of(final)):
        return final
    weights = weights_of_step(run_folder, final_step(run_folder) or 0)
    return weights if weights.exists() else final


def final_step(run_folder: Path) -> int | None:
    """Returns the step of a finished run's `final/`."""
    mark = run_folder / "completed"
    text = mark.read_text().strip() if mark.exists() else ""
    return int(text) if text.isdigit() else None


def is_stock(record: dict[str, Any]) -> bool:
    """Whether a `StockLM` was trained, whose checkpoints only its own recipe can read."""
    return bool((record.get("layers") or {}).get("stock"))


def record_of(folder: Path) -> dict[str, Any]:
    """Returns what a result says of itself, with the record of its run while it lies in that."""
    own = read_json(folder / EXPORT_RECORD) if (folder / EXPORT_RECORD).exists() else {}
    own.pop("id", None)  # only a run has one, and it is trusted more than a folder that may be a download
    folder = folder.resolve()
    if not ((folder / MANIFEST).exists() or re.fullmatch(r"final(-\d+)?_*", folder.name)):
        return own
    run = next(filter(None, map(read_record, folder.parents[:2])), None)
    if not run or (own and own.get("run_id") != run["id"]):
        return own
    settings = {name: value for name, value in run["settings"].items() if name not in run.get("own_flags", ())}
    if not own and folder.name.startswith("final-"):  # the run's command is now that of a longer one
        del run["command"]
    card = {key: own[key] for key in ("outcome", "command", "config_file", "world_size", "versions") if key in own}
    return run | card | {"settings": settings}


def base_of(record: dict[str, Any], folder: Path, flags: Flags) -> str:
    """Returns where the base model is, and checks that it has not changed."""
    config = folder / "adapter_config.json"
    stated = read_json(config) if config.exists() else {}
    fingerprint = record.get("identity", {}).get(MODEL)
    base = (
        stated.get("base_model_name_or_path") or record.get("model_folder") or record.get("settings", {}).get("model")
    )
    if fingerprint and "id" not in record and not Path(base).is_absolute():  # such a record names no local path
        base = known_place(flags, fingerprint) or base
    if not base:
        raise UserError(f"{folder} does not name its base model. Give it with --model, or leave out --base.")
    if not Path(base).expanduser().is_dir():
        pin_revision(base, record.get("model_commit") or stated.get("revision"))
    if fingerprint and not flags.dry_run and not is_same_model(base, fingerprint, flags.cache):
        raise UserError(
            f"{base} has changed since this run. To use it all the same, give it as --model (MODEL= in make)."
        )
    return str(base)


def known_place(flags: Flags, fingerprint: str) -> str | None:
    """Returns the folder in which this machine has last seen a base model."""
    notes = [cache / "bases" / fingerprint for cache in (flags.cache, Flags().cache)]
    return next((note.read_text() for note in notes if note.exists()), None)


def find_result(name: str, exact: bool = False, **given: Any) -> ResultFiles:
    """Opens no weights. `given` are flags that win over the recorded ones, such as `model`."""
    folder = locate(name, exact)
    record = record_of(folder)
    if (folder / MANIFEST).exists():
        _check_checkpoint(folder, record)
    elif not record and (folder / "README.md").exists() and b"[llm-recipes]" in (folder / "README.md").read_bytes():
        warn(f"{name} has left its run folder, which holds its system prompt and its bits. Name that, or its export.")

    settings = record.get("settings", {})
    carried = Flags().names_with("in_result") + (["trust_remote_code", "cache_dir"] if "id" in record else [])
    given = {key: value for key, value in given.items() if value is not None}
    flags = Flags(**{key: settings[key] for key in carried if key in settings} | given)
    if record:
        flags.found.layer_rules = record.get("layer_rules", 1)

    result = ResultFiles(folder, record, flags)
    if result.is_draft and record.get("target"):
        flags.model = given.get("model") or record["target"]
    elif result.is_checkpoint or result.is_adapter or result.is_draft:
        flags.model = given.get("model") or base_of(record, folder, flags)
    else:
        flags.model = str(folder)
        if "model" in given:  # as its base
            record |= {"model_folder": given["model"], "identity": {}}
    return result


def _check_checkpoint(folder: Path, record: dict[str, Any]) -> None:
    if damaged := damaged_file(folder):
        raise UserError(f"{folder} has a damaged {damaged}. Restore that file, or name another checkpoint.")
    if not record:
        raise UserError(f"{folder} lacks the run.json beside it. Restore that file, or name another checkpoint.")
    if is_stock(record):
        raise UserError(f"{folder} is of a stock model, which only its recipe can open. Let the run finish first.")
