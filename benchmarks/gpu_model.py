"""The cost model: traces one micro-batch on fake CUDA tensors and prices it for an H100. It is no measurement."""

import benchmarks.fake_cuda  # noqa: F401  # isort: skip

import argparse
import json
import os
from collections import Counter
from pathlib import Path

from benchmarks.fake_cuda.trace import trace_of
from benchmarks.measure import GB, verdict
from benchmarks.micro_batch import CASES, Case, build, planned_working_bytes

BYTES_A_SECOND, FLOPS = 2.6e12, 600e12
SLOWER_FLOPS = {"attention": 250e12, "fp32 products": 45e12}
TARGETS = {
    "qwen_4k": {"ms": 360, "operations": 10_000, "waits": 0},
    "qwen_16k": {"ms": 1150},
    "qwen_4k_sm80": {"operations": 10_000, "waits": 0},
    "dense": {"ms": 660},
}


def milliseconds(kind: str, work: Counter[str]) -> float:
    return 1e3 * max(work["bytes"] / BYTES_A_SECOND, work["flops"] / SLOWER_FLOPS.get(kind, FLOPS))


def estimate(case: Case) -> tuple[dict[str, float], dict[str, Counter[str]]]:
    """Returns the whole model's figures and its work by kind, from traces of two and of three layers."""
    two, three, layers = trace_of(case, 2), trace_of(case, 3), case.layers

    def whole(of_two: int, of_three: int) -> int:
        return of_two + (of_three - of_two) * (layers - 2)

    kinds = {
        kind: Counter({unit: whole(two.kinds[kind][unit], amount) for unit, amount in work.items()})
        for kind, work in three.kinds.items()
    }
    figures = {
        "operations": sum(work["operations"] for work in kinds.values()),
        "gigabytes": sum(work["bytes"] for work in kinds.values()) / GB,
        "ms": sum(milliseconds(kind, work) for kind, work in kinds.items()),
        "waits": whole(two.waits, three.waits),
        "peak_gigabytes": whole(two.peak, three.peak) / GB,
        "planned_gigabytes": planned_working_bytes(build(case, layers).plan) / GB,
    }
    return figures, kinds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--profile", action="store_true")
    arguments, results = parser.parse_args(), {}
    os.environ["DEVICE"] = "cpu"
    for name, case in CASES.items():
        figures, kinds = estimate(case)
        results[name] = figures
        summary = "{ms:,.0f} ms, {operations:,} operations, {gigabytes:,.0f} GB moved, {waits} waits".format(**figures)
        missed = [f"{unit} at most {limit:,}" for unit, limit in TARGETS[name].items() if figures[unit] > limit]
        print(f"  {name}, estimated: {summary} ({'MISSED: ' + ', '.join(missed) if missed else 'targets met'})")
        peak, planned = figures["peak_gigabytes"], figures["planned_gigabytes"]
        error = verdict(abs(planned / peak - 1), 0.15)
        print(f"    peak above weights and gradients {peak:.2f} GB, planned {planned:.2f}: error {error}", flush=True)
        for kind, work in sorted(kinds.items(), key=lambda item: -milliseconds(*item))[: 16 * arguments.profile]:
            print(f"    {milliseconds(kind, work):7.1f} ms {work['operations']:6,} operations  {kind}")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
