"""What edited recipes cost: the `dpo` example against TRL, and a loss on logits against plain cross-entropy."""

import json
import re
import shutil
import statistics
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import GB, ROOT, measure, quietly, shared_file, verdict
from benchmarks.models import GRANITE, SMOL, real_or_random
from common.data import BatchSampler, load_tokenizer, prepare_data
from common.data.preview import write_preview
from common.flags import Flags
from common.run.metrics import read_metrics
from llm_recipes import new

PAIRS, STEPS = 2, 2  # the first step is warm-up
SMOOTHED = """
def smoothed(logits, targets):
    loss = torch.nn.functional.cross_entropy(logits, targets, reduction="none", label_smoothing=0.1)
    return loss + 1e-4 * logits.logsumexp(-1) ** 2
"""


def dpo(folder: Path, rounds: int) -> None:
    """GSM8K's questions, with their own answers chosen and the next question's rejected."""
    rows = [json.loads(line) for line in shared_file("data/gsm8k_train.jsonl").open()][: PAIRS * STEPS + 1]
    pairs = [
        {"prompt": a["question"], "chosen": a["answer"], "rejected": b["answer"]}
        for a, b in zip(rows, rows[1:], strict=False)
    ]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    flags = Flags(
        model=real_or_random(GRANITE, folder), data=str(folder / "pairs.jsonl"), eval_fraction=0, cache_dir=str(folder)
    )
    with quietly():
        new.copy_recipe("qlora_moe", str(folder / "my_dpo.py"), "dpo")
        data = prepare_data(flags, load_tokenizer(flags), group=("chosen", "rejected"))
    sampler = BatchSampler(data.train, flags.seed, PAIRS, PAIRS, 1, None)
    write_preview(folder / "in-order.jsonl", (row for step in range(STEPS) for row in sampler.rows(step + 1)))
    shared: dict[str, Any] = {
        "model": flags.model,
        "dtype": "bf16" if flags.compute_dtype == torch.bfloat16 else "fp32",
        "lora_r": 16,
    }
    shared |= {
        "output_dir": str(folder / "run"),
        "global_batch_size": PAIRS,
        "max_steps": STEPS,
        "gradient_checkpointing": 1,
    }

    def run(size: int | None = None) -> tuple[float, int, int]:
        """Returns the pairs a second, the peak and the trained parameters: ours, or TRL's with `size` pairs a pass."""
        own: dict[str, Any] = {"data": flags.data, "eval_fraction": 0, "cache_dir": folder, "lora_expert_r": 16}
        peers = {"data": folder / "in-order.jsonl", "bits": 4, "setting": size}
        measured = measure(
            "benchmarks/peers/trl_dpo.py" if size else str(folder / "my_dpo.py"), shared | (peers if size else own)
        )
        lines, plan = read_metrics(folder / "run"), json.loads((folder / "run" / "plan.json").read_text())
        shutil.rmtree(folder / "run")
        speed, name = (
            PAIRS * (STEPS - 1) / sum(line["train/seconds"] for line in lines[1:]),
            f"TRL by {size}" if size else "ours",
        )
        print(
            f"  {name:<9} {speed:.4f} pairs/s {measured.peak_bytes / GB:6.2f} GB   losses",
            *(f"{x['train/loss']:.4f}" for x in lines),
        )
        return speed, measured.peak_bytes, plan["trainable_parameters"]

    ours, tried = [run()], {size: [run(size)] for size in (PAIRS, 1)}
    best = max(tried, key=tried.__getitem__)
    for _ in range(rounds - 1):
        ours, tried[best] = [*ours, run()], [*tried[best], run(best)]
    if ours[0][2] != tried[best][0][2]:
        raise SystemExit("The two sides do not train the same parameters.")
    speeds = [statistics.median(speed for speed, _, _ in side) for side in (ours, tried[best])]
    print(f"  speed against its best: {verdict(speeds[0] / speeds[1], 2, at_least=True)}")
    print(f"  memory against its leanest: {verdict(ours[0][1] / min(side[0][1] for side in tried.values()), 1)}")


def own_loss(folder: Path) -> None:
    """One step on 512 tokens of a novel, with label smoothing and a z-loss, and without."""
    flags: dict[str, Any] = {
        "model": real_or_random(SMOL, folder),
        "data": shared_file("data/en_pride_and_prejudice.txt"),
        "max_length": 512,
    }
    flags |= {"max_samples": 1, "eval_fraction": 0, "max_steps": 1, "cache_dir": folder, "output_dir": folder / "run"}
    lora: dict[str, Any] = {
        "coder_sft": {"use_lora": 1, "modules_to_save": "none"},
        "zero_lora": {"lora_r": 8, "only_optimize_lora": 1},
    }
    for recipe in ("qlora_moe", "coder_sft", "zero_lora", "lit_lora_pretrain"):
        source = (ROOT / "recipes" / f"{recipe}.py").read_text().replace("# ---- config", SMOOTHED)
        (folder / "mine.py").write_text(re.sub(r"(token_losses = \w+)\(batch\)", r"\1(batch, smoothed)", source))
        peaks = []
        for script in (f"recipes/{recipe}.py", str(folder / "mine.py")):
            peaks.append(measure(script, flags | lora.get(recipe, {})).peak_bytes)
            shutil.rmtree(folder / "run")
        print(f"  {recipe}: {peaks[1] / GB:.2f} GB against {peaks[0] / GB:.2f}: {verdict(peaks[1] / peaks[0], 1.15)}")
