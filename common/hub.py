"""Where a model's files are, and its config. A folder is used as it is, with no network."""

import contextlib
import functools
import hashlib
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash
import yaml
from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from common.console import Progress, gib
from common.errors import UserError
from common.files import digest, free_bytes, read_json, write_file
from common.flags import Flags, default_cache
from common.hints import hint
from common.origin import ModelSource

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.py", "*.tiktoken")
# Model types that transformers has under another name.
SAME_AS = {"kimi_k2": "deepseek_v3"}
ROPE_KEYS = {*RopeParameters.__annotations__, "type", "mscale", "mscale_all_dim", "truncate"}

LITGPT_WEIGHTS = "lit_model.pth"
LITGPT_CONFIGS = ("model_config.yaml", "lit_config.json")
LARGE_FILE_BYTES = 2**26  # from here on, a file's hash is remembered
SETTLED_SECONDS = 2  # a younger file could change again without a change of its time


def commit_of(model: ModelSource) -> str | None:
    """Returns the commit that a hub model is read from; None for a folder."""
    return None if Path(model.name).expanduser().is_dir() else model_folder(model).name


@functools.cache
def _fetch(model: str, patterns: tuple[str, ...], revision: str | None) -> Path:
    options: dict[str, Any] = {"revision": revision, "allow_patterns": list(patterns)}
    options["ignore_patterns"] = ["*/*.safetensors"]
    try:
        if patterns != SMALL_FILES:
            _require_room(model, options)
        return Path(snapshot_download(model, **options))
    except Exception as error:  # the hub client has no common base for network, access and name errors
        if isinstance(error, UserError) or (isinstance(error, OSError) and error.errno):
            raise
        raise UserError(_download_failure(f"{model} in --revision {revision}" if revision else model, error)) from None


def _require_room(model: str, options: dict[str, Any]) -> None:
    """Stops if the files that are still to download would not fit the hub's cache."""
    try:
        files = snapshot_download(model, dry_run=True, **options)
    except Exception:  # offline, say; the download itself then uses the cache, or gives the cause
        return
    need, free = sum(file.file_size for file in files if file.will_download), free_bytes(Path(constants.HF_HUB_CACHE))
    if need > free:
        raise UserError(
            f"Downloading {model} needs {gib(need)} in {constants.HF_HUB_CACHE}, which has {gib(free)} free. "
            "Set HF_HOME to a folder on a larger disk."
        )


def _download_failure(place: str, error: Exception) -> str:
    reason = (getattr(error, "server_message", None) or str(error) or type(error).__name__).splitlines()[0][:300]
    if isinstance(error, GatedRepoError):
        return f"{place} is gated: {reason} Accept its licence on the hub, and run `hf auth login`."
    if isinstance(error, RepositoryNotFoundError | RevisionNotFoundError | LocalEntryNotFoundError | ValueError):
        return (
            f"No model at {place}: it is not a folder, and the hub says: {reason}. "
            "Give --model a folder or a hub id; for a private model, run `hf auth login` first."
        )
    return f"The download of {place} failed: {reason}. Run the same command again; it keeps the finished files."


def model_folder(model: ModelSource) -> Path:
    """Returns the folder with a model's config and tokenizer. Its weights may not be downloaded yet."""
    path = Path(model.name).expanduser()
    if path.is_dir() and model.revision:
        raise UserError(f"--revision is for hub models, and {model.name} is a folder. Remove it.")
    if path.is_dir():
        return path
    if path.exists() or model.name.startswith((".", "/", "~")):
        raise UserError(f"No model folder at {model.name}. Give --model the folder with config.json, or a hub id.")
    return _fetch(model.name, SMALL_FILES, model.revision)


def is_litgpt(folder: Path) -> bool:
    if (folder / LITGPT_WEIGHTS).exists():
        return True
    return any((folder / name).exists() for name in LITGPT_CONFIGS) and not (folder / "config.json").exists()


def weight_files(model: ModelSource) -> list[Path]:
    """Returns a model's weight files, and downloads them if need be."""
    if model.only_tokenizer:
        return []
    folder = model_folder(model)
    if is_litgpt(folder):
        return [folder / LITGPT_WEIGHTS]
    is_on_hub = not Path(model.name).expanduser().is_dir()
    for name in ("model.safetensors", "pytorch_model.bin"):
        if is_on_hub:
            folder = _fetch(model.name, (*SMALL_FILES, name, f"{name}.index.json"), commit_of(model))
        index = folder / f"{name}.index.json"
        if (folder / name).exists():
            return [folder / name]
        if index.exists():
            shards = sorted(set(read_json(index)["weight_map"].values()))
            if is_on_hub:  # whatever their names
                folder = _fetch(model.name, (*SMALL_FILES, *shards), commit_of(model))
            files = [folder / shard for shard in shards]
            if missing := [path for path in files if not path.exists()]:
                raise UserError(f"{missing[0]} is listed in {index.name} but is missing. Download it again.")
            return files
    raise UserError(
        f"{model.name} has no model.safetensors or pytorch_model.bin. Give --model a full model, or use --dry_run."
    )


def has_local_weights(model: ModelSource) -> bool:
    """Whether this machine holds any of the model's weights. It downloads none."""
    return any(path.suffix in (".safetensors", ".bin", ".pth") for path in model_folder(model).iterdir())


