"""The README.md of a result."""

from pathlib import Path
from typing import Any


def write_model_card(folder: Path, record: dict[str, Any], result: str) -> None:
    """Writes the README.md of a result: what it was trained from, and the command."""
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
