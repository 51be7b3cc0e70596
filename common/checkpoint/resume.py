"""Checkpoints: all that is needed to resume, in one format for every engine and every number of ranks.

A folder holds safetensors files and `checkpoint.json`, which lists each file's checksum and where each tensor lies.
A tensor is named `PARAMETER/FIELD`: `weight` is the fp32 master, and other fields are the optimiser's. Tensors are
whole, except that expert-parallel ranks each write their own run of experts. Nothing is pickled.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from common import ranks
from common.console import Progress, warn
from common.errors import UserError
from common.files import check_format, discard, file_digest, publish, read_json, set_aside, stage, write_json

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
FILE_BYTES = 2**29
KEPT = "@"  # `@TITLE/NAME` is a tensor that a recipe keeps for itself
REFERENCE = "reference"  # the title of the weights as the run began, which no result holds


def _paired(value: Any) -> Any:
    """Turns each dict whose keys are not all text into pairs, since JSON would make text of those keys."""
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        return {"@pairs": [[key, _paired(own)] for key, own in value.items()]}
    if isinstance(value, dict):
        return {key: _paired(own) for key, own in value.items()}
    return [_paired(own) for own in value] if isinstance(value, list | tuple) else value


def _unpaired(value: Any) -> Any:
    if isinstance(value, dict):
        pairs = value.get("@pairs", value.items())
        return {tuple(key) if isinstance(key, list) else key: _unpaired(own) for key, own in pairs}
    return [_unpaired(own) for own in value] if isinstance(value, list) else value


class Checkpoint:
    """Reads one checkpoint folder, a tensor at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_json(folder / MANIFEST)
        self.step: int = self.manifest["step"]
        self.notes: dict[str, Any] = _unpaired(self.manifest["notes"])  # the recipe's own state
        self.fields: dict[str, list[str]] = {}
        self.kept: dict[str, list[str]] = {}
        for key in self.manifest["tensors"]:
            name, field = key.split("/")
            (self.kept if name.startswith(KEPT) else self.fields).setdefault(name.lstrip(KEPT), []).append(field)

    def require(self, names: Iterable[str]) -> None:
        """Stops if a weight that the recipe trains was not saved."""
        if missing := [name for name in names if name not in self.fields]:
            raise UserError(
                f"The recipe now trains {missing[0]}, which {self.folder} does not hold. Restore the recipe from "
                f"{self.folder.parent / 'src'}, or choose another --output_dir."
            )

    def read(self, name: str, field: str = "weight", rows: range | None = None) -> torch.Tensor:
        """Returns a parameter's fp32 master or another field of it. `rows` selects along its first dimension."""
        parts = []
        for first, count, file_name in sorted(self.manifest["tensors"][f"{name}/{field}"]):
            if rows is None or (rows.start < first + count and first < rows.stop):
                with safe_open(self.folder / file_name, "pt") as file:
                    part = file.get_tensor(f"{name}/{field}")
                    parts.append(
                        (part if rows is None else part[max(rows.start - first, 0) : rows.stop - first]).clone()
                    )
        return torch.cat(parts) if len(parts) > 1 else parts[0]


class State(Protocol):
    """An engine's trained weights and optimiser, as tensors that do not depend on how they are split."""

    def own_tensors(self) -> Iterator[tuple[str, int, torch.Tensor]]:
        """Yields (key, first row, tensor) for what this rank writes. All ranks iterate together."""

    def scalars(self) -> dict[str, Any]: ...

    def restore(self, checkpoint: Checkpoint) -> None: ...


def save_checkpoint(folder: Path, step: int, state: State, notes: dict[str, Any], attachments: dict[str, str]) -> None:
    """Writes a checkpoint, which gets its name only when it is complete. Call it on every rank."""
    staging = ranks.on_main(lambda: stage(folder))
    try:
        _write_checkpoint(folder, staging, step, state, notes, attachments)
    except BaseException:  # it would only take up the disk, which may be what has failed
        shutil.rmtree(staging, ignore_errors=True)
        raise


