"""Finds what a user names as a result: a run, finished or not, a checkpoint, an exported folder, or a peft adapter."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from common.checkpoint.resume import MANIFEST, checkpoint_folders, damaged_file, weights_of_step
from common.console import say, warn
from common.data.tokenizer import EXPORT_RECORD, add_tokens, has_tokenizer, open_tokenizer
from common.errors import UserError
from common.files import read_json
from common.flags import Flags
from common.hub import model_folder, transformers_config
from common.origin import ModelSource
from common.run.migrate import migrate_card
from common.run.record import MODEL, has_recorded_model, read_record

HUB_FILES = ["adapter_*", "*.json", "*.jinja", "*.model", "model*.safetensors", "pytorch_model*.bin"]


@dataclass
class ResultFiles:
    """A result's folder, what is recorded about it, and the flags with which it is used."""

    folder: Path
    record: dict[str, Any]  # empty for a stranger's
    flags: Flags  # their `base` is the base model; a full model is its own
    is_in_run: bool = False  # whether `record` is that of a run on this machine, and not of a download

    @property
    def is_checkpoint(self) -> bool:
        return (self.folder / MANIFEST).exists()

    @property
    def is_adapter(self) -> bool:
        return (self.folder / "adapter_config.json").exists()

    @property
    def run_folder(self) -> Path | None:
        """The folder of its run, if it lies in that."""
        parents = self.folder.resolve().parents[:2] if self.is_in_run else ()
        return next((folder for folder in parents if (folder / "run.json").exists()), None)

    @property
    def is_draft(self) -> bool:
        return "draft" in self.record.get("identity", {})

    @cached_property
    def tokens_and_template(self) -> tuple[list[str], Any]:
        """The tokens that it adds to its base's, and its chat template if that is known."""
        if not (self.is_adapter and has_tokenizer(self.folder)):
            layers = self.record.get("layers") or {}
            return layers.get("tokens", []), layers.get("chat_template")
        base_folder = model_folder(self.flags.base)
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
    marks = (MANIFEST, "adapter_config.json", "config.json", EXPORT_RECORD)
    if name and any((folder / file).exists() for file in marks):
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


def is_tuned_model(name: str) -> bool:
    """Whether this is a run, a checkpoint or an adapter, and not a model that transformers can load."""
    return any((Path(name).expanduser() / file).exists() for file in ("run.json", MANIFEST, "adapter_config.json"))


def final_step(run_folder: Path) -> int | None:
    """Returns the step of a finished run's `final/`."""
    mark = run_folder / "completed"
    text = mark.read_text().strip() if mark.exists() else ""
    return int(text) if text.isdigit() else None


def is_stock(record: dict[str, Any]) -> bool:
    """Whether stock modules were trained, whose checkpoints only their own recipe can read. An MTP head is one."""
    return bool((record.get("layers") or {}).get("stock")) or "mtp" in record.get("identity", {})


def is_own_module(record: dict[str, Any]) -> bool:
    return "own_module" in (record.get("layers") or {})


def card_of(folder: Path) -> dict[str, Any]:
    """Returns what a result says of itself."""
    return migrate_card(read_json(folder / EXPORT_RECORD)) if (folder / EXPORT_RECORD).exists() else {}


def run_record_of(folder: Path) -> dict[str, Any] | None:
    """Returns the record of the run in whose folder a checkpoint or a `final/` lies, if it is that run's."""
    folder = folder.resolve()
    if not ((folder / MANIFEST).exists() or re.fullmatch(r"final(-\d+)?_*", folder.name)):
        return None
    run = next(filter(None, map(read_record, folder.parents[:2])), None)  # it may have been set aside by a rewind
    card = card_of(folder)
    is_another_runs = run and card and card.get("run_id") != run["id"]
    return None if is_another_runs else run


def record_of(folder: Path) -> dict[str, Any]:
    """Returns all that is recorded about a result."""
    card, run = card_of(folder), run_record_of(folder)
    if run is None:
        return card
    if not card and folder.resolve().name.startswith("final-"):  # the run's command is now that of a longer one
        del run["command"]
    # The run may have been extended since, and the card describes these weights.
    return run | {
        key: card[key] for key in ("outcome", "command", "config_file", "world_size", "versions") if key in card
    }


