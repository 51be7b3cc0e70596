"""Copies a recipe into a file of your own, perhaps with one of the example edits."""

import importlib.util
import re
import sys
from argparse import Namespace
from pathlib import Path

from common.errors import UserError
from common.hints import hint

RECIPES = Path(__file__).parents[1] / "recipes"
EXAMPLES = RECIPES.with_name("examples")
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


def edits_of(recipe: Path) -> dict[str, str]:
    """Returns the example edits of a recipe, each as its diff or as a whole script. One file may hold the diffs of
    several recipes."""
    scripts = {path.stem: path.read_text("utf-8") for path in EXAMPLES.glob("*.py")}
    edits = {name: text for name, text in scripts.items() if f"It is an edit of {recipe.stem}." in text}
    for path in sorted(EXAMPLES.glob("*.diff")):
        for diff in re.split(r"(?m)^(?=--- a/)", path.read_text("utf-8")):
            if diff.startswith(f"--- a/recipes/{recipe.name}"):
                edits[path.stem] = diff
    return edits


def is_module(name: str) -> bool:
    """Whether a copy of this name would hide a module from the recipe's imports."""
    spec = importlib.util.find_spec(name)
    is_installed = spec and spec.origin and Path(spec.origin).parent != Path.cwd()
    return bool(is_installed) or name in {*sys.stdlib_module_names, *LIBRARIES}


def main(source: str, name: str, edit: str | None = None) -> str | None:
    """Copies the recipe `source` to NAME.py. Returns what is wrong, if anything."""
    recipes = {path.stem: path for path in sorted(RECIPES.glob("*.py"))}
    recipe = recipes.get(Path(source).stem.replace("-", "_"))
    if recipe is None:
        return f"'{source}' is not a recipe. Choose from: {', '.join(recipes)}."
    edits = edits_of(recipe)
    if edit and edit not in edits:
        known = "; ".join(f"{stem} has {', '.join(edits_of(path))}" for stem, path in recipes.items() if edits_of(path))
        return f"'{edit}' is not an edit of {recipe.stem}. Choose one: {known}."
    target = Path(name.removesuffix(".py") + ".py")
    if target.exists():
        return f"{target} exists. Choose another name."
    if not re.fullmatch(r"\w[\w-]*", target.stem) or is_module(target.stem):
        return f"'{name}' must be a file name that no Python module has, such as my_experiment."
    for package in ("common", "fast_lm"):
        theirs = [
            path for path in (target.parent / package / "__init__.py", target.parent / f"{package}.py") if path.exists()
        ]
        if theirs and target.parent.resolve() != RECIPES.parent:
            inner = target.parent / "experiments" / target.stem
            return (
                f"{theirs[0]} would hide our package `{package}` from the copy. Give it a folder of its own: {inner}."
            )
    change = edits[edit] if edit else "--- "
    text = apply_diff(recipe.read_text("utf-8"), change) if change.startswith("--- ") else change
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text, "utf-8")
    print(f"Wrote {target}; the places to change are marked EDIT.\nNext: {hint('launch', target)}")
    return None


def run(arguments: Namespace) -> None:
    if problem := main(arguments.recipe, arguments.name, arguments.edit):
        raise UserError(problem)


if __name__ == "__main__":
    from llm_recipes import cli

    cli.main(["new", *sys.argv[1:]])
