"""The README.md of a result, which names no path of this machine."""

import os
import re
import shlex
from pathlib import Path
from typing import Any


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
    words = (re.fullmatch(r"(--[\w-]+=)?(.*)", word, re.DOTALL) for word in shlex.split(command))
    return shlex.join(
        (word[1] or "") + (Path(word[2]).name if _is_path(word[2]) else word[2]) for word in words if word
    )


def write_model_card(folder: Path, record: dict[str, Any], result: str) -> None:
    """Writes the README.md of a result: what it was trained from, and the command."""
    settings = record["settings"]
    base, is_adapter = public_name(settings["model"]), (folder / "adapter_config.json").exists()
    header = {"base_model": base} if "/" in base else {}
    if not any(folder.glob("*.gguf")):
        header["library_name"] = "peft" if is_adapter else "transformers"
    header |= {"pipeline_tag": "text-generation", "tags": "[llm-recipes]"}
    names = settings["mix"] if isinstance(settings.get("mix"), list) else filter(None, [settings.get("data")])
    data = "".join(f" on `{public_name(name)}`" for name in names)
    lines = ["---", *(f"{key}: {value}" for key, value in header.items()), "---", ""]
    lines += [f"# {record.get('recipe', 'A model')} on {Path(base).name}", "", f"Trained from `{base}`{data}: {result}"]
    if record.get("target"):
        lines += ["", f"It drafts for that model with the adapter `{public_name(record['target'])}` on it."]
    if "command" in record:
        lines += ["", f"The command of llm-recipes, on {record['world_size']} ranks:", ""]
        lines += ["```bash", _without_paths(record["command"]), "```", ""]
        lines.append(", ".join(f"{name} {version}" for name, version in record["versions"].items()))
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8", errors="backslashreplace")