def base_of(result: ResultFiles) -> ModelSource:
    """Returns where a result's base model is, and checks that it has not changed."""
    record, flags = result.record, result.flags
    stated = read_json(result.folder / "adapter_config.json") if result.is_adapter else {}
    fingerprint = record.get("identity", {}).get(MODEL)
    name = stated.get("base_model_name_or_path") or record.get("settings", {}).get("model")
    if record.get("model_folder") and not (stated and Path(name).is_absolute()):  # a result has only its last name
        name = record["model_folder"]
    if not name:
        raise UserError(f"{result.folder} does not name its base model. Give it with --model, or leave out --base.")
    if fingerprint and not result.is_in_run and not Path(name).is_absolute():  # a card names no local path
        name = known_place(flags, fingerprint) or name
    is_local = Path(name).expanduser().is_dir()
    base = ModelSource(name, None if is_local else record.get("model_commit") or stated.get("revision"))
    if fingerprint and not flags.dry_run and not has_recorded_model(record, base, flags.cache):
        raise UserError(
            f"{name} has changed since this run. To use it all the same, give it as --model (MODEL= in make)."
        )
    return base


def known_place(flags: Flags, fingerprint: str) -> str | None:
    """Returns the folder in which this machine has last seen a base model."""
    notes = [cache / "bases" / fingerprint for cache in (flags.cache, Flags().cache)]
    return next((note.read_text() for note in notes if note.exists()), None)


def find_result(name: str, exact: bool = False, **given: Any) -> ResultFiles:
    """Opens no weights. `given` are flags that win over the recorded ones, such as `model`."""
    folder = locate(name, exact)
    record = record_of(folder)
    if is_own_module(record):
        raise UserError(f"{name} holds a recipe's own module, which only that recipe's code can run. Load it there.")
    if (folder / MANIFEST).exists():
        _check_checkpoint(folder, record)
    elif not record and (folder / "README.md").exists() and b"[llm-recipes]" in (folder / "README.md").read_bytes():
        warn(f"{name} has left its run folder, which holds its system prompt and its bits. Name that, or its export.")

    is_in_run = run_record_of(folder) is not None
    carried = Flags().names_with("in_result")
    if is_in_run:
        carried.append("cache_dir")
    if "dtype" in record.get("chosen", ()):  # then it follows this machine's hardware
        carried.remove("dtype")
    settings = {name: value for name, value in record.get("settings", {}).items() if name in carried}
    given = {name: value for name, value in given.items() if value is not None}
    flags = Flags(**settings | given)
    vars(flags)["window_length"] = record.get("window_length", flags.window_length)
    result = ResultFiles(folder, record, flags, is_in_run)

    if not (result.is_checkpoint or result.is_adapter or result.is_draft):
        base = ModelSource(str(folder))
        if "model" in given:  # as the base that it was tuned from
            record |= {"model_folder": given["model"], "identity": {}}
    elif "model" in given:
        base = ModelSource(given["model"], flags.revision)
    elif record.get("target"):
        base = ModelSource(record["target"])
    else:
        base = base_of(result)
    flags.model = base.name
    flags.found = replace(flags.found, base=base, kept_stock=tuple(record.get("kept_stock", ())))
    if not result.is_draft:
        flags.found = replace(flags.found, added_tokens=new_token_ids(flags, result.tokens_and_template[0]))
    return result


def new_token_ids(flags: Flags, tokens: list[str]) -> dict[int, list[int]]:
    """Returns the id that each of these tokens gets in the base's tokenizer, with the ids that used to spell it."""
    if not tokens or not has_tokenizer(model_folder(flags.base)):
        return {}
    return add_tokens(open_tokenizer(model_folder(flags.base), flags.trust_remote_code), tokens, control=[])


def _check_checkpoint(folder: Path, record: dict[str, Any]) -> None:
    if damaged := damaged_file(folder):
        raise UserError(f"{folder} has a damaged {damaged}. Restore that file, or name another checkpoint.")
    if not record:
        raise UserError(f"{folder} lacks the run.json beside it. Restore that file, or name another checkpoint.")
    if is_stock(record):
        raise UserError(f"Only its own recipe can open {folder}. Let the run finish, and name its final/.")
