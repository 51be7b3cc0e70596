"""Writes `released/` from a checkout of the released commit. It has to run on that checkout's code:

git worktree add ../release 0e743ff
PYTHONPATH=../release .venv/bin/python tests/compat/record.py ../release
"""

import dataclasses
import importlib
import inspect
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

RELEASED = Path(__file__).resolve().parent / "released"
SHARED_FLAGS = "--eval_fraction 0.2 --max_steps 5 --learning_rate 0.01 --dtype fp32 --cache_dir cache"
COMMANDS = {
    "qlora_moe": "--model moe --data pairs.jsonl --global_batch_size 4 --lora_r 2",
    "eagle_draft": "--basepath llama --trainpath pairs.jsonl --ttt_steps 2 --draft_vocab_size 160 --cache_features",
    "coder_sft": "--model llama --data pairs.jsonl --use_lora --lora_r 1 --bits 4 --lora_dropout 0 "
    "--per_device_train_batch_size 4 --weight_decay 0.1",
    "zero_lora": "--model llama --data pairs.jsonl --global_batch_size 4 --lora_dim 1 --only_optimize_lora "
    "--zero_stage 2 --partition_tokens 150",
    "lit_lora_pretrain": "--model llama --data corpora --batch_size 4 --max_length 24 --lora_r 1 --lora_dropout 0 "
    "--warmup_steps 2 --weights notes=1,pairs=3",
}
# A family whose default targets and quantised layers have changed since: Qwen3.5's `out_proj` was neither.
CHANGED = "--model qwen3_5 --data pairs.jsonl --global_batch_size 4 --lora_r 1"
# Commands whose default folders are stored, beside those above.
NAMED = ["", "--seed 7 --global_batch_size 2", "--max_length 64 --system_prompt Hello --micro_batch_size 1"]


def recipe(release, name, flags, cwd):
    environment = os.environ | {"PYTHONPATH": str(release), "DEVICE": "cpu", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, f"{name}.py", *flags.split()], cwd=cwd, env=environment, check=True)


def write_inputs(folder):
    from tests.tiny import make_model, make_pairs, write_jsonl

    small = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    small |= {"tie_word_embeddings": True, "initializer_range": 0.2}
    make_model(folder / "llama", num_hidden_layers=7, **small)
    make_model(folder / "moe", "mixtral", num_local_experts=4, **small)
    write_jsonl(folder / "pairs.jsonl", make_pairs(12))
    (folder / "corpora").mkdir()
    write_jsonl(folder / "corpora" / "pairs.jsonl", [{"text": row["response"]} for row in make_pairs(12)])
    (folder / "corpora" / "notes.txt").write_text(" ".join(f"note {number}" for number in range(20)))


def write_changed_inputs(folder):
    from tests.tiny import make_model, make_pairs, write_jsonl

    small = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 16, "tie_word_embeddings": True}
    small |= dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8)
    small |= dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "num_attention_heads"), 2)
    make_model(folder / "qwen3_5", "qwen3_5_text", layer_types=["linear_attention", "full_attention"], **small)
    write_jsonl(folder / "pairs.jsonl", make_pairs(12))


def record_runs(release, commands=COMMANDS, write_inputs=write_inputs, prefix=""):
    """Stores each run after 2 of its 5 steps, and what the release made of the other 3."""
    work, ends, results = Path(tempfile.mkdtemp()), {}, {}
    write_inputs(work)
    for name, flags in commands.items():
        shutil.copy(release / "recipes" / f"{name}.py", work)
        recipe(release, name, f"{flags} {SHARED_FLAGS} --stop_after_steps 2", work)

    def anonymous(entry):
        entry.uid = entry.gid = entry.mtime = 0
        entry.uname = entry.gname = ""
        return entry

    with tarfile.open(RELEASED / f"{prefix}half_finished.tar.xz", "w:xz") as archive:
        for path in sorted(path for path in work.iterdir() if path.suffix != ".py"):
            archive.add(path, path.name, filter=anonymous)
    for name, flags in commands.items():
        recipe(release, name, f"{flags} {SHARED_FLAGS}", work)
        (folder,) = work.glob(f"runs/{name}-*")
        lines = [json.loads(line) for line in (folder / "metrics.jsonl").open()]
        ends[name] = {"flags": f"{flags} {SHARED_FLAGS}", "folder": f"runs/{folder.name}", "metrics": lines}
        for path in folder.glob("final/*.safetensors"):
            results |= {f"{name}/{key}": tensor for key, tensor in load_file(path).items()}
    save_file(results, RELEASED / f"{prefix}results.safetensors")
    return ends


