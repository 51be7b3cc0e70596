"""What a result says of itself, in README.md and llm_recipes.json. Neither names a path of this machine."""

import json
import os
import re
import shlex
from pathlib import Path
from typing import Any

from common.data.tokenizer import EXPORT_RECORD
from common.files import read_json, write_file, write_json
from common.flags import Flags
from common.run.record import MODEL
from common.run.result import is_own_module

PATH_FLAG = re.compile(r"--(mix|measure|teacher|\w*(model|data|path|dir|adapter|draft|template|config|deepspeed))")
TEXT_FLAG = re.compile(r"--\w*(prompt|field|tokens|kwargs|name)")


def public_name(model: str) -> str:
    """Returns a model's hub id, also from its path in the hub's cache; of any other folder, its last name."""
    if cached := re.search(r"models--([^/]+)--([^/]+)/snapshots/", model):
        return "/".join(cached.groups())
    return Path(model).expanduser().resolve().name if _is_path(model) else model


def _is_path(word: str) -> bool:
    return (
        word.startswith(("/", "~", "./", "../"))
        or os.path.lexists(word)
        or bool(re.search(r"/.*\.(py|\w*json\w*|csv|txt)$", word))
    )


def _without_paths(command: str) -> str:
    """Returns the command with each path as its last name, and without the system prompt."""
    words, flag = [], ""
    for word in shlex.split(command):
        start, value = "", word
        if match := re.fullmatch(r"(--[\w-]+)(=.*)?", word, re.DOTALL):
            flag = match[1].replace("-", "_").replace("__", "--", 1)
            start, value = (match[1] + "=", match[2][1:]) if match[2] else (word, "")
        if PATH_FLAG.fullmatch(flag) or not flag:
            is_path = _is_path(value)
        else:
            is_path = os.path.lexists(os.path.expanduser(value)) and not TEXT_FLAG.fullmatch(flag)
        if flag == "--system_prompt" and value != flag and not value.startswith("--"):
            value = "(see llm_recipes.json)"
        words.append(start + (public_name(value) if is_path and "/" in value else value))
    return shlex.join(words)


def _fence(text: str, at_least: int) -> str:
    """Returns more backticks than the text has in a row."""
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = " ".join(text.splitlines())
    space = " " if "`" in text else ""
    return f"{_fence(text, 1)}{space}{text}{space}{_fence(text, 1)}"


def write_model_card(folder: Path, record: dict[str, Any], result: str) -> None:
    """Writes the README.md of a result: what it was trained from, and the command."""
    settings = record["settings"]
    base = public_name(settings["model"])
    header = {"base_model": base if re.fullmatch(r"[\w./-]+", base) else json.dumps(base)} if "/" in base else {}
    if not any(folder.glob("*.gguf")):
        header["library_name"] = "peft" if (folder / "adapter_config.json").exists() else "transformers"
    start = _code(base)
    if is_own_module(record):
        header, start = {"library_name": "pytorch"}, f"nothing, with the tokenizer of {start},"
    header |= {"pipeline_tag": "text-generation", "tags": "[llm-recipes]"}
    lines = ["---", *(f"{key}: {value}" for key, value in header.items()), "---", ""]

    name = Path(base).name
    data = "".join(f" on {_code(name)}" for name in _data_names(settings))
    lines.append(
        f"# {record.get('recipe', 'A model')} on {name if re.fullmatch(r'[A-Za-z0-9_.-]+', name) else _code(name)}"
    )
    lines += ["", f"Trained from {start}{data}: {result}"]
    if record.get("target"):
        lines += ["", f"It drafts for that model with the adapter {_code(public_name(record['target']))} on it."]
    if "command" in record:
        command = _without_paths(record["command"])
        if record.get("config_file"):
            command += "\n# --config holds: " + _without_paths(record["config_file"])
        lines += ["", f"The command of llm-recipes, on {record['world_size']} ranks:", ""]
        lines += [f"{_fence(command, 3)}bash", command, _fence(command, 3), ""]
        lines.append(", ".join(f"{name} {version}" for name, version in record["versions"].items()))
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8", errors="backslashreplace")


def _data_names(settings: dict[str, Any]) -> list[str]:
    names = settings["mix"] if isinstance(settings.get("mix"), list) else [settings.get("data")]
    return [public_name(name) for name in names if name]


def describe_result(folder: Path, record: dict[str, Any], flags: Flags, outcome: str) -> None:
    """Writes the model card, and all of a run's record that the result needs wherever it is copied. It takes local
    paths out of the configs. `flags` are those with which the result is used."""
    write_model_card(folder, record, outcome)
    for path in folder.glob("*config.json"):
        config = read_json(path)
        names = {key: public_name(name) for key, name in config.items() if key.endswith("name_or_path") and name}
        if config | names != config:
            write_json(path, config | names)
    settings = {name: getattr(flags, name) for name in flags.names_with("in_result")}
    settings |= {"model": public_name(record["settings"]["model"]), "mix": _data_names(record["settings"])}
    if "dtype" in record.get("chosen", ()):  # it followed the hardware, and will do so again
        settings["dtype"] = "auto"
    kept = ["recipe", "world_size", "versions", "model_commit", "window_length"]
    card = {name: record[name] for name in kept if name in record}
    card |= {"settings": settings, "outcome": outcome, "run_id": record.get("id")}
    card |= {"kept_stock": list(flags.found.kept_stock), "trained_on_chats": record.get("trained_on_chats", True)}
    card["identity"] = {name: value for name, value in record.get("identity", {}).items() if name in (MODEL, "draft")}
    card |= {name: _without_paths(record[name]) for name in ("command", "config_file") if record.get(name)}
    if layers := record.get("layers"):  # its files hold the rest
        card["layers"] = layers | {"loras": [], "whole": "", "tokens": [], "chat_template": None}
    write_json(folder / EXPORT_RECORD, card)

    if record.get("model_folder") and MODEL in card["identity"]:  # so that this machine finds the base again
        (flags.cache / "bases").mkdir(parents=True, exist_ok=True)
        write_file(flags.cache / "bases" / card["identity"][MODEL], record["model_folder"].encode())
