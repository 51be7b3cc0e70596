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
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.benchmark import Timer

from benchmarks.measure import GB, ROOT
from benchmarks.micro_batch import CASES, Built, Case, build, fill, planned_working_bytes
from benchmarks.models import config_of, random_model
from benchmarks.versus import LORA, Contest, Workload
from common import ranks
from common.entry import clear_errors
from fast_lm.ops.gated import swiglu
from fast_lm.ops.kernels import Kernel
from fast_lm.plan.gpus import gpu_named

SECONDS = 470
TABLE_HEAD = (
    "| workload | tokens/s | estimated | TRL's | peak GB | estimated | TRL's |\n|---|---|---|---|---|---|---|\n"
)
SHORT_LAYERS = {"qwen_16k": 4, "dense": 4}  # of the models that are written to disk
TINY = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "head_dim": 16}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2, "num_experts": 16}


def case_for_device(name: str) -> Case:
    case = CASES[name]
    if case.recipe == "qlora_moe":  # so that it fits any card, and TRL's adapters can be the same
        case = replace(case, flags=case.flags | {"gradient_checkpointing": True, "lora_expert_r": 16})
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


class Pass(NamedTuple):
    """What forward and backward of one micro-batch take and give."""

    seconds: float
    busy: float  # the share of that time in which the GPU works
    peak: int  # above weights and gradients
    loss: float
    norm: float


def timed(built: Built, label: str) -> Pass:
    device = ranks.device()
    batch = built.batch(device)

    def once() -> tuple[float, float]:
        built.model.zero_grad(set_to_none=False)
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        (loss := built.loss(batch)).backward()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - started, loss.item()

    once()  # with the kernels' trials
    if ranks.on_gpu():
        torch.cuda.reset_peak_memory_stats()
    before, seconds = torch.cuda.memory_allocated(), statistics.median(once()[0] for _ in range(3))
    peak = torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile() as profiler:  # it slows the host, and not the GPU
        _, loss = once()
    on_device = [event for event in profiler.key_averages() if event.device_type == torch.profiler.DeviceType.CUDA]
    busy = sum(event.self_device_time_total for event in on_device) / 1e6 / seconds
    gradients = [weight.grad for weight in built.model.parameters() if weight.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients).item()

    tokens = built.case.rows * built.case.length
    print(f"  {label}: {seconds * 1e3:,.0f} ms, {tokens / seconds:,.0f} tokens/s, loss {loss:.4f}, norm {norm:.4g}")
    if ranks.on_gpu():
        planned = planned_working_bytes(built.plan)
        print(f"    the GPU is busy for {busy:.0%} of that; peak {peak / GB:.2f} GB, planned {planned / GB:.2f}")
    return Pass(seconds, busy, peak, loss, norm)


def filled(case: Case, layers: int) -> Built:
    built = build(case, layers)
    torch.manual_seed(0)
    fill(built, ranks.device(), with_values=True)
    return built


def check_equal(first: Pass, second: Pass, cause: str) -> None:
    if not np.allclose([first.loss, first.norm], [second.loss, second.norm], rtol=np.array([0.01, 0.08])):
        raise SystemExit(f"{cause} change the loss or the gradients.")


def add_to_table(*cells: str) -> None:
    """Notes a row of the table that ends the report."""
    if path := os.environ.get("GPU_CHECK_TABLE"):
        with open(path, "a") as file:
            print("|", " | ".join(cells), "|", file=file)


def beside_estimate(name: str, case: Case, layers: int, measured: Pass) -> None:
    """Prints the cost model's figures. Its fake tensors need a process of their own."""
    card = gpu_named(torch.cuda.get_device_name()) if ranks.on_gpu() else None
    case = replace(case, shape=case.shape | {"num_hidden_layers": layers}, gpu=card.name if card else case.gpu)
    command = [sys.executable, "-m", "benchmarks.gpu_model", "--case", json.dumps(asdict(case))]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    print(f"  our kernels, estimated for the {case.gpu} and measured here:")
    print(f"    the GPU's work: {figures['device_ms']:,.0f} ms and {measured.busy * measured.seconds * 1e3:,.0f} ms")
    print(f"    the peak: {figures['peak_gigabytes']:.2f} GB and {measured.peak / GB:.2f} GB")
    tokens = case.rows * case.length
    speeds = f"{tokens / measured.seconds:,.0f}", f"{1e3 * tokens / figures['device_ms']:,.0f}", ""
    peaks = f"{measured.peak / GB:.1f}", f"{figures['peak_gigabytes']:.1f}", ""
    add_to_table(f"`{name}`, {layers} layers, forward and backward; memory above the weights", *speeds, *peaks)


