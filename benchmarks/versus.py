"""A recipe against its peer: the same rows in the same steps, the same adapters and dtype, each in a fresh process."""

import json
import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.measure import GB, measure, quiet_rows, shared_file, verdict
from benchmarks.models import GRANITE, SMOL, distinct_tokens, real_or_random, required_operations
from common.data.batches import BatchSampler
from common.data.preview import write_preview
from common.data.rows import Row
from common.declare import declared
from common.flags import Flags
from common.run.metrics import read_metrics
from recipes import eagle_draft

SEED = 42


@dataclass
class Workload:
    recipe: str
    flags: dict[str, Any]
    data: str | Path  # a public file's name, or a path
    speed_target: float
    memory_target: float
    model: str = SMOL
    fields: tuple[str | None, str | None] = (None, None)
    peer: str = "trl_sft"
    settings: tuple[str, ...] = ("single", "padded", "packed")  # of the peer; its best counts
    rows: int = 1  # in a step
    row_length: int | None = None  # the data is joined into one row of this length, which every step trains on
    max_length: int = 1024
    steps: int = 2  # the first is warm-up
    lora_r: int = 8
    bits: int = 16
    checkpointing: bool = False
    loss_tolerance: float = 0.01
    variant: dict[str, Any] | None = None  # flags with which the recipe should be slower


GSM8K, NOVEL = "gsm8k_train.jsonl", "en_pride_and_prejudice.txt"
LORA = {"lora_alpha": 16, "lora_dropout": 0}
SFT = LORA | {"use_lora": True, "lora_r": 8, "modules_to_save": "none", "lr_scheduler_type": "constant"}
WORKLOADS = {
    "coder_sft_mbpp": Workload("coder_sft", SFT, "mbpp.jsonl", 2, 1, fields=("text", "code"), rows=8, steps=3),
    "coder_sft_gsm8k": Workload("coder_sft", SFT, GSM8K, 2, 1, rows=8, steps=3),
    # The first losses differ by the experts' quantisation, which only our side has.
    "qlora_moe": Workload(
        "qlora_moe", LORA | {"lora_r": 16}, GSM8K, 2, 0.6, GRANITE, rows=16, lora_r=16, bits=4, checkpointing=True,
        loss_tolerance=0.1, settings=("padded", "packed", "packed by 4", "single"), variant={"micro_batch_size": 4},
    ),
    "eagle_draft": Workload(
        "eagle_draft", {"loss": "ce", "draft_norms": "none"}, GSM8K, 2, 0.5, peer="plain_eagle", settings=("plain",),
        row_length=1536,
    ),
    "zero_lora": Workload(
        "zero_lora", LORA | {"lora_dim": 8, "only_optimize_lora": True}, NOVEL, 1.3, 0.6, peer="stock_engine",
        settings=("deepspeed",), row_length=2048,
    ),
    "lit_lora_pretrain": Workload(
        "lit_lora_pretrain", LORA | {"lora_r": 8, "lora_head": False}, NOVEL, 1.3, 0.6, peer="stock_engine",
        settings=("fabric",), row_length=2048,
    ),
}  # fmt: skip


@dataclass
class Side:
    tokens_per_second: float
    peak_bytes: int
    first_loss: float
    plan: dict[str, Any]


