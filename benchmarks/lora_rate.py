"""Holds LoRA's default learning rate against a third of it and three times it, and the experts' default rank against
the dense rank. Each run is short, on MBPP. It takes about an hour on one CPU core.

python -m benchmarks.lora_rate [NAME ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import shared_file
from common.run import read_metrics

CASES = {
    "135M": "coder_sft --use_lora --model HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "coder_sft --use_lora --model HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite": "qlora_moe --gradient_checkpointing false",
}
# 50 rows to train on, which a default batch makes 50 steps, and 16 held out.
FLAGS = (
    "--prompt_field text --response_field code --data_split train[100:150] --eval_split train[200:216] --num_epochs 1"
)


def train(case: str, *more: str) -> tuple[float, float, float]:
    """Returns a run's learning rate, and its held-out loss before and after."""
    recipe, *words = f"{CASES[case]} {FLAGS}".split()
    with tempfile.TemporaryDirectory() as folder:
        words += ["--data", str(shared_file("data/mbpp.jsonl")), "--output_dir", folder, *more]
        subprocess.run([sys.executable, f"recipes/{recipe}.py", *words], check=True, stdout=subprocess.DEVNULL)
        rate = json.loads((Path(folder) / "run.json").read_text())["settings"]["learning_rate"]
        losses = [line["eval/loss"] for line in read_metrics(Path(folder)) if "eval/loss" in line]
    print(
        f"{case} {' '.join(more) or 'default'}: rate {rate:.2g}, loss {losses[0]:.4f} to {losses[-1]:.4f}", flush=True
    )
    return rate, losses[0], losses[-1]


def compare(case: str) -> None:
    rate, before, after = train(case)
    others = [train(case, "--learning_rate", str(x), "--accept", "diverged")[2] for x in (rate / 3, rate * 3)]
    print(f"{case}: the default rate has {(before - after) / (before - min(after, *others)):.0%} of the best gain")
    if case == "granite":
        dense = train(case, "--lora_expert_r", "16")[2]
        print(f"{case}: the experts' default rank has {(before - after) / (before - dense):.0%} of rank 16's gain")


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        compare(name)