def whole_model(name: str) -> None:
    """Times one of the cost model's micro-batches, with our kernels and without."""
    case = case_for_device(name)
    built = filled(case, layers := layers_that_fit(case))
    print(f"{name}: {layers} of {case.layers} layers, {case.rows} x {case.length} tokens")
    Kernel.enabled = True
    ours = timed(built, "our kernels")
    Kernel.enabled = False
    check_equal(ours, timed(built, "plain torch"), "The kernels")
    faults = [fault for kernel in Kernel.all for fault in kernel.faults.values() if fault]
    if wrong := [fault for fault in faults if not fault.startswith("takes")]:
        raise SystemExit(f"A kernel {wrong[0]}.")
    beside_estimate(name, case, layers, ours)


def offloaded(name: str) -> None:
    """Times a shortened model with its weights and activations on the host, and without."""
    case = case_for_device(name)
    layers = min(SHORT_LAYERS[name], case.layers)
    print(f"{name}: {layers} of {case.layers} layers, {case.rows} x {case.length} tokens")
    plain = timed(filled(case, layers), "plain")
    flags = {"offload_activations": True, "offload_weights": True, "mlp_tiles": 4}
    check_equal(plain, timed(filled(replace(case, flags=case.flags | flags), layers), "offloaded"), "The offloads")


def long_rows(name: str) -> None:
    """Tries the offloads, the kernels of attention, and a tensor whose offsets do not fit 32 bits."""
    offloaded(name)
    device, dtype = ranks.device(), torch.float16 if ranks.on_gpu() else torch.float32
    length = 32_768 if ranks.on_gpu() else 32
    query = torch.randn(1, 32, length, 128, device=device, dtype=dtype, requires_grad=True)

    def attend() -> None:
        F.scaled_dot_product_attention(query, query, query, is_causal=True).sum().backward()

    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        try:
            with sdpa_kernel(backend):
                seconds = Timer("attend()", globals={"attend": attend}).timeit(2).mean
            print(f"  {backend.name}, {length:,} tokens: {seconds * 1e3:,.0f} ms")
        except RuntimeError:
            print(f"  {backend.name} does not run here")

    rows = torch.randn(2**19 + 8 if ranks.on_gpu() else 8, 4096, device=device, dtype=dtype)
    expected = F.silu(rows[-8:]) * rows[-8:]
    torch.testing.assert_close(swiglu(rows, rows, None)[-8:], expected, atol=0.01, rtol=0.01)
    print(f"  our activation is right at the end of {rows.numel():,} elements")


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
    trl, seconds = others[1] if others[1:] else None, ours.plan["step_seconds"]
    speeds = [ours.tokens_per_second, seconds and case.rows * case.length / seconds, trl and trl.tokens_per_second]
    peaks = [ours.peak_bytes, ours.plan["peak_bytes_per_rank"], trl and trl.peak_bytes]
    cells = [f"{x:,.0f}" if x else "" for x in speeds] + [f"{x / GB:.1f}" if x else "" for x in peaks]
    add_to_table(f"`{case.recipe}`, {layers} layers of {case.model}, whole steps", *cells)


def steps() -> dict[str, tuple[list[str], int]]:
    """Returns each step's arguments to Python, and the seconds that it must leave to the later steps."""
    workers, own = min(14, os.cpu_count() or 1), ["-m", "benchmarks.gpu_check", "--step"]
    tests = f"-m pytest -m gpu -q --tb=short -rf -n {workers} --disable-warnings tests/system/test_gpu.py".split()
    return {
        "kernels and recipes against their references": (tests, 240),
        "QLoRA on a whole Qwen3-30B-A3B": ([*own, "whole_model", "qwen_4k", "qwen_16k"], 150),
        "long rows": ([*own, "long_rows", "qwen_16k"], 130),
        "LoRA on a whole Llama-3.1-8B": ([*own, "whole_model", "dense"], 90),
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
    table = report.with_name("table.md").resolve()
    table.write_text(TABLE_HEAD)
    environment["GPU_CHECK_TABLE"] = str(table)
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
    write(f"\n## Figures\n\n{table.read_text()}")
    print(f"\nThe report is in {report}")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/gpu-check"), help="for report.txt")
    parser.add_argument("--step", nargs="+", help="run one step here: its function and its workloads")
    arguments = parser.parse_args()
    os.environ.setdefault("DEVICE", "cuda")
    with clear_errors():
        ranks.connect()
        if not arguments.step:
            sys.exit(not run_steps(arguments.output_dir / "report.txt"))
        for name in arguments.step[1:]:
            {"whole_model": whole_model, "long_rows": long_rows, "against_trl": against_trl}[arguments.step[0]](name)


if __name__ == "__main__":
    main()
