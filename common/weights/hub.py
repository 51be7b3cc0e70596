"""Where a model's files are, and its config. A folder is used as it is, with no network."""

import functools
import os
from pathlib import Path

import xxhash
from huggingface_hub import snapshot_download
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from common.errors import UserError
from common.files import read_json
from common.flags import Flags, ModelFlags
from common.hints import hint
from common.weights import litgpt

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.py", "*.tiktoken")
# Model types that transformers has under another name.
SAME_AS = {"kimi_k2": "deepseek_v3"}

_revisions: dict[str, str] = {}


def pin_revision(model: str, revision: str | None, again: bool = False) -> None:
    """Makes this process read a hub model at that revision. An earlier pin stays, unless it is set `again`."""
    if revision and Path(model).expanduser().is_dir():
        raise UserError(f"--revision is for hub models, and {model} is a folder. Remove it.")
    if revision and (again or model not in _revisions):
        _revisions[model] = revision


def commit_of(model: str) -> str | None:
    """Returns the commit that a hub model is read from; None for a folder."""
    return None if Path(model).expanduser().is_dir() else model_folder(model).name


@functools.cache
def _fetch(model: str, patterns: tuple[str, ...], revision: str | None) -> Path:
    try:
        folder = snapshot_download(
            model, revision=revision, allow_patterns=list(patterns), ignore_patterns=["*/*.safetensors"]
        )
    except Exception as error:  # the hub client has no common base for network, access and name errors
        if isinstance(error, OSError) and error.errno:
            raise
        raise UserError(
            f"No model at {model}{f' in --revision {revision}' * bool(revision)}: it is not a folder, and the "
            f"hub says: {str(error).splitlines()[0][:200]}. "
            "Give --model a folder or a hub id; for a gated model, run `hf auth login` first."
        ) from None
    return Path(folder)


def model_folder(model: str) -> Path:
    """Returns the folder with a model's config and tokenizer. Its weights may not be downloaded yet."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists() or model.startswith((".", "/", "~")):
        raise UserError(f"No model folder at {model}. Give --model the folder with config.json, or a hub id.")
    return _fetch(model, SMALL_FILES, _revisions.get(model))


def weight_files(model: str) -> list[Path]:
    """Returns a model's weight files, and downloads them if need be."""
    folder = model_folder(model)
    if litgpt.is_litgpt(folder):
        return [folder / litgpt.WEIGHTS]
    for name, pattern in (("model.safetensors", "model*.safetensors"), ("pytorch_model.bin", "pytorch_model*.bin")):
        if not Path(model).expanduser().is_dir():
            folder = _fetch(model, (*SMALL_FILES, pattern), commit_of(model))
        index = folder / f"{name}.index.json"
        if (folder / name).exists():
            return [folder / name]
        if index.exists():
            files = [folder / shard for shard in sorted(set(read_json(index)["weight_map"].values()))]
            if missing := [path for path in files if not path.exists()]:
                raise UserError(f"{missing[0]} is listed in {index.name} but is missing. Download it again.")
            return files
    raise UserError(
        f"{model} has no model.safetensors or pytorch_model.bin. Give --model a full model, or use --dry_run."
    )


def load_config(flags: ModelFlags) -> PreTrainedConfig:
    """Returns a model's config, from transformers' file or lit-gpt's."""
    pin_revision(flags.model, flags.common_flag("revision"))
    folder = model_folder(flags.model)
    if litgpt.is_litgpt(folder):
        return litgpt.load_config(folder)
    if not (folder / "config.json").exists():
        fix = "Give --model the folder that holds it."
        if any(folder.glob("adapter_*")) or (folder / "run.json").exists() or (folder / "checkpoint.json").exists():
            fix = f"Give it as --init_adapter, or make a model of it: {hint('merge', flags.model)}"
        raise UserError(f"{flags.model} has no config.json. {fix}")
    stated = read_json(folder / "config.json")
    if (model_type := stated.get("model_type")) in SAME_AS and not flags.trust_remote_code:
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


def model_fingerprint(model: str) -> str:
    """Returns a digest of the config and of samples from each weight file: cheap at any size, and the same after a
    move."""
    folder = model_folder(model)
    hasher = xxhash.xxh3_64()
    configs = [folder / name for name in ("config.json", *litgpt.CONFIGS) if (folder / name).exists()]
    for path in configs + weight_files(model):
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            stride, length = (2**20, 2**20) if size < 2**26 else (size // 256, 4096)
            for offset in range(0, size, stride):
                hasher.update(os.pread(file.fileno(), length, offset))
    return hasher.hexdigest()


def has_weights(flags: Flags) -> bool:
    """Whether the model's weights can be read. A dry run downloads none."""
    folder = model_folder(flags.model)
    on_disk = any(any(folder.glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin"))
    return not flags.dry_run and (on_disk or commit_of(flags.model) is not None)
