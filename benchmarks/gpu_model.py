"""The cost model: traces one micro-batch on fake CUDA tensors, prices it, and times the host's part. All but the host's
time is an estimate."""

import benchmarks.fake_cuda  # noqa: F401  # isort: skip

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.fake_cuda.trace import trace_of
from benchmarks.measure import GB, ROOT, verdict
from benchmarks.micro_batch import CASES, GPT_OSS, LONG_CASES, Case, build, planned_working_bytes
from benchmarks.prices import PRICES, milliseconds

TARGETS = {
    "qwen_4k": {"ms": 300, "operations": 6500, "waits": 0},
    "qwen_16k": {"ms": 1000, "waits": 0},
    "qwen_4k_sm80": {"operations": 6500, "waits": 0},
    "dense": {"ms": 630, "waits": 0},
}


def estimate(case: Case) -> tuple[dict[str, float], dict[str, Counter[str]]]:
    """Returns the whole model's figures and its work by kind, from traces of two short models."""
    more = 2 if case.model == GPT_OSS else 1  # its layers alternate
    short, longer = (trace_of(case, layers, with_trials=True) for layers in (2, 2 + more))

    def whole(of_short: int, of_longer: int) -> int:
        return of_short + (of_longer - of_short) * (case.layers - 2) // more

    kinds = {
        kind: Counter({unit: whole(short.kinds[kind][unit], amount) for unit, amount in work.items()})
        for kind, work in longer.kinds.items()
    }
    plan = build(case, case.layers).plan
    peak = max(whole(short.peak, longer.peak), longer.peak)
    figures = {
        "operations": sum(work["operations"] for work in kinds.values()),
        "gigabytes": sum(work["bytes"] for work in kinds.values()) / GB,
        "ms": sum(milliseconds(kind, work) for kind, work in kinds.items()),
        "device_ms": sum(milliseconds(kind, work, PRICES[case.capability], True) for kind, work in kinds.items()),
        "waits": whole(short.waits, longer.waits),
        "peak_gigabytes": peak / GB,
        "planned_gigabytes": (planned_working_bytes(plan) + streamed_block_bytes(case)) / GB,
    }
    figures["plan_over_trace"] = plan.peak_bytes / (plan.peak_bytes + peak - GB * figures["planned_gigabytes"])
    return figures, kinds


def streamed_block_bytes(case: Case) -> int:
    """Returns the weights that visit the GPU, which a trace counts among its working memory."""
    if not case.flags.get("offload_weights"):
        return 0
    return sum(weight.numel() for weight in build(case, 1).model.parameters() if not weight.is_floating_point())


def host_times(checkout: Path, names: list[str]) -> dict[str, dict[str, float]]:
    command = [sys.executable, "-P", str(ROOT / "benchmarks" / "host_time.py"), *names]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout)}, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def report(name: str, case: Case, figures: dict[str, float]) -> None:
    summary = "{ms:,.0f} ms, {operations:,} operations, {gigabytes:,.0f} GB moved, {waits} waits".format(**figures)
    missed = [f"{unit} at most {limit:,}" for unit, limit in TARGETS.get(name, {}).items() if figures[unit] > limit]
    print(
        f"  {name}, estimated at the best rates of an H100: {summary}"
        + f" (MISSED: {', '.join(missed)})" * bool(missed)
    )
    step = f"{figures['step_ms']:,.0f} ms, {1e3 * case.rows * case.length / figures['step_ms']:,.0f} tokens/s"
    host = (
        "; the host takes {host_ms:,.0f} ms, ratio {host_ratio:.2f}".format(**figures) if "host_ms" in figures else ""
    )
    print(f"    at the prices of its card, {PRICES[case.capability].name}: {step}{host}")
    if "baseline_host_ms" in figures and name == "qwen_4k":
        print(f"    the host against the baseline's: {verdict(figures['host_ms'] / figures['baseline_host_ms'], 0.5)}")
    peaks = (
        "{peak_gigabytes:.2f} GB, planned {planned_gigabytes:.2f}; the whole plan is {plan_over_trace:.2f} x the trace"
    )
    print(f"    peak above weights and gradients {peaks.format(**figures)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--long", action="store_true", help="the longest rows on one GPU instead")
    parser.add_argument("--baseline", type=Path, help="a checkout of the last release, whose host is timed too")
    parser.add_argument("--case", type=json.loads, help="print only the figures of this Case, given as JSON")
    arguments, results = parser.parse_args(), {}
    os.environ["DEVICE"] = "cpu"
    if fields := arguments.case:
        print(json.dumps(estimate(Case(**fields | {"capability": tuple(fields["capability"])}))[0]))
        return
    hosts = {} if arguments.long else host_times(ROOT, ["qwen_4k", "dense"])
    for name, times in host_times(arguments.baseline, list(hosts)).items() if arguments.baseline else ():
        hosts[name]["baseline_host_ms"] = times["host_ms"]
    for name, case in (LONG_CASES if arguments.long else CASES).items():
        figures, kinds = estimate(case)
        figures |= hosts.get("dense" if name == "dense" else "qwen_4k", {})  # tiny tensors make those cases alike
        figures["step_ms"] = max(figures["device_ms"], figures.get("host_ms", 0))
        results[name] = figures
        report(name, case, figures)
        for kind, work in sorted(kinds.items(), key=lambda item: -milliseconds(*item))[: 16 * arguments.profile]:
            print(f"    {milliseconds(kind, work):7.1f} ms {work['operations']:6,} operations  {kind}")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
