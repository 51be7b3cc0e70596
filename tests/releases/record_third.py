"""Writes `stored/c57419f/` from a checkout of that commit. It has to run on that checkout's code:

git worktree add ../release c57419f
cp tests/releases/record_third.py ../release
(cd ../release && python record_third.py "$OLDPWD/tests/releases/stored")
"""

import importlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.harness import ROOT, command, run
from tests.tiny import make_model, make_pairs, write_jsonl

COMMON = "--max_steps 4 --dtype fp32 --cache_dir cache"
TUNED = f"--eval_fraction 0.2 --learning_rate 0.01 {COMMON}"
SMALL = f"--model moe --global_batch_size 4 --lora_r 1 {TUNED}"
DRAFT = "--model llama --draft_vocab_size 160"
# Each copy's name, with the recipe and the edit that `new` made it from.
COPIES = {
    **{edit: ("qlora_moe", edit) for edit in ("dpo", "distill", "ema", "muon", "reward")},
    "coder_dpo": ("coder_sft", "dpo"),
    "coder_stock": ("coder_sft", "stock"),
    "qlora_stock": ("qlora_moe", "stock"),
    "dspark": ("eagle_draft", "dspark"),
    "new_defaults": ("qlora_moe", None),
}
NEW_DEFAULTS = """    data: str | None = flag("pairs.jsonl")
    train_on: str = flag("last")
"""
# Finished before the others start, some of which begin from it.
FIRST_STAGE = f"{SMALL} --data pairs.jsonl --system_prompt Brief --output_dir first --keep_checkpoints 1"
# Each run's recipe and flags. The first seven leave all that they can to the release's defaults.
COMMANDS = {
    "qlora_moe": ("qlora_moe", f"--model moe --data chats.jsonl {COMMON}"),
    "eagle_draft": ("eagle_draft", f"{DRAFT} --data chats.jsonl --ttt_steps 2 {COMMON}"),
    "coder_sft": ("coder_sft", f"--model small --data chats.jsonl --use_lora {COMMON}"),
    "zero_lora": ("zero_lora", f"--model small --data chats.jsonl --lora_dim 1 {COMMON}"),
    "lit_lora_pretrain": ("lit_lora_pretrain", f"--model small --data corpora --lora_r 1 {COMMON}"),
    "full": ("coder_sft", f"--model small --data pairs.jsonl --warmup_ratio 0.5 --weight_decay 0.1 {COMMON}"),
    "sample": ("zero_lora", f"--model small --lora_dim 1 --only_optimize_lora {COMMON}"),
    "mix": ("qlora_moe", f"{SMALL} --mix pairs.jsonl chats.jsonl --mix_weights 3,1 --add_tokens red"),
    "each": ("qlora_moe", f"{SMALL} --data chats.jsonl --train_on each --eval_data pairs.jsonl --max_length 64"),
    "regenerated": ("eagle_draft", f"{DRAFT} --data pairs.jsonl --ttt_steps 1 --regenerate --max_new_tokens 6 {TUNED}"),
    "new_defaults": ("new_defaults", SMALL),
    "dpo": ("dpo", f"--init_adapter first --data preferences.jsonl --global_batch_size 4 {TUNED}"),
    "distill": ("distill", f"{SMALL} --data pairs.jsonl --teacher small"),
    "ema": ("ema", f"{SMALL} --data pairs.jsonl"),
    "muon": ("muon", f"{SMALL} --data pairs.jsonl"),
    "reward": ("reward", f"{SMALL} --data preferences.jsonl"),
    "coder_dpo": ("coder_dpo", f"--model small --data preferences.jsonl --use_lora --modules_to_save none {TUNED}"),
    "coder_stock": ("coder_stock", f"--model small --data pairs.jsonl --use_lora --modules_to_save none {TUNED}"),
    "qlora_stock": ("qlora_stock", f"--model wide --data pairs.jsonl --global_batch_size 4 --lora_r 1 {TUNED}"),
    "dspark": ("dspark", f"--model llama --data pairs.jsonl --draft_layers 1 --markov_rank 2 --block_size 3 {TUNED}"),
}
FINISHED = ["qlora_moe", "eagle_draft", "coder_sft", "zero_lora", "lit_lora_pretrain", "mix"]


