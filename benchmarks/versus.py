"""A recipe against TRL: the same rows in the same steps, the same adapters and dtype, each side in a fresh process."""

import json
import shutil
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import GB, measure, shared_file, verdict
from common.data.batches import Schedule
from common.data.prepare import prepare_data
from common.data.preview import write_preview
from common.data.tokenizer import load_tokenizer
from common.flags import Flags

BATCHINGS = ("single", "padded", "packed")


@dataclass
class Workload:
    recipe: str
    model: str
    data: str
    fields: tuple[str | None, str | None]
    rows: int  # in a step
    steps: int  # the first is warm-up
    lora_r: int
    bits: int
    checkpointing: bool
    speed_target: float
    memory_target: float
    loss_tolerance: float
    flags: dict[str, Any] = field(default_factory=dict)


SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
SFT = {"use_lora": True, "lora_dropout": 0, "modules_to_save": "none", "lr_scheduler_type": "constant"}
WORKLOADS = {
    # The first losses differ by the experts' quantisation, which only our side has.
    "qlora_moe": Workload("qlora_moe", GRANITE, "gsm8k_train.jsonl", (None, None), 4, 2, 16, 4, True, 1.5, 0.6, 0.1),
    "coder_sft_mbpp": Workload("coder_sft", SMOL, "mbpp.jsonl", ("text", "code"), 8, 3, 8, 16, False, 2, 1, 0.01, SFT),
    "coder_sft_gsm8k": Workload(
        "coder_sft", SMOL, "gsm8k_train.jsonl", (None, None), 8, 3, 8, 16, False, 2, 1, 0.01, SFT
    ),
}


@dataclass
class Side:
    tokens_per_second: float
    peak_bytes: int
    first_loss: float
    plan: dict[str, Any]


def compare(name: str, folder: Path, rounds: int) -> None:
    workload = WORKLOADS[name]
    source = Flags(model=workload.model, data=str(shared_file(f"data/{workload.data}")), eval_fraction=0)
    source.prompt_field, source.response_field = workload.fields
    source.max_samples = workload.rows * workload.steps
    schedule = Schedule(prepare_data(source, load_tokenizer(source)).train, source.seed, workload.rows, 4, 1, None)
    steps = [schedule.rows(step + 1) for step in range(workload.steps)]
    write_preview(folder / "in-order.jsonl", (row for rows in steps for row in rows))
    timed_tokens = sum(len(row) for rows in steps[1:] for row in rows)
    dtype = "bf16" if source.compute_dtype == torch.bfloat16 else "fp32"
    shared = {"model": workload.model, "dtype": dtype, "output_dir": folder / "run", "lora_r": workload.lora_r}
    shared |= {"global_batch_size": workload.rows, "micro_batch_size": 4, "max_steps": workload.steps}
    shared |= {"gradient_checkpointing": int(workload.checkpointing)}

    def run(batching: str | None) -> Side:
        if batching:
            own: dict[str, Any] = {"data": folder / "in-order.jsonl", "bits": workload.bits, "batching": batching}
        else:
            own = {
                key: getattr(source, key)
                for key in ("data", "prompt_field", "response_field", "max_samples")
                if getattr(source, key)
            }
            own |= {
                "eval_fraction": 0,
                "lora_alpha": 16,
                "learning_rate": 1e-4,
                "cache_dir": folder / "cache",
                **workload.flags,
            }
        measured = measure("benchmarks/trl_peer.py" if batching else f"recipes/{workload.recipe}.py", shared | own)
        lines = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
        speed = timed_tokens / sum(line["train/seconds"] for line in lines[1:])
        side = Side(
            speed, measured.peak_bytes, lines[0]["train/loss"], json.loads((folder / "run" / "plan.json").read_text())
        )
        shutil.rmtree(folder / "run")
        label = f"TRL, {batching}" if batching else "ours"
        print(
            f"  {label:<12} {speed:8.1f} tokens/s {side.peak_bytes / GB:6.2f} GB   first loss {side.first_loss:.4f}",
            flush=True,
        )
        return side

    ours, tried = [run(None)], {batching: run(batching) for batching in BATCHINGS}
    best = max(tried, key=lambda batching: tried[batching].tokens_per_second)
    theirs = [tried[best]]
    for _ in range(rounds - 1):
        ours.append(run(None))
        theirs.append(run(best))
    if ours[0].plan["trainable_parameters"] != theirs[0].plan["trainable_parameters"]:
        raise SystemExit("The two sides do not train the same adapters.")
    if abs(ours[0].first_loss / theirs[0].first_loss - 1) > workload.loss_tolerance:
        raise SystemExit("The two sides' first losses disagree.")
    speeds, peaks = (
        [statistics.median(getattr(side, key) for side in sides) for sides in (ours, theirs)]
        for key in ("tokens_per_second", "peak_bytes")
    )
    print(
        f"  speed against TRL's best ({best}, {dtype}): "
        f"{verdict(speeds[0] / speeds[1], workload.speed_target, at_least=True)}"
    )
    same_batch = min(tried[batching].peak_bytes for batching in ("padded", "packed"))
    print(
        "  memory against its leanest at the same micro-batch: "
        f"{verdict(peaks[0] / same_batch, workload.memory_target)}"
    )
    if not torch.cuda.is_available():  # the plan counts CUDA's own memory too, which torch does not report
        print(f"  error of the memory plan: {verdict(abs(ours[0].plan['peak_bytes_per_rank'] / peaks[0] - 1), 0.2)}")
