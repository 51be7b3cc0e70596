"""run.json: a run's settings, its identity and the recipe as it ran."""

import importlib.metadata
import shutil
import subprocess
import sys
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from common import VERSION, ranks
from common.errors import UserError
from common.files import check_format, digest, read_json, write_file, write_json
from common.flags import Flags
from common.run.identity import as_command, command_line, settings_of

FORMAT_VERSION = 1
MODEL = "model (fingerprint)"  # its key in a run's identity
LIBRARIES = ("torch", "transformers", "accelerate", "bitsandbytes", "deepspeed", "lightning", "tokenizers")


def read_record(folder: Path) -> dict[str, Any] | None:
    """Returns the content of the folder's run.json, if it has one."""
    if not (folder / "run.json").exists():
        return None
    record = read_json(folder / "run.json")
    if not isinstance(record, dict) or "format_version" not in record:
        raise UserError(f"{folder / 'run.json'} was not written by these recipes. Choose another --output_dir.")
    check_format(record["format_version"], FORMAT_VERSION, folder / "run.json")
    return record


def first_fingerprint(record: dict[str, Any] | None) -> str | None:
    """Returns the fingerprint that a stored run's model had when it began, under which its caches are kept."""
    return (record.get("first_fingerprint") or record["identity"][MODEL]) if record else None


def _git_commit(recipe: Path) -> str | None:
    """Returns the commit of the repository that holds the recipe, if one does."""
    if not shutil.which("git"):
        return None
    command = ["git", "-C", str(recipe.parent), "rev-parse", "--verify", "--quiet", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def write_record(
    folder: Path, config: Flags, recipe: Path, before: dict[str, Any] | None, facts: dict[str, Any]
) -> dict[str, Any]:
    """Writes run.json and a copy of the recipe, and returns the record. `before` is that of an earlier start."""
    record = {
        "format_version": FORMAT_VERSION,
        "id": before["id"] if before else uuid.uuid4().hex[:16],
        "recipe": recipe.stem,
        "command": command_line(),
        "settings": settings_of(config),
        "world_size": ranks.world_size(),
        "versions": {"python": sys.version.split()[0]} | {name: importlib.metadata.version(name) for name in LIBRARIES},
        "date": (before or {}).get("date") or datetime.now(UTC).isoformat(timespec="seconds"),
        "version": VERSION,
        "git_commit": _git_commit(recipe),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count() * ranks.on_gpu())],
        "data_commits": config.found.data_commits,
        "config_file": as_command(config.found.from_file),
        **facts,
    }
    if before:  # `default_folder` finds the run by them
        record["first_settings"] = before.get("first_settings") or before["settings"]
    record["is_older"] = before.get("is_older", True) if before else False  # whether an earlier release began it
    write_json(folder / "run.json", record)
    copy, source = folder / "src" / recipe.name, recipe.read_bytes()
    copy.parent.mkdir(exist_ok=True)
    if copy.exists() and copy.read_bytes() != source:  # edited between two starts: keep both
        copy = copy.with_stem(f"{copy.stem}-{digest(source)[:6]}")
    write_file(copy, source)
    return record