def write_inputs(folder):
    importlib.import_module("tests.compat.record").write_inputs(folder)  # its place in that checkout
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    make_model(folder / "small", num_hidden_layers=1, tie_word_embeddings=True, initializer_range=0.2, **sizes)
    # On rows that are shorter than its blocks of 64, bitsandbytes' result depends on the kind of CPU.
    sizes |= {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
    make_model(folder / "wide", num_hidden_layers=1, tie_word_embeddings=True, initializer_range=0.1, **sizes)
    pairs, others = make_pairs(12), make_pairs(12, seed=5)
    preferences, chats = [], []
    for first, second in zip(pairs, others, strict=True):
        preferences.append(
            {"prompt": first["prompt"], "chosen": first["response"], "rejected": second["response"] + "!"}
        )
        texts = [first["prompt"], first["response"], second["prompt"], second["response"]]
        roles = ["user", "assistant"] * 2
        chats.append({"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]})
    chats[3]["messages"][-1]["content"] *= 120  # longer than the default --max_length of some recipes
    write_jsonl(folder / "preferences.jsonl", preferences)
    write_jsonl(folder / "chats.jsonl", chats + chats[:4])


def write_recipes(folder):
    for source in ROOT.glob("recipes/*.py"):
        shutil.copy(source, folder)
    for name, (recipe, edit) in COPIES.items():
        command("new", recipe, name, edit=edit, cwd=folder)
    path = folder / "new_defaults.py"
    path.write_text(path.read_text().replace("    lora_r: int = flag(", NEW_DEFAULTS + "    lora_r: int = flag("))


def write_archive(path, work, members):
    def anonymous(entry):
        entry.uid = entry.gid = entry.mtime = 0
        entry.uname = entry.gname = ""
        return entry

    with tarfile.open(path, "w:xz") as archive:
        for member in sorted(members):
            archive.add(member, member.relative_to(work), filter=anonymous)


def record(stored):
    """Stores each run after 2 of its 4 steps, what the release made of the other 2, and some finished runs."""
    work = Path(tempfile.mkdtemp())
    write_inputs(work)
    write_recipes(work)
    run(work / "qlora_moe.py", *FIRST_STAGE.split(), cwd=work)
    runs = {}
    for name, (recipe, flags) in COMMANDS.items():
        before = set(work.glob("runs/*"))
        run(work / f"{recipe}.py", *flags.split(), stop_after_steps=2, keep_checkpoints=1, cwd=work)
        (folder,) = set(work.glob("runs/*")) - before
        runs[name] = {"recipe": recipe, "flags": flags, "folder": f"runs/{folder.name}"}
    write_archive(stored / "half_finished.tar.xz", work, [path for path in work.iterdir() if path.suffix != ".py"])

    results = {}
    for name, facts in runs.items():
        run(work / f"{facts['recipe']}.py", *facts["flags"].split(), keep_checkpoints=1, cwd=work)
        folder = work / facts["folder"]
        facts["metrics"] = [json.loads(line) for line in (folder / "metrics.jsonl").open()]
        for path in folder.glob("final/*.safetensors"):
            results |= {f"{name}/{key}": tensor for key, tensor in load_file(path).items()}
    save_file(results, stored / "results.safetensors")
    lines = [f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in runs.items()]
    (stored / "runs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

    command("export", runs["mix"]["folder"], format="peft", output_dir="exported", cwd=work)
    finished = [work / runs[name]["folder"] for name in FINISHED]
    write_archive(stored / "finished.tar.xz", work, [*finished, work / "exported", work / "cache" / "bases"])


if __name__ == "__main__":
    os.environ.update(DEVICE="cpu", DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", PYTHONPATH=str(ROOT))
    (folder := Path(sys.argv[1]) / "c57419f").mkdir(exist_ok=True)
    record(folder)
