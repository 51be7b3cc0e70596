"""Files and folders that appear under their name only when they are complete."""

import contextlib
import dataclasses
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from common.errors import UserError


def digest(value: Any) -> str:
    """Returns a short hash of anything that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def hashed_fields(instance: Any, released: str) -> dict[str, Any]:
    """Returns a data class's fields for a digest: the `released` ones always, and later ones only when they differ
    from their default. So a new field leaves the keys of stored caches and runs as they are."""
    names = released.split()
    fields = [f.name for f in dataclasses.fields(instance) if f.name in names or getattr(instance, f.name) != f.default]
    return {name: getattr(instance, name) for name in fields}


def file_digest(path: Path) -> str:
    hasher = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            hasher.update(block)
    return hasher.hexdigest()


def sync(path: Path) -> None:
    """Waits until a file or a folder's listing is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file(path: Path, content: bytes, durable: bool = True) -> None:
    """Replaces a file in one step. A `durable` one also outlasts a power failure."""
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        partial.write_bytes(content)
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_file(path, (json.dumps(value, indent=2, default=str) + "\n").encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Repair or restore the file.") from None


def check_format(found: object, known: int, path: Path) -> None:
    """Refuses a format version that is newer than `known`. Every older one must stay readable."""
    if not isinstance(found, int) or not 1 <= found <= known:
        raise UserError(f"{path} has format version {found}; this release reads up to {known}. Upgrade llm-recipes.")


def check_output(path: Path, inputs: list[Path]) -> None:
    """Stops unless --output can be written, and would replace none of the `inputs`. Call it before the work."""
    if path.is_dir():
        raise UserError(f"--output {path} is a folder. Name a file.")
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise UserError(f"--output {path} is one of this command's inputs, and would be lost. Name another file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"--output {path} lies in a folder that cannot be written. Name another file.")


def free_bytes(folder: Path) -> int:
    """Returns the free space of the disk that holds a folder, or will hold it."""
    folder = folder.absolute()
    return shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free


def bytes_in(paths: Iterable[Path]) -> int:
    """Returns the size of all the files under these folders."""
    return sum(file.stat().st_size for path in paths for file in path.rglob("*") if file.is_file())


def staging_path(folder: Path) -> Path:
    return folder.with_name(f".partial-{folder.name}")


def stage(folder: Path) -> Path:
    """Returns an empty hidden folder, to fill and then `publish` as `folder`."""
    staging = staging_path(folder)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    return staging


def publish(folder: Path) -> None:
    """Gives the staged folder its real name, once all its files are on the disk."""
    staging = staging_path(folder)
    mode = staging.stat().st_mode & 0o666  # as the umask allows; safetensors writes for the owner alone
    for path in [*staging.rglob("*"), staging]:
        if path.is_file():
            with contextlib.suppress(OSError):  # a file system without modes
                path.chmod(mode)
        sync(path)
    staging.rename(folder)
    sync(folder.parent)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill, which is published as `folder`, or removed after an error."""
    staging = stage(folder)
    try:
        yield staging
        publish(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def discard(folder: Path) -> None:
    """Deletes a folder. It is renamed first, so that a kill never leaves half of it under the real name."""
    staging = staging_path(folder)
    shutil.rmtree(staging, ignore_errors=True)
    folder.rename(staging)
    shutil.rmtree(staging)


def set_aside(path: Path, name: str) -> Path:
    """Renames `path` without overwriting anything."""
    target = path.with_name(name)
    while target.exists():
        target = target.with_name(target.name + "_")
    return path.rename(target)
