"""Copies a recipe into a file of your own, perhaps with one of the example edits."""

import importlib.util
import re
import sys
from argparse import Namespace
from pathlib import Path

from common.errors import UserError
from common.hints import bundled, hint

RECIPES = Path(__file__).parents[1] / "recipes"
EXAMPLES = bundled("examples")
# `new` may run before these are installed.
LIBRARIES = "common fast_lm torch numpy transformers peft datasets accelerate bitsandbytes deepspeed lightning".split()


def apply_diff(source: str, diff: str) -> str:
    """Returns the source with each hunk of a unified diff applied."""
    for hunk in re.split(r"(?m)^@@.*\n", diff)[1:]:
        old, new = ("".join(line[1:] or line for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        if source.count(old) != 1:
            raise UserError(f"The edit no longer fits the recipe, which has changed near:\n{old}Restore the recipe.")
        source = source.replace(old, new)
    return source


def edits_of(recipe: Path) -> dict[str, Path]:
    """Returns the example edits of a recipe by name. Each is a diff, or a complete script."""
    return {path.stem: path for path in sorted((EXAMPLES / recipe.stem).glob("*")) if path.suffix in (".diff", ".py")}


def is_module(name: str) -> bool:
    """Whether a copy of this name would hide a module from the recipe's imports."""
    spec = importlib.util.find_spec(name)
    is_installed = spec and spec.origin and Path(spec.origin).parent != Path.cwd()
    return bool(is_installed) or name in {*sys.stdlib_module_names, *LIBRARIES}


def check_name(target: Path) -> None:
    """Refuses a copy that would replace a file, hide a module, or have one of our packages hidden from it."""
    if target.exists():
        raise UserError(f"{target} exists. Choose another name.")
    if not re.fullmatch(r"\w[\w-]*", target.stem) or is_module(target.stem):
        raise UserError(f"'{target.stem}' must be a file name that no Python module has, such as my_experiment.")
    if target.parent.resolve() == RECIPES.parent:
        return
    for package in ("common", "fast_lm"):
        for path in (target.parent / package / "__init__.py", target.parent / f"{package}.py"):
            if path.exists():
                inner = target.parent / "experiments" / target.stem
                raise UserError(
                    f"{path} would hide our package `{package}` from the copy. Give it a folder of its own: {inner}."
                )


def copy_recipe(source: str, name: str, edit: str | None = None) -> Path:
    """Copies the recipe `source` to NAME.py, and returns that path."""
    recipes = {path.stem: path for path in sorted(RECIPES.glob("*.py"))}
    recipe = recipes.get(Path(source).stem.replace("-", "_"))
    if recipe is None:
        raise UserError(f"'{source}' is not a recipe. Choose from: {', '.join(recipes)}.")
    edits = edits_of(recipe)
    if edit and edit not in edits:
        known = "; ".join(f"{stem} has {', '.join(edits_of(path))}" for stem, path in recipes.items() if edits_of(path))
        raise UserError(f"'{edit}' is not an edit of {recipe.stem}. Choose one: {known}.")
    target = Path(name.removesuffix(".py") + ".py")
    check_name(target)

    text = recipe.read_text("utf-8")
    if edit:
        change = edits[edit].read_text("utf-8")
        text = apply_diff(text, change) if edits[edit].suffix == ".diff" else change
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text, "utf-8")
    return target


def run(arguments: Namespace) -> None:
    target = copy_recipe(arguments.recipe, arguments.name, arguments.edit)
    print(f"Wrote {target}; the places to change are marked EDIT.\nNext: {hint('launch', target)}")