def record_folders():
    from common.run_folder import default_folder

    from common.parser import parse

    folders = []
    for name in COMMANDS:
        config_type = importlib.import_module(f"recipes.{name}").Config
        for flags in (f"--model org/base --data chats.jsonl {more}".strip() for more in NAMED):
            for rows_per_rank in (None, 16):
                folder = default_folder(parse(config_type, flags.split()), Path(f"{name}.py"), rows_per_rank)
                folders.append([name, flags, rows_per_rank, str(folder)])
    return folders


def record_order():
    """Which rows are sampled, held out and trained on at each place, as row numbers."""
    from common.data.corpora import Mixture
    from common.data.rows import Rows

    class Numbers(list):
        row = list.__getitem__

        def few_rows(self, indices):
            return [self[index] for index in indices]

    def rows(*sizes):
        return Rows([Numbers(range(sum(sizes[:part]), sum(sizes[: part + 1]))) for part in range(len(sizes))])

    def epochs(data, seed, count=3):
        return [data.shuffled(seed, epoch, 0, len(data)) for epoch in range(count)]

    train, held_out = rows(9, 1, 20).sample(20, 42).hold_out(0.2, 42)
    return {
        "ten rows": {seed: epochs(rows(10), seed) for seed in (42, 1234)},
        "partitions": epochs(rows(9, 1, 20), 42),
        "sampled": {"train": epochs(train, 42), "held out": held_out},
        "mixture": epochs(Mixture([rows(5), Rows([Numbers(range(100, 112))])], [3, 1]), 1337),
    }


def record_signatures(release):
    """Each public name of each module, with its parameters; `=` marks one that has a default."""

    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return " ".join(
            str(p.replace(annotation=p.empty, default=p.empty)) + "=" * (p.default is not p.empty) for p in found
        )

    signatures = {}
    for path in sorted(release.glob("common/**/*.py")):
        module = importlib.import_module(
            ".".join(path.relative_to(release).with_suffix("").parts).removesuffix(".__init__")
        )
        own = signatures.setdefault(module.__name__, {})
        for name, value in vars(module).items():
            if name.isupper() and f"\n{name} = " in path.read_text():
                own[name] = None
            elif not name.startswith("_") and getattr(value, "__module__", "") == module.__name__ and callable(value):
                is_plain = not inspect.isclass(value) or inspect.isfunction(vars(value).get("__init__"))
                own[name] = parameters(value) if is_plain and not getattr(value, "_is_protocol", False) else None
                for member, attribute in vars(value).items() if inspect.isclass(value) else ():
                    if not member.startswith("_") and not dataclasses.is_dataclass(attribute):
                        own[f"{name}.{member}"] = parameters(attribute) if inspect.isfunction(attribute) else None
    return signatures


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    for source in checkout.glob("recipes/*.py"):
        shutil.copy(source, RELEASED / "recipes")
    facts = {"folders": record_folders(), "order": record_order(), "signatures": record_signatures(checkout)}
    facts["runs"] = record_runs(checkout)
    facts["changed_runs"] = record_runs(checkout, {"qlora_moe": CHANGED}, write_changed_inputs, "changed_")
    for title, value in facts.items():
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        lines = [f"{json.dumps(key)}: " * isinstance(value, dict) + json.dumps(entry) for key, entry in entries]
        opening, closing = "{}" if isinstance(value, dict) else "[]"
        (RELEASED / f"{title}.json").write_text(opening + "\n" + ",\n".join(lines) + f"\n{closing}\n")