def _write_checkpoint(
    folder: Path, staging: Path, step: int, state: State, notes: dict[str, Any], attachments: dict[str, str]
) -> None:
    places: list[tuple[str, list[Any]]] = []
    files: dict[str, str] = {}
    pending: dict[str, torch.Tensor] = {}
    size, broken = 0, []

    def file_name() -> str:
        return f"rank{ranks.rank()}-{len(files)}.safetensors"

    def flush() -> None:
        name = file_name()
        save_file(pending, staging / name)
        files[name] = file_digest(staging / name)
        pending.clear()
        progress.advance()

    with Progress("saving", None, "files") as progress:
        for key, first, tensor in state.own_tensors():
            if not tensor.isfinite().all():
                broken.append(key)
            pending[key] = tensor.detach().cpu().contiguous()
            places.append((key, [first, len(tensor) if tensor.dim() else 1, file_name()]))
            size += tensor.nbytes
            if size >= FILE_BYTES:
                flush()
                size = 0
        if pending:
            flush()
    written = ranks.all_gather((places, files, broken))
    scalars = state.scalars()

    def finish() -> None:
        manifest: dict[str, Any] = {"format_version": FORMAT_VERSION, "step": step, "scalars": scalars}
        manifest["notes"] = _paired(notes)
        manifest |= {"files": {}, "tensors": {}}
        for rank_places, rank_files, rank_broken in written:
            if rank_broken:
                raise UserError(
                    f"Step {step} left {rank_broken[0]} not finite; nothing was saved. Lower --learning_rate. "
                    f"{rewind_advice(folder.parent)}"
                )
            manifest["files"] |= rank_files
            for key, place in rank_places:
                manifest["tensors"].setdefault(key, []).append(place)
        for name, text in attachments.items():
            (staging / name).write_text(text)
            manifest["files"][name] = file_digest(staging / name)
        write_json(staging / MANIFEST, manifest)
        publish(folder)

    ranks.on_main(finish)


def checkpoint_folders(run_folder: Path) -> dict[int, Path]:
    """Returns a run's checkpoints by step, oldest first."""
    named = {re.fullmatch(r"checkpoint-(\d+)", path.name): path for path in run_folder.glob("checkpoint-*")}
    return dict(sorted((int(match[1]), path) for match, path in named.items() if match and path.is_dir()))


def weights_of_step(run_folder: Path, step: int) -> Path:
    """Returns the folder with the weights of a result: a checkpoint, unless the recipe changed them after it."""
    changed = run_folder / f"weights-{step}"
    return changed if changed.exists() else run_folder / f"checkpoint-{step}"


def damaged_file(folder: Path) -> str | None:
    """Names a checkpoint's file that is not as it was written. A file that cannot be read just now is an error."""
    try:
        present = set(os.listdir(folder))
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes()) if MANIFEST in present else {}
            version, files = manifest["format_version"], dict(manifest["files"])
        except (KeyError, TypeError, ValueError):
            return MANIFEST
        check_format(version, FORMAT_VERSION, folder)
        return next((name for name in files if name not in present or file_digest(folder / name) != files[name]), None)
    except OSError as error:
        raise UserError(f"Cannot read {folder} ({error}). Nothing was changed; run the same command again.") from None


def find_complete(run_folder: Path, trusted: Path | None = None) -> tuple[Path | None, dict[Path, str]]:
    """Returns the newest checkpoint whose checksums hold, and the damaged file of each newer one. A `trusted` one has
    just been checked."""
    damaged: dict[Path, str] = {}
    for folder in reversed(checkpoint_folders(run_folder).values()):
        name = None if folder == trusted else damaged_file(folder)
        if name is None:
            return folder, damaged
        damaged[folder] = name
    return None, damaged


def set_aside_damaged(run_folder: Path, trusted: Path | None = None) -> Path | None:
    """As `find_complete`, but it renames and reports the damaged checkpoints."""
    complete, damaged = find_complete(run_folder, trusted)
    for folder, name in damaged.items():
        moved = set_aside(folder, f"damaged-{folder.name}")
        warn(f"{folder} is damaged ({name}). It is now {moved.name}; resuming from the state before it.")
    return complete


def rewind_advice(run_folder: Path, before: int | None = None) -> str:
    """Returns how to resume with other settings, from the newest checkpoint or from one `before` a step."""
    if not (steps := [step for step in checkpoint_folders(run_folder) if before is None or step < before]):
        return ""
    return (
        f"To resume with changed settings, add: --output_dir {shlex.quote(str(run_folder))} --rewind_to {steps[-1]} "
        f"(there are checkpoints of the steps {steps})."
    )


def prune(run_folder: Path, keep: int, protected: int | None) -> None:
    """Deletes all but the newest `keep` checkpoints, that of step `protected`, and any that a user put files into."""
    for step, folder in list(checkpoint_folders(run_folder).items())[:-keep]:
        with contextlib.suppress(UserError, OSError):  # without a manifest, nothing says which files are ours
            ours = {MANIFEST, *read_json(folder / MANIFEST)["files"]}
            if step != protected and {path.name for path in folder.iterdir()} <= ours:
                discard(folder)
