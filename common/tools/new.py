"""Copies a recipe into a file of your own."""

import re
import sys
from pathlib import Path

RECIPES = Path(__file__).parents[2] / "recipes"


def main(source: str, name: str) -> str | None:
    """Copies the recipe `source` to NAME.py. Returns what is wrong, if anything."""
    recipes = {path.stem: path for path in sorted(RECIPES.glob("*.py"))}
    recipe = recipes.get(Path(source).stem.replace("-", "_"))
    if recipe is None:
        return f"FROM='{source}' is not a recipe. Choose from: {', '.join(recipes)}."
    target = Path(name.removesuffix(".py") + ".py")
    if not re.fullmatch(r"\w[\w-]*", target.stem) or target.stem in {*sys.stdlib_module_names, "common", "torch"}:
        return f"NAME='{name}' must be a file name that no Python module has, such as my_experiment."
    if target.exists():
        return f"{target} exists. Choose another NAME."
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(recipe.read_bytes())
    print(f"Wrote {target}; the places to change are marked EDIT.\nNext: bash launch/torchrun.sh {target}")
    return None


if __name__ == "__main__":
    if problem := main(*sys.argv[1:3]):
        print(f"error: {problem}", file=sys.stderr)
        sys.exit(2)
