"""The run folder: its name, its lock, and the record of settings that decides whether a run may go on."""

import dataclasses
import fcntl
import importlib.metadata
import re
import shlex
import shutil
import sys
import uuid
from pathlib import Path
from typing import IO, Any

from common import ranks
from common.console import warn
from common.errors import UserError
from common.files import check_format, digest, read_json, write_file, write_json
from common.flags import Flags, RunFlags

FORMAT_VERSION = 1
LIBRARIES = ("torch", "transformers", "accelerate", "bitsandbytes", "deepspeed", "lightning", "tokenizers")
OURS = (
    "checkpoint-*",
    "final",
    "metrics.jsonl",
    "metrics.csv",
    "curves.png",
    "completed",
    "hparams.json",
    "lora_config.json",
)
# These change speed, memory or reporting, never the result.
FREE = {field.name for field in dataclasses.fields(RunFlags)} | {
    "cache_dir", "micro_batch_size", "gradient_checkpointing", "trust_remote_code",
}  # fmt: skip
# These are compared by what they lead to: files by their content, the batch by its size, the length by its steps.
RESOLVED = {"model", "data", "eval_data", "chat_template", "global_batch_size", "num_epochs", "max_steps", "dtype"}
SECRET = re.compile(r"(^|_)(token|key|secret|password)$")
SWITCH = re.compile(r"true|false|yes|no|[tfyn01]", re.IGNORECASE)  # as of --lora_key, which is no secret


def without_secrets(name: str, value: Any) -> Any:
    if value and SECRET.search(name.replace("-", "_")) and not SWITCH.fullmatch(str(value)):
        return "***"
    if isinstance(value, str) and re.fullmatch(r"\w+://\S+", value):
        return re.sub(r"(?<=://)[^/@]+@", "***@", value).split("?")[0]
    return value


def settings_of(config: Flags) -> dict[str, Any]:
    return {
        name: without_secrets(name, value) for name, value in {**dataclasses.asdict(config), **config.passed_on}.items()
    }


def training_settings(config: Flags) -> dict[str, Any]:
    return {name: value for name, value in settings_of(config).items() if name not in FREE | config.free_on_resume}


def default_folder(config: Flags, recipe: Path, rows_per_rank: int | None) -> Path:
    names = [recipe.stem, Path(config.model).name, Path(str(config.data)).name.split(".")[0]]
    label = "-".join(re.sub(r"[^\w.-]+", "_", name)[:40] for name in names)
    return Path("runs") / f"{label}-{digest([training_settings(config), rows_per_rank])[:6]}"


def command_line() -> str:
    words = [word for word in sys.argv if not word.startswith("--local_rank")]
    for index, word in enumerate(words):
        name, equals, value = word.partition("=")
        if word.startswith("--"):
            words[index] = name + equals + without_secrets(name, value)
        elif index:
            words[index] = without_secrets(words[index - 1] if words[index - 1].startswith("--") else "", word)
    return shlex.join(["python", *words])


def lock(folder: Path) -> IO[bytes]:
    """Held until the process ends, however it ends."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--output_dir {folder} is a file. Name a folder.")
    if not (folder / "run.json").exists():
        if foreign := [path.name for pattern in OURS for path in folder.glob(pattern)]:
            raise UserError(f"{folder} is not a run folder, but holds {foreign[0]}. Choose another --output_dir.")
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / ".lock").open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"Another process is training in {folder}. Stop it, or choose another --output_dir.") from None
    for partial in folder.glob(".partial-*"):
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink()
    return file


def read_record(folder: Path) -> dict[str, Any] | None:
    if not (folder / "run.json").exists():
        return None
    record = read_json(folder / "run.json")
    if not isinstance(record, dict) or "format_version" not in record:
        raise UserError(f"{folder / 'run.json'} was not written by these recipes. Choose another --output_dir.")
    check_format(record["format_version"], FORMAT_VERSION, folder / "run.json")
    return record


def identity_of(config: Flags, resolved: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in training_settings(config).items() if name not in RESOLVED} | resolved


def refuse_differences(folder: Path, before: dict[str, Any], now: dict[str, Any], config: Flags) -> None:
    # A flag that a later release or an edited recipe adds counts only when it is given.
    names = [name for name in {**before, **now} if name in before or name in config.given or name in config.passed_on]
    if changed := [name for name in names if digest(before.get(name)) != digest(now.get(name))]:
        lines = [f"  {name}: was {before.get(name)}, is now {now.get(name)}" for name in changed]
        raise UserError(
            "\n".join(
                [f"{folder} holds a run with other settings:", *lines, "Restore them, or choose another --output_dir."]
            )
        )


def warn_if_edited(folder: Path, recipe: Path) -> None:
    copy = folder / "src" / recipe.name
    if not copy.exists() or copy.read_bytes() != recipe.read_bytes():
        warn(
            f"{recipe.name} is not the recipe that this run began with, which is in {copy.parent}. "
            "If the change affects training, give it another --output_dir."
        )


def write_record(
    folder: Path, config: Flags, recipe: Path, before: dict[str, Any] | None, facts: dict[str, Any]
) -> dict[str, Any]:
    record = {
        "format_version": FORMAT_VERSION,
        "id": before["id"] if before else uuid.uuid4().hex[:16],
        "recipe": recipe.stem,
        "command": command_line(),
        "settings": settings_of(config),
        "world_size": ranks.world_size(),
        "versions": {"python": sys.version.split()[0]} | {name: importlib.metadata.version(name) for name in LIBRARIES},
        **facts,
    }
    write_json(folder / "run.json", record)
    copy, source = folder / "src" / recipe.name, recipe.read_bytes()
    copy.parent.mkdir(exist_ok=True)
    if copy.exists() and copy.read_bytes() != source:  # edited between two starts: keep both
        copy = copy.with_stem(f"{copy.stem}-{digest(source)[:6]}")
    write_file(copy, source)
    return record


def write_model_card(folder: Path, record: dict[str, Any], result: str) -> None:
    settings = record["settings"]
    header = "" if Path(settings["model"]).exists() else f"---\nbase_model: {settings['model']}\n---\n\n"
    (folder / "README.md").write_text(
        f"{header}# {record['recipe']} on {Path(settings['model']).name}\n\n"
        f"Trained from `{settings['model']}` on `{settings['data']}` with llm-recipes: {result}\n\n"
        f"The command, on {record['world_size']} ranks:\n\n```bash\n{record['command']}\n```\n\n"
        + ", ".join(f"{name} {version}" for name, version in record["versions"].items())
        + "\n",
        encoding="utf-8",
        errors="backslashreplace",
    )


def finished_run(name: str) -> tuple[Path, dict[str, Any]]:
    """The folder and the record of a run that a tool was given, by its own path or that of its `final/`."""
    folder = Path(name).expanduser()
    folder = folder.parent if folder.name == "final" else folder
    if not name or (record := read_record(folder)) is None:
        raise UserError(f"'{name}' is not a run folder. Give RUN= a folder with run.json, such as one under runs/.")
    if not (folder / "final").exists():
        raise UserError(f"{folder} has no final/ yet. Finish the run first, with: {record['command']}")
    return folder, record
