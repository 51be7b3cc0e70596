"""`make gpu-check`: is this GPU's training right, and how fast is it? It needs no network, and ends within 8 minutes.

Each step has a process of its own, so that one failure hides no other. With DEVICE=cpu the shapes are tiny.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.measure import GB, ROOT
from benchmarks.micro_batch import CASES, Case, build, fill, planned_working_bytes
from benchmarks.models import config_of, random_model
from benchmarks.versus import LORA, Contest, Workload
from common import ranks
from common.entry import clear_errors
from fast_lm.ops.kernels import Kernel

SECONDS = 470
SHORT_LAYERS = {"qwen_16k": 4, "dense": 4}  # of the models that are written to disk
TINY = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "head_dim": 16}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2, "num_experts": 16}


def case_for_device(name: str) -> Case:
    case = CASES[name]
    if ranks.on_gpu():
        return replace(
            case, flags=case.flags | {"dtype": "bf16" if torch.cuda.get_device_capability()[0] > 7 else "fp16"}
        )
    return replace(case, rows=2, length=32, shape=TINY, flags=case.flags | {"dtype": "fp32"})


def layers_that_fit(case: Case) -> int:
    layers = case.layers
    while ranks.on_gpu() and layers > 1 and build(case, layers).plan.peak_bytes > 0.9 * torch.cuda.mem_get_info()[1]:
        layers //= 2
    return layers


def whole_model(name: str) -> None:
    """Times forward and backward of one of the cost model's micro-batches, with our kernels and without."""
    case, device = case_for_device(name), ranks.device()
    built = build(case, layers := layers_that_fit(case))
    torch.manual_seed(0)
    fill(built, device, with_values=True)
    batch, results = built.batch(device), []
    print(f"{name}: {layers} of {case.layers} layers, {case.rows} x {case.length} tokens")
    for enabled in (True, False):
        Kernel.enabled, seconds = enabled, []
        for _ in range(4):  # the first has the kernels' trials
            built.model.zero_grad(set_to_none=False)
            if ranks.on_gpu():
                torch.cuda.reset_peak_memory_stats()
            torch.get_device_module(device).synchronize()
            before, started = torch.cuda.memory_allocated(), time.perf_counter()
            (loss := built.loss(batch)).backward()
            torch.get_device_module(device).synchronize()
            seconds.append(time.perf_counter() - started)
        gradients = [weight.grad for weight in built.model.parameters() if weight.grad is not None]
        results.append((loss.item(), torch.nn.utils.get_total_norm(gradients).item()))
        median, peak = statistics.median(seconds[1:]), torch.cuda.max_memory_allocated() - before
        line = f"  {'our kernels' if Kernel.enabled else 'plain torch'}: {median * 1e3:,.0f} ms, "
        line += (
            f"{case.rows * case.length / median:,.0f} tokens/s, loss {results[-1][0]:.4f}, norm {results[-1][1]:.4g}"
        )
        print(
            f"{line}; peak {peak / GB:.2f} GB, planned {planned_working_bytes(built.plan) / GB:.2f}" if peak else line
        )
    if not np.allclose(results[0], results[1], rtol=np.array([0.01, 0.08])):
        raise SystemExit("The kernels change the loss or the gradients.")
    faults = [fault for kernel in Kernel.all for fault in kernel.faults.values() if fault]
    if wrong := [fault for fault in faults if not fault.startswith("takes")]:
        raise SystemExit(f"A kernel {wrong[0]}.")