class Contest:
    """A workload's rows, and a run of either side on them."""

    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload, self.folder, model = workload, folder, real_or_random(workload.model, folder)
        data = workload.data if isinstance(workload.data, Path) else shared_file(f"data/{workload.data}")
        source = Flags(
            model=model, data=str(data), eval_fraction=0, cache_dir=str(folder), max_length=workload.max_length
        )
        source.prompt_field, source.response_field = workload.fields
        source.max_samples = 32 if workload.row_length else workload.rows * workload.steps
        rows = list(quiet_rows(source))
        if workload.row_length:
            ids, labels = (np.concatenate([getattr(row, key) for row in rows]) for key in ("input_ids", "labels"))
            rows = [Row.of(ids[: workload.row_length], labels[: workload.row_length], "joined")]
        write_preview(folder / "rows.jsonl", rows)
        source = Flags(model=model, data=str(folder / "rows.jsonl"), eval_fraction=0, cache_dir=str(folder))
        source.max_length = workload.row_length or workload.max_length
        sampler = BatchSampler(quiet_rows(source), SEED, workload.rows, workload.rows, 1, None)
        self.steps = [sampler.rows(step + 1) for step in range(workload.steps)]
        self.timed = [row for rows in self.steps[1:] for row in rows]
        write_preview(folder / "in-order.jsonl", (row for rows in self.steps for row in rows))
        self.shared = {
            "model": model, "dtype": "bf16" if source.compute_dtype == torch.bfloat16 else "fp32",
            "output_dir": folder / "run", "global_batch_size": workload.rows, "micro_batch_size": workload.rows,
            "max_steps": workload.steps, "gradient_checkpointing": int(workload.checkpointing),
        }  # fmt: skip
        self.own = self.shared | workload.flags | {"data": source.data, "eval_fraction": 0, "cache_dir": folder}
        self.own |= {"learning_rate": 1e-4, "seed": SEED, "max_length": source.max_length}
        if workload.recipe == "qlora_moe":
            del self.own["micro_batch_size"]  # its default is measured
            self.own["lora_expert_r"] = workload.lora_r  # as the peer's
        self.own["save_steps"] = workload.steps  # so that no save falls into a profile

    def run(self, setting: str | None = None, **changes: Any) -> Side:
        """Runs the recipe with any `changes` to its flags, or the peer with a `setting`."""
        workload, output = self.workload, self.folder / "run"
        if setting:
            flags = {"data": self.folder / "in-order.jsonl", "lora_r": workload.lora_r, "bits": workload.bits}
            measured = measure(f"benchmarks/peers/{workload.peer}.py", self.shared | flags | {"setting": setting})
        else:
            measured = measure(f"recipes/{workload.recipe}.py", self.own | changes)
        lines = read_metrics(output)
        if not setting and [line["train/tokens"] for line in lines] != [sum(map(len, rows)) for rows in self.steps]:
            raise SystemExit("The recipe did not train on the peer's rows.")
        speed = sum(map(len, self.timed)) / sum(line["train/seconds"] for line in lines[1:])
        side = Side(speed, measured.peak_bytes, lines[0]["train/loss"], json.loads((output / "plan.json").read_text()))
        shutil.rmtree(output)
        label = (
            f"{workload.peer}, {setting}"
            if setting
            else " ".join(["ours", *(f"--{k} {v}" for k, v in changes.items())])
        )
        print(f"  {label:<26} {speed:8.1f} tokens/s {side.peak_bytes / GB:6.2f} GB   first loss {side.first_loss:.4f}")
        return side

    @property
    def operations_a_token(self) -> float:
        draft = (eagle_draft.Config.ttt_steps, declared(eagle_draft.Config, "draft_vocab_size", "auto"))
        unroll = draft if self.workload.recipe == "eagle_draft" else ()
        operations = sum(required_operations(self.workload.model, rows, *unroll) for rows in self.steps[1:])
        return operations / sum(map(len, self.timed))


def compare(workload: Workload, folder: Path, rounds: int, matrix_rate: float) -> None:
    contest = Contest(workload, folder)
    ours, tried = [contest.run()], {setting: contest.run(setting) for setting in workload.settings}
    best = max(tried, key=lambda setting: tried[setting].tokens_per_second)
    theirs = [tried[best]]
    varied = [contest.run(**workload.variant)] if workload.variant else []
    for _ in range(rounds - 1):
        ours.append(contest.run())
        varied += [contest.run(**workload.variant)] if workload.variant else []
        theirs.append(contest.run(best))
    if ours[0].plan["trainable_parameters"] != theirs[0].plan["trainable_parameters"]:
        raise SystemExit("The two sides do not train the same parameters.")
    if abs(ours[0].first_loss / theirs[0].first_loss - 1) > workload.loss_tolerance:
        raise SystemExit("The two sides' first losses disagree.")
    speeds = [statistics.median(side.tokens_per_second for side in sides) for sides in (ours, theirs)]
    peak = statistics.median(side.peak_bytes for side in ours)
    leanest = min(side.peak_bytes for setting, side in tried.items() if setting not in ("single", "packed by 4"))
    shares = [speed * contest.operations_a_token / matrix_rate for speed in speeds]
    print(f"  medians: ours {speeds[0]:.1f} tokens/s, the peer's best ({best}) {speeds[1]:.1f}")
    computed = sum(map(distinct_tokens, contest.steps[1:])) / sum(map(len, contest.timed))
    print(f"  tokens that repeat another row's prefix: {1 - computed:.0%}")
    print(f"  share of the matrix rate: ours {shares[0]:.0%}, the peer {shares[1]:.0%}")
    print(f"  speed: {verdict(speeds[0] / speeds[1], workload.speed_target, at_least=True)}")
    if varied:
        slower = statistics.median(side.tokens_per_second for side in varied)
        print(f"  speed against ours with {workload.variant}: {verdict(speeds[0] / slower, 1, at_least=True)}")
    print(f"  memory against its leanest at the same micro-batch: {verdict(peak / leanest, workload.memory_target)}")
    if not torch.cuda.is_available():  # the plan counts CUDA's own memory too, which torch does not report
        planned = ours[0].plan["peak_bytes_per_rank"]
        print(f"  error of the memory plan ({planned / GB:.2f} GB): {verdict(abs(planned / peak - 1), 0.2)}")


def profile(workload: Workload, folder: Path) -> None:
    contest = Contest(workload, folder)
    output = measure("benchmarks/profiled.py", {"recipe": workload.recipe} | contest.own).output
    print("\n".join(line.removeprefix("profile:") for line in output.splitlines() if line.startswith("profile:")))
