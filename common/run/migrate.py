"""Updates a run.json of format 1, and its result's llm_recipes.json. No other code knows of earlier releases.

Format 1 named the version of our rules that a run began under. Format 2 states what those rules decided. The migration
changes no file: the next start that holds the run's lock writes format 2, and keeps the old file as run.v1.json.
"""

import ast
import contextlib
import glob
import json
import os
import re
from pathlib import Path
from typing import Any

import xxhash

from common.checkpoint.resume import MANIFEST, Checkpoint, checkpoint_folders
from common.data.sources import name_inside, outputs_among, visible_files
from common.errors import UserError
from common.hub import LARGE_FILE_BYTES, model_files
from common.origin import ModelSource

MODEL = "model (fingerprint)"  # its key in a run's identity
SAMPLES = "common/data/samples/"
# The defaults of the common flags in format 1.
DEFAULTS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "dtype": "auto", "eval_fraction": 0.05, "max_length": 1024,
    "learning_rate": 1e-4, "num_epochs": 1.0, "train_on": "all", "keep_control_tokens": False, "use_rslora": False,
}  # fmt: skip
BY_CONTENT = "model data eval_data chat_template data_revision mix num_epochs max_steps".split()
# 8ebc158 added these, and ignored a default that a copy gave them.
ADDED_IN_8EBC158 = """revision encoding train_on chat_template_kwargs keep_control_tokens mix mix_weights init_adapter
    add_tokens use_rslora""".split()
INHERITED = ("system_prompt", "chat_template_kwargs", "rope_scaling")
STOCK_IN_0E743FF = ["delta net outputs", "irregular experts", "tied head"]
NOT_DATA_IN_0E743FF = r"(?i)(readme|license|licence)(\..*)?|dataset_infos?\.json|thumbs\.db|desktop\.ini"
OLD_KEYS = (
    "layer_rules reading first_settings first_fingerprint first_stage is_older own_flags ignored_defaults".split()
)


