"""What a run starts from, other than its base model: an earlier adapter or draft, and that one's prompt."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.console import quiet, say, warn
from common.errors import UserError
from common.files import file_digest
from common.flags import Flags
from common.run.model_card import public_name
from common.run.result import ResultFiles, find_result, locate, record_of


@dataclass
class FirstStage:
    """What --init_adapter holds. A run that has a checkpoint has no `files`, and its record's `layers` instead."""

    tokens: list[str]
    chat_template: Any
    files: ResultFiles | None = None
    layers: Any = None


def files_digest(folder: Path) -> list[str]:
    """Returns the checksums of an adapter, of a checkpoint's list of checksums, or of a draft."""
    patterns = ("adapter_*", "checkpoint.json", "*.safetensors", "*.bin")
    files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])
    return [file_digest(path) for path in files]


def starts_from(config: Flags, name: str) -> Path | None:
    """Returns the folder of the weights that `name` gives a new run; None if the run has a whole checkpoint instead.
    It warns if they are not those that the run began from."""
    found = config.found
    began_from = found.record.get("first_stage") if found.record else None
    folder = None
    if found.is_resumed:
        found.origin = now = began_from
        with contextlib.suppress(UserError, OSError), quiet():  # it may be gone
            now = files_digest(locate(name, exact=True))
        fix = "To use it as it is now, give another --output_dir."
    else:
        folder = locate(name, exact=True)
        found.origin = now = files_digest(folder)
        fix = "The run has no whole checkpoint, so it starts again from what is there now."
    if began_from and now != began_from:
        warn(f"{name} has changed since this run began from it. {fix}")
    return folder


def require_same_input(config: Flags, name: str, fingerprint: str) -> None:
    """Notes something that the run learns from, such as a teacher, and stops if its checkpoint has seen another."""
    if config.found.inputs.setdefault(name, fingerprint) != fingerprint:
        raise UserError(f"{name} has changed since this run began. Restore it, or choose another --output_dir.")


def inherit_prompt(flags: Flags, earlier: dict[str, Any]) -> None:
    """Has a run write its chats as the result that it builds on did, unless its flags say otherwise."""
    for name in sorted({"system_prompt", "chat_template_kwargs", "rope_scaling"} - flags.given):
        if earlier.get(name) and earlier[name] != getattr(flags, name):
            setattr(flags, name, earlier[name])
            say(f"Keeping the earlier --{name}. To drop it, give --{name} ''.")


def settle_origin(config: Flags) -> None:
    """Reads --init_adapter, and takes over the prompt of that or of a --model that is one of our results."""
    if config.init_adapter:
        earlier = _read_first_stage(config, config.init_adapter)
    else:
        earlier = record_of(Path(config.model).expanduser()).get("settings", {})
    if earlier and config.found.record:  # a stored run keeps the prompt that it has
        earlier = config.found.record["settings"]
    inherit_prompt(config, earlier)


def _read_first_stage(config: Flags, name: str) -> dict[str, Any]:
    """Gives the config its `FirstStage`, and by default that one's base model. Returns that stage's settings."""
    model = config.model if "model" in config.given else None
    stored = config.found.record or {}
    folder = starts_from(config, name)
    if folder is None and stored.get("layers"):
        config.model = model or stored["settings"]["model"]
        layers = stored["layers"]
        config.found.first_stage = FirstStage(layers["tokens"], layers["chat_template"], layers=layers)
        return stored["settings"]

    given: dict[str, Any] = {"trust_remote_code": config.trust_remote_code or None, "cache_dir": config.cache_dir}
    files = find_result(str(folder or name), model=model, dry_run=config.dry_run, **given)
    if files.is_draft or not (files.is_adapter or files.is_checkpoint):
        raise UserError(f"{name} has no adapter. To train a whole model further, give it as --model.")
    earlier = files.record.get("settings", {}).get("model", model)
    if model and public_name(earlier) != public_name(model):
        warn(
            f"{name} was trained from {earlier}, and this run puts it on {model}. Without --model, it takes the former."
        )
    config.model = files.flags.model
    config.found.first_stage = FirstStage(*files.tokens_and_template(), files)
    return vars(files.flags)
