"""Commands to suggest, in a form that can be pasted where the user stands."""

import os
import shlex
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def bundled(name: str) -> Path:
    """Returns the folder ds_configs, examples or launch. A wheel keeps them inside our own package."""
    installed = ROOT / "llm_recipes" / "bundled" / name
    return installed if installed.is_dir() else ROOT / name


def hint(*words: object) -> str:
    """Returns `llm-recipes WORDS`, quoted: by its name if that is on the user's path, and else by its file."""
    script = Path(sys.executable).with_name("llm-recipes")
    if words[0] == "chat" and len(words) == 2 and Path.cwd() == ROOT and (ROOT / "Makefile").exists():
        return f"make chat RUN={shlex.quote(str(words[1]))}"
    if shutil.which("llm-recipes", path=os.environ.get("RECIPES_USER_PATH")):
        command = ["llm-recipes"]
    else:
        command = (
            [str(script)] if script.exists() else ["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", "llm_recipes"]
        )
    return shlex.join([*command, *map(str, words)])
