"""Writes `stored/0e743ff/` from a checkout of the released commit. It has to run on that checkout's code:

git worktree add ../release 0e743ff
PYTHONPATH=../release .venv/bin/python tests/releases/record.py ../release
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

RELEASED = Path(__file__).resolve().parent / "stored" / "0e743ff"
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
        "sampled": {"train": epochs(train, 42), "held out": list(held_out)},
        "mixture": epochs(Mixture([rows(5), Rows([Numbers(range(100, 112))])], [3, 1]), 1337),
    }


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    facts = {"order": record_order()}
    facts["runs"] = record_runs(checkout)
    facts["changed_runs"] = record_runs(checkout, {"qlora_moe": CHANGED}, write_changed_inputs, "changed_")
    for title, value in facts.items():
        lines = [f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in value.items()]
        (RELEASED / f"{title}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
