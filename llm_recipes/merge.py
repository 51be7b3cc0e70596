"""Folds an adapter into its base model: `export --format merged`, with a default folder."""

from argparse import Namespace
from pathlib import Path

from common.errors import UserError
from llm_recipes.export import export, open_exactly


def run(arguments: Namespace) -> None:
    result = open_exactly(arguments)
    if result.folder.name == "final" and not result.is_adapter:
        raise UserError(f"{result.folder} holds no adapter, so there is nothing to merge. Use it as it is.")
    name = {"final": "merged"}.get(result.folder.name, f"merged-{result.step or result.folder.name}")
    usual = result.folder.with_name(name) if Path(arguments.path).expanduser().exists() else Path("merged")  # a hub id
    target = Path(arguments.output_dir or usual).expanduser().resolve()
    export(result, target, "merged", arguments.dtype, arguments.onto_quantized)
