"""Hands a recipe, named or in a file, to one of the shell launchers."""

import os
import shutil
import sys
from argparse import Namespace
from pathlib import Path

from common.errors import UserError
from common.hints import ROOT, bundled

LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "slurm")
USUAL = {"qlora_moe": "accelerate", "eagle_draft": "deepspeed", "coder_sft": "deepspeed", "zero_lora": "deepspeed"}


def run(arguments: Namespace) -> None:
    words = list(arguments.words)
    launcher = words.pop(0).removesuffix(".sh") if words and words[0].removesuffix(".sh") in LAUNCHERS else None
    recipes = {path.stem: path for path in sorted(ROOT.glob("recipes/*.py"))}
    places = [i for i, word in enumerate(words) if word.endswith(".py") or word.replace("-", "_") in recipes]
    if not places or (places[0] and launcher != "slurm"):  # words before the recipe are sbatch's options
        raise UserError(f"Name a recipe first: a .py file, or one of {', '.join(recipes)}.")
    options, (recipe, *flags) = words[: places[0]], words[places[0] :]
    name = Path(recipe).stem.replace("-", "_")
    if not Path(recipe).is_file() and Path(recipe).parent.name in ("", "recipes"):
        recipe = str(recipes.get(name, recipe))
    program = "sbatch" if launcher == "slurm" else "bash"
    if not shutil.which(program):
        raise UserError(f"{program} is not on the path. Run this on a machine that has it.")
    script = bundled("launch") / f"{launcher or USUAL.get(name, 'torchrun')}.sh"
    environment = {"PYTHON": sys.executable, "RECIPES_ROOT": str(script.parents[1])} | dict(os.environ)
    os.execvpe(program, [program, *options, str(script), recipe, *flags], environment)
