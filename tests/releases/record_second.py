"""Writes `stored/8ebc158/` from a checkout of that commit. It has to run on that checkout's code:

git worktree add ../release 8ebc158
PYTHONPATH=../release .venv/bin/python tests/releases/record_second.py ../release
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.releases import record
from tests.tiny import CHATML, make_pairs, write_jsonl

RELEASED = Path(__file__).resolve().parent / "stored" / "8ebc158"
EXAMPLES = ("dpo", "distill", "muon")
SMALL = "--model moe --global_batch_size 4 --lora_r 1"
# Finished before the others start, some of which go on from it.
FIRST_STAGE = f"{SMALL} --data pairs.jsonl --system_prompt Brief --output_dir first"
# Each run's recipe and flags.
COMMANDS = {name: (name, flags) for name, flags in record.COMMANDS.items()} | {
    "dpo": ("dpo", "--init_adapter first --data preferences.jsonl --global_batch_size 4"),
    "distill": ("distill", "--init_adapter first --data pairs.jsonl --global_batch_size 4"),
    "muon": ("muon", f"{SMALL} --data pairs.jsonl --add_tokens red"),
    "tools": ("qlora_moe", f"{SMALL} --data tools.jsonl --chat_template tools.jinja"),
    "new_defaults": ("new_defaults", SMALL),
}
# A user's copy of qlora_moe with defaults that this release ignored.
NEW_DEFAULTS = """    data: str | None = flag("pairs.jsonl")
    train_on: str = flag("last")
    use_rslora: bool = flag(True)
"""
TOOLS_TEMPLATE = "{% for t in tools or [] %}{{ t.function.parameters.properties | list }}{% endfor %}" + CHATML


def with_new_defaults(source):
    return source.replace("    lora_r: int = flag(", NEW_DEFAULTS + "    lora_r: int = flag(")


def write_inputs(folder):
    record.write_inputs(folder)
    pairs, others = make_pairs(12), make_pairs(12, seed=5)
    preferences = [
        {"prompt": row["prompt"], "chosen": row["response"], "rejected": other["response"] + "!"}
        for row, other in zip(pairs, others, strict=True)
    ]
    write_jsonl(folder / "preferences.jsonl", preferences)
    tool = {"name": "paint", "parameters": json.dumps({"properties": {"colour": {"type": "string"}}})}
    write_jsonl(folder / "tools.jsonl", [row | {"tools": [tool]} for row in pairs])
    (folder / "tools.jinja").write_text(TOOLS_TEMPLATE)


def write_recipes(release, work):
    from common.tools import new

    for source in release.glob("recipes/*.py"):
        shutil.copy(source, work)
    for name in EXAMPLES:
        new.main("qlora_moe", str(work / name), name)


def anonymous(entry):
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return entry


def record_runs(release):
    """Stores each run after 2 of its 5 steps, and what the release made of the other 3."""
    work = Path(tempfile.mkdtemp())
    write_inputs(work)
    write_recipes(release, work)
    (work / "new_defaults.py").write_text(with_new_defaults((work / "qlora_moe.py").read_text()))
    record.recipe(release, "qlora_moe", f"{FIRST_STAGE} {record.SHARED_FLAGS} --keep_checkpoints 1", work)
    runs = {}
    for name, (recipe, flags) in COMMANDS.items():
        flags = f"{flags} {record.SHARED_FLAGS}"
        before = set(work.glob("runs/*"))
        record.recipe(release, recipe, f"{flags} --stop_after_steps 2", work)
        (folder,) = set(work.glob("runs/*")) - before
        runs[name] = {"recipe": recipe, "flags": flags, "folder": f"runs/{folder.name}"}

    with tarfile.open(RELEASED / "half_finished.tar.xz", "w:xz") as archive:
        for path in sorted(path for path in work.iterdir() if path.suffix != ".py"):
            archive.add(path, path.name, filter=anonymous)

    results = {}
    for name, run in runs.items():
        record.recipe(release, run["recipe"], run["flags"], work)
        folder = work / run["folder"]
        run["metrics"] = [json.loads(line) for line in (folder / "metrics.jsonl").open()]
        for path in folder.glob("final/*.safetensors"):
            results |= {f"{name}/{key}": tensor for key, tensor in load_file(path).items()}
    save_file(results, RELEASED / "results.safetensors")
    return runs


def write_entries(name, entries):
    lines = [f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items()]
    (RELEASED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    write_entries("runs", record_runs(checkout))