def litgpt_settings(folder: Path) -> tuple[Path, dict[str, Any]]:
    """Returns the config file of a lit-gpt folder, and its content."""
    path = next((folder / name for name in LITGPT_CONFIGS if (folder / name).exists()), None)
    if path is None:
        raise UserError(f"{folder} has {LITGPT_WEIGHTS}, but none of {LITGPT_CONFIGS}. Copy the model's config there.")
    try:
        settings = read_json(path) if path.suffix == ".json" else yaml.safe_load(path.read_bytes())
        return path, settings | {"padded_vocab_size": settings["padded_vocab_size"]}
    except (KeyError, TypeError, yaml.YAMLError) as error:
        raise UserError(f"{path} is not a complete lit-gpt config ({error!r}). Restore it.") from None


def transformers_config(flags: Flags) -> PreTrainedConfig:
    """Returns the config in a model's config.json, with any --rope_scaling."""
    return with_rope_scaling(_stated_config(flags), flags)


def with_rope_scaling(config: PreTrainedConfig, flags: Flags) -> PreTrainedConfig:
    """Applies --rope_scaling to a config, and extends its positions by the factor."""
    if not flags.rope_scaling:
        return config
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None)
    if not rope:
        raise UserError(f"{flags.model} has no rotary positions to scale. Remove --rope_scaling.")
    rope = rope.get("full_attention", rope)  # a window never sees far positions
    example = """Give JSON such as '{"rope_type": "yarn", "factor": 4}' or '{"rope_theta": 500000}'."""
    try:
        scaling = dict(**json.loads(flags.rope_scaling))
        if unknown := sorted(scaling.keys() - ROPE_KEYS - rope.keys()):
            raise UserError(f"--rope_scaling does not know the key {unknown[0]}. {example}")
        kind = scaling.pop("type", None) or scaling.get("rope_type")
        if kind in (None, "default") and scaling.keys() - {"rope_type", "rope_theta"}:
            raise UserError(f"--rope_scaling needs a rope_type that scales. {example}")
        if kind is None:  # only the base changes
            rope.update(scaling)
            return config
        original = scaling.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
        original = original or text.max_position_embeddings
        kept = {key: rope[key] for key in rope if key.startswith(("rope_theta", "partial_", "mrope_"))}
        rope.clear()
        rope.update(kept | scaling | {"rope_type": kind})
        if kind in ("yarn", "longrope", "llama3"):
            rope["original_max_position_embeddings"] = original
            text.max_position_embeddings = int(original * scaling["factor"])
        if kind != "default":  # computing the frequencies checks the settings
            layer_type = {} if rope is text.rope_parameters else {"layer_type": "full_attention"}
            ROPE_INIT_FUNCTIONS[kind](text, **layer_type)
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"--rope_scaling cannot be used ({error!r}). {example}") from None
    return config


def _stated_config(flags: Flags) -> PreTrainedConfig:
    folder = model_folder(flags.base)
    if not (folder / "config.json").exists():
        fix = "Give --model the folder that holds it."
        if any(folder.glob("adapter_*")) or (folder / "run.json").exists() or (folder / "checkpoint.json").exists():
            fix = f"Give it as --init_adapter, or make a model of it: {hint('merge', flags.model)}"
        raise UserError(f"{flags.model} has no config.json. {fix}")
    stated = read_json(folder / "config.json")
    model_type = stated.get("model_type")
    if model_type in SAME_AS and not flags.trust_remote_code:
        return AutoConfig.for_model(**stated | {"model_type": SAME_AS[model_type]})
    if model_type not in CONFIG_MAPPING and not flags.trust_remote_code:
        raise UserError(
            f"transformers does not know the model type {model_type!r}. If you trust the code that comes with "
            f"{flags.model}, add --trust_remote_code."
        )
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=flags.trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot use {folder / 'config.json'}: {error}") from None


def model_files(model: ModelSource) -> list[Path]:
    """Returns a model's config and weight files, or else the tokenizer that is all that is used of it."""
    names = ("tokenizer.json",) if model.only_tokenizer else ("config.json", *LITGPT_CONFIGS)
    configs = [model_folder(model) / name for name in names]
    return [path for path in configs if path.exists()] + weight_files(model)


def model_fingerprint(model: ModelSource, cache: Path | None = None) -> str:
    """Returns a digest of every byte of the config and the weights. It is the same after a move, and for a hub model
    and its copy. The hashes of large files are remembered in the `cache` folder."""
    files = model_files(model)
    large = [path for path in files if path.stat().st_size >= LARGE_FILE_BYTES]
    hash_of = functools.partial(_sha256, memory=(cache or default_cache()) / ".hashes")
    hasher = xxhash.xxh3_64()
    with ThreadPoolExecutor(8) as pool, Progress("hashing the model", len(files), "files") as progress:
        hashes = pool.map(hash_of, large)
        for path in files:
            hasher.update(next(hashes).encode() if path in large else path.read_bytes())
            progress.advance()
    return hasher.hexdigest()


def _sha256(path: Path, memory: Path) -> str:
    """Returns a file's SHA-256: the hub's own, a remembered one, or one that is computed now."""
    blob = path.readlink() if path.is_symlink() else path  # one link only: a blob may link to a store with other names
    if blob.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", blob.name):
        return blob.name
    path = path.resolve()
    status = path.stat()
    # The time of the last change too, which `cp -p` and rsync cannot set back.
    note = memory / digest([str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    if note.exists():
        return note.read_text()
    is_settled = time.time() - status.st_ctime > SETTLED_SECONDS
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if is_settled:
        with contextlib.suppress(OSError):  # a read-only cache only costs the time again
            memory.mkdir(parents=True, exist_ok=True)
            write_file(note, found.encode())
    return found


def has_weights(flags: Flags) -> bool:
    """Whether the model's weights can be read. A dry run downloads none."""
    folder = model_folder(flags.base)
    on_disk = any(any(folder.glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin"))
    return not flags.dry_run and (on_disk or commit_of(flags.base) is not None)
