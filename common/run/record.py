"""run.json: a run's settings, its identity and the recipe as it ran."""

import importlib.metadata
import shutil
import subprocess
import sys
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from common import VERSION, ranks
from common.errors import UserError
from common.files import check_format, digest, read_json, write_file, write_json
from common.flags import Flags
from common.hub import model_fingerprint
from common.origin import ModelSource
from common.run.migrate import MODEL, migrate_record, sampled_fingerprint
from common.run.settings import as_command, command_line, settings_of

FORMAT_VERSION = 2
# What a run decides at its first start, and every later start keeps.
KEPT = """id date request kept_stock inputs regenerated_with control_tokens samples_all_hub_rows holds_out_by_position
    guesses_files""".split()
DATA = "data, tokenizer and template (fingerprint)"  # its key in a run's identity
START = ("version", "git_commit", "versions", "world_size")  # recorded for each start
LIBRARIES = ("torch", "transformers", "accelerate", "bitsandbytes", "deepspeed", "lightning", "tokenizers")


def read_record(folder: Path) -> dict[str, Any] | None:
    """Returns the content of the folder's run.json, if it has one."""
    if not (folder / "run.json").exists():
        return None
    record = read_json(folder / "run.json")
    if not isinstance(record, dict) or "format_version" not in record:
        raise UserError(f"{folder / 'run.json'} was not written by these recipes. Choose another --output_dir.")
    check_format(record["format_version"], FORMAT_VERSION, folder / "run.json")
    return migrate_record(record, folder) if record["format_version"] == 1 else record


def has_recorded_model(record: Mapping[str, Any], model: ModelSource, cache: Path) -> bool:
    """Whether this model has the fingerprint in a record."""
    recorded = record["identity"][MODEL]
    if recorded == model_fingerprint(model, cache):
        return True
    return bool(record.get("fingerprint_may_be_sampled")) and recorded == sampled_fingerprint(model)


def _git_commit(recipe: Path) -> str | None:
    """Returns the commit of the repository that holds the recipe, if one does."""
    if not shutil.which("git"):
        return None
    command = ["git", "-C", str(recipe.parent), "rev-parse", "--verify", "--quiet", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def write_record(folder: Path, config: Flags, recipe: Path, facts: dict[str, Any]) -> dict[str, Any]:
    """Writes run.json with these `facts`, and a copy of the recipe. Returns the record."""
    gpus = torch.cuda.device_count() if ranks.on_gpu() else 0
    record = {
        "format_version": FORMAT_VERSION,
        "id": uuid.uuid4().hex[:16],
        "recipe": recipe.stem,
        "command": command_line(),
        "config_file": as_command(config.config_file),
        "settings": settings_of(config),
        "world_size": ranks.world_size(),
        "versions": {"python": sys.version.split()[0]} | {name: importlib.metadata.version(name) for name in LIBRARIES},
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "version": VERSION,
        "git_commit": _git_commit(recipe),
        "gpus": [torch.cuda.get_device_name(index) for index in range(gpus)],
        **facts,
    }
    earlier = config.found.record
    this_start = {key: record[key] for key in START} | {"date": record["date"]}
    first_start = [{key: earlier.get(key) for key in (*START, "date")}] if earlier else []
    record["starts"] = [*earlier.get("starts", first_start), this_start]
    record |= {key: value for key, value in config.found.record.items() if key in KEPT}

    copy, source = folder / "src" / recipe.name, recipe.read_bytes()
    if copy.exists() and copy.read_bytes() != source:  # edited between two starts: keep both
        copy = copy.with_stem(f"{copy.stem}-{digest(source)[:6]}")
    copy.parent.mkdir(exist_ok=True)
    write_file(copy, source)
    record["source_file"] = copy.name

    path = folder / "run.json"
    if path.exists() and (version := read_json(path)["format_version"]) < FORMAT_VERSION:
        write_file(folder / f"run.v{version}.json", path.read_bytes())
    write_json(path, record)
    return record


def require_same_input(config: Flags, name: str, fingerprint: str) -> None:
    """Records something that the run learns from, such as a teacher, and stops if the run began with another. Call it
    on every rank, after `folder.start`."""
    if config.found.is_resumed and config.found.record.get("inputs", {}).get(name, fingerprint) != fingerprint:
        raise UserError(f"{name} has changed since this run began. Restore it, or choose another --output_dir.")
    folder = config.found.folder
    if folder and ranks.is_main() and (record := read_record(folder)):
        write_json(folder / "run.json", record | {"inputs": record.get("inputs", {}) | {name: fingerprint}})