def against_trl(name: str) -> None:
    """Times the recipe itself on a shortened model, with our kernels and without, and then TRL."""
    case = case_for_device(name)
    config, layers = config_of(case.model, **case.shape), min(SHORT_LAYERS[name], case.layers)
    # The vocabulary shrinks with the layers, so that the head keeps its share of the time.
    shape = case.shape | {
        "num_hidden_layers": layers,
        "vocab_size": config.vocab_size * layers // case.layers // 64 * 64,
    }
    print(f"{case.recipe}: {layers} of {case.layers} layers, {case.rows} x {case.length} tokens a step")
    with tempfile.TemporaryDirectory() as temporary:
        folder, steps, is_qlora = Path(temporary), 6, case.recipe == "qlora_moe"
        rows = np.random.default_rng(0).integers(2, shape["vocab_size"], (steps * case.rows, case.length)).tolist()
        (folder / "random.jsonl").write_text(
            "".join(json.dumps({"input_ids": ids, "labels": ids}) + "\n" for ids in rows)
        )
        flags = LORA | {key: value for key, value in case.flags.items() if key != "dtype"}
        workload = Workload(
            case.recipe, flags, folder / "random.jsonl", 0, 0, random_model(case.model, folder / "model", **shape),
            rows=case.rows, max_length=case.length, steps=steps, lora_r=16, bits=4 if is_qlora else 16,
            checkpointing=is_qlora,
        )  # fmt: skip
        contest = Contest(workload, folder)
        ours, plain = contest.run(), contest.run(kernels="torch")
        print(f"  planned peak {ours.plan['peak_bytes_per_rank'] / GB:.2f} GB, the runtime's own memory included")
        if not importlib.util.find_spec("trl"):
            print("  TRL is not installed, so it is not timed.")
        others = [plain, contest.run("padded")] if importlib.util.find_spec("trl") else [plain]
    if any(abs(side.first_loss / ours.first_loss - 1) > 0.01 for side in others):
        raise SystemExit("The first losses disagree.")


def steps() -> dict[str, tuple[list[str], int]]:
    """Returns each step's arguments to Python, and the seconds that it must leave to the later steps."""
    workers, own = min(14, os.cpu_count() or 1), ["-m", "benchmarks.gpu_check", "--step"]
    tests = f"-m pytest -m gpu -q --tb=short -rf -n {workers} --disable-warnings tests/system/test_gpu.py".split()
    return {
        "kernels and recipes against their references": (tests, 200),
        "QLoRA on a whole Qwen3-30B-A3B": ([*own, "whole_model", "qwen_4k", "qwen_16k"], 140),
        "LoRA on a whole Llama-3.1-8B": ([*own, "whole_model", "dense"], 100),
        "qlora_moe against TRL": ([*own, "against_trl", "qwen_16k"], 40),
        "coder_sft against TRL": ([*own, "against_trl", "dense"], 0),
    }


def end_all(process: subprocess.Popen[str]) -> None:
    """Kills a step with its children, some of which have process groups of their own."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


def run_steps(report: Path) -> bool:
    def write(text: str) -> None:
        print(text, end="", flush=True)
        with report.open("a") as file:
            file.write(text)

    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text("")
    write(f"{torch.cuda.get_device_name() if ranks.on_gpu() else 'CPU, with tiny shapes'}, torch {torch.__version__}\n")
    deadline, passed = psutil.Process().create_time() + SECONDS * (1 if ranks.on_gpu() else 4), True
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    for title, (arguments, reserve) in steps().items():
        write(f"\n## {title}\n")
        started, limit = time.time(), max(0, deadline - reserve - time.time())
        command = [sys.executable, *arguments]
        step = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        (timer := threading.Timer(limit, end_all, [step])).start()
        try:
            for line in step.stdout or ():
                write(line)
        finally:
            timer.cancel()
        seconds, passed = time.time() - started, step.wait() == 0 and passed
        write(f"{'FAILED' if step.returncode else 'PASSED'} in {seconds:.0f} s{', out of time' * (seconds > limit)}\n")
    print(f"\nThe report is in {report}")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/gpu-check"), help="for report.txt")
    parser.add_argument("--step", nargs="+", help="run one step here: whole_model or against_trl, and its workloads")
    arguments = parser.parse_args()
    os.environ.setdefault("DEVICE", "cuda")
    with clear_errors():
        ranks.connect()
        if not arguments.step:
            sys.exit(not run_steps(arguments.output_dir / "report.txt"))
        for name in arguments.step[1:]:
            {"whole_model": whole_model, "against_trl": against_trl}[arguments.step[0]](name)


if __name__ == "__main__":
    main()