def migrate_record(old: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns the record of format 2 for the run in `folder`."""
    record = {key: value for key, value in old.items() if key not in OLD_KEYS}
    record |= _settings(old, folder)
    release = old.get("reading", 1)  # 1 is 0e743ff, 2 is 8ebc158, and 3 is c57419f
    checkpoints = [path for path in checkpoint_folders(folder).values() if (path / MANIFEST).exists()]
    newest = None
    with contextlib.suppress(UserError, KeyError, TypeError):  # a damaged one is reported when the run starts
        newest = Checkpoint(checkpoints[-1]) if checkpoints else None

    record["format_version"] = 2
    record["kept_stock"] = STOCK_IN_0E743FF if old.get("layer_rules", 1) == 1 else []
    record["initial_checksums"] = old.get("first_stage")
    record["inputs"] = newest.notes.get("inputs", {}) if newest else {}
    record["fingerprint_may_be_sampled"] = True
    record["holds_out_by_position"] = True  # without regard to equal rows
    record["guesses_files"] = True
    record["regenerated_with"] = {
        "model": old.get("first_fingerprint") or old["identity"][MODEL],
        "reasoning_apart": release > 1,
    }
    record["unlisted_caches"] = release  # for `with_token_caches`
    if release < 3:
        record["control_tokens"] = []
        record["samples_all_hub_rows"] = True
    if release == 1:
        record["data_files"] = _files_of_0e743ff(old["settings"])
    if "layers" not in old and "draft" not in old["identity"]:
        record["layers"] = _layers_of_0e743ff(old["settings"], newest)
    return record


def migrate_card(card: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a result's llm_recipes.json as it is written today."""
    if "layer_rules" in card:
        card["kept_stock"] = STOCK_IN_0E743FF if card.pop("layer_rules") == 1 else []
        card["fingerprint_may_be_sampled"] = True
    return card


# ---- settings


def _settings(old: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns what the command asked for, what it left to the run, and the values that the run really trained with."""
    settings, identity = dict(old["settings"]), dict(old["identity"])
    first = old.get("first_settings") or old["settings"]
    stated = _stated_defaults(folder / "src" / f"{old['recipe']}.py")
    defaults = DEFAULTS | stated
    request = {name: value for name, value in first.items() if name in identity or name in BY_CONTENT}
    chosen = {name for name, value in request.items() if value is None or value == defaults.get(name)}

    def was_typed(*names: str) -> bool:
        words = f"{old.get('command', '')} {old.get('config_file', '')}"
        return bool(re.search(rf"--({'|'.join(names)})\b", words.replace("-", "_").replace(" __", " --")))

    def left_to_run(name: str, default: Any) -> None:
        request[name] = default
        chosen.add(name)

    if SAMPLES in str(first["data"]) and Path(first["data"]).is_absolute():
        left_to_run("data", defaults.get("data"))
        for name, value in stated.get("sample_settings", {}).items():
            if name in request and first[name] == value:
                left_to_run(name, defaults.get(name))
    if first.get("init_adapter") and not was_typed("model", "model_name_or_path", "checkpoint_dir"):
        left_to_run("model", None)
    if old.get("target"):  # the settings name that result's base
        typed = re.search(r"--(?:model|basepath)[ =]'?([^' ]+)", old["command"])
        request["model"] = typed[1] if typed else defaults["model"]
    model = Path(first["model"])
    if first.get("init_adapter") or old.get("target") or (model / "llm_recipes.json").exists() or model.name == "final":
        for name in INHERITED:
            if first.get(name) and not was_typed(name):
                left_to_run(name, defaults.get(name))
    if first.get("eval_split") and first["eval_data"] == first["data"] and not was_typed("eval_data", "testpath"):
        left_to_run("eval_data", None)
    if first.get("mix") and first.get("enable_validation") is False and not was_typed("eval_fraction"):
        left_to_run("eval_fraction", defaults["eval_fraction"])

    ignored = {*old.get("own_flags", ()), *old.get("ignored_defaults", ())} - {
        "data",
        *stated.get("sample_settings", ()),
    }
    if "ignored_defaults" not in old:
        ignored = stated.keys() & ADDED_IN_8EBC158
    if settings.get("mix") and not settings["eval_data"]:
        ignored.add("eval_split")
    for name in {*ignored, *DEFAULTS} & {*ADDED_IN_8EBC158, "eval_split", *old.get("own_flags", ())}:
        if name in ignored or name not in settings:
            left_to_run(name, request.get(name))
            settings[name] = DEFAULTS.get(name)
            if name in identity:
                identity[name] = settings[name]
    if "use_rslora" not in first and "draft" in identity:
        del request["use_rslora"], settings["use_rslora"]

    if rank := settings.get("lora_r") or settings.get("lora_rank") or settings.get("lora_dim"):
        settings["lora_expert_r"] = rank
        left_to_run("lora_expert_r", None)
    settings["dtype"] = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16"}[identity["dtype"]]
    if settings["global_batch_size"] is None:
        settings["global_batch_size"] = identity["global_batch_size"]
    if first["dtype"] == "auto":
        request["dtype"] = None
    if rows := _rows_per_rank(first, identity["global_batch_size"] // old["world_size"]):
        request["rows_per_rank"] = settings["rows_per_rank"] = rows
        if rows in (_rows_per_rank(defaults, rows), stated.get("sample_settings", {}).get("batch_size")):
            left_to_run("rows_per_rank", _rows_per_rank(defaults, rows))
    for name in chosen & first.keys():
        if old["settings"].get(name) != first[name]:  # a later start has given it
            chosen.remove(name)
            request[name] = None
    return {"settings": settings, "identity": identity, "request": request, "chosen": sorted(chosen & settings.keys())}


def _rows_per_rank(settings: dict[str, Any], measured: int) -> int | None:
    """Returns a rank's rows in a step, if flags have decided them. A DeepSpeed file may have done so instead."""
    if settings.get("global_batch_size"):
        return None
    rows = settings.get("batch_size")
    if "per_device_train_batch_size" in settings:
        rows = settings["per_device_train_batch_size"] * settings.get("gradient_accumulation_steps", 1)
    has_file = settings.get("deepspeed") or settings.get("deepspeed_config")
    return None if has_file and rows != measured else rows


def _stated_defaults(recipe: Path) -> dict[str, Any]:
    """Returns the literal defaults and class settings of the `Config` in a run's copy of its recipe."""
    module = ast.parse(recipe.read_bytes()).body if recipe.exists() else []
    constants = {ast.unparse(node.targets[0]): node.value for node in module if isinstance(node, ast.Assign)}
    lines = [line for node in module if isinstance(node, ast.ClassDef) and node.name == "Config" for line in node.body]
    defaults = {}
    for line in lines:
        if isinstance(line, ast.AnnAssign) and line.value:
            value = line.value.args[0] if isinstance(line.value, ast.Call) and line.value.args else line.value
            with contextlib.suppress(ValueError):  # it is computed
                defaults[ast.unparse(line.target)] = ast.literal_eval(constants.get(ast.unparse(value), value))
    return defaults


# ---- data


def with_token_caches(record: dict[str, Any], cache: Path) -> dict[str, Any]:
    """Returns the record with its `token_caches`, which format 1 did not list. Of the caches with one key, a run used
    the newest kind that its release could write."""
    release = record.get("unlisted_caches")
    if not release:
        return record
    found = []
    for path in cache.glob("tokens/[!.]*/cache.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # a damaged one is built again
            manifest = json.loads(path.read_bytes())
            written_by = 1 + ("checksums" in manifest) + ("unused_rows" in manifest) + ("reader" in manifest)
            if written_by <= release:
                found.append((written_by, manifest["key"], path.parent.name))
    return record | {"token_caches": {key: name for _, key, name in sorted(found)}}


def _files_of_0e743ff(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns what each file of a folder or a glob was to that release, which read them all, whatever their names."""
    found = {}
    for key, name in (("train 0", settings["data"]), ("held out 0", settings["eval_data"])):
        root = Path(name or "").expanduser()
        if not name or root.is_file():
            continue
        if root.is_dir():
            paths = visible_files(root)
            unread = {path for path in paths if re.fullmatch(NOT_DATA_IN_0E743FF, path.name)}
            unread.update(outputs_among([path for path in paths if path.parent != root]))
        else:
            paths, unread = [Path(match) for match in glob.glob(str(root), recursive=True)], set()
        is_corpora = "language" in settings
        roles = {path: _corpus_in_0e743ff(path, root) if is_corpora else True for path in paths if path not in unread}
        found[key] = {name_inside(path, name): roles.get(path) for path in paths}
    return found


def _corpus_in_0e743ff(path: Path, root: Path) -> tuple[str, bool] | None:
    is_weights = re.fullmatch(r"(?i)(.*metadata.*|weights)\.csv|claire_data_groups\.json", path.name)
    if is_weights or (path.name.split(".")[0] == "full" and any(path.parent.glob("train*"))):
        return None
    split = re.match(r"(train|full|test|dev|valid|validation|val)(?![a-z])", path.name.lower())
    folders = path.parent.relative_to(root).parts if root.is_dir() else ()
    corpus = "/".join(folders) or ("" if split else path.name.split(".")[0])
    is_held_out = split is not None and split[1] not in ("train", "full")
    return corpus or (root if root.is_dir() else path.parent).resolve().name, is_held_out


# ---- the model


def _layers_of_0e743ff(settings: dict[str, Any], checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Derives what a run has put on its base model, from its flags and the names in its checkpoint."""
    quantization = {"bits": 4, "quant_type": "nf4", "double_quant": True} if "lora_experts" in settings else None
    if settings.get("bits", 16) < 16:
        quantization = {name: settings[name] for name in ("bits", "quant_type", "double_quant")}
    names = list(checkpoint.fields) if checkpoint else []
    adapted = dict.fromkeys(name.rpartition(".")[0] for name in names if name.endswith("lora_B"))
    rank = settings.get("lora_r") or settings.get("lora_rank") or settings.get("lora_dim")
    return {
        "loras": [[{"rank": rank, "alpha": settings["lora_alpha"]}, " ".join(adapted)]] if adapted else [],
        "quantization": quantization,
        "whole": " ".join(name for name in names if not name.endswith(("lora_A", "lora_B"))),
        "tokens": [],
        "chat_template": None,
    }


def sampled_fingerprint(model: ModelSource) -> str:
    """Returns the digest by which 0e743ff and 8ebc158 knew a model. It reads only samples of the large files."""
    hasher = xxhash.xxh3_64()
    for path in model_files(model):
        size = path.stat().st_size
        stride, length = (2**20, 2**20) if size < LARGE_FILE_BYTES else (size // 256, 4096)
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size, stride):
                hasher.update(os.pread(file.fileno(), length, offset))
    return hasher.hexdigest()
