"""The cost model: plans a step as its recipe does, traces a micro-batch on fake CUDA tensors, and prices each
operation. It holds the planner's time and memory to that. All figures are estimates."""

import benchmarks.fake_cuda  # noqa: F401  # isort: skip

import argparse
import json
import math
import os
import subprocess
import sys
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.fake_cuda.trace import trace_of
from benchmarks.measure import GB, ROOT
from benchmarks.micro_batch import CASES, LONG_CASES, Case, as_planned, build, planned_working_bytes
from benchmarks.models import GPT_OSS
from benchmarks.prices import YARDSTICK_MS, milliseconds
from fast_lm.plan.fitting import as_flags
from fast_lm.plan.gpus import LAUNCH_SECONDS
from fast_lm.plan.timing import update_seconds

MOST_STEP_MS = {"qwen_4k": 300, "qwen_4k_sm89": 1200, "qwen_4k_sm89_r16": 1800}
Kinds = dict[str, Counter[str]]


def traced(case: Case) -> tuple[Kinds, int, int]:
    """Returns a micro-batch's work by kind, its waits and its peak. If all blocks are alike, two short models do."""
    if case.flags.keys() & {"recompute_blocks", "offload_blocks"} or case.shape.get("first_k_dense_replace"):
        trace = trace_of(case, case.layers, with_trials=True)
        return trace.kinds, trace.waits, trace.peak
    more = 2 if case.model == GPT_OSS else 1  # its layers alternate
    short, longer = (trace_of(case, layers, with_trials=True) for layers in (4, 4 + more))

    def whole(of_short: int, of_longer: int) -> int:
        return of_short + (of_longer - of_short) * (case.layers - 4) // more

    kinds = {
        kind: Counter({unit: whole(short.kinds[kind][unit], amount) for unit, amount in work.items()})
        for kind, work in longer.kinds.items()
    }
    return kinds, whole(short.waits, longer.waits), whole(short.peak, longer.peak)


def estimate(case: Case) -> tuple[dict[str, float], Kinds]:
    """Returns the figures of one micro-batch with the case's own flags, and its work by kind."""
    kinds, waits, peak = traced(case)
    plan = build(case, case.layers).plan
    planned = planned_working_bytes(plan) + max(plan.work.streamed_blocks, default=0)  # a trace counts the visitor
    figures = {
        "operations": sum(work["operations"] for work in kinds.values()),
        "gigabytes": sum(work["bytes"] for work in kinds.values()) / GB,
        "ms": sum(milliseconds(kind, work) for kind, work in kinds.items()),
        "device_ms": sum(milliseconds(kind, work, case.card, True) for kind, work in kinds.items()),
        "update_ms": 1e3 * update_seconds(plan.work, case.card),
        "waits": waits,
        "peak_gigabytes": peak / GB,
        "planned_gigabytes": planned / GB,
        "plan_over_trace": plan.peak_bytes / (plan.peak_bytes + peak - planned),
    }
    return figures, kinds


def python_ms_an_operation() -> float:
    """Times the host's Python on a mixture of experts, and scales that to the host that is priced."""
    case = replace(CASES["qwen_4k"], flags={"gradient_checkpointing": True, "lora_expert_r": 16})
    command = [sys.executable, "-m", "benchmarks.host_time", json.dumps(asdict(case))]
    ratio = float(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    return YARDSTICK_MS * ratio / sum(work["operations"] for work in traced(case)[0].values())


def price_step(name: str, step: Case, python_ms: float, profile: bool) -> dict[str, Any]:
    """Prints and returns the figures of a whole step."""
    case, count, plan = as_planned(step)
    figures, kinds = estimate(case)
    for unit in ("operations", "gigabytes", "ms", "device_ms", "waits"):
        figures[unit] *= count
    figures["host_ms"] = figures["operations"] * (python_ms + 1e3 * LAUNCH_SECONDS)
    figures["step_ms"] = max(figures["device_ms"], figures["host_ms"]) + figures["update_ms"]
    figures["planned_ms"] = 1e3 * plan["step_seconds"]
    figures["tokens_per_second"] = 1e3 * step.rows * step.length / figures["step_ms"]
    figures["peak_gib"] = plan["peak_bytes_per_rank"] / 2**30

    missed = (
        f" (MISSED: at most {MOST_STEP_MS[name]:,})" if figures["step_ms"] > MOST_STEP_MS.get(name, math.inf) else ""
    )
    print(
        f"  {name}, on {step.ranks} x {step.gpu}: {count} x {case.rows} rows, {as_flags(plan['chosen']) or 'no savers'}"
    )
    print("    {step_ms:,.0f} ms, {tokens_per_second:,.0f} tokens/s a GPU".format(**figures) + missed)
    print(
        "    the device {device_ms:,.0f} ms, the host {host_ms:,.0f}, {operations:,} operations, {waits} waits".format(
            **figures
        )
    )
    time_ratio = figures["planned_ms"] / figures["step_ms"]
    print(f"    the planner has {time_ratio:.2f} x that time, and {figures['plan_over_trace']:.2f} x the traced memory")
    ranked = sorted(
        ((count * milliseconds(kind, work, case.card, True), kind) for kind, work in kinds.items()), reverse=True
    )
    for ms, kind in ranked[:16] if profile else ():
        print(f"    {ms:9.1f} ms {count * kinds[kind]['operations']:6,} operations  {kind}")
    return figures | {"chosen": plan["chosen"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join([*CASES, *LONG_CASES]))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--long", action="store_true", help="the longest rows on one GPU instead")
    parser.add_argument("--case", type=json.loads, help="print only the figures of this Case, given as JSON")
    arguments = parser.parse_args()
    os.environ["DEVICE"] = "cpu"
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if arguments.case:
        print(json.dumps(estimate(Case(**arguments.case))[0]))
        return
    python_ms = python_ms_an_operation()
    print(
        f"  The host takes {1e3 * python_ms:.0f} us of Python and {1e6 * LAUNCH_SECONDS:.0f} us to launch an operation."
    )
    names = arguments.names or (LONG_CASES if arguments.long else CASES)
    results = {name: price_step(name, (CASES | LONG_CASES)[name], python_ms, arguments.profile) for name in names}
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
